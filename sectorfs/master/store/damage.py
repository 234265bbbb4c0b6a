"""Finding damage in a SQLite database, and remembering it beside the file."""

import contextlib
from pathlib import Path

import trio

from sectorfs.config import write_atomically
from sectorfs.master.store.database import DatabaseDamaged, blaming_the_file, open_reader


async def verify(path: Path) -> None:
    """Reads every page in a thread, and compares each index with its table."""

    def check() -> str:
        with open_reader(path, trio.from_thread.check_cancelled) as cursor, blaming_the_file(path):
            return str(cursor.execute("PRAGMA integrity_check(1)").fetchall()[0][0])

    if (finding := await trio.to_thread.run_sync(check)) != "ok":
        raise DatabaseDamaged(path, finding.splitlines()[-1])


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
