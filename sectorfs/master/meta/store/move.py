"""Moving a stopped master's metadata from SQLite to PostgreSQL.

The move takes effect in one step, when the master's config changes. Before that, the SQLite file
is as it was, and a copy that an interrupted move has left is overwritten by the next.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from sectorfs.errors import SectorError
from sectorfs.master.meta.store.damage import verify
from sectorfs.master.meta.store.database import (
    Database,
    DatabaseDamaged,
    Row,
    Sqlite,
    open_or_create,
)
from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.store.urls import connect_postgres

if TYPE_CHECKING:
    from sectorfs.master.meta.store.postgres import Postgres

MOVED_SETTING = "moved"
SOURCE_SETTING = "moved_from"
LOCK_SECONDS = 3.0  # for the connection of a command that was just killed to end
_NOT_COPIED = ("versions", "backup_log")

Progress = Callable[[int, int], object]  # hears of the rows that are done, and of all


def move_to_postgres(path: Path, url: str, switch: Callable[[], None], progress: Progress) -> None:
    """`switch` changes the master's config."""
    if not path.exists():
        raise SectorError(errno.ENOENT, f"there is no database at {path}")
    try:
        with closing(open_or_create(path)) as source, open_target(url) as target:
            trio.run(verify, path)
            old = Store(source)
            if old.setting(MOVED_SETTING) and _holds_same_cluster(target, source):
                return switch()
            check_not_moved(old)
            if holds_metadata(target) and not _is_unused_copy(target, source):
                raise SectorError(
                    errno.EEXIST, "that PostgreSQL database holds a cluster: use a new one"
                )
            copy_tables(source, target, progress)
            _set(Store(target), SOURCE_SETTING, bytes(path))
            switch()
            _set(old, MOVED_SETTING, b"postgresql")
    except DatabaseDamaged as damage:
        raise SectorError(errno.EIO, f"{damage}: run `sector restore` first") from damage


def finish_move(url: str) -> None:
    """Marks the SQLite file, in case the move was interrupted just before that."""
    with closing(connect_postgres(url)) as target:
        if not holds_metadata(target):
            raise SectorError(
                errno.ENOENT,
                "the config names that PostgreSQL database, which is empty: set `database` back "
                "to the SQLite file, and run this again",
            )
        left = _setting(target, SOURCE_SETTING)
        if left and (path := Path(os.fsdecode(left))).exists():
            with closing(Sqlite(path)) as source:
                if _holds_same_cluster(target, source):
                    _set(Store(source), MOVED_SETTING, b"postgresql")


def check_not_moved(store: Store) -> None:
    """Serving from the copy that was left behind would split the cluster's history."""
    if store.setting(MOVED_SETTING):
        raise SectorError(
            errno.ESTALE,
            "this database was moved to PostgreSQL: set the master's `database` to its URL",
        )


@contextmanager
def open_target(url: str) -> Iterator["Postgres"]:
    """A PostgreSQL database to fill, which no master can use meanwhile."""
    with closing(connect_postgres(url)) as target:
        ((encoding,),) = target.query("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise SectorError(
                errno.EINVAL,
                f"that database's encoding, {encoding}, cannot hold every name: make one with "
                "`createdb --encoding UTF8 --locale C --template template0`",
            )
        deadline = time.monotonic() + LOCK_SECONDS
        while not target.try_lock(depose=False):
            if time.monotonic() > deadline:
                raise SectorError(errno.EBUSY, "a master is using that PostgreSQL database")
            time.sleep(0.1)
        target.lift_time_limit()
        yield target


def holds_metadata(database: Database) -> bool:
    return "counters" in database.tables() and bool(database.query("SELECT 1 FROM counters"))


def copy_tables(source: Sqlite, target: "Postgres", progress: Progress = lambda *_: None) -> None:
    """All of it arrives or none, in place of the rows that were there."""

    done = 0

    def count(database: Database, table: str) -> int:
        return int(database.query(f"SELECT COUNT(*) FROM {table}")[0][0])

    def rows_of(table: str) -> Iterator[Row]:
        nonlocal done
        for page in source.pages(f"SELECT * FROM {table}"):
            yield from page
            progress(done := done + len(page), total)

    migrate(target, installed_schemas())
    counts = {table: count(source, table) for table in source.tables() if table not in _NOT_COPIED}
    total = sum(counts.values())
    target.execute("BEGIN")
    for table in counts:
        target.execute(f"TRUNCATE {table}")
        target.load(table, rows_of(table))
        if count(target, table) != counts[table]:
            raise SectorError(errno.EIO, f"the table {table} did not arrive whole")
        target.execute(f"ANALYZE {table}")
    target.commit()


def _holds_same_cluster(target: Database, source: Database) -> bool:
    return holds_metadata(target) and _setting(target, "cluster") == _setting(source, "cluster")


def _is_unused_copy(target: Database, source: Database) -> bool:
    """Whether no master has served from it, as each would have recorded a term of its own."""
    sql = "SELECT id FROM terms"
    return _holds_same_cluster(target, source) and {*target.query(sql)} <= {*source.query(sql)}


def _setting(database: Database, name: str) -> bytes | None:
    rows = database.query("SELECT value FROM settings WHERE name = ?", [name])
    return rows[0][0] if rows else None


def _set(store: Store, name: str, value: bytes) -> None:
    store.set_setting(name, value)
    store.commit()
