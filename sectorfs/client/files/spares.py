"""A stock of spares for each user, which grows with the rate at which they are used."""

from dataclasses import dataclass, field

import trio

from sectorfs.client.session.client import Client
from sectorfs.protocol.files import Opened
from sectorfs.protocol.filling import MAX_SPARES, OpenSpares
from sectorfs.protocol.sessions import Caller

SHELF_SECONDS = 3.0  # a spare's placement grows old


@dataclass(slots=True)
class _Stock:
    ordered: float = 0.0
    next_order: int = 1
    spares: list[Opened] = field(default_factory=list)


class Spares:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._stocks: dict[Caller, _Stock] = {}
        client.session.on_lost.append(self._stocks.clear)

    def __bool__(self) -> bool:
        return bool(self._stocks)

    async def ensure(self, caller: Caller, folder: int) -> None:
        """Returns with one to take."""
        while not (stock := self._stocks.setdefault(caller, _Stock())).spares:
            count, stock.next_order = stock.next_order, min(2 * stock.next_order, MAX_SPARES)
            stock.ordered = trio.current_time()
            spares = await self._client.call(OpenSpares(caller, folder, count))
            self._stocks.setdefault(caller, stock).spares += reversed(spares)

    def take(self, caller: Caller) -> Opened:
        return self._stocks[caller].spares.pop()

    def close_old(self) -> None:
        for caller, stock in list(self._stocks.items()):
            if trio.current_time() > stock.ordered + SHELF_SECONDS:
                del self._stocks[caller]
                self._client.leftovers.add([spare.handle for spare in stock.spares], [])
                stock.spares.clear()
