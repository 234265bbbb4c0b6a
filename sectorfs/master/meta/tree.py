"""The tables of inodes and entries. Permissions and the rules of POSIX are left to `fs`."""

import errno
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from sectorfs.errors import SectorError
from sectorfs.master.meta.changes import (
    InodeCreated,
    InodeErased,
    InodeUpdated,
    LeaseRevoked,
    VersionsKept,
)
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO, is_snapshots_folder
from sectorfs.master.meta.history.versions import VersionHistory
from sectorfs.master.meta.history.view import SnapshotView, read_only
from sectorfs.master.meta.inode import ATTR_COLUMNS, OLD_VERSION, Inode, attr_from
from sectorfs.master.meta.inode_rows import InodeRows, check_range
from sectorfs.master.meta.names import NameCache
from sectorfs.master.meta.store.sets import insert_rows, marks
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.usage.ledger import UsageLedger
from sectorfs.master.meta.usage.recount import Recount
from sectorfs.protocol.namespace import (
    FOLDER_SIZE,
    JOBS_INO,
    JOBS_NAME,
    ROOT_INO,
    WORK_INO,
    Entry,
)

LAST_COOKIE = (1 << 62) - 1

_LIST = (
    f"SELECT name, cookie, {', '.join(f'i.{column}' for column in ATTR_COLUMNS)} "
    "FROM entries e JOIN inodes i ON i.ino = e.ino "
    "WHERE e.parent = ? AND cookie > ? ORDER BY cookie LIMIT ?"
)
_CHILDREN = "FROM entries e JOIN inodes i ON i.ino = e.ino WHERE e.parent = ?"
_IS_FOLDER = f"mode / 4096 = {stat.S_IFDIR // 4096}"
_SUBFOLDERS = f"SELECT i.ino {_CHILDREN} AND {_IS_FOLDER}"
_SAMPLE = (
    f"SELECT name, ino FROM entries WHERE parent + 0 = ? AND ino IN (SELECT MIN(i.ino) {_CHILDREN} "
    f"GROUP BY CASE WHEN {_IS_FOLDER} THEN i.ino ELSE 0 END, uid, flags, scratch, from_job)"
)


