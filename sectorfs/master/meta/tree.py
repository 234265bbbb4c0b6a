"""The tables of inodes and entries. Permissions and the rules of POSIX are left to `fs`."""

import errno
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from sectorfs.errors import SectorError
from sectorfs.master.meta.changes import InodeCreated, InodeErased, InodeUpdated, LeaseRevoked
from sectorfs.master.meta.inode import ATTR_COLUMNS, Inode, attr_from
from sectorfs.master.meta.inode_rows import InodeRows, check_range
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.namespace import (
    FOLDER_SIZE,
    JOBS_INO,
    JOBS_NAME,
    ROOT_INO,
    WORK_INO,
    Entry,
)

LAST_COOKIE = (1 << 62) - 1

_COLUMNS = Inode.__struct_fields__
_LIST = (
    f"SELECT name, cookie, {', '.join(f'i.{column}' for column in _COLUMNS[:ATTR_COLUMNS])} "
    "FROM entries e JOIN inodes i ON i.ino = e.ino "
    "WHERE e.parent = ? AND cookie > ? ORDER BY cookie LIMIT ?"
)


class Tree:
    """Reads and writes inodes and entries.

    It emits the change records of inodes. Those of entries come from `fs.links`, because one
    rename changes several rows.
    """

    def __init__(self, store: Store, clock: Callable[[], int] = time.time_ns) -> None:
        self.now = clock
        self.count: int = store.value("SELECT COUNT(*) FROM inodes")
        self._store = store
        self._rows = rows = InodeRows(store)
        self.find, self.load = rows.find, rows.load
        # Until that is durable, its holder could still send changes to a restarted master.
        store.changes.subscribe(LeaseRevoked, lambda revoked: rows.mark_changed(revoked.ino))
        store.changes.subscribe_after((InodeCreated, InodeErased), self._recount)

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
        ino = ino or WORK_INO + self._store.next_id("inode")
        nlink, size = (2, FOLDER_SIZE) if stat.S_ISDIR(mode) else (1, 0)
        now = self.now()
        blank = Inode(ino, mode, nlink, uid, gid, 0, size, 0, now, now, now, 1, 0, parent)
        inode = msgspec.structs.replace(blank, **columns)
        check_range([value for value in msgspec.structs.astuple(inode) if type(value) is int])
        self._rows.put(ino, None, inode)
        self._store.emit(InodeCreated(inode))
        return inode

    def update(self, ino: int, **columns: int) -> Inode:
        before = self.get(ino)
        inode = msgspec.structs.replace(before, **columns)
        check_range(columns.values())
        self._rows.put(ino, before, inode)
        self._store.emit(InodeUpdated(before, inode))
        return inode

    def erase(self, inode: Inode) -> None:
        self._rows.put(inode.ino, self.find(inode.ino), None)
        self._store.emit(InodeErased(inode))

    def child(self, parent: int, name: bytes) -> Inode | None:
        sql = "SELECT ino FROM entries WHERE parent = ? AND name = ?"
        self._rows.depend_on(parent)
        rows = self._store.stored_rows(sql, parent, name)
        return self.get(rows[0][0]) if rows else None

    def is_empty(self, folder: int) -> bool:
        return not self._store.row("SELECT 1 FROM entries WHERE parent = ? LIMIT 1", folder)

    def entries(self, folder: int, after: int, limit: int) -> list[Entry]:
        rows = self._store.rows(_LIST, folder, after, limit)
        return [Entry(row[0], row[1], attr_from(row[2:])) for row in rows]

    def add_entry(self, parent: int, name: bytes, ino: int) -> None:
        # Newer entries come first, so a program that makes files as it lists does reach the end.
        cookie = LAST_COOKIE - self._store.next_id("entry")
        self._store.write("INSERT INTO entries VALUES (?, ?, ?, ?)", parent, name, ino, cookie)
        self._rows.mark_changed(parent)

    def repoint_entry(self, parent: int, name: bytes, ino: int) -> None:
        sql = "UPDATE entries SET ino = ? WHERE parent = ? AND name = ?"
        self._store.write(sql, ino, parent, name)
        self._rows.mark_changed(parent)

    def rename_entry(self, parent: int, name: bytes, new_name: bytes) -> None:
        sql = "UPDATE entries SET name = ? WHERE parent = ? AND name = ?"
        self._store.write(sql, new_name, parent, name)
        self._rows.mark_changed(parent)

    def drop_entry(self, parent: int, name: bytes) -> None:
        self._store.write("DELETE FROM entries WHERE parent = ? AND name = ?", parent, name)
        self._rows.mark_changed(parent)

    def names(self, ino: int, limit: int = 1) -> list[tuple[int, bytes]]:
        """The folder and name of some of the inode's links."""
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

    def walk(self, name: bytes, top: Inode) -> Iterator[tuple[bytes, Inode]]:
        """The inode and all below it, each with its path from `name` on."""
        ahead = [(name, top.ino)]
        while ahead:
            path, ino = ahead.pop()
            yield path, (inode := self.get(ino))
            if inode.is_folder:
                rows = self._store.rows("SELECT name, ino FROM entries WHERE parent = ?", ino)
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
        parts = []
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
        return self._store.column("SELECT DISTINCT parent FROM entries WHERE ino = ?", inode.ino)

    def policy(self, ino: int) -> tuple[int, int]:
        """The replication and sites that the inode sets or inherits. Each is 0 if it is unset."""
        replication = sites = 0
        for inode in self.lineage(ino):
            replication = replication or inode.replication
            sites = sites or inode.sites
        return replication, sites

    def _recount(self, changes: list[InodeCreated | InodeErased]) -> None:
        for change in changes:
            self.count += 1 if isinstance(change, InodeCreated) else -1
