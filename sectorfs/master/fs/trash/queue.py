"""Removed files that wait for their copies, so that a run of removals need not.

A queued file has lost its name, and its `parent` is the trash's folder that is to hold the copy.
Its name there is free, so the files can be copied in any order. They are copied as soon as the
removals pause. A request that could notice the difference waits for that.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple, NoReturn

import trio

from sectorfs.base.events import KeyedEvents
from sectorfs.master.fs.trash.area import TrashArea
from sectorfs.master.fs.trash.table import TrashTable
from sectorfs.master.meta.changes import HandleReturning, XattrChanged
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.sets import SET_SIZE, in_sets, insert_rows, marks
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.sessions.dispatcher import MustWait

MOST_QUEUED = 1 << 15  # bounds the wait of a look into the trash
PAUSE_SECONDS = 0.25
LONGEST_DELAY = 10.0  # seconds, if the removals never pause
_STORED = (
    "SELECT parent, name, q.ino, seconds, ctime, allocated, uid "
    "FROM queued_files q JOIN inodes i ON i.ino = q.ino ORDER BY ctime, q.ino"
)
_ADDED, _WANTED, _EMPTIED = range(3)

# Copies files into a folder of the trash, for so many seconds, and disposes of the originals.
Copier = Callable[[int, Mapping[bytes, Inode], int], None]


class QueuedFile(NamedTuple):
    ino: int
    seconds: int  # for which the trash keeps it
    removed: int
    size: int
    uid: int


class IntakeQueue:
    """Lists the queued files, has them copied, and makes requests wait for that."""

    def __init__(
        self, store: Store, tree: Tree, area: TrashArea, table: TrashTable, copy: Copier
    ) -> None:
        self.folders: dict[int, dict[bytes, QueuedFile]] = {}  # by the trash's folder, and name
        self.folder_of: dict[int, int] = {}  # by the file's number
        self.bytes_of: Counter[int] = Counter()  # by owner
        # Whether a walk that applies a new policy may have missed the files, which have no names.
        self.may_miss_policy = True
        self._store = store
        self._tree = tree
        self._area = area
        self._table = table
        self._copy = copy
        self._events = KeyedEvents()
        self._hurrying = 0  # tasks that need the queue empty
        self._additions = 0
        for folder, name, *fields in store.rows(_STORED):
            self._remember(folder, {name: (file := QueuedFile(*fields))})
            table.count(1, file.size)
        store.changes.subscribe(HandleReturning, self._handle_returning)
        store.changes.subscribe(XattrChanged, self._xattr_changed)

    def has_room(self) -> bool:
        return not self._hurrying and len(self.folder_of) < MOST_QUEUED

    def add(self, folder: int, files: Mapping[bytes, Inode], seconds: int, now: int) -> None:
        """Takes up to SET_SIZE files that nobody uses, just before they lose their only names."""
        if not self.folders and self.may_miss_policy:
            self.may_miss_policy = False
            self._store.on_rollback(self._doubt_policy)
        queued = {n: QueuedFile(f.ino, seconds, now, f.allocated, f.uid) for n, f in files.items()}
        rows = [(file.ino, name, seconds) for name, file in files.items()]
        insert_rows(self._store, "queued_files", rows)
        self._table.count(len(queued), sum(file.size for file in queued.values()))
        self._remember(folder, queued)
        self._store.on_rollback(lambda: self._forget(folder, queued))
        self._additions += 1
        self._events.fire(_ADDED)

    def complete(self, folder: int, names: Iterable[bytes]) -> None:
        """Copies at once the files that are queued for any of these names."""
        if not (queued := self.folders.get(folder)):
            return
        alike: dict[int, list[bytes]] = {}
        for name in filter(queued.__contains__, names):
            alike.setdefault(queued[name].seconds, []).append(name)
        for seconds, found in alike.items():
            for some in in_sets(found):
                self._complete(folder, {name: queued[name] for name in some}, seconds)

    def complete_all(self) -> Iterator[None]:
        """Meanwhile nothing is queued, so it comes to an end."""
        with self._hurried():
            while self.folders:
                folder, queued = next(iter(self.folders.items()))
                with self._store.transaction():
                    self.complete(folder, list(islice(queued, SET_SIZE)))
                yield

    def require_empty_for(self, folder: int) -> None:
        """For a look into the folder, or a change to it."""
        if self.folders and self._area.contains(folder):
            raise MustWait(self._emptied())

    def require_settled(self, inode: Inode) -> None:
        """For a request that names the inode by its number. A queued file will then be gone."""
        if inode.is_folder or inode.ino in self.folder_of:
            self.require_empty_for(inode.ino if inode.is_folder else inode.parent)

    async def run(self) -> NoReturn:
        while True:
            while not self.folders:
                await self._events.wait(_ADDED)
            await self._wait_for_pause()
            await run_in_turns(self.complete_all())

    async def _wait_for_pause(self) -> None:
        seen = -1
        with trio.move_on_after(LONGEST_DELAY):
            while seen != self._additions and not self._hurrying:
                seen = self._additions
                with trio.move_on_after(PAUSE_SECONDS):
                    await self._events.wait(_WANTED)

    @contextlib.asynccontextmanager
    async def _emptied(self) -> AsyncIterator[None]:
        """The queue stays empty until the request has run again."""
        with self._hurried():
            self._events.fire(_WANTED)
            while self.folders:
                await self._events.wait(_EMPTIED)
            yield

    @contextlib.contextmanager
    def _hurried(self) -> Iterator[None]:
        self._hurrying += 1
        try:
            yield
        finally:
            self._hurrying -= 1

    def _handle_returning(self, change: HandleReturning) -> None:
        """Through the handle the file could be written, or erased by its last close."""
        if folder := self.folder_of.get(change.ino):
            queued = self.folders[folder].items()
            self.complete(folder, [name for name, file in queued if file.ino == change.ino])

    def _xattr_changed(self, change: XattrChanged) -> None:
        if change.column and self.folders and self._area.contains(change.ino):
            self._doubt_policy()

    def _doubt_policy(self) -> None:
        self.may_miss_policy = True

    def _complete(self, folder: int, queued: dict[bytes, QueuedFile], seconds: int) -> None:
        inos = [file.ino for file in queued.values()]
        self._store.write(f"DELETE FROM queued_files WHERE ino IN {marks(len(inos))}", *inos)
        self._table.count(-len(queued), -sum(file.size for file in queued.values()))
        self._forget(folder, queued)
        self._store.on_rollback(lambda: self._remember(folder, queued))
        self._tree.load(inos)
        self._copy(folder, dict(zip(queued, map(self._tree.get, inos), strict=True)), seconds)

    def _remember(self, folder: int, queued: dict[bytes, QueuedFile]) -> None:
        self.folders.setdefault(folder, {}).update(queued)
        for file in queued.values():
            self.folder_of[file.ino] = folder
            self.bytes_of[file.uid] += file.size

    def _forget(self, folder: int, queued: dict[bytes, QueuedFile]) -> None:
        for name, file in queued.items():
            del self.folders[folder][name], self.folder_of[file.ino]
            self.bytes_of[file.uid] -= file.size
        if not self.folders[folder]:
            del self.folders[folder]
        if not self.folders:
            self.bytes_of.clear()
            self._events.fire(_EMPTIED)
