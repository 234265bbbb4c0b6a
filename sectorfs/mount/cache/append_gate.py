"""Keeping readers from an append that the kernel copies to the wrong place in its pages.

What the kernel does, for a descriptor that is open with both O_APPEND and O_RDWR:

1. It takes its own size for the file as the append's position.
2. It asks the mount for the xattr `security.capability`. We call that request the *probe*.
3. It copies the bytes into its pages at that position, and sends the write.

The mount puts the bytes at the file's true end, so the stored file is always right. But another
host may have appended too. If a reply makes the kernel's size larger between steps 1 and 3, the
copy lands on that host's bytes in the cached pages, where a reader would see it.

The rule is that the kernel accepts no larger size between the probe and the write. If it was given
one just before the probe, the gate closes: readers are held at their request for attributes until
the append is over and its pages have been dropped.

A descriptor that only appends bypasses the pages, and needs none of this.
"""

import math
from collections.abc import Callable

import trio

from sectorfs.mount.cache.protocol import (
    LONGEST_HOLD_SECONDS,
    LONGEST_READ_SECONDS,
    POLL_SECONDS,
    WAKING_SECONDS,
)
from sectorfs.mount.kernel import callers


class AppendGate:
    """Holds one file's readers back while an append to it may be misplaced."""

    def __init__(self, size: int) -> None:
        self.end = size  # where the kernel takes the latest write to have ended
        self.reads = 0  # how many are under way
        self._readers: dict[int, float] = {}  # when each pid was given a size beyond `end`
        self._appender = 0
        # When the appender last had a reply. Infinite while it waits for one.
        self._replied_at = -math.inf
        self._closed = False

    def replied(self, size: int, pid: int) -> None:
        """Records a size that `pid` has been given."""
        if size > self.end:
            self._readers = self._recent_readers() | {pid: trio.current_time()}

    def probed(self, pid: int) -> bool:
        """Closes the gate, and returns True, if the kernel's size may have passed the append's
        position."""
        self._appender, self._replied_at = pid, math.inf
        self._closed = bool(self._readers and self._recent_readers())
        return self._closed

    def probe_replied(self) -> None:
        self._replied_at = trio.current_time()

    def begin_write(self) -> None:
        self._replied_at = math.inf if self._closed else -math.inf

    def end_write(self, end: int, *, may_go_on: bool) -> None:
        """The gate stays closed if the kernel may send more of the same append."""
        self.end = end
        self._readers.clear()
        self._closed &= may_go_on
        self._replied_at = trio.current_time() if self._closed else -math.inf

    def is_appending(self) -> bool:
        """Whether a probe may still be followed by its write. If the thread is asleep, it has sent
        the write, or it was some other call that probed."""
        age = trio.current_time() - self._replied_at
        return age < 0 or (age < WAKING_SECONDS and _is_busy(self._appender))

    async def enter(self) -> None:
        """Waits while the gate is closed."""
        if self._closed:
            await _wait_while(lambda: self._closed and self.is_appending(), LONGEST_HOLD_SECONDS)
            self._closed &= self.is_appending()

    async def let_readers_finish(self) -> None:
        def are_reading() -> bool:
            return bool(self.reads) or any(map(_is_busy, self._readers))

        await _wait_while(are_reading, LONGEST_READ_SECONDS)

    def _recent_readers(self) -> dict[int, float]:
        since = trio.current_time() - WAKING_SECONDS
        return {pid: when for pid, when in self._readers.items() if when > since}


def _is_busy(pid: int) -> bool:
    return callers.state_of(pid) in (b"R", b"D")


async def _wait_while(is_busy: Callable[[], bool], seconds: float) -> None:
    """Returns once `is_busy` is false twice in a row, since a thread also sleeps while its request
    is on its way to the mount."""
    with trio.move_on_after(seconds):
        was_busy = True
        while (busy := is_busy()) or was_busy:
            was_busy = busy
            await trio.sleep(POLL_SECONDS)
