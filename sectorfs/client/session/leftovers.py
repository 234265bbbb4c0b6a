"""Handles and leases that are done with. Nobody waits for them, so they go in batches."""

import contextlib
from typing import TYPE_CHECKING

import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.filling import MAX_LET_GO, LetGo
from sectorfs.protocol.sessions import Handle

if TYPE_CHECKING:
    from sectorfs.client.session.client import Client

GATHER_SECONDS = 0.1


class Leftovers:
    def __init__(self, client: "Client", nursery: trio.Nursery) -> None:
        self._client = client
        self._nursery = nursery
        self._handles: list[Handle] = []
        self._leases: list[int] = []
        self._due: trio.Event | None = None

    def add(self, handles: list[Handle], leases: list[int]) -> None:
        self._handles += handles
        self._leases += leases
        if self._due is None and (handles or leases):
            self._due = trio.Event()
            self._nursery.start_soon(self._send_when, self._due)

    def hurry(self) -> None:
        if self._due is not None:
            self._due.set()

    async def send(self) -> None:
        """Waits for the master as long as the session lasts, which ends them all."""
        while self._handles or self._leases:
            request = LetGo(self._handles[:MAX_LET_GO], self._leases[:MAX_LET_GO])
            del self._handles[:MAX_LET_GO], self._leases[:MAX_LET_GO]
            with contextlib.suppress(SectorError):
                await self._client.call(request, seconds=float("inf"))
            for handle in request.handles:
                self._client.forget(handle)

    async def _send_when(self, due: trio.Event) -> None:
        with trio.move_on_after(GATHER_SECONDS):
            await due.wait()
        self._due = None
        await self.send()
