"""The table of what is in the trash."""

from typing import NamedTuple

from sectorfs.master.meta.store.sets import insert_rows, marks
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.cluster import TrashSize

MARKED = 0  # as an expiry: the folder's whole tree was restored, or is to go


class TrashRow(NamedTuple):
    ino: int  # the numbers grow, so the lowest is the oldest
    expires: int
    files: int  # 0 for a folder, and otherwise 1
    size: int  # of one copy, without holes
    source: int  # the folder that this one stands for, while that exists
    is_version: int  # 1 once a newer one has taken one of its names
    original: int  # of a file that had more names, which join this copy if they are removed too


class TrashTable:
    """Reads and writes the rows, and keeps their totals in memory."""

    def __init__(self, store: Store) -> None:
        self._store = store
        sums = store.rows("SELECT COALESCE(SUM(files), 0), COALESCE(SUM(size), 0) FROM trashed")
        self._files, self._size = map(int, sums[0])
        self.may_have_marked = True
        self._has_linked = bool(store.row("SELECT 1 FROM trashed WHERE original <> 0 LIMIT 1"))

    def totals(self) -> TrashSize:
        return TrashSize(self._files, self._size)

    def count(self, files: int, size: int) -> None:
        """Adds to the totals, which also include the queued files."""

        def add() -> None:
            self._files += files
            self._size += size

        self._store.after(add)

    def add_folder(self, ino: int, expires: int, source: int = 0) -> None:
        insert_rows(self._store, "trashed", [(ino, expires, 0, 0, source, 0, 0)])

    def add_files(self, sizes: dict[int, int], originals: dict[int, int], expires: int) -> None:
        rows = [(ino, expires, 1, size, 0, 0, originals.get(ino, 0)) for ino, size in sizes.items()]
        self._has_linked |= bool(originals)
        insert_rows(self._store, "trashed", rows)
        self.count(len(sizes), sum(sizes.values()))

    def find(self, ino: int) -> TrashRow | None:
        row = self._store.row("SELECT * FROM trashed WHERE ino = ?", ino)
        return TrashRow(*row) if row else None

    def drop(self, ino: int) -> None:
        if row := self.find(ino):
            self._store.write("DELETE FROM trashed WHERE ino = ?", ino)
            self.count(-row.files, -row.size)

    def postpone(self, ino: int, expires: int) -> None:
        self._store.write("UPDATE trashed SET expires = ? WHERE ino = ?", expires, ino)

    def detach(self, ino: int, expires: int) -> None:
        """The folder no longer stands for a live one, so nothing more is put in it."""
        self._store.write("UPDATE trashed SET expires = ?, source = 0 WHERE ino = ?", expires, ino)

    def mark(self, folder: int) -> None:
        """Leaves the folder's tree to the background, since it may be large."""
        self.detach(folder, MARKED)
        self.may_have_marked = True

    def set_version(self, ino: int) -> None:
        self._store.write("UPDATE trashed SET is_version = 1 WHERE ino = ?", ino)

    def counterparts_of(self, folder: int) -> list[int]:
        sql = "SELECT ino FROM trashed WHERE source = ? AND source <> 0"
        return self._store.column(sql, folder)

    def copies_of(self, inos: list[int]) -> dict[int, int]:
        """For each of up to SET_SIZE files, the newest copy that another of its names has left."""
        if not (self._has_linked and inos):
            return {}
        where = f"original IN {marks(len(inos))} AND original <> 0"
        sql = f"SELECT original, MAX(ino) FROM trashed WHERE {where} GROUP BY original"
        return dict(self._store.rows(sql, *inos))

    def due(self, now: int, limit: int) -> list[TrashRow]:
        sql = "SELECT * FROM trashed WHERE expires <= ? ORDER BY expires, ino LIMIT ?"
        rows = [TrashRow(*row) for row in self._store.rows(sql, now, limit)]
        self.may_have_marked = bool(rows) and rows[0].expires == MARKED
        return rows

    def oldest(self, after: int, limit: int) -> list[TrashRow]:
        sql = "SELECT * FROM trashed WHERE ino > ? ORDER BY ino LIMIT ?"
        return [TrashRow(*row) for row in self._store.rows(sql, after, limit)]

    def oldest_with_owners(self, after: int, limit: int) -> list[tuple[TrashRow, int]]:
        sql = (
            "SELECT t.*, i.uid FROM trashed t JOIN inodes i ON i.ino = t.ino "
            "WHERE t.ino > ? ORDER BY t.ino LIMIT ?"
        )
        return [(TrashRow(*row[:-1]), row[-1]) for row in self._store.rows(sql, after, limit)]
