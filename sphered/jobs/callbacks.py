"""sphered's side of one attempt: telling the SPE host where to read and where to write."""

import errno
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from sectorfs.client.session.grants import SharedGrant
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.extents import Layout, Placement, SlaveInfo
from sectorfs.protocol.files import MAX_SLICES
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.hosts import Callback
from sphered.jobs.streams import StoredPart, holders_of, joined, slaves_of, slices_of, window
from sphered.jobs.workspace import Workspace, require_present
from sphered.model.protocol import (
    Attachment,
    InputSource,
    Locate,
    Preload,
    Retarget,
    Targets,
    Trouble,
)
from sphered.scheduler.assignment import distance
from sphered.scheduler.batches import BATCH_BYTES, TINY_SEGMENT
from sphered.scheduler.work import Node

LAYOUTS_SENT_AHEAD = 64  # for one task; the host asks for the others
READ_BEYOND = 1 << 20  # where a segment's last record will usually end


def nearest_first(
    holders: tuple[int, ...], slaves: dict[int, SlaveInfo], node: Node
) -> tuple[int, ...]:
    def remoteness(holder: int) -> int:
        slave = slaves[holder]
        return -1 if node.has_disk(slave) else distance(node.location, slave.location)

    return tuple(sorted(holders, key=remoteness))


class Attachments:
    """The files in a stage's working directory. Their sources are numbered from -1 down."""

    def __init__(self, parts: dict[bytes, StoredPart]) -> None:
        self.parts = parts
        self.sources = {-number: part for number, part in enumerate(parts.values(), 1)}
        self.messages = [
            Attachment(name, part.mode, InputSource(number, part.name, part.size, key=part.key()))
            for name, (number, part) in zip(parts, self.sources.items(), strict=True)
        ]


NO_ATTACHMENTS = Attachments({})


@dataclass(frozen=True)
class OutputTarget:
    """Where an attempt's output goes."""

    grant: SharedGrant
    slaves: Sequence[str]  # one for each placement
    copies: int  # 0 for as many as the job's output needs
    beside: StoredPart | None = None


class TaskCallbacks:
    """Gives an SPE host the layouts and placements for one attempt, first and when it asks."""

    def __init__(
        self,
        workspace: Workspace,
        attachments: Attachments,
        target: OutputTarget | None = None,
        serve_driver: Callable[[bytes], Awaitable[bytes]] | None = None,
        node: Node | None = None,
    ) -> None:
        self.destinations: dict[int, SlaveInfo] = {}  # all that it was told it may write to
        self._node = node
        self._workspace = workspace
        self._attachments = attachments
        self._target = target
        self._serve_driver = serve_driver
        self._sources: list[StoredPart] = []
        self._preloaded: dict[StoredPart, InputSource] = {}
        self._preload_room = BATCH_BYTES
        self._offered: dict[int, set[int]] = {}  # the slaves that each source was said to be at

    def source(self, part: StoredPart, start: int, end: int, keep: bool) -> InputSource:
        """Lets the task read a part, whose files must have been located."""
        number = len(self._sources)
        self._sources.append(part)
        layout = None
        if number < LAYOUTS_SENT_AHEAD:
            first = start - 1 if start > READ_BEYOND else 0
            layout = self._layout(number, part, first, end + READ_BEYOND)
        return InputSource(number, part.name, part.size, layout, part.key(), keep)

    def source_in_batch(self, part: StoredPart, start: int, end: int, keep: bool) -> InputSource:
        """Like `source`, but leaves a small part to be read with the batch's others, in one go."""
        if part not in self._preloaded and part.size <= min(TINY_SEGMENT, self._preload_room):
            self._preload_room -= part.size
            number = len(self._sources)
            self._preloaded[part] = InputSource(number, part.name, part.size, key=part.key())
            self._sources.append(part)
        return self._preloaded.get(part) or self.source(part, start, end, keep)

    def preload(self) -> Preload:
        """The small parts that `source_in_batch` was given."""
        number, parts = len(self._sources), self._preloaded
        size = sum(part.size for part in parts)
        whole = StoredPart(b"small inputs", size, joined([part.content for part in parts]))
        self._sources.append(whole)
        source = InputSource(number, whole.name, size, self._layout(number, whole, 0, size))
        return Preload(source, [each.id for each in parts.values()])

    async def targets(self, *, fresh: bool = False) -> Targets:
        if not (target := self._target):
            raise SectorError(errno.EPERM, "this task may not write")
        placements = await map_at_once(
            lambda slave: self._workspace.placement(slave, target.copies, fresh=fresh),
            target.slaves,
        )
        if target.beside and not fresh:
            holders = holders_of(target.beside.content())
            others = [slave for slave in placements[0].slaves if slave not in holders]
            placements = [Placement(holders + others, placements[0].copies)]
        self.destinations |= {slave.id: slave for each in placements for slave in each.slaves}
        return Targets(await target.grant.signed(), placements)

    async def answer(self, request: Callback) -> object:
        if isinstance(request, Locate):
            return await self._locate(request)
        if isinstance(request, Retarget):
            return await self.targets(fresh=request.trouble is Trouble.FAILED)
        if not self._serve_driver:
            raise SectorError(errno.EPERM, "only a driver may start stages")
        return await self._serve_driver(request.body)

    async def _locate(self, request: Locate) -> Layout:
        number = request.source
        known = 0 <= number < len(self._sources)
        part = self._sources[number] if known else self._attachments.sources.get(number)
        if not part or not 0 <= request.start <= part.size:
            raise SectorError(errno.EINVAL, "the task has no such input")
        spans = window(part.content, request.start, request.end)()
        await self._workspace.locate(spans, since=trio.current_time() if request.trouble else 0.0)
        offered = set(self._offered.get(number, ()))
        layout = self._layout(number, part, request.start, request.end)
        if request.trouble is Trouble.FAILED and self._offered[number] == offered:
            # Waiting here would hold a slot that the lost data may need to be computed again.
            raise SectorError(errno.ENODATA, f"no slave gives the bytes of {quoted(part.name)}")
        return layout

    def _layout(self, number: int, part: StoredPart, start: int, end: int) -> Layout:
        end = min(max(start, end), part.size)
        spans = window(part.content, start, end)()
        require_present(spans)
        slices = list(itertools.islice(slices_of(spans, start), MAX_SLICES + 1))
        if len(slices) > MAX_SLICES:
            end = slices.pop().position
        holders = {slave for each in slices for slave in each.slaves}
        self._offered.setdefault(number, set()).update(holders)
        slaves = slaves_of(spans)
        if self._node:  # the master has ordered them for sphered, which may be far from the host
            orders = {each.slaves for each in slices if len(each.slaves) > 1}
            near = {order: nearest_first(order, slaves, self._node) for order in orders}
            slices = [replace(each, slaves=near.get(each.slaves, each.slaves)) for each in slices]
        return Layout(start, end, slices, [slaves[slave] for slave in holders])
