"""FILE.idx: n + 1 little-endian signed 64-bit offsets, from 0 to the file's size."""

import bisect
import functools
import itertools
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence

from sectorfs.errors import quoted
from sphered.records.formats import BadRecords
from sphered.records.stored import Stored

ENTRY = 8
ENTRIES_IN_PAGE = 8192


def offsets_between(index: Stored, size: int, start: int, end: int) -> Sequence[int]:
    """The offsets of the records that start in a range, and the end of the last of them.

    A bisection never moves back as its target grows, whatever the index holds. So the ranges of
    a file share its index between them, and every entry is checked by one of them.
    """

    def refuse(problem: str) -> BadRecords:
        return BadRecords(
            f"{quoted(index.name)} is not an index of its file: {problem}. "
            "Make it again with `sphere index`, or remove it"
        )

    def entries(first: int, last: int) -> Sequence[int]:
        return array("q", index.read(first * ENTRY, min(last * ENTRY, index.size)))

    @functools.cache
    def page(number: int) -> Sequence[int]:
        return entries(number * ENTRIES_IN_PAGE, (number + 1) * ENTRIES_IN_PAGE)

    def entry(number: int) -> int:
        return page(number // ENTRIES_IN_PAGE)[number % ENTRIES_IN_PAGE]

    if not index.size or index.size % ENTRY:
        raise refuse(f"its {index.size} bytes are not one or more {ENTRY}-byte offsets")
    count = index.size // ENTRY - 1
    if (entry(0), entry(count)) != (0, size):
        raise refuse(f"it runs from {entry(0)} to {entry(count)}, and the file from 0 to {size}")
    first = bisect.bisect_left(range(count), start, key=entry) if start else 0
    last = bisect.bisect_left(range(count), end, key=entry) if end < size else count
    offsets = entries(first, last + 1)
    ordered = all(map(operator.le, offsets, itertools.islice(offsets, 1, None)))
    if not ordered or offsets[0] < 0 or offsets[-1] > size:
        raise refuse(f"its offsets are out of order between entries {first} and {last}")
    return offsets


def index_from(lengths: Iterable[int]) -> Iterator[bytes]:
    """The index of records with these lengths, in pieces."""
    offsets = itertools.accumulate(lengths, initial=0)
    while page := array("q", itertools.islice(offsets, ENTRIES_IN_PAGE)):
        yield page.tobytes()
