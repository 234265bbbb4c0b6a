"""Giving back the space of what has lost its last name."""

from collections.abc import Callable
from typing import NoReturn

import trio

from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions

SWEEP_SECONDS = 0.5
ROWS_AT_ONCE = 256  # between two turns of the event loop


class Orphans:
    def __init__(
        self, store: Store, tree: Tree, maps: FileMaps, sessions: Sessions, caches: Invalidator
    ) -> None:
        self.on_erased: list[Callable[[int], object]] = []
        self._store = store
        self._tree = tree
        self._maps = maps
        self._sessions = sessions
        self._caches = caches

    def adopt(self, inode: Inode, remover: SessionState | None) -> None:
        """What is small and unused goes at once; the rest when its time has come."""
        unused = self._is_unused(inode.ino, remover)
        if not (unused and self._tree.is_empty(inode.ino) and self._erase_some(inode)):
            self.keep(inode.ino)

    def keep(self, ino: int) -> None:
        """Until nobody uses it."""
        self._store.write("INSERT INTO orphans VALUES (?)", ino)

    def drop(self, ino: int) -> None:
        self._store.write("DELETE FROM orphans WHERE ino = ?", ino)

    def closed(self, ino: int, closer: SessionState) -> None:
        inode = self._tree.find(ino)
        if inode and not inode.nlink and self._is_unused(ino, closer):
            self._erase_some(inode)

    async def sweep(self) -> NoReturn:
        after = 0
        while True:
            sql = "SELECT ino FROM orphans WHERE ino > ? ORDER BY ino LIMIT ?"
            inos = self._store.column(sql, after, ROWS_AT_ONCE)
            for ino in inos:
                while (inode := self._tree.find(ino)) and self._is_unused(ino, None):
                    with self._store.transaction():
                        if not self._orphan_some_children(inode):
                            self._erase_some(inode)
                    self._caches.announce()
                    await trio.lowlevel.checkpoint()
            after = inos[-1] if inos else 0
            await trio.sleep(0 if inos else SWEEP_SECONDS)

    def unname(self, inode: Inode, now: int, remover: SessionState | None) -> Inode | None:
        """Accounts for an entry that has gone. Returns the inode if it has another."""
        if inode.is_folder or inode.nlink == 1:
            self.adopt(self._tree.update(inode.ino, nlink=0, ctime=now), remover)
            return None
        folder = self._tree.names(inode.ino)[0][0]
        return self._tree.update(inode.ino, nlink=inode.nlink - 1, ctime=now, parent=folder)

    def _is_unused(self, ino: int, besides: SessionState | None) -> bool:
        # A client that has just looked the name up is about to open the file.
        return not (
            self._sessions.recovering
            or self._sessions.handles.holders(ino)
            or self._caches.is_cached(ino, besides=besides)
        )

    def _orphan_some_children(self, folder: Inode) -> bool:
        """Only a job's folder is removed with something in it."""
        entries = self._tree.entries(folder.ino, 0, ROWS_AT_ONCE)
        for entry in entries:
            self._tree.drop_entry(folder.ino, entry.name)
            self.unname(self._tree.get(entry.attr.ino), self._tree.now(), None)
        return bool(entries)

    def _erase_some(self, inode: Inode) -> bool:
        """Whether all of it is gone."""
        if inode.allocated:
            pieces = self._maps.read(inode.ino, 0, inode.size, ROWS_AT_ONCE)
            left = inode.allocated + self._maps.overlay(inode.ino, 0, [(0, pieces[-1].end)], [])
            if left:
                self._tree.update(inode.ino, allocated=left, version=0)
                return False
        if inode.xattr_bytes:
            self._store.write("DELETE FROM xattrs WHERE ino = ?", inode.ino)
        self.drop(inode.ino)
        self._tree.erase(inode.ino)
        for notice in self.on_erased:
            notice(inode.ino)
        return True
