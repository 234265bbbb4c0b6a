"""A segment's keys: digests of all that its program can see. No I/O happens here.

They are made from the very `Task` that a runner is sent, so a new field there is covered at once.
Only the content of files needs more, and each part's `identity` stands for that.

An input file has two identities, and so a segment has up to two keys, of which either may match.
Its inode and version outlast compaction, which moves the same bytes to other extents. Its slices
outlast a copy, and an output that is published again with the same parts.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Mapping

import xxhash
from msgspec.structs import replace

from sectorfs.wire.framing import pack
from sphered.jobs.planning.segments import PlannedSegment
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.streams import PartIdentity, StoredPart
from sphered.model.protocol import InputSource, Survey, Task
from sphered.model.range_tables import columns_of


class SegmentKeys:
    """The keys of all the segments of one task set."""

    def __init__(
        self, shared: Task, files: Mapping[bytes, StoredPart], surroundings: object
    ) -> None:
        """`surroundings` is whatever else a program can tell about where it runs."""
        # A program cannot see its time limit, so raising that is no reason to run it again.
        shared = replace(shared, limits=replace(shared.limits, timeout=0.0))
        modes = [(name, part.mode) for name, part in sorted(files.items())]
        program = pack((surroundings, shared, modes))
        self._programs = _digests((program, program), [files[name] for name, _ in modes])
        self._blank = Task(Survey(), output_header=shared.output_header, key=shared.key)
        self._repeats: Counter[bytes] = Counter()
        self._keys: list[list[bytes]] = []
        self._parts: list[int] = []  # each segment's Task.part

    def add(self, segment: PlannedSegment) -> None:
        """Takes the segments in the order of their numbers."""
        self._keys.append(self._make(segment))
        self._parts.append(segment.place)

    def to_store(self, number: int, *, saw_place: bool) -> list[bytes]:
        """A result holds at any place in its stage, unless its program could see that place."""
        place = struct.pack("<II", number, self._parts[number]) if saw_place else b""
        return [key + place for key in self._keys[number]]

    def to_look_up(self, number: int) -> list[bytes]:
        return self.to_store(number, saw_place=False) + self.to_store(number, saw_place=True)

    def _make(self, segment: PlannedSegment) -> list[bytes]:
        parts: list[StoredPart] = []

        def source_of(part: StoredPart, start: int, end: int, keep: bool) -> InputSource:
            parts.append(part)
            return InputSource(0, part.name, part.size)

        task = pack(replace(segment.task(self._blank, 0, source_of), part=0))
        if not parts:  # tasks that are alike are repeats, and must not share one result
            self._repeats[task] += 1
            task += b"%d" % self._repeats[task]
        if segment.failure or not self._programs:
            return []
        by_version, by_content = self._programs
        keys = _digests((by_version + task, by_content + task), parts)
        return list(dict.fromkeys(keys or ()))


def _digests(prefixes: tuple[bytes, bytes], parts: list[StoredPart]) -> tuple[bytes, bytes] | None:
    """By the parts' versions, and by their content. None if one of them has no identity."""
    known = [part.identity for part in parts if part.identity]
    if len(known) < len(parts):
        return None
    versions = [(each.ino, each.version) if each.ino else each.content for each in known]
    contents = [each.content for each in known]
    return (
        xxhash.xxh3_128_digest(pack((prefixes[0], versions))),
        xxhash.xxh3_128_digest(pack((prefixes[1], contents))),
    )


def part_identity(note: SegmentResult) -> PartIdentity:
    """That of a segment's output, which is the same whenever the same bytes come out."""
    return PartIdentity(xxhash.xxh3_128_digest(_share(note, 0)))


def bucket_identities(notes: Iterable[SegmentResult], buckets: int) -> list[PartIdentity]:
    """A bucket's stays the same when a segment that sends it nothing new is added or changed."""
    hashers = [xxhash.xxh3_128() for _ in range(buckets)]
    for note in notes:
        for bucket in note.digests or set(columns_of(note.data).keys):
            hashers[bucket].update(_share(note, bucket))
    return [PartIdentity(hasher.digest()) for hasher in hashers]


def _share(note: SegmentResult, bucket: int) -> bytes:
    """Only a job with `reuse` spends the time to hash each bucket by itself."""
    return note.digests.get(bucket) or struct.pack("<QQ", note.checksum, bucket)
