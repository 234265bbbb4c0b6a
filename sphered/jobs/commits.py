"""What is kept of a finished attempt: its extents as one file, and a note of what lies where.

The segments of a batch share one file. A segment that is computed again gets a file of its own,
which then counts instead.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.extents import NewExtent
from sectorfs.protocol.files import MAX_FILES_ASSEMBLED, MAX_SLICES
from sectorfs.protocol.namespace import Attr
from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.messages import Message
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.streams import Span, WorkFile
from sphered.jobs.workspace import NewFile, Workspace
from sphered.model.range_tables import ranges_of

BATCH_SUFFIX = "+"  # of the name of a file that several segments share
GROUP_SECONDS = 0.02  # that a commit waits for others to share its transaction
# So that a full group fits in one message.
MOST_GROUPED_EXTENTS = MAX_SLICES // MAX_FILES_ASSEMBLED
LARGEST_GROUPED_NOTE = 8 << 10


class _BatchNote(Message, frozen=True):
    segments: dict[int, SegmentResult]  # by number


class CommittedSegment(NamedTuple):
    note: SegmentResult
    file: WorkFile


def notes_in(packed: bytes, *, is_batch: bool) -> list[SegmentResult]:
    """The results in the note of a commit's file."""
    if is_batch:
        return list(unpack(packed, _BatchNote).segments.values())
    return [unpack(packed, SegmentResult)]


def look_up(table: bytes, key: int, file: WorkFile) -> list[Span]:
    return [Span(file, start, length) for start, length in ranges_of(table, key)]


@dataclass(eq=False)
class _CommitGroup:
    """Commits that share a transaction. The task that brought the first one sends them."""

    members: list[NewFile] = field(default_factory=list)
    files: list[WorkFile] = field(default_factory=list)  # stays empty if they were not saved
    complete: trio.Event = field(default_factory=trio.Event)
    ended: trio.Event = field(default_factory=trio.Event)


class CommitStore:
    """Saves and finds one task set's commits in the run's folder of results."""

    def __init__(self, workspace: Workspace, key: str, *, durable: bool) -> None:
        self._workspace = workspace
        self._key = key
        self._durable = durable
        self._names: dict[int, str] = {}  # of the files, by inode
        self._group: _CommitGroup | None = None  # the one that takes further commits

    async def save(
        self, notes: dict[int, SegmentResult], extents: Sequence[NewExtent] = ()
    ) -> WorkFile:
        """Commits one attempt's segments, given by number, in one transaction."""
        first, *others = notes
        name = self._name(first, is_batch=bool(others))
        note = _BatchNote(notes) if others else notes[first]
        file = await self._workspace.save_extents(name, note, extents, durable=self._durable)
        self._names[file.ino] = name
        return file

    async def save_in_group(
        self, number: int, note: SegmentResult, extents: Sequence[NewExtent], *, is_last: bool
    ) -> WorkFile:
        """Commits a segment along with others that end at about the same time.

        `is_last` says that no other is about to end. A commit may outlive its caller's
        cancellation for as long as the group's first caller runs, so cancel all or none.
        """
        if len(extents) > MOST_GROUPED_EXTENTS or len(pack(note)) > LARGEST_GROUPED_NOTE:
            return await self.save({number: note}, extents)
        if not self._group or self._group.complete.is_set():
            self._group = _CommitGroup()
        group, place = self._group, len(self._group.members)
        group.members.append(NewFile(name := self._name(number, is_batch=False), note, extents))
        if is_last or len(group.members) == MAX_FILES_ASSEMBLED:
            group.complete.set()
        await (group.ended.wait() if place else self._send(group))
        if not group.files:  # alone, each gets the error that is its own
            return await self.save({number: note}, extents)
        self._names[group.files[place].ino] = name
        return group.files[place]

    async def _send(self, group: _CommitGroup) -> None:
        try:
            if not group.complete.is_set():
                with trio.move_on_after(GROUP_SECONDS):
                    await group.complete.wait()
                group.complete.set()
            if len(group.members) > 1:
                with contextlib.suppress(SectorError):
                    saving = self._workspace.save_together(group.members, durable=self._durable)
                    group.files = await saving
        finally:
            group.complete.set()
            group.ended.set()

    async def find(self, numbers: Sequence[int]) -> dict[int, CommittedSegment]:
        """The commits that these segments have already. A batch goes by its first number."""
        found: dict[int, CommittedSegment] = {}
        for is_batch in (True, False):
            names = {self._name(number, is_batch=is_batch): number for number in numbers}
            there = [(name, n) for name, n in names.items() if self._workspace.has(name)]
            for commits in await map_at_once(lambda each: self._read(*each), there):
                found |= commits
        return found

    async def note_of(self, number: int, file: WorkFile) -> SegmentResult | None:
        commit = (await self._read(self._names.get(file.ino, ""), number)).get(number)
        return commit.note if commit else None

    async def remove(self, file: WorkFile) -> None:
        """Does nothing if another commit has taken its name."""
        if self._workspace.has(name := self._names.get(file.ino, ""), file.ino):
            await self._workspace.remove(name)

    def _name(self, number: int, *, is_batch: bool) -> str:
        return f"{self._key}.{number}" + BATCH_SUFFIX * is_batch

    async def _read(self, name: str, number: int) -> dict[int, CommittedSegment]:
        if name.endswith(BATCH_SUFFIX):
            batch = await self._workspace.note(name, _BatchNote)
            return self._commits(name, batch[0].segments, batch[1]) if batch else {}
        alone = await self._workspace.note(name, SegmentResult)
        return self._commits(name, {number: alone[0]}, alone[1]) if alone else {}

    def _commits(
        self, name: str, notes: dict[int, SegmentResult], attr: Attr
    ) -> dict[int, CommittedSegment]:
        size = next(iter(notes.values())).size
        file = WorkFile(attr.ino, size, self._durable, lost=attr.size != size)
        self._names[file.ino] = name
        return {number: CommittedSegment(note, file) for number, note in notes.items()}
