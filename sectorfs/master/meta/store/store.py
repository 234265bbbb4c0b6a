"""Transactions and group commits over a database.

Work is synchronous: nothing awaits inside `transaction`. Transactions gather in one commit, and
`synced` waits for it; whatever tells the outside about stored state awaits that first.

Statements are written once for SQLite and PostgreSQL. Those that write are deterministic (no
clock, randomness or unordered LIMIT), because the backup replays them. So does a rollback: few
transactions fail after they have written, so none pays for a savepoint. One that fails rolls the
database back further, and the statements of the others run again.
"""

import errno
import time
from collections.abc import Awaitable, Callable, Sequence
from types import TracebackType
from typing import Any, Protocol, TypeVar

import trio

from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sectorfs.master.meta.changes import Change, ChangeFeed
from sectorfs.master.meta.store.damage import verify
from sectorfs.master.meta.store.database import Database, Row, Sqlite, Statement, StoreFailed
from sectorfs.master.meta.store.schema import installed_schemas, migrate

IDLE_SECONDS = 0.1
# A small commit to a quick disk costs less than a visit to a thread, so the event loop makes it.
SMALL_COMMIT = 32  # writes
QUICK_SYNC_SECONDS = 0.001
IDLE_SYNC_FACTOR = 10  # how much slower a sync may be if it holds nobody else up
IDS_RESERVED_AT_ONCE = 1024
IDS_SKIPPED = 1 << 28  # more than the commits that were lost can have used
_SET_COUNTER = (
    "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
)

Result = TypeVar("Result")


def position_statement(position: int) -> Statement:
    """The statement that ends every commit, and records its number."""
    return _SET_COUNTER, ("position", position)


class RowBuffer(Protocol):
    """Changed rows of one table, which wait in memory so that each is written only once."""

    table: str

    def take_statements(self) -> list[Statement]:
        """Empties the buffer. The statements must not fail."""


