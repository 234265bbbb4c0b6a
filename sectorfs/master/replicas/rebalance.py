"""Chooses files to move from slaves with more than their share to slaves with less.

It only makes wishes. Repair carries them out, so a move is a copy and then a trim like any other.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sectorfs.master.replicas.catalog import SCRATCH, Extent
from sectorfs.master.replicas.core import Core
from sectorfs.master.replicas.placement import is_well_placed
from sectorfs.master.replicas.recent import Recent
from sectorfs.master.replicas.roster import Slave

TOLERANCE = 0.05  # of a slave's fair share


class Move(NamedTuple):
    extents: list[Extent]
    source: Slave
    target: Slave

    @property
    def size(self) -> int:
        return sum(extent.length for extent in self.extents)


class Balance:
    """A slave's share is in proportion to what it stores plus the room that it has left."""

    def __init__(self, core: Core) -> None:
        self._core = core
        stored = {s: core.catalog.held_sizes[s.id] for s in core.roster.live() if s.willing}
        capacity = sum(size + slave.room for slave, size in stored.items()) or 1
        fill = sum(stored.values()) / capacity
        self._fair = {slave: fill * (size + slave.room) for slave, size in stored.items()}
        self._excess = {slave: size - self._fair[slave] for slave, size in stored.items()}

    @property
    def to_move(self) -> int:
        return int(sum(excess for slave, excess in self._excess.items() if self._is_over(slave)))

    def moves(self) -> Iterator[Move | None]:
        """None stands for a look that led to nothing. The catalog may change between items."""
        catalog = self._core.catalog
        seen: Recent[int, None] = Recent()
        for source in sorted(self._excess, key=self._excess.__getitem__, reverse=True):
            seen.clear()
            extents = (extent for page in catalog.pages_on(source.id) for extent in page)
            while self._is_over(source) and (extent := next(extents, None)):
                files = catalog.files_of(extent.id, limit=1)
                if not files or files[0] in seen:
                    yield None
                    continue
                family = self._core.families.members(files[0])
                for ino in family:
                    seen.put(ino, None)
                yield self._move_of(family, source)

    def _is_over(self, slave: Slave) -> bool:
        return self._excess[slave] > TOLERANCE * self._fair[slave]

    def _move_of(self, family: list[int], source: Slave) -> Move | None:
        core = self._core
        ids = [id for ino in family for page in core.catalog.pages_of(ino) for id in page]
        extents = [
            extent
            for extent in core.catalog.find_all(ids).values()
            if source.id in extent.cohort.holders
            and extent.cohort.policy != SCRATCH
            and extent.id not in core.planner.wishes
        ]
        size = sum(extent.length for extent in extents)
        cohorts = {extent.cohort for extent in extents}

        def can_take(target: Slave) -> bool:
            if not target.writable or target.room < size:
                return False
            for holders, policy in cohorts:
                others = [s for s in core.roster.among(holders) if s is not source and s.up]
                if target in others or not is_well_placed([*others, target], policy, core.roster):
                    return False
            return True

        for target in sorted(self._excess, key=self._excess.__getitem__):
            gap = self._excess[source] - self._excess[target]
            if self._excess[target] >= 0 or not 0 < size < gap:
                break
            if can_take(target):
                self._excess[source] -= size
                self._excess[target] += size
                return Move(extents, source, target)
        return None


def wish_for(core: Core, move: Move) -> None:
    for extent in move.extents:
        staying = set(extent.cohort.holders) - {move.source.id}
        core.planner.wishes[extent.id] = {*staying, move.target.id}
