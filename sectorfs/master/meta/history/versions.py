"""The list of snapshots, and the old versions of inodes that they show.

Taking a snapshot only starts a new generation. Each inode carries the generation of its last
change, so a snapshot shows the live inode while that is older than its own. At the first change
afterwards, `preserve` keeps the old version: the row, the slices, the xattrs and the names. It
does so only if the inode lay in the snapshot's tree, so a snapshot pins nothing outside it.

An old version is stored as an inode of its own, with no name. So its extents are counted,
repaired, compacted and released like those of any file.

A set of snapshots is an integer here, with bit N for the Nth of `VersionHistory.snapshots`.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec.structs import astuple, replace

from sectorfs.master.meta.changes import VersionsKept
from sectorfs.master.meta.history.ahead import NeighbourGuesses, ShownInode
from sectorfs.master.meta.inode import OLD_VERSION, Inode
from sectorfs.master.meta.inode_rows import InodeRows
from sectorfs.master.meta.store.sets import in_sets, insert_rows
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.namespace import WORK_INO

RETIRED = 2  # as `dropped`: it shows nothing, and its old versions are being passed on
REMEMBERED = 65536  # folders
# A hidden tree has no entry, or one without a cookie, so it is in no snapshot.
_NAMES = "FROM entries WHERE cookie > 0 AND ino = ?"
_OF_NEW_VERSIONS = "t ON t.ino = v.ino WHERE kept_as BETWEEN ? AND ?"
_OWN_COLUMNS = {"ino": "kept_as", "nlink": "1", "parent": str(OLD_VERSION)}
_COPY_ROWS = (
    "INSERT INTO inodes SELECT "
    + ", ".join(_OWN_COLUMNS.get(column, f"t.{column}") for column in Inode.__struct_fields__)
    + f" FROM old_versions v JOIN inodes {_OF_NEW_VERSIONS}"
)
_COPY_NAMES = (
    "INSERT INTO old_names SELECT kept_as, t.parent, name, cookie "
    f"FROM old_versions v JOIN entries {_OF_NEW_VERSIONS} AND cookie > 0"
)
_COPY_SLICES = (
    "INSERT INTO slices SELECT kept_as, position, length, extent, extent_offset "
    f"FROM old_versions v JOIN slices {_OF_NEW_VERSIONS}"
)
_COPY_XATTRS = (
    "INSERT INTO xattrs SELECT kept_as, name, value "
    f"FROM old_versions v JOIN xattrs {_OF_NEW_VERSIONS}"
)

Settings = tuple[int, int]  # replication and sites, as `Tree.policy` gives them


class Snapshot(msgspec.Struct, frozen=True):
    """One row of the table of snapshots."""

    generation: int
    slot: int  # its part of an inode number
    folder: int
    name: bytes
    taken: int
    uid: int  # who owned the folder
    period: str  # of the schedule that took it, if one did
    replication: int  # what the folder set or inherited
    sites: int  # likewise
    dropped: int = 0  # 1 once it has lost its name. It lasts while a file in it is open
    holds_copies: int = 0  # 1 if live files have more copies for its sake than they ask for


class OldVersion(NamedTuple):
    """One row of the table of old versions."""

    kept_as: int
    ino: int
    born: int
    died: int
    nlink: int
    parent: int
    keeper: int


class FolderPosition(NamedTuple):
    """Where a folder lay in a snapshot."""

    depth: int
    settings: Settings


class VersionHistory:
    """Keeps old versions, and works out which snapshots show what."""

    def __init__(self, store: Store, rows: InodeRows) -> None:
        self.guesses = NeighbourGuesses(store, rows)
        self._store = store
        self._rows = rows
        # What lay where in a snapshot never changes, so these hold until the list does.
        self._reach: dict[int, int] = {}
        self._positions: LRUCache[tuple[int, int], FolderPosition] = LRUCache(REMEMBERED)
        self._settings: LRUCache[tuple[int, int], set[Settings]] = LRUCache(REMEMBERED)
        stored = store.rows(
            "SELECT * FROM snapshots WHERE dropped < ? ORDER BY generation", RETIRED
        )
        self._use([Snapshot(*row) for row in stored])

    def add(self, snapshot: Snapshot) -> None:
        row = astuple(snapshot)
        self._store.write(f"INSERT INTO snapshots VALUES ({', '.join('?' * len(row))})", *row)
        self._change_to([*self.snapshots, snapshot])

    def mark(self, snapshot: Snapshot, column: str) -> None:
        """Sets one of its flags."""
        generation = snapshot.generation
        self._store.write(f"UPDATE snapshots SET {column} = 1 WHERE generation = ?", generation)
        self._change_to(
            [replace(s, **{column: 1}) if s.generation == generation else s for s in self.snapshots]
        )

    def retire(self, snapshot: Snapshot) -> None:
        """Nothing more is kept for it. Its row stays until its old versions have been passed on."""
        sql = "UPDATE snapshots SET dropped = ? WHERE generation = ?"
        self._store.write(sql, RETIRED, snapshot.generation)
        self._change_to([s for s in self.snapshots if s.generation != snapshot.generation])

    def retired(self) -> list[Snapshot]:
        rows = self._store.rows("SELECT * FROM snapshots WHERE dropped = ?", RETIRED)
        return [Snapshot(*row) for row in rows]

    def of_folder(self, folder: int) -> list[Snapshot]:
        """The folder's own snapshots that have a name, the oldest first."""
        return [s for s in self.members(self._taken_of.get(folder, 0)) if not s.dropped]

    def members(self, group: int) -> Iterator[Snapshot]:
        while group:
            lowest = group & -group
            yield self.snapshots[lowest.bit_length() - 1]
            group ^= lowest

    def newest(self, group: int) -> Snapshot:
        return self.snapshots[group.bit_length() - 1]

    def at(self, generation: int) -> int:
        """The set of just that snapshot, or an empty one if it is gone."""
        return self._between(generation - 1, generation)

    def preserve(self, inodes: list[Inode]) -> None:
        """Must come before any change to an inode whose generation is below `latest`."""
        live = [inode for inode in inodes if inode.parent != OLD_VERSION]
        shown = self._with_keepers(live)
        if len(shown) == len(live) == 1:
            guessed = self.guesses.beside(live[0].ino, self.latest, self._with_keepers)
            shown += guessed
            live += [inode for inode, _ in guessed]
        if shown:
            self._keep(shown)
        self._rows.advance(live, self.latest)

    def showing(self, inode: Inode) -> int:
        """The snapshots that show this stored inode, whether it is live or an old version."""
        span, ino, folders = self._whereabouts(inode)
        group = self._taken_of.get(ino, 0)
        for folder in folders:
            group |= self.reach(folder)
        return group & span

    def reach(self, folder: int) -> int:
        """The snapshots whose tree has the folder."""
        if (found := self._reach.get(folder)) is not None:
            return found
        found, ahead = 0, [(folder, self._between(0, self.latest))]
        while ahead:
            ino, span = ahead.pop()
            if (known := self._reach.get(ino)) is not None:
                found |= known & span
                continue
            found |= self._taken_of.get(ino, 0) & span
            ahead += [(up, span & when) for up, when in self._parents(ino).items() if span & when]
        if len(self._reach) >= REMEMBERED:
            self._reach.clear()
        self._reach[folder] = found
        return found

    def stored_at(self, snapshot: Snapshot, ino: int) -> tuple[Inode, OldVersion | None] | None:
        """The stored inode that holds what `ino` was then. It may have lain outside the tree."""
        live = self._rows.find(ino)
        if live and live.generation < snapshot.generation:
            return None if live.parent == OLD_VERSION else (live, None)
        sql = "SELECT * FROM old_versions WHERE ino = ? AND died >= ? ORDER BY died LIMIT 1"
        row = self._store.row(sql, ino, snapshot.generation)
        if row and (old := OldVersion(*row)).born < snapshot.generation:
            kept = self._rows.find(old.kept_as)
            return (kept, old) if kept else None
        return None

    def inode_at(self, snapshot: Snapshot, ino: int) -> Inode | None:
        if not (found := self.stored_at(snapshot, ino)):
            return None
        inode, old = found
        return replace(inode, ino=ino, nlink=old.nlink, parent=old.parent) if old else inode

    def lineage_at(self, snapshot: Snapshot, folder: int) -> Iterator[Inode]:
        """A folder in the snapshot's tree, then each above it up to the snapshot's own."""
        while inode := self.inode_at(snapshot, folder):
            yield inode
            if folder == snapshot.folder:
                return
            folder = inode.parent

    def position(self, snapshot: Snapshot, folder: int) -> FolderPosition:
        """The folder must be in the snapshot's tree."""
        if not (found := self._positions.get((snapshot.generation, folder))):
            lineage = list(self.lineage_at(snapshot, folder))
            replication = next(filter(None, (f.replication for f in lineage)), snapshot.replication)
            sites = next(filter(None, (f.sites for f in lineage)), snapshot.sites)
            found = FolderPosition(len(lineage) - 1, (replication, sites))
            self._positions[snapshot.generation, folder] = found
        return found

    def settings_of(self, file: Inode) -> set[Settings]:
        """The policies that a stored file had in the snapshots that show it."""
        span, _, folders = self._whereabouts(file)
        inherited: set[Settings] = set()
        for folder in folders:
            key = folder, self.reach(folder) & span
            if key not in self._settings:
                shown = self.members(key[1])
                self._settings[key] = {self.position(s, folder).settings for s in shown}
            inherited |= self._settings[key]
        return {(file.replication or count, file.sites or sites) for count, sites in inherited}

    def names_of(self, stored: Inode, limit: int) -> list[tuple[int, bytes]]:
        where = "old_names WHERE kept_as" if stored.parent == OLD_VERSION else "entries WHERE ino"
        return self._store.rows(f"SELECT parent, name FROM {where} = ? LIMIT ?", stored.ino, limit)

    def old_version(self, kept_as: int) -> OldVersion | None:
        row = self._store.row("SELECT * FROM old_versions WHERE kept_as = ?", kept_as)
        return OldVersion(*row) if row else None

    def _with_keepers(self, inodes: list[Inode]) -> list[ShownInode]:
        """Those that a snapshot shows."""
        shown = []
        alike: dict[tuple[int, int], int] = {}  # the keeper of files with one name, or 0
        for inode in inodes:
            key = inode.parent, inode.generation
            if inode.nlink != 1 or (keeper := alike.get(key)) is None:
                showing = self.showing(inode)
                keeper = self.newest(showing).generation if showing else 0
                if inode.nlink == 1:
                    alike[key] = keeper
            if keeper:
                shown.append((inode, keeper))
        return shown

    def _keep(self, shown: Sequence[ShownInode]) -> None:
        store, rows = self._store, []
        copies = {_COPY_ROWS: None, _COPY_NAMES: None}
        for inode, keeper in shown:
            kept_as = WORK_INO + store.next_id("inode")
            span = inode.generation, self.latest
            rows.append((kept_as, inode.ino, *span, inode.nlink, inode.parent, keeper))
            if inode.allocated:
                copies[_COPY_SLICES] = None
            if inode.xattr_bytes:
                copies[_COPY_XATTRS] = None
        for some in in_sets(rows):
            insert_rows(store, "old_versions", some)
        for copy in copies:
            store.write(copy, rows[0][0], rows[-1][0])
        store.on_rollback(lambda: self._rows.forget(row[0] for row in rows))
        store.emit(VersionsKept(len(rows)))

    def _whereabouts(self, stored: Inode) -> tuple[int, int, list[int]]:
        """The snapshots of its lifetime, its live number, and the folders that named it."""
        if stored.parent != OLD_VERSION:
            span, ino = self._between(stored.generation, self.latest), stored.ino
            if not (span and stored.nlink):
                return 0, ino, []
            if stored.nlink == 1:
                return span, ino, [stored.parent]
            sql = f"SELECT DISTINCT parent {_NAMES}"
        elif old := self.old_version(stored.ino):
            span, ino = self._between(old.born, old.died), old.ino
            if old.nlink == 1:
                return span, ino, [old.parent]
            sql = "SELECT DISTINCT parent FROM old_names WHERE kept_as = ?"
        else:
            return 0, 0, []
        return span, ino, self._store.column(sql, stored.ino)

    def _parents(self, folder: int) -> dict[int, int]:
        """Each folder that has listed this one, with the snapshots of those times."""
        parents = defaultdict[int, int](int)
        if live := self._rows.find(folder):
            for parent in self._store.column(f"SELECT parent {_NAMES}", folder):
                parents[parent] |= self._between(live.generation, self.latest)
        if not live or live.generation:
            for parent, born, died in self._store.rows(
                "SELECT n.parent, born, died FROM old_versions v "
                "JOIN old_names n ON n.kept_as = v.kept_as WHERE v.ino = ?",
                folder,
            ):
                parents[parent] |= self._between(born, died)
        return parents

    def _between(self, born: int, died: int) -> int:
        """The snapshots whose generation is above `born`, and not above `died`."""
        first, end = bisect.bisect(self._generations, born), bisect.bisect(self._generations, died)
        return (1 << end) - (1 << first) if first < end else 0

    def _change_to(self, snapshots: list[Snapshot]) -> None:
        before = self.snapshots
        self._store.on_rollback(lambda: self._use(before))
        self._use(snapshots)

    def _use(self, snapshots: list[Snapshot]) -> None:
        self.snapshots = snapshots  # the oldest first
        self.latest = snapshots[-1].generation if snapshots else 0
        self.by_slot = {snapshot.slot: snapshot for snapshot in snapshots}
        self._generations = [snapshot.generation for snapshot in snapshots]
        self._taken_of: dict[int, int] = {}
        for index, snapshot in enumerate(snapshots):
            self._taken_of[snapshot.folder] = self._taken_of.get(snapshot.folder, 0) | 1 << index
        self._reach = {}
        self._positions, self._settings = LRUCache(REMEMBERED), LRUCache(REMEMBERED)
