"""The handlers that open, read, write and close files."""

import contextlib
import errno
import functools
import itertools
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import trio
from msgspec.structs import replace
from pyfuse3 import EntryAttributes, FileInfo, RequestContext

from sectorfs.client.changes.logged_file import LoggedFile
from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.files.file import File
from sectorfs.client.files.files import Files
from sectorfs.client.files.layout_cache import Data
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.metadata import AttrAnswer
from sectorfs.mount.cache.pages import FilePages
from sectorfs.mount.cache.protocol import WRITEBACK_GATHER_SECONDS
from sectorfs.mount.cache.readers import Reader, ReadPrefetcher
from sectorfs.mount.cache.sizes import ReplyKind
from sectorfs.mount.kernel.appends import watch_append
from sectorfs.mount.kernel.callers import caller_of, writer_of
from sectorfs.mount.kernel.interface import APPENDS, DIRECT, NO_NAME, WRITES_BACK, Kernel
from sectorfs.mount.ops.handlers import errno_for, handler
from sectorfs.mount.ops.lock_guard import LockGuard
from sectorfs.mount.ops.uses import list_open
from sectorfs.mount.virtual.view import OpenView
from sectorfs.mount.virtual.views import VirtualInodes, is_virtual, require_real
from sectorfs.protocol.files import LOCK_END, Create, Lock, LockKind, Open
from sectorfs.protocol.namespace import JOBS_INO

FMODE_EXEC = 0x20  # among the flags of an open by execve
LARGEST_COPIED = 256 << 10  # a larger file is worth the round trips that sharing its data takes


@dataclass(slots=True)
class OpenedFile:
    """What one of the kernel's file handles stands for."""

    file: File | LoggedFile
    pages: FilePages
    flags: int
    pid: int  # of the opener
    opened_version: int | None  # until it is noted as that of the kernel's pages
    changer: int = 0  # the thread behind the latest write
    flushed: bool = False  # if so, the program may have closed it
    reader: Reader | None = None  # of the opener, if it only reads

    @property
    def is_direct(self) -> bool:
        """Whether it bypasses the kernel's pages, as a descriptor that only appends does. The
        kernel would copy an append into its pages at a stale end, and cut it in two at each page's
        edge. One that also reads must use the pages, since the kernel refuses to map a file that
        bypasses them."""
        return self.flags & (os.O_APPEND | os.O_ACCMODE) == os.O_APPEND | os.O_WRONLY

    @property
    def appends_through_pages(self) -> bool:
        return bool(self.flags & os.O_APPEND and self.flags & os.O_RDWR)


