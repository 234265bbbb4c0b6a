"""The connections to the SPE hosts, and the I/O around the scheduler."""

import abc
import contextlib
import errno
import itertools
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar, cast

import msgspec
import trio

from sectorfs.base.metrics import Metric
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol.disks import host_name
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.wire.rpc import Connection, Routes
from sphered.model.errors import JobFailure
from sphered.model.protocol import (
    AttemptProgress,
    BatchResult,
    DescribeHost,
    DriverCall,
    EndJob,
    Locate,
    Printed,
    Result,
    Retarget,
    RunBatch,
    RunTask,
)
from sphered.scheduler.assignment import TICK, Scheduler
from sphered.scheduler.work import Attempt, Home, Node, Work

log = logging.getLogger(__name__)

HOST_WAIT_SECONDS = 600.0  # seconds that a job waits while there is no SPE host at all
JOINING_SECONDS = 10.0  # after sphered's start, in which a larger host may yet come up
MAX_SLOTS = 4096  # that one host is believed to have
ASK_AFTER = 0.3  # seconds of silence

Callback = Locate | Retarget | DriverCall
Answer = Callable[[Callback], Awaitable[object]]
Hear = Callable[[Printed], object]


@dataclass(eq=False)
class _Running:
    answer: Answer
    hear: Hear
    attempt: Attempt | None
    callbacks: set[trio.CancelScope] = field(default_factory=set)


class HostConnection:
    """One connection to an SPE host."""

    def __init__(self, scheduler: Scheduler, node: Node, connection: Connection) -> None:
        self.node = node
        self.connection = connection
        self.read_cache = 0  # the most bytes that a task's view may hold there
        self.jobs: set[str] = set()  # that may have processes there
        self._scheduler = scheduler
        self._running: dict[int, _Running] = {}
        self._numbers = itertools.count(1)

    @property
    def drivers(self) -> int:
        return sum(running.attempt is None for running in self._running.values())

    async def run(
        self, request: RunTask, answer: Answer, hear: Hear, attempt: Attempt | None = None
    ) -> Result:
        """Runs a task. `answer` serves the host's questions, and `hear` gets standard error."""
        with self._attempting(request, _Running(answer, hear, attempt)) as numbered:
            result = await self.connection.call(numbered)
        hear(Printed(result.log, result.log_end or len(result.log)))
        return result

    async def run_batch(self, request: RunBatch, answer: Answer, attempt: Attempt) -> BatchResult:
        """Runs a batch on this host. Its standard error comes only with the results."""
        with self._attempting(request.first, _Running(answer, lambda _: None, attempt)) as first:
            done = await self.connection.call(msgspec.structs.replace(request, first=first))
        if not 0 < len(done.results) + done.overran <= 1 + len(request.others):
            raise ProtocolError("an SPE host's results do not match the batch")
        return done

    @contextlib.contextmanager
    def _attempting(self, request: RunTask, running: _Running) -> Iterator[RunTask]:
        """Gives the request its number, by which the host's calls find their way back."""
        number = next(self._numbers)
        self._running[number] = running
        self.jobs.add(request.job)
        try:
            yield msgspec.structs.replace(request, attempt=number)
        finally:
            del self._running[number]
            for callback in running.callbacks:
                callback.cancel()

    def note_alive(self) -> None:
        # A ping that a pause delayed says nothing of the distance, and must not excuse a freeze.
        self._scheduler.heard(self.node, min(self.connection.round_trip, 1.0))

    async def answer(self, request: AttemptProgress | Callback) -> object:
        if not isinstance(request, AttemptProgress):
            return await self._call_back(request)
        self._note_progress(request)
        return None

    def _note_progress(self, progress: AttemptProgress) -> None:
        self.note_alive()
        for number, fraction in progress.attempts.items():
            if (running := self._running.get(number)) and running.attempt and 0 <= fraction <= 1:
                running.attempt.progress = fraction
        for number, printed in progress.printed.items():
            if running := self._running.get(number):
                running.hear(printed)

    async def _call_back(self, request: Callback) -> object:
        if running := self._running.get(request.attempt):
            with trio.CancelScope() as scope:
                running.callbacks.add(scope)
                try:
                    return await running.answer(request)
                finally:
                    running.callbacks.remove(scope)
        raise SectorError(errno.ECANCELED, "the attempt has ended")


Outcome = TypeVar("Outcome", bound=Result | BatchResult)
Perform = Callable[[Attempt, HostConnection], Awaitable[Outcome]]


@dataclass(eq=False)
class _Submission:
    perform: Perform[Result | BatchResult]
    settled: trio.Event = field(default_factory=trio.Event)
    outcome: Result | BatchResult | Exception | None = None

    def settle(self, outcome: Result | BatchResult | Exception | None) -> None:
        self.outcome = outcome
        self.settled.set()


