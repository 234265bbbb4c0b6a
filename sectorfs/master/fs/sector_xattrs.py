"""The extended attributes under `user.sector.` that the master answers.

To add one, add a row to SECTOR_XATTRS. The mount passes on every name that it does not know, so
the protocol does not change. One that users can set also needs a field in `Inode`, and its column
in a new version of meta/store/schema.sql.
"""

import errno
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.schedules import format_schedule, parse_schedule
from sectorfs.master.fs.trash.area import describe_retention, parse_retention
from sectorfs.master.meta.inode import Durability, Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.protocol.namespace import DURABILITY_XATTR, TRASH_XATTR
from sectorfs.protocol.snapshots import SCHEDULE_XATTR

SECTOR_PREFIX = b"user.sector."


@dataclass(frozen=True)
class SectorXattr:
    """How one attribute is read and, if the inode's owner may set it, how it is stored."""

    read: Callable[[Replicas, Inode], Awaitable[str | None]]  # None if this inode has no value
    column: str = ""  # the field of `Inode` that holds the setting, or 0 while it is unset
    parse: Callable[[Replicas, bytes], int] | None = None  # raises EINVAL for a bad value
    only_folders: bool = False  # may set it


async def _version(replicas: Replicas, inode: Inode) -> str:
    return str(inode.version)


async def _replication(replicas: Replicas, inode: Inode) -> str:
    return str(replicas.wanted_copies(inode.ino))


def parse_replication(replicas: Replicas, value: bytes) -> int:
    return replicas.state.policies.parse_replication(value)


async def _sites(replicas: Replicas, inode: Inode) -> str | None:
    return ",".join(replicas.state.policies.of(inode.ino).sites) or None


def _parse_sites(replicas: Replicas, value: bytes) -> int:
    return replicas.state.policies.parse_sites(value)


async def _replicas(replicas: Replicas, inode: Inode) -> str | None:
    if not inode.is_file:
        return None
    copies = replicas.copies_of(inode.ino)
    return "".join(f"{copy.slave.name} {copy.slave.location} {copy.percent}%\n" for copy in copies)


def durability_of(tree: Tree, ino: int) -> Durability:
    settings = (inode.durability for inode in tree.lineage(ino))
    return Durability(next(filter(None, settings), Durability.CLOSE))


async def _durability(replicas: Replicas, inode: Inode) -> str:
    return durability_of(replicas.state.tree, inode.ino).name.lower()


def _parse_durability(replicas: Replicas, value: bytes) -> int:
    word = value.decode("utf-8-sig", errors="replace").strip(" \t\r\n\0").upper()
    if word not in Durability.__members__:
        raise SectorError(
            errno.EINVAL, f"{quoted(value[:80])} is not a durability: give close or fsync"
        )
    return Durability[word].value


async def _schedule(replicas: Replicas, inode: Inode) -> str | None:
    return format_schedule(inode.schedule) or None


def _parse_schedule(replicas: Replicas, value: bytes) -> int:
    return parse_schedule(value)


async def _trash(replicas: Replicas, inode: Inode) -> str:
    return describe_retention(replicas.state.tree, inode.ino)


def _parse_trash(replicas: Replicas, value: bytes) -> int:
    return parse_retention(value)


SECTOR_XATTRS = {
    TRASH_XATTR: SectorXattr(_trash, "trash", _parse_trash, only_folders=True),
    SCHEDULE_XATTR: SectorXattr(_schedule, "schedule", _parse_schedule, only_folders=True),
    DURABILITY_XATTR: SectorXattr(_durability, "durability", _parse_durability, only_folders=True),
    b"user.sector.version": SectorXattr(_version),
    b"user.sector.replication": SectorXattr(_replication, "replication", parse_replication),
    b"user.sector.sites": SectorXattr(_sites, "sites", _parse_sites),
    b"user.sector.replicas": SectorXattr(_replicas),
    b"user.sector.health": SectorXattr(Replicas.health_of),
}