class FileOps:
    """Keeps the kernel's file handles, and passes their requests on to the client's files."""

    def __init__(
        self,
        files: Files,
        changes: LoggedTree,
        kernel: Kernel,
        caches: MountCaches,
        views: VirtualInodes,
        lock_guard: LockGuard,
        readers: ReadPrefetcher,
        nursery: trio.Nursery,
        *,
        sync: bool,
    ) -> None:
        self._sync = sync  # the mount's option
        self._files = files
        self._changes = changes
        self._kernel = kernel
        self._caches = caches
        self._views = views
        self._lock_guard = lock_guard
        self._readers = readers
        self._nursery = nursery
        self._open: dict[int, OpenedFile] = {}
        self._open_views: dict[int, OpenView] = {}
        self._writing: set[tuple[int, int]] = set()  # each inode that a pid has open to write
        self._numbers = itertools.count(1)
        files.client.use.list_open = functools.partial(list_open, files, self.openings)

    async def file(self, fh: int) -> File:
        """Returns the file behind a handle, which must not be that of a virtual file. If only the
        change log knows of it, it is first opened at the master."""
        if fh in self._open_views:
            raise SectorError(errno.EOPNOTSUPP)
        file = self._open[fh].file
        return await file.at_master() if isinstance(file, LoggedFile) else file

    async def copy_small(
        self, source_fh: int, start: int, target_fh: int, position: int, size: int, pid: int
    ) -> int | None:
        """Copies a small file's bytes into the change log. Returns how many, or None if the copy
        should share the source's data instead."""
        source, target = self._open.get(source_fh), self._open.get(target_fh)
        if not (source and target and isinstance(target.file, LoggedFile)):
            return None
        attr = source.file.attr
        if not (target.file.writes_back and attr.allocated == attr.size <= LARGEST_COPIED):
            return None
        if data := bytes(await source.file.read(start, min(size, LARGEST_COPIED))):
            async with self.changing(target_fh, pid) as pages:
                await target.file.write(position, data)
                await pages.extended(position, position + len(data))
        return len(data)

    async def commit(self, fh: int) -> None:
        """Does for the file's writes what `close` would, and raises if any were lost."""
        await self._open[fh].file.flush()

    def openings(self) -> Iterator[tuple[File | LoggedFile, int]]:
        """Each file that a program has open, with the thread that opened it, or else 0."""
        yield from ((opened.file, opened.pid) for opened in self._open.values())
        yield from ((view.file, 0) for view in self._open_views.values() if view.file)

    def is_writing(self, ino: int, pid: int) -> bool:
        """Whether the process has the file open for writing. If so, its close will commit the file
        and report any loss."""
        return (ino, pid) in self._writing

    @contextlib.asynccontextmanager
    async def changing(self, fh: int, pid: int) -> AsyncIterator[FilePages]:
        """Wraps a change of a file's content that is not a write."""
        opened = self._open[fh]
        opened.changer = pid
        await opened.pages.begin_write(pid, cached=False)
        try:
            yield opened.pages
        finally:
            opened.pages.end_write(pid, opened.pages.gate.end)

    async def before_unlocking(self, file: File, lock: Lock) -> None:
        """Writes the holder's mappings back, since what an exclusive lock guards may lie in
        them."""
        if file.holds_exclusive(lock.owner, lock.flock):
            mappable = {each.file.ino for each in self._open.values() if each.flags & os.O_RDWR}
            await self._lock_guard.write_back_mappings(file.ino, lock, mappable)

    @handler
    async def open(self, ino: int, flags: int, context: RequestContext) -> FileInfo:
        read, write, truncate = _wants(flags)
        caller = caller_of(context)
        if write or truncate:
            require_real(ino)
        if truncate:
            await self._lock_guard.check_change(context.pid)
        if is_virtual(ino):
            fh = next(self._numbers)
            self._open_views[fh] = await self._views.open(caller, ino)
            return FileInfo(fh, direct_io=True, keep_cache=False)
        execute, append = flags & FMODE_EXEC != 0, flags & os.O_APPEND != 0
        request = Open(caller, ino, read, write, truncate, execute, append)
        if not (write or truncate or request.execute):
            if logged := await self._changes.open(request):
                return await self._register(logged, flags, context.pid)
            reader = self._readers.reader(caller, context.pid)
            file = await self._readers.open(request, reader) or await self._open_file(request)
            return await self._register(file, flags, context.pid, reader)
        if not truncate:
            return await self._register(await self._open_any(request, context), flags, context.pid)
        with self._caches.replying(ino, context.pid, ReplyKind.CHANGE) as reply:
            info = await self._register(await self._open_any(request, context), flags, context.pid)
            self._caches.attr_changed(ino)
            self._caches.pages(ino).reply_size(0, context.pid, reply, ReplyKind.CHANGE)
            return info

    @handler
    async def create(
        self, parent: int, name: bytes, mode: int, flags: int, context: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        require_real(parent)
        await self._lock_guard.check_change(context.pid)
        exclusive = bool(flags & os.O_EXCL)
        caller = writer_of(context, context.umask) if parent == JOBS_INO else caller_of(context)
        request = Create(caller, parent, name, mode, *_wants(flags), exclusive, umask=context.umask)
        asked = trio.current_time()
        if name == NO_NAME:
            unnamed = await self._files.open(replace(request, name=b"", unnamed=True))
            info = await self._register(unnamed, flags, context.pid)
            return info, self._caches.reply_attr(AttrAnswer(unnamed.attr, asked))
        file = await self._changes.create(request) or await self._files.open(request)
        entry = self._caches.reply_new_entry((parent, name), AttrAnswer(file.attr, asked))
        return await self._register(file, flags, context.pid), entry

    @handler
    async def read(self, fh: int, position: int, size: int) -> Data:
        direct, pid = bool(self._kernel.request_detail()), self._kernel.request_pid()
        if view := self._open_views.get(fh):
            return await view.read(position, size)
        opened = self._open[fh]
        self._note_version(opened)
        if opened.reader:
            opened.reader.unread_opens = 0
        return await opened.pages.read(opened.file, position, size, pid, direct=direct)

    @handler
    async def write(self, fh: int, position: int, data: bytes) -> int:
        how, pid = self._kernel.request_detail(), self._kernel.request_pid()
        opened = self._open[fh]
        if how == WRITES_BACK:
            await self._write_back(opened, position, data)
            return len(data)
        file, pages, end = opened.file, opened.pages, position + len(data)
        cached = not (opened.is_direct or how & DIRECT)
        opened.changer = pid
        await pages.begin_write(pid, end, cached=cached)
        try:
            if how & APPENDS:
                await file.write(None, data, goes_on=watch_append(pid, end, len(data)))
            else:
                await file.write(position, data)
            if cached:
                misplaced = bool(how & APPENDS) and file.size != end
                await pages.wrote_through(position, end, pid, misplaced=misplaced)
            else:
                await pages.wrote_around(None if how & APPENDS else position, end, file.size)
            # After any other write, the kernel sends the fsync.
            if opened.is_direct and (self._sync or opened.flags & os.O_DSYNC):
                await self._make_durable(file)
        finally:
            pages.end_write(pid, end)
        return len(data)

    @handler
    async def flush(self, fh: int) -> None:
        lock_owner, pid = self._kernel.request_detail(), self._kernel.request_pid()
        if opened := self._open.get(fh):
            self._writing.discard((opened.file.ino, opened.pid))
            opened.pages.sizes.heard_from(pid)
            opened.flushed = True
            if isinstance(opened.file, File) and opened.file.is_passive:
                self._caches.report_commits(opened.file.ino)
                return
            try:
                file = opened.file.file if isinstance(opened.file, LoggedFile) else opened.file
                # An flock ends later, at the release, which does not say whose mappings to look at.
                for owner, flock in ((lock_owner, False), (fh, True)):
                    if file and file.holds_exclusive(owner, flock):
                        unlock = Lock(LockKind.NONE, owner, 0, LOCK_END, pid, flock)
                        await self.before_unlocking(file, unlock)
                await opened.file.flush()
            finally:
                self._caches.report_commits(opened.file.ino)
                await opened.file.unlock(lock_owner)

    @handler
    async def fsync(self, fh: int, data_only: bool) -> None:
        if opened := self._open.get(fh):
            await self._make_durable(opened.file)
            self._caches.report_commits(opened.file.ino)

    @handler
    async def release(self, fh: int) -> None:
        # No program waits for this, so it must not take up one of pyfuse3's workers for long.
        file: File | LoggedFile | None
        if view := self._open_views.pop(fh, None):
            file = view.file
        else:
            opened = self._open.pop(fh)
            self._writing.discard((opened.file.ino, opened.pid))
            self._note_version(opened)
            file = opened.file
            if opened.appends_through_pages:
                self._kernel.watch_probes(file.ino, -1)
            file.before_change = None  # it refers to `opened`, which refers to the file
        if file and view is None and file.close_at_once():
            self._caches.closed(file.ino)
        elif file:
            if isinstance(file, File):
                file.closing = True
            self._nursery.start_soon(self._close, file, view is None)

    async def _make_durable(self, file: File | LoggedFile) -> None:
        await self._changes.sync(file.ino)
        await file.sync()

    async def _open_any(self, request: Open, context: RequestContext) -> File | LoggedFile:
        if logged := await self._changes.open(request):
            return logged
        if request.write or request.truncate:
            request = replace(request, caller=writer_of(context))
        return await self._open_file(request)

    async def _open_file(self, request: Open) -> File:
        try:
            return await self._files.open(request)
        except SectorError:  # on ESTALE the kernel looks the name up again
            self._caches.attr_changed(request.ino)
            raise

    async def _write_back(self, opened: OpenedFile, position: int, data: bytes) -> None:
        """Takes a dirty page of a mapping."""
        opened.changer = opened.pid
        await opened.file.write(position, data)
        # No close will follow the unmapping. But an unlock commits all its pages at once.
        if opened.flushed and not opened.pages.writing_back:
            await trio.sleep(WRITEBACK_GATHER_SECONDS)
            await opened.file.flush()

    async def _close(self, file: File | LoggedFile, is_cached: bool) -> None:
        try:
            await file.close(patient=True)
        except Exception as error:
            errno_for("release", error)
        if is_cached:
            self._caches.closed(file.ino)

    async def _register(
        self, file: File | LoggedFile, flags: int, pid: int, reader: Reader | None = None
    ) -> FileInfo:
        """Makes a handle for a file that has just been opened."""
        fh = next(self._numbers)
        attr = file.attr
        keep_cache = self._caches.opened(attr)
        opened = OpenedFile(
            file, self._caches.pages(file.ino), flags, pid, attr.version, reader=reader
        )
        self._open[fh] = opened
        opened.pages.sizes.heard_from(pid)
        if opened.appends_through_pages:
            self._kernel.watch_probes(file.ino, 1)
        self._lock_guard.opened(file.ino, pid)
        file.before_change = lambda: self._lock_guard.check_write(opened.changer)
        if file.writable and pid:  # 0 stands for any process of another PID namespace
            self._writing.add((file.ino, pid))
        await self._caches.finish_opening(file.ino)
        if not flags & os.O_TRUNC:  # the open may itself have found the pages out of date
            await opened.pages.let_notices_arrive()
        return FileInfo(fh, direct_io=opened.is_direct, keep_cache=keep_cache)

    def _note_version(self, opened: OpenedFile) -> None:
        """Records the version of the kernel's pages. The kernel drops older ones only after the
        reply to the open, so this waits for the handle's first read or its release."""
        if opened.opened_version is not None:
            self._caches.note_version(opened.file.ino, opened.opened_version)
            opened.opened_version = None


def _wants(flags: int) -> tuple[bool, bool, bool]:
    """Returns whether an open reads, writes and truncates."""
    access = flags & os.O_ACCMODE
    return access != os.O_WRONLY, access != os.O_RDONLY, bool(flags & os.O_TRUNC)
