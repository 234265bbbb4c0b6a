"""Storing a bundle again while its first upload is stuck.

A connection can die without either end being told, and looks like a slave that is slow to sync.
The link gives up on it only after half a minute, and all of the log would wait behind that bundle.
So a second upload starts beside the first, and whichever ends first counts. A slave that is merely
slow loses nothing by that.
"""

from collections.abc import Sequence

import trio
from msgspec.structs import replace

from sectorfs.base.tasks import open_tasks
from sectorfs.client.session.upload import Upload
from sectorfs.dataplane.link import TICK_SECONDS
from sectorfs.dataplane.links import SlaveLinks
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import NewExtent, Placement

HEDGE_SECONDS = 1.0  # before the second upload; each further one waits twice as long
MOST_HEDGES = 3


class HedgedUploads:
    """Adds extents to uploads. It learns how long that takes, to spare slow slaves a second one."""

    def __init__(self, links: SlaveLinks) -> None:
        self._links = links
        self._usual_seconds = 0.0

    async def add(
        self, upload: Upload, data: memoryview | Sequence[memoryview], placement: Placement
    ) -> NewExtent:
        """As `upload.add`. It fails once every upload that it has started has."""
        stored: list[NewExtent] = []
        failures: list[SectorError] = []
        started = 1

        async def attempt(where: Placement) -> None:
            began = trio.current_time()
            try:
                stored.append(await upload.add(data, where))
                self._usual_seconds = trio.current_time() - began
            except SectorError as error:
                failures.append(error)
            if stored or len(failures) == started:
                nursery.cancel_scope.cancel()

        async def hedge() -> None:
            nonlocal started
            patience = max(HEDGE_SECONDS, 2 * self._usual_seconds)
            for number in range(MOST_HEDGES):
                await trio.sleep(patience * 2**number)
                while not (around := self._around_stalls(placement)):
                    await trio.sleep(TICK_SECONDS)
                started += 1
                nursery.start_soon(attempt, around)

        async with open_tasks() as nursery:
            nursery.start_soon(hedge)
            await attempt(placement)
        if not stored:
            raise failures[0]
        return stored[0]

    def _around_stalls(self, placement: Placement) -> Placement | None:
        """The placement with the slaves last to which no byte is moving. None if there are none."""
        links = [self._links.to(slave) for slave in placement.slaves]
        if not (stalled := [link for link in links if link.is_stalled]):
            return None
        for link in links:  # whatever cut one connection may have cut these too
            link.close_idle()
        others = [link for link in links if link not in stalled]
        return replace(placement, slaves=[link.slave for link in others + stalled])
