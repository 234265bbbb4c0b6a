"""The audit log. Each kind of event has its own bound, so refusals never push out changes."""

import contextlib
import errno
import logging
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from sectorfs.auth.refusals import RefusalBudget
from sectorfs.base.atomic import name_for_damaged
from sectorfs.errors import SectorError
from sectorfs.protocol.security import (
    MAX_AUDIT_PAGE,
    MAX_AUDIT_TEXT,
    AuditEntry,
    AuditPage,
    Event,
    ReadAudit,
)

log = logging.getLogger(__name__)

FORMAT = 1
AUDIT_FILE = "audit.db"
KEPT_OF_EACH_EVENT = 1_000_000
SEARCHED_AT_ONCE = 200_000  # so that a search does not hold up logins

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY, number INTEGER, time REAL, event TEXT, who TEXT, what TEXT
);
CREATE INDEX IF NOT EXISTS by_event ON entries (event, number);
PRAGMA user_version = {FORMAT};
"""


class AuditLog:
    """The audit log, in SQLite.

    A file that proves damaged is set aside, and the first entry of the next one says so.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / AUDIT_FILE
        self._budget = RefusalBudget()
        try:
            self._surviving_damage(self._open)
        except (OSError, sqlite3.Error) as error:
            raise SectorError(
                errno.EIO, f"cannot open the audit log {self._path}: {error}"
            ) from error

    def record(self, event: Event, who: object, what: str) -> None:
        self.append([AuditEntry(time.time(), event, str(who), what)])

    def refusal(self, who: object, what: str) -> None:
        self.append(self._budget.entries(str(who), what, time.time()))

    def summarize_refusals(self) -> None:
        self.append(self._budget.summaries(time.time()))

    def append(self, entries: list[AuditEntry]) -> None:
        try:
            self._surviving_damage(lambda: self._write(entries))
        except (OSError, sqlite3.Error) as error:
            log.error("cannot write the audit log (%s), so this is the record: %r", error, entries)

    def read(self, request: ReadAudit) -> AuditPage:
        try:
            return self._read(request)
        except (sqlite3.Error, ValueError) as error:
            raise SectorError(
                errno.EIO,
                f"cannot read the audit log {self._path} that far back: {error}. If it is damaged, "
                "stop the security server and move it away",
            ) from error

    def close(self) -> None:
        self._database.close()

    def _open(self) -> None:
        self._path.touch(0o600)
        self._database = sqlite3.connect(self._path)
        if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            raise sqlite3.DataError("it is from a newer release")
        self._database.executescript(_SCHEMA)

    def _surviving_damage(self, step: Callable[[], None]) -> None:
        try:
            step()
            return
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
        self.close()
        aside = name_for_damaged(self._path)
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(f"{aside}{suffix}")
        notice = f"the audit log was damaged: its earlier entries are in {aside}"
        log.error("%s", notice)
        self._open()
        self._write([AuditEntry(time.time(), Event.CHANGE, "the security server", notice)])
        if step != self._open:
            step()

    def _write(self, entries: list[AuditEntry]) -> None:
        with self._database:
            for entry in entries:
                self._insert(entry)

    def _read(self, request: ReadAudit) -> AuditPage:
        limit = min(max(request.limit, 1), MAX_AUDIT_PAGE)
        (last,) = self._database.execute("SELECT coalesce(max(id), 0) FROM entries").fetchone()
        before = last + 1 if request.before is None else max(0, min(request.before, last + 1))
        lowest = before - SEARCHED_AT_ONCE
        rows = self._database.execute(
            "SELECT id, time, event, who, what FROM entries WHERE id >= ? AND id < ? "
            "AND event = coalesce(?, event) AND instr(who || ' ' || what, ?) "
            "ORDER BY id DESC LIMIT ?",
            (lowest, before, request.event, request.containing, limit),
        ).fetchall()
        entries = [AuditEntry(when, Event(event), who, what) for _, when, event, who, what in rows]
        (older,) = self._database.execute(
            "SELECT max(id) + 1 FROM entries WHERE id < ?",
            (rows[-1][0] if len(rows) == limit else lowest,),
        ).fetchone()
        return AuditPage(entries, older)

    def _insert(self, entry: AuditEntry) -> None:
        (number,) = self._database.execute(
            "SELECT coalesce(max(number), 0) + 1 FROM entries WHERE event = ?", (entry.event,)
        ).fetchone()
        self._database.execute(
            "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?)",
            (number, entry.time, entry.event, _one_line(entry.who), _one_line(entry.what)),
        )
        self._database.execute(
            "DELETE FROM entries WHERE event = ? AND number <= ?",
            (entry.event, number - KEPT_OF_EACH_EVENT),
        )


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:MAX_AUDIT_TEXT])
