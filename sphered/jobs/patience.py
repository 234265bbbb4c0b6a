"""How long a job keeps trying while slaves are down."""

import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from sectorfs.errors import SectorError
from sphered.model.errors import JobFailure

PATIENCE = 90.0  # seconds of fruitless tries; longer than a slave takes to restart
LEAST_TRIES = 4
PASSING_ERRORS = (errno.EIO, errno.EHOSTUNREACH, errno.EAGAIN, errno.EKEYEXPIRED)

Value = TypeVar("Value")


async def outlast(what: str, action: Callable[[], Awaitable[Value]]) -> Value:
    """Reads or writes a file, waiting for slaves that are down. Other errors pass through."""
    deadline, tries = trio.current_time() + PATIENCE, 0
    while True:
        try:
            return await action()
        except SectorError as error:
            if isinstance(error, JobFailure) or error.errno not in PASSING_ERRORS:
                raise
            if (tries := tries + 1) >= LEAST_TRIES and trio.current_time() > deadline:
                raise gave_up(what, tries, error) from error
        await pause(tries)


def gave_up(what: str, tries: int, error: SectorError) -> JobFailure:
    return JobFailure(
        f"{what}: gave up after {tries} tries: {error}. See `sector status`", errno.EIO
    )


async def pause(tries: int) -> None:
    await trio.sleep(min(0.02 * 2**tries, 3.0))
