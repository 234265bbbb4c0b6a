"""How a layer above the file system restricts folders of its own.

Change records tell such a layer what has happened. This interface is for what it must decide
beforehand. The file system asks on every call, so an answer about any other folder must be cheap.
"""

from typing import Protocol

from sectorfs.master.meta.inode import Inode
from sectorfs.wire.identity import Peer


class FolderRules(Protocol):
    """Rules that hold besides those of POSIX. A `check_` method refuses by raising SectorError."""

    def check_new_name(self, folder: int, name: bytes) -> None:
        """The name is about to be created, or to be the target of a rename."""

    def check_removal(self, inode: Inode) -> None:
        """The inode is about to be removed, replaced or moved."""

    def check_new_rights(self, folder: int) -> None:
        """The folder is about to get another owner, group or mode."""

    def check_change(self, peer: Peer, ino: int) -> None:
        """The peer is about to change the inode, its content or the names in it."""

    def allowed_mode(self, folder: int, mode: int, nlink: int = 1) -> int:
        """The mode that an inode in `folder` gets when `mode` is asked for."""

    def allows_lease(self, folder: int) -> bool:
        """Whether the folder, and those below it, may be leased.

        The holder of a lease knows nothing of these rules, so they must not apply there.
        """
