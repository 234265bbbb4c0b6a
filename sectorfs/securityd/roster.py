"""What the security server can tell of the services from their connections."""

from collections import defaultdict
from collections.abc import Mapping

from sectorfs.auth.credentials import lineage_of
from sectorfs.base.version import VERSION
from sectorfs.protocol.services import (
    ENDING_SECONDS,
    SERVICE_ROLES,
    EndingCertificate,
    Roster,
    ServiceState,
    ServiceStatus,
)
from sectorfs.securityd.state import SecurityState
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection

MAX_VERSION = 40  # characters


class RosterKeeper:
    """Remembers what each connection has said of its service, for as long as it lasts."""

    def __init__(self, own_name: str) -> None:
        self._own_name = own_name
        self._versions: dict[Connection, str] = {}
        self._standbys: set[Connection] = set()

    def note_version(self, connection: Connection, version: str) -> None:
        is_plain = version.isprintable() and 0 < len(version) <= MAX_VERSION
        self._versions[connection] = version if is_plain else "unknown"

    def note_standby(self, connection: Connection) -> None:
        self._standbys.add(connection)

    def forget(self, connection: Connection) -> None:
        self._versions.pop(connection, None)
        self._standbys.discard(connection)

    def roster(self, state: SecurityState, addresses: Mapping[str, str], now: float) -> Roster:
        """`addresses` are the masters', by name."""
        versions = defaultdict[int, set[str]](set)
        for connection, version in self._versions.items():
            versions[lineage_of(connection.peer.serial)].add(version)
        standbys = {lineage_of(connection.peer.serial) for connection in self._standbys}
        members = [member for member in state.members.values() if not member.revoked]
        services = []
        for member in members:
            role, name, running = member.role, member.name, ServiceState.RUNNING
            if role is Role.SECURITY and name == self._own_name:
                versions[member.lineage].add(VERSION)
            if role is Role.MASTER:
                is_standby = member.lineage in standbys
                running = ServiceState.STANDBY if is_standby else ServiceState.NOT_READY
            address = addresses.get(name, "") if role is Role.MASTER else ""
            if role in SERVICE_ROLES:
                services += [
                    ServiceStatus(role, name, running, version, address)
                    for version in sorted(versions[member.lineage])
                ] or [ServiceStatus(role, name, ServiceState.DOWN, "", address)]
        services.sort(key=lambda one: (SERVICE_ROLES.index(one.role), len(one.name), one.name))
        ending = [
            EndingCertificate(member.role, member.name, member.expires)
            for member in sorted(members, key=lambda member: member.expires)
            if member.expires < now + ENDING_SECONDS
        ]
        return Roster(services, ending)
