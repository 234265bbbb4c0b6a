"""Writes that wait to become one extent. A later write replaces what it overlaps."""

import bisect
from typing import NamedTuple

from sectorfs.protocol.extents import Slice


class Piece(NamedTuple):
    position: int
    end: int
    data: memoryview

    def clip(self, start: int, end: int) -> "Piece":
        start, end = max(start, self.position), min(end, self.end)
        return Piece(start, end, self.data[start - self.position : end - self.position])


class Pieces:
    def __init__(self) -> None:
        self._pieces: list[Piece] = []  # in order, none overlapping

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def start(self) -> int:
        return self._pieces[0].position

    @property
    def end(self) -> int:
        return self._pieces[-1].end

    def add(self, position: int, data: memoryview) -> None:
        new = Piece(position, position + len(data), data)
        first, last = self._overlapping(new.position, new.end)
        kept = [new]
        if first < last:
            before, after = self._pieces[first], self._pieces[last - 1]
            if before.position < new.position:
                kept.insert(0, before.clip(before.position, new.position))
            if after.end > new.end:
                kept.append(after.clip(new.end, after.end))
        self._pieces[first:last] = kept

    def within(self, start: int, end: int) -> list[Piece]:
        first, last = self._overlapping(start, end)
        return [piece.clip(start, end) for piece in self._pieces[first:last]]

    def buffers(self) -> list[memoryview]:
        """The extent's content."""
        return [piece.data for piece in self._pieces]

    def slices(self, extent: bytes) -> list[Slice]:
        """Where the extent's bytes stand in the file."""
        runs: list[list[int]] = []
        for position, end, _ in self._pieces:
            if runs and runs[-1][1] == position:
                runs[-1][1] = end
            else:
                runs.append([position, end])
        slices = []
        offset = 0
        for position, end in runs:
            slices.append(Slice(position, end - position, extent, offset))
            offset += end - position
        return slices

    def _overlapping(self, start: int, end: int) -> tuple[int, int]:
        first = bisect.bisect_right(self._pieces, start, key=lambda piece: piece.end)
        return first, bisect.bisect_left(self._pieces, end, first, key=lambda piece: piece.position)
