"""The loop with which every service keeps a connection to another."""

from collections.abc import Awaitable, Callable

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.errors import SectorError


class Reconnector:
    """Connects again whenever a connection ends or cannot be made, backing off in between."""

    def __init__(self, backoff: Backoff | None = None) -> None:
        self.failures = 0  # since a connection last worked
        self._backoff = backoff or Backoff()
        self._reported: set[str] = set()

    async def run(
        self,
        use_connection: Callable[[], Awaitable[object]],
        on_failure: Callable[[SectorError], object],
        wanted: Callable[[], object] = lambda: True,
    ) -> None:
        """`use_connection` makes one connection, and returns or raises when it ends.

        The loop ends when `on_failure` raises, or the connection is no longer `wanted`.
        """
        while wanted():
            try:
                await use_connection()
            except SectorError as error:
                self.failures += 1
                on_failure(error)
            await trio.sleep(self._backoff.next())

    def worked(self) -> None:
        """Notes that a connection has proved useful, so that its successor is tried at once."""
        self.failures = 0
        self._backoff.reset()
        self._reported.clear()

    def is_news(self, error: SectorError) -> bool:
        """True once for each error of an outage, so that the log does not fill with repeats."""
        news = str(error) not in self._reported
        self._reported.add(str(error))
        return news
