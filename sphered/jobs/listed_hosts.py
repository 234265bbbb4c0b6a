"""Finding and dialling the SPE hosts that the master lists."""

import logging
from typing import NoReturn

import trio

from sectorfs.base.addresses import join_address
from sectorfs.base.backoff import Backoff
from sectorfs.base.reconnect import Reconnector
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.sessions import Service, WatchServices
from sectorfs.wire.control import connect
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import Credentials
from sphered.jobs.hosts import ASK_AFTER, HostPool

log = logging.getLogger(__name__)

UNLISTED_SECONDS = 10.0  # a restarted master lists nobody at first
REDIAL_AFTER = 0.5


class ListedHostPool(HostPool):
    """The cluster's own SPE hosts. It stays connected to each one that the master lists."""

    def __init__(self, client: Client, nursery: trio.Nursery) -> None:
        super().__init__(nursery)
        self._client = client
        self._credentials = Credentials(client.config.credentials)
        self._undialled: set[str] = set()
        self._listed: dict[str, Service] | None = None
        nursery.start_soon(self._follow_hosts)

    def _is_settled(self, waited: float) -> bool:
        return self._listed is not None and (not self._undialled or waited > 1)

    async def _follow_hosts(self) -> NoReturn:
        dialled: set[str] = set()

        async def dial(name: str) -> None:
            await self._keep_connected(name)
            dialled.remove(name)

        version = -1
        while True:
            try:
                news = await self._client.call(WatchServices(version), seconds=FOREVER)
            except SectorError as error:
                log.warning("cannot list the SPE hosts: %s", error)
                await trio.sleep(1)
                continue
            version, self._listed = news.version, {host.name: host for host in news.spe_hosts}
            for name in self._listed.keys() - dialled:
                dialled.add(name)
                self._undialled.add(name)
                self._nursery.start_soon(dial, name)

    def _service(self, name: str) -> Service | None:
        return (self._listed or {}).get(name)

    async def _keep_connected(self, name: str) -> None:
        """Returns when the master no longer lists the host."""
        reconnector = Reconnector(Backoff(REDIAL_AFTER, REDIAL_AFTER))

        async def use_host() -> None:
            if service := self._service(name):
                await self._use_connection(service, reconnector)

        def note_failure(error: SectorError) -> None:
            self._undialled.discard(name)
            if reconnector.is_news(error):
                log.warning("no use of %s: %s", name, error)

        await reconnector.run(use_host, note_failure, wanted=lambda: self._service(name))
        self._undialled.discard(name)
        self._refusals.pop(name, None)

    async def _use_connection(self, service: Service, reconnector: Reconnector) -> NoReturn:
        name, address = service.name, join_address(service.host, service.port)
        async with connect(address, self._credentials, Role.SPE, self._routes) as connection:
            if connection.peer.name != name:
                raise Unreachable(f"{connection.peer} answers at its address")
            async with self._using_host(connection, name, service.slave, service.location) as host:
                host.node.failure_domain = service.failure_domain
                self._undialled.discard(name)
                reconnector.worked()
                unlisted = 0.0
                while unlisted < UNLISTED_SECONDS:
                    await self._ping_if_quiet(host)
                    if listed := self._service(name):
                        host.node.location, unlisted = listed.location, 0.0
                        host.node.failure_domain = listed.failure_domain
                    else:
                        unlisted += ASK_AFTER
        raise Unreachable("the master no longer lists it")
