"""One stage: its segments, the passes over them, and the stream that comes out."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import trio

from sectorfs.base.sizes import format_size
from sectorfs.errors import SectorError, quoted
from sphered.jobs import openings
from sphered.jobs.commits import sizes_by_key
from sphered.jobs.concurrency import digest, map_at_once
from sphered.jobs.context import Context
from sphered.jobs.indexes import indexes_of
from sphered.jobs.merging import one_header, one_layout
from sphered.jobs.planning.segments import PlannedSegment, StageInput, segment
from sphered.jobs.programs import StageProgram
from sphered.jobs.streams import (
    OUTPUT_SUFFIX,
    WHOLE_FILE,
    SideFile,
    Span,
    StoredPart,
    StoredStream,
    holders_of,
    numbered_name,
    size_of,
)
from sphered.jobs.task_set import TaskSet, TaskSetOptions
from sphered.model.errors import JobFailure
from sphered.model.protocol import Survey, Task
from sphered.model.spec import Stage
from sphered.model.status import JobState, StageStatus
from sphered.records import plan
from sphered.records.formats import Format, FormatKind
from sphered.scheduler.buckets import spread
from sphered.scheduler.sizes import even_share
from sphered.scheduler.work import Home

SPANS_REMEMBERED = 50_000  # of one stage's buckets

SpansOf = Callable[[int, int], list[Span]]  # from a segment's number and a bucket


@dataclass(eq=False)
class StageRun:
    job: Context
    id: str  # the same in every replay
    stage: Stage
    status: StageStatus
    inputs: Sequence[StageInput] = ()
    tasks: int = 0  # how many empty segments, if there are no feeds
    only: Sequence[int] | None = None
    like: StoredStream | None = None  # whose parts its buckets are to lie beside
    copies: int = 1  # unsynced; 0 writes as the job's output must be
    on_value: Callable[[int, bytes], object] = lambda number, value: None
    main: TaskSet | None = field(default=None, init=False)

    async def run(self, prepared: StageProgram) -> StoredStream:
        reporter, status, began = self.job.reporter, self.status, trio.current_time()

        def update() -> None:
            attempts = self.main.backlog.attempts if self.main else {}
            furthest = {attempt.work: attempt.progress for attempt in reversed(attempts)}
            finished = status.done + status.failed + sum(furthest.values())
            status.running = len(attempts) if status.state is JobState.RUNNING else 0
            status.progress = round(finished / status.segments, 4) if status.segments else 0.0
            status.seconds = round(trio.current_time() - began, 3)

        reporter.gauge(status, update)
        try:
            output = await self._run(prepared)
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
        files = [file for _, file in self.main.commits] if self.main else []
        await map_at_once(self.job.workspace.empty, [f for f in files if f.size and not f.lost])

    async def _run(self, prepared: StageProgram) -> StoredStream:
        job, stage = self.job, self.stage
        key = digest(self.id, [feed.stream.fingerprint for feed in self.inputs])
        nodes = await job.pool.nodes_for(job.workspace.caller.uid)
        if self.inputs:
            key, segments = await self._cut(key)
        else:
            segments = [PlannedSegment([], home=home) for home in spread(self.tasks, nodes)]
        if self.only and not 0 <= min(self.only) <= max(self.only) < len(segments):
            raise JobFailure(f"{self.status.name}: `only` goes beyond its {len(segments)} segments")
        owners = await self._owners(spread(stage.buckets, nodes))
        rules = TaskSetOptions(*prepared, owners, self.copies, stage.max_failures, stage.speculate)
        main = self.main = TaskSet(job, key, rules, segments, self.status, self.on_value)
        await main.run(None if self.only is None else sorted(set(self.only)))
        return self._output(main)

    async def _cut(self, key: str) -> tuple[str, list[PlannedSegment]]:
        """The segments, and a key that tells them from those of any other way to cut the input."""
        job, stage = self.job, self.stage
        records = Format.parse(stage.records) if stage.records else None
        total = sum(part.size for part in self.inputs[0].stream.parts)
        size = stage.segment_size or even_share(total, max(job.slots // stage.cpus, 1))
        for feed in self.inputs:
            if not feed.whole:
                await self._find_indexes(feed.stream, records)
        uncut = await self._look_at_input(records, size)
        key = digest(key, sorted(part.name for part in uncut)) if uncut else key
        segments = segment(self.inputs, records, size, uncut)
        self._describe_text(segments)
        for each in segments:
            if (part := each.part) and part.size > size and each.size == part.size:
                if part in uncut:
                    why = uncut[part]
                elif (
                    stage.segment_size
                    and each.format.kind is FormatKind.FILE
                    and not part.is_bucket
                ):
                    why = "its `records` are 'file'"
                elif each.format.is_text and not (records or part.is_bucket):
                    why = "this stage gives no `records`"
                else:
                    continue
                job.reporter.note(self.status, f"{quoted(part.name)} is one segment, since {why}")
            if each.part and each.format.kind is FormatKind.INDEX and not each.part.index:
                missing = f"{quoted(each.part.name)} has no index: make one with `sphere index`"
                each.failure = each.part.index_fault or missing
        await self._survey(key, segments)
        return key, segments

    async def _look_at_input(self, records: Format | None, size: int) -> dict[StoredPart, str]:
        """The parts that cannot be cut, each with the reason."""
        workspace, feed, options = self.job.workspace, self.inputs[0], self.stage.text_options
        if feed.whole or feed.keep:
            return {}
        reads_text = plan.starts_with_text_filter(self.stage.command)
        if records:
            if reads_text and records.kind is FormatKind.ALL and not options.encoding:
                await openings.refuse_compressed(workspace, feed.stream)
            return await openings.find_uncut(workspace, feed.stream, records, size, options)
        if not options.encoding and await openings.require_one_form(workspace, feed.stream):
            if reads_text:
                await openings.refuse_compressed(workspace, feed.stream)
            remark = (
                'the files are compressed, and given as they are: records = "lines" unpacks them'
            )
            self.job.reporter.note(self.status, remark)
        return {}

    def _describe_text(self, segments: list[PlannedSegment]) -> None:
        readings = [reading for each in segments for reading in (*each.inputs, *each.companions)]
        options = self.stage.text_options
        for reading in readings:
            part, kind = reading.part, reading.format.kind
            is_whole_file = kind in (FormatKind.FILE, FormatKind.ALL) and part.origin
            if not part.is_bucket and (reading.format.is_text or is_whole_file):
                reading.options = options
        openings.settle_headers(readings)

    async def _find_indexes(self, stream: StoredStream, records: Format | None) -> None:
        wanting = [p for p in stream.parts if (records or p.format).kind is FormatKind.INDEX]
        if any(part.lengths and not part.index for part in wanting):
            indexes = await indexes_of(self.job, stream, durable=False)
            for part, index in zip(stream.parts, indexes, strict=True):
                part.index = index

    async def _survey(self, key: str, segments: list[PlannedSegment]) -> None:
        """Finds out, for each cut in CSV or in records of several lines, what it falls inside."""
        cut = [each.inputs[0] for each in segments if each.part and plan.needs_survey(each.format)]
        files = [list(ranges) for _, ranges in itertools.groupby(cut, lambda each: each.part)]
        surveyed = [dataclasses.replace(reading) for file in files for reading in file[:-1]]
        if not surveyed:
            return
        values: dict[int, bytes] = {}
        ranges = [PlannedSegment([reading]) for reading in surveyed]
        status, rules = StageStatus(self.status.name), TaskSetOptions(Task(Survey()))
        await TaskSet(
            self.job, digest(key, "survey"), rules, ranges, status, values.__setitem__
        ).run()
        found = (values[number] for number in range(len(surveyed)))
        for file in files:
            states = plan.states_from(file[0].format, itertools.islice(found, len(file) - 1))
            for reading, state, following in zip(file, states, [*states[1:], 0], strict=True):
                reading.state, reading.end_state = state, following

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
        if self.stage.buckets:
            parts = _buckets(main, merged, framed)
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
        side_files = [
            SideFile(name, mode, functools.partial(main.side_file, number, place))
            for place, (name, mode) in enumerate(note.side_files)
        ]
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
                side_files=side_files,
            )
        )
    return parts


def _buckets(main: TaskSet, format: Format, framed: bool) -> list[StoredPart]:
    notes = [note for note, _ in main.commits]
    if any(note.side_files for note in notes):
        raise JobFailure(
            "a stage with `buckets` has no parts to keep $SPHERE_OUTDIR's files beside"
        )
    results = [(main.segments[n].describe(n), note) for n, note in enumerate(notes)]
    header = one_header([(name, note.header) for name, note in results if note.header])
    shape = one_layout([(name, note) for name, note in results if note.data or note.header])
    writers = [number for number, note in enumerate(notes) if note.data]
    sizes = sizes_by_key((note.data for note in notes), len(main.rules.owners))

    # A bucket has a span from each writer, and is asked for them several times as it is run.
    @functools.lru_cache(maxsize=2 + SPANS_REMEMBERED // (len(writers) + 1))
    def look_up(spans_of: SpansOf, bucket: int, revision: int) -> list[Span]:
        return [span for number in writers for span in spans_of(number, bucket)]

    def gather(spans_of: SpansOf, bucket: int) -> list[Span]:
        return look_up(spans_of, bucket, main.revision).copy()

    return [
        StoredPart(
            numbered_name(bucket, len(main.rules.owners)),
            sizes[bucket],
            functools.partial(gather, main.data, bucket),
            format=format,
            lengths=functools.partial(gather, main.lengths, bucket) if framed else None,
            header=header,
            shape=shape,
            is_bucket=True,
            owner=owner,
        )
        for bucket, owner in enumerate(main.rules.owners)
    ]
