"""Segments, and cutting streams into them at nominal offsets. Their runners find the records."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from sectorfs.errors import quoted
from sphered.jobs.digests import digest
from sphered.jobs.streams import (
    WHOLE_FILE,
    PartIdentity,
    Span,
    StoredPart,
    StoredStream,
    joined,
    window,
)
from sphered.model.errors import JobFailure
from sphered.model.part_names import NO_LABELS, PartLabels
from sphered.model.paths import common_folder
from sphered.model.protocol import Input, InputSource, Program, Task
from sphered.model.spec import MAX_TASKS, Stage
from sphered.model.variables import combinations, describe_values
from sphered.records import plan
from sphered.records.formats import NO_OPTIONS, BadRecords, Format, FormatKind, TextOptions
from sphered.scheduler.work import Home

MAX_FILES_IN_ONE_TASK = 20_000

# Makes a part readable by a task, given the range that it will read and whether to keep that.
SourceOf = Callable[[StoredPart, int, int, bool], InputSource]
KnownRanges = Mapping[StoredPart, list[tuple[int, int]]]  # of parts whose cuts need no guess


@dataclass(eq=False, slots=True)
class InputRange:
    """The records of a part that start in a range."""

    part: StoredPart
    format: Format
    start: int
    end: int
    keep: bool = False
    state: int = 0  # these two come from a survey
    end_state: int = 0
    options: TextOptions = NO_OPTIONS
    skip: int = 0  # so do these, for a companion that is cut in step
    end_skip: int = 0

    @classmethod
    def of_all(
        cls, part: StoredPart, format: Format = WHOLE_FILE, *, keep: bool = False
    ) -> "InputRange":
        return cls(part, format, 0, part.size, keep)

    @property
    def spans(self) -> list[Span]:
        return window(self.part.content, self.start, self.end)()

    def as_input(self, source_of: SourceOf) -> Input:
        part, index = self.part, self.part.index
        is_indexed = index and self.format.kind is FormatKind.INDEX
        is_known = part.is_bucket or self.options == NO_OPTIONS
        return Input(
            source_of(part, self.start, self.end, self.keep),
            self.start,
            self.end,
            str(self.format),
            source_of(index, 0, index.size, False) if index and is_indexed else None,
            self.state,
            self.end_state,
            part.header if is_known else b"",
            part.is_bucket,
            self.options,
            part.shape.dialect if is_known else None,
            part.shape.key if self.format.is_text and self.format.count == 1 else (),
            self.skip,
            self.end_skip,
        )


@dataclass(eq=False, slots=True)
class PlannedSegment:
    """The input of one task: ranges of parts, and a hint of where to run it."""

    inputs: list[InputRange]
    companions: list[InputRange] = field(default_factory=list)
    folder: bytes | None = None  # for `records = "all"`
    home: Home | None = None  # for one with no bytes to be near
    beside: StoredPart | None = None  # its output goes to the slaves that hold this
    failure: str = ""  # known before it is run
    program: Program | None = None  # instead of the one that its stage's segments share
    place: int = 0  # of its part in the stream
    values: dict[str, str] | None = None  # of a sweep
    in_step: bool = False  # a survey gives its companions the same records as its input

    @property
    def labels(self) -> PartLabels:
        """What its result may be named by."""
        if self.values:
            return PartLabels(values=self.values)
        return self.part.labels if self.part else NO_LABELS

    @property
    def format(self) -> Format:
        return self.inputs[0].format if self.inputs else WHOLE_FILE

    @property
    def size(self) -> int:
        return sum(part_range.end - part_range.start for part_range in self.inputs)

    @property
    def ranges(self) -> list[InputRange]:
        return [*self.inputs, *self.companions]

    @property
    def size_with_companions(self) -> int:
        return sum(each.end - each.start for each in self.ranges)

    @property
    def part(self) -> StoredPart | None:
        """What it is cut from, if that is one part."""
        return self.inputs[0].part if self.inputs and self.folder is None else None

    def needs(self) -> list[Span]:
        """All that its runner may read: a record can reach far beyond the segment's range."""
        parts = [part for each in self.ranges for part in (each.part, each.part.index) if part]
        return [span for part in parts for span in part.content()]

    def task(self, shared: Task, number: int, source_of: SourceOf) -> Task:
        """The stage's `shared` task, completed with this segment's inputs."""
        writes_table = self.format.kind is FormatKind.CSV or bool(shared.key)
        return replace(
            shared,
            program=self.program or shared.program,
            number=number,
            part=self.place,
            inputs=[each.as_input(source_of) for each in self.inputs],
            companions=[each.as_input(source_of) for each in self.companions],
            folder=self.folder,
            values=self.values or {},
            is_paired=bool(self.part and self.part.companions),
            output_header=shared.output_header and writes_table,
        )

    def describe(self, number: int) -> str:
        if not self.part:
            return f"segment {number}{describe_values(self.values or {})}"
        part_range = self.inputs[0]
        whole = self.size == self.part.size
        return quoted(self.part.name) + (
            "" if whole else f" bytes {part_range.start}-{part_range.end}"
        )


