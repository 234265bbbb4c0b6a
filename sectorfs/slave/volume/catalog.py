"""The index of a store's records, in SQLite, so that neither memory nor start-up grows with it.

It is committed after the records are written. Entries that a crash loses are rebuilt from them.
"""

import sqlite3
import struct
from pathlib import Path
from typing import Any

from xxhash import xxh32_intdigest

from sectorfs.slave.volume.records import CatalogEntry

_SIGN = 1 << 63  # SQLite's integers are signed
_ROW = struct.Struct("<16s6q")
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 128;
PRAGMA journal_size_limit = 524288;
PRAGMA cache_size = -32768;
CREATE TABLE IF NOT EXISTS extents (
    id BLOB PRIMARY KEY, length INTEGER, checksum INTEGER, pack INTEGER, offset INTEGER,
    bad INTEGER, size INTEGER, seal INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS extents_by_pack ON extents (pack, size);
CREATE TABLE IF NOT EXISTS packs (number INTEGER PRIMARY KEY, indexed INTEGER);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value BLOB);
"""


class CatalogDatabase:
    """The queries on `catalog.db`. Callers hold the index's lock."""

    def __init__(self, path: Path | str) -> None:
        self._db = sqlite3.connect(path, check_same_thread=False)
        try:
            self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

    def get(self, extent: bytes) -> CatalogEntry | None:
        row = self._db.execute("SELECT * FROM extents WHERE id = ?", (extent,)).fetchone()
        return _entry(row) if row else None

    def put(self, entry: CatalogEntry) -> None:
        self._db.execute("REPLACE INTO extents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", _row(entry))

    def add(self, entry: CatalogEntry) -> bool:
        """Does nothing, and returns False, if the id is taken."""
        sql = "INSERT OR IGNORE INTO extents VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        return self._db.execute(sql, _row(entry)).rowcount > 0

    def remove(self, extent: bytes) -> None:
        self._db.execute("DELETE FROM extents WHERE id = ?", (extent,))

    def after(self, extent: bytes, prefix: bytes, limit: int) -> list[bytes]:
        bounds = (max(extent + b"\0", prefix), prefix + b"\xff" * 17)
        sql = "SELECT * FROM extents WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
        return [_entry(row).id for row in self._db.execute(sql, (*bounds, limit))]

    def ids_in(self, pack: int) -> list[bytes]:
        return [
            row[0] for row in self._db.execute("SELECT id FROM extents WHERE pack = ?", (pack,))
        ]

    def entries_in(self, pack: int) -> list[CatalogEntry]:
        return [*map(_entry, self._db.execute("SELECT * FROM extents WHERE pack = ?", (pack,)))]

    def check(self) -> None:
        if (verdict := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)

    def live_bytes(self) -> dict[int, int]:
        """By pack."""
        return dict(self._db.execute("SELECT pack, sum(size) FROM extents GROUP BY pack"))

    def indexed_bytes(self) -> dict[int, int]:
        """By pack: the offset below which every live record is listed."""
        return dict(self._db.execute("SELECT * FROM packs"))

    def set_indexed(self, pack: int, offset: int) -> None:
        self._db.execute("REPLACE INTO packs VALUES (?, ?)", (pack, offset))

    def remove_pack(self, pack: int) -> None:
        self._db.execute("DELETE FROM extents WHERE pack = ?", (pack,))
        self._db.execute("DELETE FROM packs WHERE number = ?", (pack,))

    def note(self, name: str) -> bytes:
        row = self._db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return bytes(row[0]) if row else b""

    def set_note(self, name: str, value: bytes) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, value))

    @property
    def changed(self) -> bool:
        return self._db.in_transaction

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.close()


def _row_checksum(row: Any) -> int:
    """SQLite has no checksums, and a wrong row would make a sound record look corrupt."""
    try:
        return xxh32_intdigest(_ROW.pack(*row))
    except struct.error as error:
        raise sqlite3.DatabaseError("a row is malformed") from error


def _row(entry: CatalogEntry) -> tuple[object, ...]:
    extent, length, checksum, pack, offset, bad = entry
    row = (extent, length, checksum - _SIGN, pack, offset, int(bad), entry.size)
    return (*row, _row_checksum(row))


def _entry(row: Any) -> CatalogEntry:
    if row[-1] != _row_checksum(row[:-1]):
        raise sqlite3.DatabaseError("a row fails its checksum")
    return CatalogEntry(row[0], row[1], row[2] + _SIGN, row[3], row[4], bool(row[5]))
