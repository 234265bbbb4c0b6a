"""Writes that wait to become one extent. A later write replaces what it overlaps."""

from typing import NamedTuple

from sectorfs.protocol.extents import Slice
from sectorfs.protocol.slices import clip, overlay


class Piece(NamedTuple):
    position: int
    end: int
    data: memoryview

    def within(self, start: int, end: int) -> "Piece":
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
        overlay(self._pieces, Piece(position, position + len(data), data))

    def within(self, start: int, end: int) -> list[Piece]:
        return clip(self._pieces, start, end)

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
