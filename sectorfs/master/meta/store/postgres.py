"""PostgreSQL as the store, and the fencing of masters that share it.

The master that serves holds an advisory lock on the one connection that it writes through. So
once it has lost the lock it cannot write, whatever it believes. A standby takes the lock when that
connection ends, and ends it if the holder has been silent for too long.

Calls block the master, so each is watched. One that takes long is left alone only while a second
connection finds the server at work on it.

A commit that does not wait is made durable by a later one on another connection, which waits for
the disk and the standbys. PostgreSQL's log is one sequence, so that covers all that came before.
"""

import contextlib
import errno
import functools
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import IntLoader

from sectorfs.errors import SectorError
from sectorfs.master.meta.store.database import DatabaseDamaged, Row, StoreFailed
from sectorfs.master.meta.store.watchdog import Watchdog

LOCK = 0x5EC7
SILENT_SECONDS = 4.0  # after which a standby deposes the master
TRUSTED_SECONDS = 0.5  # for which an answer from the database shows that we still hold the lock
SLOW_SECONDS = 3.0  # after which a call is looked into
STATEMENT_SECONDS = 120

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
    f"SET statement_timeout = '{STATEMENT_SECONDS}s'",
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') IN ('off', 'local')",
)
_NEVER_IDLE_OUT = (
    "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"
)
# Only a commit that wrote something waits. No other statement of a serving master locks these rows.
_EMPTY_WRITE = "UPDATE versions SET version = version"
_HOLDER = f"""FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND objid = {LOCK} AND granted AND datname = current_database()
    AND state_change < clock_timestamp() - make_interval(secs => ?)"""
_DEPOSE = f"SELECT pg_terminate_backend(pid) {_HOLDER} AND wait_event ~ '^Client(Read|Write)'"
_UNREPLICATED = "a commit waits for a synchronous standby of PostgreSQL, which does not answer"
_ACTIVITY = "SELECT state, wait_event FROM pg_stat_activity WHERE pid = ?"
_FROZEN = "it does not answer"
_TYPES = {"INTEGER": "BIGINT", "BLOB": "BYTEA", "TEXT": 'TEXT COLLATE "C"', "WITHOUT ROWID": ""}


