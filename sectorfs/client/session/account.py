"""The ids of the account that a client acts as. An admin may change its groups at any time."""

import math

import trio

from sectorfs.client.session.client import Client
from sectorfs.protocol.groups import GetAccountIds
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller


class AccountIds:
    """Asks the master when needed, and trusts its answer for as long as any other."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._ids: Caller | None = None
        self._asked = -math.inf

    async def current(self) -> Caller | None:
        """None if the client is a trusted host."""
        now = trio.current_time()
        if self._client.welcome.account and now > self._asked + CACHE_SECONDS:
            self._ids, self._asked = await self._client.call(GetAccountIds()), now
        return self._ids
