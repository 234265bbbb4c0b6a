"""Moving a stopped master's metadata from SQLite to PostgreSQL."""

import errno
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from sectorfs.errors import SectorError
from sectorfs.master.store.database import Row, Sqlite
from sectorfs.master.store.store import Store
from sectorfs.master.store.urls import connect_postgres

MOVED_SETTING = "moved"
_NOT_COPIED = ("versions", "backup_log")


def move_to_postgres(path: Path, url: str, progress: Callable[[int, int], object]) -> None:
    """All of it arrives or none. `progress` hears of the rows that are done, and of all."""
    if not path.exists():
        raise SectorError(errno.ENOENT, f"there is no database at {path}")
    with closing(Sqlite(path)) as source, closing(connect_postgres(url)) as target:
        old = Store(source)
        check_not_moved(old)
        if not target.try_lock(depose=False):
            raise SectorError(errno.EBUSY, "a master is using that PostgreSQL database")
        if Store(target).committed:
            raise SectorError(
                errno.EEXIST, "that PostgreSQL database holds a cluster: use a new one"
            )
        tables = [table for table in source.tables() if table not in _NOT_COPIED]
        counts = {table: old.value(f"SELECT COUNT(*) FROM {table}") for table in tables}
        done, total = 0, sum(counts.values())

        def rows_of(table: str) -> Iterator[Row]:
            nonlocal done
            for page in source.pages(f"SELECT * FROM {table}"):
                yield from page
                progress(done := done + len(page), total)

        target.execute("SET statement_timeout = 0")
        target.execute("BEGIN")
        for table in tables:
            target.load(table, rows_of(table))
            if target.query(f"SELECT COUNT(*) FROM {table}") != [(counts[table],)]:
                raise SectorError(errno.EIO, f"the table {table} did not arrive whole")
            target.execute(f"ANALYZE {table}")
        target.commit()
        old.set_setting(MOVED_SETTING, b"postgresql")
        old.commit()


def check_not_moved(store: Store) -> None:
    """Serving from the copy that was left behind would split the cluster's history."""
    if store.setting(MOVED_SETTING):
        raise SectorError(
            errno.ESTALE,
            "this database was moved to PostgreSQL: set the master's `database` to its URL",
        )
