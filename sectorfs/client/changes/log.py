"""The ordered log of a mount's changes, and the sending of its batches.

Changes gather in the newest batch. Its bytes become one extent, the *bundle*, and the master
applies all of it in one transaction. Batches upload side by side, and are applied in order.
If one is lost, so is every later one, and the store never holds a change without those before it.
"""

import errno
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from sectorfs.base.backoff import Backoff
from sectorfs.client.changes.space import BundleSpace, BundleSpaces
from sectorfs.client.changes.view import FolderView
from sectorfs.client.files.budget import MemoryBudget
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.client.session.upload import Upload
from sectorfs.dataplane.retry import Retry, RetryPolicy
from sectorfs.errors import SectorError
from sectorfs.protocol.changes import (
    MAX_CHANGES,
    ApplyBatch,
    BatchApplied,
    LoggedChange,
    LoggedOpen,
    LoggedWrite,
)
from sectorfs.protocol.extents import NewExtent
from sectorfs.protocol.files import Opened

log = logging.getLogger(__name__)

GATHER_SECONDS = 0.25  # which leaves as long again to store the batch within half a second
FULL_CHANGES = MAX_CHANGES // 4  # the master serves nobody else while it applies a batch
FULL_BYTES = 4 << 20
MOST_BATCHES = 8
# Calls that waited together may add a few more. With these, and the files that are yet to be
# logged, a log stays within UNSENT_BYTES and UNSENT_FILES, on which quotas rely.
OVERFULL_BATCHES = 12
LONGEST_SHARED_WAIT = 1.0  # for a bundle that can be left out, since other calls wait behind it


@dataclass(slots=True)
class _Bundle:
    index: int
    buffers: list[memoryview] = field(default_factory=list)
    size: int = 0


