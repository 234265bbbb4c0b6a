"""Following the master's list of runs: claiming each, running it, and cleaning up.

A run's folder is removed only once the run has left the list, since until then this sphered or
another may carry on from it.
"""

import errno
import logging
import os
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

import trio

from sectorfs.base.metrics import Metric
from sectorfs.base.service import notify_ready
from sectorfs.base.tasks import open_background
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.client.session.grants import GrantPool
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.jobs import ClaimRun, SpecRun, WatchRuns
from sectorfs.protocol.pipelines import MakeStanding, PostponeRound
from sphered.daemon.leftovers import CANCELLED_REASON, Leftovers
from sphered.daemon.results import ResultFiles
from sphered.dask.engine import DaskEngine
from sphered.jobs.context import Engine
from sphered.jobs.job import run_job
from sphered.jobs.listed_hosts import ListedHostPool
from sphered.jobs.matching import JobPaths
from sphered.jobs.reporter import JobReporter
from sphered.jobs.submission import read_spec, wait_for_jobs
from sphered.jobs.watched_paths import WatchedPaths
from sphered.model.config import SpheredConfig
from sphered.model.protocol import PROGRESS_INTERVAL
from sphered.model.status import JobState

log = logging.getLogger(__name__)

LAST_OUTPUT_SECONDS = 4 * PROGRESS_INTERVAL  # for what a cancelled job has printed to reach us

RunEnding = tuple[JobState, str]
CANCELLED: RunEnding = JobState.CANCELLED, CANCELLED_REASON


def _forced_ending(run: SpecRun) -> RunEnding | None:
    """How the master says that the run must end, if it does."""
    if run.refusal:
        return JobState.FAILED, run.refusal
    return CANCELLED if run.cancelled else None


@dataclass(eq=False)
class _ClaimedRun:
    whole: trio.CancelScope = field(default_factory=trio.CancelScope)  # cancel to drop the run
    work: trio.CancelScope = field(default_factory=trio.CancelScope)  # cancel to end the job
    over: trio.Event = field(default_factory=trio.Event)
    reuses: bool = False
    succeeded: bool = False
    lacked_space: bool = False  # then its results must make room for others


