"""Takes the plain name from a lock or journal that its own program has removed.

Restored beside its data, it would block git, or make SQLite undo a committed transaction. But one
that went in the same `rm -rf` as its data may be needed. So it becomes a version only if it was new
when it went, and the next removal in its folder's tree comes after a pause.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from sectorfs.master.fs.trash.area import TrashArea
from sectorfs.master.fs.trash.earlier import JUST_WRITTEN, SHORTEST_PAUSE, remember
from sectorfs.master.fs.trash.versions import TrashNames
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree

ENDINGS = (b".lock", b"-journal", b"-wal", b"-shm")
MOST_IN_A_FOLDER = 16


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
        self._watched: OrderedDict[int, _WatchedFolder] = OrderedDict()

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
        for name, inode in files.items():
            if name.endswith(ENDINGS) and inode.is_file and now - inode.mtime < JUST_WRITTEN:
                watched = self._watched.get(folder)
                if not watched or watched.counterpart != counterpart:
                    remember(self._watched, folder, watched := _WatchedFolder(counterpart, now, {}))
                if name in watched.removed or len(watched.removed) < MOST_IN_A_FOLDER:
                    watched.removed[name] = now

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
