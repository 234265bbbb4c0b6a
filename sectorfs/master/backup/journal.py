"""The statements of recent commits, stored by the commits themselves.

So after a crash the backup carries on where it was, and needs no new snapshot. The latest are
also in memory, so they reach the slaves even if the database fails.
"""

import os
from collections.abc import Callable, Iterable, Sequence

import msgspec

from sectorfs.master.backup.format import PART_BYTES, SERIES_SETTING, CommitId, LoggedCommit, Series
from sectorfs.master.meta.store.database import Row, Sqlite, Statement
from sectorfs.master.meta.store.store import Store, position_statement
from sectorfs.protocol.blocks import append_checksum, strip_checksum

PRUNE_EVERY = 256
SPARE_COMMITS = 1024  # so that a slave that restarts can catch up
MOST_COMMITS = 1 << 18  # a slave that is further behind gets a snapshot
COMMITS_AT_ONCE = 64
MAX_FOLLOWED = 100
MEMORY_BYTES = 32 << 20


def start_series(store: Store) -> Series:
    earlier = series_of(store)
    follows = [*earlier.follows, earlier.id][-MAX_FOLLOWED:] if earlier else []
    series = Series(os.urandom(6).hex(), _schema(store), follows, _is_postgres(store))
    store.set_setting(SERIES_SETTING, msgspec.msgpack.encode(series))
    return series


def series_of(store: Store) -> Series | None:
    stored = store.setting(SERIES_SETTING)
    return msgspec.msgpack.decode(stored, type=Series) if stored else None


def _schema(store: Store) -> list[tuple[str, int]]:
    return store.rows("SELECT part, version FROM versions ORDER BY part")


def _is_postgres(store: Store) -> bool:
    return not isinstance(store.database, Sqlite)


def stored_commits(
    query: Callable[[str, Sequence[int]], list[Row]], after: int
) -> list[LoggedCommit]:
    """The next few, up to the first that is missing or damaged."""
    sql = "SELECT * FROM backup_log WHERE position > ? ORDER BY position LIMIT ?"
    commits: list[LoggedCommit] = []
    for position, term, stored in query(sql, (after, COMMITS_AT_ONCE)):
        if position != after + len(commits) + 1 or not isinstance(stored, bytes):
            break
        stored = strip_checksum(stored) or stored
        # This fails if a checksum is still there. Release 0.1.0 stored none.
        if not stored.endswith(msgspec.msgpack.encode(position_statement(position))):
            break
        commits.append(LoggedCommit(position, term, stored))
    return commits


class BackupJournal:
    """Logs the statements of each commit, and hands them out for shipping.

    It must be made before the store's first commit.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.needed_from = 0  # the oldest commit that a slave may still ask for
        self._term = os.urandom(4).hex()
        self._recent: dict[int, LoggedCommit] = {}
        self._recent_bytes = 0
        series, kind = series_of(store), (_schema(store), _is_postgres(store))
        newest = store.value("SELECT MAX(position) FROM backup_log")
        if series is None or (series.schema, series.postgres) != kind:
            series, newest = start_series(store), None
        self.series = series
        if newest != store.committed:  # its commits are another series', or some are missing
            store.write_unlogged("DELETE FROM backup_log")
        store.on_commit = self._record

    def has(self, commit_id: CommitId) -> bool:
        """Whether it holds that commit, and so all that came after."""
        return self._term_at(commit_id.position) == commit_id.term

    def contradicts(self, commit_id: CommitId) -> bool:
        """Whether the commit is surely not of this database's history."""
        term = self._term_at(commit_id.position)
        return commit_id.position > self.store.committed or term not in (None, commit_id.term)

    def branch(self) -> None:
        """Starts a new series for an old copy of the database, so that its backup cannot replace
        that of the newer one."""
        self._change_series(id=os.urandom(6).hex())

    def supersede(self, others: Iterable[str]) -> None:
        follows = dict.fromkeys([*self.series.follows, *sorted(others)])
        self._change_series(follows=list(follows)[-MAX_FOLLOWED:])

    def after(self, commit_id: CommitId) -> list[LoggedCommit]:
        """About one part's worth of commits. The first is `commit_id`, without statements."""
        commits, size = [LoggedCommit(*commit_id, b"")], 0
        while size < PART_BYTES and (last := commits[-1].position) < self.store.committed:
            recent = self._recent.get(last + 1)
            more = [recent] if recent else stored_commits(self._query, last)
            if not more:
                break
            commits += more
            size += sum(len(commit.statements) for commit in more)
        return commits

    def _query(self, sql: str, values: Sequence[int]) -> list[Row]:
        return self.store.rows(sql, *values)

    def _change_series(self, **changes: object) -> None:
        self.series = msgspec.structs.replace(self.series, **changes)
        self.store.set_setting(SERIES_SETTING, msgspec.msgpack.encode(self.series))

    def _term_at(self, position: int) -> str | None:
        if position in self._recent:
            return self._term
        sql = "SELECT term FROM backup_log WHERE position = ?"
        term: str | None = self.store.value(sql, position)
        return term

    def _record(self, position: int, statements: list[Statement]) -> None:
        execute = self.store.database.execute
        packed = msgspec.msgpack.encode(statements)
        stored = append_checksum(packed)
        execute("INSERT INTO backup_log VALUES (?, ?, ?)", (position, self._term, stored))
        if position % PRUNE_EVERY == 0:
            oldest = max(self.needed_from - SPARE_COMMITS, position - MOST_COMMITS)
            execute("DELETE FROM backup_log WHERE position < ?", (oldest,))
        self._recent[position] = LoggedCommit(position, self._term, packed)
        self._recent_bytes += len(packed)
        while (first := position + 1 - len(self._recent)) < position and (
            first < self.store.backup_position or self._recent_bytes > MEMORY_BYTES
        ):
            self._recent_bytes -= len(self._recent.pop(first).statements)
