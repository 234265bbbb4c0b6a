"""Accepting bulk connections, within limits, and giving each its thread."""

import contextlib
import errno
import logging
import socket
import threading
from collections import Counter
from collections.abc import Callable

import trio

from sectorfs.errors import SectorError
from sectorfs.slave.server.service import DataService, refuse
from sectorfs.wire.bulk import local_channel, peer_uid, tune
from sectorfs.wire.channel import BulkChannel
from sectorfs.wire.control import CONNECT_TIMEOUT
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.tls import Credentials, peer_from

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
MAX_CONNECTIONS_PER_SOURCE = 512  # a host, or a user of this host
_REFUSING_AT_ONCE = 16  # connections past the limit that are told why; any more are just closed

Handshake = Callable[[], tuple[BulkChannel, Peer]]


class BulkListener:
    """Accepts TCP, Unix and tunnelled connections, and serves each in a thread of its own."""

    def __init__(self, service: DataService, credentials: Credentials) -> None:
        self._service = service
        self._credentials = credentials
        self._lock = threading.Lock()
        self._open_from: Counter[str] = Counter()

    async def serve(self, listener: trio.socket.SocketType) -> None:
        while True:
            try:
                accepted, address = await listener.accept()
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await trio.sleep(0.1)
                continue
            connected = socket.socket(fileno=accepted.detach())
            if connected.family == socket.AF_UNIX:
                self._admit_local(connected)
            else:
                self._admit_tcp(connected, address[0])

    def _admit_local(self, unix: socket.socket) -> None:
        peer = Peer(Role.ANONYMOUS, f"uid {peer_uid(unix)}", host="this host")
        self.admit(unix, peer.name, lambda: (local_channel(unix, str(peer)), peer))

    def _admit_tcp(self, tcp: socket.socket, host: str) -> None:
        def handshake() -> tuple[BulkChannel, Peer]:
            tune(tcp)
            context = self._credentials.server_context()
            tls = context.wrap_socket(tcp, server_side=True, do_handshake_on_connect=False)
            channel = BulkChannel(tls, host)
            try:
                channel.block(channel.handshake(), CONNECT_TIMEOUT)
                return channel, peer_from(tls.getpeercert(), host)
            except BaseException:
                channel.close()
                raise

        self.admit(tcp, host, handshake)

    def admit(self, connected: socket.socket, source: str, handshake: Handshake) -> None:
        """`handshake` runs in the connection's thread."""
        with self._lock:
            excess = 1 + max(
                self._open_from[source] - MAX_CONNECTIONS_PER_SOURCE,
                self._open_from.total() - MAX_CONNECTIONS,
            )
            self._open_from[source] += 1
        if excess <= _REFUSING_AT_ONCE:
            arguments = (connected, source, handshake, excess > 0)
            with contextlib.suppress(RuntimeError):  # the system has no thread to spare
                threading.Thread(target=self._attend, args=arguments, daemon=True).start()
                return
        self._leave(connected, source)

    def _attend(
        self, connected: socket.socket, source: str, handshake: Handshake, over_limit: bool
    ) -> None:
        try:
            channel, peer = handshake()
            with contextlib.closing(channel):
                if over_limit:
                    _refuse_over_limit(channel)
                else:
                    self._service.attend(channel, peer)
        except OSError as error:
            log.info("no connection with %s: %s", source, error)
        except Exception:
            log.exception("a request from %s met a bug", source)
        finally:
            self._leave(connected, source)

    def _leave(self, connected: socket.socket, source: str) -> None:
        connected.close()
        with self._lock:
            self._open_from -= Counter([source])


def _refuse_over_limit(channel: BulkChannel) -> None:
    reason = (
        f"over the limit of {MAX_CONNECTIONS_PER_SOURCE} connections from one host or user, "
        f"or {MAX_CONNECTIONS} in all"
    )
    channel.block(channel.receive_frame(), 1)
    channel.block(refuse(channel, SectorError(errno.EMFILE, reason)), 1)
