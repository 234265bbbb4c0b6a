"""Following the master's list of runs: claiming each, running it, and cleaning up.

A run's folder is removed only once the run has left the list, since until then this sphered or
another may carry on from it.
"""

import errno
import logging
import os
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

import trio

from sectorfs.base.metrics import Metric
from sectorfs.base.service import notify_ready
from sectorfs.base.tasks import open_background
from sectorfs.client.paths import NameInFolder, Paths
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.jobs import ClaimRun, SpecRun, WatchRuns
from sectorfs.protocol.namespace import WORK_INO, RemoveTree
from sectorfs.protocol.sessions import Caller
from sphered.daemon.results import ResultFiles
from sphered.dask.engine import DaskEngine
from sphered.jobs.context import Engine
from sphered.jobs.job import run_job
from sphered.jobs.listed_hosts import ListedHostPool
from sphered.jobs.matching import JobPaths
from sphered.jobs.reporter import JobReporter
from sphered.jobs.view_pinning import is_expired_spare
from sphered.jobs.workspace import FOLDER_PREFIX, folder_name
from sphered.model.config import SpheredConfig
from sphered.model.protocol import PROGRESS_INTERVAL
from sphered.model.status import JobState

log = logging.getLogger(__name__)

SWEEP_SECONDS = 60.0
LAST_OUTPUT_SECONDS = 4 * PROGRESS_INTERVAL  # for what a cancelled job has printed to reach us

RunEnding = tuple[JobState, str]
CANCELLED: RunEnding = JobState.CANCELLED, "cancelled: its spec was removed"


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


class Spool:
    """Claims each run that the master lists, runs its job, and removes its folder afterwards."""

    def __init__(self, config: SpheredConfig, client: Client, nursery: trio.Nursery) -> None:
        self._config = config
        self._client = client
        self._nursery = nursery
        self._pool = ListedHostPool(client, nursery)
        self._dask = DaskEngine(config, client, self._pool, nursery)
        self._claimed: dict[int, _ClaimedRun] = {}
        self._job_slots = trio.Semaphore(config.max_jobs)
        self._user_job_slots: defaultdict[int, trio.Semaphore] = defaultdict(
            lambda: trio.Semaphore(config.max_jobs_per_user)
        )
        self._ended = dict.fromkeys((JobState.DONE, JobState.FAILED, JobState.CANCELLED), 0)
        client.session.on_lost.append(self._drop_all)

    async def run(self) -> NoReturn:
        self._nursery.start_soon(self._sweep)
        listed: dict[int, SpecRun] = {}
        version = -1
        while True:
            try:
                news = await self._client.call(WatchRuns(version), seconds=FOREVER)
            except SectorError as error:
                log.warning("cannot list the runs: %s", error)
                await trio.sleep(1)
                continue
            if version == -1:
                notify_ready()
            before, listed, version = listed, {run.id: run for run in news.runs}, news.version
            for number in before.keys() - listed.keys():
                self._nursery.start_soon(self._clear_up, before[number])
            for run in listed.values():
                if run.id not in self._claimed and not run.claimed:
                    self._claimed[run.id] = _ClaimedRun()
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
        results = ResultFiles(self._client, run, reporter)
        async with open_background() as nursery:
            nursery.start_soon(results.keep_current)
            outcome = CANCELLED
            if not _forced_ending(run):
                with trio.CancelScope() as claimed.work:
                    outcome = await self._work(run, reporter)
            if outcome[0] is not JobState.DONE:
                # A job that was stopped from outside may have noticed only the consequences.
                outcome = _forced_ending(await self._client.call(ClaimRun(run.id))) or outcome
            reporter.end(*outcome)
            self._ended[reporter.status.state] += 1
            await results.finish()
        log.info("run %d: %s", run.id, reporter.status.state)

    async def _work(self, run: SpecRun, reporter: JobReporter) -> RunEnding:
        points = [*map(os.fsencode, self._config.mount_points), run.mount_point]
        namespace = JobPaths(
            self._client, run.owner, [point for point in points if point], run.spec
        )
        try:
            async with self._user_job_slots[run.owner.uid], self._job_slots:
                await run_job(run, namespace, self._open_engine, reporter)
        except Fenced:
            raise
        except SectorError as error:
            return JobState.FAILED, str(error)
        except Exception:
            log.exception("run %d met a bug", run.id)
            return JobState.FAILED, f"internal error: see run {run.id} in sphered's log"
        return JobState.DONE, ""

    def _open_engine(self, name: str, uid: int) -> AbstractAsyncContextManager[Engine]:
        if name == "dask":
            return self._dask.open(uid)
        return nullcontext(Engine(self._pool, self._client.grants, self._pool))

    async def _clear_up(self, run: SpecRun) -> None:
        if claimed := self._claimed.get(run.id):
            claimed.whole.cancel()
            await claimed.over.wait()
        await self._remove(run.owner, folder_name(run.id))

    async def _remove(self, owner: Caller, folder: bytes) -> None:
        try:
            await self._client.call(RemoveTree(owner, folder))
        except SectorError as error:
            if error.errno != errno.ENOENT:  # it had none, or another sphered was quicker
                log.warning("cannot remove %s yet: %s", quoted(folder), error)

    async def _sweep(self) -> NoReturn:
        """Removes the folders of runs that ended while no sphered was watching, and old images."""
        admin = Paths(self._client, Caller(0, 0))
        while True:
            try:
                folders = [entry async for entry in admin.entries(WORK_INO)]
                runs = await self._client.call(WatchRuns())
                live = {folder_name(run.id) for run in runs.runs}
                for folder in folders:
                    if folder.name.startswith(FOLDER_PREFIX) and folder.name not in live:
                        await self._remove(Caller(folder.attr.uid, folder.attr.gid), folder.name)
                    elif is_expired_spare(folder):
                        await admin.remove(NameInFolder(WORK_INO, folder.name))
            except SectorError as error:
                log.info("cannot clear up after ended runs: %s", error)
            await trio.sleep(SWEEP_SECONDS)
