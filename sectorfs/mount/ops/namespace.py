"""The handlers that look names up, make them, and read and change attributes."""

import errno
import math
import stat
from collections.abc import Sequence

import trio
from msgspec.structs import replace
from pyfuse3 import EntryAttributes, RequestContext, SetattrFields, StatvfsData

from sectorfs.auth.permissions import UserRights
from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.changes.view import ABSENT
from sectorfs.client.files.files import Files
from sectorfs.client.session.account import AccountIds
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.lookups import LookupPrefetcher
from sectorfs.mount.cache.metadata import AttrAnswer
from sectorfs.mount.cache.sizes import ReplyKind
from sectorfs.mount.kernel.callers import caller_of, writer_of
from sectorfs.mount.kernel.interface import NO_ENTRY, Kernel, to_kernel
from sectorfs.mount.ops.copiers import refuse_copier
from sectorfs.mount.ops.files import FileOps
from sectorfs.mount.ops.handlers import handler
from sectorfs.mount.ops.lock_guard import LockGuard
from sectorfs.mount.ops.placeholders import PlaceholderInodes
from sectorfs.mount.virtual.views import VirtualInodes, is_virtual, require_real
from sectorfs.protocol.namespace import (
    MAX_NAME,
    RESERVED_NAMES,
    ROOT_INO,
    Link,
    Lookup,
    MakeNode,
    ReadLink,
    SetAttr,
)
from sectorfs.protocol.quotas import GetFolderSpace

SPACE_UNIT = 4096
TIME_RANGE = (1 << 63) - 1  # nanoseconds each side of 1970


