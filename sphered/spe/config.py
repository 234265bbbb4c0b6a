"""An SPE host's config file."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from sectorfs.base.config import Config
from sectorfs.base.sizes import parse_size

Positive = Annotated[int, msgspec.Meta(gt=0)]
MEMORY_OF_HOST = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class SpeConfig(Config, frozen=True):
    """The keys of an SPE host's config file, which docs/configuration.md describes."""

    masters: list[str]
    credentials: Path
    data: Path  # for scratch space and cached attachments
    slave: str  # the name of the slave that it runs beside
    security: str = ""
    listen: str = "0.0.0.0:0"
    slots: Positive = len(os.sched_getaffinity(0))

    # The limits of one segment.
    memory: str | int = "2G"
    max_memory: str | int = max(MEMORY_OF_HOST // 2, 2 << 30)  # that a spec may ask for
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 24 * 3600.0  # seconds, if a spec sets none
    max_timeout: Annotated[float, msgspec.Meta(gt=0)] = 30 * 24 * 3600.0
    processes: Positive = 512  # threads count too
    scratch: str | int = "32G"

    object_memory: str | int = MEMORY_OF_HOST // 8  # for the in-memory objects of all users
    file_cache: str | int = "8G"
    read_cache: str | int = "32G"  # for `environment` and `read`

    network: bool = False
    expose: list[Path] = []  # further folders that jobs may read, such as /opt/conda
    hide: list[Path] = []  # folders within those, /usr or /etc that they may not
    unprivileged_id: Positive = 65534  # the uid and gid of root's jobs

    def __post_init__(self) -> None:
        caches = ("object_memory", "file_cache", "read_cache")
        for key in ("memory", "max_memory", "scratch", *caches):
            try:
                parse_size(getattr(self, key))
            except ValueError as error:
                raise ValueError(f"`{key}`: {error}") from None
