"""Applies the access rules to open connections, so that a revoked peer is dropped at once."""

from collections.abc import Callable

from sectorfs.errors import SectorError
from sectorfs.wire.identity import Peer
from sectorfs.wire.rpc import Connection


class ConnectionGuard:
    """Runs connections for as long as their peers are admitted.

    `admit` raises for a peer that is not, and `refused` is then told why. Call `review` when the
    rules change.
    """

    def __init__(self, admit: Callable[[Peer], None], refused: Callable[[Peer, str], None]) -> None:
        self.connections: set[Connection] = set()
        self._admit = admit
        self._refused = refused

    async def run_connection(self, connection: Connection) -> None:
        self._check(connection.peer)
        self.connections.add(connection)
        try:
            await connection.run()
        finally:
            self.connections.remove(connection)

    def review(self) -> None:
        for connection in self.connections:
            try:
                self._check(connection.peer)
            except SectorError as refusal:
                connection.close(str(refusal))

    def _check(self, peer: Peer) -> None:
        try:
            self._admit(peer)
        except SectorError as refusal:
            self._refused(peer, str(refusal))
            raise
