"""Chooses files to move from slaves with more than their share to slaves with less.

It only requests moves. Repair carries them out, each as a copy and then a trim like any other.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cachetools import LRUCache

from sectorfs.master.replicas.catalog import REMEMBERED, SCRATCH, Extent
from sectorfs.master.replicas.placement import is_well_placed
from sectorfs.master.replicas.registry import Slave
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.extents import MAX_EXTENT

TOLERANCE = 0.05  # of a slave's fair share
LEAST_PART = MAX_EXTENT  # of a file that is split, so that jobs still find whole segments local


class RebalanceMove(NamedTuple):
    extents: list[Extent]
    source: Slave
    target: Slave

    @property
    def size(self) -> int:
        return sum(extent.length for extent in self.extents)


class Rebalancer:
    """Plans moves until each slave is near its fair share of the data.

    A slave's share is in proportion to what it stores plus the room that it has left.
    """

    def __init__(self, state: ReplicaState) -> None:
        self._state = state
        stored = {s: state.catalog.held_sizes[s.id] for s in state.registry.live() if s.willing}
        capacity = sum(size + slave.room for slave, size in stored.items()) or 1
        fill = sum(stored.values()) / capacity
        self._fair = {slave: fill * (size + slave.room) for slave, size in stored.items()}
        self._excess = {slave: size - self._fair[slave] for slave, size in stored.items()}

    @property
    def to_move(self) -> int:
        return int(sum(excess for slave, excess in self._excess.items() if self._is_over(slave)))

    def moves(self) -> Iterator[RebalanceMove | None]:
        """Also yields None now and then, so the caller can pause. The catalog may change then."""
        catalog = self._state.catalog
        seen: LRUCache[int, None] = LRUCache(REMEMBERED)
        fullest = sorted(self._excess, key=self._excess.__getitem__, reverse=True)
        for may_split, source in itertools.product((False, True), fullest):
            seen.clear()
            extents = (extent for page in catalog.pages_on(source.id) for extent in page)
            while self._is_over(source) and (extent := next(extents, None)):
                files = catalog.files_of(extent.id, limit=1)
                if not files or files[0] in seen:
                    yield None
                    continue
                group = self._state.affinities.group_of(files[0])
                for ino in group:
                    seen[ino] = None
                movable = self._extents_of(group, source)
                if not may_split:
                    yield self._move_of(movable, source, may_split)
                    continue
                while self._is_over(source) and (move := self._move_of(movable, source, may_split)):
                    del movable[: len(move.extents)]
                    yield move
                yield None

    def _is_over(self, slave: Slave) -> bool:
        return self._excess[slave] > TOLERANCE * self._fair[slave]

    def _extents_of(self, group: list[int], source: Slave) -> list[Extent]:
        """In the order that the files have them."""
        state = self._state
        ids = [id for ino in group for page in state.catalog.pages_of(ino) for id in page]
        found = state.catalog.find_all(ids)
        return [
            extent
            for extent in (found[id] for id in dict.fromkeys(ids) if id in found)
            if source.id in extent.cohort.holders
            and extent.cohort.policy != SCRATCH
            and extent.id not in state.planner.requested_moves
        ]

    def _move_of(
        self, extents: list[Extent], source: Slave, may_split: bool
    ) -> RebalanceMove | None:
        ends = list(itertools.accumulate(extent.length for extent in extents))
        for target in sorted(self._excess, key=self._excess.__getitem__):
            surplus, lack = self._excess[source], -self._excess[target]
            count = bisect.bisect_right(ends, min(surplus, lack)) if may_split else len(ends)
            size = ends[count - 1] if count else 0
            if lack <= 0 or not may_split * LEAST_PART < size < surplus + lack:
                break
            if self._can_take(move := RebalanceMove(extents[:count], source, target)):
                self._excess[source] -= size
                self._excess[target] += size
                return move
        return None

    def _can_take(self, move: RebalanceMove) -> bool:
        registry, target = self._state.registry, move.target
        if not target.writable or target.room < move.size:
            return False
        for holders, policy in {extent.cohort for extent in move.extents}:
            others = [s for s in registry.among(holders) if s is not move.source and s.up]
            if target in others or not is_well_placed([*others, target], policy, registry):
                return False
        return True


def submit_move(state: ReplicaState, move: RebalanceMove) -> None:
    for extent in move.extents:
        staying = set(extent.cohort.holders) - {move.source.id}
        state.planner.requested_moves[extent.id] = {*staying, move.target.id}
