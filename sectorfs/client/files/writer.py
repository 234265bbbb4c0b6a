"""Buffering one file's writes under its lease.

Writes gather in batches. Each batch becomes one extent; several upload at once, and they are
committed in order. If one fails, all that is buffered is dropped, so the file never holds a later
write without an earlier one.
"""

import contextlib
import errno
import functools
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import trio

from sectorfs.auth.permissions import protected
from sectorfs.base.backoff import Backoff
from sectorfs.client.files.budget import MemoryBudget
from sectorfs.client.files.layout_cache import LayoutCache
from sectorfs.client.files.write_buffer import BufferedWrite, WriteBuffer
from sectorfs.client.session.client import Client
from sectorfs.client.session.upload import Upload
from sectorfs.dataplane.retry import RetryPolicy, retrying
from sectorfs.errors import Fenced, SectorError
from sectorfs.protocol.extents import NewExtent, Place, Placement, Slice
from sectorfs.protocol.files import (
    MAX_SLICES,
    Commit,
    Lease,
    ReleaseLease,
    TakeLease,
)
from sectorfs.protocol.namespace import IMMUTABLE, MAX_FILE_SIZE, PROTECTED, Attr
from sectorfs.protocol.sessions import Caller, Handle

log = logging.getLogger(__name__)

BATCH_BYTES = 8 << 20
GATHER_SECONDS = 0.5
WRITE_OVERHEAD = 512  # bytes of memory that any write costs, however short
FEWEST_BATCHES, MOST_BATCHES = 3, 10  # under way at once
SLOW_BATCH_SECONDS = 2.0
LONGEST_APPEND_SECONDS = 20.0  # a recall waits this long for one; the master waits longer
RECALL_POLL_SECONDS = 0.002
PLACEMENT_SECONDS = 10.0  # after which the master is asked again where to write
FULL_SECONDS = 3.0  # how long to wait for room: a deleted file's space takes a moment to return
MOST_BUFFERS = 64  # more than these are small, and quicker joined than sent one by one

# Whether more of the latest append is to come. The kernel sends a large one in several writes.
AppendContinues = Callable[[], Awaitable[bool]]


class FirstWrite(NamedTuple):
    """The content of a new file, which the change log has named but not stored."""

    content: bytes
    mtime: int
    due: float  # when its commit must start


