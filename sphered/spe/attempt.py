"""One attempt at a task: serving its worker, holding it to its limits, and checking its claims."""

import errno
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
    Driver,
    DriverCall,
    Input,
    OutdirFile,
    Printed,
    Result,
    RunTask,
    Task,
    Udf,
)
from sphered.records.tables import MAX_HEADER
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.spe.attachments import AttachmentCache, is_plain_path
from sphered.spe.config import SpeConfig
from sphered.spe.failures import describe_exit, describe_failure
from sphered.spe.objects import ObjectName, ObjectStore
from sphered.spe.sandbox.channel import HungUp, OutputTail
from sphered.spe.sandbox.pool import SandboxPool
from sphered.spe.sandbox.sandbox import (
    SANDBOX_TIMEOUT,
    JobProcess,
    ProcessKey,
    Sandbox,
    SandboxUser,
)
from sphered.spe.transfer import Fetcher, Pusher, SpheredConnection
from sphered.spe.worker import messages
from sphered.spe.worker.messages import Fork, HostReply, StartTask


@dataclass(frozen=True)
class HostResources:
    """What all attempts on a host share."""

    config: SpeConfig
    io: ExtentIO
    pool: SandboxPool
    objects: ObjectStore
    attachments: AttachmentCache


class AttemptRunner:
    """Runs one attempt in a sandbox, serves its reads and writes, and checks its outcome."""

    def __init__(self, node: HostResources, sphered: SpheredConnection, request: RunTask) -> None:
        self._node = node
        self._sphered = sphered
        self._request = request
        self._task = request.task
        self._fetcher = Fetcher(node.io, sphered, request, node.config.slave)
        self._pusher = Pusher(node.io, sphered, request)
        self._sandbox: Sandbox | None = None
        self._log = Printed("", 0)
        config, limits = node.config, request.task.limits
        usual = config.max_timeout if isinstance(self._task.program, Driver) else config.timeout
        self._seconds = limits.timeout or usual
        self._fork = Fork(
            python=isinstance(self._task.program, Udf | Driver) or bool(self._task.combiner),
            memory=limits.memory or parse_size(config.memory),
            cpus=max(1, min(limits.cpus, config.slots)),
            processes=config.processes,
            scratch=parse_size(config.scratch),
        )

    @property
    def slots(self) -> int:
        takes_none = isinstance(self._task.program, Driver) or self._task.check_only
        return 0 if takes_none else self._fork.cpus

    @property
    def log(self) -> OutputTail | None:
        """While its program runs."""
        return self._sandbox.job.log if self._sandbox and self._sandbox.job else None

    @property
    def progress(self) -> float:
        return self._sandbox.buffers.progress if self._sandbox else 0.0

    async def run(self) -> Result:
        request = self._request
        attached = tuple((each.name, each.mode, each.source.key) for each in request.attachments)
        key = ProcessKey(request.job, self._fork, attached)
        user = SandboxUser(request.uid, request.gid)
        try:
            self._check_limits()
            async with self._node.pool.lease(user, key, for_driver=not self.slots) as sandbox:
                job = sandbox.job or await self._begin(sandbox, key)
                outcome = await self._supervise(sandbox, job)
                job.is_retired = outcome.holds_buffers
            return self._result(outcome)
        except Failed as failure:
            reason = describe_failure(self._task, str(failure), self._log.text, self._fork)
            return Result(failure=reason, log=self._log.text, log_end=self._log.end)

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

    async def _supervise(self, sandbox: Sandbox, job: JobProcess) -> TaskOutcome:
        sandbox.buffers.progress = 0.0
        # A process that has died before this is no fault of the task's, which may be tried again.
        with trio.move_on_after(SANDBOX_TIMEOUT) as sending:
            await job.channel.send(
                StartTask(_without_tickets(self._task), self._node.objects.evictions)
            )
        if sending.cancelled_caught:
            raise HungUp
        self._sandbox = sandbox
        try:
            with trio.move_on_after(self._seconds):
                async with open_background() as nursery:
                    nursery.start_soon(job.log.follow)
                    nursery.start_soon(_hold_to_limits, sandbox, job)
                    outcome = await self._serve(sandbox, job)
                return _checked(outcome)
            raise Failed(f"it went over the time limit of {self._seconds:g} s: raise `timeout`")
        except HungUp:
            status, self._log = await sandbox.end_job(patience=1.0)
            raise Failed(describe_exit(status)) from None
        except ProtocolError as error:
            raise Failed(f"its process broke the rules of the SPE: {error}") from None
        finally:
            self._sandbox = None
            if sandbox.job:
                self._log = job.log.take()

    async def _serve(self, sandbox: Sandbox, job: JobProcess) -> TaskOutcome:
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
                    self._pusher.check(chunks, buffers.outbox)
                    await self._pusher.push(chunks, buffers.outbox, buffers.descriptor)
                    await buffers.note_use(buffers.outbox[: sum(each.length for each in chunks)])
                case messages.GetObject(name, lasting):
                    if (held := objects.recall(self._object(name, lasting))) is not None:
                        job.allow_object(given := os.dup(held))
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

    def _result(self, outcome: TaskOutcome) -> Result:
        pusher = self._pusher
        return Result(
            log=self._log.text,
            log_end=self._log.end,
            extents=pusher.extents,
            pieces=pusher.pieces(with_lengths=not outcome.shape.unframed),
            files=[
                OutdirFile(name, mode & 0o777, pusher.slices(Lane.FILE, number))
                for number, (name, mode) in enumerate(outcome.files)
            ],
            checksum=pusher.checksum(outcome.files),
            shape=outcome.shape,
            header=outcome.header,
            open_line=outcome.open_line,
            value=outcome.value,
            skipped=outcome.skipped,
            bytes_read=self._fetcher.bytes_read,
            bytes_local=self._fetcher.bytes_local,
            bytes_written=pusher.bytes_written,
        )


async def _hold_to_limits(sandbox: Sandbox, job: JobProcess) -> None:
    raise Failed(await sandbox.watch(job))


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
    ):
        raise ProtocolError("its outcome is not within the limits")
    return outcome


def _without_tickets(task: Task) -> Task:
    def bare(given: Input) -> Input:
        index = given.index and replace(given.index, layout=None)
        return replace(given, source=replace(given.source, layout=None), index=index)

    inputs, companions = list(map(bare, task.inputs)), list(map(bare, task.companions))
    return replace(task, inputs=inputs, companions=companions, routes=[])
