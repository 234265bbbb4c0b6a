"""Presents snapshots as read-only trees, below the `.snapshots` of each folder.

It answers for the numbers of numbers.py what `Tree` answers for live inodes. The parents lead up
through `.snapshots` to the live tree, so paths and permissions are checked as they are elsewhere.
"""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from sectorfs.auth.audience import Audience, rights_beyond
from sectorfs.errors import SectorError
from sectorfs.master.meta.history.numbers import (
    DEPTHS,
    FIRST_SNAPSHOT_INO,
    is_snapshots_folder,
    number_of,
    snapshots_folder_of,
    split,
)
from sectorfs.master.meta.history.versions import Snapshot, VersionHistory
from sectorfs.master.meta.inode import OLD_VERSION, Inode
from sectorfs.master.meta.inode_rows import InodeRows
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.namespace import FOLDER_SIZE
from sectorfs.protocol.snapshots import SNAPSHOTS_NAME

FOLDERS_REMEMBERED = 4096
_EVERY_NAME = 1 << 20
_SEARCH = 0o111

_COLUMNS = ", ".join(f"i.{column}" for column in Inode.__struct_fields__)
_UNCHANGED = (
    f"SELECT name, cookie, i.ino, i.nlink, {_COLUMNS} FROM entries e "
    "JOIN inodes i ON i.ino = e.ino WHERE e.parent = ? AND cookie > 0 AND i.generation < ? "
)
_CHANGED = (
    f"SELECT name, cookie, v.ino, v.nlink, {_COLUMNS} FROM old_names e "
    "JOIN old_versions v ON v.kept_as = e.kept_as JOIN inodes i ON i.ino = e.kept_as "
    "WHERE e.parent = ? AND v.born < ? AND v.died >= ? "
)


class ShownEntry(NamedTuple):
    name: bytes
    cookie: int
    inode: Inode


def read_only() -> SectorError:
    return SectorError(errno.EROFS, "a snapshot cannot be changed: copy from it with `cp -a`")


