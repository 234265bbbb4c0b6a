"""The services, versions and certificates in `sector status`, and the warnings about them."""

import contextlib
import time
from collections.abc import Iterator

import trio
from msgspec.structs import replace

from sectorfs.base.sizes import counted
from sectorfs.base.version import VERSION
from sectorfs.errors import SectorError
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.sessions import USER_ROLES
from sectorfs.protocol.services import GetRoster, Roster, ServiceState, ServiceStatus
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import require_role

ANSWER_SECONDS = 2.0  # for the security server
MOST_NAMED = 8  # certificates, in a warning each


class RosterService:
    """Answers GetRoster, with what the security server says and what this master knows."""

    def __init__(self, authority: Authority, name: str, address: str) -> None:
        self._authority = authority
        self._own = ServiceStatus(Role.MASTER, name, ServiceState.ACTIVE, VERSION, address)

    async def answer(self, _: GetRoster, connection: Connection) -> Roster:
        require_role(connection.peer, *USER_ROLES)
        return await self.current()

    async def current(self) -> Roster:
        found = Roster([], [], is_whole=False)
        with trio.move_on_after(ANSWER_SECONDS), contextlib.suppress(SectorError):
            if server := self._authority.security_server:
                found = await server.call(GetRoster())
        own, others = self._own, []
        for service in found.services:
            if (service.role, service.name) == (own.role, own.name):
                own = replace(own, address=service.address or own.address)
            else:
                others.append(service)
        roster = replace(found, services=[own, *others])
        return replace(roster, warnings=list(roster_warnings(roster, time.time())))


def roster_warnings(roster: Roster, now: float) -> Iterator[str]:
    for service in roster.services:
        if service.state is ServiceState.NOT_READY:
            yield f"the master {service.name} runs, but could not take over. Its log says why"
        elif service.role is Role.MASTER and service.state is ServiceState.DOWN:
            yield (
                f"the master {service.name} is down, so it could not take over. Start it, or "
                f"run `sector cert revoke {service.name} --role master` if it is gone"
            )
    if len(versions := {service.version for service in roster.services} - {""}) > 1:
        yield (
            f"the services run different versions: {', '.join(sorted(versions))}. "
            "Upgrade every host, and restart its services"
        )
    for each in roster.ending[:MOST_NAMED]:
        whose = f"the certificate of the {each.role.noun} {each.name}"
        revoking = f"`sector cert revoke {each.name} --role {each.role}`"
        if each.expires <= now:
            yield f"{whose} has expired. Give it a new one, or run {revoking} if it is gone"
        else:
            days = int((each.expires - now) / 86400)
            yield (
                f"{whose} expires in {counted(days, 'day') if days else 'less than a day'}. It is "
                f"renewed when it is used: start it, or run {revoking} if it is gone"
            )
    if (more := len(roster.ending) - MOST_NAMED) > 0:
        yield f"{more} more of the certificates end soon: see `sector cert list`"
