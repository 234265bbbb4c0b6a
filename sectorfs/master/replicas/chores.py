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
from sectorfs.master.replicas.core import Core
from sectorfs.master.replicas.files import sample_paths
from sectorfs.master.replicas.fleet import Fleet
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.rebalance import Balance, wish_for
from sectorfs.master.replicas.reconciler import Survey
from sectorfs.master.replicas.roster import Slave
from sectorfs.master.replicas.warnings import quarantine_notices
from sectorfs.protocol.cluster import Chore, Health, Progress, Quarantine, StartChore

log = logging.getLogger(__name__)

MAX_PROBLEMS = 100
REMEMBERED_CHORES = 32
WATCH_SECONDS = 0.25
SETTLE_SECONDS = 60.0
RETURN_SECONDS = 5.0


@dataclass(eq=False)
class _Run:
    request: StartChore
    done: int = 0
    total: int = 0
    surveys: dict[Slave, Survey] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    finished: trio.Event = field(default_factory=trio.Event)
    quarantine: list[Quarantine] = field(default_factory=list)
    needs_consent: bool = False

    @property
    def chore(self) -> Chore:
        return self.request.chore

    def complain(self, problem: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)

    def progress(self) -> Progress:
        in_bytes = self.chore is Chore.SCRUB
        surveyed = sum(s.checked_bytes if in_bytes else s.checked for s in self.surveys.values())
        finished = self.finished.is_set()
        done = self.total if finished else min(self.done + surveyed, self.total)
        problems, notes = list(self.problems), list(self.notes)
        return Progress(
            done, self.total, finished, problems, notes, self.quarantine, self.needs_consent
        )


