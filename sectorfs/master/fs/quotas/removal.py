"""A folder's quota goes to the trash with it, and holds again once the folder is restored.

A restore is not refused for the folder's own quota. The trash may have gathered more than that, and
the folder is then like one whose quota was lowered.
"""

from sectorfs.master.fs.quotas.table import Quota, QuotaKind, QuotaTable
from sectorfs.master.meta.changes import EntryAdded, EntryRemoved, FolderTrashed
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import ROOT_INO


class RemovedQuotas:
    """Keeps the table in step with folders that are removed, restored or purged."""

    def __init__(self, store: Store, tree: Tree, table: QuotaTable, trash: int) -> None:
        self._path = tree.usage.path
        self._table = table
        self._trash = trash
        store.changes.subscribe(FolderTrashed, self._folder_trashed)
        store.changes.subscribe(EntryRemoved, self._entry_removed)
        store.changes.subscribe(EntryAdded, self._entry_added)

    def _folder_trashed(self, change: FolderTrashed) -> None:
        if quota := self._table.folders.get(change.ino):
            self._table.put((QuotaKind.TRASHED, change.copy), quota)

    def _entry_removed(self, change: EntryRemoved) -> None:
        if change.inode.nlink:
            return
        if (ino := change.inode.ino) in self._table.folders:
            self._table.put((QuotaKind.FOLDER, ino), Quota())
        elif ino in self._table.trashed:
            self._table.put((QuotaKind.TRASHED, ino), Quota())

    def _entry_added(self, change: EntryAdded) -> None:
        if not (self._table.trashed and change.moved_from and change.inode.is_folder):
            return
        if self._path(change.moved_from)[-1] == self._trash:
            for ino, quota in list(self._table.trashed.items()):
                if ROOT_INO in self._path(ino):
                    self._table.put((QuotaKind.TRASHED, ino), Quota())
                    self._table.put((QuotaKind.FOLDER, ino), quota)
