"""The names of a host's slaves, one for each disk.

They all show the host's one certificate, so it is renewed and revoked for all of them at once. The
slave of slave.toml has the certificate's name, and each further one is HOST:DISK. No certificate's
name has a colon, so a host cannot take another's slave's name.
"""

import errno
import re

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.extents import SlaveInfo

MAX_DISKS = 100  # of one host, besides its first
FIRST_DISK = "first"  # to a command, HOST is all of its disks, and HOST:first that of slave.toml


def slave_name(host: str, disk: str) -> str:
    return f"{host}:{disk}" if disk else host


def host_name(slave: str) -> str:
    return slave.partition(":")[0]


def check_disk_name(disk: str) -> None:
    if disk == FIRST_DISK or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,31}", disk):
        raise SectorError(
            errno.EINVAL,
            f"{quoted(disk[:80])} cannot name a disk: use up to 32 letters, digits, '_', '.' and "
            f"'-', starting with a letter or digit, and not the word {FIRST_DISK!r}",
        )


def is_beside(slave: SlaveInfo, name: str, failure_domain: str) -> bool:
    """Whether it is on the same host as the slave of that name and failure domain."""
    if failure_domain and slave.failure_domain == failure_domain:
        return True
    return host_name(slave.name) == host_name(name)
