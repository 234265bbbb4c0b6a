"""Holding transfers to a rate, and measuring theirs."""

import threading

_SLACK_SECONDS = 0.05


class Pacer:
    """Holds transfers to a rate. It is safe in any thread.

    Unused time is not saved up for a burst, except for enough to make up for a late wake-up.
    """

    def __init__(self) -> None:
        self.rate = 0  # bytes a second; 0 is no limit
        self._lock = threading.Lock()
        self._free_at = 0.0

    def reserve(self, size: int, now: float) -> float:
        """Returns the seconds to wait before moving `size` bytes."""
        with self._lock:
            if not (rate := self.rate):
                return 0.0
            start = max(now - _SLACK_SECONDS, self._free_at)
            self._free_at = start + size / rate
            return max(0.0, start - now)


class Meter:
    """Measures the rate of a link's large transfers while they run. Older ones weigh less."""

    def __init__(self) -> None:
        self.moved = 0  # bytes in all
        self._reported = 0
        self._running = 0
        self._eager = False
        self._mark = (0.0, 0)  # the time, and `moved`, up to which the sums below reach
        self._bytes = self._seconds = 0.0

    def begin(self, now: float) -> None:
        self._advance(now)
        self._running += 1
        self._eager = True

    def end(self, now: float) -> None:
        self._advance(now)
        self._running -= 1

    def read(self, now: float) -> tuple[float, int, bool]:
        """Returns the rate, the bytes since the last call, and whether a large transfer ran."""
        self._advance(now)
        rate = self._bytes / self._seconds if self._seconds else 0.0
        reading = (rate, self.moved - self._reported, self._eager)
        if self._eager:
            self._bytes, self._seconds = self._bytes / 2, self._seconds / 2
        self._reported, self._eager = self.moved, self._running > 0
        return reading

    def _advance(self, now: float) -> None:
        if self._running:
            self._seconds += now - self._mark[0]
            self._bytes += self.moved - self._mark[1]
        self._mark = (now, self.moved)
