"""Streams, as ranges of the files in a run's workspace. No I/O happens here."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sectorfs.protocol.extents import SlaveInfo, Slice
from sectorfs.protocol.slices import clip, shifted
from sphered.jobs.digests import digest
from sphered.model.part_names import NO_LABELS, PartLabels, number_width
from sphered.records.formats import Format, FormatKind
from sphered.records.shape import OutputShape
from sphered.scheduler.work import Home

WHOLE_FILE = Format(FormatKind.FILE)
OUTPUT_SUFFIX = b".out"


@dataclass(eq=False, slots=True)
class WorkFile:
    """Pinned inputs, or all that one attempt wrote. It never changes."""

    ino: int
    size: int
    durable: bool = False  # written as the job's output must be
    lost: bool = False
    remake: Callable[[], Awaitable[None]] | None = None  # computes a file to take its place
    slices: list[Slice] = field(default_factory=list)
    slaves: dict[int, SlaveInfo] = field(default_factory=dict)
    located: float = -math.inf  # when the slices were fetched


class Span(NamedTuple):
    file: WorkFile
    start: int
    length: int


# Asked anew at each use, since what is lost and computed again lies somewhere else.
Content = Callable[[], list[Span]]


def fixed(spans: Iterable[Span]) -> Content:
    return [span for span in spans if span.length].copy


def joined(contents: Sequence[Content]) -> Content:
    return lambda: [span for content in contents for span in content()]


def window(content: Content, start: int, end: int) -> Content:
    return lambda: list(_spans_within(content(), start, end))


def _spans_within(spans: list[Span], start: int, end: int) -> Iterator[Span]:
    position = 0
    for span in spans:
        low, high = max(start - position, 0), min(end - position, span.length)
        if low < high:
            yield Span(span.file, span.start + low, high - low)
        position += span.length
        if position >= end:
            return


def size_of(spans: Iterable[Span]) -> int:
    return sum(span.length for span in spans)


def slices_of(spans: Iterable[Span], position: int = 0) -> Iterator[Slice]:
    """The spans' slices, laid end to end from `position`. Their files must have been located."""
    for file, start, length in spans:
        yield from shifted(clip(file.slices, start, start + length), position - start)
        position += length


def slaves_of(spans: Iterable[Span]) -> dict[int, SlaveInfo]:
    slaves: dict[int, SlaveInfo] = {}
    for file in {span.file for span in spans}:
        slaves |= file.slaves
    return slaves


def holders_of(spans: list[Span]) -> list[SlaveInfo]:
    """The slaves of the hosts that hold the most of these bytes, or nearly."""
    by_holders: Counter[tuple[int, ...]] = Counter()
    for each in slices_of(spans):
        by_holders[each.slaves] += each.length
    slaves, held, on_host = slaves_of(spans), Counter[int](), Counter[str]()
    host_of = {id: slaves[id].failure_domain or slaves[id].name for ids in by_holders for id in ids}
    for ids, size in by_holders.items():
        held.update(dict.fromkeys(ids, size))
        on_host.update({host_of[id]: size for id in ids})
    most = max(on_host.values(), default=0)
    return [slaves[id] for id, _ in held.most_common() if on_host[host_of[id]] >= 0.9 * most]


class PartIdentity(NamedTuple):
    """Two parts have the same bytes if they have the same `content`, or inode and version."""

    content: bytes  # a digest
    ino: int = 0  # of an input file
    version: int = 0


class SideFile(NamedTuple):
    """What a program left in $SPHERE_OUTDIR, or what `keep` matched."""

    name: bytes
    mode: int
    content: Content
    is_kept: bool = False  # it is published directly in the output, and not beside its part


@dataclass(eq=False, slots=True)
class StoredPart:
    """An input file, the output of one segment, or a bucket."""

    name: bytes  # as users know it
    size: int
    content: Content
    relative: bytes = b""  # below the glob's fixed prefix, if it stems from one whole input file
    origin: bytes = b""  # the input file that it stems from, if one
    mode: int = 0o644
    format: Format = WHOLE_FILE
    index: "StoredPart | None" = None
    index_fault: str = ""  # why an input's FILE.idx cannot be used
    companions: Sequence["StoredPart"] = ()
    labels: PartLabels = NO_LABELS
    is_optional: bool = False  # it is not published if it is empty
    lengths: Content | None = None  # of its records, if known, from which an index is made
    open_line: bool = False  # it is text, and lacks its last newline
    is_of_records: bool = False  # fixed or indexed ones, which may look like text but are not
    header: bytes = b""  # of CSV. A bucket is without it, and any other part starts with it
    shape: OutputShape = field(default_factory=OutputShape)  # of a stage's output
    is_bucket: bool = False
    owner: Home | None = None  # where a bucket was sent
    absent: bool = False  # stands for a segment that failed, or held no record
    side_files: Sequence[SideFile] = ()
    kept_at: tuple[str, ...] = ()  # the slaves whose nodes have it in memory
    identity: PartIdentity | None = None  # without one, nothing that reads it is reused
    _key: bytes = b""

    def set_index(self, index: "StoredPart | None", fault: str) -> None:
        """Gives an input file its FILE.idx, or the reason why that cannot be used."""
        if index or fault:
            self.format, self.index, self.index_fault = Format(FormatKind.INDEX), index, fault

    def key(self) -> bytes:
        """Names its bytes, in this job or a later one. Its files must have been located."""
        if not self._key:
            slices = [(s.position, s.length, s.extent, s.offset) for s in slices_of(self.content())]
            self._key = digest(self.size, slices).encode()
        return self._key


@dataclass(eq=False, slots=True)
class StoredStream:
    fingerprint: str  # changes if the content does
    parts: list[StoredPart]
    merged_format: Format = WHOLE_FILE  # of its parts when joined


def attach_companions(parts: list[StoredPart], each: int) -> list[StoredPart]:
    """Takes the inputs followed by their companions of each glob in turn, and gives the inputs."""
    count = len(parts) // (1 + each)
    for number in range(count if each else 0):
        parts[number].companions = parts[number + count :: count]
    return parts[:count]


def concatenate(streams: Sequence[StoredStream]) -> StoredStream:
    if len(streams) == 1:
        return streams[0]
    formats = {stream.merged_format for stream in streams}
    return StoredStream(
        digest([stream.fingerprint for stream in streams]),
        [part for stream in streams for part in stream.parts],
        formats.pop() if len(formats) == 1 else WHOLE_FILE,
    )


def numbered_name(number: int, count: int) -> bytes:
    return b"part-%0*d" % (number_width(count), number)
