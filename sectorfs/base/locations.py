"""The standard places of configs, data and credentials on a host."""

import errno
import os
from pathlib import Path

from sectorfs.errors import SectorError

SYSTEM_CONFIG_FOLDER = Path("/etc/sector")
ROOTS_LOCAL_FOLDER = Path("/var/lib/sector-local")

# The files in a credentials folder.
CA_FILE = "ca.pem"
IDENTITY_FILE = "identity.pem"  # key and certificate together, so that one rename renews both


def user_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "sector"


def user_data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "sector"


def default_local_folder() -> Path:
    """Where `sector up` keeps its cluster by default: apart from that of `sector init`."""
    if os.geteuid() == 0:
        return ROOTS_LOCAL_FOLDER
    return user_data_folder().with_name("sector-local")


def find_client_config(given: Path | None = None) -> Path:
    if given:
        return given
    if named := os.environ.get("SECTOR_CONFIG"):
        return Path(named)
    usual = [user_config_folder(), default_local_folder(), SYSTEM_CONFIG_FOLDER]
    for folder in [*usual, ROOTS_LOCAL_FOLDER]:  # any user may run jobs through root's mount
        if os.path.exists(folder / "client.toml"):
            return folder / "client.toml"
    raise SectorError(
        errno.ENOENT,
        f"there is no client.toml in {', '.join(map(str, usual))}: "
        "pass --config, set SECTOR_CONFIG, run `sector login`, or start one with `sector up`",
    )
