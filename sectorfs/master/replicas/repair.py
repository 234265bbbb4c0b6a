"""Plans copies, and trims of surplus copies. It does no I/O: orders go out, and results come in.

Cohorts that need work wait in queues by how endangered they are. Each slave has a window that
bounds the work in flight for it, and the rate. An extent has one order in flight at a time, so data
crosses to a site once, and a second copy there is made from the first.
"""

import enum
import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from sectorfs.base.backoff import Backoff
from sectorfs.master.meta.store.store import Store
from sectorfs.master.replicas.affinity import Affinities
from sectorfs.master.replicas.catalog import REMEMBERED, SCRATCH, Catalog, Cohort, Extent
from sectorfs.master.replicas.placement import (
    Affinity,
    RepairStep,
    is_well_placed,
    next_step,
    wanted,
)
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.replicas.registry import Slave, SlaveRegistry
from sectorfs.protocol.extents import MAX_EXTENT, MAX_REPLICATION

COHORTS_PER_ROUND = 1024
EXTENTS_PER_ROUND = 64
ROUNDS_PER_BATCH = 16  # orders are held back this long while there is more, to fill them
WOKEN_PER_ROUND = 8  # of the cohorts that wait for one window
ORDER_EXTENTS = 128
WINDOW_EXTENTS = 2 * ORDER_EXTENTS
WINDOW_BYTES = 4 * MAX_EXTENT
RETRY_SECONDS = 1.0
SLOWEST_RETRY = 30.0
PAUSE_PER_EXTENT = 0.0005  # so that passes over what cannot be helped take little of the time
# A lower urgency comes first. Below these two, it is the number of live copies.
MISPLACED = MAX_REPLICATION + 1
OVER_REPLICATED = MAX_REPLICATION + 2


@dataclass(eq=False, slots=True)
class RepairOrder:
    """Copies extents to `slave`. If `remaining` names holders, it trims them from `slave` instead,
    once those holders have verified their copies."""

    slave: Slave
    remaining: tuple[Slave, ...]
    extents: list[Extent] = field(default_factory=list)
    size: int = 0


@dataclass(slots=True)
class _Window:
    """The work in flight for one slave, and the cohorts that wait for it to take more."""

    extents: int = 0
    size: int = 0
    incoming: int = 0  # the part of `size` that will take up room
    paid_until: float = 0.0  # when the rate allows more
    waiting: list[tuple[int, Cohort]] = field(default_factory=list)  # a heap, by urgency

    def is_open(self, now: float) -> bool:
        return self.extents < WINDOW_EXTENTS and self.size < WINDOW_BYTES and self.paid_until <= now

    def admits(self, urgency: int, now: float) -> bool:
        return self.is_open(now) and not (self.waiting and self.waiting[0][0] < urgency)


@dataclass(slots=True)
class _CohortPass:
    """The position of one walk through a cohort's extents."""

    after: bytes = b""
    again: bool = False  # extents came in behind `after`
    skipped: bool = False  # some could not be helped yet


@dataclass(slots=True)
class _RetryState:
    """When to try again with an extent whose order failed."""

    backoff: Backoff = field(default_factory=lambda: Backoff(RETRY_SECONDS, SLOWEST_RETRY, 2))
    until: float = 0.0
    slaves: set[Slave] = field(default_factory=set)  # that failed to make the copy


class _Decision(enum.Enum):
    HANDLED = enum.auto()
    LATER = enum.auto()


