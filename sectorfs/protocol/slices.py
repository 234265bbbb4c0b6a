"""Arithmetic on slices, and on anything else that covers a range of a file. No I/O happens here.

A range includes its start and excludes its end. Every list here is in order of position, and no
two of its items overlap.
"""

import bisect
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Protocol, Self, TypeVar

from sectorfs.protocol.extents import NewExtent, Slice


class Ranged(Protocol):
    """Something that covers a range of a file, such as a slice or a buffered write."""

    @property
    def position(self) -> int: ...

    @property
    def end(self) -> int: ...

    def within(self, start: int, end: int) -> Self: ...


Item = TypeVar("Item", bound=Ranged)

_POSITION, _END = attrgetter("position"), attrgetter("end")


def clip(items: Sequence[Item], start: int, end: int) -> list[Item]:
    """The parts of the items that lie between `start` and `end`."""
    if start >= end:
        return []
    first, last = _overlapping(items, start, end)
    found = list(items[first:last])
    if found and found[0].position < start:
        found[0] = found[0].within(start, end)
    if found and found[-1].end > end:
        found[-1] = found[-1].within(start, end)
    return found


def remainders(overlapped: Sequence[Item], start: int, end: int) -> tuple[list[Item], list[Item]]:
    """What is left before a range, and after it, when it is cut out of the items it overlaps."""
    if not overlapped:
        return [], []
    first, last = overlapped[0], overlapped[-1]
    return (
        [first.within(first.position, start)] if first.position < start else [],
        [last.within(end, last.end)] if last.end > end else [],
    )


def overlay(items: list[Item], new: Item) -> None:
    """Puts `new` into the list, in place of whatever it overlaps."""
    if not items or items[-1].end <= new.position:
        items.append(new)
        return
    first, last = _overlapping(items, new.position, new.end)
    before, after = remainders(items[first:last], new.position, new.end)
    items[first:last] = [*before, new, *after]


def shifted(slices: Iterable[Slice], distance: int) -> list[Slice]:
    """The same bytes, `distance` further on in the file."""
    return [
        Slice(s.position + distance, s.length, s.extent, s.offset, s.slaves, s.ticket)
        for s in slices
    ]


def end_to_end(extents: Iterable[NewExtent]) -> list[Slice]:
    """The slices of a file that consists of these extents, whole and in this order."""
    slices, position = [], 0
    for extent in extents:
        slices.append(Slice(position, extent.length, extent.id, 0))
        position += extent.length
    return slices


def _overlapping(items: Sequence[Ranged], start: int, end: int) -> tuple[int, int]:
    """The index of the first item that overlaps the range, and the index after the last."""
    first = bisect.bisect_right(items, start, key=_END)
    return first, bisect.bisect_left(items, end, first, key=_POSITION)
