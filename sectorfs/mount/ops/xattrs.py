"""The handlers for extended attributes, ACLs among them."""

import errno
import os
import stat

import trio
import xxhash
from cachetools import LRUCache
from pyfuse3 import RequestContext

from sectorfs.auth.acls import inode_xattrs
from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.kernel.callers import caller_of, is_being_killed
from sectorfs.mount.kernel.interface import Kernel
from sectorfs.mount.ops.files import FileOps
from sectorfs.mount.ops.handlers import handler
from sectorfs.mount.ops.lock_guard import LockGuard
from sectorfs.mount.virtual.views import is_virtual, require_real
from sectorfs.protocol.cluster import Health
from sectorfs.protocol.files import Open
from sectorfs.protocol.namespace import (
    ACL_XATTR,
    CAPABILITY_XATTR,
    DEFAULT_ACL_XATTR,
    INODE_XATTRS,
    Attr,
    GetXattr,
    ListXattrs,
    SetAttr,
    SetXattr,
)

COMPUTED = b"user.sector."
CHECKSUM, INFO = COMPUTED + b"checksum", COMPUTED + b"info"
REMEMBERED_CHECKSUMS = 1024  # a program asks twice: for the length, then for the value
READ_SIZE = 4 << 20
MOST_HOLES = 1 << 40  # bytes. The checksum must take in every zero, which would last for hours


class XattrOps:
    """Answers from the attributes or the file's bytes where it can, and else asks the master."""

    def __init__(
        self,
        files: Files,
        changes: LoggedTree,
        kernel: Kernel,
        caches: MountCaches,
        file_ops: FileOps,
        lock_guard: LockGuard,
    ) -> None:
        self._lock_guard = lock_guard
        self._file_ops = file_ops
        self._files = files
        self._changes = changes
        self._kernel = kernel
        self._call = files.client.call
        self._caches = caches
        self._checksums: LRUCache[tuple[int, int], bytes] = LRUCache(REMEMBERED_CHECKSUMS)

    @handler
    async def getxattr(self, ino: int, name: bytes, context: RequestContext) -> bytes:
        if name in INODE_XATTRS:
            attr = await self._caches.acls_of(caller_of(context), ino)
            if value := inode_xattrs(attr).get(name):
                return value
            raise SectorError(errno.ENODATA)
        if is_virtual(ino):
            raise SectorError(errno.ENODATA)
        if name == CHECKSUM:
            return await self._checksum(ino, context)
        if name == INFO:
            return await self._info(ino, context)
        if not name.startswith(COMPUTED) and (known := self._known(ino)) and not known.has_xattrs:
            raise SectorError(errno.ENODATA)
        return await self._call(GetXattr(caller_of(context), ino, name))

    @handler
    async def listxattr(self, ino: int, context: RequestContext) -> list[bytes]:
        if is_virtual(ino):
            return []
        if (known := self._known(ino)) and not known.has_xattrs:
            return list(inode_xattrs(known))
        return await self._call(ListXattrs(caller_of(context), ino))

    @handler
    async def setxattr(self, ino: int, name: bytes, value: bytes, context: RequestContext) -> None:
        await self._set(
            SetXattr(caller_of(context), ino, name, value, flags=self._kernel.request_detail()),
            context.pid,
        )

    @handler
    async def removexattr(self, ino: int, name: bytes, context: RequestContext) -> None:
        await self._set(SetXattr(caller_of(context), ino, name, None), context.pid)

    async def _set(self, request: SetXattr, pid: int) -> None:
        require_real(request.ino)
        await self._lock_guard.check_change(pid)
        if request.name in (ACL_XATTR, DEFAULT_ACL_XATTR):
            await self._set_acl(request, pid)
            return
        try:
            if request.name == CAPABILITY_XATTR:
                await self._changes.commit(request.ino, whole=False)  # which would remove it
                await self._call(request)
                self._caches.acls_changed(request.ino)
            else:
                await self._call(request)
        finally:
            self._caches.attr_changed(request.ino)

    async def _set_acl(self, request: SetXattr, pid: int) -> None:
        """It goes the way of a chmod, through the log if it can. `cp -a` sets every mode so."""
        caller, ino, value = request.caller, request.ino, request.value or b""
        if request.name == ACL_XATTR:
            change = SetAttr(caller, ino, acl=value)
        elif value or (await self._caches.attr(caller, ino)).attr.default_acl:
            change = SetAttr(caller, ino, default_acl=value)
        else:
            return
        try:
            is_writer = self._file_ops.is_writing(ino, pid)
            attr = await self._changes.set_attr(change, is_writer=is_writer)
            attr = attr or await self._files.set_attr(change)
        except SectorError:  # it may have been applied all the same
            self._caches.acls_changed(ino)
            raise
        self._caches.acls.note(attr, is_current=False)
        self._caches.attr_changed(ino)

    def _known(self, ino: int) -> Attr | None:
        """The inode's attributes, if a lease or the metadata cache has them."""
        if leased := self._changes.attr(ino):
            return leased
        known = self._caches.metadata.attr(ino, trio.current_time())
        return known.attr if known else None

    async def _is_file(self, ino: int, context: RequestContext) -> bool:
        return stat.S_ISREG((await self._caches.attr(caller_of(context), ino)).attr.mode)

    async def _checksum(self, ino: int, context: RequestContext) -> bytes:
        if not await self._is_file(ino, context):
            raise SectorError(errno.ENODATA)
        async with await self._files.open(Open(caller_of(context), ino)) as file:
            await file.sync()
            if file.attr.size - file.attr.allocated > MOST_HOLES:
                raise SectorError(errno.EFBIG)
            version = (ino, file.attr.version)
            if version in self._checksums:
                return self._checksums[version]
            digest = xxhash.xxh3_128()
            position = 0
            while data := await file.read(position, READ_SIZE):
                await trio.to_thread.run_sync(digest.update, data)
                position += len(data)
                if is_being_killed(context.pid):
                    raise SectorError(errno.EINTR)
        checksum = self._checksums[version] = digest.hexdigest().encode()
        return checksum

    async def _info(self, ino: int, context: RequestContext) -> bytes:
        """Returns the text of `user.sector.info`, which gathers the other computed xattrs."""
        is_file = await self._is_file(ino, context)
        facts = {}
        for name in ["replication", "sites", "health", *["replicas"] * is_file]:
            request = GetXattr(caller_of(context), ino, COMPUTED + name.encode())
            try:
                facts[name] = os.fsdecode(await self._call(request)).strip()
            except SectorError as error:
                if error.errno != errno.ENODATA:
                    raise
        if is_file and facts["health"] != Health.LOST:
            try:
                facts["checksum"] = (await self._checksum(ino, context)).decode()
            except SectorError as error:
                if error.errno != errno.EFBIG:
                    raise
                facts["checksum"] = "none, since the file has over 1 TiB of holes"
        margin = max(map(len, facts)) + 2
        lines = (
            f"{name + ':':{margin}}{value or 'none'}".replace("\n", "\n" + " " * margin) + "\n"
            for name, value in facts.items()
        )
        return os.fsencode("".join(lines))
