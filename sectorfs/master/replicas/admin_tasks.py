"""Scrub, fsck and rebalance: work that an admin starts, and may watch."""

import errno
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from sectorfs.base.sizes import counted, format_size
from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError, quoted
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.replicas import fsck, overview
from sectorfs.master.replicas.catalog import PAGE
from sectorfs.master.replicas.connections import SlaveConnections
from sectorfs.master.replicas.files import sample_paths
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.rebalance import Rebalancer, submit_move
from sectorfs.master.replicas.reconciler import SlaveScan
from sectorfs.master.replicas.registry import Slave
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.master.replicas.warnings import quarantine_notices
from sectorfs.protocol.cluster import (
    AdminProgress,
    AdminTaskKind,
    Health,
    Quarantine,
    StartAdminTask,
)

log = logging.getLogger(__name__)

MAX_PROBLEMS = 100
REMEMBERED_TASKS = 32
WATCH_SECONDS = 0.25
SETTLE_SECONDS = 60.0
RETURN_SECONDS = 5.0


@dataclass(eq=False)
class _AdminTask:
    """One scrub, fsck or rebalance, with its progress and findings so far."""

    request: StartAdminTask
    done: int = 0
    total: int = 0
    scans: dict[Slave, SlaveScan] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    finished: trio.Event = field(default_factory=trio.Event)
    quarantine: list[Quarantine] = field(default_factory=list)
    needs_consent: bool = False

    @property
    def kind(self) -> AdminTaskKind:
        return self.request.kind

    def add_problem(self, problem: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)

    def progress(self) -> AdminProgress:
        in_bytes = self.kind is AdminTaskKind.SCRUB
        scanned = sum(s.checked_bytes if in_bytes else s.checked for s in self.scans.values())
        finished = self.finished.is_set()
        done = self.total if finished else min(self.done + scanned, self.total)
        problems, notes = list(self.problems), list(self.notes)
        return AdminProgress(
            done, self.total, finished, problems, notes, self.quarantine, self.needs_consent
        )


