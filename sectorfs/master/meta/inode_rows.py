"""The rows of the table of inodes, behind a write-back cache.

A file that is made, written and given its times in one commit costs one statement, and its folder
costs one for all such files.
"""

import errno
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import compress

from msgspec.structs import astuple, replace

from sectorfs.errors import SectorError
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import Statement
from sectorfs.master.meta.store.store import Store

CACHED_INODES = 65536

_COLUMNS = Inode.__struct_fields__
_SELECT_FROM = f"SELECT {', '.join(_COLUMNS)} FROM inodes"
_SELECT = f"{_SELECT_FROM} WHERE ino = ?"
_INSERT = f"INSERT INTO inodes VALUES ({','.join('?' * len(_COLUMNS))})"

# What the table holds of an inode, and what it is to hold. None stands for no row.
_Unwritten = tuple[Inode | None, Inode | None]


def check_range(values: Iterable[object]) -> None:
    """A row is written after its request has succeeded, when it is too late to refuse it."""
    for value in values:
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            raise SectorError(errno.EINVAL, "a number in the request is out of range")


class InodeRows:
    """Caches the inodes that are in use, and is the store's `RowBuffer` for the changed ones."""

    table = "inodes"

    def __init__(self, store: Store) -> None:
        self._store = store
        self.find_in_snapshots: Callable[[int], Inode | None] = lambda ino: None
        # The oldest goes first. Every request reads many inodes, and an LRU's hits cost more.
        self._cache: OrderedDict[int, Inode] = OrderedDict()
        self._unwritten: dict[int, _Unwritten] = {}
        self._changed_in: OrderedDict[int, int] = OrderedDict()  # a commit, the oldest first

    def find(self, ino: int) -> Inode | None:
        if self._changed_in.get(ino, 0) > self._store.depends_on:
            self.depend_on(ino)
        if inode := self._cache.get(ino):
            return inode
        if ino in self._unwritten:
            return self._unwritten[ino][1]
        if ino >= FIRST_SNAPSHOT_INO:
            return self.find_in_snapshots(ino)
        if ino > 0 and (rows := self._store.stored_rows(_SELECT, ino)):
            self._remember(inode := Inode(*rows[0]))
        return inode

    def load(self, inos: list[int]) -> None:
        """Brings a few hundred inodes into the cache with one query."""
        missing = [ino for ino in inos if ino not in self._cache and 0 < ino < FIRST_SNAPSHOT_INO]
        if missing:
            sql = f"{_SELECT_FROM} WHERE ino IN ({', '.join('?' * len(missing))})"
            for row in self._store.rows(sql, *missing):
                self._remember(Inode(*row))

    def put(self, ino: int, before: Inode | None, after: Inode | None) -> None:
        """Creates, changes or erases a row. `before` must be what `find` gives."""
        earlier = self._unwritten.get(ino)
        self._unwritten[ino] = earlier[0] if earlier else before, after
        if not after:
            self._cache.pop(ino, None)
        elif ino in self._cache:
            self._cache[ino] = after
        else:
            self._remember(after)
        self.mark_changed(ino)
        self._store.write_later(self, functools.partial(self._undo, ino, earlier))

    def advance(self, inodes: list[Inode], generation: int) -> None:
        """Like `put` for each, to change only its generation. No reply shows that column."""
        unwritten, cache = self._unwritten, self._cache
        earlier = {inode.ino: unwritten.get(inode.ino) for inode in inodes}
        for inode in inodes:
            after, pending = replace(inode, generation=generation), earlier[inode.ino]
            unwritten[inode.ino] = pending[0] if pending else inode, after
            if inode.ino in cache:
                cache[inode.ino] = after

        def undo() -> None:
            for ino, pending in earlier.items():
                self._undo(ino, pending)

        self._store.write_later(self, undo)

    def forget(self, inos: Iterable[int]) -> None:
        """For rows that were written past the cache, and have been rolled back."""
        for ino in inos:
            self._cache.pop(ino, None)

    def depend_on(self, ino: int) -> None:
        """Tells the store that the inode, or one of its entries, has been read."""
        self._store.depend_on(self._changed_in.get(ino, 0))

    def mark_changed(self, ino: int) -> None:
        """Whoever finds the inode from now on depends on the commit that is being gathered."""
        changed_in, store = self._changed_in, self._store
        if changed_in.get(ino) != store.position:
            while changed_in and next(iter(changed_in.values())) <= store.committed:
                changed_in.popitem(last=False)
            changed_in[ino] = store.position
            changed_in.move_to_end(ino)

    def take_statements(self) -> list[Statement]:
        taken, self._unwritten = self._unwritten, {}
        self._store.on_rollback(lambda: self._unwritten.update(taken))
        statements: list[Statement] = []
        for ino, (stored, inode) in taken.items():
            if stored and inode:
                values = astuple(inode)
                if any(differ := bytes(map(operator.ne, astuple(stored), values))):
                    statements.append((_update_of(differ), (*compress(values, differ), ino)))
            elif inode:
                statements.append((_INSERT, astuple(inode)))
            elif stored:
                statements.append(("DELETE FROM inodes WHERE ino = ?", (ino,)))
        return statements

    def _remember(self, inode: Inode) -> None:
        self._cache[inode.ino] = inode
        if len(self._cache) > CACHED_INODES:
            self._cache.popitem(last=False)

    def _undo(self, ino: int, earlier: _Unwritten | None) -> None:
        self._cache.pop(ino, None)
        if earlier:
            self._unwritten[ino] = earlier
        else:
            del self._unwritten[ino]


@functools.lru_cache(maxsize=1024)
def _update_of(differ: bytes) -> str:
    """Takes a flag for each column."""
    columns = compress(_COLUMNS, differ)
    return f"UPDATE inodes SET {', '.join(f'{column} = ?' for column in columns)} WHERE ino = ?"
