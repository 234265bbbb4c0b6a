"""Which tiny segments run together, as one attempt with one commit.

Starting and committing an attempt costs several milliseconds, which is more than a tiny segment
may take. A small input does not mean a quick program, though. So segments run alone until some
have been timed, and a batch gets only as many as should finish within BATCH_SECONDS.
"""

from collections import Counter, deque
from typing import NamedTuple

from sphered.scheduler.work import NOWHERE, Home

TINY_SEGMENT = 2 << 20  # bytes of input, with its companions
BATCH_BYTES = 16 << 20
BATCH_SEGMENTS = 512
BATCH_SECONDS = 0.25
LEAST_SECONDS = 0.05  # a shorter batch is not split just to share it among SPEs


class TinySegment(NamedTuple):
    number: int
    size: int


class SegmentBatch(NamedTuple):
    home: Home  # a node that holds the input of all its segments
    segments: list[TinySegment]


class Backlog:
    """One stage's tiny segments that are yet to be offered to the scheduler."""

    def __init__(self, most: int = BATCH_SEGMENTS) -> None:
        self.offered = 0  # batches that were taken and have not been given back
        self._most = self._limit = max(1, min(most, BATCH_SEGMENTS))
        self._waiting: dict[Home, deque[TinySegment]] = {}
        self._offered_at: Counter[Home] = Counter()
        self._count = 0
        self._timed = 0
        self._seconds = 0.0

    def __len__(self) -> int:
        return self._count

    def add(self, segment: TinySegment, homes: tuple[Home, ...]) -> None:
        home = min(homes, key=lambda home: len(self._waiting.get(home, ())), default=NOWHERE)
        self._waiting.setdefault(home, deque()).append(segment)
        self._count += 1

    def take(self, slots: int) -> SegmentBatch:
        """The next batch, for the node that has the fewest. `slots` counts all the SPEs."""
        home = min(self._waiting, key=lambda at: (self._offered_at[at], -len(self._waiting[at])))
        waiting, wanted = self._waiting[home], self._next_size(slots)
        segments = [waiting.popleft()]
        room = BATCH_BYTES - segments[0].size
        while waiting and len(segments) < wanted and (room := room - waiting[0].size) >= 0:
            segments.append(waiting.popleft())
        if not waiting:
            del self._waiting[home]
        self._count -= len(segments)
        self._offered_at[home] += 1
        self.offered += 1
        return SegmentBatch(home, segments)

    def note_time(self, segments: int, seconds: float) -> None:
        self._timed += segments
        self._seconds += seconds

    def put_back(self, batch: SegmentBatch, begun: int) -> None:
        """The batch ended after `begun` of its segments. The others wait for another."""
        if rest := batch.segments[begun:]:
            self._waiting.setdefault(batch.home, deque()).extendleft(reversed(rest))
            self._count += len(rest)
            self._limit = max(begun, 1)  # whatever ended it is likely to end the next

    def give_back(self, batch: SegmentBatch) -> None:
        """Ends a batch whose begun segments are all committed, and lets later ones be larger."""
        self._offered_at[batch.home] -= 1
        self.offered -= 1
        self._limit = min(2 * self._limit, self._most)

    def _next_size(self, slots: int) -> int:
        if not self._timed:
            return 1
        per_second = self._timed / max(self._seconds, 1e-6)
        share = max(self._count / slots, LEAST_SECONDS * per_second)
        return int(min(self._limit, BATCH_SECONDS * per_second, share))
