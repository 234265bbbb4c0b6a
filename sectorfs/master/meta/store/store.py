"""Transactions and group commits over a database.

Work is synchronous: nothing awaits inside `transaction`. Transactions gather in one commit, and
`synced` waits for it; whatever tells the outside about stored state awaits that first.

Statements are written once for SQLite and PostgreSQL. Those that write are deterministic (no
clock, randomness or unordered LIMIT), because the backup replays them.
"""

import errno
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, TypeVar

import trio

from sectorfs.errors import SectorError
from sectorfs.master.meta.changes import Change, ChangeFeed
from sectorfs.master.meta.store.damage import verify
from sectorfs.master.meta.store.database import Database, Row, Sqlite, Statement, StoreFailed
from sectorfs.master.meta.store.schema import installed_schemas, migrate

IDLE_SECONDS = 0.1
IDS_RESERVED_AT_ONCE = 1024
IDS_SKIPPED = 1 << 28  # more than the commits that were lost can have used
_SET_COUNTER = (
    "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
)

Result = TypeVar("Result")


def position_statement(position: int) -> Statement:
    """The statement that ends every commit, and records its number."""
    return _SET_COUNTER, ("position", position)


class Store:
    """The master's tables, with transactions that nest, gather into commits and emit records."""

    def __init__(self, database: Database) -> None:
        migrate(database, installed_schemas())
        self.database = database
        self.changes = ChangeFeed()
        self.committed = self._counter("position")  # the number of the latest commit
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
        self._begun = False
        self._failure: StoreFailed | None = None
        self._failed = trio.Event()

    @property
    def position(self) -> int:
        """The number of the commit that will hold what is written now."""
        return self.committed + 1

    @property
    def backed_up(self) -> int:
        """Commits up to this one would survive a restore, or a failover of the database."""
        position = self.backup_position if self.on_commit else self.committed
        return position if self.standby_position is None else min(position, self.standby_position)

    def standbys_lack(self, position: int) -> bool:
        """Whether a standby of the database has yet to receive that commit."""
        return self.standby_position is not None and self.standby_position < position

    @property
    def uncommitted(self) -> int:
        """How many statements have changed something since the latest commit."""
        return len(self._log)

    def rows(self, sql: str, *values: Any) -> list[Row]:
        return self._run(self.database.query, sql, values)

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
        if not self._open[-1].has_savepoint:
            self._make_savepoints()
        changed = self._run(self.database.execute, sql, values)
        if changed:
            self._log.append((sql, values))
        return changed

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
        if self._log:
            position = self.position
            await trio.lowlevel.checkpoint()  # requests that came with this one join its commit
            if self.committed < position:
                self.commit()
        self._run(self.database.keep_alive)

    async def verify(self) -> None:
        """Reads the whole database from its disk. Raises DatabaseDamaged."""
        if isinstance(self.database, Sqlite):
            await verify(self.database.path)

    async def run(self) -> None:
        """Commits what nobody waits for. Raises StoreFailed if the database fails."""
        while True:
            with trio.move_on_after(IDLE_SECONDS):
                await self._failed.wait()
            self.commit()
            self._run(self.database.keep_alive)

    def commit(self) -> None:
        if self._open:
            raise RuntimeError("a transaction was held across an await")
        if self._log:
            self._log.append(position_statement(self.position))
            self._run(self.database.execute, *self._log[-1])
            if self.on_commit:
                self._run(self.on_commit, self.position, self._log)
        if self._begun:
            self._run(self.database.commit)
            self._begun = False
        if self._log:
            self.committed += 1
            self._log = []

    def close(self) -> None:
        """Drops what was not committed."""
        self.database.close()

    def _counter(self, name: str) -> int:
        rows = self.database.query("SELECT value FROM counters WHERE name = ?", (name,))
        return int(rows[0][0]) if rows else 0

    def _run(self, step: Callable[..., Result], *arguments: Any) -> Result:
        if self._failure:
            raise self._failure
        try:
            return step(*arguments)
        except StoreFailed as failure:
            self._failure = failure
            self._failed.set()
            raise
        except UnicodeEncodeError:
            raise SectorError(errno.EINVAL, "a text in the request is not Unicode") from None

    def _make_savepoints(self) -> None:
        # Made at the first write, so that a block that only reads costs nothing.
        if not self._begun:
            self._run(self.database.execute, "BEGIN")
            self._begun = True
        for transaction in self._open:
            if not transaction.has_savepoint:
                self._run(self.database.execute, "SAVEPOINT block")
                transaction.has_savepoint = True

    def _begin(self, transaction: "Transaction") -> None:
        transaction.log_start = len(self._log)
        transaction.changes_start = len(self.changes.pending)
        self._open.append(transaction)

    def _end(self, failed: bool) -> None:
        transaction = self._open.pop()
        if transaction.has_savepoint:
            if failed:
                self._run(self.database.execute, "ROLLBACK TO block")
                del self._log[transaction.log_start :]
            self._run(self.database.execute, "RELEASE block")
        if failed:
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

    __slots__ = ("_store", "actions", "changes_start", "has_savepoint", "log_start", "undos")

    def __init__(self, store: Store) -> None:
        self._store = store
        self.has_savepoint = False
        self.log_start = 0
        self.changes_start = 0
        self.undos: list[Callable[[], object]] = []
        self.actions: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self._store._begin(self)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._store._end(failed=kind is not None)
