"""Finds the rate at which to send, from what arrives and how late. No I/O and no clock.

The rate grows while the link carries all that is sent with no queue. When it does not, the rate
drops to a little under what arrived. Light loss is a long link's nature, and is ignored.
"""

from collections import deque
from dataclasses import dataclass

FIRST_RATE = 5e6  # bytes a second
LOWEST_RATE = 64e3
KEEPING_UP = 0.88  # the least share of what was sent that must arrive
QUEUE_SECONDS = 0.015
BACK_OFF = 0.92
DEEPEST_CUT = 0.25
FIRST_GROWTH = 0.4  # of the rate in each round, until the link first pushes back
GROWTH_STEP = 0.004  # after that, each clear round grows it by this much more than the last
FASTEST_GROWTH = 0.25
# Flows that fill any queue, as cubic does, would push one that yields to delay down to nothing.
SHARE_KEPT = 0.45
FORGETTING = 1e-5  # seconds added to the shortest round trip each round, as routes change


@dataclass(frozen=True, slots=True)
class Round:
    """About one round trip's traffic. Rates are bytes a second."""

    sent: float
    arrived: float  # as the receiver reports it, so a round late
    round_trip: float


class Governor:
    def __init__(self) -> None:
        self.rate = FIRST_RATE
        self._sent: deque[float] = deque([0.0], maxlen=3)
        self._shortest_round_trip = float("inf")
        self._previous_queue = 0.0
        self._capacity = 0.0  # what arrived when the link last pushed back, after a clear spell
        self._clear_rounds = 0

    def observe(self, seen: Round) -> None:
        self._shortest_round_trip = min(self._shortest_round_trip + FORGETTING, seen.round_trip)
        queue = seen.round_trip - self._shortest_round_trip
        growing = queue > self._previous_queue
        self._previous_queue = queue
        self._sent.append(seen.sent)
        steady = min(self._sent)
        busy = steady > self.rate / 4  # or too little was sent to say anything about the rate
        if busy and seen.arrived < KEEPING_UP * steady:
            self._cut_to(BACK_OFF * seen.arrived, seen.arrived)
        elif queue <= QUEUE_SECONDS:
            self._grow(seen.sent)
        elif busy and growing:
            self._cut_to(max(BACK_OFF * seen.arrived, SHARE_KEPT * self._capacity), seen.arrived)

    def pause(self) -> None:
        """There has been nothing to send, so earlier rounds say nothing about the next."""
        self._sent.append(0.0)

    def _cut_to(self, rate: float, arrived: float) -> None:
        self.rate = max(min(rate, self.rate), DEEPEST_CUT * self.rate, LOWEST_RATE)
        if self._clear_rounds or not self._capacity:
            self._capacity = max(arrived, self.rate)
        self._clear_rounds = 0
        self.pause()  # the next rounds' news is from before the cut

    def _grow(self, sent: float) -> None:
        if sent > 0.8 * self.rate:
            self._clear_rounds += 1
            gently = min(GROWTH_STEP * self._clear_rounds, FASTEST_GROWTH)
            self.rate *= 1 + (gently if self._capacity else FIRST_GROWTH)
