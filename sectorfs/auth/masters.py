"""Finding the master that serves, at any known address, and never using a revoked one."""

import contextlib
import errno
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from sectorfs.auth.address_book import HEAD_START, AddressBook, as_one_error, hang_up
from sectorfs.auth.credentials import lineage_of
from sectorfs.auth.revoked_masters import RevokedMasters
from sectorfs.base.backoff import Backoff
from sectorfs.base.reconnect import Reconnector
from sectorfs.base.tasks import open_background, open_tasks
from sectorfs.base.version import VERSION
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.addresses import AddressList, WatchAddresses
from sectorfs.protocol.security import WatchRevoked
from sectorfs.wire.control import dial
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

ASKING_SECONDS = 2.0  # how long a starting program waits for the security server's answer
SLOWEST_RETRY = 2.0


class MasterFinder:
    """Connects to masters, and learns from the cluster where they are and which are revoked."""

    def __init__(self, credentials: Credentials, addresses: AddressBook) -> None:
        self.addresses = addresses
        self.revoked = RevokedMasters(credentials)
        self.asked = trio.Event()  # the security server has answered, or has had its chance
        self._credentials = credentials
        self._hears_security = False
        self._connected: set[int] = set()  # lineages
        self._serving: Connection | None = None
        self._failures: dict[str, SectorError] = {}  # the latest at each address, in this outage
        self._has_failed = trio.Event()

    async def follow(self) -> None:
        """Runs until cancelled, if there is a security server. Raises in a revoked master."""
        if not self.addresses.security():
            self.asked.set()
            return
        async with open_background() as nursery:
            nursery.start_soon(self._stop_waiting)
            await self._keep_asking()

    async def keep_connected(
        self,
        routes: Routes,
        greet: Callable[[Connection], Awaitable[object]],
        use: Callable[[Connection, str], Awaitable[object]],
        on_failure: Callable[[SectorError], object],
    ) -> None:
        """Runs until cancelled, or until `on_failure` raises.

        `greet` makes the first calls, which only a serving master answers. `use` then gets the
        connection and its address, until it ends. Only one master serves at a time, so all
        addresses are tried at once: a frozen master delays nobody.
        """
        tried: set[str] = set()

        async def keep_trying(address: str) -> None:
            reconnector = Reconnector()

            async def attempt() -> None:
                while serving := self._live():
                    await serving.closed.wait()
                    reconnector.worked()
                if address in self.addresses.masters():
                    async with self.connect(address, routes) as connection:
                        await greet(connection)
                        self._settle_on(connection)
                        reconnector.worked()
                        await use(connection, address)

            def note_failure(error: SectorError) -> None:
                if not self._live():
                    on_failure(self._failed_at(address, error))

            if address not in (self.addresses.preferred_masters() or [address]):
                with trio.move_on_after(HEAD_START):  # which spares most commands a handshake
                    await self._has_failed.wait()
            await reconnector.run(
                attempt, note_failure, lambda: address in self.addresses.masters()
            )
            tried.remove(address)

        async with open_tasks() as nursery:
            while True:
                for address in self.addresses.masters():
                    if address not in tried:
                        tried.add(address)
                        nursery.start_soon(keep_trying, address)
                await self.addresses.changed.wait()

    @contextlib.asynccontextmanager
    async def connect(
        self, address: str, routes: Routes | None = None
    ) -> AsyncIterator[Connection]:
        """A running connection to a master, which ends if that master is revoked."""
        started = trio.current_time()
        connection = await self._dial(address, routes)
        lineage = lineage_of(connection.peer.serial)
        try:
            patience = max(HEAD_START, 2 * (trio.current_time() - started))
            has_better_address = await self._is_at_preferred(address, lineage, patience)
            await self.asked.wait()
            self.revoked.check(connection.peer)
            if has_better_address or lineage in self._connected:
                raise Unreachable(f"the master at {address} is being tried at another address")
        except BaseException:
            await hang_up(connection)
            raise
        self._connected.add(lineage)
        try:
            async with open_background() as nursery:
                nursery.start_soon(self.revoked.guard.run_connection, connection)
                nursery.start_soon(self._listen_to_master, connection)
                nursery.start_soon(_watch_addresses, connection, self._learn_from_master)
                yield connection
        finally:
            self._connected.remove(lineage)

    async def _dial(self, address: str, routes: Routes | None) -> Connection:
        self._credentials.client_context()  # trouble with our own is final, at any address
        try:
            return await dial(address, self._credentials, Role.MASTER, routes)
        except Unreachable:
            raise
        except SectorError as error:
            # A stranger may have taken over an old address. That must not fail our calls.
            await self.asked.wait()
            if len(self.addresses.masters()) > 1:
                raise Unreachable(str(error)) from error
            raise

    async def _is_at_preferred(self, address: str, lineage: int, patience: float) -> bool:
        """Whether the master at a learned address also answers at one that the config names.

        The route decides at which address the master sees this host, and lists its slave.
        """
        preferred, found = self.addresses.preferred_masters(), False

        async def probe(other: str) -> None:
            nonlocal found
            with contextlib.suppress(SectorError):
                connection = await dial(other, self._credentials, Role.MASTER)
                found |= lineage_of(connection.peer.serial) == lineage
                await hang_up(connection)

        if address not in preferred:
            with trio.move_on_after(patience):
                async with open_tasks() as nursery:
                    for other in preferred:
                        nursery.start_soon(probe, other)
        return found

    def _live(self) -> Connection | None:
        return None if self._serving is None or self._serving.closed.is_set() else self._serving

    def _settle_on(self, connection: Connection) -> None:
        if earlier := self._live():
            earlier.close("another master has answered")
        self._serving = connection
        self._failures.clear()

    def _failed_at(self, address: str, error: SectorError) -> SectorError:
        """Returns the trouble at all addresses, as one error."""
        self._has_failed.set()
        self.addresses.reread()
        latest = self._failures | {address: error}
        self._failures = {at: latest[at] for at in self.addresses.masters() if at in latest}
        return as_one_error(list(self._failures.values()) or [error])

    async def _stop_waiting(self) -> None:
        await trio.sleep(ASKING_SECONDS)
        self.asked.set()

    async def _keep_asking(self) -> None:
        reconnector = Reconnector(Backoff(longest=SLOWEST_RETRY))

        async def watch() -> None:
            async with (
                self.addresses.connect_security(self._credentials) as (server, address),
                open_background() as nursery,
            ):
                has_addresses = trio.Event()

                def learn(cluster: AddressList) -> None:
                    self._hears_security = True
                    self.addresses.learn_from_security(cluster, address)
                    has_addresses.set()

                async def watch_addresses() -> None:
                    await _watch_addresses(server, learn)
                    has_addresses.set()

                nursery.start_soon(watch_addresses)
                version = -1
                while True:
                    revoked = await server.call(WatchRevoked(version, VERSION))
                    version = revoked.version
                    self.revoked.replace(revoked.masters)
                    reconnector.worked()
                    await has_addresses.wait()
                    self.asked.set()

        def note_failure(error: SectorError) -> None:
            if error.errno == errno.EKEYREVOKED:
                raise error
            log.debug("cannot ask the security server about the masters: %s", error)
            self._hears_security = False
            self.asked.set()

        await reconnector.run(watch, note_failure)

    async def _listen_to_master(self, master: Connection) -> None:
        version = -1
        with contextlib.suppress(SectorError):  # the connection's user hears of it too
            while True:
                revoked = await master.call(WatchRevoked(version))
                version = revoked.version
                self.revoked.add(revoked.masters)

    def _learn_from_master(self, cluster: AddressList) -> None:
        if not self._hears_security:
            self.addresses.learn_from_master(cluster)


async def _watch_addresses(source: Connection, learn: Callable[[AddressList], None]) -> None:
    """Returns when a call fails, which leaves the addresses as they are."""
    version = -1
    with contextlib.suppress(SectorError):
        while True:
            cluster = await source.call(WatchAddresses(version))
            version = cluster.version
            learn(cluster)
