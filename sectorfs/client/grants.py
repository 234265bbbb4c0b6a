"""Sharing a session's grant among its writers.

The master deletes uncommitted extents only when their grant closes. So a grant under which a
write was abandoned takes no new writers, and is closed when its last writer lets go.
"""

import contextlib
import time
from typing import TYPE_CHECKING

import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.extents import CloseGrant, Grant, OpenGrant, RenewGrant

if TYPE_CHECKING:
    from sectorfs.client.client import Client

RENEW_AFTER = 120.0  # seconds; well within a signature's life


class SharedGrant:
    def __init__(self, grants: "Grants", grant: Grant) -> None:
        self.writers = 0
        self.wasteful = False
        self._grants = grants
        self._grant = grant
        self._signed = time.time()

    async def signed(self) -> Grant:
        """The grant, with a signature fresh enough for a write."""
        if abs(time.time() - self._signed) > RENEW_AFTER:
            self._grant = await self._grants.client.call(RenewGrant(self._grant.id))
            self._signed = time.time()
        return self._grant

    def release(self, *, wasted: bool = False) -> None:
        """`wasted` says that something written, or tried, will never be committed."""
        self.writers -= 1
        self.wasteful |= wasted
        if self.wasteful and not self.writers:
            self._grants.close_soon(self._grant)


class Grants:
    def __init__(self, client: "Client", nursery: trio.Nursery) -> None:
        self.client = client
        self._nursery = nursery
        self._current: SharedGrant | None = None
        self._opening = trio.Lock()
        client.session.on_lost.append(self._forget)

    async def acquire(self) -> SharedGrant:
        """Release it once all that was written under it is committed or given up."""
        while self._current is None or self._current.wasteful:
            async with self._opening:
                if self._current is None or self._current.wasteful:
                    self._current = SharedGrant(self, await self.client.call(OpenGrant()))
        self._current.writers += 1
        return self._current

    def close_soon(self, grant: Grant) -> None:
        self._nursery.start_soon(self._close, grant)

    async def _close(self, grant: Grant) -> None:
        with contextlib.suppress(SectorError):  # it closes with the session in any case
            await self.client.call(CloseGrant(grant.id))

    def _forget(self) -> None:
        self._current = None
