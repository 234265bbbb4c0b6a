"""Files' maps from byte ranges to slices of extents.

A change reads and writes only the rows that it overlaps, whatever the size of the file.
"""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import chain

from sectorfs.master.meta.changes import SlicesDropped
from sectorfs.master.meta.store.sets import marks
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.extents import Slice
from sectorfs.protocol.slices import clip, remainders

ALL = 1 << 62
EXTENTS_AT_ONCE = 2048
_SELECT = "SELECT position, length, extent, extent_offset FROM slices WHERE ino = ? AND "


class FileMaps:
    """Reads and changes the table of slices, which says where each byte of a file is kept."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._dropped: list[bytes] | None = None  # within `dropping_together`

    def read(self, ino: int, start: int, end: int, limit: int = ALL) -> list[Slice]:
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
        return [Slice(*row) for row in rows]

    def read_short(self, inos: list[int], most: int) -> dict[int, list[Slice]]:
        """The whole maps of a few hundred files, with one query. It leaves out any file of over
        `most` slices. If those have very many, it leaves out others as well."""
        maps: dict[int, list[Slice]] = {ino: [] for ino in inos}
        if not maps:
            return maps
        limit = (most + 1) * len(maps)
        rows = self._store.rows(
            "SELECT ino, position, length, extent, extent_offset FROM slices "
            f"WHERE ino IN ({', '.join('?' * len(maps))}) ORDER BY ino, position LIMIT ?",
            *maps,
            limit,
        )
        for row in rows:
            maps[row[0]].append(Slice(*row[1:]))
        cut_at = rows[-1][0] if len(rows) == limit else ALL
        return {ino: found for ino, found in maps.items() if len(found) <= most and ino < cut_at}

    def overlay(
        self, ino: int, size: int, holes: Iterable[tuple[int, int]], pieces: Iterable[Slice]
    ) -> int:
        """Punches the holes, then lays each slice in turn. Returns the bytes gained or lost."""
        cut: list[Slice] = []
        for start, end in holes:
            cut += self._punch(ino, start, end)
        laid = 0
        for piece in pieces:
            if piece.position < size:
                cut += self._punch(ino, piece.position, piece.end)
            self._insert(ino, piece)
            laid += piece.length
            size = max(size, piece.end)
        if self._dropped is not None:
            self._dropped += [piece.extent for piece in cut]
        elif cut:
            self._emit_dropped([piece.extent for piece in cut])
        return laid - sum(piece.length for piece in cut)

    def copy(self, source: int, new: int) -> None:
        """Gives a new, empty file the whole map of another."""
        self._store.write(
            "INSERT INTO slices SELECT CAST(? AS BIGINT), position, length, extent, extent_offset "
            "FROM slices WHERE ino = ?",
            new,
            source,
        )

    def move(self, new_files: dict[int, int]) -> None:
        """Like `copy`, for a few sources, which keep no slices. No extent gains or loses any."""
        cases, count = "WHEN ? THEN CAST(? AS BIGINT) " * len(new_files), len(new_files)
        sql = f"UPDATE slices SET ino = CASE ino {cases}END WHERE ino IN {marks(count)}"
        self._store.write(sql, *chain.from_iterable(new_files.items()), *new_files)

    def longer_than(self, inos: list[int], most: int) -> set[int]:
        """Which of a few files have over `most` slices. None, if they have no more on average."""
        sql = f"SELECT 1 FROM slices WHERE ino IN {marks(len(inos))} LIMIT 1 OFFSET ?"
        if not (inos and self._store.rows(sql, *inos, most * len(inos))):
            return set()
        return {ino for ino in inos if len(inos) == 1 or self.longer_than([ino], most)}

    @contextlib.contextmanager
    def dropping_together(self) -> Iterator[None]:
        """Holds `SlicesDropped` back until the block ends, so that each extent is reviewed once."""
        dropped = self._dropped = list[bytes]()
        try:
            yield
        finally:
            self._dropped = None
        self._emit_dropped(dropped)

    def _emit_dropped(self, dropped: list[bytes]) -> None:
        extents = tuple(dict.fromkeys(dropped))
        for first in range(0, len(extents), EXTENTS_AT_ONCE):
            self._store.emit(SlicesDropped(extents[first : first + EXTENTS_AT_ONCE]))

    def _punch(self, ino: int, start: int, end: int) -> list[Slice]:
        """Makes the range a hole, and returns the slices that were in it."""
        old = self.read(ino, start, end)
        if old:
            sql = "DELETE FROM slices WHERE ino = ? AND position >= ? AND position < ?"
            self._store.write(sql, ino, old[0].position, end)
            before, after = remainders(old, start, end)
            for kept in before + after:
                self._insert(ino, kept)
        return clip(old, start, end)

    def _insert(self, ino: int, piece: Slice) -> None:
        if piece.length:
            row = ino, piece.position, piece.length, piece.extent, piece.offset
            self._store.write("INSERT INTO slices VALUES (?, ?, ?, ?, ?)", *row)
