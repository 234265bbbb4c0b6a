"""The configs and credentials of one host of a real cluster.

Configs are plain tables here, since some are for programs that this package may not import.
"""

import errno
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from sectorfs.auth.credentials import write_for_owner
from sectorfs.base.addresses import join_address
from sectorfs.errors import SectorError
from sectorfs.securityd.ca import reissue_credentials
from sectorfs.wire.identity import Role

PORTS = {Role.SECURITY: 7500, Role.MASTER: 7501, Role.SLAVE: 7502, Role.SPE: 7503}
FIRST_HOST_ROLES = (Role.SECURITY, Role.MASTER, Role.SPHERED, Role.ADMIN)
SERVICES = (Role.SECURITY, Role.MASTER, Role.SLAVE, Role.SPE, Role.SPHERED)
METRICS_PORTS = {role: 7510 + number for number, role in enumerate(SERVICES)}
MOUNT_METRICS_PORT = 7515
_TOPOLOGY = b"# An address, a range or a slave's name, then its place:\n# 10.1.0.0/24 /site/rack\n"


@dataclass(frozen=True)
class HostLayout:
    """Where a host's configs, credentials and data go, and the writing of its first configs."""

    configs: Path
    data: Path
    mount: Path  # where hosts mount the cluster
    listen: str  # the address that services bind
    ports: dict[Role, int]
    metrics: str  # the address on which daemons answer Prometheus

    def config(self, role: Role) -> Path:
        return self.configs / f"{role if role in SERVICES else 'client'}.toml"

    def credentials(self, role: Role) -> Path:
        return self.data / "credentials" / role

    def store(self, role: Role) -> Path:
        return self.data / role

    def prepare(self) -> None:
        """Fails now, rather than once a token is spent."""
        for folder in (self.configs, self.data, self.data / "credentials"):
            try:
                folder.mkdir(0o755, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise SectorError(
                    errno.EACCES,
                    f"cannot write in {folder}: {error.strerror}; "
                    "use sudo, or choose others with --config-dir and --data-dir",
                ) from error

    def write_first_host(self, name: str, address: str) -> None:
        """Everything but the security server's data, which must be there already."""
        security = join_address(address, self.ports[Role.SECURITY])
        masters = [join_address(address, self.ports[Role.MASTER])]
        for role in FIRST_HOST_ROLES:
            reissue_credentials(self.store(Role.SECURITY), role, name, self.credentials(role))
            self.write_config(role, name, security, masters)

    def write_config(
        self, role: Role, name: str, security: str, masters: list[str], database: str = ""
    ) -> None:
        """A config that exists is kept, with whatever the admin has changed in it."""
        table: dict[str, object] = {"credentials": str(self.credentials(role))}
        if role in self.ports:
            table["listen"] = join_address(self.listen, self.ports[role])
        if role is not Role.SECURITY:
            table["security"] = security
        if role is not Role.MASTER:
            table["masters"] = masters
        table["metrics"] = join_address(self.metrics, METRICS_PORTS.get(role, MOUNT_METRICS_PORT))
        match role:
            case Role.SECURITY | Role.SLAVE:
                table["data"] = str(self.store(role))
            case Role.SPE:
                table |= {"data": str(self.store(role)), "slave": name}
            case Role.MASTER:
                topology = self.configs / "topology"
                _write_new(topology, _TOPOLOGY, 0o644)
                table |= {
                    "database": database or str(self.store(role) / "metadata.db"),
                    "topology": str(topology),
                    "root_owner": f"{os.getuid()}:{os.getgid()}",
                }
            case Role.SPHERED:
                table["mount_points"] = [str(self.mount)]
            case _:
                table["mount"] = str(self.mount)
        mode = 0o600 if role is Role.MASTER else 0o644  # a database's URL may hold a password
        _write_new(self.config(role), tomli_w.dumps(table).encode(), mode)


def _write_new(path: Path, content: bytes, mode: int) -> None:
    if not path.exists():
        write_for_owner(path, content, mode)