class Postgres:
    """A `Database` on PostgreSQL. Call `try_lock` until it succeeds before using the tables."""

    def __init__(self, url: str, *, is_probe: bool = False, **overrides: str) -> None:
        """A probe only looks at other connections, so none of its calls may be slow."""
        try:
            options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url) | overrides
        except psycopg.Error:  # its message would show the password
            raise SectorError(
                errno.EINVAL, "the database's URL is malformed: write postgresql://USER@HOST/NAME"
            ) from None
        options["client_encoding"] = "UTF8"  # or a SQL_ASCII database gives text as bytes
        try:
            self._connection = psycopg.connect(**options, autocommit=True, prepare_threshold=1)
        except psycopg.Error as error:
            raise StoreFailed(f"cannot connect to PostgreSQL: {_first_line(error)}") from error
        self._connection.adapters.register_loader("numeric", IntLoader)  # what SUM gives
        self._cursor = psycopg.RawCursor(self._connection)
        self._url = url
        self._answered = 0.0
        self._syncer: Postgres | None = None
        info = self._connection.info
        self._server = {"host": info.host, "port": str(info.port)}
        self._name, self._backend = info.dbname, info.backend_pid
        self._most_seconds = SLOW_SECONDS if is_probe else STATEMENT_SECONDS + SLOW_SECONDS
        self._watchdog = Watchdog(self._connection.fileno(), self._diagnose)
        try:
            for statement in () if is_probe else _SESSION_SETUP:
                self.execute(statement)
        except BaseException:
            self.close()
            raise

    def other_servers(self) -> list[dict[str, str]]:
        """The host and port of each that the URL names, but for the one that is in use."""
        options = conninfo_to_dict(self._url)
        hosts = str(options.get("host", "")).split(",")
        ports = [port or "5432" for port in str(options.get("port", "")).split(",")]
        named = [{"host": host, "port": port} for host, port in zip(hosts, itertools.cycle(ports))]
        return [server for server in named if len(named) > 1 and server != self._server]

    def probe(self, server: dict[str, str]) -> "Postgres":
        return Postgres(self._url, is_probe=True, target_session_attrs="any", **server)

    def connect_again(self) -> "Postgres":
        """To the same server."""
        return Postgres(self._url, is_probe=False, **self._server)

    def try_lock(self, *, depose: bool) -> bool:
        if self.query(f"SELECT pg_try_advisory_lock({LOCK})")[0][0]:
            return True
        if depose:
            self.query(_DEPOSE, [SILENT_SECONDS])
        return False

    def why_locked(self) -> str:
        """A connection that waits for a standby keeps the lock, even once its master has gone."""
        is_stuck = self.query(f"SELECT 1 {_HOLDER} AND wait_event = 'SyncRep'", [SLOW_SECONDS])
        return _UNREPLICATED if is_stuck else "it is a standby"

    def lift_time_limit(self) -> None:
        """For a copy of the whole database."""
        self.execute("SET statement_timeout = 0")
        self._most_seconds = math.inf

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        self.execute(sql, values)
        return self._cursor.fetchall()

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        asked = time.monotonic()
        try:
            with self._watchdog:
                self._cursor.execute(_numbered(sql), values)
        except psycopg.Error as error:
            raise self._translated(error) from error
        self._answered = asked
        return self._cursor.rowcount

    def define(self, sql: str) -> None:
        if re.match(r"\s*(CREATE|DROP) INDEX \w+_repeated\b", sql):
            return  # it serves SQLite's integrity check, and its rows may be too long here
        sql = sql.replace("DEFAULT x''", "DEFAULT ''")
        usual, self._most_seconds = self._most_seconds, math.inf  # it may index a whole table
        self.execute("SET LOCAL statement_timeout = 0")
        self.execute(re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda word: _TYPES[word[0]], sql))
        self._most_seconds = usual

    def load(self, table: str, rows: Iterable[Row]) -> None:
        try:
            with self._watchdog, self._cursor.copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        except psycopg.Error as error:
            raise self._translated(error) from error

    def pages(self, sql: str) -> Iterator[list[Row]]:
        """For use inside a transaction."""
        self.execute(f"DECLARE pages NO SCROLL CURSOR FOR {sql}")
        yield from iter(lambda: self.query("FETCH 1024 FROM pages"), [])
        self.execute("CLOSE pages")

    def tables(self) -> list[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return [name for (name,) in self.query(sql)]

    def commit(self, *, wait: bool = True) -> None:
        if not wait:
            self.execute("SET LOCAL synchronous_commit = off")
        self.execute("COMMIT")
        if self._cursor.statusmessage != "COMMIT":
            raise StoreFailed("PostgreSQL rolled a commit back")

    def prepare_syncs(self) -> None:
        # Connected ahead of the commits, so that `sync` fails if a crash of the server lost one.
        self._syncer = self.connect_again()
        self._syncer.execute(_NEVER_IDLE_OUT)

    def sync(self) -> None:
        if not (self._syncer and self._syncer.execute(_EMPTY_WRITE)):
            raise StoreFailed("PostgreSQL cannot be made to sync a commit")

    def size(self) -> int:
        return int(self.query("SELECT pg_database_size(current_database())")[0][0])

    def keep_alive(self) -> None:
        if time.monotonic() - self._answered > TRUSTED_SECONDS:
            self.execute("SELECT 1")

    def close(self) -> None:
        self._connection.close()
        self._watchdog.close()
        if self._syncer:
            self._syncer.close()

    def _diagnose(self, seconds: float) -> str:
        """Why a call that has lasted so long will not end, or "". Runs in the watchdog's thread."""
        if seconds > self._most_seconds:
            return _FROZEN
        if seconds < SLOW_SECONDS:
            return ""
        asked = time.monotonic()
        try:
            with contextlib.closing(self.probe(self._server)) as probe:
                activity = probe.query(_ACTIVITY, [self._backend])
        except StoreFailed:
            # A prompt refusal, as for too many connections, shows that the server is alive.
            return _FROZEN if time.monotonic() - asked > SLOW_SECONDS / 2 else ""
        if activity == [("active", "SyncRep")] and self._most_seconds < math.inf:
            return _UNREPLICATED
        return "" if activity and not str(activity[0][0]).startswith("idle") else _FROZEN

    def _translated(self, error: psycopg.Error) -> Exception:
        if self._watchdog.reason:
            return StoreFailed(f"PostgreSQL failed: {self._watchdog.reason}")
        match error:
            case psycopg.DataError():
                return SectorError(errno.EINVAL, "a value in the request is out of range")
            case psycopg.errors.DataCorrupted() | psycopg.errors.IndexCorrupted():
                return DatabaseDamaged(f"{self._name} in PostgreSQL", _first_line(error))
            case psycopg.errors.InsufficientPrivilege():
                return StoreFailed(f"PostgreSQL refuses the master: {_first_line(error)}")
            case psycopg.ProgrammingError() | psycopg.IntegrityError():
                return RuntimeError(f"a statement is wrong: {error}")
        return StoreFailed(f"PostgreSQL failed: {_first_line(error)}")


@functools.lru_cache(maxsize=2048)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