class HostPool(abc.ABC):
    """The SPE hosts that all jobs share. It starts the attempts that the scheduler chooses.

    A subclass finds the hosts and connects to them.
    """

    article, noun = "an", "SPE host"

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._scheduler = Scheduler()
        self._hosts: dict[Node, HostConnection] = {}
        self._by_connection: dict[Connection, HostConnection] = {}
        self._refusals: dict[str, str] = {}
        self._submissions: dict[Work, _Submission] = {}
        self._scopes: dict[Attempt, trio.CancelScope] = {}
        self._news = trio.Event()
        self._began = trio.current_time()
        self._departed: dict[int, float] = {}  # when a host of so many slots last left
        self._routes = Routes()
        for request in (AttemptProgress, Locate, Retarget, DriverCall):
            self._routes.add(request, self._route)
        nursery.start_soon(self._dispatch)

    @property
    def has_hosts(self) -> bool:
        return bool(self._hosts)

    @property
    def slots(self) -> int:
        return sum(node.slots for node in self._hosts)

    @abc.abstractmethod
    def _is_settled(self, waited: float) -> bool:
        """Whether hosts have stopped joining, so that a job's plan would leave none out."""

    def _refusal(self) -> str:
        return next(iter(self._refusals.values()), "")

    def _no_hosts(self) -> JobFailure:
        return JobFailure(
            f"no {self.noun} has been up for {HOST_WAIT_SECONDS:.0f} s: "
            "start one, and submit the job again"
        )

    async def nodes_for(self, user: int) -> list[Node]:
        """Waits until some node can run this user's segments."""
        began = trio.current_time()
        while True:
            waited = trio.current_time() - began
            settled = self._is_settled(waited)
            nodes = [node for node in self._hosts if node.admits(user)]
            if settled and nodes:
                return [node for node in nodes if not node.silent] or nodes
            if settled and self._hosts:
                owner = next(iter(self._hosts)).only_user
                raise JobFailure(f"the SPE hosts run the jobs of uid {owner} only, not of {user}")
            if settled and (refusal := self._refusal()):
                raise JobFailure(f"no {self.noun} can run jobs: {refusal}")
            if waited > HOST_WAIT_SECONDS:
                raise self._no_hosts()
            await trio.sleep(min(0.01 + waited / 10, 0.5))

    async def require_cpus(self, user: int, cpus: int) -> None:
        """Raises unless a node has that many SPEs, or one that has is expected back."""
        while cpus > 1:
            await self.nodes_for(user)
            if not (refusal := self._too_wide(user, cpus)):
                return
            if trio.current_time() - self._began > JOINING_SECONDS:
                raise refusal
            await trio.sleep(TICK)

    def largest_read_cache(self, user: int) -> int | None:
        """The size of the largest cache among the user's hosts, or None if there is no host.

        Each host also refuses a view that is too large for its own cache.
        """
        hosts = (host for node, host in self._hosts.items() if node.admits(user))
        return max((host.read_cache for host in hosts), default=None)

    def _too_wide(self, user: int, cpus: int) -> JobFailure | None:
        since = trio.current_time() - HOST_WAIT_SECONDS
        sizes = [slots for slots, left in self._departed.items() if left > since]
        sizes += [node.slots for node in self._hosts if node.admits(user)]
        if cpus <= (most := max(sizes, default=cpus)):
            return None
        return JobFailure(
            f"cpus = {cpus} is more than any node has: the largest {self.noun} has {most}. "
            f"Set cpus = {most}, or raise `slots` in a host's settings"
        )

    def homes(self, slaves: Iterable[str]) -> tuple[Home, ...]:
        """Those of the slaves that have a live SPE host beside them."""
        live = {node.slave: node.location for node in self._hosts if not node.silent}
        return tuple(Home(slave, live[slave]) for slave in slaves if slave in live)

    def homes_beside(self, holders: Iterable[SlaveInfo]) -> tuple[Home, ...]:
        """The live SPE hosts that have one of these slaves among their host's disks."""
        homes: list[Home] = []
        for slave in holders:
            # As `Node.has_disk`, without a call for each node: this runs for every segment.
            name, domain = host_name(slave.name), slave.failure_domain or None
            nodes = [n for n in self._hosts if n.slave == name or n.failure_domain == domain]
            nodes.sort(key=lambda node: node.slave != name)
            homes += [Home(node.slave, node.location) for node in nodes if not node.silent]
        return tuple(dict.fromkeys(homes))

    async def host_for_driver(self, user: int, cpus: int = 1) -> HostConnection:
        nodes = await self.nodes_for(user)
        hosts = [self._hosts[node] for node in [n for n in nodes if n.slots >= cpus] or nodes]
        return min(hosts, key=lambda host: (host.node.faults, host.drivers, host.node.name))

    async def run(self, work: Work, perform: Perform[Outcome]) -> Outcome:
        """The result of the first attempt to finish, or the error of the last one to fail."""
        submission = self._submissions[work] = _Submission(perform)
        self._scheduler.submit(work)
        self._news.set()
        try:
            await submission.settled.wait()
        finally:
            del self._submissions[work]
            self._scheduler.withdraw(work)
            self._news.set()
        if isinstance(submission.outcome, Exception):
            raise submission.outcome
        return cast(Outcome, submission.outcome)

    def metrics(self) -> list[Metric]:
        waiting = sum(not work.attempts for work in self._submissions)
        return [
            Metric("scheduler_hosts", "SPE hosts that it can use", len(self._hosts)),
            Metric("scheduler_slots", "Their slots", self.slots),
            Metric("scheduler_attempts", "Attempts that are running", len(self._scopes)),
            Metric("scheduler_waiting_segments", "Segments offered that wait for a slot", waiting),
        ]

    def end_job(self, job: str) -> None:
        async def tell(host: HostConnection) -> None:
            with contextlib.suppress(SectorError):  # a host also clears up when we hang up
                await host.connection.call(EndJob(job))

        for host in self._hosts.values():
            if job in host.jobs:
                host.jobs.remove(job)
                self._nursery.start_soon(tell, host)

    async def _dispatch(self) -> NoReturn:
        last_served = trio.current_time()
        while True:
            with trio.move_on_after(TICK if self._scheduler.busy else math.inf):
                await self._news.wait()
            self._news = trio.Event()
            now = trio.current_time()
            if self._hosts or not self._scheduler.busy:
                last_served = now
            elif now - last_served > HOST_WAIT_SECONDS:
                for submission in self._submissions.values():
                    submission.settle(self._no_hosts())
            if any(now - left > HOST_WAIT_SECONDS for left in self._departed.values()):
                self._give_up_on_departed(now)
            plan = self._scheduler.plan(now)
            for attempt in plan.stop:
                self._scopes.pop(attempt).cancel()
            for attempt in plan.start:
                scope = self._scopes[attempt] = trio.CancelScope()
                submission, host = self._submissions[attempt.work], self._hosts[attempt.node]
                self._nursery.start_soon(self._attempt, attempt, submission, host, scope)

    def _give_up_on_departed(self, now: float) -> None:
        """Fails the segments that only a host which has not come back could run."""
        self._departed = {
            n: at for n, at in self._departed.items() if now - at <= HOST_WAIT_SECONDS
        }
        for work, submission in self._submissions.items():
            if not work.attempts and (refusal := self._too_wide(work.queue.user, work.queue.cpus)):
                submission.settle(refusal)

    async def _attempt(
        self,
        attempt: Attempt,
        submission: _Submission,
        host: HostConnection,
        scope: trio.CancelScope,
    ) -> None:
        outcome: Result | BatchResult | Exception | None = None
        with scope:
            try:
                outcome = await submission.perform(attempt, host)
            except Exception as error:  # goes to the job, so that a bug fails only that
                outcome = error
        if attempt not in attempt.work.attempts:
            return
        del self._scopes[attempt]
        self._news.set()
        now = trio.current_time()
        if isinstance(outcome, Result | BatchResult):
            host.note_alive()
            self._scheduler.finished(attempt, now)
        else:
            blameless = getattr(outcome, "errno", 0) in (errno.ENODATA, errno.ESTALE, errno.ENOSPC)
            if self._scheduler.attempt_failed(attempt, now, by_node=not blameless):
                return
            self._scheduler.withdraw(attempt.work)
        submission.settle(outcome)

    async def _route(self, request: Any, connection: Connection) -> object:
        if host := self._by_connection.get(connection):
            return await host.answer(request)
        raise SectorError(errno.ECANCELED, "it has been given no attempt")

    @contextlib.asynccontextmanager
    async def _using_host(
        self, connection: Connection, name: str, slave: str, location: str
    ) -> AsyncIterator[HostConnection]:
        """Gives the host segments for the length of a block."""
        info = await connection.call(DescribeHost())
        if info.refusal or info.slots < 1:
            self._refusals[name] = info.refusal or "it has no slots"
            raise Unreachable(self._refusals[name])
        if name in self._scheduler.nodes:
            raise Unreachable("another host has its name")
        self._refusals.pop(name, None)
        node = Node(name, slave, location, min(info.slots, MAX_SLOTS), info.only_uid)
        host = HostConnection(self._scheduler, node, connection)
        host.read_cache = info.read_cache
        self._hosts[node] = self._by_connection[connection] = host
        self._scheduler.join(node)
        self._news.set()
        log.info("%s joined with %d SPEs", name, node.slots)
        try:
            yield host
        finally:
            del self._hosts[node], self._by_connection[connection]
            self._scheduler.leave(node)
            self._departed[node.slots] = trio.current_time()

    async def _ping_if_quiet(self, host: HostConnection) -> None:
        """Takes about ASK_AFTER, and raises if the host is gone."""
        with trio.move_on_after(ASK_AFTER):
            await host.connection.closed.wait()
        # A host reports only on the attempts that have reached it, so a quiet one is asked.
        if host.node.silence > ASK_AFTER or host.connection.closed.is_set():
            await host.connection.call(DescribeHost())
            host.note_alive()
            self._news.set()
