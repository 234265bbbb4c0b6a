"""Following the master's list of runs: claiming each, seeing it to its end, and clearing up.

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
from sectorfs.client.paths import Paths
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.jobs import ClaimRun, Run, WatchRuns
from sectorfs.protocol.namespace import WORK_INO, RemoveTree
from sectorfs.protocol.sessions import Caller
from sphered.daemon.results import Results
from sphered.dask.engine import DaskEngine
from sphered.jobs.context import Engine
from sphered.jobs.job import run_job
from sphered.jobs.journal import Journal
from sphered.jobs.matching import Namespace
from sphered.jobs.roster import ListedPool
from sphered.jobs.workspace import FOLDER_PREFIX, folder_name
from sphered.model.config import SpheredConfig
from sphered.model.protocol import PROGRESS_INTERVAL
from sphered.model.status import State

log = logging.getLogger(__name__)

SWEEP_SECONDS = 60.0
LAST_WORDS_SECONDS = 4 * PROGRESS_INTERVAL  # for what a cancelled job has printed to reach us

Outcome = tuple[State, str]
CANCELLED: Outcome = State.CANCELLED, "cancelled: its spec was removed"


def _verdict(run: Run) -> Outcome | None:
    """How the master says that the run must end, if it does."""
    if run.refusal:
        return State.FAILED, run.refusal
    return CANCELLED if run.cancelled else None


@dataclass(eq=False)
class _Attended:
    whole: trio.CancelScope = field(default_factory=trio.CancelScope)  # cancel to say no more
    work: trio.CancelScope = field(default_factory=trio.CancelScope)  # cancel to report so
    over: trio.Event = field(default_factory=trio.Event)


class Spool:
    def __init__(self, config: SpheredConfig, client: Client, nursery: trio.Nursery) -> None:
        self._config = config
        self._client = client
        self._nursery = nursery
        self._pool = ListedPool(client, nursery)
        self._dask = DaskEngine(config, client, self._pool, nursery)
        self._attended: dict[int, _Attended] = {}
        self._places = trio.Semaphore(config.max_jobs)
        self._users_places: defaultdict[int, trio.Semaphore] = defaultdict(
            lambda: trio.Semaphore(config.max_jobs_per_user)
        )
        self._ended = dict.fromkeys((State.DONE, State.FAILED, State.CANCELLED), 0)
        client.session.on_lost.append(self._drop_all)

    async def run(self) -> NoReturn:
        self._nursery.start_soon(self._sweep)
        listed: dict[int, Run] = {}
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
                if run.id not in self._attended and not run.claimed:
                    self._attended[run.id] = _Attended()
                    self._nursery.start_soon(self._attend, run, self._attended[run.id])
                elif run.id in self._attended and _verdict(run):
                    work = self._attended[run.id].work
                    work.deadline = min(work.deadline, trio.current_time() + LAST_WORDS_SECONDS)

    async def metrics(self) -> list[Metric]:
        running = self._config.max_jobs - self._places.value
        jobs = {State.RUNNING: running, State.QUEUED: len(self._attended) - running}
        return [
            Metric.of_connection(self._client.session.connection is not None),
            Metric("jobs", "Jobs that it has claimed", jobs, ("state",)),
            Metric("jobs_ended_total", "Jobs that it saw to their end", self._ended, ("state",)),
            *self._pool.metrics(),
        ]

    def _drop_all(self) -> None:
        """Our claims ended with the session, so another sphered may be running these jobs."""
        for attended in self._attended.values():
            attended.whole.cancel()

    async def _attend(self, run: Run, attended: _Attended) -> None:
        with attended.whole:
            while not await self._try_to_end(run, attended):
                await trio.sleep(1)
        del self._attended[run.id]
        attended.over.set()

    async def _try_to_end(self, run: Run, attended: _Attended) -> bool:
        """Says whether there is nothing more for this sphered to do about the run."""
        try:
            run = await self._client.call(ClaimRun(run.id))
        except SectorError as error:
            return error.errno in (errno.EBUSY, errno.ENOLINK)
        try:
            await self._see_through(run, attended)
        except SectorError as error:
            log.warning("run %d was interrupted: %s", run.id, error)
            return False
        except Exception:
            log.exception("run %d met a bug", run.id)
            return False
        return True

    async def _see_through(self, run: Run, attended: _Attended) -> None:
        log.info("run %d: %s of uid %d", run.id, quoted(run.file_name), run.owner.uid)
        journal = Journal(round(run.submitted / 1e9, 3))
        journal.status.run, journal.status.spec_inode = run.id, run.spec
        results = Results(self._client, run, journal)
        async with open_background() as nursery:
            nursery.start_soon(results.keep_current)
            outcome = CANCELLED
            if not _verdict(run):
                with trio.CancelScope() as attended.work:
                    outcome = await self._work(run, journal)
            if outcome[0] is not State.DONE:
                # A job that was stopped from outside may have noticed only the consequences.
                outcome = _verdict(await self._client.call(ClaimRun(run.id))) or outcome
            journal.end(*outcome)
            self._ended[journal.status.state] += 1
            await results.finish()
        log.info("run %d: %s", run.id, journal.status.state)

    async def _work(self, run: Run, journal: Journal) -> Outcome:
        points = [*map(os.fsencode, self._config.mount_points), run.mount_point]
        namespace = Namespace(
            self._client, run.owner, [point for point in points if point], run.spec
        )
        try:
            async with self._users_places[run.owner.uid], self._places:
                await run_job(run, namespace, self._open_engine, journal)
        except Fenced:
            raise
        except SectorError as error:
            return State.FAILED, str(error)
        except Exception:
            log.exception("run %d met a bug", run.id)
            return State.FAILED, f"internal error: see run {run.id} in sphered's log"
        return State.DONE, ""

    def _open_engine(self, name: str, uid: int) -> AbstractAsyncContextManager[Engine]:
        if name == "dask":
            return self._dask.open(uid)
        return nullcontext(Engine(self._pool, self._client.grants, self._pool))

    async def _clear_up(self, run: Run) -> None:
        if attended := self._attended.get(run.id):
            attended.whole.cancel()
            await attended.over.wait()
        await self._remove(run.owner, folder_name(run.id))

    async def _remove(self, owner: Caller, folder: bytes) -> None:
        try:
            await self._client.call(RemoveTree(owner, folder))
        except SectorError as error:
            if error.errno != errno.ENOENT:  # it had none, or another sphered was quicker
                log.warning("cannot remove %s yet: %s", quoted(folder), error)

    async def _sweep(self) -> NoReturn:
        """Removes the folders of runs that ended while no sphered was watching."""
        admin = Paths(self._client, Caller(0, 0))
        while True:
            try:
                folders = [entry async for entry in admin.entries(WORK_INO)]
                runs = await self._client.call(WatchRuns())
                live = {folder_name(run.id) for run in runs.runs}
                for folder in folders:
                    if folder.name.startswith(FOLDER_PREFIX) and folder.name not in live:
                        await self._remove(Caller(folder.attr.uid, folder.attr.gid), folder.name)
            except SectorError as error:
                log.info("cannot clear up after ended runs: %s", error)
            await trio.sleep(SWEEP_SECONDS)
