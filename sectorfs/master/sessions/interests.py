"""Who may have what in a cache, and until when. No I/O happens here."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from sectorfs.protocol.sessions import CACHE_SECONDS

Reader = TypeVar("Reader")


class Interests(Generic[Reader]):
    """Kept in two generations, so that forgetting costs nothing and memory follows the rate."""

    def __init__(self) -> None:
        self._young: dict[Hashable, dict[Reader, float]] = {}
        self._old: dict[Hashable, dict[Reader, float]] = {}
        self._born = 0.0

    def note(self, reader: Reader, subjects: Iterable[Hashable], now: float) -> None:
        if now - self._born >= CACHE_SECONDS:
            self._old, self._young, self._born = self._young, {}, now
        until = now + CACHE_SECONDS
        for subject in subjects:
            self._young.setdefault(subject, {})[reader] = until

    def readers(self, subject: Hashable, now: float) -> dict[Reader, float]:
        return {
            reader: until
            for generation in (self._old, self._young)
            for reader, until in generation.get(subject, {}).items()
            if until > now
        }
