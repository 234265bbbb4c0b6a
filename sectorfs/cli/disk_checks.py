"""Whether a folder is fit to be one more of this host's disks."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path

from sectorfs.base.mounts import MountEntry, mount_of
from sectorfs.cli.systemd import HIDDEN_FROM_SERVICES
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.disks import host_name
from sectorfs.slave.volume.label import is_empty, is_labelled, owner_of

IN_MEMORY = ("tmpfs", "ramfs")
CLOSED_TO_SLAVES = (*HIDDEN_FROM_SERVICES, "/usr", "/boot", "/efi", "/etc", "/dev", "/run/user")


def check_folder(path: Path) -> None:
    if not str(path).isprintable():
        raise SectorError(
            errno.EINVAL, f"{quoted(str(path))} cannot stand in a config: mount the disk elsewhere"
        )
    if path.is_block_device():
        raise SectorError(
            errno.ENOTDIR,
            f"{path} is a device: make a file system on it, mount that, and give the mount point",
        )
    if not path.is_dir():
        raise SectorError(
            errno.ENOTDIR, f"there is no folder {path}: make it, and mount the disk on it"
        )


def check_mount(
    path: Path, others: Mapping[str, Path], table: list[MountEntry], *, force: bool
) -> None:
    """`others` has the data folder of each of the host's other slaves."""
    for slave, data in others.items():
        if path.is_relative_to(data) or data.is_relative_to(path):
            raise SectorError(
                errno.EBUSY,
                f"{path} {'holds' if data.is_relative_to(path) else 'lies in'} the store of "
                f"{slave}, {data}: mount the disk elsewhere",
            )
    mount = mount_of(path, table)
    if mount and mount.is_sector:
        raise SectorError(errno.EINVAL, f"{path} is in a Sector mount: give a local disk")
    if not force:
        _check_own_file_system(path, others, table)
    if mount and mount.is_read_only:
        raise SectorError(errno.EROFS, f"{mount.point} is mounted read-only: mount it for writing")


def _check_own_file_system(path: Path, others: Mapping[str, Path], table: list[MountEntry]) -> None:
    mount = mount_of(path, table)
    if not mount or mount.point != path:
        raise SectorError(
            errno.ENODEV,
            f"no disk is mounted on {path}, so the data would go to the file system of "
            f"{mount.point if mount else '/'}: mount the disk there, or add --force",
        )
    users = {f"{slave} in {data}": data for slave, data in others.items()}
    for user, folder in (users | {"the operating system": Path("/")}).items():
        if (theirs := mount_of(folder, table)) and theirs.device == mount.device:
            raise SectorError(
                errno.EBUSY,
                f"{path} shares its file system with {user}, so the two would fill and fail "
                "together: give a disk of its own, or add --force",
            )


def check_reachable_by_unit(path: Path) -> None:
    for closed in CLOSED_TO_SLAVES:
        if path.is_relative_to(closed):
            raise SectorError(
                errno.EACCES,
                f"a slave's unit may not write under {closed}: mount the disk under /srv or /mnt",
            )
    for parent in path.parents:
        if not parent.stat().st_mode & 0o001:
            raise SectorError(
                errno.EACCES,
                f"the account sector-slave could not enter {parent}: run `chmod o+x` on it, "
                "or mount the disk elsewhere",
            )


def disk_stored_in(path: Path, cluster: str, host: str) -> str | None:
    """The name of this host's disk whose store the folder holds, or None if it is empty."""
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise SectorError(errno.EACCES, f"you may not write in {path}: use sudo, or `chown` it")
    if not is_labelled(path):
        if is_empty(path):
            return None
        raise SectorError(
            errno.ENOTEMPTY,
            f"{path} holds other files: give an empty disk, or an empty folder on it with --force",
        )
    its_cluster, slave = owner_of(path)
    if (its_cluster, host_name(slave)) != (cluster, host):
        whose = slave if its_cluster == cluster else f"{slave} of another cluster"
        raise SectorError(
            errno.EEXIST,
            f"{path} holds the store of {whose}: empty it only if that slave has been forgotten",
        )
    if slave == host:
        raise SectorError(
            errno.EEXIST,
            f"{path} holds the store of this host's first disk: name it as `data` in slave.toml",
        )
    return slave.partition(":")[2]
