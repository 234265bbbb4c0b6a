"""Telling whether more of an append is to come.

The kernel cuts a long `write` into several requests, and does not mark the last. But it counts a
thread's finished writes, so the append goes on for as long as that count stands still.
"""

import mmap
from collections.abc import Awaitable, Callable

import trio

from sectorfs.mount.kernel import callers

SHORTEST_CUT = 256  # a request takes that many buffers, of a byte or more each
FULL_REQUEST = 1 << 19
GUESS_SECONDS = 0.5


def watch_append(pid: int, end: int, length: int) -> Callable[[], Awaitable[bool]] | None:
    """For a request that has yet to be answered. None if it is certain to be the append's last."""
    at_edge = end % mmap.PAGESIZE == 0
    if length < SHORTEST_CUT and not at_edge:
        return None
    began, count = trio.current_time(), callers.writes_of_caller(pid)

    async def goes_on() -> bool:
        if count is None or callers.is_io_worker(pid):
            likely = at_edge or length >= FULL_REQUEST
            return likely and trio.current_time() < began + GUESS_SECONDS
        # In a thread, since the count waits for an execve, which may wait for us to close a file.
        return await trio.to_thread.run_sync(callers.writes_of, pid) == count

    return goes_on
