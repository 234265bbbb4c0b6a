"""The committed extents, and who holds each.

Extents with the same holders and the same policy form a cohort, and are all equally healthy. Only
the cohorts' totals are in memory. So a slave that goes down changes no row, and the master finds
what needs repair by looking at cohorts, however many files there are.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sectorfs.master.meta.store.database import Row
from sectorfs.master.meta.store.store import Store

PAGE = 256
DEFAULT_COPIES = 3
REMEMBERED = 16384  # entries in each cache of hints, whose loss does no harm
_COLUMNS = "id, length, checksum, synced, cohort"
_SIGN = 1 << 63  # checksums are unsigned, and SQL's integers are not


class ReplicaPolicy(NamedTuple):
    """How many copies a file wants, and the sites that must each have one."""

    replication: int = 0  # 0 for the default
    sites: tuple[str, ...] = ()  # in order

    def joined(self, other: "ReplicaPolicy") -> "ReplicaPolicy":
        """The weakest policy that satisfies both."""
        most = max(self.replication, other.replication, key=lambda n: (n or DEFAULT_COPIES, n))
        return ReplicaPolicy(most, tuple(sorted({*self.sites, *other.sites})))


SCRATCH = ReplicaPolicy(replication=-1)  # never repaired, nor reported


class Cohort(NamedTuple):
    """The holders and the policy that a set of extents have in common."""

    holders: tuple[int, ...]  # in order; it may still name a slave that was forgotten
    policy: ReplicaPolicy

    @property
    def key(self) -> str:
        replication, sites = self.policy
        return f"{','.join(map(str, self.holders))}:{replication}:{','.join(sites)}"

    def held_by(self, holders: Iterable[int]) -> "Cohort":
        return Cohort(tuple(sorted(set(holders))), self.policy)


@functools.lru_cache(maxsize=4096)
def cohort_from(key: str) -> Cohort:
    holders, replication, sites = key.split(":")
    policy = ReplicaPolicy(int(replication), tuple(filter(None, sites.split(","))))
    return Cohort(tuple(int(id) for id in holders.split(",") if id), policy)


class Extent(NamedTuple):
    """A committed extent's row in the catalog."""

    id: bytes
    length: int
    checksum: int
    synced: bool
    cohort: Cohort


