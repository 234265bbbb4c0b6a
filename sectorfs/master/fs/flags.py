"""chattr's immutable and append-only flags: who may set them, and which attributes they freeze.

`auth.permissions` has their rules for names, and `contents` those for a file's bytes.

The holder of a folder's lease checks its own changes, and cannot see every file's flags. So no
folder is leased while it or one of its entries has a flag.
"""

import errno
from typing import Any

from sectorfs.auth.permissions import SET_IDS, protected
from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.meta.inode import Inode
from sectorfs.protocol.namespace import CAPABILITY_XATTR, IMMUTABLE, PROTECTED, SetAttr, SetXattr


def set_flags(
    access: Access, leases: LeaseManager, user: EffectiveUser, inode: Inode, flags: int
) -> Inode:
    if flags & ~PROTECTED or not (inode.is_file or inode.is_folder):
        raise SectorError(
            errno.EOPNOTSUPP, "the only flags are immutable and append-only, on files and folders"
        )
    user.require_owner(inode)
    if flags == inode.flags & PROTECTED:
        return inode
    if not user.is_root:
        raise SectorError(errno.EPERM, "only root may change the immutable and append-only flags")
    folders = {*access.tree.folders_of(inode), *[inode.ino] * inode.is_folder}
    if flags and not all(_may_protect_in(access, folder) for folder in folders):
        raise SectorError(errno.EPERM, "Sector removes files here by itself, so none can be kept")
    if flags and not inode.nlink:
        raise SectorError(errno.EPERM, "a file with no name cannot be kept")
    for folder in folders:
        user.will_change(folder)
    leases.require_turn(user.session, inode.ino)  # writes that have returned must not be refused
    return access.tree.update(inode.ino, flags=flags, ctime=access.tree.now())


def allowed_attributes(
    inode: Inode, request: SetAttr, columns: dict[str, Any], now: int
) -> dict[str, Any]:
    """For a protected inode. Only an append-only one may be touched, or lose setuid to a write."""
    if not columns and request.size is None:
        return columns
    if not inode.flags & IMMUTABLE and request.size is None:
        if request.times_are_now and columns.keys() <= {"atime", "mtime"}:
            return dict.fromkeys(columns, now)
        if columns.keys() == {"mode"} and inode.is_file:
            dropped = inode.mode ^ columns["mode"]
            if dropped and dropped & inode.mode & SET_IDS == dropped:
                return columns
    raise protected(inode)


def check_xattr(inode: Inode, request: SetXattr) -> None:
    """For a protected inode. The kernel removes a file's capability before it appends."""
    if inode.flags & IMMUTABLE or (request.name, request.value) != (CAPABILITY_XATTR, None):
        raise protected(inode)


def _may_protect_in(access: Access, folder: int) -> bool:
    """The folders that have rules of their own, such as the trash, are those never leased."""
    return all(access.rules.allows_lease(each.ino) for each in access.tree.lineage(folder))