class RepairPlanner:
    """Turns unhealthy cohorts and requested moves into orders, the most urgent first."""

    def __init__(
        self,
        store: Store,
        registry: SlaveRegistry,
        catalog: Catalog,
        policies: Policies,
        affinities: Affinities,
        rate: int,
    ) -> None:
        self.in_flight: dict[bytes, RepairOrder] = {}
        self.requested_moves: dict[
            bytes, Collection[int]
        ] = {}  # slaves that an extent should move to
        self.has_more = False  # the last round ran out of budget, not of work
        self._store = store
        self._registry = registry
        self._catalog = catalog
        self._policies = policies
        self._affinities = affinities
        self._rate = rate
        self._version = -1
        self._unreviewed: list[Cohort] = []
        self._passes: dict[Cohort, _CohortPass] = {}  # queued, waiting for a window, or paused
        self._queues: defaultdict[int, dict[Cohort, None]] = defaultdict(dict)
        self._paused: dict[Cohort, float] = {}  # until when
        self._windows: defaultdict[int, _Window] = defaultdict(_Window)
        self._retries: LRUCache[bytes, _RetryState] = LRUCache(REMEMBERED)
        self._orders: defaultdict[tuple[Slave, ...], list[RepairOrder]] = defaultdict(
            list
        )  # unsent
        self._rounds_held = 0

    @property
    def is_idle(self) -> bool:
        """Nothing is under way, and what is left is stuck for the time being."""
        return (
            self._version == self._registry.version
            and not (
                self._unreviewed or self._catalog.grown or self.in_flight or self.requested_moves
            )
            and len(self._passes) == len(self._paused)
        )

    def request_move(self, extents: Iterable[bytes], slaves: Collection[int]) -> None:
        room = max(0, REMEMBERED - len(self.requested_moves))
        self.requested_moves.update(dict.fromkeys(itertools.islice(extents, room), slaves))

    def plan(self, now: float) -> list[RepairOrder]:
        """One short round. Each order must be answered with `copied` or `verified`."""
        self._registry.expire(now)
        self._review(now)
        budget = EXTENTS_PER_ROUND
        for urgency in sorted(self._queues):
            # Until all cohorts are reviewed, a more endangered one may still turn up.
            if urgency > 1 and self._unreviewed:
                break
            queue = self._queues[urgency]
            while queue and budget > 0:
                cohort = next(iter(queue))
                del queue[cohort]
                budget -= 1 + self._advance(cohort, urgency, budget, now)
        if budget > 0:
            self._start_moves(budget, now)
        self.has_more = budget <= 0 or bool(self._unreviewed)
        self._rounds_held += 1
        if self.has_more and self._rounds_held < ROUNDS_PER_BATCH:
            return []
        orders = list(itertools.chain.from_iterable(self._orders.values()))
        self._orders.clear()
        self._rounds_held = 0
        return orders

    def copied(self, order: RepairOrder, failed: Collection[bytes], now: float) -> None:
        present = self._finish(order, failed, now)
        with self._store.transaction():
            for sent in order.extents:
                if sent.id in failed:
                    # It may have arrived all the same, with only the answer lost.
                    order.slave.backlog.suspect([sent.id])
                    self._retries[sent.id].slaves.add(order.slave)
                elif extent := present.get(sent.id):
                    self._catalog.add_holder(extent, order.slave.id)
                else:
                    order.slave.backlog.queue_deletion(sent.id, sent.length)

    def verified(self, order: RepairOrder, failed: Collection[bytes], now: float) -> None:
        """Trims the extents whose other copies all proved sound, if nothing changed meanwhile."""
        present = self._finish(order, failed, now)
        remaining = order.remaining
        if not order.slave.up or not all(
            one.up and one.id in self._registry.slaves for one in remaining
        ):
            return
        with self._store.transaction():
            for extent in present.values():
                self._policies.review(extent)  # a walk may not have reached it yet
            present = self._catalog.find_all(list(present))
            for sent in order.extents:
                unchanged = present.get(sent.id) == sent and sent.id not in failed
                if unchanged and len(remaining) >= wanted(sent.cohort.policy, self._registry):
                    self._catalog.drop_holders(sent, [order.slave.id])
                    order.slave.backlog.queue_deletion(sent.id, sent.length)

    def _finish(
        self, order: RepairOrder, failed: Collection[bytes], now: float
    ) -> dict[bytes, Extent]:
        self._load(order, -len(order.extents), -order.size)
        for extent in order.extents:
            del self.in_flight[extent.id]
            retry = self._retries.pop(extent.id, None)
            if extent.id in failed:
                retry = retry or _RetryState()
                retry.until = now + retry.backoff.next()
                self._retries[extent.id] = retry
                self.requested_moves.pop(extent.id, None)
        present = self._catalog.find_all([extent.id for extent in order.extents])
        if failed or order.remaining:
            self._catalog.grown.update(extent.cohort for extent in present.values())
        return present

    def _review(self, now: float) -> None:
        if not self._unreviewed and self._version != self._registry.version:
            self._version = self._registry.version
            self._unreviewed = list(self._catalog.counts)
            self._retries.clear()
            for state in (self._passes, self._queues, self._paused):
                state.clear()
            for window in self._windows.values():
                window.waiting.clear()
        for window in self._windows.values():
            for _ in range(min(len(window.waiting), WOKEN_PER_ROUND) if window.is_open(now) else 0):
                self._enqueue(heapq.heappop(window.waiting)[1])
        for cohort in [cohort for cohort, until in self._paused.items() if until <= now]:
            del self._paused[cohort]
            self._enqueue(cohort)
        fresh = [*self._catalog.grown, *self._unreviewed[-COHORTS_PER_ROUND:]]
        self._catalog.grown.clear()
        del self._unreviewed[-COHORTS_PER_ROUND:]
        for cohort in fresh:
            if cohort in self._passes:
                self._passes[cohort].again |= bool(self._passes[cohort].after)
            else:
                self._enqueue(cohort)

    def _enqueue(self, cohort: Cohort) -> None:
        urgency = self._urgency(cohort) if cohort in self._catalog.counts else None
        if urgency is None:
            self._passes.pop(cohort, None)
        else:
            self._passes.setdefault(cohort, _CohortPass())
            self._queues[urgency][cohort] = None

    def _urgency(self, cohort: Cohort) -> int | None:
        counted = [slave for slave in self._registry.among(cohort.holders) if not slave.gone]
        live = sum(slave.up for slave in counted)
        if cohort.policy == SCRATCH or not live:
            return None
        count = wanted(cohort.policy, self._registry)
        if len(counted) < count:
            return live
        staying = [slave for slave in counted if not slave.draining]
        if not is_well_placed(staying, cohort.policy, self._registry):
            return MISPLACED
        return OVER_REPLICATED if live > count else None

    def _advance(self, cohort: Cohort, urgency: int, budget: int, now: float) -> int:
        """Carries the cohort's pass on. Returns how many extents it looked at."""
        walk = self._passes[cohort]
        page = self._catalog.page(cohort, walk.after, budget)
        for seen, extent in enumerate(page):
            decision = self._consider(extent, urgency, now)
            if isinstance(decision, _Window):
                heapq.heappush(decision.waiting, (urgency, cohort))
                return seen
            if decision is _Decision.LATER and not walk.skipped and self._is_stuck(cohort):
                del self._passes[cohort]
                return seen
            walk.after = extent.id
            walk.skipped |= decision is _Decision.LATER
        if len(page) == budget:
            self._enqueue(cohort)
        elif walk.skipped:
            self._passes[cohort] = _CohortPass()
            pause = RETRY_SECONDS + self._catalog.counts[cohort] * PAUSE_PER_EXTENT
            self._paused[cohort] = now + pause
        else:
            del self._passes[cohort]
            if walk.again:
                self._catalog.grown.add(cohort)
        return len(page)

    def _is_stuck(self, cohort: Cohort) -> bool:
        """Whether nothing can be done for the cohort until the registry changes."""
        return not next_step(cohort, self._registry, self._registry.writable, Affinity())

    def _start_moves(self, budget: int, now: float) -> None:
        idle = (id for id in self.requested_moves if id not in self.in_flight)
        ids = list(itertools.islice(idle, budget))
        present = self._catalog.find_all(ids)
        for id in ids:
            if (
                id not in present
                or self._consider(present[id], OVER_REPLICATED, now) is _Decision.LATER
            ):
                del self.requested_moves[id]

    def _consider(self, extent: Extent, urgency: int, now: float) -> _Decision | _Window:
        """Adds the extent to an order if it can, or returns the window that it must wait for."""
        if extent.id in self.in_flight:
            return _Decision.HANDLED
        retry = self._retries.get(extent.id)
        if retry and retry.until > now:
            return _Decision.LATER
        candidates = [
            slave
            for slave in self._registry.writable
            if slave.room - self._windows[slave.id].incoming >= extent.length
            and extent.id not in slave.backlog.deletions
        ]
        step = None
        if retry:
            step = self._decide(
                extent, [slave for slave in candidates if slave not in retry.slaves]
            )
        if not (step and step.target):
            step = self._decide(extent, candidates)
        if step is None:
            return _Decision.LATER
        slave = step.target or step.surplus[0]
        window = self._windows[slave.id]
        if not window.admits(urgency, now):
            return window
        window.paid_until = max(window.paid_until, now - 0.1) + extent.length / self._rate
        remaining = () if step.target else tuple(sorted(step.chosen, key=lambda holder: holder.id))
        self._add_to_order(extent, slave, remaining)
        return _Decision.HANDLED

    def _decide(self, extent: Extent, candidates: Sequence[Slave]) -> RepairStep | None:
        cohort, destinations = extent.cohort, self.requested_moves.get(extent.id, ())
        if len(self._registry.slaves) <= wanted(cohort.policy, self._registry):
            return next_step(
                cohort, self._registry, candidates, Affinity()
            )  # there is no choice to make
        affinity = self._affinities.of_extent(extent.id)
        step = next_step(cohort, self._registry, candidates, affinity, destinations)
        if step:
            self._affinities.remember(affinity, (slave.id for slave in step.chosen))
        return step

    def _add_to_order(self, extent: Extent, slave: Slave, remaining: tuple[Slave, ...]) -> None:
        alike = self._orders[slave, *remaining]
        if not alike or len(alike[-1].extents) == ORDER_EXTENTS or alike[-1].size >= MAX_EXTENT:
            alike.append(RepairOrder(slave, remaining))
        order = alike[-1]
        order.extents.append(extent)
        order.size += extent.length
        self.in_flight[extent.id] = order
        self._load(order, 1, extent.length)

    def _load(self, order: RepairOrder, extents: int, size: int) -> None:
        window = self._windows[order.slave.id]
        window.extents += extents
        window.size += size
        window.incoming += 0 if order.remaining else size
