"""Adding, moving and removing names, with the link counts, times and records that go with them.

The callers have checked the permissions.
"""

from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.trash.intake import NamedFiles, Trash
from sectorfs.master.meta.changes import EntryAdded, EntryRemoved, UnnamedFileLinked
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree

Dentry = tuple[int, bytes]  # a folder and a name in it


class Links:
    """Makes each change to a folder's entries as one consistent step."""

    def __init__(self, store: Store, tree: Tree, orphans: Orphans, trash: Trash) -> None:
        self._store = store
        self._tree = tree
        self._orphans = orphans
        self._trash = trash

    def add(
        self, user: EffectiveUser, place: Dentry, inode: Inode, old: Inode | None = None
    ) -> None:
        """Names an inode whose link count already includes the name. It replaces `old`."""
        self._put(user, place, inode, old)
        self._store.emit(EntryAdded(*place, inode, user.actor))

    def link(self, user: EffectiveUser, place: Dentry, inode: Inode) -> Inode:
        """Gives a file one more name, or its first if it was made without one."""
        now = self._tree.now()
        if inode.nlink:
            inode = self._tree.update(inode.ino, nlink=inode.nlink + 1, ctime=now)
        else:
            self._orphans.drop(inode.ino)
            inode = self._tree.update(inode.ino, nlink=1, ctime=now, parent=place[0], flags=0)
            self._store.emit(UnnamedFileLinked(inode.ino))
        self.add(user, place, inode)
        return inode

    def remove(self, user: EffectiveUser | None, place: Dentry, inode: Inode) -> None:
        now = self._tree.now()
        is_emptied = self._trash.take(place, inode, now, user.session if user else None)
        self._tree.drop_entries(place[0], {place[1]: inode})
        self._touch(place[0], now, -inode.is_folder)
        self._orphans.unname(place, inode, now, user, is_emptied=is_emptied)

    def remove_files(self, user: EffectiveUser, folder: int, files: NamedFiles) -> None:
        """Like `remove` for each, in a few statements for them all."""
        now = self._tree.now()
        emptied = self._trash.take_files(folder, files, now, user.session)
        self._tree.drop_entries(folder, files)
        self._touch(folder, now, 0, changes=len(files))
        for name, inode in files.items():
            self._orphans.unname((folder, name), inode, now, user, is_emptied=inode.ino in emptied)

    def move(
        self, user: EffectiveUser, source: Dentry, target: Dentry, inode: Inode, old: Inode | None
    ) -> None:
        now = self._tree.now()
        if not old and source[0] == target[0]:
            self._tree.rename_entry(*source, target[1], inode.ino)  # keeps its place in a listing
            self._touch(source[0], now, 0)
            inode = self._tree.update(inode.ino, ctime=now)
        else:
            self._tree.drop_entries(source[0], {source[1]: inode})
            self._touch(source[0], now, -inode.is_folder)
            inode = self._tree.update(inode.ino, parent=target[0], ctime=now)
            self._put(user, target, inode, old)
        self._emit_moves(user, (source, target, inode))

    def exchange(
        self, user: EffectiveUser, one: Dentry, inode: Inode, other: Dentry, other_inode: Inode
    ) -> None:
        now = self._tree.now()
        for place, leaving, coming in ((one, inode, other_inode), (other, other_inode, inode)):
            self._tree.repoint_entry(*place, coming.ino)
            self._touch(place[0], now, coming.is_folder - leaving.is_folder)
        inode = self._tree.update(inode.ino, parent=other[0], ctime=now)
        other_inode = self._tree.update(other_inode.ino, parent=one[0], ctime=now)
        self._emit_moves(user, (one, other, inode), (other, one, other_inode))

    def _put(self, user: EffectiveUser, place: Dentry, inode: Inode, old: Inode | None) -> None:
        if old:
            is_emptied = self._trash.take(place, old, inode.ctime, user.session)
            self._tree.repoint_entry(*place, inode.ino)
            self._touch(place[0], inode.ctime, inode.is_folder - old.is_folder)
            self._orphans.unname(place, old, inode.ctime, user, is_emptied=is_emptied)
        else:
            self._tree.add_entry(*place, inode.ino)
            self._touch(place[0], inode.ctime, inode.is_folder)

    def _touch(self, folder: int, now: int, more_folders: int, changes: int = 1) -> None:
        before = self._tree.get(folder)
        nlink, version = before.nlink + more_folders, before.version and before.version + changes
        self._tree.update(folder, nlink=nlink, mtime=now, ctime=now, version=version)

    def _emit_moves(self, user: EffectiveUser, *moves: tuple[Dentry, Dentry, Inode]) -> None:
        for source, target, inode in moves:
            self._store.emit(EntryRemoved(*source, inode, user.actor, moved_to=target[0]))
        for source, target, inode in moves:
            self._store.emit(EntryAdded(*target, inode, user.actor, moved_from=source[0]))
