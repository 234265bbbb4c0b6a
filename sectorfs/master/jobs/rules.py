"""What the file system must refuse or alter in `.jobs` and in the work area."""

import errno
import stat

from sectorfs.errors import SectorError, quoted
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.jobs import is_result_name
from sectorfs.protocol.namespace import JOBS_INO, WORK_INO
from sectorfs.wire.identity import Peer, Role

SHARED = stat.S_IRWXG | stat.S_IRWXO


class SpoolRules:
    """The spool's `FolderRules`."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def check_new_name(self, folder: int, name: bytes) -> None:
        if folder == JOBS_INO and is_result_name(name):
            raise SectorError(errno.EPERM, f"only sphered may make {quoted(name)} in .jobs")

    def check_removal(self, inode: Inode) -> None:
        if inode.ino == JOBS_INO:
            raise SectorError(errno.EBUSY, ".jobs cannot be moved or removed")

    def check_new_rights(self, folder: int) -> None:
        """An admin may restrict who submits jobs."""

    def check_change(self, peer: Peer, ino: int) -> None:
        if peer.role not in (Role.SPHERED, Role.ADMIN) and self._tree.in_work_area(ino):
            raise SectorError(errno.EACCES, "only sphered may change the state of running jobs")

    def allowed_mode(self, folder: int, mode: int, nlink: int = 1) -> int:
        """A file in `.jobs` is its owner's alone, because people put tokens in commands.

        That covers editors' copies and cancelled specs. A file with another name keeps its mode.
        """
        is_private = folder == JOBS_INO and stat.S_ISREG(mode) and nlink <= 1
        return mode & ~SHARED if is_private else mode

    def allows_lease(self, folder: int) -> bool:
        return folder not in (JOBS_INO, WORK_INO)
