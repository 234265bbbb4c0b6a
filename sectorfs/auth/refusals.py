"""Keeps a flood of refusals from flooding the audit log. No I/O happens here."""

from collections import Counter

from sectorfs.protocol.security import AuditEntry, Event

WINDOW_SECONDS = 60.0
MOST_FROM_ONE = 60
MOST_IN_ALL = 600
_OTHERS = "others"


class RefusalBudget:
    """Decides which refusals are recorded one by one, and which are only counted."""

    def __init__(self) -> None:
        self._window_end = 0.0
        self._recorded: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._seen: set[tuple[str, str]] = set()

    def entries(self, who: str, what: str, now: float) -> list[AuditEntry]:
        """What to record for one refusal. A repeat is only counted."""
        entries = self.summaries(now)
        has_room = self._recorded[who] < MOST_FROM_ONE and len(self._seen) < MOST_IN_ALL
        if has_room and (who, what) not in self._seen:
            self._seen.add((who, what))
            self._recorded[who] += 1
            entries.append(AuditEntry(now, Event.REFUSAL, who, what))
        else:
            self._left_out[who if who in self._recorded else _OTHERS] += 1
        return entries

    def summaries(self, now: float) -> list[AuditEntry]:
        """Once a window has ended, how many refusals it left out."""
        if self._window_end - WINDOW_SECONDS <= now < self._window_end:
            return []
        entries = [
            AuditEntry(now, Event.REFUSAL, who, f"{count} more refusals within a minute")
            for who, count in self._left_out.items()
        ]
        self._window_end = now + WINDOW_SECONDS
        self._recorded.clear()
        self._left_out.clear()
        self._seen.clear()
        return entries
