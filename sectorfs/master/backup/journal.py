"""The statements of recent commits, stored by the commits themselves.

So after a crash the backup carries on where it was, and needs no new snapshot.
"""

import os

import msgspec

from sectorfs.master.backup.format import PART_BYTES, SERIES_SETTING, Commit, Series, Stamp
from sectorfs.master.store.database import Statement
from sectorfs.master.store.store import Store

PRUNE_EVERY = 256
SPARE_COMMITS = 1024  # so that a slave that restarts can catch up
MOST_COMMITS = 1 << 18  # a slave that is further behind gets a snapshot
COMMITS_AT_ONCE = 64
MAX_FOLLOWED = 100


def start_series(store: Store) -> Series:
    earlier = series_of(store)
    follows = [*earlier.follows, earlier.id][-MAX_FOLLOWED:] if earlier else []
    series = Series(os.urandom(6).hex(), _schema(store), follows)
    store.set_setting(SERIES_SETTING, msgspec.msgpack.encode(series))
    return series


def series_of(store: Store) -> Series | None:
    stored = store.setting(SERIES_SETTING)
    return msgspec.msgpack.decode(stored, type=Series) if stored else None


def _schema(store: Store) -> list[tuple[str, int]]:
    return store.rows("SELECT part, version FROM versions ORDER BY part")


class Journal:
    """Make it before the store's first commit."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.needed_from = 0  # the oldest commit that a slave may still ask for
        self._term = os.urandom(4).hex()
        series = series_of(store)
        if series is None or series.schema != _schema(store):
            series = start_series(store)
        self.series = series
        if store.value("SELECT MAX(position) FROM backup_log") != store.committed:
            store.database.execute("DELETE FROM backup_log")  # something else has written since
        store.on_commit = self._record

    def has(self, stamp: Stamp) -> bool:
        """Whether it holds that commit, and so all that came after."""
        return self._term_at(stamp.position) == stamp.term

    def contradicts(self, stamp: Stamp) -> bool:
        """Whether the commit is surely not of this database's history."""
        term = self._term_at(stamp.position)
        return stamp.position > self.store.committed or term not in (None, stamp.term)

    def branch(self) -> None:
        """For an old copy of the database, whose backup must not replace the one that went on."""
        self.series = msgspec.structs.replace(self.series, id=os.urandom(6).hex())
        self.store.set_setting(SERIES_SETTING, msgspec.msgpack.encode(self.series))

    def after(self, stamp: Stamp) -> list[Commit]:
        """About one part's worth of commits, after one without statements for `stamp` itself."""
        commits, size = [Commit(*stamp, b"")], 0
        sql = "SELECT * FROM backup_log WHERE position > ? ORDER BY position LIMIT ?"
        while size < PART_BYTES and (
            rows := self.store.rows(sql, commits[-1].position, COMMITS_AT_ONCE)
        ):
            commits += [Commit(*row) for row in rows]
            size += sum(len(row[2]) for row in rows)
        return commits

    def _term_at(self, position: int) -> str | None:
        sql = "SELECT term FROM backup_log WHERE position = ?"
        term: str | None = self.store.value(sql, position)
        return term

    def _record(self, position: int, statements: list[Statement]) -> None:
        execute = self.store.database.execute
        packed = msgspec.msgpack.encode(statements)
        execute("INSERT INTO backup_log VALUES (?, ?, ?)", (position, self._term, packed))
        if position % PRUNE_EVERY == 0:
            oldest = max(self.needed_from - SPARE_COMMITS, position - MOST_COMMITS)
            execute("DELETE FROM backup_log WHERE position < ?", (oldest,))
