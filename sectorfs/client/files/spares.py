"""Spares: empty files that the master has opened in advance, and that have no name yet.

A create in a leased folder takes one, and so needs no round trip.
"""

from dataclasses import dataclass, field

import trio

from sectorfs.client.session.client import Client
from sectorfs.protocol.files import Opened
from sectorfs.protocol.leased_folders import MAX_SPARES, OpenSpares
from sectorfs.protocol.sessions import Caller

LONGEST_AGE_SECONDS = 3.0  # an older spare's placement may be out of date


@dataclass(slots=True)
class _UserSpares:
    fetched: float = 0.0
    next_count: int = 1
    spares: list[Opened] = field(default_factory=list)


class SparePool:
    """Keeps spares for each user, and fetches more at a time the faster they are used."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._by_user: dict[Caller, _UserSpares] = {}
        client.session.on_lost.append(self._by_user.clear)

    def __bool__(self) -> bool:
        return bool(self._by_user)

    async def ensure(self, caller: Caller, folder: int) -> None:
        """Returns once the caller has a spare to `take`."""
        while not (own := self._by_user.setdefault(caller, _UserSpares())).spares:
            count, own.next_count = own.next_count, min(2 * own.next_count, MAX_SPARES)
            own.fetched = trio.current_time()
            spares = await self._client.call(OpenSpares(caller, folder, count))
            self._by_user.setdefault(caller, own).spares += reversed(spares)

    def take(self, caller: Caller) -> Opened:
        return self._by_user[caller].spares.pop()

    def close_old(self) -> None:
        for caller, own in list(self._by_user.items()):
            if trio.current_time() > own.fetched + LONGEST_AGE_SECONDS:
                del self._by_user[caller]
                self._client.releases.add([spare.handle for spare in own.spares], [])
                own.spares.clear()
