"""A slave's connection to the master: registering, heartbeats, and finding the master again."""

import contextlib
import errno
import itertools
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import trio

from sectorfs.auth.revoked_masters import RevokedMasters
from sectorfs.auth.tickets import Signer
from sectorfs.base.backoff import Backoff
from sectorfs.base.reconnect import Reconnector
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.cluster import HEARTBEAT_SECONDS, MAX_EXTENT_IDS, Heartbeat, Register
from sectorfs.slave.server.orders import Orders, on_disk
from sectorfs.slave.server.service import DataService
from sectorfs.slave.volume.mark import read_mark, write_mark
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.rpc import Connection

log = logging.getLogger(__name__)

_LEAST_PAUSE = 0.05


class Membership:
    def __init__(
        self, service: DataService, orders: Orders, introduction: Register, mark_file: Path
    ) -> None:
        self._service = service
        self._orders = orders
        self._introduction = introduction
        self._mark_file = mark_file
        self._mark = read_mark(mark_file)
        self._news = trio.Event()
        self.master: Connection | None = None
        token = trio.lowlevel.current_trio_token()

        def wake() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(self._note_news, idempotent=True)

        service.store.disk.on_trouble = wake

    async def run(
        self, masters: list[str], revoked: RevokedMasters, on_registered: Callable[[], None]
    ) -> None:
        # The masters are tried in turn, and a round of all takes as long as one pause would.
        share = 1 / len(masters)
        reconnector = Reconnector(Backoff(_LEAST_PAUSE * share, longest=share, factor=1.3))
        addresses = itertools.cycle(masters)

        async def serve_master() -> None:
            address = next(addresses)
            async with revoked.connect(address, self._orders.routes) as master:
                await self._register(master)
                log.info("registered with the master at %s", address)
                on_registered()
                reconnector.worked()
                await self._stay(master)

        def note_failure(error: SectorError) -> None:
            if error.errno == errno.ESTALE:
                raise error
            if reconnector.is_news(error):
                log.info("waiting for a master: %s", error)

        await reconnector.run(serve_master, note_failure)

    async def ask(self, request: Request[Reply]) -> Reply:
        if self.master is None:
            raise Unreachable("it has yet to reach a master")
        return await self.master.call(request)

    def register_again(self) -> None:
        """Makes the master take stock of this slave's extents afresh."""
        if self.master:
            self.master.close("its catalog was recovered")

    def _note_news(self) -> None:
        self._news.set()

    async def _register(self, master: Connection) -> None:
        vitals = self._orders.vitals()
        request = msgspec.structs.replace(self._introduction, vitals=vitals, mark=self._mark)
        registered = await master.call(request)
        self._service.enrolment = (registered.slave.id, Signer(registered.key))
        self.master = master

    async def _stay(self, master: Connection) -> None:
        async with open_background() as nursery:
            nursery.start_soon(self._beat, master)
            nursery.start_soon(self._keep_mark)
            nursery.start_soon(self._service.revocations.follow, master.call)
            await master.closed.wait()

    async def _beat(self, master: Connection) -> None:
        written, lost = self._service.written, self._service.store.lost
        while True:
            self._news = trio.Event()
            pulse = await master.call(Heartbeat(self._orders.vitals(), _take(written), _take(lost)))
            self._mark, self._service.draining = pulse.mark, pulse.draining
            await trio.sleep(_LEAST_PAUSE)
            if not lost and len(written) < MAX_EXTENT_IDS:
                with trio.move_on_after(HEARTBEAT_SECONDS - _LEAST_PAUSE):
                    await self._news.wait()

    async def _keep_mark(self) -> None:
        """Apart from the heartbeats, which a slow disk must not hold up."""
        saved = b""
        while True:
            await trio.sleep(HEARTBEAT_SECONDS / 4)
            if self._mark != saved:
                with contextlib.suppress(SectorError):  # a full disk keeps the older mark
                    saved = await on_disk(self._save_mark)

    def _save_mark(self) -> bytes:
        mark = self._mark
        write_mark(self._mark_file, mark)
        return mark


def _take(queue: deque[bytes]) -> list[bytes]:
    return list({queue.popleft() for _ in range(min(len(queue), MAX_EXTENT_IDS))})
