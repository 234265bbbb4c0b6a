"""Joining a shuffle's small pieces, so that reading a bucket takes few reads.

A shuffle leaves a piece for each segment and bucket, and every piece costs its reader a slice, a
ticket and a read. So where pieces are many and small, each bucket's node copies them into bucket
order first. A segment's pieces for one node lie side by side, so that node reads them as one.

The buckets keep their bytes and their fingerprint. What is lost is regrouped or computed again.
"""

import functools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import trio

from sphered.jobs.attempts import TaskSetOptions
from sphered.jobs.digests import digest
from sphered.jobs.planning.segments import InputRange, PlannedSegment
from sphered.jobs.streams import Span, StoredPart, WorkFile
from sphered.jobs.task_set import TaskSet
from sphered.model.protocol import Regroup, Task
from sphered.model.range_tables import ROW_BYTES, columns_of, sizes_by_key
from sphered.model.status import StageStatus
from sphered.scheduler.work import Home

FEWEST_PIECES = 2048
FEWEST_WRITERS = 8
LARGEST_MEAN_PIECE = 32 << 10  # copying a larger one costs more than finding it
TASK_BYTES = 32 << 20
MOST_WRITERS = 512  # of one task
MOST_BUCKETS = 256


@dataclass(eq=False)
class _Block:
    """The pieces that one task regroups: some buckets of one node, from a run of segments."""

    writers: list[int]
    buckets: list[int]
    size: int


class Regrouping:
    """Gives each bucket's spans, after regrouping the pieces if that is worth while."""

    def __init__(self, shuffle: TaskSet) -> None:
        self.tasks: TaskSet | None = None
        self._shuffle = shuffle
        self._writers = [n for n, (note, _) in enumerate(shuffle.commits) if note.data]
        # For each run of writers, the number of the block that has each bucket, if one does.
        self._runs: list[tuple[list[int], dict[int, int]]] = [(self._writers, {})]
        self._blocks: list[_Block] = []
        self._spans: dict[int, tuple[WorkFile, dict[int, list[Span]]]] = {}  # by writer and block

    @property
    def revision(self) -> int:
        return self._shuffle.revision + (self.tasks.revision if self.tasks else 0)

    def data(self, bucket: int) -> list[Span]:
        spans = []
        for writers, blocks in self._runs:
            if self.tasks and bucket in blocks:
                spans += self.tasks.data(blocks[bucket], bucket)
            else:
                spans += [span for each in writers for span in self._shuffle.data(each, bucket)]
        return spans

    async def run(self) -> None:
        shuffle, owners = self._shuffle, self._shuffle.options.owners
        if not (length := self._run_length()):
            return
        self._runs = []
        segments: list[PlannedSegment] = []
        for at in range(0, len(self._writers), length):
            writers, first = self._writers[at : at + length], len(self._blocks)
            self._blocks += self._cut(writers)
            blocks = {
                b: n for n, each in enumerate(self._blocks[first:], first) for b in each.buckets
            }
            self._runs.append((writers, blocks))
            segments += self._segments(writers, blocks, range(first, len(self._blocks)))
            await trio.lowlevel.checkpoint()
        layout = [(block.writers[0], len(block.writers), block.buckets) for block in self._blocks]
        key = digest(shuffle.fingerprint, "regroup", layout)
        task = Task(Regroup(), buckets=len(owners))
        options = TaskSetOptions(task, owners=owners, copies=shuffle.options.copies)
        status = StageStatus(f"{shuffle.status.name} (regrouping)")
        self.tasks = TaskSet(shuffle.job, key, options, segments, status)
        await self.tasks.run()

    def _run_length(self) -> int:
        """How many writers a task reads from, or 0 if the pieces are best left as they are."""
        commits = [self._shuffle.commits[number] for number in self._writers]
        pieces = sum(len(note.data) for note, _ in commits) // ROW_BYTES
        if pieces < FEWEST_PIECES or len(commits) < FEWEST_WRITERS:
            return 0
        mean = sum(sum(columns_of(note.data).lengths) for note, _ in commits) // pieces
        # A replay meets stages that were freed, and must not compute them again just for this.
        if mean > LARGEST_MEAN_PIECE or any(file.lost for _, file in commits):
            return 0
        # A task reads a span for each writer and writes one for each bucket: a square has fewest.
        runs = math.ceil(len(commits) / min(math.isqrt(TASK_BYTES // mean), MOST_WRITERS))
        return math.ceil(len(commits) / runs)

    def _cut(self, writers: list[int]) -> Iterator[_Block]:
        owners = self._shuffle.options.owners
        sizes = sizes_by_key((self._shuffle.commits[n].note.data for n in writers), len(owners))
        owned: defaultdict[Home, list[int]] = defaultdict(list)
        for bucket, size in enumerate(sizes):
            if 0 < size <= TASK_BYTES // 4:  # a larger share is in large pieces already
                owned[owners[bucket]].append(bucket)
        for buckets in owned.values():
            block = _Block(writers, [], 0)
            for bucket in buckets:
                if block.size + sizes[bucket] > TASK_BYTES or len(block.buckets) == MOST_BUCKETS:
                    yield block
                    block = _Block(writers, [], 0)
                block.buckets.append(bucket)
                block.size += sizes[bucket]
            yield block

    def _segments(
        self, writers: list[int], blocks: dict[int, int], numbers: range
    ) -> Iterator[PlannedSegment]:
        owners = self._shuffle.options.owners
        rows = [sizes_by_key([self._shuffle.commits[n].note.data], len(owners)) for n in writers]
        for number in numbers:
            block = self._blocks[number]
            sizes = array("q", [row[bucket] for row in rows for bucket in block.buckets])
            content = functools.partial(self._content, number, blocks)
            yield PlannedSegment(
                [InputRange.of_all(StoredPart(b"pieces of buckets", block.size, content))],
                home=owners[block.buckets[0]],
                program=Regroup(block.buckets, sizes.tobytes()),
            )

    def _content(self, number: int, blocks: dict[int, int]) -> list[Span]:
        """A block's pieces: each writer's in turn, in bucket order."""
        writers = self._blocks[number].writers
        return [span for each in writers for span in self._spans_of(each, blocks).get(number, ())]

    def _spans_of(self, writer: int, blocks: dict[int, int]) -> dict[int, list[Span]]:
        note, file = self._shuffle.commits[writer]
        if writer not in self._spans or self._spans[writer][0] is not file:
            ranges: defaultdict[int | None, list[list[int]]] = defaultdict(list)
            for bucket, start, length in zip(*columns_of(note.data), strict=True):
                found = ranges[blocks.get(bucket)]
                if found and found[-1][1] == start:
                    found[-1][1] += length
                else:
                    found.append([start, start + length])
            spans = {
                number: [Span(file, start, end - start) for start, end in found]
                for number, found in ranges.items()
                if number is not None
            }
            self._spans[writer] = file, spans
        return self._spans[writer][1]
