"""Taking and dropping snapshots. `meta/history` keeps what they show."""

import errno
import itertools
import stat

from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.lookup import check_name
from sectorfs.master.fs.quotas.settings import QuotaSettings
from sectorfs.master.fs.trash.area import TrashArea
from sectorfs.master.meta.changes import InodeErased, SnapshotListChanged
from sectorfs.master.meta.history.numbers import SLOTS, number_of, snapshots_folder_of
from sectorfs.master.meta.history.versions import Snapshot
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import JOBS_INO, Attr, MakeNode, Remove
from sectorfs.protocol.snapshots import MAX_SNAPSHOTS, MAX_SNAPSHOTS_OF_USER

_SLOT_SETTING = "last_snapshot_slot"


class SnapshotRequests:
    """Answers `mkdir` and `rmdir` in a `.snapshots`, and does the same for schedules."""

    def __init__(
        self, store: Store, tree: Tree, access: Access, trash: TrashArea, quotas: QuotaSettings
    ) -> None:
        self._store = store
        self._tree = tree
        self._history = tree.history
        self._access = access
        self._trash = trash
        self._quotas = quotas
        store.changes.subscribe(InodeErased, self._inode_erased)

    def make(self, user: EffectiveUser, request: MakeNode) -> Attr:
        folder = self._owned_folder(user, request.parent, request.name)
        if self._tree.child(request.parent, request.name):
            raise SectorError(errno.EEXIST, f"there is a snapshot {quoted(request.name)} already")
        if not stat.S_ISDIR(request.mode):
            raise SectorError(errno.EROFS, "only `mkdir` adds to .snapshots, by taking a snapshot")
        user.will_change_below(folder.ino)
        self._quotas.check_snapshot(user, folder.ino)
        snapshot = self.take(folder, request.name)
        return self._tree.get(number_of(snapshot.slot, 0, folder.ino)).attr

    def remove(self, user: EffectiveUser, request: Remove) -> None:
        folder, name = self._owned_folder(user, request.parent, request.name), request.name
        if not self._tree.child(request.parent, name):
            raise SectorError(errno.ENOENT, f"there is no snapshot {quoted(name)}")
        if not request.folder:
            raise SectorError(errno.EISDIR)
        own = [each for each in self._history.of_folder(folder.ino) if each.name == name]
        if not own:
            raise SectorError(
                errno.EROFS, f"{quoted(name)} is a snapshot of a folder above: drop it there"
            )
        self.drop(own[0])

    def take(self, folder: Inode, name: bytes, period: str = "") -> Snapshot:
        """The caller has recalled the leases at and below the folder."""
        if not self.may_have_snapshots(folder.ino):
            raise SectorError(errno.EPERM, "Sector's own folders cannot have snapshots")
        self._check_limits(folder.uid)
        snapshot = Snapshot(
            self._store.next_id("generation"),
            self._next_slot(),
            folder.ino,
            name,
            self._tree.now(),
            folder.uid,
            period,
            *self._tree.policy(folder.ino),
        )
        self._history.add(snapshot)
        self._announce(snapshot)
        return snapshot

    def drop(self, snapshot: Snapshot) -> None:
        """The name goes at once, and the space in the background."""
        self._history.mark(snapshot, "dropped")
        self._announce(snapshot)

    def may_have_snapshots(self, folder: int) -> bool:
        is_own = self._trash.contains(folder) or self._tree.is_below(folder, JOBS_INO)
        return self._tree.path(folder) is not None and not is_own

    def _owned_folder(self, user: EffectiveUser, snapshots_folder: int, name: bytes) -> Inode:
        folder = user.searchable(user.searchable(snapshots_folder).parent)
        check_name(name)
        user.require_owner(folder)
        return folder

    def _check_limits(self, uid: int) -> None:
        owners = [snapshot.uid for snapshot in self._history.snapshots if not snapshot.dropped]
        if len(owners) >= MAX_SNAPSHOTS:
            raise SectorError(
                errno.EMLINK, f"a cluster has at most {MAX_SNAPSHOTS} snapshots: drop one first"
            )
        if uid and owners.count(uid) >= MAX_SNAPSHOTS_OF_USER:
            raise SectorError(
                errno.EMLINK,
                f"one user's folders have at most {MAX_SNAPSHOTS_OF_USER} snapshots: drop one",
            )

    def _next_slot(self) -> int:
        last = int(self._store.setting(_SLOT_SETTING) or 0)
        for slot in itertools.chain(range(last + 1, SLOTS), range(1, last + 1)):
            if slot not in self._history.by_slot:
                self._store.set_setting(_SLOT_SETTING, b"%d" % slot)
                return slot
        raise SectorError(errno.EMLINK, "too many dropped snapshots still have files open")

    def _announce(self, snapshot: Snapshot) -> None:
        view = self._tree.snapshots
        view.version = max(view.version + 1, self._tree.now())
        own = snapshots_folder_of(snapshot.folder)
        others = tuple(folder for folder in view.visited if folder != own)
        self._store.emit(SnapshotListChanged(own, others, snapshot.name))

    def _inode_erased(self, change: InodeErased) -> None:
        """No request removes a folder that has snapshots, but the master may erase a whole tree."""
        if self._history.latest:
            for snapshot in self._history.of_folder(change.inode.ino):
                self.drop(snapshot)
