"""How long to wait before trying something again. No I/O happens here."""

from dataclasses import dataclass

_MOST_STEPS = 64  # more would only risk overflowing a float


@dataclass(slots=True)
class Backoff:
    """Pauses, in seconds, that grow with each try up to a limit.

    The defaults suit waiting for a service that is restarting.
    """

    first: float = 0.05
    longest: float = 1.0
    factor: float = 1.5
    tries: int = 0

    def after(self, tries: int) -> float:
        """The pause that follows `tries` earlier ones, for callers that keep their own count."""
        return min(self.first * self.factor ** min(tries, _MOST_STEPS), self.longest)

    def next(self) -> float:
        self.tries += 1
        return self.after(self.tries - 1)

    def reset(self) -> None:
        self.tries = 0
