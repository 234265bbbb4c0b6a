"""The SRT tunnel from this program to a slave at another site.

It is set up in the background, by a rendezvous through the master, while TCP carries the first
transfers. So where UDP is blocked, nothing waits to find that out.
"""

import contextlib
import errno
import logging
import socket
from typing import Protocol

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.protocol.links import Rendezvous
from sectorfs.wire.identity import Role
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.tls import Credentials, require_role
from sectorfs.wire.tunnel import Tunnel

log = logging.getLogger(__name__)

MAX_TUNNELS = 16  # each has threads and large buffers; further slaves are reached by TCP
IDLE_SECONDS = 120.0
ARRANGE_SECONDS = 5.0
FIRST_RETRY = 2.0
SLOWEST_RETRY = 120.0


class AskMaster(Protocol):
    async def __call__(self, request: Request[Reply], /) -> Reply: ...


class TunnelKeeper:
    """Sets up the tunnel to one slave when it is wanted, and backs off after a failure."""

    def __init__(self, slave: SlaveInfo, credentials: Credentials, room: trio.Semaphore) -> None:
        self.tunnel: Tunnel | None = None
        self.trouble = ""  # why there is none
        self.settled = trio.Event()  # the latest attempt has succeeded or failed
        self.settled.set()
        self._slave = slave
        self._credentials = credentials
        self._room = room
        self._next_try = 0.0
        self._backoff = Backoff(FIRST_RETRY, SLOWEST_RETRY, factor=2)

    def want(self, nursery: trio.Nursery, ask: AskMaster, ports: tuple[int, int]) -> None:
        if self.tunnel or not self.settled.is_set() or trio.current_time() < self._next_try:
            return
        if not self._room.value:
            self.trouble = f"this program has its limit of {MAX_TUNNELS} SRT connections"
            return
        self._room.acquire_nowait()
        self.settled = trio.Event()
        nursery.start_soon(self._keep, ask, ports)

    async def _keep(self, ask: AskMaster, ports: tuple[int, int]) -> None:
        settled = self.settled
        try:
            stream = await self._rendezvous(ask, ports)
            try:
                await self._run_tunnel(Tunnel(stream, self._credentials))
            finally:
                await trio.aclose_forcefully(stream)
        except (OSError, trio.TooSlowError) as error:
            trouble = str(error) or "the master did not answer"
            if trouble != self.trouble:
                log.info("no SRT to %s: %s", self._slave.name, trouble)
            self.trouble = trouble
            self._next_try = trio.current_time() + self._backoff.next()
        finally:
            self._room.release()
            settled.set()

    async def _run_tunnel(self, tunnel: Tunnel) -> None:
        def publish() -> None:
            self.tunnel = tunnel
            self._backoff.reset()
            self.settled.set()

        require_role(await tunnel.handshake(self._slave.host), Role.SLAVE)
        try:
            if not await tunnel.run(IDLE_SECONDS, publish):
                raise SectorError(errno.ECONNRESET, "the connection broke")
        finally:
            self.tunnel = None

    async def _rendezvous(self, ask: AskMaster, ports: tuple[int, int]) -> trio.abc.Stream:
        from sectorfs.wire import srt  # most programs never leave their site

        if not srt.is_available():
            raise SectorError(errno.ENOSYS, "libsrt is not installed")
        found = await trio.socket.getaddrinfo(self._slave.host, 0, type=socket.SOCK_DGRAM)
        host = str(found[0][4][0])
        endpoint = srt.Endpoint("::" if ":" in host else "0.0.0.0", range(ports[0], ports[1] + 1))
        with contextlib.ExitStack() as undo, trio.fail_after(ARRANGE_SECONDS):
            undo.callback(endpoint.close)
            port = await ask(Rendezvous(self._slave.id, endpoint.port))
            undo.pop_all()
        return await endpoint.connect(host, port)