@dataclass(frozen=True, slots=True)
class StageInput:
    """A stream that a stage reads, and how its parts are given to the segments."""

    stream: StoredStream
    keep: bool = False
    whole: bool = False  # every segment gets all of it


def empty_segments(stage: Stage, count: int = 0) -> list[PlannedSegment]:
    """Plans a stage with no input. A driver gives the segments' `count`, and a spec `tasks`."""
    if stage.sweep:
        return [PlannedSegment([], values=values) for values in combinations(stage.sweep)]
    return [PlannedSegment([]) for _ in range(count or stage.tasks)]


def _cut_stream(
    stream: StoredStream,
    records: Format | None,
    size: int,
    uncut: Container[StoredPart],
    known_ranges: KnownRanges,
) -> list[PlannedSegment]:
    parts = [part for part in stream.parts if not part.absent]
    if records and records.kind is FormatKind.ALL:
        if len(parts) > MAX_FILES_IN_ONE_TASK:
            raise JobFailure(f"records = 'all' takes up to {MAX_FILES_IN_ONE_TASK:,} files")
        folder = common_folder([part.name.removesuffix(part.relative) for part in parts])
        return [PlannedSegment([InputRange.of_all(part, records) for part in parts], folder=folder)]
    segments: list[PlannedSegment] = []
    for part in parts:
        format = records or part.format
        if part.companions and not (records and records.kind is FormatKind.LINES):
            format = WHOLE_FILE
        is_whole = part.companions and any(each in uncut for each in (part, *part.companions))
        if part.is_bucket or format.kind is FormatKind.FILE or is_whole:
            whole = [InputRange.of_all(part, format)]
            segments.append(PlannedSegment(whole, _companions(part, format), home=part.owner))
            continue
        # An earlier stage's text may lack a header or have records of several lines.
        most = part.size if part in uncut or (format.is_text and not records) else size
        known = known_ranges.get(part, [])
        _check_count(len(segments) + (len(known) or _count(part, format, most)))
        try:
            ranges = known or plan.cut(format, part.name, part.size, most)
        except BadRecords as error:
            segments.append(PlannedSegment([InputRange.of_all(part, format)], failure=str(error)))
        else:
            # An empty file has no segment, unless its companions must be compared with it.
            for start, end in ranges or [(0, 0)] * bool(part.companions):
                own, others = InputRange(part, format, start, end), _companions(part, format)
                segments.append(PlannedSegment([own], others, in_step=bool(others)))
    return segments


def _companions(part: StoredPart, format: Format) -> list[InputRange]:
    return [InputRange.of_all(each, format) for each in part.companions]


def _count(part: StoredPart, format: Format, size: int) -> int:
    return part.size // max(size, format.count if format.kind is FormatKind.FIXED else 1)


def _check_count(segments: int) -> None:
    if segments > MAX_TASKS:
        raise JobFailure(f"a stage may have {MAX_TASKS:,} segments: raise 'segment_size'")


def cut_inputs(
    inputs: Sequence[StageInput],
    records: Format | None,
    size: int,
    uncut: Container[StoredPart] = (),
    known_ranges: KnownRanges | None = None,
) -> list[PlannedSegment]:
    """The first input is cut up, unless its parts are kept in memory or paired with others."""
    first, *others = inputs
    if first.whole:
        segments = [PlannedSegment([_all_of(first)])]
    elif first.keep or not all(given.whole for given in others):
        segments = [
            PlannedSegment(
                [InputRange.of_all(part, records or part.format, keep=first.keep)], home=part.owner
            )
            for part in first.stream.parts
        ]
    else:
        segments = _cut_stream(first.stream, records, size, uncut, known_ranges or {})
    places = {part: place for place, part in enumerate(first.stream.parts)}
    for each in segments:
        each.place = places.get(each.part, 0) if each.part else 0
    for given in others:
        if given.whole:
            part_ranges = [_all_of(given)] * len(segments)
        else:
            parts = given.stream.parts
            part_ranges = [
                InputRange.of_all(p, records or p.format, keep=given.keep) for p in parts
            ]
        if len(part_ranges) != len(segments):
            raise JobFailure(
                f"a stage's inputs have {len(segments)} and {len(part_ranges)} parts: "
                "shuffle them into the same number of buckets"
            )
        for each, part_range in zip(segments, part_ranges, strict=True):
            each.companions.append(part_range)
    return segments


def _all_of(given: StageInput) -> InputRange:
    parts = given.stream.parts
    content = joined([part.content for part in parts])
    whole = StoredPart(
        parts[0].name if parts else b"empty", sum(part.size for part in parts), content
    )
    if all(part.identity for part in parts):
        whole.identity = PartIdentity(digest([part.identity for part in parts]).encode())
    return InputRange.of_all(whole, keep=given.keep)
