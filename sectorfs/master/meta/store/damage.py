"""Finding damage in a SQLite database, and remembering it beside the file."""

import contextlib
import os
from pathlib import Path

import trio

from sectorfs.base.atomic import write_atomically
from sectorfs.master.meta.store.database import (
    Database,
    DatabaseDamaged,
    Sqlite,
    errors_as_damage,
    lock_beside,
    open_reader,
)

VERIFY_FIRST_BYTES = 64 << 20  # a larger database is verified while it serves
VERIFY_SECONDS = 86400.0
LOOK_SECONDS = 0.05


async def verify(path: Path) -> None:
    """Reads every page in a thread, and compares each index with its table."""

    def check() -> str:
        with open_reader(path, trio.from_thread.check_cancelled) as cursor, errors_as_damage(path):
            return str(cursor.execute("PRAGMA integrity_check(1)").fetchall()[0][0])

    if (finding := await trio.to_thread.run_sync(check)) != "ok":
        raise DatabaseDamaged(path, finding.splitlines()[-1])


def is_large(database: Sqlite) -> bool:
    return database.size() > VERIFY_FIRST_BYTES


async def keep_verifying(database: Database) -> None:
    if not isinstance(database, Sqlite):
        return
    if is_large(database):
        await verify(database.path)
    while True:
        await trio.sleep(VERIFY_SECONDS)
        await verify(database.path)


async def wait_for_replacement(path: Path) -> None:
    """Until another database is there, and whoever put it there has let go of it."""

    def identity() -> tuple[int, int]:
        status = path.stat()
        return status.st_ino, status.st_mtime_ns

    damaged = identity()
    while True:
        await trio.sleep(LOOK_SECONDS)
        with contextlib.suppress(OSError):
            if identity() != damaged:
                os.close(lock_beside(path))
                return


class DamageReport:
    """A file that says what a master found, and what to do. It outlasts a restart."""

    def __init__(self, database: Path) -> None:
        self._path = Path(f"{database}.damage")

    def read(self) -> str:
        try:
            return self._path.read_text(errors="replace").strip()
        except OSError:
            return ""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the disk may be failing; the log says the same
            write_atomically(self._path, f"{text}\n".encode(errors="replace"), 0o600)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
