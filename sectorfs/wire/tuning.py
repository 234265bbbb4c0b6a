"""The kernel's settings that long links need, and which of them this host lacks."""

import contextlib
import enum
import functools
import socket
import time

SOCKET_BUFFER = 4 << 20
RECHECK_SECONDS = 10


class Sysctl(enum.StrEnum):
    """A kernel setting that limits the speed of a long link."""

    RECEIVE_BUFFER = "net.core.rmem_max"
    SEND_BUFFER = "net.core.wmem_max"
    BBR = "net.ipv4.tcp_allowed_congestion_control"


def untuned() -> tuple[Sysctl, ...]:
    """The settings that hold this program back. Cheap enough for every heartbeat."""
    return _untuned_in(int(time.monotonic() // RECHECK_SECONDS))


@functools.lru_cache(1)
def _untuned_in(period: int) -> tuple[Sysctl, ...]:
    # It asks sockets, since a container on an older kernel cannot read all of these in /proc.
    found = []
    with contextlib.suppress(OSError), socket.socket() as probe:
        for sysctl, option in (
            (Sysctl.RECEIVE_BUFFER, socket.SO_RCVBUF),
            (Sysctl.SEND_BUFFER, socket.SO_SNDBUF),
        ):
            probe.setsockopt(socket.SOL_SOCKET, option, SOCKET_BUFFER)
            if probe.getsockopt(socket.SOL_SOCKET, option) < 2 * SOCKET_BUFFER:  # Linux doubles it
                found.append(sysctl)
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        except OSError:
            found.append(Sysctl.BBR)
    return tuple(found)
