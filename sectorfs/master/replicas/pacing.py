"""Long work in short turns, so that the master keeps answering."""

import time
from collections.abc import Iterable

import trio

TURN_SECONDS = 0.005


async def run_in_turns(steps: Iterable[object]) -> None:
    turn_ends = time.monotonic() + TURN_SECONDS
    for _ in steps:
        if time.monotonic() > turn_ends:
            await trio.sleep(TURN_SECONDS / 2)
            turn_ends = time.monotonic() + TURN_SECONDS
