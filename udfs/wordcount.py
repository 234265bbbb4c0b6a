"""Counts words, which are whatever stands between ASCII white space."""

from collections import Counter
from collections.abc import Iterator

from sphered.api import Job, Segment, map_reduce
from udfs._text import blocks


def main(job: Job, buckets: int = 0) -> None:
    job.publish(map_reduce(job, job.input, count_words, add, combiner=add, buckets=buckets))


def count_words(segment: Segment) -> Iterator[tuple[bytes, int]]:
    for _, lines in blocks(segment):
        yield from Counter(lines.split()).items()


def add(word: bytes, counts: list[int]) -> int:
    return sum(counts)
