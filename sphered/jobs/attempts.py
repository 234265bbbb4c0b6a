"""Having the SPE hosts run a segment, or a batch of tiny ones, until an attempt gives a result."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from sectorfs.client.session.grants import SharedGrant
from sphered.jobs.callbacks import NO_ATTACHMENTS, Attachments, OutputTarget, TaskCallbacks
from sphered.jobs.context import Context
from sphered.jobs.hosts import HostConnection
from sphered.jobs.planning.segments import PlannedSegment, SourceOf
from sphered.jobs.recorder import Trace
from sphered.jobs.reporter import StderrLogger
from sphered.jobs.streams import Span, holders_of
from sphered.jobs.tracing import note_results, tracing
from sphered.jobs.workspace import require_present
from sphered.model.protocol import BatchResult, Printed, Result, RunBatch, RunTask, Survey, Task
from sphered.model.record import Cause, Ending
from sphered.model.status import StageStatus
from sphered.scheduler.batches import Backlog, SegmentBatch
from sphered.scheduler.work import NOWHERE, Attempt, Home, StageQueue, Work


@dataclass(frozen=True)
class TaskSetOptions:
    """The settings that all the segments of a task set share."""

    task: Task
    attachments: Attachments = NO_ATTACHMENTS
    owners: Sequence[Home] = ()  # of the buckets
    copies: int = 1  # unsynced; 0 writes as the job's output must be
    max_failures: int = 0
    speculate: bool = True
    retries: int = 0
    how_to_repeat: Callable[[int], str] = lambda number: ""  # for a failed segment, by its number


@dataclass(eq=False)
class Writing:
    """The grant under which the attempts at one segment or batch write."""

    grant: SharedGrant
    attempts: list[Attempt] = field(default_factory=list)
    all_committed: bool = False  # of what the winning attempt wrote
    has_failed_tries: bool = False


class SegmentRunner:
    """Sends one task set's segments to the SPE hosts, and reports on their attempts."""

    def __init__(
        self,
        job: Context,
        options: TaskSetOptions,
        segments: Sequence[PlannedSegment],
        status: StageStatus,
    ) -> None:
        self.queue = StageQueue(
            job.workspace.caller.uid,
            job.run,
            cpus=options.task.limits.cpus,
            speculate=options.speculate,
        )
        self._job = job
        self._options = options
        self._shared = replace(options.task, reuse=job.reuses)
        self._segments = segments
        self._status = status
        self._label = status.name + (" (survey)" if options.task.program == Survey() else "")
        self._owners = list(dict.fromkeys(owner.slave for owner in options.owners))
        place = {slave: number for number, slave in enumerate(self._owners)}
        self._routes = [place[owner.slave] for owner in options.owners]

    def describe(self, number: int) -> str:
        return f"{self._status.name}: {self._segments[number].describe(number)}"

    def homes(self, segment: PlannedSegment) -> tuple[Home, ...]:
        pool, part = self._job.pool, segment.part
        if part and segment.inputs[0].keep and (kept := pool.homes(part.kept_at)):
            return kept
        spans = [span for part_range in segment.inputs for span in part_range.spans]
        holders = holders_of(segment.beside.content() if segment.beside else spans)
        if not holders and segment.home:
            return (segment.home,)
        anywhere = tuple(Home(slave.name, slave.location) for slave in holders)
        return pool.homes_beside(holders) or anywhere

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[Writing]:
        """The block runs a segment or a batch, and commits it."""
        writing = Writing(await self._job.grants.acquire())
        try:
            yield writing
        finally:
            has_losers = len(writing.attempts) > 1 or writing.has_failed_tries
            writing.grant.release(wasted=has_losers or not writing.all_committed)

    async def run(
        self, number: int, writing: Writing, cause: Cause, backlog: Backlog | None = None
    ) -> Result:
        """Runs one segment, and returns the result of the first attempt to finish.

        `backlog` is the one that the segment came from, which is told how long it took.
        """
        segment = self._segments[number]

        async def perform(attempt: Attempt, host: HostConnection) -> Result:
            trace = self._begin(number, attempt, writing.attempts, cause)
            with tracing(self._job.reporter.attempts, trace, segment):
                callbacks = self._callbacks(segment, writing, host)
                targets = await callbacks.targets()
                await self._locate(segment.needs())
                request = self._request(self._task(number, callbacks.source), host)
                stderr = StderrLogger(self._job.reporter, f"{self.describe(number)}:")
                result = await host.run(
                    replace(request, targets=targets), callbacks.answer, stderr.add, attempt
                )
                note_results(trace, [(segment, result)], result.extents, callbacks.destinations)
            self._count(attempt, 1, backlog)
            for part_range in segment.inputs:
                if part_range.keep and host.node.slave not in part_range.part.kept_at:
                    part_range.part.kept_at += (host.node.slave,)
            return result

        work = Work(self.queue, segment.part, segment.size, self.homes(segment))
        return await self._job.pool.run(work, perform)

    async def run_batch(
        self, batch: SegmentBatch, writing: Writing, backlog: Backlog
    ) -> BatchResult:
        numbers = [each.number for each in batch.segments]
        segments = [self._segments[number] for number in numbers]

        async def perform(attempt: Attempt, host: HostConnection) -> BatchResult:
            trace = self._begin(numbers[0], attempt, writing.attempts, Cause.FIRST)
            with tracing(self._job.reporter.attempts, trace, segments[0]):
                callbacks = self._callbacks(segments[0], writing, host)
                targets = await callbacks.targets()
                await self._locate([span for segment in segments for span in segment.needs()])
                first, *others = (self._task(n, callbacks.source_in_batch) for n in numbers)
                request = RunBatch(
                    replace(self._request(first, host), targets=targets),
                    others,
                    callbacks.preload(),
                )
                done = await host.run_batch(request, callbacks.answer, attempt)
                finished = list(zip(segments, done.results, strict=False))
                note_results(trace, finished, done.extents, callbacks.destinations)
                if trace.ending is Ending.FAILED:
                    last = numbers[len(finished) - 1]
                    trace.describe = functools.partial(self._segments[last].describe, last)
            self._status.attempts += trace.count - 1
            self._count(attempt, len(finished), backlog)
            for number, result in zip(numbers, done.results, strict=False):
                if result.log:
                    stderr = StderrLogger(self._job.reporter, f"{self.describe(number)}:")
                    stderr.add(Printed(result.log, result.log_end))
            return done

        size = sum(segment.size for segment in segments)
        homes = () if batch.home == NOWHERE else (batch.home,)
        return await self._job.pool.run(Work(self.queue, numbers[0], size, homes), perform)

    def _begin(self, number: int, attempt: Attempt, attempts: list[Attempt], cause: Cause) -> Trace:
        self._status.attempts += 1
        self._status.duplicates += attempt.duplicate
        if attempts:
            why = "it lags" if attempt.duplicate else f"{attempts[-1].node.name} is silent"
            self._job.reporter.say(
                f"{self.describe(number)}: also given to {attempt.node.name}, since {why}"
            )
            cause = Cause.DUPLICATE if attempt.duplicate else Cause.RETRY
        attempts.append(attempt)
        return Trace(self._label, attempt.node, number, cause)

    def _count(self, attempt: Attempt, results: int, backlog: Backlog | None) -> None:
        nodes, name = self._status.nodes, attempt.node.name
        nodes[name] = nodes.get(name, 0) + results
        if backlog is not None:
            backlog.note_time(results, trio.current_time() - attempt.started)

    def _callbacks(
        self, segment: PlannedSegment, writing: Writing, host: HostConnection
    ) -> TaskCallbacks:
        options, slaves = self._options, self._owners or [host.node.output_slave]
        target = OutputTarget(writing.grant, slaves, options.copies, segment.beside)
        return TaskCallbacks(self._job.workspace, options.attachments, target, node=host.node)

    async def _locate(self, needs: list[Span]) -> None:
        await self._job.workspace.locate(needs)
        require_present(needs)

    def _task(self, number: int, source_of: SourceOf) -> Task:
        return self._segments[number].task(self._shared, number, source_of)

    def _request(self, task: Task, host: HostConnection) -> RunTask:
        job, options, caller = self._job, self._options, self._job.workspace.caller
        task, files = replace(task, routes=self._routes), options.attachments.messages
        request = RunTask(0, job.tag, caller.uid, caller.gid, task, files, sync=not options.copies)
        return replace(request, failure_domain=host.node.failure_domain)
