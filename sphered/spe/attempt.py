"""One attempt: serving its worker, holding it to its limits, and checking its claims."""

import contextlib
import errno
import math
import os
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from sectorfs.base.sizes import format_size, parse_size
from sectorfs.base.tasks import open_background
from sectorfs.dataplane.extents import ExtentIO
from sectorfs.errors import ProtocolError, SectorError
from sphered.model.protocol import (
    MAX_LOG,
    MAX_OUTDIR_FILES,
    MAX_VALUE,
    BatchResult,
    Driver,
    DriverCall,
    Input,
    Printed,
    Result,
    RunBatch,
    RunTask,
    Task,
    Udf,
)
from sphered.model.range_tables import ROW_BYTES
from sphered.records.tables import MAX_HEADER
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.spe.attachments import AttachmentCache, is_plain_path
from sphered.spe.config import SpeConfig
from sphered.spe.failures import describe_exit, describe_failure
from sphered.spe.fetching import Fetcher
from sphered.spe.images import ImageCache
from sphered.spe.objects import ObjectName, ObjectStore
from sphered.spe.pushing import ExtentWriter, Pusher
from sphered.spe.sandbox.channel import HungUp, OutputTail
from sphered.spe.sandbox.pool import SandboxPool
from sphered.spe.sandbox.sandbox import (
    SANDBOX_TIMEOUT,
    JobProcess,
    ProcessKey,
    Sandbox,
    SandboxUser,
)
from sphered.spe.trouble import SpheredConnection
from sphered.spe.worker import messages
from sphered.spe.worker.messages import Fork, HostReply, StartTask

OVERRUN_SECONDS = 0.5  # a batch starts no task after this long, and stops one that takes this long
MOST_BATCH_NOTES = 512 << 10  # bytes of results: with one more of the largest, they fit a message
COST_OF_RESULT = 256
MOST_COST = 1 << 50  # seconds or bytes, that a worker is believed to have used


class _NotStarted(Exception):
    """The process had died before the task. That is not its fault, so it is tried again."""


class _Overrun(Exception):
    """A task of a batch has proved too slow or too large for it."""


@dataclass(frozen=True)
class HostResources:
    """What all attempts on a host share."""

    config: SpeConfig
    io: ExtentIO
    pool: SandboxPool
    objects: ObjectStore
    attachments: AttachmentCache
    images: ImageCache


def fork_for(config: SpeConfig, task: Task) -> Fork:
    """The process that the task needs, with its limits."""
    return Fork(
        python=isinstance(task.program, Udf | Driver) or bool(task.combiner),
        memory=task.limits.memory or parse_size(config.memory),
        cpus=max(1, min(task.limits.cpus, config.slots)),
        processes=config.processes,
        scratch=parse_size(config.scratch),
        environment=task.environment,
        env=task.env,
    )


