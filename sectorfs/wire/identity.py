"""Who is at the other end of a connection, as its certificate states."""

import enum
from dataclasses import dataclass


class Role(enum.StrEnum):
    """What a certificate's holder is, which decides the requests that it may send."""

    SECURITY = "security"
    MASTER = "master"
    SLAVE = "slave"
    SPE = "spe"
    SPHERED = "sphered"
    DASK = "dask"  # Dask's workers: may show tickets to slaves, and nothing else
    ADMIN = "admin"  # a trusted host that may also steer the cluster
    HOST = "host"  # trusted to name its local users
    ACCOUNT = "account"  # acts as one account, whatever user it names
    ANONYMOUS = "anonymous"  # showed no certificate

    @property
    def noun(self) -> str:
        return {Role.SECURITY: "security server", Role.SPE: "SPE host"}.get(self, self.value)


@dataclass(frozen=True, slots=True)
class Peer:
    """The other end of a connection."""

    role: Role
    name: str = ""
    serial: int = 0  # of its certificate, for revocation
    host: str = ""  # the IP address that the connection came from or went to

    def __str__(self) -> str:
        return f"{self.role} {self.name!r} at {self.host}"
