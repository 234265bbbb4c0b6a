"""A slave's connection to the master: registering, heartbeats, and finding the master again."""

import contextlib
import errno
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.masters import MasterFinder
from sectorfs.auth.tickets import Signer
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.cluster import (
    HEARTBEAT_SECONDS,
    MAX_EXTENT_IDS,
    Heartbeat,
    ListSlaves,
    Register,
    SlaveStatus,
)
from sectorfs.slave.config import SlaveConfig
from sectorfs.slave.server.orders import Orders, on_disk
from sectorfs.slave.server.service import DataService
from sectorfs.slave.volume.watermark import read_watermark, write_watermark
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

_LEAST_PAUSE = 0.05
_ASKING_SECONDS = 10.0


class Membership:
    """Stays registered with whichever master is serving, and sends it heartbeats."""

    def __init__(
        self, service: DataService, orders: Orders, request: Register, watermark_file: Path
    ) -> None:
        self._service = service
        self._orders = orders
        self._request = request
        self._watermark_file = watermark_file
        self._watermark = read_watermark(watermark_file)
        self._wake = trio.Event()
        self.master: Connection | None = None
        token = trio.lowlevel.current_trio_token()

        def wake() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(self._wake_heartbeat, idempotent=True)

        service.store.disk.on_trouble = wake

    async def run(self, masters: MasterFinder, on_registered: Callable[[], None]) -> None:
        reported: set[str] = set()  # in this outage

        async def serve_master(master: Connection, address: str) -> None:
            log.info("registered with the master at %s", address)
            on_registered()
            reported.clear()
            await self._run_while_connected(master)

        def note_failure(error: SectorError) -> None:
            if error.errno == errno.ESTALE:
                raise error
            if str(error) not in reported:
                reported.add(str(error))
                log.info("waiting for a master: %s", error)

        routes = self._orders.routes
        await masters.keep_connected(routes, self._register, serve_master, note_failure)

    async def ask(self, request: Request[Reply]) -> Reply:
        if self.master is None:
            raise Unreachable("it has yet to reach a master")
        return await self.master.call(request)

    def register_again(self) -> None:
        """Drops the connection, so that the master takes a new inventory of this slave."""
        if self.master:
            self.master.close("its catalog was recovered")

    def _wake_heartbeat(self) -> None:
        self._wake.set()

    async def _register(self, master: Connection) -> None:
        vitals = self._orders.vitals()
        request = msgspec.structs.replace(self._request, vitals=vitals, watermark=self._watermark)
        registered = await master.call(request)
        self._service.registration = (registered.slave.id, Signer(registered.key))
        self.master = master

    async def _run_while_connected(self, master: Connection) -> None:
        async with open_background() as nursery:
            nursery.start_soon(self._send_heartbeats, master)
            nursery.start_soon(self._keep_saving_watermark)
            nursery.start_soon(self._service.revocations.follow, master.call)
            await master.closed.wait()

    async def _send_heartbeats(self, master: Connection) -> None:
        written, lost = self._service.written, self._service.store.lost
        while True:
            self._wake = trio.Event()
            pulse = await master.call(Heartbeat(self._orders.vitals(), _take(written), _take(lost)))
            self._watermark, self._service.draining = pulse.watermark, pulse.draining
            await trio.sleep(_LEAST_PAUSE)
            if not lost and len(written) < MAX_EXTENT_IDS:
                with trio.move_on_after(HEARTBEAT_SECONDS - _LEAST_PAUSE):
                    await self._wake.wait()

    async def _keep_saving_watermark(self) -> None:
        """Runs apart from the heartbeats, so that a slow disk cannot hold them up."""
        saved = b""
        while True:
            await trio.sleep(HEARTBEAT_SECONDS / 4)
            if self._watermark != saved:
                with contextlib.suppress(SectorError):  # a full disk keeps the older one
                    saved = await on_disk(self._save_watermark)

    def _save_watermark(self) -> bytes:
        watermark = self._watermark
        write_watermark(self._watermark_file, watermark)
        return watermark


async def list_slaves(config: SlaveConfig) -> list[SlaveStatus]:
    """Asks whichever master answers soon, without registering."""
    masters = MasterFinder(Credentials(config.credentials), AddressBook.of(config))
    answers: list[list[SlaveStatus]] = []
    why = "it timed out"

    async def ask(master: Connection) -> None:
        answers.append(await master.call(ListSlaves()))

    async def stop(master: Connection, address: str) -> None:
        asking.cancel()

    def note_failure(error: SectorError) -> None:
        nonlocal why
        why = str(error)

    with trio.move_on_after(_ASKING_SECONDS) as asking:
        async with open_background() as nursery:
            nursery.start_soon(masters.follow)
            await masters.keep_connected(Routes(), ask, stop, note_failure)
    if not answers:
        raise Unreachable(f"no master has answered this host's slave: {why}")
    return answers[0]


def _take(queue: deque[bytes]) -> list[bytes]:
    return list({queue.popleft() for _ in range(min(len(queue), MAX_EXTENT_IDS))})
