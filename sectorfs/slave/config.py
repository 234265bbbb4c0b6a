"""The slave's config file."""

import re
from pathlib import Path

from sectorfs.base.config import Config
from sectorfs.base.sizes import parse_size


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
        for key in ("capacity", "scrub_rate"):
            try:
                parse_size(0 if (size := getattr(self, key)) is None else size)
            except ValueError as error:
                raise ValueError(f"for the key {key!r}, {error}") from None
