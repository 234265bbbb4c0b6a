"""Who may buffer writes to which file. No I/O happens here.

A file has one lease at most, and those who wait get it in the order that they came. A holder that
is asked for it back keeps it while it goes on committing, up to a limit.
"""

import enum
from dataclasses import dataclass

from sectorfs.base.backoff import Backoff

REMINDERS = Backoff(0.01, 1.0, factor=2)  # how often a holder is asked again
LONGEST_FLUSH = 10  # timeouts


class RecallStep(enum.Enum):
    WAIT = enum.auto()
    RECALL = enum.auto()
    REVOKE = enum.auto()


@dataclass(slots=True)
class RecallProgress:
    began: float
    progressed: float
    remind_at: float
    reminders: int = 0


@dataclass(slots=True)
class HeldLease:
    holder: bytes
    fence: int
    recall: RecallProgress | None = None


class LeaseTable:
    def __init__(self, timeout: float) -> None:
        self.held: dict[int, HeldLease] = {}
        self._queues: dict[int, list[bytes]] = {}
        self._timeout = timeout

    def may_write(self, ino: int, session: bytes) -> bool:
        if held := self.held.get(ino):
            return held.holder == session
        return self._queues.get(ino, [session])[0] == session

    def fence_of(self, ino: int, session: bytes) -> int | None:
        held = self.held.get(ino)
        return held.fence if held and held.holder == session else None

    def join_queue(self, ino: int, session: bytes) -> None:
        self._queues.setdefault(ino, []).append(session)

    def leave_queue(self, ino: int, session: bytes) -> None:
        self._queues[ino].remove(session)
        if not self._queues[ino]:
            del self._queues[ino]

    def committed(self, ino: int, now: float) -> None:
        if recall := self.held[ino].recall:
            recall.progressed = now

    def next_recall_step(self, ino: int, now: float) -> tuple[RecallStep, float]:
        """What a waiter is to do about the holder, and when to press again."""
        held = self.held[ino]
        if not held.recall or now > held.recall.remind_at + self._timeout:
            held.recall = RecallProgress(now, now, now)  # nobody has been asking: start afresh
        recall = held.recall
        deadline = min(
            recall.progressed + self._timeout, recall.began + LONGEST_FLUSH * self._timeout
        )
        if now >= deadline:
            return RecallStep.REVOKE, now
        step = RecallStep.WAIT
        if now >= recall.remind_at:
            step, recall.remind_at = RecallStep.RECALL, now + REMINDERS.after(recall.reminders)
            recall.reminders += 1
        return step, min(recall.remind_at, deadline)
