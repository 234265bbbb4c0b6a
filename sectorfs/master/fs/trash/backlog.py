"""The copies that are too large for one step: of a whole folder, or of a file with many slices.

Such a copy gets its name at once, and its content in the background. Until then its source is not
erased, and a request waits if it would see the copy or change the source. Nobody else waits.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from sectorfs.base.events import KeyedEvents
from sectorfs.master.meta.changes import ContentChanged, WriteBegan
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import ALL, FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.protocol.changes import MAX_CHANGES
from sectorfs.protocol.slices import clip

MOST_UNFINISHED = 2 * MAX_CHANGES  # so that any batch fits into an empty backlog
SLICES_AT_ONCE = 512


class UnfinishedCopy(NamedTuple):
    ino: int  # a file has the version 0 meanwhile, so that nothing can read a part of it
    source: int
    seconds: int = 0  # for which the trash keeps what is in the folder
    position: int = 0  # up to which the file's map has been copied


class CopyBacklog:
    """Lists the unfinished copies, makes requests wait for them, and continues those of files."""

    def __init__(self, store: Store, tree: Tree, maps: FileMaps) -> None:
        self.copies: dict[int, UnfinishedCopy] = {}
        self.sources: Counter[int] = Counter()
        self._store = store
        self._tree = tree
        self._maps = maps
        self._events = KeyedEvents()  # a copy's number when it ends, and None when one is added
        self._new: set[int] = set()  # those of the open transaction
        for row in store.rows("SELECT * FROM unfinished_copies ORDER BY ino"):
            self._remember(UnfinishedCopy(*row))
        store.changes.subscribe(WriteBegan, self._write_began)
        store.changes.subscribe(ContentChanged, self._content_changed)

    def add(self, copy: UnfinishedCopy) -> None:
        self._store.write("INSERT INTO unfinished_copies VALUES (?, ?, ?, ?)", *copy)
        self._remember(copy)
        self._new.add(copy.ino)
        self._store.on_rollback(lambda: self._forget(copy))
        self._store.after(self._new.clear)
        self._events.fire(None)

    def end(self, copy: UnfinishedCopy) -> None:
        self._store.write("DELETE FROM unfinished_copies WHERE ino = ?", copy.ino)
        self._forget(copy)
        self._store.on_rollback(lambda: self._remember(copy))

    def newest(self) -> UnfinishedCopy | None:
        """A tree is copied depth first, which keeps the backlog short."""
        return next(reversed(self.copies.values()), None)

    async def wait_for_work(self) -> None:
        while not self.copies:
            await self._events.wait(None)

    def continue_file(self, copy: UnfinishedCopy) -> None:
        """Copies some slices. It goes by position, since compaction may rearrange the source's."""
        start, inode = copy.position, self._tree.find(copy.ino)
        self.end(copy)
        if not (inode and inode.nlink):  # it has expired
            return
        pieces = clip(self._maps.read(copy.source, start, ALL, SLICES_AT_ONCE), start, ALL)
        columns = {"allocated": inode.allocated + self._maps.overlay(copy.ino, start, [], pieces)}
        if len(pieces) == SLICES_AT_ONCE:
            self.add(copy._replace(position=pieces[-1].end))
        else:
            columns["version"] = self._tree.get(copy.source).version
        self._tree.update(copy.ino, **columns)

    def require_room(self) -> None:
        if len(self.copies) >= MOST_UNFINISHED:
            self._wait_for(self.copies)

    def require_complete(self, folder: int) -> None:
        """For a look into one of the trash's folders."""
        self._wait_for(
            copy.ino
            for copy in self._inodes()
            if folder in ([copy.ino] if copy.is_folder else self._tree.folders_of(copy))
        )

    def require_complete_below(self, top: int) -> None:
        """For a restore or a purge."""
        self._wait_for(copy.ino for copy in self._inodes() if self._lies_in(copy, top))

    def require_copied(self, inode: Inode) -> None:
        """For a change to what may lie in a folder that is being copied."""
        folders = self._tree.folders_of(inode) if inode.nlink else []
        above = {each.ino for folder in folders for each in self._tree.lineage(folder)}
        if not above.isdisjoint(self.sources):
            self._wait_for(copy.ino for copy in self.copies.values() if copy.source in above)

    def _lies_in(self, inode: Inode, top: int) -> bool:
        folders = self._tree.folders_of(inode)
        return inode.ino == top or any(self._tree.is_below(each, top) for each in folders)

    def _inodes(self) -> Iterable[Inode]:
        return filter(None, map(self._tree.find, self.copies))

    def _copies_of(self, source: int) -> list[int]:
        return [copy.ino for copy in self.copies.values() if copy.source == source]

    def _write_began(self, change: WriteBegan) -> None:
        """A batch that removes an open file and then writes to it cannot wait for its own copy."""
        if self._new and change.inode.ino in self.sources:
            for ino in self._new.intersection(self._copies_of(change.inode.ino)):
                while ino in self.copies:
                    self.continue_file(self.copies[ino])

    def _content_changed(self, change: ContentChanged) -> None:
        if self.copies:
            if change.inode.ino in self.sources:
                self._wait_for(self._copies_of(change.inode.ino))
            self.require_copied(change.inode)

    def _wait_for(self, inos: Iterable[int]) -> None:
        if awaited := list(inos):
            raise MustWait(self._ended(awaited))

    @asynccontextmanager
    async def _ended(self, inos: list[int]) -> AsyncIterator[None]:
        for ino in inos:
            while ino in self.copies:
                await self._events.wait(ino)
        yield

    def _remember(self, copy: UnfinishedCopy) -> None:
        self.copies[copy.ino] = copy
        self.sources[copy.source] += 1

    def _forget(self, copy: UnfinishedCopy) -> None:
        del self.copies[copy.ino]
        self._new.discard(copy.ino)
        self.sources[copy.source] -= 1
        if not self.sources[copy.source]:
            del self.sources[copy.source]
        self._events.fire(copy.ino)
