"""Tables that say where in a file each bucket's bytes lie.

A table holds three arrays of 64-bit numbers: sorted keys, and for each key the start and the length
of a range. A key may repeat. A shuffle has a row for each segment and bucket, which is too many for
an object each. Jobs store these tables, so the format is fixed.
"""

import bisect
import itertools
import operator
from array import array
from collections.abc import Iterable
from typing import NamedTuple

ROW_BYTES = 24


class Columns(NamedTuple):
    keys: memoryview
    starts: memoryview
    lengths: memoryview


def table_from(rows: Iterable[tuple[int, int, int]]) -> bytes:
    return array("q", itertools.chain(*zip(*rows, strict=True))).tobytes()


def columns_of(table: bytes) -> Columns:
    numbers, rows = memoryview(table).cast("q"), len(table) // ROW_BYTES
    return Columns(numbers[:rows], numbers[rows : 2 * rows], numbers[2 * rows :])


def ranges_of(table: bytes, key: int) -> list[tuple[int, int]]:
    """The start and the length of each."""
    keys, starts, lengths = columns_of(table)
    first = bisect.bisect_left(keys, key)
    return [(starts[at], lengths[at]) for at in range(first, bisect.bisect_right(keys, key, first))]


def sizes_by_key(tables: Iterable[bytes], keys: int) -> list[int]:
    sizes = [0] * keys
    for columns in map(columns_of, tables):
        for key, length in zip(columns.keys, columns.lengths, strict=True):
            sizes[key] += length
    return sizes


def is_valid(table: bytes, keys: int, size: int) -> bool:
    """Whether its keys are in order and below `keys`, and its ranges lie in a file of `size`."""
    if not table or len(table) % ROW_BYTES:
        return not table
    found, starts, lengths = columns_of(table)
    return (
        all(map(operator.le, found, found[1:]))
        and 0 <= found[0] <= found[-1] < keys
        and min(starts) >= 0
        and min(lengths) > 0
        and max(map(operator.add, starts, lengths)) <= size
    )