class AttemptRunner:
    """Runs a task or a batch in a sandbox, serves its reads and writes, and checks its outcomes."""

    def __init__(
        self,
        node: HostResources,
        sphered: SpheredConnection,
        request: RunTask,
        batch: RunBatch | None = None,
    ) -> None:
        self._node = node
        self._sphered = sphered
        self._request = request
        self._batch = batch
        self._others = batch.others if batch else []
        self._task = request.task  # the one that runs
        self._fetcher = Fetcher(node.io, sphered, request, node.config.slave, self._others)
        self._writer = ExtentWriter(node.io, sphered, request, is_batch=bool(batch))
        self._finished: list[tuple[Result, Pusher]] = []
        self._sandbox: Sandbox | None = None
        self._log = Printed("", 0)
        config, limits = node.config, request.task.limits
        usual = config.max_timeout if isinstance(self._task.program, Driver) else config.timeout
        self._seconds = limits.timeout or usual
        self._fork = fork_for(config, request.task)

    @property
    def slots(self) -> int:
        takes_none = isinstance(self._task.program, Driver) or self._task.check_only
        return 0 if takes_none else self._fork.cpus

    @property
    def log(self) -> OutputTail | None:
        """The running program's log. None in a batch, where each log comes with its result."""
        job = self._sandbox and not self._batch and self._sandbox.job
        return job.log if job else None

    @property
    def progress(self) -> float:
        return self._sandbox.buffers.progress if self._sandbox else 0.0

    async def run(self) -> BatchResult:
        request = self._request
        attached = tuple((each.name, each.mode, each.source.key) for each in request.attachments)
        key = ProcessKey(request.job, self._fork, attached)
        user = SandboxUser(request.uid, request.gid)
        failures, overran = [], False
        try:
            self._check_limits()
            if self._batch:
                await self._fetcher.preload(self._batch.preload)
            else:
                await self._fetcher.preload_small(self._task)
            async with (
                self._node.images.hold(user.uid, self._task.view, self._fetcher) as view,
                self._node.pool.lease(user, key, view, for_driver=not self.slots) as sandbox,
            ):
                await self._supervise(sandbox, sandbox.job or await self._begin(sandbox, key))
        except Failed as failure:
            reason = describe_failure(self._task, str(failure), self._log.text, self._fork)
            failures.append(Result(failure=reason, log=self._log.text, log_end=self._log.end))
        except _Overrun:
            overran = len(self._finished) <= len(self._others)
        await self._writer.flush()
        results = [_with_tables(*each) for each in self._finished]
        return BatchResult(results + failures, self._writer.extents if results else [], overran)

    def _check_limits(self) -> None:
        config, limits = self._node.config, self._task.limits
        if limits.memory > (most := parse_size(config.max_memory)):
            raise Failed(f"`memory` is over this node's limit of {format_size(most)}")
        if self.slots and limits.cpus > config.slots:
            raise Failed(f"`cpus` is over this node's {config.slots}")
        if limits.timeout > config.max_timeout:
            raise Failed(f"`timeout` is over this node's limit of {config.max_timeout:g} s")

    async def _begin(self, sandbox: Sandbox, key: ProcessKey) -> JobProcess:
        try:
            await self._node.attachments.link_into(
                sandbox, self._request.attachments, self._fetcher
            )
        except BaseException:
            sandbox.remove_attachments()
            raise
        return await sandbox.begin(key)

    async def _supervise(self, sandbox: Sandbox, job: JobProcess) -> None:
        self._sandbox = sandbox
        try:
            async with open_background() as nursery:
                nursery.start_soon(job.log.follow)
                nursery.start_soon(self._hold_to_limits, sandbox, job)
                await self._run_tasks(sandbox, job)
        except _NotStarted:
            raise HungUp from None
        except HungUp:
            status, self._log = await sandbox.end_job(patience=1.0)
            raise Failed(describe_exit(status)) from None
        except ProtocolError as error:
            raise Failed(f"its process broke the rules of the SPE: {error}") from None
        finally:
            self._sandbox = None
            if sandbox.job:
                self._log = job.log.take()

    async def _hold_to_limits(self, sandbox: Sandbox, job: JobProcess) -> None:
        excess = await sandbox.watch(job)
        # By now the next task of a batch may have begun, so only a run alone can tell whose it was.
        raise _Overrun if self._batch else Failed(excess)

    async def _run_tasks(self, sandbox: Sandbox, job: JobProcess) -> None:
        first, room = self._request.task, MOST_BATCH_NOTES
        deadline = trio.current_time() + OVERRUN_SECONDS
        for task in (first, *self._others):
            self._task = task
            self._fetcher.bytes_read = self._fetcher.bytes_local = 0
            pusher = Pusher(self._writer, first.buckets, first.routes, hashes=first.reuse)
            job.peak_memory = 0
            outcome = _checked(await self._run_task(sandbox, job, pusher))
            result = self._result(outcome, job, pusher)
            self._finished.append((result, pusher))
            job.is_retired = outcome.holds_buffers
            room -= _size_of(result, pusher)
            if job.is_retired or room < 0 or trio.current_time() > deadline:
                return

    async def _run_task(self, sandbox: Sandbox, job: JobProcess, pusher: Pusher) -> TaskOutcome:
        sandbox.buffers.progress = 0.0
        task, evictions = _without_tickets(self._task), self._node.objects.evictions
        start = StartTask(task, evictions, self._fetcher.small_inputs(task))
        is_started = False
        with trio.move_on_after(SANDBOX_TIMEOUT), contextlib.suppress(HungUp):
            await job.channel.send(start)
            is_started = True
        if not is_started:
            raise _NotStarted
        with trio.move_on_after(min(self._seconds, OVERRUN_SECONDS if self._batch else math.inf)):
            return await self._serve(sandbox, job, pusher)
        if self._batch and self._seconds > OVERRUN_SECONDS:
            raise _Overrun
        raise Failed(f"it went over the time limit of {self._seconds:g} s: raise `timeout`")

    async def _serve(self, sandbox: Sandbox, job: JobProcess, pusher: Pusher) -> TaskOutcome:
        objects, buffers = self._node.objects, sandbox.buffers
        while True:
            answer, given = HostReply(), None
            match await job.channel.receive(messages.FromJob):
                case TaskOutcome() as outcome:
                    return outcome
                case messages.FetchInput(source, start, end, offset):
                    if not 0 <= offset <= offset + end - start <= len(buffers.inbox):
                        raise ProtocolError("a read does not fit in the inbox")
                    into = buffers.inbox[offset : offset + end - start]
                    await buffers.note_use(into)
                    await self._fetcher.read(source, start, into)
                case messages.Push(chunks):
                    await pusher.push(chunks, buffers.outbox, buffers.descriptor)
                    await buffers.note_use(buffers.outbox[: sum(each.length for each in chunks)])
                case messages.PushInline(chunks, outbox):
                    await pusher.push(chunks, memoryview(outbox))
                    continue
                case messages.GetObject(name, lasting):
                    if (held := objects.recall(self._object(name, lasting))) is not None:
                        job.allow_object(given := os.dup(held))
                case messages.UsedObject(name, lasting):
                    objects.recall(self._object(name, lasting))
                    continue
                case messages.KeepObject(name, lasting):
                    descriptor = job.channel.take_descriptor()
                    if objects.keep(self._object(name, lasting), descriptor):
                        job.allow_object(descriptor)
                        answer = HostReply(b"kept")
                case messages.Call(body):
                    answer = await self._relay(body)
            try:
                await job.channel.send(answer, [] if given is None else [given])
            finally:
                if given is not None:
                    os.close(given)

    def _object(self, name: bytes, lasting: bool) -> ObjectName:
        return ObjectName(self._request.uid, "" if lasting else self._request.job, name[:32])

    async def _relay(self, body: bytes) -> HostReply:
        if not isinstance(self._task.program, Driver):
            return HostReply(errno=errno.EPERM, error="only a driver may submit stages")
        try:
            return HostReply(await self._sphered.call(DriverCall(self._request.attempt, body)))
        except SectorError as error:
            return HostReply(errno=error.errno, error=str(error))

    def _result(self, outcome: TaskOutcome, job: JobProcess, pusher: Pusher) -> Result:
        """Builds a task's result, without range tables, since its bytes may not be stored yet."""
        log = job.log.take()
        return Result(
            log=log.text,
            log_end=log.end,
            side_files=[(name, mode & 0o777) for name, mode in outcome.files],
            checksum=pusher.checksum(outcome.files),
            digests=pusher.digests(),
            saw_place=outcome.saw_place,
            shape=outcome.shape,
            header=outcome.header,
            open_line=outcome.open_line,
            value=outcome.value,
            skipped=outcome.skipped,
            bytes_read=self._fetcher.bytes_read,
            bytes_local=self._fetcher.bytes_local,
            bytes_written=pusher.bytes_written,
            cpu_seconds=outcome.cpu_seconds,
            peak_memory=max(outcome.peak_memory, job.peak_memory),
        )


