"""The SPE host: it takes tasks from sphered, runs them, and reports their progress."""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import AsyncIterator
from typing import NoReturn

import trio
from msgspec.structs import replace

from sectorfs.auth.revocations import Revocations
from sectorfs.base.metrics import Metric
from sectorfs.base.sizes import parse_size
from sectorfs.base.tasks import open_background
from sectorfs.dataplane.extents import ExtentIO
from sectorfs.errors import SectorError
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import require_role
from sphered.model.protocol import (
    MAX_LOG,
    PROGRESS_INTERVAL,
    AttemptProgress,
    BatchResult,
    DescribeHost,
    EndJob,
    HostInfo,
    Printed,
    Result,
    RunBatch,
    RunTask,
)
from sphered.runner.folders import remove_tree
from sphered.spe.attachments import AttachmentCache
from sphered.spe.attempt import AttemptRunner, HostResources
from sphered.spe.config import SpeConfig
from sphered.spe.images import ImageCache
from sphered.spe.objects import ObjectStore
from sphered.spe.sandbox.pool import SandboxPool
from sphered.spe.sandbox.sandbox import Sandbox, SandboxUser

log = logging.getLogger(__name__)

MOST_DRIVERS = 64


class _SpheredState:
    """One sphered's attempts and jobs."""

    def __init__(self) -> None:
        self.attempts: dict[int, AttemptRunner] = {}
        self.jobs: set[str] = set()
        self.is_busy = trio.Event()

    def printed(self) -> dict[int, Printed]:
        """The attempts share one allowance, so that a flood cannot swamp sphered."""
        logs = {n: each.log for n, each in self.attempts.items() if each.log and each.log.has_news}
        return {number: each.news(MAX_LOG // len(logs)) for number, each in logs.items()}


class SpeHost:
    """Serves sphered's requests, and gives each task its slots in order of arrival."""

    def __init__(self, node: HostResources, refusal: str, only_uid: int | None) -> None:
        self.revocations = Revocations()
        self.routes = Routes()
        self.routes.add(DescribeHost, self._describe)
        self.routes.add(RunTask, self._run_task)
        self.routes.add(RunBatch, self._run_batch)
        self.routes.add(EndJob, self._end_job)
        self._node = node
        read_cache = parse_size(node.config.read_cache)
        self._info = HostInfo(node.config.slots, refusal, only_uid, read_cache)
        self._clients: dict[Connection, _SpheredState] = {}
        self._slots = trio.Semaphore(node.config.slots)
        self._queue = trio.StrictFIFOLock()  # so that a task of many slots gets its turn
        self._drivers = trio.Semaphore(MOST_DRIVERS)

    async def attend(self, connection: Connection) -> None:
        require_role(connection.peer, Role.SPHERED)
        client = self._clients[connection] = _SpheredState()
        try:
            async with open_background() as nursery:
                nursery.start_soon(_report_progress, connection, client, nursery)
                await self.revocations.run_connection(connection)
        finally:
            del self._clients[connection]
            for job in client.jobs:
                self._forget(job)

    def metrics(self) -> list[Metric]:
        slots = self._info.slots
        attempts = sum(len(client.attempts) for client in self._clients.values())
        return [
            Metric("spe_usable", "1 if it can confine jobs", not self._info.refusal),
            Metric("spe_slots", "Segments that it can run at once", slots),
            Metric("spe_slots_busy", "Slots in use", slots - self._slots.value),
            Metric("spe_attempts", "Attempts and drivers, running or waiting", attempts),
            Metric(
                "spe_object_evictions_total",
                "In-memory objects dropped for room",
                self._node.objects.evictions,
            ),
            Metric(
                "spe_read_cache_fetched_bytes_total",
                "Bytes fetched for jobs' `environment` and `read`",
                self._node.images.bytes_fetched,
            ),
        ]

    async def _describe(self, request: DescribeHost, connection: Connection) -> HostInfo:
        return self._info

    async def _run_task(self, request: RunTask, connection: Connection) -> Result:
        if refusal := self._refusal(request.uid):
            return Result(failure=refusal)
        attempt = AttemptRunner(self._node, connection, request)
        done = await self._run(attempt, request, connection)
        return replace(done.results[-1], extents=done.extents)

    async def _run_batch(self, request: RunBatch, connection: Connection) -> BatchResult:
        if refusal := self._refusal(request.first.uid):
            return BatchResult([Result(failure=refusal)], [])
        attempt = AttemptRunner(self._node, connection, request.first, request)
        return await self._run(attempt, request.first, connection)

    async def _run(
        self, attempt: AttemptRunner, request: RunTask, connection: Connection
    ) -> BatchResult:
        client = self._clients[connection]
        client.attempts[request.attempt] = attempt
        client.jobs.add(request.job)
        client.is_busy.set()
        try:
            with contextlib.ExitStack() as held:
                await self._take_slots(attempt.slots, held)
                return await attempt.run()
        except OSError as error:
            if isinstance(error, SectorError):
                raise
            log.warning("a task could not be run: %s", error)
            raise SectorError(errno.EIO, f"the SPE host cannot run tasks: {error}") from error
        finally:
            client.attempts.pop(request.attempt, None)
            if request.job not in client.jobs:
                self._forget(request.job)

    async def _end_job(self, request: EndJob, connection: Connection) -> None:
        self._clients[connection].jobs.discard(request.job)
        self._forget(request.job)

    def _forget(self, job: str) -> None:
        self._node.pool.end_job(job)
        self._node.objects.end_job(job)

    def _refusal(self, uid: int) -> str:
        if self._info.only_uid not in (None, uid):
            return (
                f"this SPE host runs as uid {self._info.only_uid}, so it cannot run the jobs of "
                f"uid {uid}: start it as root to serve several users"
            )
        return self._info.refusal

    async def _take_slots(self, slots: int, held: contextlib.ExitStack) -> None:
        if not slots:
            await self._drivers.acquire()
            held.callback(self._drivers.release)
            return
        async with self._queue:
            for _ in range(slots):
                await self._slots.acquire()
                held.callback(self._slots.release)


async def _tell(connection: Connection, news: AttemptProgress) -> None:
    with contextlib.suppress(SectorError):
        await connection.call(news)


async def _report_progress(
    connection: Connection, client: _SpheredState, nursery: trio.Nursery
) -> NoReturn:
    while True:
        await client.is_busy.wait()
        await trio.sleep(PROGRESS_INTERVAL)
        if client.attempts:
            # In a task of its own, so that reporting does not slow down with the round trip.
            attempts = {number: each.progress for number, each in client.attempts.items()}
            nursery.start_soon(_tell, connection, AttemptProgress(attempts, client.printed()))
        else:
            client.is_busy = trio.Event()


@contextlib.asynccontextmanager
async def open_host(
    config: SpeConfig, io: ExtentIO, *, for_all_users: bool = False
) -> AsyncIterator[SpeHost]:
    """Without root it serves its own user, or with `for_all_users` everyone, under its own uid."""
    only_uid = None if for_all_users else os.geteuid() or None
    with _claim_folder(config):
        if refusal := await _why_unconfined(config):
            log.error("no job will run here: %s", refusal)
        async with open_background() as nursery:
            pool = SandboxPool(config, nursery)
            nursery.start_soon(pool.run)
            objects = ObjectStore(parse_size(config.object_memory))
            attachments = AttachmentCache(
                config.data / "attachments", parse_size(config.file_cache)
            )
            images = ImageCache(config.data / "images", parse_size(config.read_cache), nursery)
            node = HostResources(config, io, pool, objects, attachments, images)
            yield SpeHost(node, refusal, only_uid)


def _claim_folder(config: SpeConfig) -> contextlib.AbstractContextManager[object]:
    """Clears what an earlier host left in `data`, unless it is still running."""
    try:
        config.data.mkdir(0o700, parents=True, exist_ok=True)
        lock = (config.data / "lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for name in ("sandboxes", "attachments", "images"):
            remove_tree(config.data / name)
            (config.data / name).mkdir(0o700, exist_ok=True)
    except BlockingIOError:
        raise SectorError(errno.EBUSY, f"another SPE host is using {config.data}") from None
    except OSError as error:
        raise SectorError(errno.EIO, f"cannot use {config.data}: {error.strerror}") from error
    return lock


async def _why_unconfined(config: SpeConfig) -> str:
    sandbox = Sandbox(config, SandboxUser(os.geteuid(), os.getegid()))
    try:
        await sandbox.try_out()
    except SectorError as error:
        return str(error)
    finally:
        await sandbox.close()
    return ""
