"""The paths under which one user may be shown the files that a client holds."""

import os

from sectorfs.master.fs.access import LINKS_TRIED, EffectiveUser
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import SuppressRefusal
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import ROOT_INO, TRASH_NAME


class VisiblePaths:
    """Finds paths for one request. It reads what the master has, and recalls no lease.

    A user sees a path if `find` would print it, and the file is readable. For a file that the user
    owns or has open, it is enough that the folders above it may be searched.
    """

    def __init__(self, tree: Tree, user: EffectiveUser, trash_ino: int) -> None:
        self._tree = tree
        self._user = user
        self._tops = {ROOT_INO: b"", trash_ino: b"/" + TRASH_NAME}
        self._folders: dict[tuple[int, int], bytes | None] = {}  # by inode and the rights wanted

    def of(self, ino: int, opener: int | None = None) -> bytes | None:
        """None if the user may not know of the file. `opener` is the uid that has it open."""
        user = self._user
        if not (inode := self._tree.find(ino)):
            return None
        is_own = user.owns(inode) or opener == user.uid
        if not (is_own or self._may(inode, os.R_OK)):
            return None
        if ino in self._tops:
            return self._tops[ino] or b"/"
        want = os.X_OK if is_own else os.R_OK | os.X_OK
        names = self._tree.names(ino, LINKS_TRIED)
        for folder, name in names:
            if (above := self._folder(folder, want)) is not None:
                return above + b"/" + name
        if user.is_root or (is_own and not names):
            return b"inode %d, which has no path" % ino
        return None

    def _folder(self, ino: int, want: int) -> bytes | None:
        """The folder's path, if the user has the rights `want` there and all the way down to it."""
        below: list[tuple[int, bytes]] = []
        while (ino, want) not in self._folders:
            folder = self._tree.find(ino)
            if not (folder and self._may(folder, want)):
                self._folders[ino, want] = None
            elif ino in self._tops:
                self._folders[ino, want] = self._tops[ino]
            elif names := self._tree.names(ino):
                below.append((ino, names[0][1]))
                ino = names[0][0]
            else:
                self._folders[ino, want] = None
        path = self._folders[ino, want]
        for ino, name in reversed(below):
            path = self._folders[ino, want] = None if path is None else path + b"/" + name
        return path

    def _may(self, inode: Inode, want: int) -> bool:
        with SuppressRefusal():
            self._user.require(inode, want)
            return True
        return False
