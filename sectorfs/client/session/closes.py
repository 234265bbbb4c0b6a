"""Closing handles in batches, for the closes that nobody waits for."""

import contextlib
import math

import trio

from sectorfs.client.session.session import CallMaster, ClientSession
from sectorfs.errors import SectorError
from sectorfs.protocol.files import MAX_CLOSES, CloseMany
from sectorfs.protocol.sessions import Handle

GATHER_SECONDS = 0.1


class CloseQueue:
    """Handles that are no longer needed, and that the master has yet to hear of."""

    def __init__(self, call: CallMaster, session: ClientSession, nursery: trio.Nursery) -> None:
        self._call = call
        self._session = session
        self._nursery = nursery
        self._handles: list[Handle] = []
        self._due: trio.Event | None = None

    def add(self, handles: list[Handle]) -> None:
        self._handles += handles
        if self._due is None and handles:
            self._due = trio.Event()
            self._nursery.start_soon(self._send_when, self._due)

    def send_soon(self) -> None:
        if self._due is not None:
            self._due.set()

    async def send(self) -> None:
        """Sends the queue now. It waits as long as the session lasts, whose end frees them too."""
        handles, self._handles = self._handles, []  # those that come meanwhile gather anew
        for first in range(0, len(handles), MAX_CLOSES):
            request = CloseMany(handles[first : first + MAX_CLOSES])
            with contextlib.suppress(SectorError):
                await self._call(request, seconds=math.inf)
            for handle in request.handles:
                self._session.forget(handle)

    async def _send_when(self, due: trio.Event) -> None:
        with trio.move_on_after(GATHER_SECONDS):
            await due.wait()
        self._due = None
        await self.send()
