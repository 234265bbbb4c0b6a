"""Reading what is left in a damaged database, and setting it aside."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sectorfs.base.addresses import join_address
from sectorfs.base.atomic import name_for_damaged, write_atomically
from sectorfs.base.sizes import counted
from sectorfs.master.backup.format import SERIES_SETTING, CommitId, LoggedCommit, Series
from sectorfs.master.backup.journal import stored_commits
from sectorfs.master.meta.store.database import Row, StoreFailed, open_reader

SLAVES_QUERY = "SELECT host, port FROM slaves WHERE forgotten = 0 ORDER BY id"


class SlaveList:
    """A file beside the database that lists the slaves, so a restore can find them without it."""

    def __init__(self, database: Path) -> None:
        self._path = Path(f"{database}.slaves")

    def read(self) -> list[str]:
        try:
            return self._path.read_text(errors="replace").split()
        except OSError:
            return []

    def write(self, addresses: list[str]) -> None:
        if addresses != self.read():
            with contextlib.suppress(OSError):  # a restore then asks for a slave
                write_atomically(self._path, "".join(f"{one}\n" for one in addresses).encode())


class SalvagedDatabase:
    """Reads what it can from a damaged database. Whatever cannot be read counts as absent."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def slaves(self) -> list[str]:
        return [join_address(*row) for row in self._query(SLAVES_QUERY)]

    def series(self) -> str | None:
        for (stored,) in self._query("SELECT value FROM settings WHERE name = ?", [SERIES_SETTING]):
            with contextlib.suppress(msgspec.MsgspecError):
                return msgspec.msgpack.decode(stored, type=Series).id
        return None

    def commits_after(self, commit_id: CommitId) -> Iterator[LoggedCommit]:
        """Yields nothing unless `commit_id` is in this database's history."""
        sql = "SELECT term FROM backup_log WHERE position = ?"
        if self._query(sql, [commit_id.position]) == [(commit_id.term,)]:
            position = commit_id.position
            while commits := stored_commits(self._query, position):
                yield from commits
                position = commits[-1].position

    def compare(self, restored: CommitId) -> str:
        """What a restore up to that commit lacks, in words."""
        rows = self._query("SELECT value FROM counters WHERE name = 'position'")
        rows = rows or self._query("SELECT MAX(position) FROM backup_log")
        if not rows or not rows[0][0]:
            return "the damaged database cannot say whether it had later changes"
        if (lacking := rows[0][0] - restored.position) > 0:
            return f"the last {counted(lacking, 'commit')} could not be recovered"
        return ""

    def set_aside(self) -> Path:
        """Gives the database a second name, and returns it.

        The old name stays until it is replaced, so that a master that starts after a crash does not
        begin with an empty database.
        """
        aside = name_for_damaged(self._path)
        os.link(self._path, aside)
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self._path}-wal", f"{aside}-wal")
        Path(f"{self._path}-shm").unlink(missing_ok=True)
        return aside

    def _query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        rows: list[Row] = []
        with (
            contextlib.suppress(StoreFailed, RuntimeError, UnicodeDecodeError),
            open_reader(self._path, lambda: None) as cursor,
        ):
            cursor.execute("PRAGMA writable_schema = ON")  # so a file that is cut short is read
            rows.extend(cursor.execute(sql, values))  # keeps those that come before the damage
        return rows