class Catalog:
    """Reads and writes the table of extents, and keeps totals for each cohort and each slave."""

    def __init__(self, store: Store) -> None:
        self.counts: Counter[Cohort] = Counter()
        self.sizes: Counter[Cohort] = Counter()
        self.held_counts: Counter[int] = Counter()  # by slave
        self.held_sizes: Counter[int] = Counter()
        self.grown: set[Cohort] = set()  # since repair last looked
        self._store = store
        self._watchers: dict[object, tuple[int, list[Extent]]] = {}
        for key, count, size in store.rows(
            "SELECT cohort, COUNT(*), SUM(length) FROM extents GROUP BY cohort"
        ):
            self._tally(cohort_from(key), count, int(size))
        self.grown.clear()

    def find(self, id: bytes) -> Extent | None:
        row = self._store.row(f"SELECT {_COLUMNS} FROM extents WHERE id = ?", id)
        return _extent(row) if row else None

    def find_all(self, ids: Sequence[bytes]) -> dict[bytes, Extent]:
        found = {}
        for start in range(0, len(ids), PAGE):
            page = ids[start : start + PAGE]
            sql = f"SELECT {_COLUMNS} FROM extents WHERE id IN ({','.join('?' * len(page))})"
            found.update({row[0]: _extent(row) for row in self._store.rows(sql, *page)})
        return found

    def page(self, cohort: Cohort, after: bytes = b"", limit: int = PAGE) -> list[Extent]:
        sql = f"SELECT {_COLUMNS} FROM extents WHERE cohort = ? AND id > ? ORDER BY id LIMIT ?"
        return [_extent(row) for row in self._store.rows(sql, cohort.key, after, limit)]

    def pages(self, cohort: Cohort, after: bytes = b"") -> Iterator[list[Extent]]:
        """The catalog may change between pages."""
        while page := self.page(cohort, after):
            yield page
            if len(page) < PAGE:
                return
            after = page[-1].id

    def pages_on(self, slave: int) -> Iterator[list[Extent]]:
        """Yields every extent that stays on the slave, even one that changes cohorts meanwhile."""
        moved: list[Extent] = []
        self._watchers[token := object()] = slave, moved
        try:
            for cohort in self.cohorts_on(slave):
                for page in self.pages(cohort):
                    yield page
                    if len(moved) >= PAGE:
                        yield [moved.pop() for _ in range(len(moved))]
            yield list(moved)
        finally:
            del self._watchers[token]

    def cohorts_on(self, slave: int) -> list[Cohort]:
        return [cohort for cohort in self.counts if slave in cohort.holders]

    def files_of(self, id: bytes, limit: int = 1 << 62) -> list[int]:
        sql = "SELECT DISTINCT ino FROM slices WHERE extent = ? LIMIT ?"
        return self._store.column(sql, id, limit)

    def shares_of(self, ino: int) -> dict[Cohort, int]:
        """How many of the file's bytes each cohort has."""
        rows = self._store.rows(
            "SELECT e.cohort, SUM(s.length) FROM slices s JOIN extents e ON e.id = s.extent "
            "WHERE s.ino = ? GROUP BY e.cohort",
            ino,
        )
        return {cohort_from(key): int(size) for key, size in rows}

    def pages_of(self, ino: int) -> Iterator[list[bytes]]:
        """The file's extents. One that it uses twice may come twice."""
        sql = (
            "SELECT position, extent FROM slices WHERE ino = ? AND position > ? "
            "ORDER BY position LIMIT ?"
        )
        after = -1
        while rows := self._store.rows(sql, ino, after, PAGE):
            yield list(dict.fromkeys(extent for _, extent in rows))
            if len(rows) < PAGE:
                return
            after = rows[-1][0]

    def holders_at_end(self, ino: int) -> tuple[int, ...]:
        """The slaves that hold the file's last slice."""
        key = self._store.value(
            "SELECT cohort FROM extents WHERE id = "
            "(SELECT extent FROM slices WHERE ino = ? ORDER BY position DESC LIMIT 1)",
            ino,
        )
        return cohort_from(key).holders if key else ()

    def add(self, extent: Extent) -> None:
        id, length, checksum, synced, cohort = extent
        values = (id, length, checksum - _SIGN, int(synced), cohort.key)
        self._store.write("INSERT INTO extents VALUES (?, ?, ?, ?, ?)", *values)
        self._count(cohort, 1, length)

    def move(self, extent: Extent, cohort: Cohort) -> None:
        """Puts the extent in another cohort. `extent` must have been read since the last await."""
        if cohort != extent.cohort:
            self._store.write("UPDATE extents SET cohort = ? WHERE id = ?", cohort.key, extent.id)
            self._count(extent.cohort, -1, -extent.length)
            self._count(cohort, 1, extent.length)
            for slave, moved in self._watchers.values():
                if slave in cohort.holders and slave in extent.cohort.holders:
                    moved.append(extent)

    def add_holder(self, extent: Extent, slave: int) -> None:
        self.move(extent, extent.cohort.held_by((*extent.cohort.holders, slave)))

    def drop_holders(self, extent: Extent, slaves: Iterable[int]) -> None:
        self.move(extent, extent.cohort.held_by(set(extent.cohort.holders).difference(slaves)))

    def remove(self, extent: Extent) -> None:
        self._store.write("DELETE FROM extents WHERE id = ?", extent.id)
        self._count(extent.cohort, -1, -extent.length)

    def _count(self, cohort: Cohort, count: int, size: int) -> None:
        self._tally(cohort, count, size)
        self._store.on_rollback(lambda: self._tally(cohort, -count, -size))

    def _tally(self, cohort: Cohort, count: int, size: int) -> None:
        self.counts[cohort] += count
        self.sizes[cohort] += size
        for slave in cohort.holders:
            self.held_counts[slave] += count
            self.held_sizes[slave] += size
        if count > 0:
            self.grown.add(cohort)
        elif not self.counts[cohort]:
            del self.counts[cohort], self.sizes[cohort]


def _extent(row: Row) -> Extent:
    id, length, checksum, synced, key = row
    return Extent(id, length, checksum + _SIGN, bool(synced), cohort_from(key))