class NamespaceOps:
    """Handles the requests about names and attributes, except those that take a name away."""

    def __init__(
        self,
        files: Files,
        changes: LoggedTree,
        kernel: Kernel,
        caches: MountCaches,
        views: VirtualInodes,
        file_ops: FileOps,
        placeholders: PlaceholderInodes,
        lock_guard: LockGuard,
        lookups: LookupPrefetcher,
    ) -> None:
        self._files = files
        self._changes = changes
        self._kernel = kernel
        self._call = files.client.call
        self._account = AccountIds(files.client)
        self._caches = caches
        self._metadata = caches.metadata
        self._lookups = lookups
        self._views = views
        self._file_ops = file_ops
        self._placeholders = placeholders
        self._check_change = lock_guard.check_change

    @handler
    async def lookup(self, parent: int, name: bytes, context: RequestContext) -> EntryAttributes:
        if name in (b".", b".."):
            return await self._find_by_handle(parent, name, context)
        if is_virtual(parent) or (parent == ROOT_INO and name in RESERVED_NAMES):
            return to_kernel(await self._views.lookup(caller_of(context), parent, name))
        caller = caller_of(context)
        if (leased := self._changes.lookup(caller, parent, name)) is ABSENT:
            return NO_ENTRY
        entry, arrived = (parent, name), self._caches.dentries.snapshot
        if leased:
            answer = AttrAnswer(leased, trio.current_time())
        else:
            ino = self._changes.ino_of(caller, parent, name)
            cached = self._metadata.attr(ino, trio.current_time()) if ino else None
            answer = cached or await self._lookups.find(caller, entry)
        placeholder = await self._placeholders.choose(
            caller, context.pid, entry, answer.attr, arrived
        )
        if placeholder:
            return to_kernel(placeholder)
        return self._caches.reply_entry(entry, answer, context.pid)

    @handler
    async def forget(self, counts: Sequence[tuple[int, int]]) -> None:
        for ino, count in counts:
            if is_virtual(ino):
                self._views.forget(ino, count)
                self._caches.acls.forgotten(ino)
            else:
                self._caches.forgotten(ino)
                self._placeholders.forget(ino)

    @handler
    async def getattr(self, ino: int, context: RequestContext) -> EntryAttributes:
        is_statx, caller = bool(self._kernel.request_detail()), caller_of(context)
        if not is_virtual(ino):
            return await self._caches.reply_current_attr(caller, ino, context.pid, is_statx)
        entry = to_kernel(attr := await self._views.attr(caller, ino))
        self._caches.acls.note(attr, is_current=True)
        if is_statx:
            self._kernel.add_birth_time(0)
        return entry

    @handler
    async def setattr(
        self,
        ino: int,
        wanted: EntryAttributes,
        fields: SetattrFields,
        fh: int | None,
        context: RequestContext,
    ) -> EntryAttributes:
        times_given = bool(self._kernel.request_detail())
        require_real(ino)
        await self._check_change(context.pid)
        # A truncation comes with the present time, which the master sets in any case.
        sets_mtime = fields.update_mtime and (times_given or not fields.update_size)
        request = SetAttr(
            caller_of(context),
            ino,
            mode=stat.S_IMODE(wanted.st_mode) if fields.update_mode else None,
            uid=wanted.st_uid if fields.update_uid else None,
            gid=wanted.st_gid if fields.update_gid else None,
            size=wanted.st_size if fields.update_size else None,
            atime=_storable(wanted.st_atime_ns) if fields.update_atime else None,
            mtime=_storable(wanted.st_mtime_ns) if sets_mtime else None,
            times_are_now=(sets_mtime or fields.update_atime) and not times_given,
        )
        is_writer = self._file_ops.is_writing(ino, context.pid) or bool(fh and fields.update_size)
        with self._caches.replying(ino, context.pid, ReplyKind.CHANGE) as reply:
            if fields.update_size and wanted.st_size and fh is not None:
                # It raises a loss of earlier writes, which may have moved what is to be cut off.
                await self._file_ops.commit(fh)
            if attr := await self._changes.set_attr(request, is_writer=is_writer):
                # A change that waited for its batch may have been followed by another mount's.
                is_leased = self._changes.attr(ino) is attr
                answer = AttrAnswer(attr, trio.current_time() if is_leased else -math.inf)
                if fields.update_size:
                    await self._caches.extended(attr)
                return self._caches.reply_attr(answer, context.pid, reply)
            if fields.update_size:
                request = replace(request, caller=writer_of(context))
            if fh is not None:
                request = replace(request, handle=await (await self._file_ops.file(fh)).handle())
            asked = trio.current_time()
            try:
                attr = await self._files.set_attr(request)
                if fields.update_size:
                    await self._caches.extended(attr)
                return self._caches.reply_attr(AttrAnswer(attr, asked), context.pid, reply)
            finally:
                self._metadata.changed(ino, trio.current_time())

    @handler
    async def access(self, ino: int, wanted: int, context: RequestContext) -> bool:
        """Only an account's mount gets this request. On the others the kernel checks by itself."""
        caller = caller_of(context)
        if is_virtual(ino):
            attr = await self._views.attr(caller, ino)
        else:
            attr = (await self._caches.attr(caller, ino)).attr
        user = await self._account.current() or caller
        return UserRights(user).may(attr, wanted)

    @handler
    async def readlink(self, ino: int, context: RequestContext) -> bytes:
        if is_virtual(ino):
            return self._views.target(ino)
        return self._changes.target(ino) or await self._call(ReadLink(caller_of(context), ino))

    @handler
    async def mknod(
        self, parent: int, name: bytes, mode: int, rdev: int, context: RequestContext
    ) -> EntryAttributes:
        await self._check_change(context.pid)
        return await self._make(
            MakeNode(caller_of(context), parent, name, mode, rdev, umask=context.umask)
        )

    @handler
    async def mkdir(
        self, parent: int, name: bytes, mode: int, context: RequestContext
    ) -> EntryAttributes:
        await self._check_change(context.pid)
        refuse_copier(parent, name, context.pid)
        mode = stat.S_IFDIR | stat.S_IMODE(mode)
        return await self._make(
            MakeNode(caller_of(context), parent, name, mode, umask=context.umask)
        )

    @handler
    async def symlink(
        self, parent: int, name: bytes, target: bytes, context: RequestContext
    ) -> EntryAttributes:
        await self._check_change(context.pid)
        mode = stat.S_IFLNK | 0o777
        return await self._make(MakeNode(caller_of(context), parent, name, mode, target=target))

    @handler
    async def link(
        self, ino: int, parent: int, name: bytes, context: RequestContext
    ) -> EntryAttributes:
        require_real(ino, parent)
        await self._check_change(context.pid)
        asked = trio.current_time()
        try:
            attr = await self._changes.link(Link(caller_of(context), ino, parent, name))
        finally:
            self._metadata.changed(ino, trio.current_time())
            self._metadata.changed(parent, trio.current_time())
        return self._caches.reply_entry((parent, name), AttrAnswer(attr, asked))

    @handler
    async def statfs(self, context: RequestContext) -> StatvfsData:
        ino = self._kernel.request_detail()
        space = await self._call(GetFolderSpace(caller_of(context), 0 if is_virtual(ino) else ino))
        report = StatvfsData()
        report.f_bsize = report.f_frsize = SPACE_UNIT
        report.f_blocks = space.total // SPACE_UNIT
        report.f_bfree = space.free // SPACE_UNIT
        report.f_bavail = space.available // SPACE_UNIT
        report.f_files = space.files
        report.f_ffree = report.f_favail = space.free_files
        report.f_namemax = MAX_NAME
        return report

    async def _find_by_handle(
        self, ino: int, name: bytes, context: RequestContext
    ) -> EntryAttributes:
        """A file handle holds an inode's number. If the kernel has forgotten that inode, it asks
        for its ".", and then for the ".." of each folder up to one that it knows."""
        if is_virtual(ino):  # their numbers last only while the kernel knows them
            raise SectorError(errno.ESTALE)
        caller, asked = caller_of(context), trio.current_time()
        if name == b".":
            answer = await self._caches.attr(caller, ino)
        else:
            answer = AttrAnswer(await self._call(Lookup(caller, ino, name)), asked)
        if not answer.attr.nlink:
            raise SectorError(errno.ESTALE)
        return self._caches.reply_attr(answer, context.pid)

    async def _make(self, request: MakeNode) -> EntryAttributes:
        require_real(request.parent)
        asked = trio.current_time()
        answer = AttrAnswer(await self._changes.make_node(request), asked)
        return self._caches.reply_new_entry((request.parent, request.name), answer)


def _storable(time: int) -> int:
    return min(max(time, -TIME_RANGE), TIME_RANGE)