class Store:
    """The master's tables, with transactions that nest, gather into commits and emit records."""

    def __init__(self, database: Database) -> None:
        migrate(database, installed_schemas())
        database.prepare_syncs()
        self.database = database
        self.changes = ChangeFeed()
        self.committed = self._counter("position")  # the number of the latest durable commit
        self.position = self.committed + 1  # of the commit that will hold what is written now
        self.uncommitted = 0  # writes that have changed something since the latest commit
        self.depends_on = 0  # the latest commit that reads may have shown, since this was reset
        # The backup's hook. What it writes to the database itself joins the commit, unlogged.
        self.on_commit: Callable[[int, list[Statement]], None] | None = None
        self.backup_position = 0  # the latest commit that the backup holds
        self.backup_is_late = False
        self.backup_lacks_room = False  # every slave has refused it for a full disk
        # Also the backup's. Returns notes and problems, for an admin.
        self.scrub_backup: Callable[[], Awaitable[tuple[list[str], list[str]]]] | None = None
        self.standby_position: int | None = None  # the latest that PostgreSQL's standbys all hold
        self.refusal: SectorError | None = None  # why no client may change anything now
        self.warnings: dict[str, str] = {}  # for `sector status`, by subject
        self._log: list[Statement] = []  # since the latest commit
        self._open: list[Transaction] = []
        self._ids: dict[str, range] = {}
        self._buffers: list[RowBuffer] = []  # those that hold rows
        self._begun = False
        self._savepoints: list[int] = []  # the length of the log at each
        self._syncing: trio.Event | None = None  # while a thread syncs
        self._sync_thread = trio.CapacityLimiter(1)
        self._sync_seconds = 0.0  # a moving average, of small commits
        self._failure: StoreFailed | None = None
        self._failed = trio.Event()

    @property
    def backed_up(self) -> int:
        """Commits up to this one would survive a restore, or a failover of the database."""
        position = self.backup_position if self.on_commit else self.committed
        return position if self.standby_position is None else min(position, self.standby_position)

    def standbys_lack(self, position: int) -> bool:
        """Whether a standby of the database has yet to receive that commit."""
        return self.standby_position is not None and self.standby_position < position

    def rows(self, sql: str, *values: Any) -> list[Row]:
        self.depends_on = self.position
        if self._buffers:
            self._flush_for(sql)
        return self._run(self.database.query, sql, values)

    def stored_rows(self, sql: str, *values: Any) -> list[Row]:
        """For a caller that knows which rows are buffered, and calls `depend_on` by itself."""
        return self._run(self.database.query, sql, values)

    def depend_on(self, position: int) -> None:
        """Notes that something was read which that commit has changed."""
        self.depends_on = max(self.depends_on, position)

    def row(self, sql: str, *values: Any) -> Row | None:
        rows = self.rows(sql, *values)
        return rows[0] if rows else None

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def column(self, sql: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.rows(sql, *values)]

    def write(self, sql: str, *values: Any) -> int:
        """Returns the number of rows that changed. Outside a transaction, it is one by itself."""
        if not self._open:
            with self.transaction():
                return self.write(sql, *values)
        if self._buffers:
            self._flush_for(sql)
        try:
            changed = self._execute(sql, values)
        except (SectorError, RuntimeError):
            self._roll_back(len(self._log))  # PostgreSQL takes nothing more until then
            raise
        if changed:
            self.uncommitted += 1
        return changed

    def write_later(self, buffer: RowBuffer, undo: Callable[[], object]) -> None:
        """Notes that a row has changed in `buffer`. `undo` takes that change back.

        The buffer is written before the commit, and before any statement that names its table.
        """
        self.uncommitted += 1
        if buffer not in self._buffers:
            self._buffers.append(buffer)
        if self._open:
            self._open[-1].undos.append(undo)

    def write_unlogged(self, sql: str) -> None:
        """Makes a change that the backup must not replay. It cannot be part of a transaction."""
        self._begin_commit()
        self._run(self.database.execute, sql)
        self._make_savepoint()

    def setting(self, name: str) -> bytes | None:
        value: bytes | None = self.value("SELECT value FROM settings WHERE name = ?", name)
        return value

    def set_setting(self, name: str, value: bytes) -> None:
        self.write(
            "INSERT INTO settings VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
            name,
            value,
        )

    def next_id(self, name: str) -> int:
        """Counts up from 1, with gaps, and never repeats."""
        ids = self._ids.get(name)
        if not ids:
            last = self._counter(name)
            ids = range(last + 1, last + IDS_RESERVED_AT_ONCE + 1)
            self.write(_SET_COUNTER, name, ids[-1])
            self.on_rollback(self._ids.clear)
        self._ids[name] = ids[1:]
        return ids[0]

    def skip_ids(self) -> None:
        """Jumps past the ids that lost commits may have used, after a restore or a failover."""
        self.write("UPDATE counters SET value = value + ? WHERE name <> 'position'", IDS_SKIPPED)
        self._ids.clear()

    def transaction(self) -> "Transaction":
        """A block whose writes are undone if it raises. Blocks may nest."""
        return Transaction(self)

    def emit(self, change: Change) -> None:
        """Adds a change record to the transaction. Outside a transaction, it is one by itself."""
        if not self._open:
            with self.transaction():
                self.emit(change)
            return
        self.changes.pending.append(change)
        for handler in self.changes.handlers.get(type(change), ()):
            handler(change)

    def after(self, action: Callable[[], object]) -> None:
        """Runs `action` when the outermost transaction ends well, or now if there is none."""
        if self._open:
            self._open[-1].actions.append(action)
        else:
            action()

    def on_rollback(self, undo: Callable[[], object]) -> None:
        """Runs `undo` if the transaction fails, to take back a change that was made in memory."""
        if self._open:
            self._open[-1].undos.append(undo)

    async def synced(self) -> None:
        """Waits until all that was written so far is durable, and no other master has written."""
        position = self.position if self.uncommitted else self.position - 1
        if self.committed < position:
            await trio.lowlevel.checkpoint()  # requests that came with this one join its commit
        while self.committed < position:
            if self._syncing is not None:
                await self._syncing.wait()
            elif self._commit_is_quick():
                self.commit()
            else:
                await self._commit_in_thread()
        self.check_still_held()

    def sync_at_once(self, *, may_commit: bool, others_idle: bool = False) -> bool:
        """Does what `synced` does, if that takes no wait. Returns whether it did."""
        may_commit = may_commit and self.uncommitted > 0 and self._syncing is None
        if may_commit and self._commit_is_quick(others_idle):
            self.commit()
        if self.uncommitted or self.committed < self.position - 1:
            return False
        self.check_still_held()
        return True

    def check_still_held(self) -> None:
        """Raises StoreFailed if the database has failed, or another master may have taken it."""
        self._run(self.database.keep_alive)

    async def verify(self) -> None:
        """Reads the whole database from its disk. Raises DatabaseDamaged."""
        if isinstance(self.database, Sqlite):
            await verify(self.database.path)

    async def run(self) -> None:
        """Commits what nobody waits for. Raises StoreFailed if the database fails."""
        async with open_background() as nursery:
            while True:
                with trio.move_on_after(IDLE_SECONDS):
                    await self._failed.wait()
                self.check_still_held()  # also during a slow sync, or a standby would take over
                if self.uncommitted and self._syncing is None:
                    nursery.start_soon(self.synced)
                elif self._begun and not self.uncommitted:
                    self.commit()  # PostgreSQL cannot vacuum while it stays open

    def commit(self) -> None:
        """Commits all that was written, and blocks until it is durable."""
        is_small = 0 < self.uncommitted <= SMALL_COMMIT
        is_new = self._close_commit()
        started = time.monotonic()
        if self._begun:
            self._run(self.database.commit)
            self._begun = False
        if is_new:
            self.committed = self.position - 1
        if is_small:
            self._note_sync(time.monotonic() - started)

    def close(self) -> None:
        """Drops what was not committed."""
        self.database.close()

    def _commit_is_quick(self, others_idle: bool = False) -> bool:
        longest = QUICK_SYNC_SECONDS * (IDLE_SYNC_FACTOR if others_idle else 1)
        return self.uncommitted <= SMALL_COMMIT and self._sync_seconds < longest

    async def _commit_in_thread(self) -> None:
        """Other requests run during the sync, and their writes gather in the next commit."""
        is_small = self.uncommitted <= SMALL_COMMIT
        self._close_commit()
        self._run(lambda: self.database.commit(wait=False))
        self._begun = False
        position, self._syncing = self.position - 1, trio.Event()
        try:
            with trio.CancelScope(shield=True):  # others wait for it too
                seconds = await trio.to_thread.run_sync(self._sync, limiter=self._sync_thread)
        except StoreFailed as failure:
            self._fail(failure)
            raise
        finally:
            self._syncing.set()
            self._syncing = None
        self.committed = max(self.committed, position)
        if is_small:
            self._note_sync(seconds)

    def _sync(self) -> float:
        started = time.monotonic()
        self.database.sync()
        return time.monotonic() - started

    def _note_sync(self, seconds: float) -> None:
        self._sync_seconds += (seconds - self._sync_seconds) / 8

    def _close_commit(self) -> bool:
        """Writes a commit's last statements, and returns whether it has changed anything."""
        if self._open:
            raise RuntimeError("a transaction was held across an await")
        if self._failure:
            raise self._failure
        self._savepoints.clear()
        if not self.uncommitted:
            return False
        while self._buffers:
            self._flush(self._buffers[-1])
        self._execute(*position_statement(self.position))
        if self.on_commit:
            self._run(self.on_commit, self.position, self._log)
        self.position += 1
        self._log, self.uncommitted = [], 0
        return True

    def _counter(self, name: str) -> int:
        rows = self.database.query("SELECT value FROM counters WHERE name = ?", (name,))
        return int(rows[0][0]) if rows else 0

    def _run(self, step: Callable[..., Result], *arguments: Any) -> Result:
        if self._failure:
            raise self._failure
        try:
            return step(*arguments)
        except StoreFailed as failure:
            self._fail(failure)
            raise
        except UnicodeEncodeError:
            raise SectorError(errno.EINVAL, "a text in the request is not Unicode") from None

    def _fail(self, failure: StoreFailed) -> None:
        self._failure = failure
        self._failed.set()

    def _begin_commit(self) -> None:
        if not self._begun:
            self._run(self.database.execute, "BEGIN")
            self._begun = True

    def _execute(self, sql: str, values: Sequence[Any]) -> int:
        if not self._begun:
            self._begin_commit()
        if changed := self._run(self.database.execute, sql, values):
            self._log.append((sql, values))
        return changed

    def _flush_for(self, sql: str) -> None:
        for buffer in self._buffers[::-1]:
            if buffer.table in sql:
                self._flush(buffer)

    def _flush(self, buffer: RowBuffer) -> None:
        def put_back() -> None:
            if buffer not in self._buffers:
                self._buffers.append(buffer)

        self._buffers.remove(buffer)
        self.on_rollback(put_back)
        self._execute_accepted(buffer.take_statements())

    def _execute_accepted(self, statements: list[Statement]) -> None:
        """Runs statements of transactions that have already succeeded, so an error is fatal."""
        try:
            for sql, values in statements:
                self._execute(sql, values)
        except StoreFailed:
            raise
        except Exception as error:
            self._fail(failure := StoreFailed(f"the database refuses an accepted change: {error}"))
            raise failure from error

    def _make_savepoint(self) -> None:
        self._run(self.database.execute, f"SAVEPOINT at_{len(self._log)}")
        self._savepoints.append(len(self._log))

    def _roll_back(self, length: int) -> None:
        """Undoes all but the first `length` statements of the log."""
        while self._savepoints and self._savepoints[-1] > length:
            self._savepoints.pop()
        start = self._savepoints[-1] if self._savepoints else 0
        if self._savepoints:
            self._run(self.database.execute, f"ROLLBACK TO at_{start}")
        else:
            self._run(self.database.execute, "ROLLBACK")
            self._begun = False
        again = self._log[start:length]
        del self._log[start:]
        if again:
            self._execute_accepted(again)
            self._make_savepoint()  # so that the next failure does not run them a third time

    def _end(self, failed: bool) -> None:
        transaction = self._open.pop()
        if failed:
            if len(self._log) > transaction.log_start:
                self._roll_back(transaction.log_start)
            self.uncommitted = transaction.uncommitted
            del self.changes.pending[transaction.changes_start :]
            for undo in reversed(transaction.undos):
                undo()
        elif self._open:
            self._open[-1].undos += transaction.undos
            self._open[-1].actions += transaction.actions
        else:
            if self.changes.pending:
                self.changes.publish()
            for action in transaction.actions:
                action()


class Transaction:
    """One `with store.transaction()` block, and what it takes to undo or finish it."""

    __slots__ = ("_store", "actions", "changes_start", "log_start", "uncommitted", "undos")

    def __init__(self, store: Store) -> None:
        self._store = store
        self.undos: list[Callable[[], object]] = []
        self.actions: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        store = self._store
        self.log_start = len(store._log)
        self.changes_start = len(store.changes.pending)
        self.uncommitted = store.uncommitted
        store._open.append(self)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._store._end(failed=kind is not None)
