"""One opening of a file, and the state that all openings of it in this client share."""

import contextlib
import errno
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import trio
from msgspec.structs import replace

from sectorfs.base.tasks import open_background
from sectorfs.client.files.layout_cache import Data, LayoutCache
from sectorfs.client.files.readahead import ReadAhead
from sectorfs.client.files.writer import AppendContinues, FileWriter, FirstWrite
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.errors import Fenced, SectorError
from sectorfs.protocol.files import (
    LOCK_END,
    CancelLockWait,
    Close,
    FindConflict,
    Lock,
    LockKind,
    Open,
    SetLock,
)
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import FIRST_LOGGED_HANDLE, Caller, Handle
from sectorfs.protocol.slices import clip, shifted

Result = TypeVar("Result")
Locker = tuple[int, bool]  # a lock owner, and whether its locks are flock's

LOCK_WAIT_SECONDS = 20.0  # for one request; a blocking lock asks again and again
CLONE_TRIES = 3


def evicted_while_open() -> SectorError:
    why = "an admin evicted this client while the file was open for writing: open it again"
    return SectorError(errno.EIO, why)


@dataclass(slots=True)
class SharedFile:
    """The state of one inode, which all its openings in this client share."""

    cache: LayoutCache
    writer: FileWriter
    files: set["File"] = field(default_factory=set)
    lockers: dict[Locker, "File"] = field(default_factory=dict)  # who may hold locks, through what
    exclusive: set[Locker] = field(default_factory=set)  # those who may hold exclusive ones

    def forget_locker(self, locker: Locker) -> None:
        self.lockers.pop(locker, None)
        self.exclusive.discard(locker)


