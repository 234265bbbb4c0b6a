"""Running one program over a list of segments, each to exactly one commit.

A commit's name holds the fingerprints of the streams that it was computed from. If a lost commit
comes out differently the second time, the job is replayed, and finds no commits of its consumers.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from sectorfs.base.backoff import Backoff
from sectorfs.base.tasks import open_tasks
from sectorfs.base.version import VERSION
from sectorfs.errors import Fenced, SectorError
from sectorfs.protocol.extents import NewExtent
from sectorfs.wire.framing import MAX_BODY, pack
from sphered.jobs.attempts import SegmentRunner, TaskSetOptions
from sphered.jobs.commits import CommitStore, CommittedSegment, look_up
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context
from sphered.jobs.digests import digest
from sphered.jobs.hints import missing_file_hint
from sphered.jobs.planning.segments import PlannedSegment
from sphered.jobs.recovery import find_losses, retry_recovering
from sphered.jobs.reuse_keys import SegmentKeys
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.streams import Span, StoredPart, WorkFile
from sphered.model.errors import JobFailure
from sphered.model.protocol import Result
from sphered.model.record import Cause
from sphered.model.status import StageStatus
from sphered.scheduler.batches import TINY_SEGMENT, Backlog, SegmentBatch, TinySegment

SEGMENTS_OFFERED = 2048  # of one task set, that the scheduler chooses among
BATCHES_PER_SLOT = 2  # offered at once: one that runs, and one that waits or is being committed
RECOUNT_SECONDS = 0.5  # in which more SPEs may have joined
RETRY_PAUSES = Backoff(0.1, 10.0, factor=2)

NOTHING = CommittedSegment(SegmentResult(), WorkFile(0, 0))


@dataclass(eq=False)
class TaskSet:
    """Runs one program on each of a list of segments, and commits one result for each."""

    job: Context
    key: str
    options: TaskSetOptions
    segments: list[PlannedSegment]
    status: StageStatus
    on_value: Callable[[int, bytes], object] = lambda number, value: None
    commits: list[CommittedSegment] = field(init=False)

    def __post_init__(self) -> None:
        self.commits = [NOTHING] * len(self.segments)
        self.revision = 0  # of `commits`
        self._workspace = self.job.workspace
        self._results = self.job.results
        # Release 0.1.0 kept commits in the run's folder, where a stage that it began goes on.
        is_from_before = self._workspace.resumed and self._workspace.has_any(f"{self.key}.")
        self._folder = self._workspace if is_from_before else self._results.own
        self._store = CommitStore(self._folder, self.key, durable=not self.options.copies)
        # Built-in UDFs may change with the version.
        surroundings = VERSION, self.job.pool.noun, self._workspace.caller.gid
        files = self.options.attachments.parts
        self._keys = SegmentKeys(self.options.task, files, surroundings)
        self._failed_tries: Counter[int] = Counter()  # by segment
        self._runner = SegmentRunner(self.job, self.options, self.segments, self.status)
        self.queue = self._runner.queue
        self._failures = 0
        self._written_by: defaultdict[WorkFile, list[int]] = defaultdict(list)
        self._remaking: defaultdict[WorkFile, trio.Lock] = defaultdict(trio.Lock)

    @property
    def fingerprint(self) -> str:
        return digest(self.key, [commit.note.fingerprint for commit in self.commits])

    def data(self, number: int, bucket: int = 0) -> list[Span]:
        note, file = self.commits[number]
        return look_up(note.data, bucket, file)

    def lengths(self, number: int, bucket: int = 0) -> list[Span]:
        note, file = self.commits[number]
        return look_up(note.lengths, bucket, file)

    def side_file(self, number: int, place: int) -> list[Span]:
        note, file = self.commits[number]
        return look_up(note.side_data, place, file)

    async def run(self, only: Sequence[int] | None = None) -> None:
        numbers = range(len(self.segments)) if only is None else only
        self.status.segments = len(numbers)
        await self.job.pool.require_cpus(self.queue.user, self.queue.cpus)
        for number, segment in enumerate(self.segments):
            self._keys.add(segment)
            if not (number + 1) % SEGMENTS_OFFERED:
                await trio.lowlevel.checkpoint()
        waiting = await self._resume(numbers) if self._folder.resumed else list(numbers)
        waiting = await self._reuse(waiting) if self._results.has_earlier else waiting
        parts = {each.part for n in waiting for each in self.segments[n].inputs}
        await self._workspace.locate(s for p in parts if not p.is_bucket for s in p.content())
        # Files take turns, so that the scheduler has many of them, on many nodes, to choose from.
        turns: defaultdict[StoredPart | None, Iterator[int]] = defaultdict(itertools.count)
        waiting.sort(key=lambda number: next(turns[self.segments[number].part]))
        tiny = dict.fromkeys(filter(self._is_tiny, waiting))
        if len(tiny) <= BATCHES_PER_SLOT * self._slots:
            await map_at_once(self._complete, waiting, SEGMENTS_OFFERED)
            return
        async with open_tasks() as nursery:
            others = [number for number in waiting if number not in tiny]
            nursery.start_soon(map_at_once, self._complete, others, SEGMENTS_OFFERED)
            await self._complete_in_batches(list(tiny))

    async def _resume(self, numbers: Sequence[int]) -> list[int]:
        """Counts the segments that are committed already, and returns the others."""
        found = await self._store.find(numbers)
        for number in numbers:
            if commit := found.get(number):
                self._failures += bool(commit.note.failure)
                self.status.resumed += 1
                self._count(number, *commit)
        return [number for number in numbers if number not in found]

    async def _reuse(self, numbers: list[int]) -> list[int]:
        """Counts the segments whose results an earlier run has left, and returns the others."""
        files: dict[int, WorkFile] = {}
        others = []
        for number in numbers:
            if found := self._results.find(self._keys.to_look_up(number)):
                note, attr = found
                file = WorkFile(attr.ino, note.size, note.durable, lost=attr.size != note.size)
                self._keep(number, note, files.setdefault(attr.ino, file))
                self.status.done += 1
                self.status.reused += 1
                self.on_value(number, note.value)
            else:
                others.append(number)
            if not (number + 1) % SEGMENTS_OFFERED:
                await trio.lowlevel.checkpoint()
        return others

    @property
    def _slots(self) -> int:
        return max(self.job.pool.slots // self.queue.cpus, 1)

    def _is_tiny(self, number: int) -> bool:
        """Whether it may join a batch, where it is stopped and run again if it proves slow."""
        segment = self.segments[number]
        is_placed = segment.beside or any(each.keep for each in segment.ranges)
        is_plain = self.options.speculate and not (segment.failure or segment.program or is_placed)
        return is_plain and segment.size_with_companions <= TINY_SEGMENT

    async def _complete_in_batches(self, numbers: list[int]) -> None:
        # Each task of a batch repeats the program and its parameters.
        backlog = Backlog(most=MAX_BODY // 4 // len(pack(self.options.task)))
        for number in numbers:
            segment = self.segments[number]
            homes = (segment.home,) if segment.home else self._runner.homes(segment)
            backlog.add(TinySegment(number, segment.size_with_companions), homes)
            if not len(backlog) % SEGMENTS_OFFERED:
                await trio.lowlevel.checkpoint()
        progress = trio.Event()

        async def complete(batch: SegmentBatch) -> None:
            alone = [batch.segments[0].number]
            if len(batch.segments) > 1:
                alone = await self._try_batch(batch, backlog)
                progress.set()
            await map_at_once(lambda number: self._complete(number, backlog), alone)
            backlog.give_back(batch)
            progress.set()

        async with open_tasks() as nursery:
            while backlog or backlog.offered:
                while backlog and backlog.offered < BATCHES_PER_SLOT * (slots := self._slots):
                    nursery.start_soon(complete, backlog.take(slots))
                progress = trio.Event()
                with trio.move_on_after(RECOUNT_SECONDS):
                    await progress.wait()

    async def _try_batch(self, batch: SegmentBatch, backlog: Backlog) -> list[int]:
        """Commits what one attempt finishes. Returns the segments that must run alone.

        It does not try again after trouble, since a segment that runs alone knows how to recover.
        """
        numbers = [each.number for each in batch.segments]
        if any(span.file.lost for number in numbers for span in self.segments[number].needs()):
            return numbers
        try:
            async with self._runner.writing() as writing:
                done = await self._runner.run_batch(batch, writing, backlog)
                results = dict(zip(numbers, done.results, strict=False))
                good = {n: result for n, result in results.items() if not result.failure}
                notes = self._notes_of(good, done.extents)
                file = await self._store.save(notes, done.extents) if notes else NOTHING.file
                writing.all_committed = len(good) == len(results) and not done.overran
        except (JobFailure, Fenced):
            raise
        except SectorError as error:
            self._note_retry(numbers[0], error)
            return numbers
        begun = len(results) + done.overran
        backlog.put_back(batch, begun)
        alone = numbers[len(results) : begun]
        for number, result in results.items():
            if result.failure and self._may_try_again(number, result.failure):
                alone.append(number)
            elif result.failure:
                self._count(number, *await self._commit_failure(number, result.failure))
            else:
                self._count(number, notes[number], file)
        return alone

    def _may_try_again(self, number: int, failure: str) -> bool:
        """Counts a failure of the segment's program."""
        self._failed_tries[number] += 1
        if (tries := self._failed_tries[number]) > self.options.retries:
            return False
        self.status.retries += 1
        retry = f"retry {tries} of {self.options.retries}"
        self.job.reporter.say(f"{self.status.name}: {retry}: {failure.splitlines()[0]}")
        return True

    def _notes_of(
        self, results: dict[int, Result], extents: Sequence[NewExtent]
    ) -> dict[int, SegmentResult]:
        size, buckets = sum(extent.length for extent in extents), self.options.task.buckets
        notes = {}
        for number, result in results.items():
            keys = self._keys.to_store(number, saw_place=result.saw_place)
            durable = not self.options.copies
            notes[number] = SegmentResult.of(result, size, buckets, keys, durable=durable)
        return notes

    async def _complete(self, number: int, backlog: Backlog | None = None) -> None:
        self._count(number, *await self._compute(number, backlog=backlog))

    def _count(self, number: int, note: SegmentResult, file: WorkFile) -> None:
        self._keep(number, note, file)
        status = self.status
        if note.failure:
            status.failed += 1
            self.job.reporter.skip(note.failure)
            return
        status.done += 1
        status.bytes_read += note.bytes_read
        status.bytes_local += note.bytes_local
        status.bytes_written += note.bytes_written
        status.cpu_seconds = round(status.cpu_seconds + note.cpu_seconds, 6)
        status.peak_memory = max(status.peak_memory, note.peak_memory)
        self.on_value(number, note.value)

    def _keep(self, number: int, note: SegmentResult, file: WorkFile) -> None:
        file.remake = file.remake or functools.partial(self._remake_file, file)
        if note.keys:
            self._results.used.add(file.ino)
        if note.has_bytes:
            self._written_by[file].append(number)
        self.commits[number] = CommittedSegment(replace(note, value=b""), file)
        self.revision += 1

    async def _remake_file(self, lost: WorkFile) -> None:
        async with self._remaking[lost]:
            numbers = [n for n in self._written_by[lost] if self.commits[n].file is lost]
            await map_at_once(lambda number: self._remake(number, lost), numbers)
            self._results.used.discard(lost.ino)

    async def _remake(self, number: int, lost: WorkFile) -> None:
        what = self._runner.describe(number)
        self.job.reporter.say(f"{what}: its output is lost, and is computed again")
        self.status.recomputed += 1
        before = self.commits[number].note
        note, file = await self._compute(number, await self._store.note_of(number, lost) or before)
        if note.fingerprint == before.fingerprint:
            self._keep(number, note, file)
            return
        await self._forget_losses()
        await self.job.start_over(f"{what} came out differently the second time")

    async def _forget_losses(self) -> None:
        """Removes the other lost commits now, since each would otherwise cost a replay."""
        others = {file for _, file in self.commits if file.size}
        await find_losses(self._workspace, [Span(file, 0, file.size) for file in others])
        lost = [file for file in others if file.lost]
        await map_at_once(self._store.remove, lost)
        await map_at_once(self._results.forget, [file.ino for file in lost])

    def _note_retry(self, number: int, error: SectorError) -> None:
        self.status.retries += 1
        self.job.reporter.say(f"{self._runner.describe(number)}: trying again: {error}")

    async def _compute(
        self, number: int, earlier: SegmentResult | None = None, backlog: Backlog | None = None
    ) -> CommittedSegment:
        cause = Cause.RECOMPUTE if earlier else Cause.FIRST

        def note_retry(error: SectorError) -> None:
            nonlocal cause
            cause = Cause.RETRY
            self._note_retry(number, error)

        async def action() -> CommittedSegment:
            return await self._run_and_commit(number, earlier, cause, backlog)

        what, needs = self._runner.describe(number), self.segments[number].needs
        return await retry_recovering(self._workspace, what, needs, action, note_retry)

    async def _run_and_commit(
        self, number: int, earlier: SegmentResult | None, cause: Cause, backlog: Backlog | None
    ) -> CommittedSegment:
        segment = self.segments[number]
        if segment.failure:
            return await self._commit_failure(number, segment.failure)
        await self._workspace.locate(segment.needs())
        async with self._runner.writing() as writing:
            result = await self._runner.run(number, writing, cause, backlog)
            while result.failure and self._may_try_again(number, result.failure):
                await trio.sleep(RETRY_PAUSES.after(self._failed_tries[number]))
                writing.attempts.clear()
                writing.has_failed_tries = True
                result = await self._runner.run(number, writing, Cause.RETRY, backlog)
            if result.failure:
                return await self._commit_failure(number, result.failure)
            note = self._notes_of({number: result}, result.extents)[number]
            if earlier and earlier.fingerprint == note.fingerprint:
                note = replace(note, value=earlier.value)  # the driver has seen it
            if earlier:  # whoever needs it may be cancelled apart from the others
                file = await self._store.save({number: note}, result.extents)
            else:
                file = await self._store.save_in_group(
                    number, note, result.extents, is_last=not self.queue.attempts
                )
            writing.all_committed = True
            return CommittedSegment(note, file)

    async def _commit_failure(self, number: int, failure: str) -> CommittedSegment:
        failure += await missing_file_hint(self.job.namespace, failure)
        self._failures += 1
        if self._failures > (allowed := self.options.max_failures):
            self.status.failed += 1
            over = f"more than max_failures = {allowed} segments failed; the last: "
            repeat = self.options.how_to_repeat(number)
            raise JobFailure(f"{self.status.name}: {over if allowed else ''}{failure}{repeat}")
        note = SegmentResult(failure=failure)
        return CommittedSegment(note, await self._store.save({number: note}))
