"""Entering, moving and removing names, with the link counts and times that go with them.

The callers have checked the rights.
"""

from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState

Place = tuple[int, bytes]  # a folder and a name in it


class Links:
    def __init__(self, tree: Tree, orphans: Orphans, replicas: Replicas) -> None:
        self._tree = tree
        self._orphans = orphans
        self._replicas = replicas

    def enter(self, place: Place, inode: Inode) -> None:
        """Gives a name to an inode that already counts it."""
        self._tree.add_entry(*place, inode.ino)
        self._touch(place[0], inode.ctime, inode.is_folder)

    def link(self, place: Place, inode: Inode) -> Inode:
        """Gives a file one more name."""
        inode = self._tree.update(inode.ino, nlink=inode.nlink + 1, ctime=self._tree.now())
        self.enter(place, inode)
        self._replicas.folders_changed(inode.ino, place[0], inode.parent)
        return inode

    def name_spare(self, place: Place, spare: Inode, mode: int, gid: int, time: int) -> Inode:
        """`time` is when the client made the file."""
        now = self._tree.now()
        time = spare.next_ctime(time, now)
        times = dict.fromkeys(("atime", "mtime", "ctime"), time)
        self._orphans.drop(spare.ino)
        self._tree.add_entry(*place, spare.ino)
        self._touch(place[0], self._tree.get(place[0]).next_ctime(time, now), 0)
        return self._tree.update(spare.ino, mode=mode, nlink=1, gid=gid, parent=place[0], **times)

    def remove(self, place: Place, inode: Inode, remover: SessionState | None) -> None:
        now = self._tree.now()
        self._tree.drop_entry(*place)
        self._touch(place[0], now, -inode.is_folder)
        self._unname(inode, place[0], now, remover)

    def replace(self, place: Place, old: Inode, new: Inode, remover: SessionState) -> None:
        self._tree.repoint_entry(*place, new.ino)
        self._touch(place[0], new.ctime, new.is_folder - old.is_folder)
        self._unname(old, place[0], new.ctime, remover)

    def move(
        self, source: Place, target: Place, inode: Inode, old: Inode | None, mover: SessionState
    ) -> None:
        now = self._tree.now()
        if not old and source[0] == target[0]:
            self._tree.rename_entry(*source, target[1])  # it keeps its place in a listing
            self._touch(source[0], now, 0)
            self._tree.update(inode.ino, ctime=now)
            self._replicas.folders_changed(inode.ino, source[0], target[0])
            self._replicas.renamed(inode.ino, *target)
            return
        self._tree.drop_entry(*source)
        self._touch(source[0], now, -inode.is_folder)
        inode = self._reparent(inode, source[0], target[0], now)
        if old:
            self.replace(target, old, inode, mover)
        else:
            self.enter(target, inode)
        self._replicas.renamed(inode.ino, *target)

    def exchange(self, one: Place, inode: Inode, other: Place, other_inode: Inode) -> None:
        now = self._tree.now()
        for place, leaving, coming in ((one, inode, other_inode), (other, other_inode, inode)):
            self._tree.repoint_entry(*place, coming.ino)
            self._touch(place[0], now, coming.is_folder - leaving.is_folder)
        self._reparent(inode, one[0], other[0], now)
        self._reparent(other_inode, other[0], one[0], now)
        self._replicas.renamed(inode.ino, *other)
        self._replicas.renamed(other_inode.ino, *one)

    def _touch(self, folder: int, now: int, more_folders: int) -> None:
        before = self._tree.get(folder)
        nlink, version = before.nlink + more_folders, before.version and before.version + 1
        self._tree.update(folder, nlink=nlink, mtime=now, ctime=now, version=version)

    def _reparent(self, inode: Inode, old_folder: int, folder: int, now: int) -> Inode:
        self._replicas.folders_changed(inode.ino, old_folder, folder)
        return self._tree.update(inode.ino, parent=folder, ctime=now)

    def _unname(self, inode: Inode, folder: int, now: int, remover: SessionState | None) -> None:
        if survivor := self._orphans.unname(inode, now, remover):
            self._replicas.folders_changed(survivor.ino, folder, survivor.parent)
