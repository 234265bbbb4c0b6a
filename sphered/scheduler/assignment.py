"""Which segment runs where, and when it is given to someone else.

1. The next free SPE goes to the user who holds the fewest, then to that user's smallest job.
2. A segment runs on a node that holds its data, if one is free.
3. Segments of one file run at the same time only if an SPE would otherwise be idle.
4. A segment goes to the nearest free node once fetching it beats waiting for one of its own.
5. The segments of a silent node are assigned again.
6. SPEs with nothing else to do duplicate segments that lag. The first result wins.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

from sectorfs.base.backoff import Backoff
from sphered.scheduler.work import Attempt, Node, StageQueue, Work

TICK = 0.05  # how often `plan` is to be called while there is work
LEAST_SILENCE = 1.0
SILENT_ROUND_TRIPS = 4
LEAST_PATIENCE = 0.25  # seconds that any segment may wait for its own node
PATIENT_SHARE = 0.05  # or this share of the time that its stage has run
LOCALITY_LOST = 0.25  # once this share of a stage has run away from home, its segments do not wait
# Assumed within a rack, within a site, and between sites. The last is low, since a long link may be
# slow or carrying the shuffle, and a segment that is stuck on it holds the whole stage up.
BYTES_PER_SECOND = (500e6, 250e6, 2e6)
REMOTE_WEIGHT = 1.2  # how far from fair shares it goes to keep reads local
LEAST_LAG = 1.0
LAG_FACTOR = 2.0
MOST_ATTEMPTS_AT_ONCE = 3
NODE_BACKOFF = Backoff(0.1, 5.0, factor=2)  # of a node whose attempts fail


class Assignments(NamedTuple):
    start: list[Attempt]
    stop: list[Attempt]  # these hold no slot any more, and their results are not wanted


@functools.lru_cache(maxsize=1 << 16)
def distance(here: str, there: str) -> int:
    """0 within a rack, 1 within a site, 2 between sites."""
    if here == there:
        return 0
    return 1 if here.split("/")[:2] == there.split("/")[:2] else 2


class Scheduler:
    """Tracks nodes, waiting segments and attempts. Each `plan` says what to start and stop."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._queues: dict[StageQueue, None] = {}  # the longest without a turn first
        self._user_cpus: Counter[int] = Counter()
        self._job_cpus: Counter[int] = Counter()
        self._stops: list[Attempt] = []
        self._last_plan = math.inf

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def join(self, node: Node) -> None:
        self.nodes[node.name] = node

    def leave(self, node: Node) -> None:
        """Removes a node. The caller must still report each of its attempts to `attempt_failed`."""
        del self.nodes[node.name]

    def heard(self, node: Node, round_trip: float) -> None:
        node.silence, node.round_trip = 0.0, round_trip
        if node.silent:
            node.silent = False
            for attempt in node.attempts:
                attempt.work.queue.discard(attempt.work)

    def submit(self, work: Work) -> None:
        work.queue.add(work)
        self._queues.setdefault(work.queue)

    def withdraw(self, work: Work) -> None:
        work.queue.discard(work)
        for attempt in list(work.attempts):
            self._stop(attempt)

    def finished(self, attempt: Attempt, now: float) -> None:
        """Ends an attempt that gave a result or the UDF's own error, and wants no other."""
        attempt.node.faults = 0
        attempt.work.queue.note_finished(attempt, now)
        self._end(attempt)
        self.withdraw(attempt.work)

    def attempt_failed(self, attempt: Attempt, now: float, *, by_node: bool) -> bool:
        """Ends an attempt that failed through no fault of the UDF.

        Returns whether another attempt may yet succeed.
        """
        self._end(attempt)
        if by_node:
            node = attempt.node
            node.retry_at = now + NODE_BACKOFF.after(node.faults)
            node.faults += 1
        work = attempt.work
        return work in work.queue.waiting or any(not each.node.silent for each in work.attempts)

    def plan(self, now: float) -> Assignments:
        self._notice_silence(now)
        self._queues = {each: None for each in self._queues if each.waiting or each.attempts}
        self._make_room()
        idle = [node for node in self.nodes.values() if node.free > 0 and node.serves(now)]
        starts = self._assign(idle, now)
        starts += self._duplicate(idle, now)
        stops, self._stops = self._stops, []
        return Assignments(starts, stops)

    def _notice_silence(self, now: float) -> None:
        # A long gap means that we were paused ourselves, and have yet to read what was sent.
        listened = min(max(now - self._last_plan, 0.0), 2 * TICK)
        self._last_plan = now
        for node in self.nodes.values():
            if node.silent or not node.attempts:
                continue
            node.silence += listened
            if node.silence > max(LEAST_SILENCE, SILENT_ROUND_TRIPS * node.round_trip):
                node.silent = True
                for attempt in list(node.attempts):
                    if not attempt.work.queue.speculate:
                        self._stop(attempt)
                    if all(other.node.silent for other in attempt.work.attempts):
                        self.submit(attempt.work)

    def _make_room(self) -> None:
        """Duplicates give way to segments that have no SPE at all."""
        if not any(queue.waiting for queue in self._queues):
            return
        if any(node.free > 0 and not node.silent for node in self.nodes.values()):
            return
        for queue in self._queues:
            for attempt in reversed(queue.attempts):
                first = attempt.work.attempts[0]
                is_spare = attempt is not first and not first.node.silent and attempt.duplicate
                if is_spare:
                    self._stop(attempt)
                    return

    def _assign(self, idle: list[Node], now: float) -> list[Attempt]:
        starts = []
        # A queue with nothing local to the idle nodes counts as holding a little more.
        weights = {queue: 1.0 for queue in self._queues if queue.waiting}

        def held(each: StageQueue) -> tuple[float, float]:
            return self._user_cpus[each.user] * weights[each], self._job_cpus[each.job] * weights[
                each
            ]

        while idle and weights:
            queue = min(weights, key=held)
            cpus = queue.cpus
            large = [node for node in idle if node.slots >= cpus and node.admits(queue.user)]
            roomy = [node for node in large if node.free >= cpus]
            choice = self._local(queue, roomy)
            if roomy and not choice and weights[queue] < REMOTE_WEIGHT:
                weights[queue] = REMOTE_WEIGHT
                continue
            weight = weights.pop(queue)
            if large and not roomy:
                # Smaller segments would take each slot as it came free, so a node is held back.
                idle.remove(max(large, key=lambda node: node.free))
            elif roomy and (choice := choice or self._remote(queue, roomy, now)):
                starts.append(self._start(*choice, cpus, idle, now))
                if queue.waiting:
                    weights[queue] = weight
        return starts

    def _local(self, queue: StageQueue, nodes: list[Node]) -> tuple[Work, Node] | None:
        holders = [node for node in nodes if queue.has_work_at(node.slave)]
        if not holders:
            return None
        node = max(holders, key=lambda node: node.free)
        return queue.next_at(node.slave), node

    def _remote(self, queue: StageQueue, nodes: list[Node], now: float) -> tuple[Work, Node] | None:
        beside = {node.slave: node for node in self.nodes.values() if node.serves(now)}
        freest_in = {node.location: node for node in sorted(nodes, key=lambda node: node.free)}
        age = 0.0 if queue.began is None else now - queue.began
        patience = max(LEAST_PATIENCE, PATIENT_SHARE * age)
        if queue.away > LOCALITY_LOST * queue.started:
            patience = 0.0
        choices = []
        for (slave, location), waiting in queue.waiting_at.items():
            wait = self._wait_for(beside.get(slave), waiting, queue, now)
            node = min(freest_in.values(), key=lambda n: (distance(n.location, location), -n.free))
            choices.append((distance(node.location, location), wait, slave, node))
        for far, wait, slave, node in sorted(choices, key=lambda choice: (choice[0], -choice[1])):
            if wait > patience:
                work = queue.next_at(slave)
                if wait > patience + work.size / BYTES_PER_SECOND[far]:
                    return work, node
        return None

    def _wait_for(self, node: Node | None, waiting: int, queue: StageQueue, now: float) -> float:
        """A guess at how long the last of the segments that wait for `node` has yet to wait."""
        if node is None or not node.attempts:
            return math.inf
        running = now - next(iter(node.attempts)).started
        usual = queue.usual_seconds()
        rounds = math.ceil(waiting * min(queue.cpus, node.slots) / node.slots)
        return abs(usual - running) + (rounds - 1) * (usual or running)

    def _duplicate(self, idle: list[Node], now: float) -> list[Attempt]:
        starts = []
        for queue in list(self._queues):
            if not idle or queue.waiting or not (queue.speculate and queue.finished):
                continue
            for attempt in list(queue.attempts):
                if now - attempt.started < LEAST_LAG:
                    break
                work = attempt.work
                tried = {other.node for other in work.attempts}
                roomy = [n for n in idle if n.free >= attempt.cpus and n.admits(queue.user)]
                others = [node for node in roomy if node not in tried]
                if others and self._lags(work, now):
                    node = min(others, key=lambda node: (_distance_to(work, node), -node.free))
                    far = max(_distance_to(work, node), 0)
                    if now - attempt.started > work.size / BYTES_PER_SECOND[far]:
                        starts.append(self._start(work, node, attempt.cpus, idle, now))
                        starts[-1].duplicate = True
        return starts

    def _lags(self, work: Work, now: float) -> bool:
        latest = work.attempts[-1]
        limit = max(LEAST_LAG, LAG_FACTOR * work.queue.usual_seconds(work.size))
        tries = len(work.attempts)
        return tries < MOST_ATTEMPTS_AT_ONCE and now - latest.started > limit * tries**2

    def _start(self, work: Work, node: Node, cpus: int, idle: list[Node], now: float) -> Attempt:
        attempt = Attempt(work, node, now, cpus)
        queue = work.queue
        queue.discard(work)
        if queue.began is None:
            queue.began = now
        queue.started += 1
        queue.away += _distance_to(work, node) >= 0
        self._queues[queue] = self._queues.pop(queue)
        work.attempts.append(attempt)
        node.attempts[attempt] = queue.attempts[attempt] = None
        self._count(attempt, cpus)
        if not node.free:
            idle.remove(node)
        return attempt

    def _stop(self, attempt: Attempt) -> None:
        self._end(attempt)
        self._stops.append(attempt)

    def _end(self, attempt: Attempt) -> None:
        self._count(attempt, -attempt.cpus)
        attempt.work.attempts.remove(attempt)
        del attempt.node.attempts[attempt], attempt.work.queue.attempts[attempt]

    def _count(self, attempt: Attempt, cpus: int) -> None:
        attempt.node.used += cpus
        queue = attempt.work.queue
        for held, holder in ((self._user_cpus, queue.user), (self._job_cpus, queue.job)):
            held[holder] += cpus
            if not held[holder]:
                del held[holder]


def _distance_to(work: Work, node: Node) -> int:
    """The distance to the segment's nearest copy, or -1 if the node itself holds one."""
    return min(
        (-1 if slave == node.slave else distance(node.location, at) for slave, at in work.homes),
        default=0,
    )
