"""Writes that wait in memory to become one extent. No I/O happens here."""

from typing import NamedTuple

from sectorfs.protocol.extents import Slice
from sectorfs.protocol.slices import clip, overlay


class BufferedWrite(NamedTuple):
    """Bytes that are to stand from `position` to `end` of the file."""

    position: int
    end: int
    data: memoryview

    def within(self, start: int, end: int) -> "BufferedWrite":
        start, end = max(start, self.position), min(end, self.end)
        return BufferedWrite(start, end, self.data[start - self.position : end - self.position])


class WriteBuffer:
    """The writes of one batch, in order of position. A later write replaces what it overlaps."""

    def __init__(self) -> None:
        self._writes: list[BufferedWrite] = []  # in order, none overlapping

    def __len__(self) -> int:
        return len(self._writes)

    @property
    def start(self) -> int:
        return self._writes[0].position

    @property
    def end(self) -> int:
        return self._writes[-1].end

    def add(self, position: int, data: memoryview) -> None:
        overlay(self._writes, BufferedWrite(position, position + len(data), data))

    def within(self, start: int, end: int) -> list[BufferedWrite]:
        return clip(self._writes, start, end)

    def content(self) -> list[memoryview]:
        """The extent's content."""
        return [write.data for write in self._writes]

    def slices(self, extent: bytes) -> list[Slice]:
        """Where the extent's bytes stand in the file."""
        runs: list[list[int]] = []
        for position, end, _ in self._writes:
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
