"""Storing a file's new extents, on other slaves when the ones that were named fail."""

import errno
import math

import trio

from sectorfs.client.session.client import Client
from sectorfs.client.session.grants import SharedGrant
from sectorfs.client.session.session import FIRST_RETRY, SLOWEST_RETRY
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import NewExtent, Place, Placement
from sectorfs.protocol.sessions import Caller

PLACEMENT_SECONDS = 10.0
FULL_SECONDS = 3.0  # how long to wait for room: a deleted file's space takes a moment to return
MOST_BUFFERS = 64  # more than these are small, and quicker joined than sent one by one


class Uploader:
    def __init__(self, client: Client, ino: int) -> None:
        self._client = client
        self._ino = ino
        self._placement: Placement | None = None
        self._placed = -math.inf

    def use(self, placement: Placement | None) -> None:
        self._placement = placement
        self._placed = trio.current_time()

    async def upload(
        self, caller: Caller, buffers: list[memoryview]
    ) -> tuple[NewExtent, SharedGrant]:
        """The caller releases the grant, once the extent is committed or given up."""
        if len(buffers) > MOST_BUFFERS:
            buffers = [memoryview(b"".join(buffers))]
        first_failure = math.inf
        pause = FIRST_RETRY
        while True:
            began = trio.current_time()
            try:
                return await self._try_once(caller, buffers)
            except SectorError as error:
                self._placement = None
                first_failure = min(first_failure, began)
                full = error.errno == errno.ENOSPC
                patience = FULL_SECONDS if full else self._client.config.deadline
                if trio.current_time() > first_failure + patience:
                    raise
            await trio.sleep(pause)
            pause = min(2 * pause, SLOWEST_RETRY)

    async def _try_once(
        self, caller: Caller, buffers: list[memoryview]
    ) -> tuple[NewExtent, SharedGrant]:
        placement = self._placement
        if placement is None or trio.current_time() > self._placed + PLACEMENT_SECONDS:
            placement = await self._client.call(Place(caller, self._ino))
            self.use(placement)
        grant = await self._client.grants.acquire()
        try:
            extent = await self._client.extents.write(buffers, placement, await grant.signed())
        except BaseException:
            grant.release(wasted=True)
            raise
        return extent, grant
