"""The master's config file."""

import re
from pathlib import Path

from sectorfs.config import Config
from sectorfs.sizes import parse_size


class MasterConfig(Config, frozen=True):
    listen: str
    credentials: Path
    security: str  # HOST:PORT of the security server
    database: str  # a SQLite file, or a postgresql:// URL
    topology: Path | None = None  # lines of an address, range or slave's name, then /site/rack
    repair_grace: float = 60.0  # seconds that a slave may be away before its data is copied
    repair_rate: str | int = "256M"  # bytes a second that one slave may be sent for repair
    session_timeout: float = 30.0  # seconds that a client may be away before its locks go
    recall_timeout: float = 30.0  # seconds that a recalled lease may go without a commit
    squash_root: bool = True  # root on a trusted host acts as nobody; never for the admin role
    root_owner: str = "0:0"  # UID:GID of the root folder, when the store is made
    max_spec_bytes: int = 1 << 20
    max_queued_jobs: int = 1000  # for each user

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]{1,10}:[0-9]{1,10}", self.root_owner):
            raise ValueError(f"root_owner is {self.root_owner!r}: write UID:GID, such as 0:0")
        if not parse_size(self.repair_rate):
            raise ValueError("repair_rate must be above 0")
        for key in ("session_timeout", "recall_timeout", "max_spec_bytes", "max_queued_jobs"):
            if not getattr(self, key) > 0:
                raise ValueError(f"{key} must be above 0")
