"""Cutting a stage's inputs into segments. Their runners find the records."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from sectorfs.errors import quoted
from sphered.jobs.matching import common_folder
from sphered.jobs.streams import WHOLE_FILE, Span, StoredPart, StoredStream, joined, window
from sphered.model.errors import JobFailure
from sphered.model.requests import MAX_TASKS
from sphered.records import plan
from sphered.records.formats import NO_OPTIONS, BadRecords, Format, FormatKind, TextOptions
from sphered.scheduler.work import Home

MAX_FILES_IN_ONE_TASK = 20_000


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

    @classmethod
    def of_all(
        cls, part: StoredPart, format: Format = WHOLE_FILE, *, keep: bool = False
    ) -> "InputRange":
        return cls(part, format, 0, part.size, keep)

    @property
    def spans(self) -> list[Span]:
        return window(self.part.content, self.start, self.end)()


@dataclass(eq=False, slots=True)
class PlannedSegment:
    inputs: list[InputRange]
    companions: list[InputRange] = field(default_factory=list)
    folder: bytes | None = None  # for `records = "all"`
    home: Home | None = None  # for one with no bytes to be near
    beside: StoredPart | None = None  # its output goes to the slaves that hold this
    failure: str = ""  # known before it is run
    place: int = 0  # of its part in the stream

    @property
    def format(self) -> Format:
        return self.inputs[0].format if self.inputs else WHOLE_FILE

    @property
    def size(self) -> int:
        return sum(reading.end - reading.start for reading in self.inputs)

    @property
    def part(self) -> StoredPart | None:
        """What it is cut from, if that is one part."""
        return self.inputs[0].part if self.inputs and self.folder is None else None

    def needs(self) -> list[Span]:
        """All that its runner may read: a record can reach far beyond the segment's range."""
        readings = (*self.inputs, *self.companions)
        parts = [part for each in readings for part in (each.part, each.part.index) if part]
        return [span for part in parts for span in part.content()]

    def describe(self, number: int) -> str:
        if not self.part:
            return f"segment {number}"
        reading = self.inputs[0]
        whole = self.size == self.part.size
        return quoted(self.part.name) + ("" if whole else f" bytes {reading.start}-{reading.end}")


@dataclass(frozen=True, slots=True)
class StageInput:
    """One of a stage's inputs."""

    stream: StoredStream
    keep: bool = False
    whole: bool = False  # every segment gets all of it


def cut_stream(
    stream: StoredStream, records: Format | None, size: int, uncut: Container[StoredPart]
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
        companions = [InputRange.of_all(part.companion)] if part.companion else []
        if companions:
            format = WHOLE_FILE
        if part.is_bucket or format.kind is FormatKind.FILE:
            segments.append(
                PlannedSegment([InputRange.of_all(part, format)], companions, home=part.owner)
            )
            continue
        # An earlier stage's text may lack a header or have records of several lines.
        most = part.size if part in uncut or (format.is_text and not records) else size
        _check_count(len(segments) + _count(part, format, most))
        try:
            ranges = plan.cut(format, part.name, part.size, most)
        except BadRecords as error:
            segments.append(PlannedSegment([InputRange.of_all(part, format)], failure=str(error)))
        else:
            segments += [
                PlannedSegment([InputRange(part, format, start, end)]) for start, end in ranges
            ]
    return segments


def _count(part: StoredPart, format: Format, size: int) -> int:
    return part.size // max(size, format.count if format.kind is FormatKind.FIXED else 1)


def _check_count(segments: int) -> None:
    if segments > MAX_TASKS:
        raise JobFailure(f"a stage may have {MAX_TASKS:,} segments: raise 'segment_size'")


def segment(
    inputs: Sequence[StageInput],
    records: Format | None,
    size: int,
    uncut: Container[StoredPart] = (),
) -> list[PlannedSegment]:
    """The first feed is cut up, unless its parts are kept or have others to go with them."""
    first, *others = inputs
    if first.whole:
        segments = [PlannedSegment([_all_of(first)])]
    elif first.keep or not all(feed.whole for feed in others):
        segments = [
            PlannedSegment(
                [InputRange.of_all(part, records or part.format, keep=first.keep)], home=part.owner
            )
            for part in first.stream.parts
        ]
    else:
        segments = cut_stream(first.stream, records, size, uncut)
    places = {part: place for place, part in enumerate(first.stream.parts)}
    for each in segments:
        each.place = places.get(each.part, 0) if each.part else 0
    for feed in others:
        if feed.whole:
            readings = [_all_of(feed)] * len(segments)
        else:
            parts = feed.stream.parts
            readings = [InputRange.of_all(p, records or p.format, keep=feed.keep) for p in parts]
        if len(readings) != len(segments):
            raise JobFailure(
                f"a stage's inputs have {len(segments)} and {len(readings)} parts: "
                "shuffle them into the same number of buckets"
            )
        for each, reading in zip(segments, readings, strict=True):
            each.companions.append(reading)
    return segments


def _all_of(feed: StageInput) -> InputRange:
    parts = feed.stream.parts
    content = joined([part.content for part in parts])
    whole = StoredPart(
        parts[0].name if parts else b"empty", sum(part.size for part in parts), content
    )
    return InputRange.of_all(whole, keep=feed.keep)
