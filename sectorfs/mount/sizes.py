"""Keeping a read true to its file's size while another mount changes that. No I/O, and no clock.

The kernel learns a size from attributes, or from a short answer to a read. It ignores either if a
notice about the inode comes before it has taken that in. The program's read then ends at the old
size, and if that is too large, is filled up with zeros. So notices are held back for a moment after
attributes; and a read that is shorter than the kernel expects is refused, which has the kernel
repeat it while notices are held back.
"""

import math

from sectorfs.mount.answers import Recent

WAKING_SECONDS = 0.005  # for a caller to take in its answer
REPEATING_SECONDS = 0.4  # for the kernel to repeat a read, and for us to answer it
SHRINKING_SECONDS = 0.1  # for the kernel to take in that answer
MEMORY_SECONDS = 2.0  # a read begins within a second of the kernel's asking for the size


class Sizes:
    def __init__(self) -> None:
        self._told: Recent[int, int] = Recent(MEMORY_SECONDS)
        self._refused: Recent[int, float] = Recent(MEMORY_SECONDS)
        self._repeating: Recent[int, bool] = Recent(MEMORY_SECONDS)
        self._quiet: Recent[int, float] = Recent(REPEATING_SECONDS)

    def told(self, ino: int, size: int, now: float, *, is_open: bool) -> None:
        self._told.put(ino, size, now)
        if is_open:
            self._hold_notices(ino, now + WAKING_SECONDS, now)

    def latest(self, now: float) -> dict[int, int]:
        """Where to note the sizes of many files that are not open."""
        return self._told.latest(now)

    def must_refuse(self, ino: int, end: int, began: float, now: float) -> bool:
        """For a read that found the file to end at `end`. The kernel repeats it only once."""
        overlaps_refusal = began <= self._refused.get(ino, -math.inf)
        if end >= self._told.get(ino, 0) and not overlaps_refusal:
            if self._repeating.get(ino, False):
                self._repeating.put(ino, False, now)
                self._quiet.put(ino, now + SHRINKING_SECONDS, now)
            return False
        self._told.put(ino, 0, now)
        self._refused.put(ino, now, now)
        self._repeating.put(ino, True, now)
        self._hold_notices(ino, now + REPEATING_SECONDS, now)
        return True

    def quiet_until(self, ino: int) -> float:
        return self._quiet.get(ino, -math.inf)

    def _hold_notices(self, ino: int, until: float, now: float) -> None:
        self._quiet.put(ino, max(until, self.quiet_until(ino)), now)
