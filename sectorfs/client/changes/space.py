"""Where the log's bytes go, and how many of them may wait to be stored."""

import contextlib
import errno
import functools
import math
from dataclasses import dataclass

import trio

from sectorfs.client.changes.hedging import HedgedUploads
from sectorfs.client.session.client import Client
from sectorfs.client.session.upload import Upload
from sectorfs.errors import SectorError
from sectorfs.protocol.changes import RESERVATION_SECONDS, Reservation, ReserveSpace, SpaceWanted
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.protocol.extents import NewExtent, Placement
from sectorfs.protocol.sessions import Caller

WANTED_BYTES = 24 << 20
USE_SECONDS = RESERVATION_SECONDS / 2  # so that what is written under it is stored before it ends
REFUSAL_SECONDS = 1.0
PLACEMENT_SECONDS = 0.05  # for which small batches go to the same slaves
ASK_SECONDS = 3.0  # the master has a writer wait while slaves are down, which would stall the log
MOST_BUFFERS = 16  # more than these are quicker joined than sent one by one


@dataclass(eq=False, slots=True)
class BundleSpace:
    """The reservation and the placement for one user's files under one policy."""

    wanted: SpaceWanted
    reserved: int = 0
    unstored: int = 0  # bytes in the log
    placement: Placement | None = None
    asked: float = -math.inf

    def has_room(self, size: int) -> bool:
        is_fresh = trio.current_time() < self.asked + USE_SECONDS
        return is_fresh and self.unstored + size <= self.reserved

    def needs_renewal(self) -> bool:
        """A reservation shrinks with every batch. A placement alone serves for several."""
        return bool(self.wanted.size) or trio.current_time() > self.asked + PLACEMENT_SECONDS

    def doubt(self) -> None:
        """Has the master asked again, so that the next try may be sent to other slaves."""
        self.asked = -math.inf

    def renew(self, reservation: Reservation | None, asked: float) -> None:
        """Takes the master's answer to a request for space, which is None if it refused.

        After a refusal the placement stays, for what was written under the old reservation.
        """
        self.asked, self.reserved = asked, reservation.size if reservation else 0
        if reservation or not self.wanted.size:
            self.placement = reservation.placement if reservation else None


class BundleSpaces:
    """Reserves space, and stores bundles in it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._hedged = HedgedUploads(client.extents.links)
        self._spaces: dict[SpaceWanted, BundleSpace] = {}

    def of(self, caller: Caller, policy_root: int, write_back: bool) -> BundleSpace:
        """A call that waits for its batch hears of a lack of room itself, so it reserves none."""
        wanted = SpaceWanted(caller, policy_root, WANTED_BYTES * write_back)
        return self._spaces.setdefault(wanted, BundleSpace(wanted))

    def forget(self) -> None:
        """Drops every reservation. Once no lease is left, a folder's policy may change."""
        self._spaces.clear()

    async def reserve(self, space: BundleSpace) -> None:
        """Renews the reservation, unless the master has only just said what it can give."""
        if trio.current_time() > space.asked + REFUSAL_SECONDS:
            with contextlib.suppress(SectorError):  # the ordinary way of writing will report it
                await self._ask(space)

    async def store(
        self, space: BundleSpace, buffers: list[memoryview], upload: Upload
    ) -> list[NewExtent]:
        """Stores the buffers end to end. It does not try again after a failure."""
        if len(buffers) > MOST_BUFFERS:
            buffers = [memoryview(b"".join(buffers))]
        if not space.placement or trio.current_time() > space.asked + USE_SECONDS:
            try:
                await self._ask(space)
            except SectorError:
                if not space.placement:
                    raise
        placement = space.placement
        assert placement
        if not space.wanted.size:  # the log leaves such a bundle out if it is slow
            return [await upload.add(buffers, placement)]
        add = functools.partial(self._hedged.add, upload)
        try:
            return [await add(buffers, placement)]
        except SectorError as error:
            if error.errno != errno.ENOSPC:
                raise
        # Only small extents may use the slaves' reserve, in which the reservation lies.
        data = memoryview(b"".join(buffers))
        starts = range(0, len(data), SMALL_EXTENT)
        return [await add(data[at : at + SMALL_EXTENT], placement) for at in starts]

    async def _ask(self, space: BundleSpace) -> None:
        asked = trio.current_time()
        try:
            space.renew(
                await self._client.call(ReserveSpace(space.wanted), seconds=ASK_SECONDS), asked
            )
        except SectorError:
            space.renew(None, asked)
            raise
