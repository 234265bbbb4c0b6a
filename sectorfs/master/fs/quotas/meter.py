"""How much of each quota is used, and how much the current transaction has added.

A removed file that is still open counts in no folder's usage, but it goes on counting against the
quotas of its last folder and its owner.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sectorfs.master.fs.quotas.table import QuotaKey, QuotaKind, QuotaTable
from sectorfs.master.meta.changes import EntryRemoved, InodeCreated, InodeErased, InodeUpdated
from sectorfs.master.meta.inode import OLD_VERSION, Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.meta.usage.totals import Folders
from sectorfs.master.sessions.session import Handles
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO


class QuotaAmount(NamedTuple):
    size: int = 0
    files: int = 0


class QuotaRoom(NamedTuple):
    """What is left of a quota. It is infinite without a limit, and negative past one."""

    size: float
    files: float


class _MeteredCharge(NamedTuple):
    keys: list[QuotaKey]
    size: int
    files: int
    is_orphans: bool = False


class QuotaMeter:
    """Keeps a running total for each quota that has been asked about."""

    def __init__(self, store: Store, tree: Tree, table: QuotaTable, handles: Handles) -> None:
        self.charges: list[_MeteredCharge] = []  # of the current transaction
        self._store = store
        self._tree = tree
        self._table = table
        self._handles = handles
        self._used: dict[QuotaKey, QuotaAmount] = {}  # before that transaction, without orphans
        self._orphans: set[int] = set()  # and perhaps a few others, after a rollback
        table.on_change = self._quotas_changed

    def start(self) -> None:
        self._orphans.update(self._store.column("SELECT ino FROM orphans"))
        self._tree.usage.totals.on_charge = self._charged
        changes = self._store.changes
        changes.subscribe(InodeCreated, self._inode_created)
        changes.subscribe(InodeUpdated, self._inode_updated)
        changes.subscribe(EntryRemoved, self._entry_removed)
        changes.subscribe_after((InodeErased,), self._inodes_erased)

    def growth(self) -> dict[QuotaKey, QuotaAmount]:
        """Of each quota to which the transaction has added bytes or files, on balance."""
        sums: dict[QuotaKey, tuple[int, int]] = {}
        for keys, size, files, _ in self.charges:
            for key in keys:
                before = sums.get(key, (0, 0))
                sums[key] = before[0] + size, before[1] + files
        return {key: QuotaAmount(*sum) for key, sum in sums.items() if max(sum) > 0}

    def used(self, key: QuotaKey) -> QuotaAmount:
        size = files = 0
        for charge in self.charges:
            if key in charge.keys and not charge.is_orphans:
                size, files = size + charge.size, files + charge.files
        if not (before := self._used.get(key)):
            totals, (kind, id) = self._tree.usage.totals, key
            top = WORK_INO if kind is QuotaKind.JOBS else ROOT_INO
            now = totals.of(id) if kind is QuotaKind.FOLDER else totals.of(top, id)
            before = self._used[key] = QuotaAmount(now.size - size, now.files - files)
        for orphan in self.open_orphans(key) if self._orphans else ():
            size, files = size + orphan.allocated, files + 1
        return QuotaAmount(before.size + size, before.files + files)

    def room(self, key: QuotaKey) -> QuotaRoom:
        quota, used = self._table.get(key), self.used(key)
        return QuotaRoom(
            (quota.size or math.inf) - used.size, (quota.files or math.inf) - used.files
        )

    def open_orphans(self, key: QuotaKey) -> Iterator[Inode]:
        return (orphan for orphan in self._all_open_orphans() if key in self._keys_of(orphan))

    def _all_open_orphans(self) -> list[Inode]:
        found = map(self._tree.find, sorted(self._handles.open_among(self._orphans)))
        return [inode for inode in found if inode and not inode.nlink]

    def _keys_of(self, orphan: Inode) -> list[QuotaKey]:
        path = self._tree.usage.path(orphan.parent)
        # Its owner answers for it even if its folder has gone. The trash's files do not count.
        is_apart = path and path[-1] != ROOT_INO and path[-1] in self._tree.usage.tops
        return self._table.keys_for(path if is_apart else (*path[:-1], ROOT_INO), orphan.uid)

    def _quotas_changed(self) -> None:
        self._used.clear()
        self._store.after(self._used.clear)

    def _charged(self, folders: Folders, uid: int, size: int, files: int) -> None:
        if keys := self._table.keys_for(folders, uid):
            self._note(_MeteredCharge(keys, size, files))

    def _note(self, charge: _MeteredCharge) -> None:
        if not self.charges:
            self._store.after(self._add_up)
        self.charges.append(charge)
        self._store.on_rollback(self.charges.pop)

    def _add_up(self) -> None:
        for keys, size, files, is_orphans in self.charges:
            for key in () if is_orphans else keys:
                if before := self._used.get(key):
                    self._used[key] = QuotaAmount(before.size + size, before.files + files)
        self.charges.clear()

    def _inode_created(self, change: InodeCreated) -> None:
        if not (inode := change.inode).nlink:
            self._orphans.add(inode.ino)
            self._note(_MeteredCharge(self._keys_of(inode), inode.allocated, 1, is_orphans=True))

    def _inode_updated(self, change: InodeUpdated) -> None:
        before, after = change.before, change.after
        if before.nlink and after.nlink:
            return
        if not after.nlink and after.parent != OLD_VERSION:
            self._orphans.add(after.ino)
        # One that only passes to the folder above is in the same quotas as before.
        is_same = (before.nlink, before.uid, before.allocated) == (0, after.uid, after.allocated)
        if self._handles.holders(after.ino) and (after.nlink or not is_same):
            for inode, sign in ((before, -1), (after, 1)):
                if not inode.nlink:
                    size = sign * inode.allocated
                    self._note(_MeteredCharge(self._keys_of(inode), size, sign, is_orphans=True))

    def _entry_removed(self, change: EntryRemoved) -> None:
        if change.inode.nlink or not change.inode.is_folder:
            return
        for orphan in self._all_open_orphans():  # or removing its folder would free it
            if orphan.parent == change.inode.ino:
                self._tree.update(orphan.ino, parent=change.folder)

    def _inodes_erased(self, changes: list[InodeErased]) -> None:
        for change in changes:
            self._orphans.discard(change.inode.ino)