class File:
    """One opening of a file, like a file descriptor.

    If buffered writes are lost, every `flush` and `close` raises, until a `write` or `sync` has
    reported the loss. If the session ends, the file is opened again in the next one, unless it was
    locked, or it was open for writing and the client was evicted.
    """

    is_evicted = False

    def __init__(
        self,
        client: Client,
        shared: SharedFile,
        handle: Handle,
        reopen: Open,
        read_ahead: ReadAhead,
        on_closed: Callable[["File"], None],
        flush_all: Callable[[float | None], Awaitable[None]],
    ) -> None:
        self.ino = handle.ino
        self.writable = handle.writable
        self.lost_locks = False
        # A check that may refuse a change. It runs again if a new session repeats the change.
        self.before_change: Callable[[], Awaitable[None]] | None = None
        self.closing = False
        self.closed = trio.Event()
        self._client = client
        self._shared = shared
        self._cache = shared.cache
        self._writer = shared.writer
        self._handle = handle
        self._reopen = reopen
        self._read_ahead = read_ahead
        self._on_closed = on_closed
        self._flush_all = flush_all
        self._losses_at_open = self._losses_reported = shared.writer.losses

    async def __aenter__(self) -> "File":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @functools.cached_property
    def _reopening(self) -> trio.Lock:
        return trio.Lock()

    @property
    def attr(self) -> Attr:
        """As last heard from the master, with what is buffered here."""
        return self._writer.overlay(self._cache.attr)

    @property
    def size(self) -> int:
        return self._writer.size

    @property
    def opener(self) -> Caller:
        return self._reopen.caller

    @property
    def is_passive(self) -> bool:
        """Whether a flush has nothing to do: it cannot write, and this client holds no lock."""
        return not (self.writable or self._shared.lockers)

    def holds_exclusive(self, owner: int, flock: bool) -> bool:
        return (owner, flock) in self._shared.exclusive

    async def handle(self) -> Handle:
        """The file's handle. If its session has ended, the file is opened again first."""
        self._require_locks()
        if not self._client.holds(self._handle):
            if self.is_evicted:
                raise evicted_while_open()
            async with self._reopening:
                if not self._client.holds(self._handle):
                    # It may have become append-only, which each write is checked for.
                    opened = await self._client.call(replace(self._reopen, append=True))
                    self._handle = opened.handle
                    self._cache.observe(opened.attr)
        return self._handle

    async def read(self, position: int, size: int) -> Data:
        """Returns fewer than `size` bytes only at the file's end."""
        end = position + size
        is_plain = self._writer.is_idle and not self.lost_locks and self._client.holds(self._handle)
        if is_plain and (prefetched := self._cache.read_prefetched(position, end)):
            return prefetched
        await self._writer.resolve_doubt()
        losses = self._writer.losses
        # These are taken first, since a commit during the read would remove them from the buffer.
        buffered = self._writer.buffered(position, end)
        length = min(end, self._writer.buffered_end) - position
        if len(buffered) == 1 and len(buffered[0].data) == size and not self.lost_locks:
            return buffered[0].data
        committed = min(end, self._cache.attr.size) - position
        data = await self._use(lambda handle: self._read_ahead.read(handle, position, end))
        if not buffered and len(data) >= length:
            return data
        await self._writer.resolve_doubt()
        if losses != self._writer.losses:
            return await self.read(position, size)
        if len(data) < committed:  # it was truncated meanwhile, so what is missing is no hole
            return await self.read(position, size)
        merged = bytearray(data).ljust(length, b"\0")
        for write in buffered:
            merged[write.position - position : write.end - position] = write.data
        return merged

    async def read_copy(self, slave: int, position: int, size: int) -> Data:
        """Reads from one slave's replica, and raises EIO for ranges that it lacks."""
        end = position + size
        return await self._use(lambda handle: self._cache.read(handle, position, end, slave))

    async def write(
        self, position: int | None, data: bytes, *, goes_on: AppendContinues | None = None
    ) -> None:
        """Buffers `data`. With no `position` it goes to the file's true end.

        `goes_on` says whether the rest of this append is still to come, so that another client's
        must wait.
        """
        self._require_writable()

        def write(handle: Handle) -> Awaitable[None]:
            self._raise_loss()
            return self._writer.write(handle, self._reopen.caller, position, data, goes_on)

        try:
            await self._change(write)
        except SectorError as error:
            if error is self._writer.loss_error:
                self._losses_reported = self._writer.losses
            raise

    def take_over(self, first: FirstWrite | None, goes_on: AppendContinues | None) -> None:
        """As `FileWriter.take_over`."""
        self._writer.take_over(self._handle, self._reopen.caller, first, goes_on)

    async def flush(self) -> None:
        """Returns when what was written is durable and visible everywhere."""
        if self.writable:
            await self._writer.flush()
            self._raise_loss()

    async def sync(self) -> None:
        """Like `flush`, for whatever any opening of the file wrote."""
        await self._writer.flush()
        try:
            self._raise_loss()
        finally:
            self._losses_reported = self._writer.losses

    async def grow(self, size: int) -> None:
        await self._rearrange([], size)

    async def punch(self, start: int, end: int, *, grow: bool = False) -> None:
        await self._rearrange([(start, end)], end if grow else 0)

    async def seek(self, position: int, *, hole: bool) -> int:
        """As SEEK_HOLE and SEEK_DATA do."""
        await self._writer.flush()
        return await self._use(lambda handle: self._cache.seek(handle, position, hole=hole))

    async def clone(self, source: "File", start: int, position: int, size: int) -> int:
        """Copies up to `size` bytes at `start` of `source` to `position`, by sharing its extents.

        Returns how many, which is 0 only at the source's end.
        """
        self._require_writable()
        await source._writer.flush()
        for _ in range(CLONE_TRIES - 1):
            try:
                return await self._clone_window(source, start, position, size)
            except SectorError as error:
                if error.errno not in (errno.ESTALE, errno.EKEYEXPIRED):
                    raise
                source._cache.forget()
        return await self._clone_window(source, start, position, size)

    async def find_conflict(self, lock: Lock) -> Lock | None:
        await self._wait_for_closing_lockers()
        return await self._use(lambda handle: self._client.call(FindConflict(handle, lock)))

    async def lock(self, lock: Lock, wait: float = 0.0) -> None:
        """Takes, changes or releases a lock. Raises EAGAIN if it is not free within `wait`."""
        locker = (lock.owner, lock.flock)
        if lock.kind is LockKind.NONE and locker not in self._shared.lockers:
            return
        await self._flush_guarded(locker, lock.kind)
        if lock.kind is not LockKind.NONE:
            await self._wait_for_closing_lockers()
        seconds = self._client.config.deadline + wait
        try:
            attr = await self._use(
                lambda handle: self._client.call(SetLock(handle, lock, wait), seconds=seconds)
            )
        except SectorError as error:
            if error.errno == errno.EIO and not self.lost_locks:  # it may have been granted
                self._shared.lockers[locker] = self
            raise
        self._cache.observe(attr)
        if lock.kind is LockKind.EXCLUSIVE:
            self._shared.exclusive.add(locker)
        if lock.kind is not LockKind.NONE:
            self._shared.lockers[locker] = self
        elif (lock.start, lock.end) == (0, LOCK_END):
            self._shared.forget_locker(locker)

    async def wait_for_lock(self, lock: Lock, interrupted: trio.Event) -> None:
        """Returns with the lock, or raises EINTR without it."""

        async def cancel_when_interrupted() -> None:
            await interrupted.wait()
            while True:  # a cancellation may overtake the request that it is meant for
                with contextlib.suppress(SectorError):
                    await self._client.call(CancelLockWait(self.ino, lock.owner))
                await trio.sleep(0.1)

        async with open_background() as nursery:
            nursery.start_soon(cancel_when_interrupted)
            while not interrupted.is_set():
                try:
                    return await self.lock(lock, LOCK_WAIT_SECONDS)
                except SectorError as error:
                    if error.errno not in (errno.EAGAIN, errno.EINTR):
                        raise
        raise SectorError(errno.EINTR)

    async def unlock(self, owner: int) -> None:
        """Releases all the fcntl locks of one owner."""
        if self._shared.lockers:
            await self.lock(Lock(LockKind.NONE, owner, 0, LOCK_END, 0, False))

    def close_at_once(self) -> bool:
        """Closes the file without a task, unless it has to wait. Returns whether it did."""
        if self._shared.lockers:
            return False
        if self.writable and not (self._writer.is_idle and self._may_queue_close()):
            return False
        self.closing = True
        self._read_ahead.drop()
        self._stop_writing()
        self._client.closes.add([self._handle])
        self._on_closed(self)
        self.closed.set()
        return True

    async def close(self, *, patient: bool = False) -> None:
        """Commits what was written, and releases the file's locks and handle.

        With `patient`, it waits for the master as long as the session lasts, so that no lock or
        lease outlives the file.
        """
        self.closing = True
        self._read_ahead.drop()
        try:
            await self.flush()
        finally:
            try:
                await self._release_locks_and_handle(FOREVER if patient else None)
            finally:
                self._on_closed(self)
                self.closed.set()

    async def _flush_guarded(
        self, locker: Locker, kind: LockKind, seconds: float | None = None
    ) -> None:
        """Commits writes before a lock changes, so that its next holder sees them.

        An exclusive lock may guard other files too, so giving one up commits every file.
        """
        if locker in self._shared.exclusive and kind is not LockKind.EXCLUSIVE:
            await self._flush_all(seconds)
        else:
            await self._writer.flush()

    async def _wait_for_closing_lockers(self) -> None:
        """A program's close returns before its locks have ended. They must not stand in the way of
        its next lock, nor take that with them if the kernel gives it the same owner."""
        with trio.move_on_after(self._client.config.deadline):
            for file in [file for file in self._shared.lockers.values() if file.closing]:
                await file.closed.wait()
            return
        raise SectorError(errno.EIO, "the locks of a closed file could not be released")

    async def _release_locks_and_handle(self, seconds: float | None) -> None:
        lockers = self._shared.lockers
        for owner, flock in [locker for locker, file in lockers.items() if file is self]:
            await self._flush_guarded((owner, flock), LockKind.NONE, seconds)
            everything = Lock(LockKind.NONE, owner, 0, LOCK_END, 0, flock)
            with contextlib.suppress(SectorError):  # then it ends with the session
                await self._client.call(SetLock(self._handle, everything), seconds=seconds)
            self._shared.forget_locker((owner, flock))
        lost_writes = self._writer.losses != self._losses_at_open
        is_queued = not self.writable or self._may_queue_close()
        self._stop_writing()
        if is_queued:
            self._client.closes.add([self._handle])
            return
        with contextlib.suppress(Fenced):
            await self._client.call(Close(self._handle, lost_writes), seconds=seconds)

    def _may_queue_close(self) -> bool:
        """For a writer. Those of the change log come by the thousand."""
        is_whole = self._writer.losses == self._losses_at_open
        return is_whole and self._handle.number >= FIRST_LOGGED_HANDLE

    def _stop_writing(self) -> None:
        writable, self.writable = self.writable, False
        if writable and not any(file.holds_for_writing() for file in self._shared.files):
            self._writer.recheck_lease()

    def holds_for_writing(self) -> bool:
        return self.writable and self._client.holds(self._handle)

    async def _use(self, action: Callable[[Handle], Awaitable[Result]]) -> Result:
        """Runs `action` with the handle, and once more if the session ends meanwhile."""
        handle = await self.handle()
        try:
            return await action(handle)
        except Fenced:
            if self._client.holds(handle):
                raise
        return await action(await self.handle())

    async def _change(self, action: Callable[[Handle], Awaitable[None]]) -> None:
        async def checked(handle: Handle) -> None:
            if self.before_change:
                await self.before_change()
            await action(handle)

        await self._use(checked)

    def _require_writable(self) -> None:
        if not self.writable:
            raise SectorError(errno.EBADF, "the file is not open for writing")

    def _raise_loss(self) -> None:
        if self._losses_reported != self._writer.losses:
            raise self._writer.loss_error.with_traceback(None)
        self._require_locks()

    def _require_locks(self) -> None:
        if self.lost_locks:
            raise SectorError(errno.EIO, "the locks on this file were lost: open it again")

    async def _rearrange(self, holes: list[tuple[int, int]], size: int) -> None:
        self._require_writable()
        await self._change(lambda handle: self._writer.rearrange(handle, [], holes, size))

    async def _clone_window(self, source: "File", start: int, position: int, size: int) -> int:
        layout = await source._use(lambda handle: source._cache.layout_at(handle, start))
        if layout is None or not size:
            return 0
        size = min(size, layout.end - start)
        slices = shifted(clip(layout.slices, start, start + size), position - start)
        end = position + size
        await self._change(
            lambda handle: self._writer.rearrange(handle, slices, [(position, end)], end)
        )
        return size
