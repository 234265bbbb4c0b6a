"""Files' maps from byte ranges to slices of extents.

A change reads and writes only the rows that it overlaps, whatever the size of the file.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from sectorfs.master.meta.store.store import Store

ALL = 1 << 62
EXTENTS_AT_ONCE = 2048
_SELECT = "SELECT position, length, extent, extent_offset FROM slices WHERE ino = ? AND "


class Piece(NamedTuple):
    """A slice as it is stored."""

    position: int
    length: int
    extent: bytes
    offset: int

    @property
    def end(self) -> int:
        return self.position + self.length

    def within(self, start: int, end: int) -> "Piece":
        """The part between `start` and `end`, which may be empty."""
        start, end = max(start, self.position), min(end, self.end)
        offset = self.offset + start - self.position
        return Piece(start, max(0, end - start), self.extent, offset)


class FileMaps:
    def __init__(self, store: Store, released: Callable[[Iterable[bytes]], object]) -> None:
        """`released` hears of the extents that have lost a slice."""
        self._store = store
        self._released = released

    def read(self, ino: int, start: int, end: int, limit: int = ALL) -> list[Piece]:
        """The first `limit` slices that overlap the range, whole."""
        if start >= end:
            return []
        rows = self._store.rows(
            _SELECT + "position >= ? AND position < ? ORDER BY position LIMIT ?",
            ino,
            start,
            end,
            limit,
        )
        if start and not (rows and rows[0][0] == start):
            sql = _SELECT + "position < ? ORDER BY position DESC LIMIT 1"
            before = self._store.row(sql, ino, start)
            if before and before[0] + before[1] > start:
                rows = [before, *rows][:limit]
        return [Piece(*row) for row in rows]

    def overlay(
        self, ino: int, size: int, holes: Iterable[tuple[int, int]], pieces: Iterable[Piece]
    ) -> int:
        """Punches, then lays each piece in turn. Returns the change in allocated bytes."""
        cut: list[Piece] = []
        for start, end in holes:
            cut += self._punch(ino, start, end)
        laid = 0
        for piece in pieces:
            if piece.position < size:
                cut += self._punch(ino, piece.position, piece.end)
            self._insert(ino, piece)
            laid += piece.length
            size = max(size, piece.end)
        extents = list(dict.fromkeys(piece.extent for piece in cut))
        for first in range(0, len(extents), EXTENTS_AT_ONCE):
            self._released(extents[first : first + EXTENTS_AT_ONCE])
        return laid - sum(piece.length for piece in cut)

    def _punch(self, ino: int, start: int, end: int) -> list[Piece]:
        """Returns what it cut out."""
        old = self.read(ino, start, end)
        if old:
            sql = "DELETE FROM slices WHERE ino = ? AND position >= ? AND position < ?"
            self._store.write(sql, ino, old[0].position, end)
            self._insert(ino, old[0].within(0, start))
            self._insert(ino, old[-1].within(end, ALL))
        return [piece.within(start, end) for piece in old]

    def _insert(self, ino: int, piece: Piece) -> None:
        if piece.length:
            self._store.write("INSERT INTO slices VALUES (?, ?, ?, ?, ?)", ino, *piece)