def _with_tables(result: Result, pusher: Pusher) -> Result:
    lengths = b"" if result.shape.unframed else pusher.table(Lane.LENGTHS)
    side_data = pusher.table(Lane.FILE, len(result.side_files))
    return replace(result, data=pusher.table(Lane.DATA), lengths=lengths, side_data=side_data)


def _size_of(result: Result, pusher: Pusher) -> int:
    """Estimates how many bytes the result takes in a message."""
    names = sum(len(name) + 8 for name, _ in result.side_files)
    texts = 4 * len(result.log) + len(result.header) + len(result.value)
    return COST_OF_RESULT + names + texts + ROW_BYTES * (pusher.ranges + len(result.digests))


def _checked(outcome: TaskOutcome) -> TaskOutcome:
    if outcome.failure:
        raise Failed(outcome.failure[-MAX_LOG:])
    names = {name for name, _ in outcome.files}
    if not all(map(is_plain_path, names)) or sum(map(len, names)) > 100 * MAX_OUTDIR_FILES:
        raise Failed("the names in $SPHERE_OUTDIR are too long, or lead out of it")
    folders = {name[:at] for name in names for at, byte in enumerate(name) if byte == ord("/")}
    if (
        len(names - folders) != len(outcome.files)
        or len(names) > MAX_OUTDIR_FILES
        or len(outcome.value) > MAX_VALUE
        or len(outcome.header) > MAX_HEADER
        or min(outcome.shape.records, outcome.shape.size) < 0
        or not (0 <= outcome.cpu_seconds < MOST_COST and 0 <= outcome.peak_memory < MOST_COST)
    ):
        raise ProtocolError("its outcome is not within the limits")
    return outcome


def _without_tickets(task: Task) -> Task:
    def bare(given: Input) -> Input:
        index = given.index and replace(given.index, layout=None)
        return replace(given, source=replace(given.source, layout=None), index=index)

    inputs, companions = list(map(bare, task.inputs)), list(map(bare, task.companions))
    return replace(task, inputs=inputs, companions=companions, routes=[])
