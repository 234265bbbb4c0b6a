"""The audit log. Each kind of event has its own bound, so refusals never push out changes."""

import errno
import logging
import sqlite3
import time
from pathlib import Path

from sectorfs.errors import SectorError
from sectorfs.protocol.security import (
    MAX_AUDIT_PAGE,
    MAX_AUDIT_TEXT,
    AuditEntry,
    AuditPage,
    Event,
    ReadAudit,
)
from sectorfs.security.refusals import RefusalBudget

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
    def __init__(self, folder: Path) -> None:
        path = folder / AUDIT_FILE
        self._budget = RefusalBudget()
        try:
            path.touch(0o600)
            self._database = sqlite3.connect(path)
            if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise sqlite3.DataError("it is from a newer release")
            self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise SectorError(errno.EIO, f"cannot open the audit log {path}: {error}") from error

    def record(self, event: Event, who: object, what: str) -> None:
        self.append([AuditEntry(time.time(), event, str(who), what)])

    def refusal(self, who: object, what: str) -> None:
        self.append(self._budget.entries(str(who), what, time.time()))

    def summarize_refusals(self) -> None:
        self.append(self._budget.summaries(time.time()))

    def append(self, entries: list[AuditEntry]) -> None:
        try:
            with self._database:
                for entry in entries:
                    self._insert(entry)
        except sqlite3.Error as error:
            log.error("cannot write the audit log (%s), so this is the record: %r", error, entries)

    def read(self, request: ReadAudit) -> AuditPage:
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

    def close(self) -> None:
        self._database.close()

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
