"""Ranges of inode numbers, from which a client numbers the files that it makes in its log."""

import errno
from collections.abc import Iterable

from sectorfs.errors import Fenced, SectorError
from sectorfs.master.meta.changes import SessionEnded
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.changes import INODES_IN_A_RANGE, TakeInodeRange
from sectorfs.protocol.namespace import FIRST_VIRTUAL_INO, WORK_INO

MOST_RANGES = 16  # of one session; a log is too short to reach back to an older one
_BITMAP_BYTES = INODES_IN_A_RANGE // 8


class InodeRanges:
    """Gives ranges out, and keeps a bit for each number so that none is used twice."""

    def __init__(self, store: Store) -> None:
        self._store = store
        store.changes.subscribe(SessionEnded, self._session_ended)

    def take(self, request: TakeInodeRange, session: SessionState) -> int:
        sql = "SELECT first_ino FROM inode_ranges WHERE session = ? ORDER BY first_ino DESC"
        for old in self._store.column(sql, session.id)[MOST_RANGES - 1 :]:
            self._store.write("DELETE FROM inode_ranges WHERE first_ino = ?", old)
        first = WORK_INO + min(self._store.next_id("inode") for _ in range(INODES_IN_A_RANGE))
        row = first, session.id, bytes(_BITMAP_BYTES)
        self._store.write("INSERT INTO inode_ranges VALUES (?, ?, ?)", *row)
        return first

    def use(self, session: SessionState, inos: Iterable[int]) -> None:
        """Raises unless each is the session's to use, and unused."""
        used: dict[int, int] = {}
        first = -INODES_IN_A_RANGE
        for ino in sorted(inos):
            if ino >= first + INODES_IN_A_RANGE or not used:
                found = self._range_of(ino)
                if not found or found[1] != session.id:
                    raise Fenced(f"inode number {ino} is not in a range of this session")
                first = found[0]
                used[first] = int.from_bytes(found[2])
            if used[first] >> ino - first & 1:
                raise SectorError(errno.EINVAL, f"inode number {ino} has been used")
            used[first] |= 1 << ino - first
        for first, bits in used.items():
            sql = "UPDATE inode_ranges SET used = ? WHERE first_ino = ?"
            self._store.write(sql, bits.to_bytes(_BITMAP_BYTES), first)

    def session_that_may_make(self, ino: int) -> bytes | None:
        """The session in whose log an inode of this number may be waiting."""
        found = self._range_of(ino)
        return found[1] if found and not int.from_bytes(found[2]) >> ino - found[0] & 1 else None

    def _range_of(self, ino: int) -> tuple[int, bytes, bytes] | None:
        if not 0 < ino < FIRST_VIRTUAL_INO:
            return None
        sql = "SELECT first_ino, session, used FROM inode_ranges WHERE first_ino BETWEEN ? AND ?"
        return self._store.row(sql, ino - INODES_IN_A_RANGE + 1, ino)

    def _session_ended(self, change: SessionEnded) -> None:
        self._store.write("DELETE FROM inode_ranges WHERE session = ?", change.session)
