"""Telling PostgreSQL's URLs from SQLite's paths, and loading its driver only for them."""

import errno
from typing import TYPE_CHECKING

from sectorfs.errors import SectorError

if TYPE_CHECKING:
    from sectorfs.master.meta.store.postgres import Postgres


def is_postgres(database: str) -> bool:
    return database.startswith(("postgresql://", "postgres://"))


def connect_postgres(url: str) -> "Postgres":
    if not is_postgres(url):
        raise SectorError(errno.EINVAL, "the database's URL must start with postgresql://")
    try:
        from sectorfs.master.meta.store.postgres import Postgres
    except ImportError as error:
        raise SectorError(
            errno.ENOENT, "PostgreSQL needs its driver: pip install 'sector-sphere[postgres]'"
        ) from error
    return Postgres(url)
