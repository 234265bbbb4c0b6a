"""Avoiding revoked masters. Such a master cannot be trusted to report its own revocation.

The list comes from the security server, and from the other masters. It is stored beside the
credentials, so it still applies while that server is down, and nothing waits long for an answer.
"""

import contextlib
import errno
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import NoReturn

import msgspec
import trio

from sectorfs.auth.credentials import lineage_of, write_for_owner
from sectorfs.auth.guard import ConnectionGuard
from sectorfs.base.backoff import Backoff
from sectorfs.base.reconnect import Reconnector
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.security import WatchRevoked
from sectorfs.wire.control import connect, dial
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

LIST_FILE = "revoked-masters.json"
ASKING_SECONDS = 2.0  # how long a starting program waits for the security server's answer
SLOWEST_RETRY = 2.0


class RevokedMasters:
    """The list of revoked masters, and the way to connect to a master that is not on it."""

    def __init__(self, credentials: Credentials) -> None:
        self.asked = trio.Event()  # the security server has answered, or has had its chance
        self._credentials = credentials
        self._file = credentials.folder / LIST_FILE
        self.lineages = _read(self._file)
        self._guard = ConnectionGuard(self.check, lambda peer, why: log.warning("%s", why))

    def check(self, peer: Peer) -> None:
        """Safe in any thread. Raises Unreachable, so that callers wait for another master."""
        if lineage_of(peer.serial) in self.lineages:
            raise Unreachable(f"the certificate of the {peer} is revoked, so it is not used")

    def add(self, lineages: Iterable[int]) -> None:
        self._keep(self.lineages.union(lineages))

    @contextlib.asynccontextmanager
    async def connect(
        self, address: str, routes: Routes | None = None
    ) -> AsyncIterator[Connection]:
        """A running connection to a master, which ends if that master is revoked."""
        connection = await dial(address, self._credentials, Role.MASTER, routes)
        try:
            await self.asked.wait()
            self.check(connection.peer)
        except BaseException:
            connection.close()
            await connection.run()  # only closes its socket
            raise
        async with open_background() as nursery:
            nursery.start_soon(self._guard.run_connection, connection)
            nursery.start_soon(self._listen_to_master, connection)
            yield connection

    async def follow(self, security: str) -> None:
        """Runs until cancelled, if there is an address. Raises if we are a revoked master."""
        async with open_background() as nursery:
            nursery.start_soon(self._stop_waiting, ASKING_SECONDS if security else 0)
            await (self._keep_asking(security) if security else self.asked.wait())

    async def _stop_waiting(self, seconds: float) -> None:
        await trio.sleep(seconds)
        self.asked.set()

    async def _keep_asking(self, security: str) -> None:
        reconnector = Reconnector(Backoff(longest=SLOWEST_RETRY))

        def replace(lineages: Iterable[int]) -> None:
            """Replaces the list, so that a dishonest master's claims about others do not last."""
            reconnector.worked()
            self._keep(frozenset(lineages))
            self.asked.set()

        async def watch() -> None:
            async with connect(security, self._credentials, Role.SECURITY) as server:
                await _watch(server, replace)

        def note_failure(error: SectorError) -> None:
            if error.errno == errno.EKEYREVOKED:
                raise error
            log.debug("cannot ask which masters are revoked: %s", error)
            self.asked.set()

        await reconnector.run(watch, note_failure)

    async def _listen_to_master(self, master: Connection) -> None:
        with contextlib.suppress(SectorError):  # the connection's user hears of it too
            await _watch(master, self.add)

    def _keep(self, lineages: frozenset[int]) -> None:
        if lineages == self.lineages:
            return
        self.lineages = lineages
        self._guard.review()
        try:
            write_for_owner(self._file, msgspec.json.encode(sorted(lineages)), 0o644)
        except OSError as error:
            log.warning("cannot keep the list of revoked masters in %s: %s", self._file, error)


async def _watch(source: Connection, learn: Callable[[list[int]], None]) -> NoReturn:
    version = -1
    while True:
        revoked = await source.call(WatchRevoked(version))
        version = revoked.version
        learn(revoked.masters)


def _read(file: Path) -> frozenset[int]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=frozenset[int])
    except FileNotFoundError:
        return frozenset()
    except (OSError, msgspec.DecodeError) as error:
        log.warning("cannot read the list of revoked masters in %s: %s", file, error)
        return frozenset()
