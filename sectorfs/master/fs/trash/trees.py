"""Putting a whole tree in the trash, as a job's `overwrite` does, and working off the backlog."""

from collections.abc import Iterator
from typing import NoReturn

from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.trash.backlog import UnfinishedCopy
from sectorfs.master.fs.trash.folders import times_for
from sectorfs.master.fs.trash.intake import Trash
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.sets import SET_SIZE
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.pacing import run_in_turns


class TreeIntake:
    """A removed tree lives on without a name, and loses each entry as that is copied."""

    def __init__(self, store: Store, tree: Tree, orphans: Orphans, trash: Trash) -> None:
        self._store = store
        self._tree = tree
        self._orphans = orphans
        self._trash = trash
        self._backlog = trash.backlog

    def take(self, place: tuple[int, bytes], top: Inode) -> None:
        """For a file, or a folder with all that is in it, that this transaction is to remove."""
        now = self._tree.now()
        if not top.is_folder:
            self._trash.take_files(place[0], {place[1]: top}, now, None, may_move=False)
            return
        ahead = [top]
        while ahead:
            folder = ahead.pop()
            if seconds := self._trash.area.retention(folder.ino):
                self._take_folder(folder, seconds, now)
            else:  # one below may ask for a trash
                ahead += self._tree.subfolders(folder)

    async def run(self) -> NoReturn:
        while True:
            await self._backlog.wait_for_work()
            await run_in_turns(self._steps())

    def _take_folder(self, folder: Inode, seconds: int, now: int) -> None:
        """What it had lost before becomes an earlier version, so a restore brings none of that."""
        trash, expires = self._trash, now + seconds * 10**9
        above = self._tree.get(trash.counterparts.of(folder.parent, now, expires))
        self._tree.update(above.ino, **times_for(above, self._tree.get(folder.parent), now))
        for earlier in trash.table.counterparts_of(folder.ino):
            trash.table.detach(earlier, expires)
        self._begin_copy(above.ino, self._tree.names(folder.ino)[0][1], folder, seconds)

    def _begin_copy(self, above: int, name: bytes, folder: Inode, seconds: int) -> None:
        expires = self._tree.now() + seconds * 10**9
        copy = self._trash.counterparts.make_detached(above, name, folder, expires)
        self._trash.hand_over(folder, copy)
        self._backlog.add(UnfinishedCopy(copy, folder.ino, seconds))

    def _steps(self) -> Iterator[None]:
        while copy := self._backlog.newest():
            with self._store.transaction():
                inode = self._tree.find(copy.ino)
                if inode and inode.nlink and inode.is_folder:
                    self._take_some_entries(copy)
                else:
                    self._backlog.continue_file(copy)
            yield

    def _take_some_entries(self, copy: UnfinishedCopy) -> None:
        entries, now = self._tree.entries(copy.source, 0, SET_SIZE), self._tree.now()
        if len(entries) < SET_SIZE:
            self._backlog.end(copy)
        self._tree.load([entry.attr.ino for entry in entries])
        single = {}  # the files with one name, which are taken together
        for entry in entries:
            inode = self._tree.get(entry.attr.ino)
            if inode.is_folder:
                seconds = inode.trash - 1 if inode.trash else copy.seconds
                if seconds or inode.nlink > 2:
                    self._begin_copy(copy.ino, entry.name, inode, seconds)
                self._drop(copy.source, {entry.name: inode}, now, set())
            elif inode.nlink > 1:
                self._take_files(copy, {entry.name: inode}, now)
            else:
                single[entry.name] = inode
        if single:
            self._take_files(copy, single, now)

    def _take_files(self, copy: UnfinishedCopy, files: dict[bytes, Inode], now: int) -> None:
        emptied = set()
        if copy.seconds:
            emptied = self._trash.unused(files, None)
            self._trash.add_copies(copy.ino, files, copy.seconds, now, emptied)
        self._drop(copy.source, files, now, emptied)

    def _drop(self, folder: int, inodes: dict[bytes, Inode], now: int, emptied: set[int]) -> None:
        self._tree.drop_entries(folder, inodes)
        for name, inode in inodes.items():
            self._orphans.unname((folder, name), inode, now, None, is_emptied=inode.ino in emptied)
