"""Finds the rate at which to send, from what arrives and how late. No I/O and no clock.

The rate grows while the link carries all that is sent with no queue. When it does not, the rate
drops to a little under what arrived. Light loss is a long link's nature, and is ignored.
"""

from collections import deque
from dataclasses import dataclass

FIRST_RATE = 5e6  # bytes a second
LOWEST_RATE = 64e3
KEEPING_UP = 0.88  # the least share of what was sent that must arrive
QUEUE_SECONDS = 0.01
BACK_OFF = 0.9
DEEPEST_CUT = 0.2
FIRST_GROWTH = 0.4  # of the rate in each round, until the link first pushes back
CAREFUL_GROWTH = 0.006  # near where it did, since an overrun costs other flows their packets
WELL_PAST = 1.06
FASTEST_GROWTH = 0.25
# Flows that fill any queue, as cubic does, would push one that yields to delay down to nothing.
SHARE_KEPT = 0.45
CAPACITY_KEPT = 0.998  # at each cut
ROUND_TRIP_DRIFT = 1e-5  # seconds added to the shortest one each round, as routes change


@dataclass(frozen=True, slots=True)
class Round:
    """About one round trip's traffic. Rates are bytes a second."""

    sent: float
    arrived: float  # as the receiver reports it, so a round late
    round_trip: float


class RateController:
    """The congestion control of one SRT connection. `rate` is its current answer."""

    def __init__(self) -> None:
        self.rate = FIRST_RATE
        self._sent: deque[float] = deque([0.0], maxlen=3)
        self._shortest_round_trip = float("inf")
        self._previous: Round | None = None
        self._capacity = 0.0  # about the most that has arrived when the link pushed back

    def observe(self, seen: Round) -> None:
        self._shortest_round_trip = min(
            self._shortest_round_trip + ROUND_TRIP_DRIFT, seen.round_trip
        )
        earlier, self._previous = self._previous or seen, seen
        self._sent.append(seen.sent)
        # A busy host stalls now and then, so one bad round alone counts for nothing.
        queue = min(earlier.round_trip, seen.round_trip) - self._shortest_round_trip
        arrived = max(earlier.arrived, seen.arrived)
        steady = min(self._sent)
        busy = steady > self.rate / 5  # or too little was sent to say anything about the rate
        if busy and arrived < KEEPING_UP * steady:
            self._cut_to(BACK_OFF * arrived, arrived)
        elif queue <= QUEUE_SECONDS:
            self._grow(seen.sent)
        elif busy and seen.round_trip > earlier.round_trip:
            self._cut_to(max(BACK_OFF * arrived, SHARE_KEPT * self._capacity), arrived)

    def pause(self) -> None:
        """There has been nothing to send, so earlier rounds say nothing about the next."""
        self._sent.append(0.0)

    def _cut_to(self, rate: float, arrived: float) -> None:
        self.rate = max(min(rate, self.rate), DEEPEST_CUT * self.rate, LOWEST_RATE)
        self._capacity = max(arrived, self.rate, CAPACITY_KEPT * self._capacity)
        self.pause()  # the next rounds' reports describe the time before the cut

    def _grow(self, sent: float) -> None:
        if sent < 0.8 * self.rate:
            return
        if self._capacity:
            level = self.rate / self._capacity
            growth = max((BACK_OFF - level) / 10, CAREFUL_GROWTH, level - WELL_PAST)
            self.rate *= 1 + min(growth, FASTEST_GROWTH)
        else:
            self.rate *= 1 + FIRST_GROWTH