class SnapshotView:
    """Reads inodes, entries and names by their numbers in snapshots."""

    def __init__(
        self,
        store: Store,
        rows: InodeRows,
        history: VersionHistory,
        lineage: Callable[[int], Iterator[Inode]],
        now: int,
    ) -> None:
        self.version = now  # of every `.snapshots`. It grows with each snapshot taken or dropped
        # The `.snapshots` that were last asked about, whose names clients may have cached.
        self.visited: LRUCache[int, None] = LRUCache(FOLDERS_REMEMBERED)
        self._store = store
        self._rows = rows
        self._history = history
        self._lineage = lineage

    def find(self, number: int) -> Inode | None:
        self._store.depend_on(self._store.position)
        slot, depth, ino = split(number)
        if is_snapshots_folder(number):
            return self._snapshots_folder(ino)
        snapshot = self._history.by_slot.get(slot)
        if not snapshot or not (inode := self._history.inode_at(snapshot, ino)):
            return None
        if not inode.is_folder:
            if inode.nlink == 1 and self._is_shown(snapshot, depth, inode.parent):
                return replace(inode, ino=number, parent=number_of(slot, depth, inode.parent))
            names = self.names(number, 1)
            return replace(inode, ino=number, parent=names[0][0]) if names else None
        if not self._is_shown(snapshot, depth, ino):
            return None
        position = self._history.position(snapshot, ino)
        if position.depth > depth:
            return replace(inode, ino=number, parent=number_of(slot, depth, inode.parent))
        if depth and not self._is_guarded_as_before(snapshot, ino):
            return None
        replication, sites = position.settings
        parent = snapshots_folder_of(ino)
        return replace(inode, ino=number, parent=parent, replication=replication, sites=sites)

    def is_dropped(self, number: int) -> bool:
        snapshot = self._history.by_slot.get(split(number)[0])
        return bool(snapshot and snapshot.dropped)

    def stored(self, number: int) -> int:
        """The number under which its slices and xattrs are stored just now."""
        slot, _, ino = split(number)
        snapshot = self._history.by_slot.get(slot)
        found = snapshot and self._history.stored_at(snapshot, ino)
        return found[0].ino if found else number

    def number_for(self, kept_as: int) -> int:
        """A number that shows this old version, or else 0."""
        old = self._history.old_version(kept_as)
        kept = self._rows.find(kept_as)
        for snapshot in self._history.members(self._history.showing(kept) if kept else 0):
            if old and not snapshot.dropped:
                return number_of(snapshot.slot, 0, old.ino)
        return 0

    def child(self, folder: int, name: bytes) -> Inode | None:
        if is_snapshots_folder(folder):
            found = self._snapshots_in(folder, name)
        else:
            found = self._select(folder, "name = ?", name, "name", 1)
        return self.find(found[0].inode.ino) if found else None

    def entries(self, folder: int, after: int, limit: int) -> list[ShownEntry]:
        """In the order of their cookies."""
        if is_snapshots_folder(folder):
            return [entry for entry in self._snapshots_in(folder) if entry.cookie > after][:limit]
        return self._select(folder, "cookie > ?", after, "cookie", limit)

    def entries_by_name(self, folder: int, after: bytes, limit: int) -> list[ShownEntry]:
        if is_snapshots_folder(folder):
            later = [entry for entry in self._snapshots_in(folder) if entry.name > after]
            return sorted(later, key=lambda entry: entry.name)[:limit]
        return self._select(folder, "name > ?", after, "name", limit)

    def names(self, number: int, limit: int) -> list[tuple[int, bytes]]:
        slot, depth, ino = split(number)
        if is_snapshots_folder(number):
            return [(ino, SNAPSHOTS_NAME)]
        snapshot = self._history.by_slot.get(slot)
        if not snapshot or not (found := self._history.stored_at(snapshot, ino)):
            return []
        if found[0].is_folder and self._history.position(snapshot, ino).depth == depth:
            return [(snapshots_folder_of(ino), snapshot.name)]
        shown = (
            (number_of(slot, depth, folder), name)
            for folder, name in self._history.names_of(found[0], _EVERY_NAME)
            if self._is_shown(snapshot, depth, folder)
        )
        return list(itertools.islice(shown, limit))

    def links(self, number: int, limit: int) -> list[tuple[int, tuple[bytes, ...]]]:
        """Its folders and the paths from them, as privileges see them: with no `.snapshots/X`."""
        return [
            (folder, () if is_snapshots_folder(folder) or folder < FIRST_SNAPSHOT_INO else (name,))
            for folder, name in self.names(number, limit)
        ]

    def _snapshots_folder(self, ino: int) -> Inode | None:
        """Whoever may list the folder may list its snapshots, and only its owner changes them."""
        folder = self._rows.find(ino)
        if not (folder and folder.is_folder and folder.nlink) or folder.parent == OLD_VERSION:
            return None
        number = snapshots_folder_of(ino)
        self.visited[number] = None
        mode = stat.S_IFDIR | stat.S_IRWXU | folder.mode & 0o055
        times = folder.atime, self.version, self.version
        return Inode(
            number,
            mode,
            1,
            folder.uid,
            folder.gid,
            0,
            FOLDER_SIZE,
            0,
            *times,
            self.version,
            0,
            ino,
            acl=folder.acl,
        )

    def _snapshots_in(self, number: int, name: bytes | None = None) -> list[ShownEntry]:
        """The folder's own snapshots, and its part of those above. The nearest gets a name."""
        self._store.depend_on(self._store.position)
        history, ino = self._history, split(number)[2]
        found: dict[bytes, ShownEntry] = {}
        for above in self._lineage(ino):
            for snapshot in history.of_folder(above.ino):
                is_wanted = name in (None, snapshot.name) and snapshot.name not in found
                if is_wanted and self._is_shown(snapshot, 0, ino):
                    depth = history.position(snapshot, ino).depth
                    if depth < DEPTHS and (top := self.find(number_of(snapshot.slot, depth, ino))):
                        found[snapshot.name] = ShownEntry(snapshot.name, snapshot.generation, top)
        return sorted(found.values(), key=lambda entry: entry.cookie)

    def _select(
        self,
        folder: int,
        condition: str,
        value: int | bytes,
        order: Literal["name", "cookie"],
        limit: int,
    ) -> list[ShownEntry]:
        slot, depth, ino = split(folder)
        if not (snapshot := self._history.by_slot.get(slot)):
            return []
        generation, rest = snapshot.generation, f"AND {condition} ORDER BY {order} LIMIT ?"
        rows = self._store.rows(_UNCHANGED + rest, ino, generation, value, limit)
        rows += self._store.rows(_CHANGED + rest, ino, generation, generation, value, limit)
        rows.sort(key=lambda row: row[0 if order == "name" else 1])
        entries = []
        for name, cookie, live, nlink, *columns in rows[:limit]:
            number = number_of(slot, depth, live)
            inode = replace(Inode(*columns), ino=number, nlink=nlink, parent=folder)
            entries.append(ShownEntry(name, cookie, inode))
        return entries

    def _is_shown(self, snapshot: Snapshot, depth: int, folder: int) -> bool:
        history = self._history
        if not history.reach(folder) & history.at(snapshot.generation):
            return False
        return not depth or history.position(snapshot, folder).depth >= depth

    def _is_guarded_as_before(self, snapshot: Snapshot, folder: int) -> bool:
        """Whether everyone who can reach the folder now could reach it in the snapshot.

        If not, its own `.snapshots` would be a way around a folder that was closed at the time.
        """
        now = {above.ino: above for above in self._lineage(folder)}
        for then in itertools.islice(self._history.lineage_at(snapshot, folder), 1, None):
            live = now.get(then.ino)
            is_same_owner = live and (live.uid, live.gid) == (then.uid, then.gid)
            may_search = live.mode & _SEARCH if live and is_same_owner else _SEARCH
            if may_search & ~then.mode:
                return False
            if live and is_same_owner:
                if (live.acl or then.acl) and rights_beyond(live, then) & os.X_OK:
                    return False
            elif then.acl and not Audience.of(then).everyones & os.X_OK:
                return False
        return snapshot.folder in now
