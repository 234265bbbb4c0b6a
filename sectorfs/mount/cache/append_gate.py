"""Keeping readers from an append that the kernel puts into its pages at the wrong place.

On a descriptor that also reads, the kernel takes its size for the append's position, asks us for an
extended attribute (the probe), and only then copies the bytes into its pages and sends them. If
attributes make its size larger in between, the copy lands on another host's bytes, in plain view.

So no size is applied once the probe has come. If a larger one was told just before it, readers are
held at their request for attributes until the append is over and its pages have been dropped.
"""

import math
from collections.abc import Callable

import trio

from sectorfs.mount.cache.sizes import WAKING_SECONDS
from sectorfs.mount.kernel import callers

POLL_SECONDS = 0.001
LONGEST_READ_SECONDS = 0.1
LONGEST_HOLD_SECONDS = 2.0


class AppendGate:
    def __init__(self, size: int) -> None:
        self.end = size  # of the latest append, as the kernel sees it
        self.reads = 0  # under way
        self._readers: dict[int, float] = {}  # who was told a larger size, and when
        self._appender = 0
        self._answered = -math.inf  # when the appender was last; infinite while it waits for us
        self._closed = False

    def replied(self, size: int, pid: int) -> None:
        if size > self.end:
            self._readers = self._recent_readers() | {pid: trio.current_time()}

    def probed(self, pid: int) -> bool:
        """Returns whether the kernel's size may have passed the append's position."""
        self._appender, self._answered = pid, math.inf
        self._closed = bool(self._readers and self._recent_readers())
        return self._closed

    def answered(self) -> None:
        self._answered = trio.current_time()

    def begin_write(self) -> None:
        self._answered = math.inf if self._closed else -math.inf

    def end_write(self, end: int, *, may_go_on: bool) -> None:
        self.end = end
        self._readers.clear()
        self._closed &= may_go_on
        self._answered = trio.current_time() if self._closed else -math.inf

    def is_appending(self) -> bool:
        """An appender that sleeps has sent its write, or it was some other call that probed."""
        age = trio.current_time() - self._answered
        return age < 0 or (age < WAKING_SECONDS and _is_busy(self._appender))

    async def enter(self) -> None:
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
    """Looks twice, since a thread also sleeps while its request is on its way to us."""
    with trio.move_on_after(seconds):
        was_busy = True
        while (busy := is_busy()) or was_busy:
            was_busy = busy
            await trio.sleep(POLL_SECONDS)
