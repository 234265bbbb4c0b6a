"""Sharing a session's grant among its writers.

Until a grant closes, the master keeps the uncommitted extents under it, and a tombstone for each
deleted one. So a grant is retired when a write under it is abandoned, and also when it is idle or
old. A retired grant takes no new writers, and is closed when its last writer releases it.
"""

import contextlib
import math
import time

import trio

from sectorfs.client.session.session import CallMaster, ClientSession
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import CloseGrant, Grant, OpenGrant, RenewGrant

RENEW_AFTER = 120.0  # seconds; well within a signature's life
IDLE_SECONDS = 5.0
LONGEST_USE_SECONDS = 60.0  # seconds


class SharedGrant:
    """A grant, with a count of the writers that use it."""

    def __init__(self, grants: "GrantPool", grant: Grant) -> None:
        self.writers = 0
        self.retired = False
        self.used = trio.current_time()
        self._grants = grants
        self._grant = grant
        self._signed = time.time()

    async def signed(self) -> Grant:
        """The grant, with a signature fresh enough for a write."""
        if abs(time.time() - self._signed) > RENEW_AFTER:
            self._grant = await self._grants.call(RenewGrant(self._grant.id))
            self._signed = time.time()
        return self._grant

    def release(self, *, wasted: bool = False) -> None:
        """`wasted` says that something written, or tried, will never be committed."""
        self.writers -= 1
        self.used = trio.current_time()
        self.retired |= wasted
        if self.retired and not self.writers:
            self._grants.close_soon(self._grant)

    def retire(self) -> None:
        if not self.retired and not self.writers:
            self._grants.close_soon(self._grant)
        self.retired = True


class GrantPool:
    """Hands the current grant to writers, and opens another when that one is retired."""

    def __init__(
        self,
        call: CallMaster,
        session: ClientSession,
        nursery: trio.Nursery,
        job_owner: int | None = None,
    ) -> None:
        self.call = call
        self._request = OpenGrant(job_owner)
        self._session = session
        self._nursery = nursery
        self._current: SharedGrant | None = None
        self._opening = trio.Lock()
        session.on_lost.append(self._forget)

    async def acquire(self) -> SharedGrant:
        """The caller releases it once all that it wrote under it is committed or given up."""
        while self._current is None or self._current.retired:
            async with self._opening:
                if self._current is None or self._current.retired:
                    self._current = SharedGrant(self, await self.call(self._request))
                    self._nursery.start_soon(self._retire_in_time, self._current)
        self._current.writers += 1
        return self._current

    def close(self) -> None:
        """Ends the pool. Its grant is closed once the last writer has released it."""
        self._session.on_lost.remove(self._forget)
        if self._current:
            self._current.retire()

    def close_soon(self, grant: Grant) -> None:
        self._nursery.start_soon(self._close, grant)

    async def _retire_in_time(self, shared: SharedGrant) -> None:
        latest = trio.current_time() + LONGEST_USE_SECONDS
        while not shared.retired:
            await trio.sleep(IDLE_SECONDS)
            now = trio.current_time()
            if now >= latest or (not shared.writers and now >= shared.used + IDLE_SECONDS):
                shared.retire()

    async def _close(self, grant: Grant) -> None:
        with contextlib.suppress(SectorError):  # it closes with the session in any case
            await self.call(CloseGrant(grant.id), seconds=math.inf)

    def _forget(self) -> None:
        self._current = None
