"""Fetching a new extent from the slave that its writer has sent it to."""

import errno
import threading

import trio

from sectorfs.dataplane.extents import ExtentIO
from sectorfs.errors import SectorError
from sectorfs.protocol.cluster import ListSlaves
from sectorfs.protocol.extents import Layout, SlaveInfo, Slice, Ticket

FETCHES_AT_ONCE = 2
LIST_SECONDS = 30.0


class Relay:
    """Reads an extent from another slave, so that its writer need send it only once.

    The writer names the source by id only, so it cannot point this slave at any other host.
    """

    def __init__(self, io: ExtentIO) -> None:
        self.turn = threading.Semaphore(FETCHES_AT_ONCE)  # held for as long as the bytes are
        self._io = io
        self._token = trio.lowlevel.current_trio_token()
        self._slaves: list[SlaveInfo] = []
        self._listed = -LIST_SECONDS

    def fetch(self, source: int, extent: bytes, ticket: Ticket) -> memoryview:
        """Blocks, and so must be called in a connection's thread."""
        whole = Slice(0, ticket.end, extent, 0, (source,), ticket)
        try:
            return trio.from_thread.run(self._read, whole, trio_token=self._token)
        except (SectorError, trio.RunFinishedError, trio.Cancelled) as error:
            raise SectorError(errno.EIO, f"cannot fetch it from a neighbour: {error}") from error

    async def _read(self, whole: Slice) -> memoryview:
        ask = self._io.links.ask
        if ask and trio.current_time() > self._listed + LIST_SECONDS:
            self._slaves = [status.info for status in await ask(ListSlaves())]
            self._listed = trio.current_time()
        return await self._io.read(Layout(0, whole.length, [whole], self._slaves), 0, whole.length)
