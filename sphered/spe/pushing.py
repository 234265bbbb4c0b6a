"""Writing an attempt's output from its sandbox's outbox to the slaves."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import trio
import xxhash

from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.extents import ExtentIO, FileRanges
from sectorfs.dataplane.retry import Retry
from sectorfs.errors import ProtocolError, SectorError
from sectorfs.protocol.blocks import checksum_of, sum_blocks
from sectorfs.protocol.data import MAX_RANGES
from sectorfs.protocol.extents import MAX_EXTENT, NewExtent
from sectorfs.wire.framing import pack
from sphered.model.protocol import MAX_OUTDIR_FILES, MAX_RESULT_SLICES, Retarget, RunTask
from sphered.model.range_tables import table_from
from sphered.runner.task_io import Chunk, Failed, Lane
from sphered.spe.trouble import RETRIES, SpheredConnection, trouble_from

PUSHES_AT_ONCE = 16
MOST_HELD = 32 << 20  # of a batch's output, which is written when the batch ends
LARGEST_HELD = 4 << 20


@dataclass
class PendingExtent:
    """Bytes of the outbox that are to be stored in one run."""

    destination: int
    chunks: list[Chunk] = field(default_factory=list)
    length: int = 0


def plan_extents(chunks: Iterable[Chunk], routes: list[int]) -> list[PendingExtent]:
    """As few extents as can be for each destination, with each lane in one run."""
    by_destination: defaultdict[int, list[Chunk]] = defaultdict(list)
    for chunk in sorted(chunks, key=attrgetter("lane", "number")):
        is_routed = routes and chunk.lane is not Lane.FILE
        by_destination[routes[chunk.number] if is_routed else 0].append(chunk)
    planned: list[PendingExtent] = []
    for destination, its_chunks in sorted(by_destination.items()):
        planned.append(last := PendingExtent(destination))
        for chunk in its_chunks:
            rest = chunk
            while (room := MAX_EXTENT - last.length) < rest.length:
                if room:
                    last.chunks.append(Chunk(rest.lane, rest.number, rest.offset, room))
                    last.length += room
                    rest = Chunk(rest.lane, rest.number, rest.offset + room, rest.length - room)
                planned.append(last := PendingExtent(destination))
            last.chunks.append(rest)
            last.length += rest.length
    return planned


@dataclass(eq=False, slots=True)
class StoredRun:
    """Where the bytes of a PendingExtent went."""

    checksum: int  # that they have as an extent of their own, wherever they are
    # By lane, what to add to an offset in the run to get a position in the attempt's extents, end
    # to end. A held run has these after `flush`.
    shifts: dict[int, int] = field(default_factory=dict)


class _HeldLane(NamedTuple):
    run: StoredRun
    lane: Lane
    offset: int  # in the run
    data: bytes


class ExtentWriter:
    """Writes one attempt's extents. In a batch, small runs wait to share an extent."""

    def __init__(
        self, io: ExtentIO, sphered: SpheredConnection, request: RunTask, *, is_batch: bool = False
    ) -> None:
        self.extents: list[NewExtent] = []
        self._io = io
        self._sphered = sphered
        self._request = request
        self._targets = request.targets
        self._size = 0
        # Records' lengths get an extent of their own, or they would be dead space among the parts.
        self._held: defaultdict[tuple[int, bool], list[_HeldLane]] = defaultdict(list)
        self._room = MOST_HELD if is_batch else 0
        # The end of a shuffle would be a third copy in memory, and push out buckets yet to be read.
        self._cache = not any(given.is_bucket for given in request.task.inputs)

    async def store(
        self, planned: list[PendingExtent], outbox: memoryview, descriptor: int | None
    ) -> list[StoredRun]:
        """`descriptor` is of a file that starts with the outbox, if there is one."""
        if sum(pending.length for pending in planned) <= min(self._room, LARGEST_HELD):
            return [self._hold(pending, outbox) for pending in planned]
        written: dict[int, NewExtent] = {}
        limiter = trio.Semaphore(PUSHES_AT_ONCE)

        async def write(number: int, pending: PendingExtent) -> None:
            ranges = [(each.offset, each.length) for each in pending.chunks]
            written[number] = await self._write(ranges, outbox, descriptor, pending.destination)
            limiter.release()

        async with open_tasks() as nursery:
            for number, pending in enumerate(planned):
                await limiter.acquire()
                nursery.start_soon(write, number, pending)
        extents = [written[number] for number in range(len(planned))]
        return [
            StoredRun(extent.checksum, dict.fromkeys(Lane, self._add(extent))) for extent in extents
        ]

    async def flush(self) -> None:
        """Writes all that is held."""

        async def write(key: tuple[int, bool], held: list[_HeldLane]) -> None:
            content = memoryview(b"".join(each.data for each in held))
            position = self._add(await self._write([(0, len(content))], content, None, key[0]))
            for each in held:
                each.run.shifts[each.lane] = position - each.offset
                position += len(each.data)

        if self._held:
            async with open_tasks() as nursery:
                while self._held:
                    nursery.start_soon(write, *self._held.popitem())

    def _hold(self, pending: PendingExtent, outbox: memoryview) -> StoredRun:
        data = b"".join([outbox[c.offset : c.offset + c.length] for c in pending.chunks])
        run, start = StoredRun(checksum_of(sum_blocks(memoryview(data)))), 0
        for lane, chunks in itertools.groupby(pending.chunks, attrgetter("lane")):
            end = start + sum([chunk.length for chunk in chunks])
            held = self._held[pending.destination, lane is Lane.LENGTHS]
            held.append(_HeldLane(run, lane, start, data[start:end]))
            start = end
        self._room -= len(data)
        return run

    def _add(self, extent: NewExtent) -> int:
        """Returns its position."""
        self.extents.append(extent)
        self._size += extent.length
        return self._size - extent.length

    async def _write(
        self,
        ranges: list[tuple[int, int]],
        source: memoryview,
        descriptor: int | None,
        destination: int,
    ) -> NewExtent:
        retry = Retry(RETRIES)
        while True:
            trouble = trouble_from(retry.failure)
            if trouble or not self._targets:
                self._targets = await self._sphered.call(Retarget(self._request.attempt, trouble))
            placement, grant = self._targets.placements[destination], self._targets.grant
            data: FileRanges | list[memoryview]
            is_local = any(self._io.links.to(slave).local for slave in placement.slaves[:1])
            if is_local and descriptor is not None and len(ranges) <= MAX_RANGES:
                data = FileRanges(descriptor, ranges)
            else:
                data = [source[offset : offset + length] for offset, length in ranges]
            try:
                return await self._io.write(
                    data, placement, grant, sync=self._request.sync, cache=self._cache
                )
            except SectorError as error:
                retry.failed(error)
            await retry.pause()


