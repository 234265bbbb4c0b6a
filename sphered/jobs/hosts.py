"""The connections to the SPE hosts, and the I/O around the scheduler."""

import contextlib
import errno
import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec
import trio

from sectorfs.client.client import FOREVER, Client
from sectorfs.errors import SectorError, Unreachable
from sectorfs.metrics import Metric
from sectorfs.protocol.sessions import Service, WatchServices
from sectorfs.wire.control import connect, join_address
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import Credentials
from sphered.jobs.errors import JobFailure
from sphered.protocol import (
    DescribeHost,
    DriverCall,
    EndJob,
    Locate,
    Progress,
    Result,
    Retarget,
    RunTask,
)
from sphered.scheduler.assignment import TICK, Scheduler
from sphered.scheduler.work import Attempt, Home, Node, Work

log = logging.getLogger(__name__)

HOST_PATIENCE = 600.0  # seconds that a job waits while there is no SPE host at all
NO_HOSTS = f"no SPE host has been up for {HOST_PATIENCE:.0f} s: start one, and submit the job again"
UNLISTED_SECONDS = 10.0  # a restarted master lists nobody at first
REDIAL_AFTER = 0.5
ASK_AFTER = 0.3  # seconds of silence

Callback = Locate | Retarget | DriverCall
Answer = Callable[[Callback], Awaitable[object]]


@dataclass(eq=False)
class _Running:
    answer: Answer
    attempt: Attempt | None
    callbacks: set[trio.CancelScope] = field(default_factory=set)


class Host:
    """One connection to an SPE host."""

    node: Node
    connection: Connection

    def __init__(self, scheduler: Scheduler) -> None:
        self.jobs: set[str] = set()  # that may have processes there
        self.routes = Routes()
        self.routes.add(Progress, self._note_progress)
        for callback in (Locate, Retarget, DriverCall):
            self.routes.add(callback, self._call_back)
        self._scheduler = scheduler
        self._running: dict[int, _Running] = {}
        self._numbers = itertools.count(1)

    @property
    def drivers(self) -> int:
        return sum(running.attempt is None for running in self._running.values())

    async def run(self, request: RunTask, answer: Answer, attempt: Attempt | None = None) -> Result:
        """Runs a task, and meanwhile lets `answer` serve the host's questions about it."""
        number = next(self._numbers)
        running = self._running[number] = _Running(answer, attempt)
        self.jobs.add(request.job)
        try:
            return await self.connection.call(msgspec.structs.replace(request, attempt=number))
        finally:
            del self._running[number]
            for callback in running.callbacks:
                callback.cancel()

    def note_alive(self) -> None:
        # A ping that a pause delayed says nothing of the distance, and must not excuse a freeze.
        self._scheduler.heard(self.node, min(self.connection.round_trip, 1.0))

    async def _note_progress(self, progress: Progress, _: Connection) -> None:
        self.note_alive()
        for number, fraction in progress.attempts.items():
            if (running := self._running.get(number)) and running.attempt and 0 <= fraction <= 1:
                running.attempt.progress = fraction

    async def _call_back(self, request: Any, _: Connection) -> object:
        if running := self._running.get(request.attempt):
            with trio.CancelScope() as scope:
                running.callbacks.add(scope)
                try:
                    return await running.answer(request)
                finally:
                    running.callbacks.remove(scope)
        raise SectorError(errno.ECANCELED, "the attempt has ended")


Perform = Callable[[Attempt, Host], Awaitable[Result]]


@dataclass(eq=False)
class _Order:
    perform: Perform
    settled: trio.Event = field(default_factory=trio.Event)
    outcome: Result | Exception | None = None

    def settle(self, outcome: Result | Exception | None) -> None:
        self.outcome = outcome
        self.settled.set()


