"""PostgreSQL as the store, and the fencing of masters that share it.

The master that serves holds an advisory lock on the one connection that it writes through. So
once it has lost the lock it cannot write, whatever it believes. A standby takes the lock when that
connection ends, and ends it if the holder has been silent for too long.
"""

import contextlib
import errno
import functools
import itertools
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import IntLoader

from sectorfs.errors import SectorError
from sectorfs.master.store.database import Row, StoreFailed

LOCK = 0x5EC7
SILENT_SECONDS = 4.0  # after which a standby deposes the master
TRUSTED_SECONDS = 0.5  # for which an answer from the database shows that we still hold the lock

_CONNECTION_DEFAULTS: dict[str, Any] = {
    "application_name": "sector-master",
    "connect_timeout": 3,
    "target_session_attrs": "read-write",
    "tcp_user_timeout": 5000,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
}
_SESSION_SETUP = (
    # Every statement has an index made for it, also while the tables are too new for statistics.
    "SET enable_seqscan = off",
    "SET jit = off",
    "SET statement_timeout = '120s'",
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') IN ('off', 'local')",
)
_DEPOSE = f"""
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND objid = {LOCK} AND granted AND datname = current_database()
    AND wait_event IN ('ClientRead', 'ClientWrite')
    AND state_change < clock_timestamp() - make_interval(secs => ?)"""
_TYPES = {"INTEGER": "BIGINT", "BLOB": "BYTEA", "TEXT": 'TEXT COLLATE "C"', "WITHOUT ROWID": ""}


class Postgres:
    """Call `try_lock` until it succeeds before using the tables."""

    def __init__(self, url: str) -> None:
        try:
            options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # its message would show the password
            raise SectorError(
                errno.EINVAL, "the database's URL is malformed: write postgresql://USER@HOST/NAME"
            ) from None
        try:
            self._connection = psycopg.connect(**options, autocommit=True, prepare_threshold=1)
        except psycopg.Error as error:
            raise StoreFailed(f"cannot connect to PostgreSQL: {_first_line(error)}") from error
        self._connection.adapters.register_loader("numeric", IntLoader)  # what SUM gives
        self._cursor = psycopg.RawCursor(self._connection)
        self._answered = 0.0
        for statement in _SESSION_SETUP:
            self.execute(statement)

    def try_lock(self, *, depose: bool) -> bool:
        if self.query(f"SELECT pg_try_advisory_lock({LOCK})")[0][0]:
            return True
        if depose:
            self.query(_DEPOSE, [SILENT_SECONDS])
        return False

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        self.execute(sql, values)
        return self._cursor.fetchall()

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        asked = time.monotonic()
        with _translating_errors():
            self._cursor.execute(_numbered(sql), values)
        self._answered = asked
        return self._cursor.rowcount

    def define(self, sql: str) -> None:
        self.execute(re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda word: _TYPES[word[0]], sql))

    def load(self, table: str, rows: Iterable[Row]) -> None:
        with _translating_errors(), self._cursor.copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def tables(self) -> list[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return [name for (name,) in self.query(sql)]

    def commit(self) -> None:
        self.execute("COMMIT")
        if self._cursor.statusmessage != "COMMIT":
            raise StoreFailed("PostgreSQL rolled a commit back")

    def keep_alive(self) -> None:
        if time.monotonic() - self._answered > TRUSTED_SECONDS:
            self.execute("SELECT 1")

    def close(self) -> None:
        self._connection.close()


@functools.lru_cache(maxsize=2048)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.DataError as error:
        raise SectorError(errno.EINVAL, "a value in the request is out of range") from error
    except psycopg.errors.InsufficientPrivilege as error:
        raise StoreFailed(f"PostgreSQL refuses the master: {_first_line(error)}") from error
    except (psycopg.ProgrammingError, psycopg.IntegrityError) as error:
        raise RuntimeError(f"a statement is wrong: {error}") from error
    except psycopg.Error as error:
        raise StoreFailed(f"PostgreSQL failed: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