class AdminTasks:
    """Runs admin tasks in the background, and keeps their results for a while."""

    def __init__(self, state: ReplicaState, connections: SlaveConnections) -> None:
        self._state = state
        self._connections = connections
        self._tasks: dict[bytes, _AdminTask] = {}
        self._starting, self._to_start = trio.open_memory_channel[_AdminTask](REMEMBERED_TASKS)

    async def run(self) -> None:
        async with open_tasks() as nursery:
            async for task in self._to_start:
                nursery.start_soon(self._carry_out, task)

    def start(self, request: StartAdminTask) -> bytes:
        """Returns the task's id. If the same request is already running, that task is shared."""
        for id, task in self._tasks.items():
            if task.request == request and not task.finished.is_set():
                return id
        ended = [id for id, task in self._tasks.items() if task.finished.is_set()]
        for id in ended[:-REMEMBERED_TASKS]:
            del self._tasks[id]
        self._tasks[id := os.urandom(8)] = task = _AdminTask(request)
        self._starting.send_nowait(task)
        return id

    async def watch(self, id: bytes) -> AdminProgress:
        if not (task := self._tasks.get(id)):
            raise SectorError(errno.ESTALE, "the master has restarted meanwhile: run this again")
        with trio.move_on_after(WATCH_SECONDS):
            await task.finished.wait()
        return task.progress()

    async def _carry_out(self, task: _AdminTask) -> None:
        work = {AdminTaskKind.SCRUB: self._scrub, AdminTaskKind.REBALANCE: self._rebalance}
        try:
            await self._wait_for_returning_slaves()
            await work.get(task.kind, self._fsck)(task)
        except StoreFailed:
            raise
        except Exception:  # damaged metadata must not take the master down with the check
            log.exception("the %s met a bug", task.kind)
            task.add_problem(f"the {task.kind} could not finish: see the master's log")
        task.finished.set()
        log.info("%s: %s", task.kind, "; ".join(task.problems + task.notes))

    async def _scrub(self, task: _AdminTask) -> None:
        state = self._state
        task.total = sum(state.catalog.held_sizes[slave.id] for slave in state.registry.live())
        await state.store.verify()
        await self._scan_all(task)
        scans = task.scans.values()
        size = format_size(sum(scan.checked_bytes for scan in scans))
        bad, missing = sum(s.bad for s in scans), sum(s.missing for s in scans)
        task.notes.append(f"verified {size}: found {_copies(bad)} bad, and {missing} missing")
        if state.store.scrub_backup:
            notes, problems = await state.store.scrub_backup()
            task.notes += notes
            task.problems += problems
        to_salvage = state.reconciler.to_salvage
        await _wait_until(lambda: state.planner.is_idle and not to_salvage, SETTLE_SECONDS)
        await self._report_health(task)

    async def _fsck(self, task: _AdminTask) -> None:
        state = self._state
        copies = sum(state.catalog.held_counts[slave.id] for slave in state.registry.live())
        rows = fsck.count_rows(state)
        task.total = rows + copies

        def note(complaint: str) -> None:
            task.done += 1
            if complaint:
                task.add_problem(complaint)

        await state.store.verify()
        await run_in_turns(map(note, fsck.check_metadata(state)))
        is_damaged = bool(task.problems)
        await self._scan_all(task)
        for slave, scan in task.scans.items():
            if scan.missing or scan.bad:
                task.add_problem(
                    f"{slave.name} lacks {_copies(scan.missing + scan.bad)} that it should "
                    "have; repair has begun"
                )
        unknown = sum(scan.unknown for scan in task.scans.values())
        task.notes.append(f"checked {rows} records, and {_copies(copies)} on the slaves")
        scans = sorted(task.scans.items(), key=lambda each: each[0].name)
        task.quarantine = [found.quarantine(slave.name) for slave, found in scans if found.unknown]
        if task.kind is AdminTaskKind.FSCK:
            task.notes += quarantine_notices(state, unknown)
        elif unknown > copies and task.kind is not AdminTaskKind.FORCED_PURGE:
            task.add_problem(
                f"nothing was purged: the database knows only {copies} of the slaves' "
                f"{copies + unknown} copies, so it may be the wrong one. Put the right one back, "
                "or run `sector restore`. If it is the right one, add --force"
            )
        elif unknown and is_damaged and task.kind is not AdminTaskKind.FORCED_PURGE:
            task.add_problem(
                "nothing was purged: the metadata is damaged, so files may still need those "
                "copies. Run `sector restore`, or add --force"
            )
        else:
            await self._purge(task)
        await self._report_health(task)

    async def _purge(self, task: _AdminTask) -> None:
        is_behind = self._state.grants.is_behind
        if is_behind:
            task.notes.append("a purge also deletes the backups of any other or newer database")
        is_agreed = task.request.without_asking or task.request.agreed == task.quarantine
        if (task.quarantine or is_behind) and not is_agreed:
            task.needs_consent = True
            return
        self._state.grants.accept_database()
        await self._scan_all(task, purge=True)
        deleted = sum(part.copies for part in task.quarantine)
        task.notes.append(f"deleting {_copies(deleted)} from quarantine")

    async def _rebalance(self, task: _AdminTask) -> None:
        state = self._state
        await _wait_until(lambda: state.planner.is_idle, SETTLE_SECONDS)
        rebalancer = Rebalancer(state)
        task.total = rebalancer.to_move
        before = state.catalog.held_sizes.copy()
        sources = set()
        for move in rebalancer.moves():
            if move:
                submit_move(state, move)
                sources.add(move.source.id)
            await trio.lowlevel.checkpoint()
            while len(state.planner.requested_moves) > PAGE:
                await trio.sleep(WATCH_SECONDS / 5)
                task.done = sum(max(0, before[id] - state.catalog.held_sizes[id]) for id in sources)
        while True:
            task.done = sum(max(0, before[id] - state.catalog.held_sizes[id]) for id in sources)
            if not state.planner.requested_moves:
                break
            await trio.sleep(WATCH_SECONDS / 5)
        task.notes.append(f"moved {format_size(task.done)}")
        if left := Rebalancer(state).to_move:
            task.notes.append(
                f"{format_size(left)} stays above the slaves' shares, as only large files are "
                "split, and all keep their spread over sites, racks and hosts"
            )

    async def _wait_for_returning_slaves(self) -> None:
        registry = self._state.registry
        with trio.move_on_at(registry.started + RETURN_SECONDS):
            await _wait_until(lambda: len(registry.live()) == len(registry.slaves), RETURN_SECONDS)

    async def _scan_all(self, task: _AdminTask, *, purge: bool = False) -> None:
        async def scan_one(slave: Slave) -> None:
            task.scans[slave] = found = SlaveScan(
                purge, with_sizes=task.kind is not AdminTaskKind.SCRUB
            )
            try:
                await self._connections.of(slave).scan(
                    found, verify=task.kind is AdminTaskKind.SCRUB
                )
            except SectorError as error:
                task.add_problem(f"{slave.name} could not be checked: {error}")

        listed = {part.slave for part in task.quarantine}
        async with open_tasks() as nursery:
            for slave in self._state.registry.slaves.values():
                if purge and slave.name not in listed:
                    continue  # it may have just returned, with copies that nobody was told of
                if slave.up:
                    nursery.start_soon(scan_one, slave)
                elif not purge:
                    task.notes.append(f"{slave.name} is down, and was not checked")

    async def _report_health(self, task: _AdminTask) -> None:
        cohorts = await overview.by_health(self._state)
        for level in (Health.MISPLACED, Health.UNDER_REPLICATED):
            if count := overview.amount(self._state, cohorts[level]).extents:
                task.notes.append(f"{level}: {counted(count, 'extent')}")
        if count := overview.amount(self._state, cohorts[Health.LOST]).extents:
            task.add_problem(f"{counted(count, 'extent')} with no live copy: see .cluster/lost")
            for path in sample_paths(self._state, cohorts[Health.LOST]):
                task.add_problem(f"lost: {quoted(path)}")


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    with trio.move_on_after(seconds):
        while not condition():
            await trio.sleep(WATCH_SECONDS / 5)


def _copies(number: int) -> str:
    return counted(number, "copy", "copies")
