"""What the store needs of a database, and SQLite's way of giving it."""

import contextlib
import errno
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from sectorfs.errors import SectorError, Unreachable

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[Any]]

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "cache_size = -131072",
    "wal_autocheckpoint = 4000",  # pages. A longer log copies each busy page less often
    "journal_size_limit = 16777216",  # the log grows while a snapshot or a check reads
)


class StoreFailed(Unreachable):
    """What is in memory may no longer be what is stored, so this master must stop serving."""


class DatabaseDamaged(StoreFailed):
    """Trying again cannot help: the database must be restored."""

    def __init__(self, database: Path | str, finding: object) -> None:
        super().__init__(f"the database {database} is damaged ({ascii(str(finding))[1:-1][:200]})")


class SuppressRefusal:
    """Like `contextlib.suppress(SectorError)`, but a failure of the store is no refusal."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, SectorError) and not isinstance(error, StoreFailed)


class Database(Protocol):
    """One connection, in SQLite's dialect, and the only one that may write while it lasts."""

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]: ...

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        """Returns the number of rows that changed."""

    def define(self, sql: str) -> None:
        """Runs one statement of a schema."""

    def tables(self) -> list[str]: ...

    def commit(self, *, wait: bool = True) -> None:
        """Without `wait`, the commit is durable only after the next `sync`."""

    def prepare_syncs(self) -> None:
        """Must come before any commit that does not wait, and outside a transaction."""

    def sync(self) -> None:
        """Makes the commits so far durable. It may run in a thread, beside other calls."""

    def size(self) -> int:
        """About how many bytes a snapshot takes."""

    def keep_alive(self) -> None:
        """Called often. Raises StoreFailed if another master may have taken over."""

    def close(self) -> None: ...


class Sqlite:
    """A `Database` in one file, which a lock beside it keeps to one master."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._log_file: int | None = None  # the write-ahead log, once we sync it ourselves
        with contextlib.ExitStack() as opened, translating_errors(path):
            opened.callback(os.close, lock_beside(path))
            try:
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            except OSError as error:
                raise SectorError(errno.EIO, f"cannot open the database {path}: {error}") from error
            self._connection = sqlite3.connect(path, isolation_level=None, cached_statements=512)
            opened.callback(self._connection.close)
            # A cursor whose query failed keeps the file locked, even after the connection's close.
            self._cursor = opened.enter_context(contextlib.closing(self._connection.cursor()))
            with errors_as_damage(path):
                for pragma in _PRAGMAS:
                    self._cursor.execute(f"PRAGMA {pragma}").fetchall()
            self._opened = opened.pop_all()

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        try:
            return self._cursor.execute(sql, values).fetchall()
        except (sqlite3.Error, OverflowError) as error:
            raise _translated(error, self.path) from error

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        try:
            self._cursor.execute(sql, values).fetchall()
        except (sqlite3.Error, OverflowError) as error:
            raise _translated(error, self.path) from error
        return self._cursor.rowcount

    def pages(self, sql: str) -> Iterator[list[Row]]:
        with translating_errors(self.path), contextlib.closing(self._connection.cursor()) as cursor:
            cursor.execute(sql)
            yield from iter(lambda: cursor.fetchmany(4096), [])

    def load(self, table: str, rows: Sequence[Row]) -> None:
        with translating_errors(self.path):
            marks = ", ".join("?" * len(rows[0]))
            self._cursor.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)

    def define(self, sql: str) -> None:
        self.query(sql)

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type='table'")]

    def commit(self, *, wait: bool = True) -> None:
        self.query("COMMIT")
        if wait:
            self.sync()

    def prepare_syncs(self) -> None:
        """NORMAL leaves out only the sync of the log after a commit, which `sync` makes instead."""
        try:
            self._log_file = os.open(f"{self.path.resolve()}-wal", os.O_RDWR)
        except OSError as error:
            raise StoreFailed(f"the database {self.path} failed: {error}") from error
        self._opened.callback(os.close, self._log_file)
        self.query("PRAGMA synchronous = NORMAL")
        # Or each statement for several rows would copy its pages to a file. It is not set earlier,
        # since a migration may sort more than fits in memory.
        self.query("PRAGMA temp_store = MEMORY")

    def sync(self) -> None:
        try:
            if self._log_file is not None:
                os.fdatasync(self._log_file)
        except OSError as error:
            raise StoreFailed(f"the database {self.path} failed: {error}") from error

    def size(self) -> int:
        sql = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return int(self.query(sql)[0][0])

    def keep_alive(self) -> None:
        """The lock beside the file already keeps every other master out."""

    def close(self) -> None:
        self._opened.close()


def open_or_create(path: Path) -> Sqlite:
    """A new database gets its name only once it has a header, so an empty file is a damaged one."""
    if not os.path.exists(path):
        with open(lock_beside(path), "rb"):
            if not os.path.exists(target := path.resolve()):
                Sqlite(temporary := Path(f"{target}.new")).close()
                temporary.replace(target)
                remove_database(temporary)
    _check_not_empty(path)
    return Sqlite(path)


def _check_not_empty(path: Path) -> None:
    """SQLite would take a file of one byte or none for a new database, and delete its log."""
    if os.path.isfile(path) and path.stat().st_size <= 1:
        raise DatabaseDamaged(path, "the file is empty")


@contextlib.contextmanager
def open_reader(path: Path, check_cancelled: Callable[[], object]) -> Iterator[sqlite3.Cursor]:
    """A connection for a thread, beside the master's. It ends when `check_cancelled` raises."""
    _check_not_empty(path)
    with (
        translating_errors(path),
        contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as db,
        contextlib.closing(db.cursor()) as cursor,
    ):
        db.set_progress_handler(lambda: bool(check_cancelled()), 100_000)
        try:
            yield cursor
        finally:
            check_cancelled()  # SQLite swallows what the handler raised


@contextlib.contextmanager
def translating_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise _translated(error, path) from error


@contextlib.contextmanager
def errors_as_damage(path: Path) -> Iterator[None]:
    """For statements that any sound database accepts, so that an error means damage."""
    try:
        with translating_errors(path):
            yield
    except (RuntimeError, UnicodeDecodeError) as error:
        raise DatabaseDamaged(path, error.__cause__ or "its schema cannot be read") from error


def _translated(error: Exception, path: Path) -> Exception:
    if isinstance(error, OverflowError):
        return SectorError(errno.EINVAL, "a number in the request is out of range")
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DatabaseDamaged(path, error)
    if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT):
        return RuntimeError(f"a statement is wrong: {error}")
    return StoreFailed(f"the database {path} failed: {error}")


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


def remove_database(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal", ".lock"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
