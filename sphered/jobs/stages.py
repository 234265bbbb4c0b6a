"""Running one stage: doing the I/O for its planner, running its segments, and making its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import trio

from sectorfs.base.sizes import format_size
from sectorfs.errors import SectorError, quoted
from sphered.jobs import recovery
from sphered.jobs.attempts import TaskSetOptions
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context
from sphered.jobs.digests import digest
from sphered.jobs.indexes import indexes_of
from sphered.jobs.naming import KeptPaths, paths_from
from sphered.jobs.planning.segments import PlannedSegment, StageInput, empty_segments
from sphered.jobs.planning.stage import StagePlanner, SurveyPlanner, default_segment_size
from sphered.jobs.programs import StageProgram
from sphered.jobs.regrouping import Regrouping
from sphered.jobs.stage_output import output_of, side_files_of
from sphered.jobs.streams import (
    StoredStream,
    WorkFile,
    holders_of,
    joined,
    window,
)
from sphered.jobs.task_set import TaskSet
from sphered.model.errors import JobFailure
from sphered.model.spec import Stage
from sphered.model.status import JobState, StageStatus
from sphered.records.formats import Format, FormatKind
from sphered.records.splitting import by_lengths
from sphered.scheduler.buckets import spread
from sphered.scheduler.sizes import SMALLEST_SEGMENT
from sphered.scheduler.work import Home

HEADS_PER_READ = 64
READS_AT_ONCE = 4


@dataclass(eq=False)
class StageRun:
    """One stage of a job, from its input streams to its output stream."""

    job: Context
    id: str  # the same in every replay
    stage: Stage
    status: StageStatus
    inputs: Sequence[StageInput] = ()
    tasks: int = 0  # how many empty segments, if there are no inputs
    only: Sequence[int] | None = None
    like: StoredStream | None = None  # whose parts its buckets are to lie beside
    copies: int = 1  # unsynced; 0 writes as the job's output must be
    on_value: Callable[[int, bytes], object] = lambda number, value: None
    part_name: str = ""  # if its segments' labels will name the job's parts
    how_to_repeat: Callable[[int], str] = lambda number: ""  # for a failed segment
    default_size: int = field(default=0, init=False)  # of a segment, if that decided any cut
    main: TaskSet | None = field(default=None, init=False)
    _regrouping: Regrouping | None = field(default=None, init=False)

    async def run(self, program: StageProgram) -> StoredStream:
        reporter, status, began = self.job.reporter, self.status, trio.current_time()

        def update() -> None:
            attempts = self.main.queue.attempts if self.main else {}
            furthest = {attempt.work: attempt.progress for attempt in reversed(attempts)}
            finished = status.done + status.failed + sum(furthest.values())
            status.running = len(attempts) if status.state is JobState.RUNNING else 0
            status.progress = round(finished / status.segments, 4) if status.segments else 0.0
            status.seconds = round(trio.current_time() - began, 3)

        reporter.gauge(status, update)
        try:
            output = await self._run(program)
            status.state = JobState.DONE
        except SectorError:
            status.state = JobState.FAILED
            raise
        finally:
            if status.state is JobState.RUNNING:
                status.state = JobState.CANCELLED
            reporter.gauge(status, None)
        status.progress = 1.0
        sizes = status.bytes_read, status.bytes_local, status.bytes_written
        read, local, written = map(format_size, sizes)
        reused = f" ({status.reused} reused)" if status.reused else ""
        reporter.say(
            f"{status.name}: {status.done} of {status.segments} segments done{reused} in "
            f"{status.seconds:.2f} s; read {read} ({local} locally), wrote {written}"
        )
        return output

    def files(self) -> set[WorkFile]:
        """Those that hold its output."""
        task_sets = filter(None, [self.main, self._regrouping.tasks if self._regrouping else None])
        return {file for each in task_sets for _, file in each.commits}

    async def _run(self, program: StageProgram) -> StoredStream:
        job, stage = self.job, self.stage
        key = digest(self.id, [given.stream.fingerprint for given in self.inputs])
        nodes = await job.pool.nodes_for(job.workspace.caller.uid)
        if self.inputs:
            key, segments = await self._cut(key)
        else:
            segments = empty_segments(stage, self.tasks)
            for segment, home in zip(segments, spread(len(segments), nodes), strict=True):
                segment.home = home
        if self.part_name:  # so that a clash shows before any time is spent
            labels = [(number, each.labels) for number, each in enumerate(segments)]
            await paths_from(self.part_name, labels, len(segments))
        if self.only and not 0 <= min(self.only) <= max(self.only) < len(segments):
            raise JobFailure(f"{self.status.name}: `only` goes beyond its {len(segments)} segments")
        owners = await self._owners(spread(stage.buckets, nodes))
        options = TaskSetOptions(
            *program,
            owners,
            self.copies,
            stage.max_failures,
            stage.speculate,
            stage.retries,
            self.how_to_repeat,
        )
        kept = KeptPaths(lambda number: segments[number].describe(number))

        def on_value(number: int, value: bytes) -> None:
            self.on_value(number, value)
            if stage.keep:
                files = side_files_of(main, number)
                kept.add(number, (file.name for file in files if file.is_kept))

        main = self.main = TaskSet(job, key, options, segments, self.status, on_value)
        await main.run(None if self.only is None else sorted(set(self.only)))
        if stage.buckets:
            self._regrouping = Regrouping(main)
            await self._regrouping.run()
        return output_of(stage, main, self._regrouping)

    async def _cut(self, key: str) -> tuple[str, list[PlannedSegment]]:
        """The segments, and a key that tells them from those of any other way to cut the input."""
        size = await self._choose_size()
        key = digest(key, size) if self.job.reuses else key
        planner = StagePlanner(self.stage, self.inputs, size)
        for given in self.inputs:
            if planner.needs_indexes(given):
                indexes = await indexes_of(self.job, given.stream, durable=False)
                for part, index in zip(given.stream.parts, indexes, strict=True):
                    part.index = index
        await self._read_heads(planner)
        segments, uncut, notes, is_cut_at_lines = planner.plan()
        for note in notes:
            self.job.reporter.note(self.status, note)
        key = digest(key, uncut) if uncut else key
        key = digest(key, "at lines") if is_cut_at_lines else key
        await self._survey(key, SurveyPlanner(segments))
        return key, segments

    async def _choose_size(self) -> int:
        results, given = self.job.results, self.inputs[0]
        if self.stage.segment_size:
            return self.stage.segment_size
        if self.stage.records and Format.parse(self.stage.records).kind is FormatKind.FILE:
            return SMALLEST_SEGMENT  # nothing is cut, so no size is worth a commit to note it
        unsaid = SMALLEST_SEGMENT if results.has_earlier else 0
        earlier = results.earlier_facts.segment_sizes.get(self.id, unsaid)
        size = default_segment_size(self.stage, given, self.job.slots, earlier)
        if size != SMALLEST_SEGMENT:
            await results.note_segment_size(self.id, size)
        if any(part.size > SMALLEST_SEGMENT for part in given.stream.parts):
            self.default_size = size
        return size

    async def _read_heads(self, planner: StagePlanner) -> None:
        wanted, size = planner.heads_wanted()

        async def read(first: int) -> None:
            parts = wanted[first : first + HEADS_PER_READ]
            what = quoted(parts[0].name) + (" or a file near it" if len(parts) > 1 else "")
            content = joined([window(part.content, 0, size) for part in parts])
            data = await recovery.read(self.job.workspace, f"cannot read {what}", content)
            heads = by_lengths([data], (min(part.size, size) for part in parts))
            for part, head in zip(parts, heads, strict=True):
                planner.see_head(part, head)

        await map_at_once(read, range(0, len(wanted), HEADS_PER_READ), READS_AT_ONCE)

    async def _survey(self, key: str, planner: SurveyPlanner) -> None:
        if not (surveys := planner.surveys):
            return
        values: dict[int, bytes] = {}
        status, options = StageStatus(self.status.name), TaskSetOptions(planner.task)
        key = digest(key, "survey")
        await TaskSet(self.job, key, options, surveys, status, values.__setitem__).run()
        planner.apply(values[number] for number in range(len(surveys)))

    async def _owners(self, dealt: list[Home]) -> list[Home]:
        if not (self.like and self.like.parts and dealt):
            return dealt
        parts = self.like.parts[: len(dealt)]
        await self.job.workspace.locate(span for part in parts for span in part.content())
        for number, part in enumerate(parts):
            pool = self.job.pool
            held = pool.homes_beside(holders_of(part.content()))
            owned = pool.homes([part.owner.slave] if part.owner else [])
            dealt[number] = (*pool.homes(part.kept_at), *held, *owned, dealt[number])[0]
        return dealt


async def release(job: Context, runs: Sequence[StageRun]) -> None:
    """Frees the space of the stages' outputs. What is needed after all is computed again."""
    if not job.reuses:
        await job.workspace.empty(file for run in runs for file in run.files())
