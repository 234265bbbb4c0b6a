"""The tables of inodes and entries. Permissions and the rules of POSIX are left to `fs`."""

import errno
import functools
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from cachetools import FIFOCache

from sectorfs.errors import SectorError
from sectorfs.master.meta.changes import InodeCreated, InodeErased, InodeUpdated
from sectorfs.master.meta.inode import ATTR_COLUMNS, Inode, attr_from
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.namespace import (
    FIRST_VIRTUAL_INO,
    JOBS_INO,
    JOBS_NAME,
    ROOT_INO,
    WORK_INO,
    Entry,
)

CACHED_INODES = 65536
FOLDER_SIZE = 4096
LAST_COOKIE = (1 << 62) - 1

_COLUMNS = Inode.__struct_fields__
_SELECT_FROM = f"SELECT {', '.join(_COLUMNS)} FROM inodes"
_SELECT = f"{_SELECT_FROM} WHERE ino = ?"
_INSERT = f"INSERT INTO inodes ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_LIST = (
    f"SELECT name, cookie, {', '.join(f'i.{column}' for column in _COLUMNS[:ATTR_COLUMNS])} "
    "FROM entries e JOIN inodes i ON i.ino = e.ino "
    "WHERE e.parent = ? AND cookie > ? ORDER BY cookie LIMIT ?"
)


class Tree:
    """Reads and writes inodes and entries, and caches the inodes that are in use.

    It emits the change records of inodes. Those of entries come from `fs.links`, because one
    rename changes several rows.
    """

    def __init__(self, store: Store, clock: Callable[[], int] = time.time_ns) -> None:
        self.now = clock
        self.count: int = store.value("SELECT COUNT(*) FROM inodes")
        self._store = store
        # Every request reads many inodes, and a hit costs less here than in an LRU cache.
        self._cache: FIFOCache[int, Inode] = FIFOCache(CACHED_INODES)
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

    def find(self, ino: int) -> Inode | None:
        try:
            return self._cache[ino]
        except KeyError:
            row = self._store.row(_SELECT, ino) if 0 < ino < FIRST_VIRTUAL_INO else None
        if not row:
            return None
        inode = self._cache[ino] = Inode(*row)
        return inode

    def load(self, inos: list[int]) -> None:
        """Brings a few hundred inodes into the cache with one query."""
        missing = [ino for ino in inos if ino not in self._cache and 0 < ino < FIRST_VIRTUAL_INO]
        if missing:
            sql = f"{_SELECT_FROM} WHERE ino IN ({', '.join('?' * len(missing))})"
            for row in self._store.rows(sql, *missing):
                self._cache[row[0]] = Inode(*row)

    def get(self, ino: int) -> Inode:
        if inode := self.find(ino):
            return inode
        raise SectorError(errno.ESTALE, "the file has been removed")

    def make(self, mode: int, uid: int, gid: int, parent: int, **columns: Any) -> Inode:
        """Creates an inode. Its link count includes one name, which the caller must add."""
        ino = columns.pop("ino", 0) or WORK_INO + self._store.next_id("inode")
        nlink, size = (2, FOLDER_SIZE) if stat.S_ISDIR(mode) else (1, 0)
        now = self.now()
        blank = Inode(ino, mode, nlink, uid, gid, 0, size, 0, now, now, now, 1, 0, parent)
        inode = msgspec.structs.replace(blank, **columns)
        self._store.write(_INSERT, *msgspec.structs.astuple(inode))
        self._cache_written(inode)
        self._store.emit(InodeCreated(inode))
        return inode

    def update(self, ino: int, **columns: int) -> Inode:
        before = self.get(ino)
        inode = msgspec.structs.replace(before, **columns)
        self._store.write(_update_of(*columns), *columns.values(), ino)
        self._cache_written(inode)
        self._store.emit(InodeUpdated(before, inode))
        return inode

    def erase(self, inode: Inode) -> None:
        self._store.write("DELETE FROM inodes WHERE ino = ?", inode.ino)
        self._cache.pop(inode.ino, None)
        self._store.emit(InodeErased(inode))

    def child(self, parent: int, name: bytes) -> Inode | None:
        sql = "SELECT ino FROM entries WHERE parent = ? AND name = ?"
        ino = self._store.value(sql, parent, name)
        return self.get(ino) if ino else None

    def is_empty(self, folder: int) -> bool:
        return not self._store.row("SELECT 1 FROM entries WHERE parent = ? LIMIT 1", folder)

    def entries(self, folder: int, after: int, limit: int) -> list[Entry]:
        rows = self._store.rows(_LIST, folder, after, limit)
        return [Entry(row[0], row[1], attr_from(row[2:])) for row in rows]

    def add_entry(self, parent: int, name: bytes, ino: int) -> None:
        # Newer entries come first, so a program that makes files as it lists does reach the end.
        cookie = LAST_COOKIE - self._store.next_id("entry")
        self._store.write("INSERT INTO entries VALUES (?, ?, ?, ?)", parent, name, ino, cookie)

    def repoint_entry(self, parent: int, name: bytes, ino: int) -> None:
        sql = "UPDATE entries SET ino = ? WHERE parent = ? AND name = ?"
        self._store.write(sql, ino, parent, name)

    def rename_entry(self, parent: int, name: bytes, new_name: bytes) -> None:
        sql = "UPDATE entries SET name = ? WHERE parent = ? AND name = ?"
        self._store.write(sql, new_name, parent, name)

    def drop_entry(self, parent: int, name: bytes) -> None:
        self._store.write("DELETE FROM entries WHERE parent = ? AND name = ?", parent, name)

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

    def _cache_written(self, inode: Inode) -> None:
        self._cache[inode.ino] = inode
        self._store.on_rollback(functools.partial(self._cache.pop, inode.ino, None))


@functools.cache
def _update_of(*columns: str) -> str:
    return f"UPDATE inodes SET {', '.join(f'{column} = ?' for column in columns)} WHERE ino = ?"
