"""What the store needs of a database, and SQLite's way of giving it."""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from sectorfs.errors import SectorError, Unreachable

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[Any]]


class StoreFailed(Unreachable):
    """What is in memory may no longer be what is stored, so this master must stop serving."""


class Database(Protocol):
    """One connection, in SQLite's dialect, and the only one that may write while it lasts."""

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]: ...

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        """Returns the number of rows that changed."""

    def define(self, sql: str) -> None:
        """Runs one statement of a schema."""

    def tables(self) -> list[str]: ...

    def commit(self) -> None: ...

    def keep_alive(self) -> None:
        """Called often. Raises StoreFailed if another master may have taken over."""

    def close(self) -> None: ...


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._guard = lock_beside(path)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._connection = sqlite3.connect(path, isolation_level=None, cached_statements=512)
            self._cursor = self._connection.cursor()
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -131072"):
                self._cursor.execute(f"PRAGMA {pragma}").fetchall()
        except (OSError, sqlite3.Error) as error:
            os.close(self._guard)
            raise SectorError(
                errno.EIO,
                f"cannot open the database {path}: {error}; "
                "if it is damaged, move it away and run `sector restore`",
            ) from error

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        try:
            return self._cursor.execute(sql, values).fetchall()
        except (sqlite3.Error, OverflowError) as error:
            raise self._translated(error) from error

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        self.query(sql, values)
        return self._cursor.rowcount

    def pages(self, sql: str) -> Iterator[list[Row]]:
        cursor = self._connection.execute(sql)
        return iter(lambda: cursor.fetchmany(4096), [])

    def define(self, sql: str) -> None:
        self.query(sql)

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type='table'")]

    def commit(self) -> None:
        self.query("COMMIT")

    def keep_alive(self) -> None:
        """The lock beside the file already keeps every other master out."""

    def close(self) -> None:
        self._connection.close()
        os.close(self._guard)

    def _translated(self, error: Exception) -> Exception:
        if isinstance(error, OverflowError):
            return SectorError(errno.EINVAL, "a number in the request is out of range")
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT):
            return RuntimeError(f"a statement is wrong: {error}")
        return StoreFailed(f"the database {self.path} failed: {error}")


def lock_beside(path: Path) -> int:
    """Keeps masters away from the database until the descriptor is closed."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        guard = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise SectorError(errno.EIO, f"cannot open the database {path}: {error}") from error
    try:
        fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(guard)
        raise SectorError(errno.EBUSY, f"a master is using {path}: stop it first") from None
    return guard
