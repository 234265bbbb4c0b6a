"""Revocation at slaves and SPE hosts, which have no policy and learn of it from the master."""

import errno
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from sectorfs.auth.credentials import lineage_of
from sectorfs.auth.guard import ConnectionGuard
from sectorfs.auth.revoked_masters import RevokedMasters
from sectorfs.errors import SectorError
from sectorfs.protocol.security import Revoked, WatchRevoked
from sectorfs.wire.identity import Peer
from sectorfs.wire.rpc import Connection

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


class Revocations:
    """The revoked certificates as the master last listed them, applied to incoming connections."""

    def __init__(self) -> None:
        self._lineages: frozenset[int] = frozenset()
        self.masters: RevokedMasters | None = None  # a revoked one would leave itself out
        self._guard = ConnectionGuard(self.check, lambda peer, why: log.warning("refused: %s", why))

    async def run_connection(self, connection: Connection) -> None:
        """Runs a connection until it ends, or its peer is revoked."""
        await self._guard.run_connection(connection)

    def check(self, peer: Peer) -> None:
        """Safe in any thread."""
        if lineage_of(peer.serial) in self._lineages:
            raise SectorError(errno.EACCES, f"the certificate of {peer} is revoked")
        if self.masters:
            self.masters.check(peer)

    async def follow(self, ask_master: Callable[[WatchRevoked], Awaitable[Revoked]]) -> NoReturn:
        version = -1
        while True:
            try:
                revoked = await ask_master(WatchRevoked(version))
            except SectorError:
                await trio.sleep(RETRY_SECONDS)
                continue
            version, self._lineages = revoked.version, frozenset(revoked.lineages)
            self._guard.review()
