"""Free ports on loopback, for services that will open them a moment later."""

import contextlib
import errno
import random
import socket
import weakref

from sectorfs.errors import SectorError

LOOPBACK = "127.0.0.1"
PORTS = range(20000, 32000)  # below those that the kernel hands to outgoing connections


class Ports:
    """Chooses free ports, and reserves them against other instances for as long as it exists."""

    def __init__(self) -> None:
        self._claims = contextlib.ExitStack()
        weakref.finalize(self, self._claims.close)

    def choose(self, *earlier: int) -> list[int]:
        """Keeps each earlier port that is still free. Any other, or 0, gets a new port."""
        kept = [port if port and _is_free(port) else 0 for port in earlier]
        for port in filter(None, kept):
            self._claim(port)
        return [port or self._new() for port in kept]

    def _new(self) -> int:
        for port in random.SystemRandom().sample(PORTS, len(PORTS)):
            if self._claim(port) and _is_free(port):
                return port
        raise SectorError(errno.EADDRINUSE, f"no port from {PORTS[0]} to {PORTS[-1]} is free")

    def _claim(self, port: int) -> bool:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0sector-port-{port}")  # an abstract name, which ends with its process
        except OSError:
            claim.close()
            return False
        self._claims.enter_context(claim)
        return True


def _is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True
