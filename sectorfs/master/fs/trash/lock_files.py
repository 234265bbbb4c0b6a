"""Takes the plain name from a lock or journal that its own program has removed.

Restored beside its data, it would block git, or make SQLite undo a committed transaction. But one
that went in the same `rm -rf` as its data may be needed. So it becomes a version only if it was new
when it went, and the next removal in its folder's tree comes after a pause. A journal whose
database has gone before that pause keeps its name, since it may hold committed transactions.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from cachetools import LRUCache

from sectorfs.master.fs.trash.area import TrashArea
from sectorfs.master.fs.trash.versions import TrashNames
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree

JOURNAL_ENDINGS = (b"-journal", b"-wal", b"-shm")
ENDINGS = (b".lock", *JOURNAL_ENDINGS)
JUST_WRITTEN = 10 * 10**9
SHORTEST_PAUSE = 2 * 10**9
REMEMBERED = 1 << 16  # names
MOST_IN_A_FOLDER = 1024  # since other requests wait while they are renamed


@dataclass(slots=True)
class _WatchedFolder:
    counterpart: int
    last_removal: int  # in its tree
    removed: dict[bytes, int]  # when each lock or journal went


class StaleLockFiles:
    """Watches the live folders that have just lost such a file."""

    def __init__(self, store: Store, tree: Tree, area: TrashArea, names: TrashNames) -> None:
        self._store = store
        self._tree = tree
        self._area = area
        self._names = names
        self._watched: LRUCache[int, _WatchedFolder] = LRUCache(
            REMEMBERED, lambda watched: 1 + len(watched.removed)
        )

    def before_removal(self, folder: int, now: int) -> None:
        """For the removal of the folder, or of files in it."""
        for above in filter(self._watched.__contains__, self._tree.usage.path(folder)):
            watched = self._watched[above]
            if now - watched.last_removal > SHORTEST_PAUSE:
                self._make_versions(above)
            else:
                watched.last_removal = now

    def note_removals(
        self, folder: int, counterpart: int, files: Mapping[bytes, Inode], now: int
    ) -> None:
        """The files still have their names."""
        if watched := self._watched.get(folder):
            for name, ending in itertools.product(files, JOURNAL_ENDINGS):
                watched.removed.pop(name + ending, None)
        for name, inode in files.items():
            if not (name.endswith(ENDINGS) and inode.is_file and now - inode.mtime < JUST_WRITTEN):
                continue
            if name.endswith(JOURNAL_ENDINGS):
                database = name.rpartition(b"-")[0]
                if database in files or self._is_in_trash_alone(folder, counterpart, database):
                    continue
            if not watched or watched.counterpart != counterpart:
                watched = _WatchedFolder(counterpart, now, {})
            if name in watched.removed or len(watched.removed) < MOST_IN_A_FOLDER:
                watched.removed[name] = now
            self._watched[folder] = watched  # which also counts its names anew

    def _is_in_trash_alone(self, folder: int, counterpart: int, name: bytes) -> bool:
        return not self._tree.child(folder, name) and bool(self._names.taken(counterpart, [name]))

    def _make_versions(self, folder: int) -> None:
        watched = self._watched.pop(folder)
        self._store.on_rollback(lambda: self._watched.setdefault(folder, watched))
        if not self._area.contains(counterpart := watched.counterpart):
            return  # it has been restored or purged
        for name, removed in watched.removed.items():
            if (copy := self._names.find(counterpart, name)) and copy.ctime == removed:
                # The folder is to come back as that removal left it.
                mtime = max(removed, self._tree.get(counterpart).mtime)
                self._names.demote(counterpart, name, copy, mtime=mtime)