class Pool:
    """Every job's segments go through here."""

    def __init__(self, client: Client, nursery: trio.Nursery) -> None:
        self._client = client
        self._nursery = nursery
        self._credentials = Credentials(client.config.credentials)
        self._scheduler = Scheduler()
        self._hosts: dict[Node, Host] = {}
        self._refusals: dict[str, str] = {}
        self._undialled: set[str] = set()
        self._orders: dict[Work, _Order] = {}
        self._scopes: dict[Attempt, trio.CancelScope] = {}
        self._news = trio.Event()
        self._listed: dict[str, Service] | None = None
        nursery.start_soon(self._follow_hosts)
        nursery.start_soon(self._dispatch)

    async def nodes_for(self, user: int) -> list[Node]:
        """Waits until some node can run this user's segments."""
        began = trio.current_time()
        while True:
            waited = trio.current_time() - began
            # Hosts that are just being dialled would otherwise be left out of a job's plan.
            settled = self._listed is not None and (not self._undialled or waited > 1)
            nodes = [node for node in self._hosts if node.admits(user)]
            if settled and nodes:
                return [node for node in nodes if not node.silent] or nodes
            if settled and self._hosts:
                owner = next(iter(self._hosts)).only_user
                raise JobFailure(f"the SPE hosts run the jobs of uid {owner} only, not of {user}")
            if settled and self._refusals:
                raise JobFailure(f"no SPE host can run jobs: {next(iter(self._refusals.values()))}")
            if waited > HOST_PATIENCE:
                raise JobFailure(NO_HOSTS)
            await trio.sleep(min(0.01 + waited / 10, 0.5))

    def homes(self, slaves: Iterable[str]) -> tuple[Home, ...]:
        """Those of the slaves that have a live SPE host beside them."""
        live = {node.slave: node.location for node in self._hosts if not node.silent}
        return tuple(Home(slave, live[slave]) for slave in slaves if slave in live)

    async def host_for_driver(self, user: int) -> Host:
        hosts = [self._hosts[node] for node in await self.nodes_for(user)]
        return min(hosts, key=lambda host: (host.node.faults, host.drivers, host.node.name))

    async def run(self, work: Work, perform: Perform) -> Result:
        """The result of the first attempt to finish, or the error of the last one to fail."""
        order = self._orders[work] = _Order(perform)
        self._scheduler.submit(work)
        self._news.set()
        try:
            await order.settled.wait()
        finally:
            del self._orders[work]
            self._scheduler.withdraw(work)
            self._news.set()
        if isinstance(order.outcome, Exception):
            raise order.outcome
        assert order.outcome is not None
        return order.outcome

    def metrics(self) -> list[Metric]:
        slots = sum(node.slots for node in self._hosts)
        waiting = sum(not work.attempts for work in self._orders)
        return [
            Metric("scheduler_hosts", "SPE hosts that it can use", len(self._hosts)),
            Metric("scheduler_slots", "Their slots", slots),
            Metric("scheduler_attempts", "Attempts that are running", len(self._scopes)),
            Metric("scheduler_waiting_segments", "Segments offered that wait for a slot", waiting),
        ]

    def end_job(self, job: str) -> None:
        async def tell(host: Host) -> None:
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
            elif now - last_served > HOST_PATIENCE:
                for order in self._orders.values():
                    order.settle(JobFailure(NO_HOSTS))
            plan = self._scheduler.plan(now)
            for attempt in plan.stop:
                self._scopes.pop(attempt).cancel()
            for attempt in plan.start:
                scope = self._scopes[attempt] = trio.CancelScope()
                order, host = self._orders[attempt.work], self._hosts[attempt.node]
                self._nursery.start_soon(self._attempt, attempt, order, host, scope)

    async def _attempt(
        self, attempt: Attempt, order: _Order, host: Host, scope: trio.CancelScope
    ) -> None:
        outcome: Result | Exception | None = None
        with scope:
            try:
                outcome = await order.perform(attempt, host)
            except Exception as error:  # goes to the job, so that a bug fails only that
                outcome = error
        if attempt not in attempt.work.attempts:
            return
        del self._scopes[attempt]
        self._news.set()
        now = trio.current_time()
        if isinstance(outcome, Result):
            host.note_alive()
            self._scheduler.finished(attempt, now)
        else:
            blameless = getattr(outcome, "errno", 0) in (errno.ENODATA, errno.ESTALE, errno.ENOSPC)
            if self._scheduler.spoiled(attempt, now, by_node=not blameless):
                return
            self._scheduler.withdraw(attempt.work)
        order.settle(outcome)

    async def _follow_hosts(self) -> NoReturn:
        courted: set[str] = set()

        async def court(name: str) -> None:
            await self._court(name)
            courted.remove(name)

        version = -1
        while True:
            try:
                news = await self._client.call(WatchServices(version), seconds=FOREVER)
            except SectorError as error:
                log.warning("cannot list the SPE hosts: %s", error)
                await trio.sleep(1)
                continue
            version, self._listed = news.version, {host.name: host for host in news.spe_hosts}
            for name in self._listed.keys() - courted:
                courted.add(name)
                self._undialled.add(name)
                self._nursery.start_soon(court, name)

    def _service(self, name: str) -> Service | None:
        return (self._listed or {}).get(name)

    async def _court(self, name: str) -> None:
        complaint = ""
        while service := self._service(name):
            try:
                await self._stay_with(service)
            except SectorError as error:
                if complaint != str(error):
                    log.warning("no use of %s: %s", name, complaint := str(error))
            self._undialled.discard(name)
            await trio.sleep(REDIAL_AFTER)
        self._undialled.discard(name)
        self._refusals.pop(name, None)

    async def _stay_with(self, service: Service) -> NoReturn:
        host, name = Host(self._scheduler), service.name
        address = join_address(service.host, service.port)
        async with connect(address, self._credentials, Role.SPE, host.routes) as connection:
            if connection.peer.name != name:
                raise Unreachable(f"{connection.peer} answers at its address")
            info = await connection.call(DescribeHost())
            if info.refusal or info.slots < 1:
                self._refusals[name] = info.refusal or "it has no slots"
                raise Unreachable(self._refusals[name])
            self._refusals.pop(name, None)
            node = Node(name, service.slave, service.location, info.slots, info.only_uid)
            host.node, host.connection = node, connection
            self._hosts[node] = host
            self._scheduler.join(node)
            self._undialled.discard(name)
            self._news.set()
            log.info("%s joined with %d SPEs", name, node.slots)
            try:
                await self._watch_over(host)
            finally:
                del self._hosts[node]
                self._scheduler.leave(node)

    async def _watch_over(self, host: Host) -> NoReturn:
        node, unlisted = host.node, 0.0
        while unlisted < UNLISTED_SECONDS:
            with trio.move_on_after(ASK_AFTER):
                await host.connection.closed.wait()
            # A host reports only on the attempts that have reached it, so a quiet one is asked.
            if node.silence > ASK_AFTER or host.connection.closed.is_set():
                await host.connection.call(DescribeHost())
                host.note_alive()
                self._news.set()
            if service := self._service(node.name):
                node.location, unlisted = service.location, 0.0
            else:
                unlisted += ASK_AFTER
        raise Unreachable("the master no longer lists it")
