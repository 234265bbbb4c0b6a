"""The master's config file."""

import re
from pathlib import Path
from typing import Literal, Self

import msgspec

from sectorfs.base.config import Config
from sectorfs.base.sizes import parse_size
from sectorfs.master.meta.store.urls import is_postgres


class MasterConfig(Config, frozen=True):
    """The keys of `master.toml`. docs/configuration.md describes them."""

    listen: str
    credentials: Path
    security: str  # HOST:PORT of the security server
    database: str  # a SQLite file, or a postgresql:// URL
    accept_asynchronous_standbys: bool = False  # of PostgreSQL; a failover then loses changes
    topology: Path | None = None  # lines of an address, range or slave's name, then /site/rack
    repair_grace: float = 60.0  # seconds that a slave may be away before its data is copied
    repair_rate: str | int = "256M"  # bytes a second that one slave may be sent for repair
    session_timeout: float = 30.0  # seconds that a client may be away before its locks go
    recall_timeout: float = 30.0  # seconds that a recalled lease may go without a commit
    squash_root: bool = True  # root on a trusted host acts as nobody; never for the admin role
    root_owner: str = "0:0"  # UID:GID of the root folder, when the store is made
    wan_transport: Literal["auto", "srt", "parallel-tcp", "tcp"] = "auto"  # between sites
    wan_rate: str | int = 0  # bytes a second between any two sites; 0 is no limit
    wan_ports: tuple[int, int] = (7600, 7855)  # the first and last UDP port for SRT, on every host
    max_spec_bytes: int = 1 << 20
    max_queued_jobs: int = 1000  # for each user

    @classmethod
    def load(cls, path: Path) -> Self:
        config = super().load(path)
        if is_postgres(config.database):
            return config
        database = path.absolute().parent / Path(config.database).expanduser()
        return msgspec.structs.replace(config, database=str(database))

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]{1,10}:[0-9]{1,10}", self.root_owner):
            raise ValueError(f"root_owner is {self.root_owner!r}: write UID:GID, such as 0:0")
        for key in ("repair_rate", "wan_rate"):
            try:
                parse_size(getattr(self, key))
            except ValueError as error:
                raise ValueError(f"for the key {key!r}, {error}") from None
        if not parse_size(self.repair_rate):
            raise ValueError("repair_rate must be above 0")
        if not 0 < self.wan_ports[0] <= self.wan_ports[1] <= 65535:
            raise ValueError("wan_ports must be a first and a last port, such as [7600, 7855]")
        if "://" in self.database and not is_postgres(self.database):
            raise ValueError("database must be a file's path, or start with postgresql://")
        for key in ("session_timeout", "recall_timeout", "max_spec_bytes", "max_queued_jobs"):
            if not getattr(self, key) > 0:
                raise ValueError(f"{key} must be above 0")