@dataclass(eq=False, slots=True)
class LogBatch:
    """Changes that the master will apply in one transaction."""

    changes: list[LoggedChange] = field(default_factory=list)
    bundles: dict[BundleSpace, _Bundle] = field(default_factory=dict)
    size: int = 0  # of the bundles, which are charged to the memory budget
    touched: set[int] = field(default_factory=set)  # the inodes whose state it changes
    released: dict[int, FolderView] = field(default_factory=dict)  # whose leases it gives back
    # For each LoggedOpen, what takes its handle, or else None if the batch is lost.
    takers: list[Callable[[Opened | None], None]] = field(default_factory=list)
    write_back: bool = False  # some of its calls have returned, so nobody will hear of a failure
    # Set if the writes of its new files in `close` folders were left out, since they could not be
    # stored at once. Those files are still open, and their own writers then store them.
    writes_left_out: bool = False
    error: SectorError | None = None
    is_near_quota: bool = False  # as the master has answered
    is_sealed: bool = False
    is_wanted: bool = False  # a call waits for it
    wake: trio.Event = field(default_factory=trio.Event)
    ended: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class ChangeLog:
    """Takes changes in order, and sends them. The methods that add to it never wait."""

    def __init__(
        self, client: Client, spaces: BundleSpaces, budget: MemoryBudget, nursery: trio.Nursery
    ) -> None:
        self.on_applied: Callable[[LogBatch], None] = lambda batch: None
        self.on_lost: Callable[[list[LogBatch], SectorError], None] = lambda batches, error: None
        self.is_stalled = False  # a batch has failed, and is being tried again
        self.is_overfull = False
        self._client = client
        self._spaces = spaces
        self._budget = budget
        self._nursery = nursery
        self._batches: deque[LogBatch] = deque()  # not yet applied, oldest first

    def batch(self) -> LogBatch:
        """The batch that takes changes now. What is added before the next await stays together."""
        if self._batches and not (last := self._batches[-1]).is_sealed:
            if len(last.changes) < FULL_CHANGES and last.size < FULL_BYTES:
                return last
            last.is_sealed = True
            last.wake.set()
        self._batches.append(batch := LogBatch())
        self.is_overfull = len(self._batches) >= OVERFULL_BATCHES
        self._nursery.start_soon(self._run, batch, trio.current_time() + GATHER_SECONDS)
        return batch

    def add(self, change: LoggedChange, write_back: bool, *inos: int) -> LogBatch:
        batch = self.batch()
        batch.changes.append(change)
        batch.touched.update(inos)
        batch.write_back |= write_back
        return batch

    def add_write(
        self, batch: LogBatch, space: BundleSpace, time: int, ino: int, position: int, data: bytes
    ) -> bool:
        """Returns False if the write has only lengthened the one before it. The caller has charged
        `data` to the memory budget."""
        if not (bundle := batch.bundles.get(space)):
            bundle = batch.bundles[space] = _Bundle(len(batch.bundles))
        offset, length = bundle.size, len(data)
        bundle.buffers.append(memoryview(data))
        bundle.size += length
        batch.size += length
        space.unstored += length
        last = batch.changes[-1] if batch.changes else None
        if type(last) is LoggedWrite and (last.ino, last.position + last.length) == (ino, position):
            batch.changes[-1] = replace(last, time=time, length=last.length + length)
            return False
        batch.changes.append(LoggedWrite(time, ino, position, length, bundle.index, offset))
        batch.touched.add(ino)
        return True

    def add_open(
        self, batch: LogBatch, change: LoggedOpen, taker: Callable[[Opened | None], None]
    ) -> None:
        batch.changes.append(change)
        batch.touched.add(change.ino)
        batch.takers.append(taker)

    def last(self) -> LogBatch | None:
        return self._batches[-1] if self._batches else None

    def last_touching(self, inos: Iterable[int], *, write_back: bool = False) -> LogBatch | None:
        """The newest batch that changes one of the inodes or, with `write_back`, that has calls
        which have returned."""
        for batch in reversed(self._batches):
            if (write_back and batch.write_back) or not batch.touched.isdisjoint(inos):
                return batch
        return None

    def released_folder(self, ino: int) -> FolderView | None:
        """A folder as it left the view, while the end of its lease is still unsent."""
        return next((b.released[ino] for b in reversed(self._batches) if ino in b.released), None)

    def hurry(self, batch: LogBatch) -> None:
        """Has the batch sent as soon as those before it are applied."""
        batch.is_wanted = True
        if self._batches and batch is self._batches[0]:
            batch.wake.set()

    async def wait(self, batch: LogBatch | None, seconds: float | None = None) -> None:
        """Returns when the batch has been applied or lost. Raises EIO at the deadline."""
        if batch is None or batch.ended.is_set():
            return
        seconds = self._client.config.deadline if seconds is None else seconds
        with trio.move_on_after(seconds):
            await self.wait_without_deadline(batch)
            return
        raise SectorError(errno.EIO, f"gave up after {seconds:.0f} s: changes are still unsent")

    async def wait_without_deadline(self, batch: LogBatch | None) -> None:
        """For a caller that has a deadline of its own, or that must never give up."""
        if batch is not None and not batch.ended.is_set():
            self.hurry(batch)
            await batch.ended.wait()

    async def commit(self, batch: LogBatch) -> None:
        """Like `wait`, and raises if the batch was lost."""
        await self.wait(batch)
        if batch.error:
            raise batch.error.with_traceback(None)

    async def wait_for_room(self) -> None:
        while len(self._batches) > MOST_BATCHES:
            await self.wait(self._batches[0])

    def lose(self, cause: SectorError) -> None:
        """Drops every batch that has not been applied."""
        is_telling = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        code = cause.errno if is_telling else errno.EIO
        error = SectorError(code, f"unsent changes were lost: {cause}")
        batches, self._batches = list(self._batches), deque()
        self.is_stalled = self.is_overfull = False
        if count := sum(len(batch.changes) for batch in batches if batch.write_back):
            log.error("the latest %d changes in `fsync` folders are lost: %s", count, cause)
        for batch in batches:
            batch.error = error
            batch.scope.cancel()
        self.on_lost(batches, error)
        for batch in batches:
            for taker in batch.takers:
                taker(None)
            batch.ended.set()

    async def _run(self, batch: LogBatch, due: float) -> None:
        upload = Upload(self._client)
        try:
            with batch.scope:
                if not batch.wake.is_set():
                    with trio.move_on_at(due):
                        await batch.wake.wait()
                batch.is_sealed = True
                self._finish(batch, await self._send(batch, upload))
        except SectorError as error:
            if not batch.error:
                await self._lose_from(batch, error)
        except Exception:
            log.exception("sending a batch of changes met a bug")
            self.lose(SectorError(errno.EIO, "internal error"))
        finally:
            upload.close(committed=not (batch.error or batch.writes_left_out))
            self._budget.release(batch.size)
            for space, bundle in batch.bundles.items():
                space.unstored -= bundle.size

    async def _send(self, batch: LogBatch, upload: Upload) -> BatchApplied:
        retry = None
        while True:
            is_stored = False
            try:
                bundles = [await self._store(batch, space, upload) for space in batch.bundles]
                is_stored = True
                await self._wait_for_turn(batch)
                return await self._apply(batch, bundles)
            except SectorError as error:
                if is_stored and error.errno not in (errno.EAGAIN, errno.EROFS):
                    raise
                if batch.write_back:
                    self.is_stalled = True
                    seconds = self._client.config.deadline
                    retry = retry or Retry(RetryPolicy(seconds, backoff=Backoff(factor=2)))
                    retry.failed(error)
                elif batch.writes_left_out or not batch.bundles or error.errno == errno.EROFS:
                    raise
            upload.close(committed=False)
            for space in batch.bundles:
                space.doubt()
            batch.writes_left_out |= any(not space.wanted.size for space in batch.bundles)
            if retry:
                await retry.pause()

    async def _store(self, batch: LogBatch, space: BundleSpace, upload: Upload) -> list[NewExtent]:
        buffers = batch.bundles[space].buffers
        if space.wanted.size:
            return await self._spaces.store(space, buffers, upload)
        if batch.writes_left_out:
            return []
        with trio.move_on_after(LONGEST_SHARED_WAIT):
            return await self._spaces.store(space, buffers, upload)
        raise SectorError(errno.EAGAIN, "the slaves are slow to take the bundle")

    async def _wait_for_turn(self, batch: LogBatch) -> None:
        while not batch.error and self._batches[0] is not batch:
            await self._batches[0].ended.wait()
        if batch.error:
            raise batch.error

    async def _apply(self, batch: LogBatch, bundles: list[list[NewExtent]]) -> BatchApplied:
        changes = batch.changes
        if batch.writes_left_out:
            changes = [c for c in changes if type(c) is not LoggedWrite or bundles[c.bundle]]
        renewed = [space for space in batch.bundles if space.needs_renewal()]
        request = ApplyBatch(changes, bundles, [space.wanted for space in renewed])
        asked = trio.current_time()
        # It is never given up, since the next batch must not overtake it.
        applied = await self._client.call(request, seconds=FOREVER)
        for space, reservation in zip(renewed, applied.reservations, strict=True):
            space.renew(reservation, asked)
        return applied

    def _finish(self, batch: LogBatch, applied: BatchApplied) -> None:
        if batch.error:  # the session ended just after the reply
            return
        self._batches.popleft()
        self.is_overfull = len(self._batches) >= OVERFULL_BATCHES
        batch.is_near_quota = applied.near_quota
        self.is_stalled = False
        self.on_applied(batch)
        for taker, opened in zip(batch.takers, applied.opened, strict=True):
            taker(opened)
        batch.ended.set()
        if self._batches and self._batches[0].is_wanted:
            self._batches[0].wake.set()

    async def _lose_from(self, batch: LogBatch, error: SectorError) -> None:
        """The batches before it may still succeed."""
        while not batch.error and self._batches[0] is not batch:
            await self._batches[0].ended.wait()
        if not batch.error:
            self.lose(error)
