"""Orphans are inodes without a name. They are erased once nobody uses them."""

from collections.abc import Container, Mapping
from typing import NoReturn

import trio
from msgspec.structs import replace

from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.meta.changes import EntryRemoved
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions

SWEEP_SECONDS = 0.5
ROWS_AT_ONCE = 256  # between two turns of the event loop
CHILDREN_AT_ONCE = 16  # likewise


class Orphans:
    """Counts down links, and gives back the space of inodes that have lost their last."""

    def __init__(
        self, store: Store, tree: Tree, maps: FileMaps, sessions: Sessions, invalidator: Invalidator
    ) -> None:
        self.spared: Container[int] = ()  # those that the trash has yet to copy
        self.queued: Mapping[int, int] = {}  # those that it takes over, each with its folder there
        self._store = store
        self._tree = tree
        self._maps = maps
        self._sessions = sessions
        self._invalidator = invalidator

    def unname(
        self,
        place: tuple[int, bytes],
        inode: Inode,
        now: int,
        remover: EffectiveUser | None,
        *,
        is_emptied: bool = False,
    ) -> None:
        """Accounts for an entry that was just removed or replaced. Every last name goes here.

        A file `is_emptied` if the trash has found it unused, and has taken its slices.
        """
        if trash_folder := self.queued.get(inode.ino):
            inode = self._tree.update(inode.ino, nlink=0, ctime=now, parent=trash_folder)
        elif is_emptied:
            inode = self._tree.update(inode.ino, nlink=0, ctime=now, allocated=0)
        elif inode.nlink == 1 or inode.is_folder:
            inode = self._tree.update(inode.ino, nlink=0, ctime=now)
        else:
            folder = self._tree.names(inode.ino)[0][0]
            inode = self._tree.update(inode.ino, nlink=inode.nlink - 1, ctime=now, parent=folder)
        self._store.emit(EntryRemoved(*place, inode, remover.actor if remover else None))
        if inode.nlink or trash_folder:
            return
        # A small inode that nobody uses goes at once. The sweep erases the others.
        is_bare = is_emptied or (
            self.is_unused(inode.ino, remover.session if remover else None)
            and (not inode.is_folder or self._tree.is_empty(inode.ino))
        )
        if not (is_bare and self._erase_some(inode, is_listed=False)):
            self.keep(inode.ino)

    def erase_emptied(self, ino: int) -> None:
        """For a file that was queued for the trash, which has now taken its slices."""
        self._erase_some(replace(self._tree.get(ino), allocated=0), is_listed=False)

    def keep(self, ino: int) -> None:
        """Lists the inode as an orphan, to be erased when nobody uses it."""
        self._store.write("INSERT INTO orphans VALUES (?)", ino)

    def drop(self, ino: int) -> None:
        self._store.write("DELETE FROM orphans WHERE ino = ?", ino)

    def closed(self, ino: int, closer: SessionState) -> None:
        inode = self._tree.find(ino)
        if inode and not inode.nlink and self.is_unused(ino, closer):
            self._erase_some(inode)

    async def sweep(self) -> NoReturn:
        after = 0
        while True:
            sql = "SELECT ino FROM orphans WHERE ino > ? ORDER BY ino LIMIT ?"
            inos = self._store.column(sql, after, ROWS_AT_ONCE)
            for ino in inos:
                while (inode := self._tree.find(ino)) and self.is_unused(ino, None):
                    with self._store.transaction():
                        if not self._orphan_some_children(inode):
                            self._erase_some(inode)
                    await trio.lowlevel.checkpoint()
            after = inos[-1] if inos else 0
            await trio.sleep(0 if inos else SWEEP_SECONDS)

    def is_unused(self, ino: int, besides: SessionState | None) -> bool:
        # A client that has just looked the name up is about to open the file.
        return not (
            self._sessions.recovering
            or ino in self.spared
            or self._sessions.handles.holders(ino)
            or self._invalidator.is_cached(ino, besides=besides)
        )

    def _orphan_some_children(self, folder: Inode) -> bool:
        """Returns whether there were any. Only a job's tree is removed with its children."""
        entries = self._tree.entries(folder.ino, 0, CHILDREN_AT_ONCE)
        for entry in entries:
            child = self._tree.get(entry.attr.ino)
            self._tree.drop_entries(folder.ino, {entry.name: child})
            self.unname((folder.ino, entry.name), child, self._tree.now(), None)
        return bool(entries)

    def _erase_some(self, inode: Inode, *, is_listed: bool = True) -> bool:
        """Erases a bounded part of the inode, and returns whether all of it is gone."""
        if inode.allocated:
            pieces = self._maps.read(inode.ino, 0, inode.size, ROWS_AT_ONCE)
            left = inode.allocated + self._maps.overlay(inode.ino, 0, [(0, pieces[-1].end)], [])
            if left:
                self._tree.update(inode.ino, allocated=left, version=0)
                return False
        if inode.xattr_bytes:
            self._store.write("DELETE FROM xattrs WHERE ino = ?", inode.ino)
        if is_listed:
            self.drop(inode.ino)
        self._tree.erase(inode)
        return True
