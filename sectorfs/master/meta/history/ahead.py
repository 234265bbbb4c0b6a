"""Keeping old versions ahead of a program that changes one file after another.

Many versions cost little more to keep than one, since they share their statements and pages. Files
that were made together have neighbouring numbers, so those are the best guess at what is next.
A wrong guess costs only rows: the version is the same as the live inode, and shares its bytes.
"""

from collections.abc import Callable

from sectorfs.master.meta.inode import OLD_VERSION, Inode
from sectorfs.master.meta.inode_rows import InodeRows
from sectorfs.master.meta.store.store import Store

NEAR = 64  # numbers between two first changes, for them to count as one run
SMALLEST_WINDOW = 16  # numbers
LARGEST_WINDOW = 256
LEAST_COST = 4  # of a search, so that one which finds nothing is not repeated at each change
MOST_UNUSED = 1 << 12
_SMALL_AND_UNCHANGED = f"""
SELECT ino FROM inodes i WHERE ino BETWEEN ? AND ? AND generation < ? AND parent <> {OLD_VERSION}
    AND nlink BETWEEN 1 AND 64 AND xattr_bytes < 4096
    AND NOT EXISTS (SELECT 1 FROM slices s WHERE s.ino = i.ino LIMIT 1 OFFSET 4)
ORDER BY ino"""

ShownInode = tuple[Inode, int]  # with the newest snapshot that shows it


class NeighbourGuesses:
    """Guesses are paid for with credit: one for each change in a run, and two for each guess that
    proves right. So there are never more than two for each version that is needed."""

    def __init__(self, store: Store, rows: InodeRows) -> None:
        self.unused: set[int] = set()  # the latest guesses that have not been changed since
        self._store = store
        self._rows = rows
        self._credit = 0
        self._last = 0

    def note_use(self, ino: int) -> None:
        self.unused.remove(ino)
        self._credit, self._last = min(self._credit + 2, LARGEST_WINDOW), ino

    def beside(
        self, ino: int, generation: int, choose: Callable[[list[Inode]], list[ShownInode]]
    ) -> list[ShownInode]:
        """Other inodes that have not changed in this generation, and probably will. `choose` picks
        those that a snapshot shows."""
        is_near, self._last = abs(ino - self._last) <= NEAR, ino
        self._credit = min(self._credit + 1, LARGEST_WINDOW) if is_near else self._credit // 2
        if self._credit < SMALLEST_WINDOW:
            return []
        window = ino - self._credit // 2, ino + self._credit // 2
        found = self._store.column(_SMALL_AND_UNCHANGED, *window, generation)
        self._rows.load(found)
        guesses = choose([each for each in map(self._rows.find, found) if each and each.ino != ino])
        self._credit -= max(len(guesses), LEAST_COST)
        if len(self.unused) > MOST_UNUSED:
            self.unused.clear()
        self.unused.update(inode.ino for inode, _ in guesses)
        return guesses
