"""The SPE hosts that are connected."""

import errno

from msgspec.structs import replace

from sectorfs.base.events import WatchedVersion
from sectorfs.errors import SectorError
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.sessions import Announce, Service, Services, WatchServices
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import require_role


class SpeHosts:
    """Lists the SPE hosts that have announced themselves, for sphered to watch."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._hosts: dict[Connection, Service] = {}
        self._listed: list[Service] = []
        self._watched = WatchedVersion()

    def add_routes(self, dispatcher: SessionDispatcher) -> None:
        dispatcher.routes.add(Announce, self.announce)
        dispatcher.add_waiting(WatchServices, self.watch)

    async def announce(self, request: Announce, connection: Connection) -> None:
        peer = connection.peer
        require_role(peer, Role.SPE)
        if not 0 < request.port < 65536:
            raise SectorError(errno.EINVAL, f"{request.port} is not a port")
        # A host that has restarted replaces itself before its old connection is seen to be dead.
        self._hosts = {link: host for link, host in self._hosts.items() if host.name != peer.name}
        self._hosts[connection] = Service(peer.name, peer.host, request.port, request.slave, "")
        self._relist()

    def disconnected(self, connection: Connection) -> None:
        if self._hosts.pop(connection, None):
            self._relist()

    async def watch(self, request: WatchServices, session: SessionState) -> Services:
        require_role(session.peer, Role.SPHERED, Role.ADMIN)
        self._relist()  # the topology may have changed
        await self._watched.wait_past(request.version)
        return Services(self._watched.version, self._listed)

    def _relist(self) -> None:
        listed = sorted(map(self._located, self._hosts.values()), key=lambda host: host.name)
        if listed != self._listed:
            self._listed = listed
            self._watched.advance()

    def _located(self, host: Service) -> Service:
        if slave := self._replicas.slave_beside(host.slave):
            return replace(host, location=slave.location, failure_domain=slave.failure_domain)
        return replace(host, location=self._replicas.location(host.host))
