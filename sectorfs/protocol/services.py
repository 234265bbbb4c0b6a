"""Which services run, in which version, and whose certificates are about to end.

Every service keeps a connection to the security server, a standby master too. So the master asks
that server, and passes the answer on.
"""

import enum

from sectorfs.protocol.cluster import ClusterStatus
from sectorfs.protocol.links import LinkStatus
from sectorfs.wire.identity import Role
from sectorfs.wire.messages import Message, Request

SERVICE_ROLES = (Role.MASTER, Role.SECURITY, Role.SLAVE, Role.SPE, Role.SPHERED)
ENDING_SECONDS = 14 * 86400  # a certificate that is being renewed has far longer
STATUS_FILE = ".status"  # in `.cluster`, but not listed: a packed MountedStatus


class ServiceState(enum.StrEnum):
    ACTIVE = "active"  # the master that serves
    STANDBY = "standby"  # a master that could take over
    NOT_READY = "not ready"  # a master that runs, but has not reached the database
    RUNNING = "running"  # any other service
    DOWN = "down"  # the security server does not hear it


class ServiceStatus(Message, frozen=True):
    """One service. A host that runs it several times, in different versions, has one for each."""

    role: Role
    name: str
    state: ServiceState
    version: str = ""
    address: str = ""  # of a master


class EndingCertificate(Message, frozen=True):
    role: Role
    name: str
    expires: int


class Roster(Message, frozen=True):
    """The services that have joined and are not revoked."""

    services: list[ServiceStatus]
    ending: list[EndingCertificate]  # of any member, within ENDING_SECONDS; the soonest first
    warnings: list[str] = []  # the master adds them
    is_whole: bool = True  # or else the security server did not answer the master


class GetRoster(Request[Roster], frozen=True):
    """From a client to the master, or from the master to the security server."""


class StatusReport(Message, frozen=True):
    """All that `sector status` shows."""

    cluster: ClusterStatus
    links: list[LinkStatus]
    roster: Roster


class MountedStatus(Message, frozen=True):
    """The status as a mount passes it on, to a user who may not read the host's credentials."""

    masters: list[str]  # in the mount's config, which tells its cluster
    report: StatusReport | None
    failure: str = ""  # why there is no report
