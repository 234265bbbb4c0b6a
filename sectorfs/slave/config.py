"""The slave's config file, and that of each further disk of its host."""

import re
from pathlib import Path
from typing import Self, cast

from msgspec.structs import asdict

from sectorfs.base.config import Config, read_toml
from sectorfs.base.sizes import parse_size
from sectorfs.errors import SectorError
from sectorfs.protocol.disks import check_disk_name


class SlaveConfig(Config, frozen=True):
    masters: list[str]  # HOST:PORT of the master and of its standbys
    credentials: Path
    data: Path
    security: str = ""  # HOST:PORT of the security server, which renews the certificate
    listen: str = "0.0.0.0:7502"
    advertise: str = ""  # the host that others reach it at; by default, as the master sees it
    failure_domain: str = ""  # names its host; by default, its address does
    capacity: str | int | None = None  # by default, the whole disk
    scrub_rate: str | int = "16M"  # bytes a second; 0 turns the background scrub off

    def __post_init__(self) -> None:
        if not self.masters:
            raise ValueError("the key 'masters' is empty: list the master's HOST:PORT")
        if not re.fullmatch(r"[\w.:-]{0,255}", self.failure_domain):
            raise ValueError("the key 'failure_domain' is not a host's name, such as node1")
        _check_sizes(self)

    @property
    def disk_name(self) -> str:
        """Empty for a host's first disk."""
        return ""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads slave.toml, or a disk's config together with the slave.toml that it names."""
        if not read_toml(path).keys() & {"disk", "host_config"}:
            return super().load(path)
        own = asdict(DiskConfig.load(path))
        host = asdict(super().load(own.pop("host_config")))
        if own["scrub_rate"] is None:
            del own["scrub_rate"]
        return cast(Self, _FurtherSlaveConfig(**host | own))


class DiskConfig(Config, frozen=True):
    """The keys of disks/NAME.toml. What concerns the whole host stays in slave.toml."""

    disk: str
    host_config: Path
    data: Path
    listen: str
    capacity: str | int | None = None
    scrub_rate: str | int | None = None  # by default, as in slave.toml

    def __post_init__(self) -> None:
        try:
            check_disk_name(self.disk)
        except SectorError as error:
            raise ValueError(f"for the key 'disk', {error}") from None
        _check_sizes(self)


class _FurtherSlaveConfig(SlaveConfig, frozen=True):
    """A disk's keys, laid over those of slave.toml."""

    disk: str = ""

    @property
    def disk_name(self) -> str:
        return self.disk


def _check_sizes(config: SlaveConfig | DiskConfig) -> None:
    for key in ("capacity", "scrub_rate"):
        try:
            parse_size(0 if (size := getattr(config, key)) is None else size)
        except ValueError as error:
            raise ValueError(f"for the key {key!r}, {error}") from None
