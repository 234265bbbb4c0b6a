"""Counts words, which are whatever stands between white space."""

import re
from collections import Counter
from collections.abc import Iterator

from sphered.api import BadInput, Job, Segment, map_reduce

# Unicode's other white space, such as the no-break space, in UTF-8.
WIDE_SPACE = re.compile(
    rb"\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe2\x81\x9f|\xe3\x80\x80"
)


def main(job: Job, buckets: int = 0) -> None:
    for key in ("separator", "quoting", "skip_lines", "header_rows"):
        if getattr(job.input.options, key):
            raise BadInput(
                f"word count reads text and not tables, so {key!r} has no effect: drop it"
            )
    job.publish(map_reduce(job, job.input, count_words, add, combiner=add, buckets=buckets))


def count_words(segment: Segment) -> Iterator[tuple[bytes, int]]:
    for _, lines in segment.blocks():
        text = lines if lines.isascii() else WIDE_SPACE.sub(b" ", segment.as_utf8(lines))
        yield from Counter(text.split()).items()


def add(word: bytes, counts: list[int]) -> int:
    return sum(counts)