class Chores:
    def __init__(self, core: Core, fleet: Fleet) -> None:
        self._core = core
        self._fleet = fleet
        self._runs: dict[bytes, _Run] = {}
        self._starting, self._to_start = trio.open_memory_channel[_Run](REMEMBERED_CHORES)

    async def run(self) -> None:
        async with open_tasks() as nursery:
            async for run in self._to_start:
                nursery.start_soon(self._carry_out, run)

    def start(self, request: StartChore) -> bytes:
        """Joins one of the same kind that is under way."""
        for id, run in self._runs.items():
            if run.request == request and not run.finished.is_set():
                return id
        ended = [id for id, run in self._runs.items() if run.finished.is_set()]
        for id in ended[:-REMEMBERED_CHORES]:
            del self._runs[id]
        self._runs[id := os.urandom(8)] = run = _Run(request)
        self._starting.send_nowait(run)
        return id

    async def watch(self, id: bytes) -> Progress:
        if not (run := self._runs.get(id)):
            raise SectorError(errno.ESTALE, "the master has restarted meanwhile: run this again")
        with trio.move_on_after(WATCH_SECONDS):
            await run.finished.wait()
        return run.progress()

    async def _carry_out(self, run: _Run) -> None:
        work = {Chore.SCRUB: self._scrub, Chore.REBALANCE: self._rebalance}
        try:
            await self._wait_for_returning_slaves()
            await work.get(run.chore, self._fsck)(run)
        except StoreFailed:
            raise
        except Exception:  # damaged metadata must not take the master down with the check
            log.exception("the %s met a bug", run.chore)
            run.complain(f"the {run.chore} could not finish: see the master's log")
        run.finished.set()
        log.info("%s: %s", run.chore, "; ".join(run.problems + run.notes))

    async def _scrub(self, run: _Run) -> None:
        core = self._core
        run.total = sum(core.catalog.held_sizes[slave.id] for slave in core.roster.live())
        await core.store.verify()
        await self._survey_all(run)
        surveys = run.surveys.values()
        size = format_size(sum(survey.checked_bytes for survey in surveys))
        bad, missing = sum(s.bad for s in surveys), sum(s.missing for s in surveys)
        run.notes.append(f"verified {size}: found {_copies(bad)} bad, and {missing} missing")
        if core.store.scrub_backup:
            notes, problems = await core.store.scrub_backup()
            run.notes += notes
            run.problems += problems
        to_mend = core.reconciler.to_mend
        await _wait_until(lambda: core.planner.is_idle and not to_mend, SETTLE_SECONDS)
        await self._report_health(run)

    async def _fsck(self, run: _Run) -> None:
        core = self._core
        copies = sum(core.catalog.held_counts[slave.id] for slave in core.roster.live())
        rows = fsck.count_rows(core)
        run.total = rows + copies

        def note(complaint: str) -> None:
            run.done += 1
            if complaint:
                run.complain(complaint)

        await core.store.verify()
        await run_in_turns(map(note, fsck.check_metadata(core)))
        is_damaged = bool(run.problems)
        await self._survey_all(run)
        for slave, survey in run.surveys.items():
            if survey.missing or survey.bad:
                run.complain(
                    f"{slave.name} lacks {_copies(survey.missing + survey.bad)} that it should "
                    "have; repair has begun"
                )
        unknown = sum(survey.unknown for survey in run.surveys.values())
        run.notes.append(f"checked {rows} records, and {_copies(copies)} on the slaves")
        surveys = sorted(run.surveys.items(), key=lambda each: each[0].name)
        run.quarantine = [found.quarantine(slave.name) for slave, found in surveys if found.unknown]
        if run.chore is Chore.FSCK:
            run.notes += quarantine_notices(core, unknown)
        elif unknown > copies and run.chore is not Chore.FORCED_PURGE:
            run.complain(
                f"nothing was purged: the database knows only {copies} of the slaves' "
                f"{copies + unknown} copies, so it may be the wrong one. Put the right one back, "
                "or run `sector restore`. If it is the right one, add --force"
            )
        elif unknown and is_damaged and run.chore is not Chore.FORCED_PURGE:
            run.complain(
                "nothing was purged: the metadata is damaged, so files may still need those "
                "copies. Run `sector restore`, or add --force"
            )
        else:
            await self._purge(run)
        await self._report_health(run)

    async def _purge(self, run: _Run) -> None:
        is_behind = self._core.grants.is_behind
        if is_behind:
            run.notes.append("a purge also deletes the backups of any other or newer database")
        is_agreed = run.request.without_asking or run.request.agreed == run.quarantine
        if (run.quarantine or is_behind) and not is_agreed:
            run.needs_consent = True
            return
        self._core.grants.accept_database()
        await self._survey_all(run, purge=True)
        deleted = sum(part.copies for part in run.quarantine)
        run.notes.append(f"deleting {_copies(deleted)} from quarantine")

    async def _rebalance(self, run: _Run) -> None:
        core = self._core
        await _wait_until(lambda: core.planner.is_idle, SETTLE_SECONDS)
        balance = Balance(core)
        run.total = balance.to_move
        before = core.catalog.held_sizes.copy()
        sources = set()
        for move in balance.moves():
            if move:
                wish_for(core, move)
                sources.add(move.source.id)
            await trio.lowlevel.checkpoint()
            while len(core.planner.wishes) > PAGE:
                await trio.sleep(WATCH_SECONDS / 5)
                run.done = sum(max(0, before[id] - core.catalog.held_sizes[id]) for id in sources)
        while True:
            run.done = sum(max(0, before[id] - core.catalog.held_sizes[id]) for id in sources)
            if not core.planner.wishes:
                break
            await trio.sleep(WATCH_SECONDS / 5)
        run.notes.append(f"moved {format_size(run.done)}")
        if left := Balance(core).to_move:
            run.notes.append(
                f"{format_size(left)} stays above the slaves' shares, as only large files are "
                "split, and all keep their spread over sites, racks and hosts"
            )

    async def _wait_for_returning_slaves(self) -> None:
        roster = self._core.roster
        with trio.move_on_at(roster.started + RETURN_SECONDS):
            await _wait_until(lambda: len(roster.live()) == len(roster.slaves), RETURN_SECONDS)

    async def _survey_all(self, run: _Run, *, purge: bool = False) -> None:
        async def survey(slave: Slave) -> None:
            run.surveys[slave] = found = Survey(purge, with_sizes=run.chore is not Chore.SCRUB)
            try:
                await self._fleet.link(slave).survey(found, verify=run.chore is Chore.SCRUB)
            except SectorError as error:
                run.complain(f"{slave.name} could not be checked: {error}")

        listed = {part.slave for part in run.quarantine}
        async with open_tasks() as nursery:
            for slave in self._core.roster.slaves.values():
                if purge and slave.name not in listed:
                    continue  # it may have just returned, with copies that nobody was told of
                if slave.up:
                    nursery.start_soon(survey, slave)
                elif not purge:
                    run.notes.append(f"{slave.name} is down, and was not checked")

    async def _report_health(self, run: _Run) -> None:
        cohorts = await overview.by_health(self._core)
        for state in (Health.MISPLACED, Health.UNDER_REPLICATED):
            if count := overview.amount(self._core, cohorts[state]).extents:
                run.notes.append(f"{state}: {counted(count, 'extent')}")
        if count := overview.amount(self._core, cohorts[Health.LOST]).extents:
            run.complain(f"{counted(count, 'extent')} with no live copy: see .cluster/lost")
            for path in sample_paths(self._core, cohorts[Health.LOST]):
                run.complain(f"lost: {quoted(path)}")


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    with trio.move_on_after(seconds):
        while not condition():
            await trio.sleep(WATCH_SECONDS / 5)


def _copies(number: int) -> str:
    return counted(number, "copy", "copies")
