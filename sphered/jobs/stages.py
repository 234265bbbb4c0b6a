"""Running one stage: doing the I/O for its planner, running its segments, and making its output."""

import functools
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
from sphered.jobs.merging import one_header, one_layout
from sphered.jobs.naming import KeptPaths, paths_from
from sphered.jobs.planning.segments import PlannedSegment, StageInput, empty_segments
from sphered.jobs.planning.stage import StagePlanner, SurveyPlanner
from sphered.jobs.programs import StageProgram
from sphered.jobs.regrouping import Regrouping
from sphered.jobs.streams import (
    OUTPUT_SUFFIX,
    WHOLE_FILE,
    SideFile,
    Span,
    StoredPart,
    StoredStream,
    holders_of,
    joined,
    numbered_name,
    size_of,
    window,
)
from sphered.jobs.task_set import TaskSet
from sphered.model.errors import JobFailure
from sphered.model.protocol import split_kept
from sphered.model.range_tables import sizes_by_key
from sphered.model.spec import Stage
from sphered.model.status import JobState, StageStatus
from sphered.records import plan
from sphered.records.formats import Format, FormatKind
from sphered.records.splitting import by_lengths
from sphered.scheduler.buckets import spread
from sphered.scheduler.work import Home

SPANS_REMEMBERED = 50_000  # of one stage's buckets
HEADS_PER_READ = 64
READS_AT_ONCE = 4

SpansOf = Callable[[int], list[Span]]  # of a bucket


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
        reporter.say(
            f"{status.name}: {status.done} of {status.segments} segments done in "
            f"{status.seconds:.2f} s; read {read} ({local} locally), wrote {written}"
        )
        return output

    async def release(self) -> None:
        """Frees the output's space. What is needed after all is computed again."""
        task_sets = filter(None, [self.main, self._regrouping.tasks if self._regrouping else None])
        files = {file for each in task_sets for _, file in each.commits}
        await map_at_once(self.job.workspace.empty, [f for f in files if f.size and not f.lost])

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
        options = TaskSetOptions(*program, owners, self.copies, stage.max_failures, stage.speculate)
        kept = KeptPaths(lambda number: segments[number].describe(number))

        def on_value(number: int, value: bytes) -> None:
            self.on_value(number, value)
            if stage.keep:
                files = _side_files(main, number)
                kept.add(number, (file.name for file in files if file.is_kept))

        main = self.main = TaskSet(job, key, options, segments, self.status, on_value)
        await main.run(None if self.only is None else sorted(set(self.only)))
        if stage.buckets:
            self._regrouping = Regrouping(main)
            await self._regrouping.run()
        return self._output(main)

    async def _cut(self, key: str) -> tuple[str, list[PlannedSegment]]:
        """The segments, and a key that tells them from those of any other way to cut the input."""
        planner = StagePlanner(self.stage, self.inputs, self.job.slots)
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
            holders = [slave.name for slave in holders_of(part.content())]
            wanted = [*part.kept_at, *holders, *([part.owner.slave] if part.owner else [])]
            dealt[number] = (*self.job.pool.homes(wanted), dealt[number])[0]
        return dealt

    def _output(self, main: TaskSet) -> StoredStream:
        notes = [note for note, _ in main.commits]
        shapes = [note.shape for note in notes if note.data]
        formats = {each.format for each in main.segments}
        read_as = next((each for each in formats if each != WHOLE_FILE), WHOLE_FILE)
        if self.stage.key or any(note.header or note.shape.dialect for note in notes):
            read_as = Format(FormatKind.CSV)
        elif read_as.kind is FormatKind.CSV:
            read_as = Format(FormatKind.LINES)
        merged = plan.format_of(shapes, read_as, joined=True)
        framed = not any(shape.unframed for shape in shapes)
        if self._regrouping:
            parts = _buckets(main, self._regrouping, merged, framed)
        else:
            parts = _parts(main, plan.format_of(shapes, read_as, joined=False), framed)
        if {read_as.kind, merged.kind} & {FormatKind.FIXED, FormatKind.INDEX}:
            for part in parts:
                part.open_line, part.is_of_records = False, True
        return StoredStream(main.fingerprint, parts, merged)


def _parts(main: TaskSet, format: Format, framed: bool) -> list[StoredPart]:
    sources = [each.part for each in main.segments]
    whole_files = all(each.format == WHOLE_FILE for each in main.segments)
    named = whole_files and all(source and source.relative for source in sources)
    parts = []
    for number, (source, (note, _)) in enumerate(zip(sources, main.commits, strict=True)):
        relative = source.relative if source and named else b""
        content = functools.partial(main.data, number)
        parts.append(
            StoredPart(
                relative + OUTPUT_SUFFIX if relative else numbered_name(number, len(sources)),
                size_of(content()),
                content,
                relative,
                source.origin if source else b"",
                format=format,
                lengths=functools.partial(main.lengths, number) if framed else None,
                open_line=note.open_line,
                header=note.header,
                shape=note.shape,
                absent=note.skipped or bool(note.failure),
                side_files=_side_files(main, number),
                labels=main.segments[number].labels,
                is_optional=bool(main.options.task.keep),
            )
        )
    return parts


def _side_files(main: TaskSet, number: int) -> list[SideFile]:
    files = []
    for place, (stored_name, mode) in enumerate(main.commits[number].note.side_files):
        is_kept, name = split_kept(stored_name, bool(main.options.task.keep))
        files.append(
            SideFile(name, mode, functools.partial(main.side_file, number, place), is_kept)
        )
    return files


def _buckets(
    main: TaskSet, regrouping: Regrouping, format: Format, framed: bool
) -> list[StoredPart]:
    notes = [note for note, _ in main.commits]
    if any(note.side_files for note in notes):
        raise JobFailure(
            "a stage with `buckets` has no parts to keep $SPHERE_OUTDIR's files beside"
        )
    results = [(main.segments[n].describe(n), note) for n, note in enumerate(notes)]
    header = one_header([(name, note.header) for name, note in results if note.header])
    shape = one_layout([(name, note) for name, note in results if note.data or note.header])
    writers = [number for number, note in enumerate(notes) if note.data]
    sizes = sizes_by_key((note.data for note in notes), len(main.options.owners))

    # A bucket may have a span from each writer, and is asked for them several times as it is run.
    @functools.lru_cache(maxsize=2 + SPANS_REMEMBERED // (len(writers) + 1))
    def look_up(spans_of: SpansOf, bucket: int, revision: int) -> list[Span]:
        return spans_of(bucket)

    def lengths(bucket: int) -> list[Span]:
        return [span for number in writers for span in main.lengths(number, bucket)]

    def gather(spans_of: SpansOf, bucket: int) -> list[Span]:
        return look_up(spans_of, bucket, regrouping.revision).copy()

    return [
        StoredPart(
            numbered_name(bucket, len(main.options.owners)),
            sizes[bucket],
            functools.partial(gather, regrouping.data, bucket),
            format=format,
            lengths=functools.partial(gather, lengths, bucket) if framed else None,
            header=header,
            shape=shape,
            is_bucket=True,
            owner=owner,
        )
        for bucket, owner in enumerate(main.options.owners)
    ]
