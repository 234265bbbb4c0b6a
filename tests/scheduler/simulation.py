"""The real scheduler over simulated nodes and a simulated clock."""

import heapq
import itertools
from collections import Counter

from sphered.scheduler.assignment import TICK, Scheduler
from sphered.scheduler.work import Home, Node, StageQueue, Work

MEGABYTE = 1 << 20


def make_nodes(count, *, slots=1, sites=1, racks=1):
    return [
        Node(f"spe-{n}", f"slave-{n}", f"/site-{n % sites}/rack-{n // sites % racks}", slots)
        for n in range(count)
    ]


def homes(*nodes):
    return tuple(Home(node.slave, node.location) for node in nodes)


class Simulation:
    def __init__(self, nodes):
        self.scheduler = Scheduler()
        self.nodes = nodes
        self.now = 0.0
        self.started = []
        self.winners = {}
        self.ended_at = {}
        self.slowness = {}  # a factor for each node that has one
        self.frozen = set()
        self._seconds = {}
        self._endings = []
        self._order = itertools.count()
        for node in nodes:
            self.scheduler.join(node)

    def submit(self, queue, seconds, at=(), file=None, size=8 * MEGABYTE):
        work = Work(queue, file or object(), size, homes(*at))
        self._seconds[work] = seconds
        self.scheduler.submit(work)
        return work

    def stage(self, segments, seconds, at=(), *, user=1, job=1, **options):
        queue = StageQueue(user, job, **options)
        return [self.submit(queue, seconds, at) for _ in range(segments)]

    def kill(self, node):
        """As sphered does when a connection ends."""
        self.scheduler.leave(node)
        self.nodes = [each for each in self.nodes if each is not node]
        for attempt in list(node.attempts):
            if not self.scheduler.attempt_failed(attempt, self.now, by_node=True):
                self.scheduler.withdraw(attempt.work)
                self.scheduler.submit(attempt.work)

    def run(self, until=10_000.0):
        """Returns the time at which the last segment ended, or `until`."""
        while self.now < until and len(self.winners) < len(self._seconds):
            for node in self.nodes:
                if node not in self.frozen:
                    self.scheduler.heard(node, 0.001)
            for attempt in self.scheduler.plan(self.now).start:
                self._start(attempt)
            self._check()
            self.now = min(self.now + TICK, self._endings[0][0] if self._endings else until + TICK)
            while self._endings and self._endings[0][0] <= self.now:
                self._end(heapq.heappop(self._endings)[2])
        return self.now

    def local_share(self):
        read = Counter()
        for work, attempt in self.winners.items():
            read[any(home.slave == attempt.node.slave for home in work.homes)] += work.size
        return read[True] / read.total()

    def _start(self, attempt):
        self.started.append(attempt)
        ends = self.now + self._seconds[attempt.work] * self.slowness.get(attempt.node, 1)
        heapq.heappush(self._endings, (ends, next(self._order), attempt))

    def _end(self, attempt):
        if attempt not in attempt.work.attempts:
            return
        if attempt.node in self.frozen:
            heapq.heappush(self._endings, (self.now + TICK, next(self._order), attempt))
            return
        assert attempt.work not in self.winners
        self.winners[attempt.work] = attempt
        self.ended_at[attempt.work] = self.now
        self.scheduler.finished(attempt, self.now)

    def _check(self):
        for node in self.nodes:
            assert node.used == sum(each.cpus for each in node.attempts) <= node.slots
