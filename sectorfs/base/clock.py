"""A clock for trio that is cheap to read.

`trio.current_time` is three Python calls deep, and a mount reads it a dozen times for a request.
"""

import time

import trio


class MonotonicClock(trio.abc.Clock):
    """`time.monotonic` as it is, without the random offset that trio's own clock adds."""

    current_time = staticmethod(time.monotonic)

    def start_clock(self) -> None:
        pass

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - time.monotonic()


def read_clock_directly() -> None:
    """Only for a process whose event loops all run on a `MonotonicClock`."""
    trio.current_time = time.monotonic
