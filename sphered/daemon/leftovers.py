"""Removing what ended runs have left in the work area.

| What                        | Stays while                                                       |
|-----------------------------|-------------------------------------------------------------------|
| A run's folder              | the run is listed                                                 |
| A run's finished segments   | it is listed. After that for a day, if its job is not done, and    |
|                             | has a spec or was cancelled and still has its `.failed`           |
| A job's lasting results     | the job has a spec, or one of its runs' finished segments stay    |
| A spare image               | it was used within a day                                          |
"""

import contextlib
import errno
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NoReturn

import trio

from sectorfs.client.paths import NameInFolder, Paths
from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.jobs import SpecRun, WatchRuns, is_spec_name, job_name
from sectorfs.protocol.namespace import JOBS_INO, WORK_INO, Entry, RemoveTree
from sectorfs.protocol.sessions import Caller
from sphered.jobs.kept_results import RESULTS_PREFIX, lasting_folder, results_folder
from sphered.jobs.view_pinning import is_expired_spare
from sphered.jobs.workspace import FOLDER_PREFIX, folder_name

log = logging.getLogger(__name__)

SWEEP_SECONDS = 60.0
EDITING_SECONDS = 1.0  # an editor may move a spec away just before it writes the new one
UNFINISHED_SECONDS = 24 * 3600
CANCELLED_REASON = "cancelled: its spec was removed"


@dataclass
class SpoolFiles:
    """What one job has in `.jobs`."""

    has_spec: bool = False
    is_done: bool = False
    failed: Entry | None = None
    was_cancelled: bool = False
    runs: list[SpecRun] = field(default_factory=list)


def expired_results(folders: list[Entry], job: SpoolFiles, now: float) -> list[Entry]:
    """Those of one job's folders of results that are to go."""
    live = {results_folder(run) for run in job.runs}
    lasting = [folder for folder in folders if folder.name.count(b"-") == 1]
    of_runs = sorted(set(folders) - set(lasting), key=lambda folder: folder.attr.ino)
    may_resume = bool(job.runs) or (not job.is_done and (job.has_spec or job.was_cancelled))

    def stays(folder: Entry) -> bool:
        ended = folder.attr.mtime
        if job.failed and folder is of_runs[-1]:
            ended = max(ended, job.failed.attr.mtime)
        return folder.name in live or (may_resume and now - ended / 1e9 < UNFINISHED_SECONDS)

    expired = [folder for folder in of_runs if not stays(folder)]
    is_needed = job.has_spec or job.runs or len(expired) < len(of_runs)
    return expired if is_needed else expired + lasting


class Leftovers:
    """Clears up after each run, and sweeps up after those that ended while nobody was watching."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._admin = Paths(client, Caller(0, 0))
        self._wanted = trio.Event()

    async def clear_up(self, run: SpecRun, *, may_resume: bool, drops_all: bool) -> None:
        """For a run that has left the master's list. `drops_all` takes the lasting results too."""
        await self._remove(run.owner, folder_name(run.id))
        if may_resume:
            with contextlib.suppress(SectorError):  # it goes only if it is empty
                place = NameInFolder(WORK_INO, results_folder(run))
                await Paths(self._client, run.owner).remove(place, folder=True)
            return
        await self._remove(run.owner, results_folder(run))
        if drops_all:
            await self._remove(run.owner, lasting_folder(run.owner.uid, run.name))

    def sweep_soon(self) -> None:
        self._wanted.set()

    async def run(self) -> NoReturn:
        while True:
            self._wanted = trio.Event()
            try:
                await self._sweep()
            except SectorError as error:
                log.info("cannot clear up after ended runs: %s", error)
            with trio.move_on_after(SWEEP_SECONDS):
                await self._wanted.wait()
            await trio.sleep(EDITING_SECONDS)

    async def _sweep(self) -> None:
        # In this order, so that a folder which is listed cannot be of a run that is yet to be.
        entries = [entry async for entry in self._admin.entries(WORK_INO)]
        runs = (await self._client.call(WatchRuns())).runs
        live = {folder_name(run.id) for run in runs}
        expired = [e for e in entries if e.name.startswith(FOLDER_PREFIX) and e.name not in live]
        results: defaultdict[bytes, list[Entry]] = defaultdict(list)  # by lasting folder
        for entry in entries:
            if entry.name.startswith(RESULTS_PREFIX):
                results[b"-".join(entry.name.split(b"-")[:2])].append(entry)
            elif is_expired_spare(entry):
                await self._admin.remove(NameInFolder(WORK_INO, entry.name))
        jobs = await self._list_spool(runs) if results else {}
        for lasting, folders in results.items():
            job = jobs.get(lasting, SpoolFiles())
            if job.failed and not job.has_spec:
                job.was_cancelled = await self._says_cancelled(job.failed)
            expired += expired_results(folders, job, time.time())
        for folder in expired:
            await self._remove(Caller(folder.attr.uid, folder.attr.gid), folder.name)

    async def _list_spool(self, runs: list[SpecRun]) -> dict[bytes, SpoolFiles]:
        jobs: defaultdict[bytes, SpoolFiles] = defaultdict(SpoolFiles)
        async for entry in self._admin.entries(JOBS_INO):
            job = jobs[lasting_folder(entry.attr.uid, job_name(entry.name))]
            job.has_spec |= is_spec_name(entry.name)
            job.is_done |= entry.name.endswith(b".done")
            job.failed = entry if entry.name.endswith(b".failed") else job.failed
        for run in runs:
            jobs[lasting_folder(run.owner.uid, run.name)].runs.append(run)
        return jobs

    async def _says_cancelled(self, failed: Entry) -> bool:
        owner = Paths(self._client, Caller(failed.attr.uid, failed.attr.gid))
        try:
            reason = await owner.read(failed.attr.ino, 0, len(CANCELLED_REASON))
        except SectorError:
            return True  # in doubt, the results stay out their day
        return reason == CANCELLED_REASON.encode()

    async def _remove(self, owner: Caller, folder: bytes) -> None:
        try:
            await self._client.call(RemoveTree(owner, folder))
        except SectorError as error:
            if error.errno != errno.ENOENT:  # it had none, or another sphered was quicker
                log.warning("cannot remove %s yet: %s", quoted(folder), error)
