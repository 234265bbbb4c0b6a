"""The handlers that open, read, write and close files."""

import errno
import itertools
import mmap
import os
from dataclasses import dataclass

import trio
from pyfuse3 import EntryAttributes, FileInfo, RequestContext

from sectorfs.client.committed import Data
from sectorfs.client.file import File
from sectorfs.client.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount import _hooks
from sectorfs.mount.answers import Answer
from sectorfs.mount.caches import Caches, require_real
from sectorfs.mount.callers import caller_of, writer_of
from sectorfs.mount.handlers import errno_for, handler
from sectorfs.mount.views import OpenView, Views, is_virtual
from sectorfs.protocol.files import Create, Open
from sectorfs.protocol.namespace import JOBS_INO

FMODE_EXEC = 0x20  # among the flags of an open by execve
FULL_REQUEST = 1 << 19  # a write that long may have been cut from a longer one
APPENDS, WRITES_BACK = 1, 2  # the hooks' detail of a write
WRITEBACK_GATHER_SECONDS = 0.005


@dataclass(slots=True)
class OpenFile:
    file: File
    flags: int
    pid: int  # of the opener
    opened_version: int | None  # until it is noted as that of the kernel's pages
    flushed: bool = False  # so the program may have closed it

    @property
    def is_direct(self) -> bool:
        """The kernel would put an append into its pages at a stale end, and cut it in two at
        each page's edge. But it refuses to map a file that bypasses them."""
        return self.flags & (os.O_APPEND | os.O_ACCMODE) == os.O_APPEND | os.O_WRONLY


class Contents:
    def __init__(
        self, files: Files, caches: Caches, views: Views, nursery: trio.Nursery, *, sync: bool
    ) -> None:
        self._sync = sync  # the mount's option
        self._files = files
        self._caches = caches
        self._views = views
        self._nursery = nursery
        self._open: dict[int, OpenFile] = {}
        self._open_views: dict[int, OpenView] = {}
        self._writing: set[tuple[int, int]] = set()  # inode and pid
        self._numbers = itertools.count(1)

    def file(self, fh: int) -> File:
        if fh in self._open_views:
            raise SectorError(errno.EOPNOTSUPP)
        return self._open[fh].file

    def is_writing(self, ino: int, pid: int) -> bool:
        """If so, the process has yet to close the file, which commits it and reports any loss."""
        return (ino, pid) in self._writing

    @handler
    async def open(self, ino: int, flags: int, context: RequestContext) -> FileInfo:
        read, write, truncate = _wants(flags)
        caller = writer_of(context) if write or truncate else caller_of(context)
        if write or truncate:
            require_real(ino)
        if is_virtual(ino):
            fh = next(self._numbers)
            self._open_views[fh] = await self._views.open(caller, ino)
            return FileInfo(fh, direct_io=True, keep_cache=False)
        request = Open(caller, ino, read, write, truncate, execute=bool(flags & FMODE_EXEC))
        try:
            file = await self._files.open(request)
        except SectorError:  # on ESTALE the kernel looks the name up again
            self._caches.attr_changed(ino)
            raise
        if truncate:
            self._caches.attr_changed(ino)
        return self._register(file, flags, context.pid)

    @handler
    async def create(
        self, parent: int, name: bytes, mode: int, flags: int, context: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        require_real(parent)
        exclusive = bool(flags & os.O_EXCL)
        caller = writer_of(context, context.umask) if parent == JOBS_INO else caller_of(context)
        request = Create(caller, parent, name, mode, *_wants(flags), exclusive)
        asked = trio.current_time()
        file = await self._files.open(request)
        entry = self._caches.tell_new_entry((parent, name), Answer(file.attr, asked))
        return self._register(file, flags, context.pid), entry

    @handler
    async def read(self, fh: int, position: int, size: int) -> Data:
        direct = _hooks.detail()
        if view := self._open_views.get(fh):
            return await view.read(position, size)
        opened = self._open[fh]
        self._note_version(opened)
        self._caches.note_pages(opened.file.ino)
        began = trio.current_time()
        data = await opened.file.read(position, size)
        if len(data) < size and not direct:
            await self._caches.check_short_read(opened.file.ino, position + len(data), began)
        return data

    @handler
    async def write(self, fh: int, position: int, data: bytes) -> int:
        kind = _hooks.detail()
        opened = self._open[fh]
        file = opened.file
        if not opened.is_direct:
            self._caches.note_pages(file.ino)
        if kind != APPENDS:
            await file.write(position, data)
        elif opened.is_direct:
            await file.write(None, data, continues=len(data) >= FULL_REQUEST)
        else:
            # If its end was stale, the kernel drops the pages when it next learns the size.
            await file.write(None, data, continues=(position + len(data)) % mmap.PAGESIZE == 0)
        # After any other write, the kernel sends the fsync.
        if opened.is_direct and (self._sync or opened.flags & os.O_DSYNC):
            await file.sync()
        elif kind == WRITES_BACK and opened.flushed:  # no close will follow the unmapping
            await trio.sleep(WRITEBACK_GATHER_SECONDS)
            await file.flush()
        return len(data)

    @handler
    async def flush(self, fh: int) -> None:
        lock_owner = _hooks.detail()
        if opened := self._open.get(fh):
            self._writing.discard((opened.file.ino, opened.pid))
            opened.flushed = True
            try:
                await opened.file.flush()
            finally:
                self._caches.report_commits(opened.file.ino)
                await opened.file.unlock(lock_owner)

    @handler
    async def fsync(self, fh: int, data_only: bool) -> None:
        if opened := self._open.get(fh):
            await opened.file.sync()
            self._caches.report_commits(opened.file.ino)

    @handler
    async def release(self, fh: int) -> None:
        # No program waits for this, so it must not take up one of the handlers for long.
        if view := self._open_views.pop(fh, None):
            file = view.file
        else:
            opened = self._open.pop(fh)
            self._writing.discard((opened.file.ino, opened.pid))
            self._note_version(opened)
            file = opened.file
        if file:
            file.closing = True
            self._nursery.start_soon(self._close, file)

    async def _close(self, file: File) -> None:
        try:
            await file.close(patient=True)
        except Exception as error:
            errno_for("release", error)
        self._caches.closed(file.ino)

    def _register(self, file: File, flags: int, pid: int) -> FileInfo:
        fh = next(self._numbers)
        attr = file.attr
        opened = self._open[fh] = OpenFile(file, flags, pid, attr.version)
        if file.writable and pid:  # 0 stands for any process of another PID namespace
            self._writing.add((file.ino, pid))
        return FileInfo(
            fh, direct_io=opened.is_direct, keep_cache=self._caches.may_keep_pages(attr)
        )

    def _note_version(self, opened: OpenFile) -> None:
        """The kernel drops older pages only after our answer to the open, so not before now."""
        if opened.opened_version is not None:
            self._caches.note_version(opened.file.ino, opened.opened_version)
            opened.opened_version = None


def _wants(flags: int) -> tuple[bool, bool, bool]:
    """Whether an open reads, writes and truncates."""
    access = flags & os.O_ACCMODE
    return access != os.O_WRONLY, access != os.O_RDONLY, bool(flags & os.O_TRUNC)
