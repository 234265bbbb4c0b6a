"""What leaves the trash: by a user's `mv` or `rm`, by age, or because space is short.

A row outlives a restore for a moment, so nothing here removes a name before it has seen that the
name lies in the trash.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import NoReturn

import trio

from sectorfs.master.fs.trash.intake import Trash
from sectorfs.master.fs.trash.table import MARKED, TrashRow
from sectorfs.master.meta.changes import EntryRemoved
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import ALL, FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.shortage import SpaceShortage

CHECK_SECONDS = 0.25
ROWS_AT_ONCE = 16  # in one transaction
ROWS_SEARCHED = 256  # in one step, for those of certain users
RECHECK_NANOSECONDS = 3600 * 10**9  # for a folder that is due, and not yet empty


class TrashExpiry:
    """Empties the trash in short steps, and forgets what users take out of it."""

    def __init__(
        self, store: Store, tree: Tree, maps: FileMaps, trash: Trash, shortage: SpaceShortage
    ) -> None:
        # By uid, the bytes that users have in the trash beyond their quotas.
        self.excess: Callable[[], dict[int, int]] = dict
        self._store = store
        self._tree = tree
        self._maps = maps
        self._area, self._table, self._names = trash.area, trash.table, trash.names
        self._unfinished, self._queue = trash.backlog.copies, trash.queue
        self._bytes_short = shortage.bytes_short
        shortage.trash = trash.table.totals
        store.changes.subscribe(EntryRemoved, self._entry_removed)

    async def run(self) -> NoReturn:
        while True:
            await run_in_turns(self._remove_due())
            await run_in_turns(self._remove_oldest())
            await trio.sleep(CHECK_SECONDS)

    def _remove_due(self) -> Iterator[None]:
        while rows := self._table.due(self._tree.now(), ROWS_AT_ONCE):
            if rows[0].expires == MARKED:
                yield from self._clear(rows[0].ino)
                continue
            with self._step():
                for row in rows:
                    self._expire(row)
            yield

    def _remove_oldest(self) -> Iterator[None]:
        """An extent that other files share stays, so the next round may find more to do."""
        short, after = self._bytes_short(), 0
        if short > 0:
            yield from self._queue.complete_all()
            short = yield from self._remove_excess(short)
        while short > 0 and (rows := self._table.oldest(after, ROWS_AT_ONCE)):
            with self._step():
                for row in rows:
                    if short > 0 and row.expires != MARKED:
                        self._expire(row)
                        short -= row.size
            after = rows[-1].ino
            yield

    def _remove_excess(self, short: int) -> Generator[None, None, int]:
        """Or one user could push everybody else's trash out. Returns how much is still short."""
        excess, after = self.excess(), 0
        while short > 0 and max(excess.values(), default=0) > 0:
            if not (rows := self._table.oldest_with_owners(after, ROWS_SEARCHED)):
                break
            for row, uid in rows:
                if short > 0 and row.size and excess.get(uid, 0) > 0:
                    with self._step():
                        self._expire(row)
                    short, excess[uid] = short - row.size, excess[uid] - row.size
                    yield
            after = rows[-1][0].ino
            yield
        return short

    def _clear(self, folder: int) -> Iterator[None]:
        """Removes the files of a marked folder or, if it was restored, forgets them."""
        if folder in self._queue.folders:
            yield from self._queue.complete_all()
        after = 0
        while entries := self._tree.entries(folder, after, ROWS_AT_ONCE):
            with self._step():
                for entry in entries:
                    inode = self._tree.get(entry.attr.ino)
                    if inode.is_folder or not self._area.contains(folder):
                        self._left(inode)
                    else:
                        self._names.remove(folder, entry.name, inode)
            after = entries[-1].cookie
            yield
        with self._step():
            if row := self._table.find(folder):
                self._expire(row)
        yield

    def _expire(self, row: TrashRow) -> None:
        inode = self._tree.find(row.ino)
        if not (inode and self._area.has_name_of(inode)):
            self._table.drop(row.ino)
        elif inode.is_folder and not self._is_empty(inode.ino):
            self._table.postpone(row.ino, self._tree.now() + RECHECK_NANOSECONDS)
        else:
            for folder, name in self._tree.names(inode.ino, ALL):
                if self._area.contains(folder):
                    self._names.remove(folder, name, self._tree.get(inode.ino))
                    self._remove_if_empty(folder)

    def _remove_if_empty(self, ino: int) -> None:
        while ino != self._area.top and self._is_empty(ino):
            folder = self._tree.get(ino)
            ino, name = self._tree.names(ino)[0]
            self._names.remove(ino, name, folder)

    def _is_empty(self, folder: int) -> bool:
        is_awaiting_files = folder in self._unfinished or folder in self._queue.folders
        return not is_awaiting_files and self._tree.is_empty(folder)

    def _entry_removed(self, change: EntryRemoved) -> None:
        if change.moved_to is not None and self._area.contains(change.moved_to):
            return  # it has become an earlier version
        # What is moved or removed in a restored tree would escape the walk that forgets it.
        if self._table.may_have_marked or self._area.contains(change.folder):
            self._left(change.inode)

    def _left(self, inode: Inode) -> None:
        if inode.is_folder and inode.nlink:
            self._table.mark(inode.ino)
        elif not self._area.has_name_of(inode):
            self._table.drop(inode.ino)

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        with self._store.transaction(), self._maps.dropping_together():
            yield
