"""Making a verified copy of the database, as of one commit, while the master goes on."""

import contextlib
import errno
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from sectorfs.errors import SectorError
from sectorfs.master.backup.format import CommitId
from sectorfs.master.meta.store.damage import verify
from sectorfs.master.meta.store.database import (
    DatabaseDamaged,
    Sqlite,
    StoreFailed,
    open_reader,
    remove_database,
)
from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO

if TYPE_CHECKING:
    from sectorfs.master.meta.store.postgres import Postgres

# PostgreSQL takes a zeroed page for an empty one, so its rows are missed only by those of others.
_MISSING = {
    "inodes": "entries WHERE ino NOT IN (SELECT ino FROM inodes)",
    "entries": f"""inodes WHERE ino NOT IN ({ROOT_INO}, {WORK_INO})
        AND ino NOT IN (SELECT ino FROM entries) AND ino NOT IN (SELECT ino FROM orphans)
        AND ino NOT IN (SELECT kept_as FROM old_versions)
        AND ino NOT IN (SELECT ino FROM queued_files)""",
    "old_versions": "old_names WHERE kept_as NOT IN (SELECT kept_as FROM old_versions)",
    "old_names": f"""old_versions WHERE ino <> {ROOT_INO}
        AND kept_as NOT IN (SELECT kept_as FROM old_names)""",
    "snapshots": "old_versions WHERE keeper NOT IN (SELECT generation FROM snapshots)",
    "slices": "extents WHERE id NOT IN (SELECT extent FROM slices)",
    "extents": "slices WHERE extent NOT IN (SELECT id FROM extents)",
}
_LAST_COMMIT = "SELECT position, term FROM backup_log ORDER BY position DESC LIMIT 1"


class DatabaseSnapshots:
    """Makes temporary SQLite copies of the database, one at a time, at `path`.

    `copy` fills that file, and runs in a thread.
    """

    def __init__(self, path: Path, copy: Callable[[Path], None]) -> None:
        self.path = path
        self._copy = copy
        remove_database(path)  # what a master that was killed has left

    @classmethod
    def of_sqlite(cls, database: Path) -> "DatabaseSnapshots":
        def copy(target: Path) -> None:
            with open_reader(database, trio.from_thread.check_cancelled) as cursor:
                cursor.execute("PRAGMA synchronous = OFF")
                cursor.execute("VACUUM INTO CAST(? AS TEXT)", [bytes(target)])

        return cls(Path(f"{database}.snapshot"), copy)

    @classmethod
    def of_postgres(cls, database: "Postgres", folder: Path) -> "DatabaseSnapshots":
        def copy(path: Path) -> None:
            with (
                contextlib.closing(database.connect_again()) as source,
                contextlib.closing(Sqlite(path)) as target,
            ):
                _copy_rows(source, target)
                for table, orphaned in _MISSING.items():
                    if target.query(f"SELECT 1 FROM {orphaned} LIMIT 1"):
                        finding = f"rows of {table} are missing"
                        raise DatabaseDamaged("in PostgreSQL", finding)

        return cls(folder / "metadata.snapshot", copy)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[CommitId]:
        """Raises EBADMSG if the database or its copy is damaged, and never StoreFailed."""
        try:
            self.path.touch(0o600)
            try:
                await trio.to_thread.run_sync(self._copy, self.path)
                await verify(self.path)
                commit_id = await trio.to_thread.run_sync(self._last_commit)
            except StoreFailed as failure:  # such as a full disk, which the master may outlast
                code = errno.EBADMSG if isinstance(failure, DatabaseDamaged) else errno.EIO
                raise SectorError(code, str(failure)) from failure
            yield commit_id
        finally:
            remove_database(self.path)

    def _last_commit(self) -> CommitId:
        with open_reader(self.path, trio.from_thread.check_cancelled) as cursor:
            return CommitId(*cursor.execute(_LAST_COMMIT).fetchone())


def _copy_rows(source: "Postgres", target: Sqlite) -> None:
    for pragma in ("journal_mode = MEMORY", "synchronous = OFF", "cache_size = -16384"):
        target.query(f"PRAGMA {pragma}")
    migrate(target, installed_schemas())
    source.execute("SET enable_seqscan = on")
    source.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    target.execute("BEGIN")
    for table in target.tables():
        target.execute(f"DELETE FROM {table}")
        for page in source.pages(f"SELECT * FROM {table}"):
            trio.from_thread.check_cancelled()
            target.load(table, page)
    target.commit()
