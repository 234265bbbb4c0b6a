"""Long work in short turns, so that the master keeps answering."""

import time
from collections.abc import Iterable

import trio

TURN_SECONDS = 0.005


class RateLimiter:
    """Lets its waiters go one at a time, a fixed interval apart."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._next = 0.0

    async def wait(self) -> None:
        self._next = max(self._next + self._interval, trio.current_time())
        await trio.sleep_until(self._next)


class Turns:
    """Paces one task's long work."""

    def __init__(self) -> None:
        self._ends = time.monotonic() + TURN_SECONDS

    async def give_way(self) -> None:
        """Lets other tasks run, if this one has had its few milliseconds."""
        if time.monotonic() > self._ends:
            await trio.sleep(TURN_SECONDS / 2)
            self._ends = time.monotonic() + TURN_SECONDS


async def run_in_turns(steps: Iterable[object]) -> None:
    """Exhausts `steps`, and lets other tasks run every few milliseconds."""
    turns = Turns()
    for _ in steps:
        await turns.give_way()
