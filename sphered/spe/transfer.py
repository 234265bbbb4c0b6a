"""Moving an attempt's bytes between the slaves and its sandbox's buffers."""

import errno
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import trio
import xxhash

from sectorfs.base.backoff import Backoff
from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.extents import ExtentIO, FileRanges
from sectorfs.dataplane.layouts import read_by_layout
from sectorfs.dataplane.retry import Retry, RetryPolicy
from sectorfs.errors import ProtocolError, SectorError, quoted
from sectorfs.protocol.data import MAX_RANGES
from sectorfs.protocol.extents import MAX_EXTENT, Layout, NewExtent, Slice
from sectorfs.protocol.slices import clip
from sectorfs.wire.framing import pack
from sectorfs.wire.messages import Reply, Request
from sphered.model.protocol import (
    MAX_OUTDIR_FILES,
    MAX_RESULT_SLICES,
    BucketSlices,
    InputSource,
    Locate,
    Retarget,
    RunTask,
    Task,
    Trouble,
)
from sphered.runner.task_io import Chunk, Failed, Lane

PUSHES_AT_ONCE = 16
# An SPE gives up soon, because its job can do more: wait, run it elsewhere, or compute data again.
_WRITE_RETRIES = RetryPolicy(least_tries=3, immediate_first_retry=True, backoff=Backoff(0.1))
_READ_RETRIES = replace(
    _WRITE_RETRIES,
    explain=lambda name, _, error: SectorError(errno.ENODATA, f"cannot read {name}: {error}"),
)


class SpheredConnection(Protocol):
    async def call(self, request: Request[Reply]) -> Reply: ...


def sources_of(task: Task) -> Iterator[InputSource]:
    for given in (*task.inputs, *task.companions):
        yield given.source
        if given.index:
            yield given.index


def _trouble_from(error: SectorError | None) -> Trouble:
    if error is None:
        return Trouble.NONE
    return Trouble.EXPIRED if error.errno == errno.EKEYEXPIRED else Trouble.FAILED


class Fetcher:
    """Reads an attempt's inputs from the slaves, and asks sphered for layouts as needed."""

    def __init__(
        self, io: ExtentIO, sphered: SpheredConnection, request: RunTask, slave: str
    ) -> None:
        self.bytes_read = 0
        self.bytes_local = 0
        self._io = io
        self._sphered = sphered
        self._attempt = request.attempt
        self._slave = slave
        sources = [*sources_of(request.task), *(each.source for each in request.attachments)]
        self._sources = {source.id: source for source in sources}
        self._layouts = {source.id: source.layout for source in sources}

    async def read(
        self, source: int, start: int, into: memoryview, *, counted: bool = True
    ) -> None:
        end = start + len(into)
        if source not in self._sources or not 0 <= start <= end <= self._sources[source].size:
            raise ProtocolError("a read is not within the task's inputs")

        async def locate(position: int, failure: SectorError | None) -> Layout:
            layout = self._layouts[source]
            if failure or not layout or not layout.start <= position < layout.end:
                return await self._locate(source, position, end, _trouble_from(failure))
            return layout

        async def fetch(layout: Layout, low: int, high: int) -> None:
            await self._io.read_into(layout, low, into[low - start : high - start])
            if counted:
                self._count(layout, low, high)

        name = quoted(self._sources[source].name)
        await read_by_layout(start, end, locate, fetch, _READ_RETRIES, name)

    async def _locate(self, source: int, start: int, end: int, trouble: Trouble) -> Layout:
        ahead = min(max(end, start + 4 * MAX_EXTENT), self._sources[source].size)
        layout = await self._sphered.call(Locate(self._attempt, source, start, ahead, trouble))
        if not layout.start <= start < layout.end:
            raise SectorError(errno.ENODATA, f"byte {start} of an input cannot be found")
        self._layouts[source] = layout
        return layout

    def _count(self, layout: Layout, start: int, end: int) -> None:
        here = next((slave.id for slave in layout.slaves if slave.name == self._slave), None)
        self.bytes_read += end - start
        read = clip(layout.slices, start, end)
        self.bytes_local += sum(each.length for each in read if here in each.slaves)


@dataclass
class PendingExtent:
    """An extent that is about to be written."""

    destination: int
    chunks: list[Chunk] = field(default_factory=list)
    length: int = 0


def plan_extents(chunks: Iterable[Chunk], routes: list[int]) -> list[PendingExtent]:
    """As few extents as can be for each destination, with each lane in one run."""

    def destination(chunk: Chunk) -> int:
        return routes[chunk.number] if routes and chunk.lane is not Lane.FILE else 0

    planned: list[PendingExtent] = []
    for chunk in sorted(chunks, key=lambda chunk: (destination(chunk), chunk.lane, chunk.number)):
        offset, end = chunk.offset, chunk.offset + chunk.length
        while offset < end:
            last = planned[-1] if planned else None
            if not last or last.destination != destination(chunk) or last.length == MAX_EXTENT:
                planned.append(last := PendingExtent(destination(chunk)))
            length = min(end - offset, MAX_EXTENT - last.length)
            last.chunks.append(Chunk(chunk.lane, chunk.number, offset, length))
            last.length += length
            offset += length
    return planned


