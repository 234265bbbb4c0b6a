"""Putting things in the trash. Each method is called while the original still has its name."""

from typing import NamedTuple

from cachetools import LRUCache

from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.trash.area import TrashArea
from sectorfs.master.fs.trash.earlier import EarlierLosses
from sectorfs.master.fs.trash.folders import DAY, Counterparts, times_for
from sectorfs.master.fs.trash.table import TrashTable
from sectorfs.master.fs.trash.versions import TrashNames
from sectorfs.master.meta.changes import WriteBegan
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState

REMEMBERED_LINKS = 1 << 16
_COPIED = (
    *("rdev", "size", "allocated", "atime", "mtime", "btime", "version", "xattr_bytes"),
    *("replication", "sites", "from_job", "author", "target", "acl", "capability"),
)


class _LinkedCopy(NamedTuple):
    """The copy of a file that has more names. They join it if they are removed too."""

    ino: int
    day: int


class Trash:
    """Takes a copy of what is about to be lost, and holds the trash's other parts."""

    def __init__(self, store: Store, tree: Tree, maps: FileMaps, orphans: Orphans) -> None:
        self._store = store
        self._tree = tree
        self._maps = maps
        self._orphans = orphans
        self.area = TrashArea(store, tree)
        self.table = TrashTable(store)
        self.names = TrashNames(store, tree, self.table, orphans)
        self._counterparts = Counterparts(store, tree, self.area, self.table, self.names)
        self._earlier = EarlierLosses(store, tree, self.table, self.names)
        self._linked: LRUCache[int, _LinkedCopy] = LRUCache(REMEMBERED_LINKS)
        store.changes.subscribe(WriteBegan, self._write_began)

    def take(
        self, place: tuple[int, bytes], inode: Inode, now: int, remover: SessionState | None
    ) -> None:
        """The name is about to be removed or replaced, which gives its folder the mtime `now`."""
        if inode.is_folder:
            self._take_folder(inode, now)
        elif seconds := self.area.retention(place[0]):
            is_last_use = inode.nlink == 1 and self._orphans.is_unused(inode.ino, remover)
            copy = self._take_file(place, inode, seconds, now, now, is_last_use=is_last_use)
            self._earlier.note_removal(place, inode, copy, now)

    def take_tree(self, place: tuple[int, bytes], top: Inode) -> None:
        """Like `take`, for a file or a folder that will go with all that is in it."""
        now = self._tree.now()
        folders: dict[bytes, Inode] = {}  # by path, each before those below it
        for path, inode in self._tree.walk(place[1], top):
            above, _, name = path.rpartition(b"/")
            if inode.is_folder:
                folders[path] = inode
            else:
                self._take_in_place(folders[above].ino if above else place[0], name, inode, now)
        for folder in reversed(folders.values()):
            self._take_folder(folder, now)

    def _write_began(self, change: WriteBegan) -> None:
        inode = change.inode
        if change.empties and inode.size and inode.nlink:
            for folder, name in self._tree.names(inode.ino, REMEMBERED_LINKS):
                if self._take_in_place(folder, name, inode, self._tree.now()):
                    return

    def _take_in_place(self, folder: int, name: bytes, inode: Inode, now: int) -> bool:
        """Takes a file whose folder will not change. Returns whether that folder keeps trash."""
        if seconds := self.area.retention(folder):
            mtime = self._tree.get(folder).mtime
            self._take_file((folder, name), inode, seconds, now, mtime, is_last_use=False)
        return bool(seconds)

    def _take_folder(self, folder: Inode, now: int) -> None:
        if not (seconds := self.area.retention(folder.ino)):
            return
        expires = now + seconds * 10**9
        counterpart = self._counterparts.close(folder, now, expires)
        self._earlier.set_aside(folder.ino, counterpart, now, expires)
        if folder.xattr_bytes and not counterpart.xattr_bytes:
            self._copy_xattrs(folder, counterpart)
            self._tree.update(counterpart.ino, xattr_bytes=folder.xattr_bytes)

    def _take_file(
        self,
        place: tuple[int, bytes],
        inode: Inode,
        seconds: int,
        now: int,
        next_mtime: int,
        *,
        is_last_use: bool,
    ) -> Inode:
        expires = now + seconds * 10**9
        folder = self._tree.get(self._counterparts.of(place[0], now, expires))
        if not (copy := self._link_to_copy(inode, now, expires)):
            copy = self._copy(inode, folder.ino, now, is_last_use)
            self.table.add(copy, expires)
            if inode.nlink > 1:
                self._linked[inode.ino] = _LinkedCopy(copy.ino, now // DAY)
                self._store.on_rollback(lambda: self._linked.pop(inode.ino, None))
        times = times_for(folder, self._tree.get(place[0]), next_mtime)
        self.names.add(folder.ino, place[1], copy, **times)
        return copy

    def _copy(self, inode: Inode, folder: int, now: int, is_last_use: bool) -> Inode:
        columns = {column: getattr(inode, column) for column in _COPIED}
        copy = self._tree.make(inode.mode, inode.uid, inode.gid, folder, ctime=now, **columns)
        if inode.allocated and is_last_use:  # which spares the review of each extent's files
            self._tree.update(inode.ino, allocated=0)
            self._maps.move(inode.ino, copy.ino)
        elif inode.allocated:
            self._maps.copy(inode.ino, copy.ino)
        if inode.xattr_bytes:
            self._copy_xattrs(inode, copy)
        return copy

    def _link_to_copy(self, inode: Inode, now: int, expires: int) -> Inode | None:
        """The copy that another of the file's names left, with one more link, if it still fits."""
        linked = self._linked.get(inode.ino)
        copy = self._tree.find(linked.ino) if linked and linked.day == now // DAY else None
        if not (copy and copy.nlink and self.area.contains(copy.parent)):
            return None
        compared = ("mode", "uid", "gid", *_COPIED)
        if any(getattr(copy, column) != getattr(inode, column) for column in compared):
            return None
        if not (row := self.table.find(copy.ino)):
            return None
        self.table.postpone(copy.ino, max(row.expires, expires))
        return self._tree.update(copy.ino, nlink=copy.nlink + 1, ctime=now)

    def _copy_xattrs(self, source: Inode, new: Inode) -> None:
        sql = "INSERT INTO xattrs SELECT CAST(? AS BIGINT), name, value FROM xattrs WHERE ino = ?"
        self._store.write(sql, new.ino, source.ino)