class Tree:
    """Reads and writes inodes and entries.

    It emits the change records of inodes. Those of entries come from `fs.links`, because one
    rename changes several rows. It reads snapshots as it reads the live tree, and keeps for them
    what a change would overwrite.
    """

    def __init__(self, store: Store, clock: Callable[[], int] = time.time_ns) -> None:
        self.now = clock
        self.count: int = store.value("SELECT COUNT(*) FROM inodes")
        self._store = store
        self._rows = rows = InodeRows(store)
        self._names = NameCache(store)
        self.find, self.load = rows.find, rows.load
        self.history = VersionHistory(store, rows)
        self._guesses = self.history.guesses
        self.snapshots = SnapshotView(store, rows, self.history, self.lineage, clock())
        rows.find_in_snapshots = self.snapshots.find
        # Until that is durable, its holder could still send changes to a restarted master.
        store.changes.subscribe(LeaseRevoked, lambda revoked: rows.mark_changed(revoked.ino))
        store.changes.subscribe_after((InodeCreated, InodeErased, VersionsKept), self._recount)
        self.usage = UsageLedger(store, rows.find)
        if self.usage.totals.need_recount:
            for _ in Recount(store, self.usage).run():
                pass

    def create_root(self, uid: int, gid: int) -> None:
        """Makes the root and the other folders that have fixed numbers, unless they exist."""
        if self.find(ROOT_INO):
            return
        with self._store.transaction():
            self.make(stat.S_IFDIR | 0o755, uid, gid, ROOT_INO, ino=ROOT_INO, nlink=3)
            for ino in (JOBS_INO, WORK_INO):
                self.make(stat.S_IFDIR | 0o1777, 0, 0, ROOT_INO, ino=ino)
            self.add_entry(ROOT_INO, JOBS_NAME, JOBS_INO)

    def get(self, ino: int) -> Inode:
        if inode := self.find(ino):
            return inode
        raise SectorError(errno.ESTALE, "the file has been removed")

    def make(self, mode: int, uid: int, gid: int, parent: int, **columns: Any) -> Inode:
        """Creates an inode. Its link count includes one name, which the caller must add."""
        if (ino := columns.pop("ino", 0)) and self.find(ino):
            raise SectorError(errno.EINVAL, f"the inode number {ino} is in use")
        ino = _checked(ino or WORK_INO + self._store.next_id("inode"))
        columns["generation"] = self.history.latest
        nlink, size = (2, FOLDER_SIZE) if stat.S_ISDIR(mode) else (1, 0)
        now = self.now()
        blank = Inode(
            ino, mode, nlink, uid, gid, 0, size, 0, now, now, now, 1, 0, parent, btime=now
        )
        inode = msgspec.structs.replace(blank, **columns)
        check_range((mode, uid, gid, *columns.values()))
        self._rows.put(ino, None, inode)
        if inode.is_folder and ino != ROOT_INO:
            self._names.fill(ino, ())
        self._store.emit(InodeCreated(inode))
        return inode

    def make_like(self, file: Inode, parent: int, now: int, **columns: int) -> Inode:
        """Like `make`, with the attributes of a file. The caller copies its slices and xattrs."""
        inode = msgspec.structs.replace(
            file,
            ino=_checked(WORK_INO + self._store.next_id("inode")),
            nlink=1,
            ctime=now,
            parent=parent,
            scratch=0,
            generation=self.history.latest,
            **columns,
        )
        self._rows.put(inode.ino, None, inode)
        self._store.emit(InodeCreated(inode))
        return inode

    def update(self, ino: int, **columns: int | bytes) -> Inode:
        before = self.preserve(ino)
        if ino in self._guesses.unused:
            self._guesses.note_use(ino)
        inode = msgspec.structs.replace(before, **columns)
        check_range(columns.values())
        self._rows.put(ino, before, inode)
        self._store.emit(InodeUpdated(before, inode))
        return inode

    def preserve(self, ino: int) -> Inode:
        """Keeps the inode for the snapshots that show it, and returns it.

        The methods here do that themselves. Call it before changing slices or xattrs.
        """
        inode = self.get(ino)
        if ino >= FIRST_SNAPSHOT_INO:
            raise read_only()
        if inode.generation < self.history.latest:
            self.history.preserve([inode])
            return self.get(ino)
        return inode

    def preserve_all(self, inodes: Iterable[Inode]) -> None:
        """Like `preserve` for each, in fewer statements. They may have been kept since."""
        if latest := self.history.latest:
            inos = {
                i.ino: None for i in inodes if i.generation < latest and i.ino < FIRST_SNAPSHOT_INO
            }
            if stale := [i for i in map(self.get, inos) if i.generation < latest]:
                self.history.preserve(stale)

    def stored(self, ino: int) -> int:
        """The number under which the inode's slices and xattrs are stored."""
        return ino if ino < FIRST_SNAPSHOT_INO else self.snapshots.stored(ino)

    def visible(self, ino: int) -> int:
        """The reverse of `stored`: a number under which users can see a stored inode."""
        inode = self.find(ino)
        return self.snapshots.number_for(ino) if inode and inode.parent == OLD_VERSION else ino

    def erase(self, inode: Inode) -> None:
        self._rows.put(inode.ino, self.find(inode.ino), None)
        self._store.emit(InodeErased(inode))

    def child(self, parent: int, name: bytes) -> Inode | None:
        if parent >= FIRST_SNAPSHOT_INO:
            return self.snapshots.child(parent, name)
        self._rows.depend_on(parent)
        if (known := self._names.folders.get(parent)) is not None:
            return self.get(known[name]) if name in known else None
        sql = "SELECT ino FROM entries WHERE parent = ? AND name = ?"
        rows = self._store.stored_rows(sql, parent, name)
        return self.get(rows[0][0]) if rows else None

    def children(self, parent: int, names: Collection[bytes]) -> dict[bytes, Inode]:
        """Like `child`, for up to SET_SIZE names in a live folder. It leaves out missing ones."""
        self._rows.depend_on(parent)
        if (known := self._names.folders.get(parent)) is not None:
            return {name: self.get(known[name]) for name in names if name in known}
        sql = f"SELECT name, ino FROM entries WHERE parent = ? AND name IN {marks(len(names))}"
        rows = self._store.stored_rows(sql, parent, *names)
        return {name: self.get(ino) for name, ino in rows}

    def subfolders(self, folder: Inode) -> list[Inode]:
        inos = self._store.column(_SUBFOLDERS, folder.ino) if folder.nlink > 2 else []
        return list(map(self.get, inos))

    def is_empty(self, folder: int) -> bool:
        if folder >= FIRST_SNAPSHOT_INO:
            return not self.snapshots.entries(folder, 0, 1)
        if (known := self._names.folders.get(folder)) is not None:
            self._rows.depend_on(folder)
            return not known
        return not self._store.row("SELECT 1 FROM entries WHERE parent = ? LIMIT 1", folder)

    def entries(self, folder: int, after: int, limit: int) -> list[Entry]:
        if folder >= FIRST_SNAPSHOT_INO:
            shown = self.snapshots.entries(folder, after, limit)
            return [Entry(name, cookie, inode.attr) for name, cookie, inode in shown]
        rows = self._store.rows(_LIST, folder, after, limit)
        return [Entry(row[0], row[1], attr_from(row[2:])) for row in rows]

    def cache_names(self, folder: int, entries: list[Entry]) -> None:
        """Takes the whole listing of a folder that is about to be changed many times."""
        if folder != ROOT_INO:  # no listing shows the trash's entry there
            self._names.fill(folder, ((entry.name, entry.attr.ino) for entry in entries))

    def add_entry(self, parent: int, name: bytes, ino: int) -> None:
        self._preserve_entry(parent, None, ino)
        # Newer entries come first, so a program that makes files as it lists does reach the end.
        cookie = LAST_COOKIE - self._store.next_id("entry")
        self._store.write("INSERT INTO entries VALUES (?, ?, ?, ?)", parent, name, ino, cookie)
        self._names.add(parent, [(name, ino)])
        self._rows.mark_changed(parent)

    def add_entries(self, parent: int, inodes: Mapping[bytes, Inode]) -> None:
        """Like `add_entry`, for up to SET_SIZE names."""
        self._preserve_entries(parent, inodes)
        next_id = self._store.next_id
        rows = [(parent, name, i.ino, LAST_COOKIE - next_id("entry")) for name, i in inodes.items()]
        insert_rows(self._store, "entries", rows)
        self._names.add(parent, (row[1:3] for row in rows))
        self._rows.mark_changed(parent)

    def repoint_entry(self, parent: int, name: bytes, ino: int) -> None:
        self._preserve_entry(parent, name, ino)
        sql = "UPDATE entries SET ino = ? WHERE parent = ? AND name = ?"
        self._store.write(sql, ino, parent, name)
        self._names.add(parent, [(name, ino)])
        self._rows.mark_changed(parent)

    def rename_entry(self, parent: int, name: bytes, new_name: bytes, ino: int = 0) -> None:
        """`ino` spares a query, if the caller knows what the name leads to."""
        self._preserve_entry(parent, None if ino else name, ino)
        sql = "UPDATE entries SET name = ? WHERE parent = ? AND name = ?"
        self._store.write(sql, new_name, parent, name)
        self._names.rename(parent, name, new_name)
        self._rows.mark_changed(parent)

    def drop_entries(self, parent: int, inodes: Mapping[bytes, Inode]) -> None:
        """Takes up to SET_SIZE names, each with the inode that it leads to."""
        self._preserve_entries(parent, inodes)
        sql = f"DELETE FROM entries WHERE parent = ? AND name IN {marks(len(inodes))}"
        self._store.write(sql, parent, *inodes)
        self._names.remove(parent, inodes)
        self._rows.mark_changed(parent)

    def names(self, ino: int, limit: int = 1) -> list[tuple[int, bytes]]:
        """The folder and name of some of the inode's links."""
        if ino >= FIRST_SNAPSHOT_INO:
            return self.snapshots.names(ino, limit)
        return self._store.rows(
            "SELECT parent, name FROM entries WHERE ino = ? LIMIT ?", ino, limit
        )

    def lineage(self, ino: int) -> Iterator[Inode]:
        """The inode, then each folder above it."""
        while inode := self.find(ino):
            yield inode
            if ino == ROOT_INO:
                return
            ino = inode.parent

    def walk(
        self, name: bytes, top: Inode, *, sampled: bool = False
    ) -> Iterator[tuple[bytes, Inode]]:
        """The inode and all below it, each with its path from `name` on.

        With `sampled`, one file stands for all in its folder that agree in `uid`, `flags`,
        `scratch` and `from_job`.
        """
        sql = _SAMPLE if sampled else "SELECT name, ino FROM entries WHERE parent = ?"
        ahead = [(name, top.ino)]
        while ahead:
            path, ino = ahead.pop()
            yield path, (inode := self.get(ino))
            if inode.is_folder:
                rows = self._store.rows(sql, *[ino] * sql.count("?"))
                ahead += [(path + b"/" + child, child_ino) for child, child_ino in rows]

    def is_below(self, ino: int, folder: int) -> bool:
        """Whether the inode is `folder` or lies in its tree."""
        while ino != ROOT_INO and (inode := self.find(ino)):
            if ino == folder:
                return True
            ino = inode.parent
        return ino == folder == ROOT_INO

    def in_work_area(self, ino: int) -> bool:
        """Whether it lies in the hidden tree in which services keep their unfinished work."""
        return self.is_below(ino, WORK_INO)

    def path(self, ino: int) -> bytes | None:
        """One of its paths from the root, such as b"/a/b". None if no path leads to it."""
        parts, ino = [], self.visible(ino)
        while ino != ROOT_INO:
            if not (names := self.names(ino)):
                return None
            ino, name = names[0]
            parts.append(name)
        return b"/" + b"/".join(reversed(parts))

    def folders_of(self, inode: Inode) -> list[int]:
        """The folders in which the inode has a name."""
        if inode.is_folder or inode.nlink < 2:
            return [inode.parent]
        if inode.ino >= FIRST_SNAPSHOT_INO:
            return list({folder for folder, _ in self.names(inode.ino, inode.nlink)})
        return self._store.column("SELECT DISTINCT parent FROM entries WHERE ino = ?", inode.ino)

    def policy(self, ino: int) -> tuple[int, int]:
        """The replication and sites that the inode sets or inherits. Each is 0 if it is unset."""
        replication = sites = 0
        for inode in self.lineage(ino):
            if is_snapshots_folder(inode.ino):  # a snapshot keeps the policy that it had
                break
            replication = replication or inode.replication
            sites = sites or inode.sites
        return replication, sites

    def _preserve_entry(self, parent: int, name: bytes | None, ino: int = 0) -> None:
        """An inode's names are part of its version. `name` is about to go, or `ino` to get one."""
        if self.history.latest:
            if parent >= FIRST_SNAPSHOT_INO:
                raise read_only()
            if name is not None and (old := self.child(parent, name)):
                self.preserve(old.ino)
            if ino:
                self.preserve(ino)

    def _preserve_entries(self, parent: int, inodes: Mapping[bytes, Inode]) -> None:
        if self.history.latest:
            if parent >= FIRST_SNAPSHOT_INO:
                raise read_only()
            self.preserve_all(inodes.values())

    def _recount(self, changes: list[InodeCreated | InodeErased | VersionsKept]) -> None:
        for change in changes:
            if isinstance(change, VersionsKept):
                self.count += change.count
            else:
                self.count += 1 if isinstance(change, InodeCreated) else -1


def _checked(ino: int) -> int:
    if ino >= FIRST_SNAPSHOT_INO:
        raise SectorError(errno.ENOSPC, "the cluster has used up its inode numbers")
    return ino
