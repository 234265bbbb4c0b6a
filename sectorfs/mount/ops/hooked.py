"""The handlers for the requests that pyfuse3 lacks, which come through `kernel/_hooks.c`."""

import contextlib
import errno
import fcntl

import trio

from sectorfs.base import linux
from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.kernel.callers import caller_with
from sectorfs.mount.kernel.interface import Kernel
from sectorfs.mount.ops.files import FileOps
from sectorfs.mount.ops.flags import FlagOps
from sectorfs.mount.ops.handlers import errno_for
from sectorfs.protocol.files import LOCK_END, Lock, LockKind
from sectorfs.protocol.quotas import GetFolderSpace

MAX_LOCK_WAITERS = 1024
# close() returns before its flock is released, so the next taker allows a snapshot for that.
FLOCK_GRACE_SECONDS = 0.1
LONGEST_COPY = 1 << 30  # the reply counts in 32 bits

KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 0x01, 0x02, 0x10
LOCK_KINDS = {
    fcntl.F_UNLCK: LockKind.NONE,
    fcntl.F_RDLCK: LockKind.SHARED,
    fcntl.F_WRLCK: LockKind.EXCLUSIVE,
}
LOCK_TYPES = {kind: number for number, kind in LOCK_KINDS.items()}


class HookedOps:
    """Handles locks, fallocate, lseek, copy_file_range, chattr's flags and probes.

    Each request must get exactly one reply. So a handler ends by replying, or raises before it has.
    """

    def __init__(
        self,
        files: Files,
        kernel: Kernel,
        caches: MountCaches,
        file_ops: FileOps,
        flags: FlagOps,
        nursery: trio.Nursery,
    ) -> None:
        self._files = files
        self._kernel = kernel
        self._caches = caches
        self._file_ops = file_ops
        self._file = file_ops.file
        self._flags = flags
        self._nursery = nursery
        self._interruptions: dict[int, trio.Event] = {}
        self._waiters = 0

    def submit(self, operation: str, request: int, arguments: tuple[int, ...]) -> None:
        """Starts the method that is named `operation`. The hooks call it for each request."""
        if operation == "probe" and not self._caches.probed(*arguments):  # most need no task
            self._kernel.reply_error(request, errno.ENODATA)
            return
        self._interruptions[request] = trio.Event()
        self._nursery.start_soon(self._answer, operation, request, arguments)

    def interrupt(self, request: int) -> None:
        """The request's caller has had a signal."""
        if request in self._interruptions:
            self._interruptions[request].set()

    async def getlk(
        self, request: int, fh: int, owner: int, kind: int, start: int, length: int
    ) -> None:
        wanted = _lock(kind, owner, start, length, 0, flock=False)
        if other := await (await self._file(fh)).find_conflict(wanted):
            length = 0 if other.end == LOCK_END else other.end - other.start
            self._kernel.reply_lock(request, LOCK_TYPES[other.kind], other.start, length, other.pid)
        else:
            self._kernel.reply_lock(request, fcntl.F_UNLCK, 0, 0, 0)

    async def setlk(
        self,
        request: int,
        fh: int,
        owner: int,
        kind: int,
        start: int,
        length: int,
        pid: int,
        flock: bool,
        wait: bool,
    ) -> None:
        file = await self._file(fh)
        # The kernel's name for an flock's owner is an address, which the next open may reuse.
        lock = _lock(kind, fh if flock else owner, start, length, pid, flock=flock)
        if lock.kind is not LockKind.EXCLUSIVE:
            await self._file_ops.before_unlocking(file, lock)
        if not wait or lock.kind is LockKind.NONE:
            await file.lock(lock, FLOCK_GRACE_SECONDS if flock else 0.0)
        elif self._waiters >= MAX_LOCK_WAITERS:
            raise SectorError(errno.ENOLCK)
        else:
            self._waiters += 1
            try:
                await file.wait_for_lock(lock, self._interruptions[request])
            finally:
                self._waiters -= 1
        await self._caches.pages(file.ino).finish_dropping()
        self._kernel.reply_error(request, 0)

    async def fallocate(
        self, request: int, fh: int, mode: int, start: int, length: int, pid: int
    ) -> None:
        file = await self._file(fh)
        end = start + length
        grows = not mode & KEEP_SIZE
        if mode & ~(KEEP_SIZE | PUNCH_HOLE | ZERO_RANGE):
            raise SectorError(errno.EOPNOTSUPP)
        if not mode & (PUNCH_HOLE | ZERO_RANGE):
            # Every write takes new space, so none can be set aside; but what cannot fit is refused.
            space = await self._files.client.call(GetFolderSpace(file.opener, file.ino))
            needed = length - file.attr.allocated
            if space.quota_room is not None and needed > space.quota_room:
                raise SectorError(errno.EDQUOT)
            if needed > space.available:
                raise SectorError(errno.ENOSPC)
        async with self._file_ops.changing(fh, pid) as pages:
            if mode & (PUNCH_HOLE | ZERO_RANGE):
                await file.punch(start, end, grow=grows)
            elif grows:
                await file.grow(end)
            if grows:
                await pages.extended(end, end)
        self._kernel.reply_error(request, 0)

    async def lseek(self, request: int, fh: int, position: int, whence: int) -> None:
        if position < 0:
            raise SectorError(errno.ENXIO)
        found = await (await self._file(fh)).seek(position, hole=whence == linux.SEEK_HOLE)
        self._kernel.reply_offset(request, found)

    async def copy_file_range(
        self,
        request: int,
        source_fh: int,
        start: int,
        target_fh: int,
        position: int,
        size: int,
        pid: int,
    ) -> None:
        copied = await self._file_ops.copy_small(source_fh, start, target_fh, position, size, pid)
        if copied is not None:
            self._kernel.reply_count(request, copied)
            return
        source, target = await self._file(source_fh), await self._file(target_fh)
        size = min(size, LONGEST_COPY)
        copied = 0
        async with self._file_ops.changing(target_fh, pid) as pages:
            while count := await target.clone(
                source, start + copied, position + copied, size - copied
            ):
                copied += count
                if copied == size:
                    break
            if copied:
                await pages.extended(position, position + copied)
        self._kernel.reply_count(request, copied)

    async def get_flags(
        self, request: int, ino: int, uid: int, gid: int, pid: int, is_wide: int
    ) -> None:
        flags = await self._flags.get(caller_with(uid, gid, pid), ino)
        self._kernel.reply_flags(request, flags, is_wide)

    async def set_flags(
        self, request: int, ino: int, uid: int, gid: int, pid: int, flags: int
    ) -> None:
        await self._flags.set(caller_with(uid, gid, pid), ino, flags, pid)
        self._kernel.reply_ioctl_done(request)

    async def probe(self, request: int, ino: int, pid: int) -> None:
        """Handles the request for `security.capability` that comes before each write, where it must
        wait (see `cache.append_gate`)."""
        with contextlib.suppress(KeyError):  # it has just been closed
            await self._caches.pages(ino).prepare_append()
        self._kernel.reply_error(request, errno.ENODATA)

    async def _answer(self, operation: str, request: int, arguments: tuple[int, ...]) -> None:
        try:
            await getattr(self, operation)(request, *arguments)
        except Exception as error:
            self._kernel.reply_error(request, errno_for(operation, error))
        finally:
            del self._interruptions[request]


def _lock(kind: int, owner: int, start: int, length: int, pid: int, *, flock: bool) -> Lock:
    return Lock(LOCK_KINDS[kind], owner, start, start + length if length else LOCK_END, pid, flock)
