"""The states of a file's lease, and the decisions about it. No I/O happens here: see leases.py.

A lease on a file is the sole right to buffer writes to it. Each lease has a fence, a number that is
never used again, and a commit under any other fence is refused. folder_leases.py has the table for
the leases on folders.

| State    | Event                                                     | Next state             |
|----------|-----------------------------------------------------------|------------------------|
| free     | TakeLease, an open that creates or empties the file, or   | held                   |
|          | a handle for writing that a log asks for                  |                        |
| held     | another session wants the lease, or to set attributes;    | recalled               |
|          | it joins the file's queue                                 |                        |
| recalled | a reminder is due                                         | recalled (RecallLease) |
| recalled | the holder commits                                        | recalled (more time)   |
| recalled | no commit for one timeout, or LONGEST_FLUSH in all        | free (revoked)         |
| any      | a release request, or the last writable handle's close    | free                   |
| any      | the inode is erased                                       | free                   |
| any      | the holder's session ends                                 | free (revoked)         |
| any      | the master restarts                                       | held                   |

The timeout is `recall_timeout`. Revoking emits `LeaseRevoked`, and the holder's buffered writes
are lost. A free file is reserved for the first session in its queue.
"""

import enum
from dataclasses import dataclass

from sectorfs.base.backoff import Backoff

REMINDERS = Backoff(0.01, 1.0, factor=2)  # how often a holder is asked again
LONGEST_FLUSH = 10  # timeouts


class RecallStep(enum.Enum):
    """What a waiter must do next about the holder."""

    WAIT = enum.auto()
    RECALL = enum.auto()
    REVOKE = enum.auto()


@dataclass(slots=True)
class RecallProgress:
    """The times of a recall that is under way."""

    began: float
    progressed: float
    remind_at: float
    reminders: int = 0


@dataclass(slots=True)
class HeldLease:
    """A lease that some session holds."""

    holder: bytes
    fence: int
    recall: RecallProgress | None = None


class LeaseTable:
    """Who holds each lease, and who waits for it."""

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
        """What a waiter must do about a file's holder now, and when to ask again."""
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
