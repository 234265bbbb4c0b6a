"""Putting things in the trash. Each method is called while the originals still have their names.

The files of one folder are taken together, so that they share their statements.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.trash.area import TrashArea
from sectorfs.master.fs.trash.backlog import CopyBacklog, UnfinishedCopy
from sectorfs.master.fs.trash.earlier import EarlierLosses
from sectorfs.master.fs.trash.folders import DAY, Counterparts, times_for
from sectorfs.master.fs.trash.lock_files import StaleLockFiles
from sectorfs.master.fs.trash.queue import IntakeQueue
from sectorfs.master.fs.trash.table import TrashTable
from sectorfs.master.fs.trash.versions import TrashNames
from sectorfs.master.meta.changes import FolderTrashed, WriteBegan
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.sessions.session import SessionState

MOST_LINKS = 1 << 16
MOST_SLICES = 32  # for each file of a request, on average. Longer maps go to the backlog
# The columns in which a copy may differ from a file that has not changed since.
_OWN = dict.fromkeys(
    ("ino", "nlink", "parent", "ctime", "generation", "scratch", "allocated", "version"), 0
)

NamedFiles = Mapping[bytes, Inode]  # of one folder: at most SET_SIZE, and none of them twice


class Trash:
    """Takes a copy of what is about to be lost, and holds the trash's other parts."""

    def __init__(
        self, store: Store, tree: Tree, maps: FileMaps, orphans: Orphans, policies: Policies
    ) -> None:
        self._store = store
        self._tree = tree
        self._maps = maps
        self._orphans = orphans
        self._policies = policies
        self.area = TrashArea(store, tree)
        self.table = TrashTable(store)
        self.queue = queue = IntakeQueue(store, tree, self.area, self.table, self._copy_queued)
        self.names = TrashNames(store, tree, self.table, queue, orphans)
        self.counterparts = Counterparts(store, tree, self.area, self.table, self.names)
        self.backlog = CopyBacklog(store, tree, maps)
        orphans.spared, orphans.queued = self.backlog.sources, queue.folder_of
        self._earlier = EarlierLosses(store, tree, self.table, queue, self.names)
        self._lock_files = StaleLockFiles(store, tree, self.area, self.names)
        store.changes.subscribe(WriteBegan, self._write_began)

    def take(
        self, place: tuple[int, bytes], inode: Inode, now: int, remover: SessionState | None
    ) -> bool:
        """The name is about to be removed or replaced, which gives its folder the mtime `now`.

        Returns whether the inode has been emptied, as `Orphans.unname` must know.
        """
        if inode.is_folder:
            self._take_folder(inode, now)
            return False
        return bool(self.take_files(place[0], {place[1]: inode}, now, remover))

    def take_files(
        self,
        folder: int,
        files: NamedFiles,
        now: int,
        remover: SessionState | None,
        *,
        may_move: bool = True,
    ) -> set[int]:
        """Like `take`. Returns the numbers of those that have been emptied."""
        if not (seconds := self.area.retention(folder)):
            return set()
        self.backlog.require_room()
        self._lock_files.before_removal(folder, now)
        counterpart = self.counterparts.of(folder, now, now + seconds * 10**9)
        times = times_for(self._tree.get(counterpart), self._tree.get(folder), now)
        emptied = self.unused(files, remover) if may_move else set()
        if len(emptied) == len(files) and self._may_queue(counterpart, files):
            self.queue.add(counterpart, files, seconds, now)
            self._tree.update(counterpart, **times)
            emptied, copies = set(), {}
        else:
            copies = self.add_copies(counterpart, files, seconds, now, emptied, times)
        self._earlier.note_removals(folder, files, copies, now)
        self._lock_files.note_removals(folder, counterpart, files, now)
        return emptied

    def unused(self, files: NamedFiles, remover: SessionState | None) -> set[int]:
        """Those that go with these names. Their copies can take over their slices, which spares
        the review of each extent's files. While a new policy is being applied they need that
        review, since its walk may not find the copies."""
        if self._policies.is_walking():
            return set()
        is_unused = self._orphans.is_unused
        return {f.ino for f in files.values() if f.nlink == 1 and is_unused(f.ino, remover)}

    def add_copies(
        self,
        folder: int,
        files: NamedFiles,
        seconds: int,
        now: int,
        emptied: set[int],
        times: Mapping[str, int] = {},
        *,
        at_once: bool = False,
    ) -> dict[bytes, Inode]:
        """Copies files into one of the trash's folders, which takes on `times`.

        It moves the slices of those in `emptied`, and takes out of that set any that it does not.
        """
        tree, expires = self._tree, now + seconds * 10**9
        tree.preserve_all(files.values())
        stored = [f.ino for f in files.values() if f.allocated > MOST_SLICES and not at_once]
        long = self._maps.longer_than(stored, MOST_SLICES)
        emptied -= long
        linked = self.table.copies_of([f.ino for f in files.values() if f.nlink])
        copies, sizes, originals = {}, {}, {}
        moved, shared = dict[int, int](), dict[int, int]()  # each source's copy
        for name, inode in files.items():
            ino = inode.ino
            if ino in linked and (copy := self._link_to_copy(inode, linked[ino], now, expires)):
                copies[name] = copy
                emptied.discard(ino)
                continue
            removed = now if inode.nlink else inode.ctime
            if ino in long:
                copy = tree.make_like(inode, folder, removed, allocated=0, version=0)
                self.backlog.add(UnfinishedCopy(copy.ino, ino))
            else:
                copy = tree.make_like(inode, folder, removed)
                if inode.allocated:
                    (moved if ino in emptied else shared)[ino] = copy.ino
            copies[name], sizes[copy.ino] = copy, inode.allocated
            if inode.xattr_bytes:
                self._copy_xattrs(ino, copy.ino)
            if inode.nlink > 1:
                originals[copy.ino] = ino
        if moved:
            self._maps.move(moved)
        for ino, new in shared.items():
            self._maps.copy(ino, new)
        if sizes:
            self.table.add_files(sizes, originals, expires)
        self.names.add_files(folder, copies, **times)
        return copies

    def hand_over(self, folder: Inode, counterpart: int) -> None:
        """Gives a removed folder's counterpart what is stored apart from the inode."""
        self._store.emit(FolderTrashed(folder.ino, counterpart))
        if folder.xattr_bytes and not self._tree.get(counterpart).xattr_bytes:
            self._copy_xattrs(folder.ino, counterpart)
            self._tree.update(counterpart, xattr_bytes=folder.xattr_bytes)

    def _may_queue(self, counterpart: int, files: NamedFiles) -> bool:
        """A file must not be late if it is to join another name's copy, or displace a version."""
        if not self.queue.has_room() or self.names.taken(counterpart, files):
            return False
        return not self.table.copies_of([file.ino for file in files.values()])

    def _copy_queued(self, folder: int, files: NamedFiles, seconds: int) -> None:
        emptied = set() if self.queue.may_miss_policy else {file.ino for file in files.values()}
        self.add_copies(folder, files, seconds, max(f.ctime for f in files.values()), emptied)
        for ino in [file.ino for file in files.values()]:
            if ino in emptied:
                self._orphans.erase_emptied(ino)
            else:
                self._orphans.keep(ino)

    def _write_began(self, change: WriteBegan) -> None:
        inode = change.inode
        if not (change.empties and inode.size and inode.nlink):
            return
        for folder, name in self._tree.names(inode.ino, MOST_LINKS):
            if seconds := self.area.retention(folder):
                now, source = self._tree.now(), self._tree.get(folder)
                counterpart = self.counterparts.of(folder, now, now + seconds * 10**9)
                times = times_for(self._tree.get(counterpart), source, source.mtime)
                files = {name: self._tree.get(inode.ino)}
                self.add_copies(counterpart, files, seconds, now, set(), times, at_once=True)
                return

    def _take_folder(self, folder: Inode, now: int) -> None:
        if not (seconds := self.area.retention(folder.ino)):
            return
        expires = now + seconds * 10**9
        self._lock_files.before_removal(folder.ino, now)
        counterpart = self.counterparts.close(folder, now, expires)
        self._earlier.set_aside(folder.ino, counterpart, now, expires)
        self.hand_over(folder, counterpart.ino)

    def _link_to_copy(self, inode: Inode, ino: int, now: int, expires: int) -> Inode | None:
        """The copy that another of the file's names left, with one more link, if it still fits."""
        copy = self._tree.find(ino)
        if not (copy and copy.ctime // DAY == now // DAY and self.area.contains(copy.parent)):
            return None
        is_current = copy.version == inode.version or copy.ino in self.backlog.copies
        if not is_current or replace(copy, **_OWN) != replace(inode, **_OWN):
            return None
        if not (row := self.table.find(copy.ino)):
            return None
        self.table.postpone(copy.ino, max(row.expires, expires))
        return self._tree.update(copy.ino, nlink=copy.nlink + 1, ctime=now)

    def _copy_xattrs(self, source: int, new: int) -> None:
        sql = "INSERT INTO xattrs SELECT CAST(? AS BIGINT), name, value FROM xattrs WHERE ino = ?"
        self._store.write(sql, new, source)