@dataclass(eq=False, slots=True)
class WriteBatch:
    """Writes that will become one extent. Once it is sealed, it takes no more of them."""

    handle: Handle
    caller: Caller
    fence: int
    due: float  # when it is sealed at the latest
    buffer: WriteBuffer = field(default_factory=WriteBuffer)
    written: int = 0  # bytes, overwritten ones included
    charged: int = 0  # bytes reserved in the memory budget
    mtime: int = 0
    extent: NewExtent | None = None
    committed: bool = False
    sealed: trio.Event = field(default_factory=trio.Event)
    ended: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class FileWriter:
    """Buffers, uploads and commits this client's writes to one inode, and holds its lease."""

    loss_error = SectorError(errno.EIO)  # why writes were last dropped

    def __init__(
        self,
        client: Client,
        cache: LayoutCache,
        budget: MemoryBudget,
        nursery: trio.Nursery,
        *,
        on_commit: Callable[[], object],
        on_loss: Callable[[], object],
    ) -> None:
        self.losses = 0  # how often buffered writes were dropped
        self.is_writing = False
        self._client = client
        self._cache = cache
        self._budget = budget
        self._nursery = nursery
        self._on_commit = on_commit
        self._on_loss = on_loss
        self._ino = cache.attr.ino
        self._placement: Placement | None = None
        self._placed = 0.0  # when the master gave it
        self._batches: deque[WriteBatch] = deque()  # not yet committed, oldest first
        self._most_batches = FEWEST_BATCHES
        self._fence: int | None = None
        self._base_version = 0  # of the committed content that the batches lie over
        self._committing: trio.Event | None = None  # until the commit under way is answered
        self._released_fence = -1
        self._recalling = False
        self._append_continues: AppendContinues | None = None  # given with the latest write
        cache.on_new_version = self._discard_if_overtaken

    @functools.cached_property
    def _lock(self) -> trio.Lock:
        """Held to write, and to take or release the lease. A file that is only read needs none."""
        return trio.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether nothing is buffered or being committed."""
        return not self._batches and self._committing is None

    @property
    def buffered_end(self) -> int:
        return max([each.buffer.end for each in self._batches]) if self._batches else 0

    @property
    def size(self) -> int:
        return max(self._cache.attr.size, self.buffered_end)

    def overlay(self, attr: Attr) -> Attr:
        """The attributes that the file will have once what is buffered is committed."""
        if not self._batches:
            return attr
        size = self.size
        allocated = min(size, attr.allocated + sum(each.written for each in self._batches))
        mtime = self._batches[-1].mtime
        return msgspec.structs.replace(
            attr, size=size, allocated=allocated, mtime=mtime, ctime=max(attr.ctime, mtime)
        )

    def buffered(self, start: int, end: int) -> list[BufferedWrite]:
        """The buffered writes within a range, oldest first."""
        return [write for each in self._batches for write in each.buffer.within(start, end)]

    async def resolve_doubt(self) -> None:
        """Waits until it is known whose commit made the file's new version.

        If it was our own, the buffered writes still belong over it. If it was another client's,
        they are lost.
        """
        while self._committing is not None and self._cache.attr.version > self._base_version:
            await self._committing.wait()

    def adopt(self, lease: Lease) -> None:
        """Takes on a lease from the master, unless it has been released in the meantime."""
        if lease.fence == self._fence:  # it has been ours throughout, and so has every change
            self._base_version = max(self._base_version, lease.attr.version)
        self._cache.observe(lease.attr)
        if lease.fence > self._released_fence:
            self._fence = lease.fence
            self._placement, self._placed = lease.placement, trio.current_time()

    def take_over(
        self,
        handle: Handle,
        caller: Caller,
        first: FirstWrite | None,
        goes_on: AppendContinues | None,
    ) -> None:
        """Carries on from the change log, whose handle has just come with the lease."""
        self._append_continues = goes_on
        if first:
            assert self._fence is not None
            self._budget.charge(len(first.content) + WRITE_OVERHEAD)
            batch = self._begin(handle, caller, self._fence)
            self._add(batch, 0, memoryview(first.content))
            batch.mtime, batch.due = first.mtime, first.due

    async def write(
        self,
        handle: Handle,
        caller: Caller,
        position: int | None,
        data: bytes,
        goes_on: AppendContinues | None,
    ) -> None:
        losses = self.losses
        # Appends may follow each other too closely for a recall to find a gap by itself.
        if self._recalling and self._append_continues and not await self._append_continues():
            while self._recalling:
                await trio.sleep(RECALL_POLL_SECONDS)
        await self._acquire_lock()
        self.is_writing = True
        try:
            for offset in range(0, len(data), BATCH_BYTES):
                part = memoryview(data)[offset : offset + BATCH_BYTES]
                while len(self._batches) >= self._most_batches and not self._open_batch():
                    await self._batches[0].ended.wait()
                await self._budget.reserve(len(part) + WRITE_OVERHEAD)
                try:
                    fence = await self._hold_lease(handle)
                    position = self.size if position is None else position
                    if self.losses != losses:
                        raise self.loss_error
                    if position + len(data) > MAX_FILE_SIZE:
                        raise SectorError(errno.EFBIG)
                    # The master would refuse the commit, and all that is buffered with it.
                    if (flags := self._cache.attr.flags) & PROTECTED and (
                        flags & IMMUTABLE or position + offset < self.size
                    ):
                        raise protected(self._cache.attr)
                except BaseException:
                    self._budget.release(len(part) + WRITE_OVERHEAD)
                    raise
                batch = self._open_batch() or self._begin(handle, caller, fence)
                self._add(batch, position + offset, part)
            self._append_continues = goes_on
        finally:
            self.is_writing = False
            self._lock.release()

    async def flush(self) -> None:
        """Returns when all that was buffered is committed, or counted in `losses`."""
        if self._batches:
            last = self._batches[-1]
            last.sealed.set()
            await last.ended.wait()

    @contextlib.asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Commits what is buffered, and holds further writes back until the block ends."""
        async with self._lock:
            await self.flush()
            try:
                yield
            except SectorError:
                self._fence = None  # taking it again shows whether the change was made after all
                raise

    async def rearrange(
        self, handle: Handle, slices: list[Slice], holes: list[tuple[int, int]], size: int
    ) -> None:
        """Commits a change that stores no new bytes."""
        async with self.drained():
            fence = await self._hold_lease(handle)
            await self._send(Commit(handle, fence, [], slices, size, time.time_ns(), holes))

    def recall(self, fence: int) -> None:
        if not self._recalling:
            self._recalling = True
            self._nursery.start_soon(self._release, fence)

    def recheck_lease(self) -> None:
        """The lease may have ended, so the next write must ask for it before it is buffered."""
        if not self._batches:
            self._fence = None

    def discard_writes(self, error: SectorError) -> None:
        """Drops what is buffered, and counts a loss for the open files to report."""
        self._fence = None
        self._cache.forget()
        if not self._batches:
            return
        log.error("buffered writes to inode %d are lost: %s", self._ino, error)
        is_telling = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        code = error.errno if is_telling else errno.EIO
        self.loss_error = SectorError(code, f"buffered writes were lost: {error}")
        self.losses += 1
        while self._batches:
            self._batches.pop().scope.cancel()
        self._on_loss()

    def lose_session(self) -> None:
        self._released_fence = -1  # a restored master may count from an earlier fence
        self.discard_writes(Fenced("the session with the master ended"))

    async def _acquire_lock(self) -> None:
        try:
            self._lock.acquire_nowait()  # spares most writes a pass through the scheduler
        except trio.WouldBlock:
            await self._lock.acquire()

    async def _hold_lease(self, handle: Handle) -> int:
        if self._fence is None:
            lease = await self._client.call(TakeLease(handle))
            self.adopt(lease)
            self._fence = lease.fence
        return self._fence

    async def _release(self, fence: int) -> None:
        latest = trio.current_time() + LONGEST_APPEND_SECONDS
        while True:
            async with self._lock:
                goes_on = self._append_continues
                if not (goes_on and trio.current_time() < latest and await goes_on()):
                    self._append_continues = None
                    await self.flush()
                    self._recalling = False
                    self._released_fence = max(self._released_fence, fence)
                    if self._fence == fence:
                        self._fence = None
                    with contextlib.suppress(SectorError):  # the master will ask again
                        await self._client.call(ReleaseLease(self._ino, fence))
                    return
            await trio.sleep(RECALL_POLL_SECONDS)

    def _open_batch(self) -> WriteBatch | None:
        if self._batches and not self._batches[-1].sealed.is_set():
            return self._batches[-1]
        return None

    def _begin(self, handle: Handle, caller: Caller, fence: int) -> WriteBatch:
        batch = WriteBatch(handle, caller, fence, trio.current_time() + GATHER_SECONDS)
        predecessor = None
        if self._batches:
            predecessor = self._batches[-1].ended
        else:
            self._base_version = self._cache.attr.version
        self._nursery.start_soon(self._store, batch, predecessor)
        self._batches.append(batch)
        return batch

    def _add(self, batch: WriteBatch, position: int, data: memoryview) -> None:
        batch.buffer.add(position, data)
        batch.mtime = time.time_ns()
        batch.written += len(data)
        batch.charged += len(data) + WRITE_OVERHEAD
        if batch.charged >= BATCH_BYTES or len(batch.buffer) >= MAX_SLICES - 1:
            batch.sealed.set()

    async def _store(self, batch: WriteBatch, predecessor: trio.Event | None) -> None:
        upload = Upload(self._client)
        try:
            with batch.scope:
                if not batch.sealed.is_set():
                    with trio.move_on_at(batch.due):
                        await batch.sealed.wait()
                    batch.sealed.set()
                began = trio.current_time()
                policy = _write_policy(self._client.config.deadline)
                batch.extent = await retrying(policy, lambda: self._try_upload(upload, batch))
                if predecessor is not None:
                    await predecessor.wait()
                if batch in self._batches:
                    await self._commit_uploaded()
                self._adjust_depth(trio.current_time() - began)
        except SectorError as error:
            if batch in self._batches:
                self.discard_writes(error)
        except Exception:
            log.exception("storing writes to inode %d met a bug", self._ino)
            self.discard_writes(SectorError(errno.EIO, "internal error"))
        finally:
            upload.close(committed=batch.committed)
            self._budget.release(batch.charged)
            batch.ended.set()

    async def _try_upload(self, upload: Upload, batch: WriteBatch) -> NewExtent:
        buffers = batch.buffer.content()
        if len(buffers) > MOST_BUFFERS:
            buffers = [memoryview(b"".join(buffers))]
        try:
            if self._placement is None or trio.current_time() > self._placed + PLACEMENT_SECONDS:
                self._placement = await self._client.call(Place(batch.caller, self._ino))
                self._placed = trio.current_time()
            return await upload.add(buffers, self._placement)
        except SectorError:
            self._placement = None  # so that the next try may be sent to other slaves
            raise

    async def _commit_uploaded(self, most: int = MOST_BATCHES) -> None:
        """Commits the oldest batch, with those behind it that are ready and lie further on. A
        distant master then costs a round trip for several batches, not for each."""
        group: list[WriteBatch] = []
        extents: list[NewExtent] = []
        slices: list[Slice] = []
        for batch in itertools.islice(self._batches, most):
            if batch.extent is None or (group and batch.buffer.start < group[-1].buffer.end):
                break
            more = batch.buffer.slices(batch.extent.id)
            if len(slices) + len(more) > MAX_SLICES:
                break
            group.append(batch)
            extents.append(batch.extent)
            slices += more
        first, last = group[0], group[-1]
        size, mtime = last.buffer.end, last.mtime
        committing = self._committing = trio.Event()
        try:
            self._base_version = await self._send(
                Commit(first.handle, first.fence, extents, slices, size, mtime)
            )
        except SectorError as error:
            if error.errno != errno.EDQUOT or first is last:
                raise
            group = []
        finally:
            self._committing = None
            committing.set()
        for batch in group:
            batch.committed = True
            if batch in self._batches:
                self._batches.remove(batch)
        self._discard_if_overtaken()
        if not group and first in self._batches:  # alone, it may fit the quota
            await self._commit_uploaded(most=1)

    async def _send(self, commit: Commit) -> int:
        """Returns the version that the commit made."""
        attr = await self._client.call(commit)
        self._cache.observe(attr, ours=True)
        self._on_commit()
        return attr.version

    def _discard_if_overtaken(self) -> None:
        """A version that is not ours shows that the master has revoked the lease. The buffered
        writes can then never be committed, and must not hide what the new holder wrote."""
        is_newer = self._cache.attr.version > self._base_version
        if self._batches and is_newer and self._committing is None:
            self.discard_writes(Fenced("the lease has ended, and another client has written"))

    def _adjust_depth(self, seconds: float) -> None:
        """Allows more batches at once on a quick link, and fewer on a slow one, where a recall of
        the lease would have to wait for them all."""
        step = 1 if seconds < SLOW_BATCH_SECONDS else -1
        self._most_batches = min(max(self._most_batches + step, FEWEST_BATCHES), MOST_BATCHES)


@functools.cache
def _write_policy(seconds: float) -> RetryPolicy:
    return RetryPolicy(seconds, seconds_when_full=FULL_SECONDS, backoff=Backoff(factor=2))
