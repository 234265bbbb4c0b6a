"""Counts words, which are whatever stands between ASCII white space."""

import io
from collections import Counter
from collections.abc import Iterator

from sphered.api import Job, Segment, map_reduce

BYTES_AT_ONCE = 4 << 20  # as a list of words, text takes ten times its size


def main(job: Job) -> None:
    job.publish(map_reduce(job, job.input, count_words, add, combiner=add))


def count_words(segment: Segment) -> Iterator[tuple[bytes, int]]:
    text = io.BytesIO(segment.data)
    while lines := text.read(BYTES_AT_ONCE) + text.readline():
        yield from Counter(lines.split()).items()


def add(word: bytes, counts: list[int]) -> int:
    return sum(counts)
