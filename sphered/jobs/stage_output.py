"""A stage's output stream, made from its segments' results. No I/O happens here."""

import functools
from collections.abc import Callable
from typing import Protocol

from sphered.jobs.attempts import TaskSetOptions
from sphered.jobs.commits import CommittedSegment
from sphered.jobs.merging import one_header, one_layout
from sphered.jobs.planning.segments import PlannedSegment
from sphered.jobs.reuse_keys import bucket_identities, part_identity
from sphered.jobs.streams import (
    OUTPUT_SUFFIX,
    WHOLE_FILE,
    SideFile,
    Span,
    StoredPart,
    StoredStream,
    numbered_name,
    size_of,
)
from sphered.model.errors import JobFailure
from sphered.model.protocol import split_kept
from sphered.model.range_tables import sizes_by_key
from sphered.model.spec import Stage
from sphered.records import plan
from sphered.records.formats import Format, FormatKind

SPANS_REMEMBERED = 50_000  # of one stage's buckets
SpansOf = Callable[[int], list[Span]]  # of a bucket


class FinishedSegments(Protocol):
    """A `TaskSet` that has run, or what `sphere try` has in its place."""

    options: TaskSetOptions
    segments: list[PlannedSegment]
    commits: list[CommittedSegment]
    revision: int

    @property
    def fingerprint(self) -> str: ...
    def data(self, number: int, bucket: int = 0) -> list[Span]: ...
    def lengths(self, number: int, bucket: int = 0) -> list[Span]: ...
    def side_file(self, number: int, place: int) -> list[Span]: ...


class BucketSpans(Protocol):
    @property
    def revision(self) -> int: ...
    def data(self, bucket: int) -> list[Span]: ...


def output_of(stage: Stage, main: FinishedSegments, buckets: BucketSpans | None) -> StoredStream:
    """`buckets` says where their bytes lie, if the stage has any."""
    notes = [note for note, _ in main.commits]
    shapes = [note.shape for note in notes if note.data]
    formats = {each.format for each in main.segments}
    read_as = next((each for each in formats if each != WHOLE_FILE), WHOLE_FILE)
    if stage.key or any(note.header or note.shape.dialect for note in notes):
        read_as = Format(FormatKind.CSV)
    elif read_as.kind is FormatKind.CSV:
        read_as = Format(FormatKind.LINES)
    merged = plan.format_of(shapes, read_as, joined=True)
    framed = not any(shape.unframed for shape in shapes)
    if buckets:
        parts = _buckets(main, buckets, merged, framed)
    else:
        parts = _parts(main, plan.format_of(shapes, read_as, joined=False), framed)
    if {read_as.kind, merged.kind} & {FormatKind.FIXED, FormatKind.INDEX}:
        for part in parts:
            part.open_line, part.is_of_records = False, True
    return StoredStream(main.fingerprint, parts, merged)


def _parts(main: FinishedSegments, format: Format, framed: bool) -> list[StoredPart]:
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
                side_files=side_files_of(main, number),
                labels=main.segments[number].labels,
                identity=part_identity(note),
                is_optional=bool(main.options.task.keep),
            )
        )
    return parts


def side_files_of(main: FinishedSegments, number: int) -> list[SideFile]:
    files = []
    for place, (stored_name, mode) in enumerate(main.commits[number].note.side_files):
        is_kept, name = split_kept(stored_name, bool(main.options.task.keep))
        files.append(
            SideFile(name, mode, functools.partial(main.side_file, number, place), is_kept)
        )
    return files


def _buckets(
    main: FinishedSegments, regrouping: BucketSpans, format: Format, framed: bool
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
    identities = bucket_identities(notes, len(main.options.owners))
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
            identity=identities[bucket],
        )
        for bucket, owner in enumerate(main.options.owners)
    ]
