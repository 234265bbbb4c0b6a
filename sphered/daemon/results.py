"""Writing a run's result files, as its owner, and no more often than is of use."""

import errno
import logging
from typing import NamedTuple

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.client.session.client import Client
from sectorfs.client.session.upload import Upload
from sectorfs.dataplane.retry import retrying
from sectorfs.errors import Fenced, SectorError
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.protocol.extents import Place
from sectorfs.protocol.files import Assemble
from sectorfs.protocol.jobs import SpecRun, WriteResult
from sectorfs.protocol.namespace import JOBS_INO
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.reporter import JobReporter
from sphered.model.errors import JobFailure
from sphered.model.retries import JOB_RETRIES
from sphered.model.status import JobState

log = logging.getLogger(__name__)

SHORTEST_PAUSE, USUAL_PAUSE, LONGEST_PAUSE = 0.25, 1.0, 5.0
LOG_PAUSE = 0.9  # at least, since a running attempt's record is always changing
LOG_BYTES_PER_SECOND = 128 << 10
XATTR_COST = 16  # times a byte of the log: an attribute goes into the master's database and backup
FINAL_TRIES = 6


def _pause_at(age: float) -> float:
    """Until the next status. Each costs synced copies and a commit, which slow a short job."""
    return min(max(SHORTEST_PAUSE, min(age / 2, USUAL_PAUSE), age / 20), LONGEST_PAUSE)


class _ResultFile(NamedTuple):
    text: bytes
    xattrs: dict[bytes, bytes] = {}


class ResultFiles:
    """Writes one run's `.status`, `.log` and `.skipped`, and at last `.done` or `.failed`."""

    def __init__(self, client: Client, run: SpecRun, reporter: JobReporter) -> None:
        self._client = client
        self._run = run
        self._reporter = reporter
        self._written: dict[bytes, _ResultFile] = {}
        self._writing = trio.Lock()

    async def keep_current(self) -> None:
        """Returns once the job has ended."""
        began = log_due = trio.current_time()
        while True:
            await trio.sleep(_pause_at(trio.current_time() - began))
            async with self._writing:
                if self._reporter.status.ended:
                    return
                files = {b".status": _ResultFile(self._reporter.status_text())}
                # An empty log would replace the one that a take-over has yet to read.
                if trio.current_time() >= log_due and (log_text := self._reporter.log_text()):
                    files[b".log"] = self._log_file(log_text)
                    cost = len(log_text) + XATTR_COST * sum(
                        map(len, files[b".log"].xattrs.values())
                    )
                    log_due = trio.current_time() + max(cost / LOG_BYTES_PER_SECOND, LOG_PAUSE)
                try:
                    await self._write_all(files)
                except Fenced:
                    raise
                except SectorError as error:
                    log.warning("run %d: cannot write its status: %s", self._run.id, error)

    async def write_now(self) -> None:
        """Writes the status and the log as they are."""
        async with self._writing:
            files = {b".status": _ResultFile(self._reporter.status_text())}
            await self._write_all(files | {b".log": self._log_file(self._reporter.log_text())})

    async def finish(self) -> None:
        """Writes the last status and log, and then the file that ends the run."""
        reporter = self._reporter
        async with self._writing:
            files = {b".status": _ResultFile(reporter.status_text())}
            files[b".log"] = self._log_file(reporter.log_text())
            if skipped := reporter.skipped_text():
                files[b".skipped"] = _ResultFile(skipped)
            last = {b".done": _ResultFile(b"")}
            if reporter.status.state is not JobState.DONE:
                last = {b".failed": _ResultFile(f"{reporter.status.error}\n".encode())}
            await self._write_with_retries(files)
            if not await self._write_with_retries(last):
                await self._write_all(dict.fromkeys(last, _ResultFile(b"")))

    def _log_file(self, text: bytes) -> _ResultFile:
        return _ResultFile(text, self._reporter.attempts.snapshot().to_xattrs())

    async def _write_with_retries(self, files: dict[bytes, _ResultFile]) -> bool:
        """Returns False if it gives up, because a run must end even if nothing can be stored."""
        backoff = Backoff(0.1, 5.0, factor=2)
        for _ in range(FINAL_TRIES):
            try:
                await retrying(JOB_RETRIES, lambda: self._write_all(files), "writing the results")
                return True
            except JobFailure as error:
                log.warning("run %d: %s", self._run.id, error)
                break
            except SectorError as error:
                if error.errno in (errno.ENOLINK, errno.ECANCELED):
                    raise
                log.warning("run %d: cannot write its results: %s", self._run.id, error)
            await trio.sleep(backoff.next())
        return False

    async def _write_all(self, files: dict[bytes, _ResultFile]) -> None:
        changed = [suffix for suffix, file in files.items() if self._written.get(suffix) != file]
        await map_at_once(lambda suffix: self._write(suffix, files[suffix]), changed)

    async def _write(self, suffix: bytes, content: _ResultFile) -> None:
        client, run, (text, xattrs) = self._client, self._run, content
        with Upload(client) as upload:
            # Small extents fit in the space that a full cluster keeps back.
            await upload.add_all(text, Place(run.owner, JOBS_INO), SMALL_EXTENT)
            stored = len(text), upload.slices(), upload.extents
            file = Assemble(run.owner, JOBS_INO, run.name + suffix, 0o600, *stored, xattrs)
            await client.call(WriteResult(run.id, file))
        self._written[suffix] = content
