"""The names in the trash. The newest of a path has the plain name, and earlier ones `NAME.~N~`."""

import itertools
import re
from collections.abc import Collection

import xxhash

from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.trash.queue import IntakeQueue
from sectorfs.master.fs.trash.table import MARKED, TrashTable
from sectorfs.master.meta.changes import Actor, EntryAdded, EntryRemoved
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import MAX_NAME
from sectorfs.protocol.sessions import Caller

MOST_VERSIONS = 10  # of one path, owner and day, with the newest
_THE_MASTER = Actor(Caller(0, 0), b"")
_LONGEST_STEM = MAX_NAME - 16
_MOST_EXAMINED = 1024  # users may have given such names to their own files
_ALIKE = (
    "SELECT e.name, e.ino, t.is_version, t.source, t.expires "
    "FROM entries e JOIN trashed t ON t.ino = e.ino "
    "WHERE e.parent = ? AND e.name > ? AND e.name < ? "
    "ORDER BY length(e.name) DESC, e.name DESC LIMIT ?"  # the highest numbers
)


class TrashNames:
    """Adds and removes the entries of the trash's folders, and leaves their times alone."""

    def __init__(
        self, store: Store, tree: Tree, table: TrashTable, queue: IntakeQueue, orphans: Orphans
    ) -> None:
        self._store = store
        self._tree = tree
        self._table = table
        self._queue = queue
        self._orphans = orphans

    def taken(self, folder: int, names: Collection[bytes]) -> set[bytes]:
        """Which of up to SET_SIZE names lead to something, or are kept for a queued file."""
        queued = self._queue.folders.get(folder, ())
        return {*self._tree.children(folder, names), *filter(queued.__contains__, names)}

    def find(self, folder: int, name: bytes) -> Inode | None:
        self._queue.complete(folder, [name])
        return self._tree.child(folder, name)

    def demote(self, folder: int, name: bytes, inode: Inode, **times: int) -> None:
        """Makes it an earlier version, though nothing takes its name."""
        self._make_version(folder, name, inode)
        self._changed(folder, 0, **times)

    def add(self, folder: int, name: bytes, inode: Inode, **times: int) -> None:
        """Names an inode whose link count includes the name. The folder takes on `times`."""
        if old := self.find(folder, name):
            self._make_version(folder, name, old)
        self._tree.add_entry(folder, name, inode.ino)
        self._changed(folder, inode.is_folder, **times)
        self._store.emit(EntryAdded(folder, name, inode, _THE_MASTER))

    def add_files(self, folder: int, files: dict[bytes, Inode], **times: int) -> None:
        """Like `add`, for up to SET_SIZE files."""
        if self.taken(folder, files):
            for name, inode in files.items():
                self.add(folder, name, inode, **times)
            return
        self._tree.add_entries(folder, files)
        self._changed(folder, 0, **times)
        for name, inode in files.items():
            self._store.emit(EntryAdded(folder, name, inode, _THE_MASTER))

    def remove(self, folder: int, name: bytes, inode: Inode) -> None:
        self._tree.drop_entries(folder, {name: inode})
        self._changed(folder, -inode.is_folder)
        self._orphans.unname((folder, name), inode, self._tree.now(), None)

    def move(self, source: tuple[int, bytes], target: tuple[int, bytes]) -> None:
        """Moves an entry to another of the trash's folders."""
        inode = self._tree.child(*source)
        assert inode
        self._tree.drop_entries(source[0], {source[1]: inode})
        self._changed(source[0], -inode.is_folder)
        inode = self._tree.update(inode.ino, parent=target[0])
        self._store.emit(EntryRemoved(*source, inode, None, moved_to=target[0]))
        self.add(*target, inode)

    def _changed(self, folder: int, more_folders: int, **times: int) -> None:
        before = self._tree.get(folder)
        nlink, version = before.nlink + more_folders, before.version + 1
        self._tree.update(folder, nlink=nlink, version=version, **times)

    def _make_version(self, folder: int, name: bytes, old: Inode) -> None:
        prefix = stem(name) + b".~"
        rows = self._store.rows(_ALIKE, folder, prefix + b"0", prefix + b":", _MOST_EXAMINED)
        highest, earlier = 0, []
        for other, ino, is_version, source, expires in rows:
            if digits := re.fullmatch(rb"([0-9]{1,12})~", other[len(prefix) :]):
                highest = max(highest, number := int(digits[1]))
                is_bounded = is_version and not source and expires != MARKED
                if is_bounded and (inode := self._tree.get(ino)).uid == old.uid:
                    earlier.append((number, other, inode))
        names = (b"%s%d~" % (prefix, number) for number in itertools.count(highest + 1))
        free = next(each for each in names if not self.taken(folder, [each]))
        self._tree.rename_entry(folder, name, free, old.ino)
        self._table.set_version(old.ino)
        self._store.emit(EntryRemoved(folder, name, old, None, moved_to=folder))
        self._store.emit(EntryAdded(folder, free, old, _THE_MASTER, moved_from=folder))
        # The day's first stays, since a program that runs wild has replaced all the later ones.
        earlier.sort(key=lambda version: version[0])
        for _, other, inode in earlier[1 : -(MOST_VERSIONS - 3)]:
            if inode.is_folder:
                self._table.mark(inode.ino)
            else:
                self.remove(folder, other, self._tree.get(inode.ino))


def stem(name: bytes) -> bytes:
    """A name that leaves no room for a number is cut, and told from others by a hash."""
    if len(name) <= _LONGEST_STEM:
        return name
    return name[: _LONGEST_STEM - 9] + b"-" + xxhash.xxh32_hexdigest(name).encode()