class Pusher:
    """Stores one task's output, and remembers what lies where."""

    def __init__(
        self, writer: ExtentWriter, buckets: int, routes: list[int], *, hashes: bool = False
    ) -> None:
        """With `hashes`, it makes `digests`, which takes one more pass over the bytes."""
        self._hashes = hashes
        self._hashers: defaultdict[tuple[int, Lane], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self.bytes_written = 0
        self.ranges = 0  # how many there are in its lanes
        self._writer = writer
        self._buckets = buckets or 1
        self._routes = routes
        # By lane and number: each range's run, and its offset and length there.
        self._lanes: defaultdict[tuple[int, int], list[tuple[StoredRun, int, int]]]
        self._lanes = defaultdict(list)
        self._runs = 0

    async def push(
        self, chunks: list[Chunk], outbox: memoryview, descriptor: int | None = None
    ) -> None:
        """`descriptor` is of a file that starts with the outbox, if there is one."""
        self._check(chunks, len(outbox))
        for each in chunks if self._hashes else ():
            if each.lane is not Lane.FILE:
                data = outbox[each.offset : each.offset + each.length]
                self._hashers[each.number, each.lane].update(data)
        planned = plan_extents(chunks, self._routes)
        runs = await self._writer.store(planned, outbox, descriptor)
        for pending, run in zip(planned, runs, strict=True):
            self._record(pending, run)
        self._runs += len(runs)
        if self.ranges + 4 * self._runs > MAX_RESULT_SLICES:
            raise Failed("its output is in too many pieces: lower `buckets` or `segment_size`")

    def checksum(self, files: list[tuple[bytes, int]]) -> int:
        """From the runs' own checksums, so no byte is hashed twice, and a batch changes nothing."""
        lanes = [
            (int(lane), number, [(run.checksum, offset, length) for run, offset, length in ranges])
            for (lane, number), ranges in sorted(self._lanes.items())
        ]
        return xxhash.xxh3_64_intdigest(pack([lanes, files]))

    def digests(self) -> dict[int, bytes]:
        """Returns a digest of each bucket's bytes and record lengths, however they are stored."""
        lanes: defaultdict[int, bytes] = defaultdict(bytes)
        for (bucket, _), hasher in sorted(self._hashers.items()):
            lanes[bucket] += hasher.digest()
        return {bucket: xxhash.xxh3_128_digest(both) for bucket, both in lanes.items()}

    def table(self, wanted: Lane, count: float = math.inf) -> bytes:
        """The range table of a lane's first `count` numbers. The writer must have been flushed."""
        return table_from(
            (number, run.shifts[lane] + offset, length)
            for lane, number in sorted(
                key for key in self._lanes if key[0] == wanted and key[1] < count
            )
            for run, offset, length in self._lanes[lane, number]
        )

    def _check(self, chunks: list[Chunk], size: int) -> None:
        for chunk in chunks:
            lanes = MAX_OUTDIR_FILES if chunk.lane is Lane.FILE else self._buckets
            end = chunk.offset + chunk.length
            if not (0 <= chunk.number < lanes and 0 <= chunk.offset < end <= size):
                raise ProtocolError("some output is not within the outbox or the buckets")

    def _record(self, pending: PendingExtent, run: StoredRun) -> None:
        offset = 0
        for key, chunks in itertools.groupby(pending.chunks, attrgetter("lane", "number")):
            length = sum([chunk.length for chunk in chunks])
            self._lanes[key].append((run, offset, length))
            offset += length
            self.ranges += 1
            if key[0] is not Lane.LENGTHS:
                self.bytes_written += length