class Pusher:
    """Writes an attempt's output to the slaves as extents, and remembers what lies where."""

    def __init__(self, io: ExtentIO, sphered: SpheredConnection, request: RunTask) -> None:
        self.extents: list[NewExtent] = []
        self._io = io
        self._sphered = sphered
        self._request = request
        self._targets = request.targets
        self._lanes: defaultdict[tuple[Lane, int], list[Slice]] = defaultdict(list)
        self._slice_count = 0
        # The end of a shuffle would be a third copy in memory, and push out buckets yet to be read.
        self._cache = not any(given.is_bucket for given in request.task.inputs)

    @property
    def bytes_written(self) -> int:
        lanes = (slices for (lane, _), slices in self._lanes.items() if lane is not Lane.LENGTHS)
        return sum(slices[-1].end for slices in lanes)

    def checksum(self, files: list[tuple[bytes, int]]) -> int:
        """From the extents' own checksums, so no byte is hashed twice."""
        content = {extent.id: extent.checksum for extent in self.extents}
        lanes = [
            (
                int(lane),
                number,
                [(content[each.extent], each.offset, each.length) for each in slices],
            )
            for (lane, number), slices in sorted(self._lanes.items())
        ]
        return xxhash.xxh3_64_intdigest(pack([lanes, files]))

    def slices(self, lane: Lane, number: int) -> list[Slice]:
        return self._lanes.get((lane, number), [])

    def pieces(self, *, with_lengths: bool) -> list[BucketSlices]:
        buckets = sorted({number for lane, number in self._lanes if lane is not Lane.FILE})
        return [
            BucketSlices(
                n, self.slices(Lane.DATA, n), self.slices(Lane.LENGTHS, n) if with_lengths else []
            )
            for n in buckets
        ]

    def check(self, chunks: list[Chunk], outbox: memoryview) -> None:
        task = self._request.task
        for chunk in chunks:
            lanes = MAX_OUTDIR_FILES if chunk.lane is Lane.FILE else task.buckets or 1
            end = chunk.offset + chunk.length
            if not (0 <= chunk.number < lanes and 0 <= chunk.offset < end <= len(outbox)):
                raise ProtocolError("some output is not within the outbox or the buckets")

    async def push(self, chunks: list[Chunk], outbox: memoryview, descriptor: int) -> None:
        """For checked chunks. `descriptor` is of a file that starts with the outbox."""
        planned = plan_extents(chunks, self._request.task.routes)
        written: dict[int, NewExtent] = {}
        limiter = trio.Semaphore(PUSHES_AT_ONCE)

        async def write(number: int, pending: PendingExtent) -> None:
            ranges = FileRanges(descriptor, [(each.offset, each.length) for each in pending.chunks])
            written[number] = await self._write(ranges, outbox, pending.destination)
            limiter.release()

        async with open_tasks() as nursery:
            for number, pending in enumerate(planned):
                await limiter.acquire()
                nursery.start_soon(write, number, pending)
        for number, pending in enumerate(planned):
            self._record(pending, written[number])

    async def _write(self, ranges: FileRanges, outbox: memoryview, destination: int) -> NewExtent:
        retry = Retry(_WRITE_RETRIES)
        while True:
            trouble = _trouble_from(retry.failure)
            if trouble or not self._targets:
                self._targets = await self._sphered.call(Retarget(self._request.attempt, trouble))
            placement, grant = self._targets.placements[destination], self._targets.grant
            data: FileRanges | list[memoryview] = ranges
            is_local = any(self._io.links.to(slave).local for slave in placement.slaves[:1])
            if not is_local or len(ranges.ranges) > MAX_RANGES:
                data = [outbox[offset : offset + length] for offset, length in ranges.ranges]
            try:
                return await self._io.write(
                    data, placement, grant, sync=self._request.sync, cache=self._cache
                )
            except SectorError as error:
                retry.failed(error)
            await retry.pause()

    def _record(self, pending: PendingExtent, extent: NewExtent) -> None:
        self.extents.append(extent)
        offset = 0
        for chunk in pending.chunks:
            slices = self._lanes[chunk.lane, chunk.number]
            if slices and slices[-1].extent == extent.id:
                last = slices[-1]
                slices[-1] = Slice(
                    last.position, last.length + chunk.length, extent.id, last.offset
                )
            else:
                position = slices[-1].end if slices else 0
                slices.append(Slice(position, chunk.length, extent.id, offset))
                self._slice_count += 1
            offset += chunk.length
        if self._slice_count + 4 * len(self.extents) > MAX_RESULT_SLICES:
            raise Failed("its output is in too many pieces: lower `buckets` or `segment_size`")
