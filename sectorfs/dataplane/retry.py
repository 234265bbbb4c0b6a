"""The one rule for trying a read or a write again while slaves fail.

Callers differ only in their `RetryPolicy`: a mount waits until its configured deadline, a job
waits for a slave to restart, and an SPE soon hands the trouble back to its job.
"""

import errno
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.errors import SectorError

Result = TypeVar("Result")

_TRANSIENT = (errno.EIO, errno.EHOSTUNREACH, errno.EAGAIN, errno.EKEYEXPIRED)


def is_transient(error: SectorError) -> bool:
    """Whether time, other slaves or a fresh ticket may cure it."""
    return error.errno in _TRANSIENT


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """Which failures are tried again, and for how long. By default, none is."""

    seconds: float = 0.0  # counted from the start of the first try
    least_tries: int = 1  # made even if the time is up
    most_tries: float = math.inf
    seconds_when_full: float | None = None  # in place of `seconds`, when the error is ENOSPC
    waits_for_lost_data: bool = False  # which has no copy left, or only damaged ones
    immediate_first_retry: bool = False
    backoff: Backoff = field(default_factory=Backoff)
    applies_to: Callable[[SectorError], bool] = lambda error: True
    # Makes the final error from what was being done, the number of tries and the last error.
    explain: Callable[[str, int, SectorError], SectorError] | None = None


class Retry:
    """The tries of one operation: call `failed` after each failure, and then `pause`."""

    __slots__ = ("_began", "_policy", "_what", "failure", "tries")

    def __init__(self, policy: RetryPolicy, what: str = "") -> None:
        self.tries = 0  # that have failed
        self.failure: SectorError | None = None  # the latest, without its traceback
        self._policy = policy
        self._what = what
        self._began = trio.current_time()

    def restart_clock(self) -> None:
        self._began = trio.current_time()

    def failed(self, error: SectorError, *, data_is_lost: bool = False) -> None:
        """Counts a failure, and raises if there is to be no further try."""
        policy = self._policy
        if policy.applies_to(error):
            self.tries += 1
            self.failure = SectorError(error.errno, str(error))
            if self._may_try_again(error, data_is_lost):
                return
            if policy.explain:
                raise policy.explain(self._what, self.tries, error) from error
        try:
            raise error
        finally:
            del error  # a cycle through the traceback would keep views of a buffer alive

    async def pause(self) -> None:
        earlier = self.tries - 1 - self._policy.immediate_first_retry
        await trio.sleep(self._policy.backoff.after(earlier) if earlier >= 0 else 0)

    def _may_try_again(self, error: SectorError, data_is_lost: bool) -> bool:
        policy = self._policy
        seconds = policy.seconds
        if error.errno == errno.ENOSPC and policy.seconds_when_full is not None:
            seconds = policy.seconds_when_full
        if data_is_lost and not policy.waits_for_lost_data:
            seconds = 0.0
        has_time = trio.current_time() < self._began + seconds
        return self.tries < policy.most_tries and (has_time or self.tries < policy.least_tries)


async def retrying(
    policy: RetryPolicy, action: Callable[[], Awaitable[Result]], what: str = ""
) -> Result:
    """Runs `action` until it succeeds, or the policy gives up."""
    retry = Retry(policy, what)
    while True:
        try:
            return await action()
        except SectorError as error:
            retry.failed(error)
        await retry.pause()