class Spool:
    """Claims each run that the master lists, runs its job, and removes its folder afterwards."""

    def __init__(self, config: SpheredConfig, client: Client, nursery: trio.Nursery) -> None:
        self._config = config
        self._client = client
        self._nursery = nursery
        self._pool = ListedHostPool(client, nursery)
        self._user_grants: dict[int, GrantPool] = {}
        self._dask = DaskEngine(config, client, self._pool, nursery)
        self._leftovers = Leftovers(client)
        self._claimed: dict[int, _ClaimedRun] = {}
        self._job_slots = trio.Semaphore(config.max_jobs)
        self._user_job_slots: defaultdict[int, trio.Semaphore] = defaultdict(
            lambda: trio.Semaphore(config.max_jobs_per_user)
        )
        self._ended = dict.fromkeys((JobState.DONE, JobState.FAILED, JobState.CANCELLED), 0)
        client.session.on_lost.append(self._drop_all)

    async def run(self) -> NoReturn:
        self._nursery.start_soon(self._leftovers.run)
        listed: dict[int, SpecRun] = {}
        handled: dict[int, _ClaimedRun] = {}  # those of the listed runs that were taken up here
        version, removals = -1, 0
        while True:
            try:
                news = await self._client.call(WatchRuns(version), seconds=FOREVER)
            except SectorError as error:
                log.warning("cannot list the runs: %s", error)
                await trio.sleep(1)
                continue
            if version == -1:
                notify_ready()
            if news.removals != removals:
                removals = news.removals
                self._leftovers.sweep_soon()
            before, listed, version = listed, {run.id: run for run in news.runs}, news.version
            for number in before.keys() - listed.keys():
                self._nursery.start_soon(self._clear_up, before[number], handled.pop(number, None))
            for run in listed.values():
                if run.id not in self._claimed and not run.claimed:
                    self._claimed[run.id] = handled[run.id] = _ClaimedRun()
                    self._nursery.start_soon(self._handle_run, run, self._claimed[run.id])
                elif run.id in self._claimed and _forced_ending(run):
                    work = self._claimed[run.id].work
                    work.deadline = min(work.deadline, trio.current_time() + LAST_OUTPUT_SECONDS)

    async def metrics(self) -> list[Metric]:
        running = self._config.max_jobs - self._job_slots.value
        jobs = {JobState.RUNNING: running, JobState.QUEUED: len(self._claimed) - running}
        return [
            Metric.of_connection(self._client.session.connection is not None),
            Metric("jobs", "Jobs that it has claimed", jobs, ("state",)),
            Metric("jobs_ended_total", "Jobs that it saw to their end", self._ended, ("state",)),
            *self._pool.metrics(),
        ]

    def _drop_all(self) -> None:
        """Our claims ended with the session, so another sphered may be running these jobs."""
        for claimed in self._claimed.values():
            claimed.whole.cancel()

    async def _handle_run(self, run: SpecRun, claimed: _ClaimedRun) -> None:
        with claimed.whole:
            while not await self._try_to_end(run, claimed):
                await trio.sleep(1)
        del self._claimed[run.id]
        claimed.over.set()

    async def _try_to_end(self, run: SpecRun, claimed: _ClaimedRun) -> bool:
        """Says whether there is nothing more for this sphered to do about the run."""
        try:
            run = await self._client.call(ClaimRun(run.id))
        except SectorError as error:
            return error.errno in (errno.EBUSY, errno.ENOLINK)
        try:
            await self._run_to_end(run, claimed)
        except SectorError as error:
            log.warning("run %d was interrupted: %s", run.id, error)
            return False
        except Exception:
            log.exception("run %d met a bug", run.id)
            return False
        return True

    async def _run_to_end(self, run: SpecRun, claimed: _ClaimedRun) -> None:
        log.info("run %d: %s of uid %d", run.id, quoted(run.file_name), run.owner.uid)
        reporter = JobReporter(round(run.submitted / 1e9, 3))
        reporter.status.run, reporter.status.spec_inode = run.id, run.spec
        reporter.status.first_run, reporter.status.standing = run.first_round, bool(run.first_round)
        results = ResultFiles(self._client, run, reporter)
        async with open_background() as nursery:
            nursery.start_soon(results.keep_current)
            outcome = CANCELLED
            if not _forced_ending(run):
                with trio.CancelScope() as claimed.work:
                    outcome = await self._work(run, claimed, reporter, results)
            if outcome[0] is not JobState.DONE:
                # A job that was stopped from outside may have noticed only the consequences.
                forced = _forced_ending(await self._client.call(ClaimRun(run.id)))
                outcome = forced or outcome
                reporter.status.standing &= not forced
            reporter.end(*outcome)
            claimed.succeeded = outcome[0] is JobState.DONE
            self._ended[reporter.status.state] += 1
            await results.finish()
        log.info("run %d: %s", run.id, reporter.status.state)

    async def _work(
        self, run: SpecRun, claimed: _ClaimedRun, reporter: JobReporter, results: ResultFiles
    ) -> RunEnding:
        try:
            await self._read_and_run(run, claimed, reporter, results)
        except Fenced:
            raise
        except SectorError as error:
            claimed.lacked_space = error.errno in (errno.ENOSPC, errno.EDQUOT)
            return JobState.FAILED, str(error)
        except Exception:
            log.exception("run %d met a bug", run.id)
            return JobState.FAILED, f"internal error: see run {run.id} in sphered's log"
        return JobState.DONE, ""

    async def _read_and_run(
        self, run: SpecRun, claimed: _ClaimedRun, reporter: JobReporter, results: ResultFiles
    ) -> None:
        async def postpone(why: str) -> NoReturn:
            reporter.say(f"waiting, since {why}")
            reporter.status.state = JobState.QUEUED
            await results.write_now()
            await self._client.call(PostponeRound(run.id))
            await trio.sleep_forever()  # until the run has left the list

        points = [*map(os.fsencode, self._config.mount_points), run.mount_point]
        namespace = JobPaths(self._client, run.owner, list(filter(None, points)), run.spec)
        async with AsyncExitStack() as slot:
            await self._take_slot(run, slot)
            try:
                submitted = await read_spec(run, namespace)
            except SectorError:
                if run.published:  # all was done but to say so, and then the spec was removed
                    return
                raise
            spec = submitted.spec
            reporter.status.output, claimed.reuses = spec.output, spec.reuses
            if spec.watch:
                await self._client.call(MakeStanding(run.id))
                reporter.status.first_run = run.first_round or run.id
                reporter.status.standing = True
                namespace = WatchedPaths(namespace, run, postpone)
            if spec.after and not run.published:
                await slot.aclose()
                await wait_for_jobs(run, spec, namespace, reporter)
                await self._take_slot(run, slot)
            await run_job(run, submitted, namespace, self._open_engine, reporter)

    async def _take_slot(self, run: SpecRun, held: AsyncExitStack) -> None:
        await held.enter_async_context(self._user_job_slots[run.owner.uid])
        await held.enter_async_context(self._job_slots)

    def _open_engine(self, name: str, uid: int) -> AbstractAsyncContextManager[Engine]:
        if name == "dask":
            return self._dask.open(uid)
        if uid not in self._user_grants:  # so that the master knows whose quota applies
            client = self._client
            self._user_grants[uid] = GrantPool(client.call, client.session, self._nursery, uid)
        return nullcontext(Engine(self._pool, self._user_grants[uid], self._pool))

    async def _clear_up(self, run: SpecRun, claimed: _ClaimedRun | None) -> None:
        if claimed:
            claimed.whole.cancel()
            await claimed.over.wait()
        outcome = claimed or _ClaimedRun()
        may_resume = not (outcome.succeeded or outcome.lacked_space)
        drops_all = outcome.succeeded and not outcome.reuses
        await self._leftovers.clear_up(run, may_resume=may_resume, drops_all=drops_all)
