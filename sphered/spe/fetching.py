"""Reading an attempt's inputs from the slaves into its sandbox's inbox."""

import errno
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sectorfs.dataplane.extents import ExtentIO, new_buffer
from sectorfs.dataplane.layouts import read_by_layout
from sectorfs.errors import ProtocolError, SectorError, quoted
from sectorfs.protocol.disks import is_beside
from sectorfs.protocol.extents import MAX_EXTENT, Layout, Slice
from sectorfs.protocol.slices import clip, shifted
from sphered.model.protocol import Input, InputSource, Locate, Preload, RunTask, Task, Trouble
from sphered.spe.trouble import RETRIES, SpheredConnection, trouble_from
from sphered.spe.worker.messages import MAX_INLINE

_READ_RETRIES = replace(
    RETRIES,
    explain=lambda name, _, error: SectorError(errno.ENODATA, f"cannot read {name}: {error}"),
)


def sources_of(task: Task) -> Iterator[InputSource]:
    for given in (*task.inputs, *task.companions):
        yield given.source
        if given.index:
            yield given.index
    if task.view:
        yield from (image.source for image in task.view.images)


def _is_whole(given: Input) -> bool:
    return not given.start and given.end in (None, given.source.size)


class Fetcher:
    """Reads an attempt's inputs from the slaves, and asks sphered for layouts as needed."""

    def __init__(
        self,
        io: ExtentIO,
        sphered: SpheredConnection,
        request: RunTask,
        slave: str,
        others: Sequence[Task] = (),
    ) -> None:
        """`others` are the further tasks of a batch."""
        self.bytes_read = 0
        self.bytes_local = 0
        self._io = io
        self._sphered = sphered
        self._attempt = request.attempt
        self._host = slave, request.failure_domain
        sources = [source for task in (request.task, *others) for source in sources_of(task)]
        sources += [each.source for each in request.attachments]
        self._sources = {source.id: source for source in sources}
        self._layouts = {source.id: source.layout for source in sources}
        self._preloaded: dict[int, tuple[int, memoryview]] = {}  # by source, with its position
        self._preloaded_here: list[Slice] = []

    async def preload(self, wanted: Preload) -> None:
        """Reads a batch's small inputs in one go, and keeps them for its tasks."""
        whole = wanted.joined
        self._sources[whole.id], self._layouts[whole.id] = whole, whole.layout
        buffer, position = new_buffer(whole.size), 0
        self._preloaded_here = await self._fetch(whole.id, 0, buffer)
        for source in wanted.sources:
            end = position + self._sources[source].size
            self._preloaded[source], position = (position, buffer[position:end]), end

    async def preload_small(self, task: Task) -> None:
        """Reads what can be sent along with a lone task, which saves its worker from asking."""
        position = 0
        for given in task.inputs:
            source = given.source
            is_wanted = _is_whole(given) and not (source.keep or source.id in self._preloaded)
            if is_wanted and 0 < source.size <= MAX_INLINE - position:
                buffer = new_buffer(source.size)
                self._preloaded_here += shifted(await self._fetch(source.id, 0, buffer), position)
                self._preloaded[source.id], position = (position, buffer), position + source.size

    def small_inputs(self, task: Task) -> dict[int, bytes]:
        """The preloaded sources that are to be sent along with a task. They count as read."""
        found, room = {}, MAX_INLINE
        for given in (*task.inputs, *task.companions):
            source = given.source
            if _is_whole(given) and source.id in self._preloaded and 0 < source.size <= room:
                found[source.id] = bytes(self._from_memory(source.id, 0, source.size))
                room -= source.size
        return found

    async def read(
        self, source: int, start: int, into: memoryview, *, counted: bool = True
    ) -> None:
        end = start + len(into)
        if source not in self._sources or not 0 <= start <= end <= self._sources[source].size:
            raise ProtocolError("a read is not within the task's inputs")
        if source in self._preloaded:
            into[:] = self._from_memory(source, start, end)
            return
        here = await self._fetch(source, start, into)
        if counted:
            self._count(len(into), here)

    def _from_memory(self, source: int, start: int, end: int) -> memoryview:
        position, content = self._preloaded[source]
        self._count(end - start, clip(self._preloaded_here, position + start, position + end))
        return content[start:end]

    async def _fetch(self, source: int, start: int, into: memoryview) -> list[Slice]:
        """Returns those of the slices that have a copy on one of this host's disks."""
        end = start + len(into)

        async def locate(position: int, failure: SectorError | None) -> Layout:
            layout = self._layouts[source]
            if failure or not layout or not layout.start <= position < layout.end:
                return await self._locate(source, position, end, trouble_from(failure))
            return layout

        async def fetch(layout: Layout, low: int, high: int) -> list[Slice]:
            await self._io.read_into(layout, low, into[low - start : high - start])
            here = {slave.id for slave in layout.slaves if is_beside(slave, *self._host)}
            read = clip(layout.slices, low, high)
            return [each for each in read if not here.isdisjoint(each.slaves)]

        name = quoted(self._sources[source].name)
        found = await read_by_layout(start, end, locate, fetch, _READ_RETRIES, name)
        return [each for slices in found for each in slices]

    async def _locate(self, source: int, start: int, end: int, trouble: Trouble) -> Layout:
        ahead = min(max(end, start + 4 * MAX_EXTENT), self._sources[source].size)
        layout = await self._sphered.call(Locate(self._attempt, source, start, ahead, trouble))
        if not layout.start <= start < layout.end:
            raise SectorError(errno.ENODATA, f"byte {start} of an input cannot be found")
        self._layouts[source] = layout
        return layout

    def _count(self, size: int, here: list[Slice]) -> None:
        self.bytes_read += size
        self.bytes_local += sum(each.length for each in here)
