"""The slave's side of SRT tunnels, which the master arranges."""

import contextlib
import errno
import logging
import socket
from typing import TYPE_CHECKING

import trio

from sectorfs.dataplane.tunnels import IDLE_SECONDS
from sectorfs.errors import SectorError
from sectorfs.protocol.links import Meet
from sectorfs.slave.server.listener import BulkListener
from sectorfs.wire.channel import BulkChannel
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import Credentials
from sectorfs.wire.tunnel import Tunnel

if TYPE_CHECKING:
    from sectorfs.wire.srt import Endpoint

log = logging.getLogger(__name__)

MAX_TUNNELS = 64


class RendezvousServer:
    """Opens an SRT tunnel when the master asks, and hands its connections to the listener."""

    def __init__(
        self, host: str, listener: BulkListener, credentials: Credentials, nursery: trio.Nursery
    ) -> None:
        self._host = host
        self._listener = listener
        self._credentials = credentials
        self._nursery = nursery
        self._tunnels = 0

    async def meet(self, order: Meet, _: Connection) -> int:
        from sectorfs.wire import srt  # a cluster at one site never needs it

        if not srt.is_available():
            raise SectorError(errno.ENOSYS, "libsrt is not installed on the slave")
        if self._tunnels >= MAX_TUNNELS:
            raise SectorError(errno.EMFILE, f"the slave has its limit of {MAX_TUNNELS} tunnels")
        try:
            endpoint = srt.Endpoint(self._host, range(order.ports[0], order.ports[1] + 1))
        except OSError as error:
            raise SectorError(errno.EADDRINUSE, str(error.strerror)) from error
        self._tunnels += 1
        self._nursery.start_soon(self._attend, endpoint, order)
        return endpoint.port

    async def _attend(self, endpoint: "Endpoint", order: Meet) -> None:
        def accept(lane: socket.socket) -> None:
            self._listener.admit(lane, order.host, lambda: (BulkChannel(lane, order.host), peer))

        try:
            async with contextlib.AsyncExitStack() as stack:
                stream = await endpoint.connect(order.host, order.port)
                stack.push_async_callback(trio.aclose_forcefully, stream)
                tunnel = Tunnel(stream, self._credentials, accept)
                peer = await tunnel.handshake(order.host)
                await tunnel.run(2 * IDLE_SECONDS)
        except OSError as error:
            log.info("no SRT with %s: %s", order.host, error)
        finally:
            self._tunnels -= 1
