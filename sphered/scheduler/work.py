"""What the scheduler deals in: nodes, segments that wait for one, and attempts at them."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from sectorfs.protocol.disks import is_beside
from sectorfs.protocol.extents import SlaveInfo


class Home(NamedTuple):
    slave: str
    location: str  # /site/rack


NOWHERE = Home("", "")


@dataclass(eq=False, slots=True)
class Node:
    """An SPE host."""

    name: str
    slave: str  # beside which it runs
    location: str  # /site/rack
    slots: int  # its quota of SPEs
    only_user: int | None = None
    store: str = ""  # the slave that it writes to, if it is beside none
    failure_domain: str = ""  # of its slave
    used: int = 0
    attempts: dict["Attempt", None] = field(default_factory=dict)  # oldest first
    round_trip: float = 0.0
    silence: float = 0.0  # seconds for which we have listened and heard nothing
    silent: bool = False  # for so long that its segments were given to others
    faults: int = 0  # attempts in a row that failed through its fault
    retry_at: float = 0.0

    @property
    def free(self) -> int:
        return self.slots - self.used

    @property
    def output_slave(self) -> str:
        return self.slave or self.store

    def has_disk(self, slave: SlaveInfo) -> bool:
        return is_beside(slave, self.slave, self.failure_domain)

    def serves(self, now: float) -> bool:
        return not self.silent and now >= self.retry_at

    def admits(self, user: int) -> bool:
        return self.only_user in (None, user)


@dataclass(eq=False, slots=True)
class Work:
    """One segment to process."""

    queue: "StageQueue"
    file: Hashable
    size: int
    homes: tuple[Home, ...]  # where it would be local
    attempts: list["Attempt"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Attempt:
    work: Work
    node: Node
    started: float
    cpus: int
    duplicate: bool = False
    progress: float = 0.0  # from 0 to 1


class StageQueue:
    """One stage's segments that wait or run, and how long its segments take."""

    def __init__(self, user: int, job: int, *, cpus: int = 1, speculate: bool = True) -> None:
        self.user = user
        self.job = job
        self.cpus = cpus
        self.speculate = speculate
        self.waiting: set[Work] = set()
        self.waiting_at: Counter[Home] = Counter()
        self.attempts: dict[Attempt, None] = {}  # oldest first
        self.began: float | None = None
        self.started = self.finished = 0
        self.away = 0  # of the attempts started, those on a node that lacks the data
        self._seconds = 0.0
        self._bytes = 0
        self._by_slave: dict[str, OrderedDict[Hashable, OrderedDict[Work, None]]] = {}

    def add(self, work: Work) -> None:
        if work in self.waiting:
            return
        self.waiting.add(work)
        for home in work.homes or (NOWHERE,):
            self.waiting_at[home] += 1
            files = self._by_slave.setdefault(home.slave, OrderedDict())
            files.setdefault(work.file, OrderedDict())[work] = None

    def discard(self, work: Work) -> None:
        if work not in self.waiting:
            return
        self.waiting.remove(work)
        for home in work.homes or (NOWHERE,):
            self.waiting_at[home] -= 1
            if not self.waiting_at[home]:
                del self.waiting_at[home]
            files = self._by_slave[home.slave]
            del files[work.file][work]
            if not files[work.file]:
                del files[work.file]

    def has_work_at(self, slave: str) -> bool:
        return bool(self._by_slave.get(slave))

    def next_at(self, slave: str) -> Work:
        """The first segment there from a file that is not being read, or else the very first."""
        files = self._by_slave[slave]
        busy = {attempt.work.file for attempt in self.attempts}
        file = next((file for file in files if file not in busy), next(iter(files)))
        return next(iter(files[file]))

    def note_finished(self, attempt: Attempt, now: float) -> None:
        self.finished += 1
        self._seconds += now - attempt.started
        self._bytes += attempt.work.size

    def usual_seconds(self, size: int = 0) -> float:
        """How long a segment of this size should take, going by those that have finished."""
        if not self.finished:
            return 0.0
        return self._seconds * max(1 / self.finished, size / self._bytes if self._bytes else 0)
