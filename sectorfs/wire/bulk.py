"""Making bulk connections: a Unix socket on one host, and TLS over TCP between hosts.

The Unix socket is abstract, so it has no path to be too long, and exists only in the slave's own
network namespace. Anyone could bind such a name, so its address also states the running kernel
and the slave's user, and the dialler holds the listener to both.
"""

import contextlib
import functools
import os
import socket
import struct
from pathlib import Path

import trio

from sectorfs.base import linux
from sectorfs.errors import Unreachable
from sectorfs.wire.channel import BulkChannel
from sectorfs.wire.control import CONNECT_TIMEOUT
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import describe
from sectorfs.wire.tls import Credentials, peer_from, require_role

LONG_ROUND_TRIP = 0.002  # seconds; over a shorter link, nothing beats plain TCP

_TCP_INFO = struct.Struct("68xI")  # up to tcpi_rtt, in microseconds
_LOCAL_BUFFER = 4 << 20
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def listen_locally() -> tuple[socket.socket, str]:
    """A listening Unix socket, and the address that `dial_locally` takes."""
    address = f"sector/{boot_id()}/{os.geteuid()}/{os.urandom(8).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + address)
    listener.listen(socket.SOMAXCONN)
    return listener, address


def peer_uid(connected: socket.socket) -> int:
    packed = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    return int(_PEER_CREDENTIALS.unpack(packed)[1])


def local_channel(connected: socket.socket, peer: str) -> BulkChannel:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER)
    return BulkChannel(connected, peer, local=True)


def dial_locally(address: str, peer: str) -> BulkChannel | None:
    """None if the slave is not on this host and in this network namespace."""
    if not address.startswith(f"sector/{boot_id()}/"):
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        unix = undo.enter_context(socket.socket(socket.AF_UNIX))
        unix.setblocking(False)
        unix.connect("\0" + address)
        if str(peer_uid(unix)) == address.split("/")[2]:
            undo.pop_all()
            return local_channel(unix, peer)
    return None


def round_trip_of(tcp: socket.socket) -> float:
    """In seconds, as the kernel has measured it."""
    info = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return float(_TCP_INFO.unpack(info)[0] / 1e6)


def tune(tcp: socket.socket) -> None:
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, 1 << 20)
    if round_trip_of(tcp) >= LONG_ROUND_TRIP:
        # Cubic takes every lost packet for congestion, which cripples it on a long link.
        with contextlib.suppress(OSError):
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")


async def dial_tcp(host: str, port: int, credentials: Credentials, peer: str) -> BulkChannel:
    context = credentials.client_context()
    with trio.move_on_after(CONNECT_TIMEOUT):
        try:
            stream = await trio.open_tcp_stream(host, port)
            tcp = socket.socket(fileno=stream.socket.detach())
            tune(tcp)
            tls = context.wrap_socket(tcp, do_handshake_on_connect=False)
        except OSError as error:
            raise Unreachable(f"cannot reach {peer}: {describe(error)}") from error
        channel = BulkChannel(tls, peer)
        try:
            await channel.run(channel.handshake())
            require_role(peer_from(tls.getpeercert(), host), Role.SLAVE)
        except BaseException:
            channel.close()
            raise
        return channel
    raise Unreachable(f"{peer} did not answer in {CONNECT_TIMEOUT:.0f} s")
