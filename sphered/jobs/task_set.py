"""Running one program over a list of segments, each to exactly one commit.

A commit's name holds the fingerprints of the streams that it was computed from. If a lost commit
comes out differently the second time, the job is replayed, and finds no commits of its consumers.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import trio

from sectorfs.client.session.grants import SharedGrant
from sectorfs.errors import SectorError
from sphered.jobs.callbacks import NO_ATTACHMENTS, Attachments, OutputTarget, TaskCallbacks
from sphered.jobs.commits import SegmentResult, look_up
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context
from sphered.jobs.digests import digest
from sphered.jobs.hints import missing_file_hint
from sphered.jobs.hosts import HostConnection
from sphered.jobs.planning.segments import PlannedSegment
from sphered.jobs.recorder import Trace
from sphered.jobs.recovery import find_losses, retry_recovering
from sphered.jobs.reporter import StderrLogger
from sphered.jobs.streams import Span, StoredPart, WorkFile, holders_of
from sphered.jobs.tracing import note_result, tracing
from sphered.jobs.workspace import require_present
from sphered.model.errors import JobFailure
from sphered.model.protocol import Result, RunTask, Survey, Task
from sphered.model.record import Cause
from sphered.model.status import StageStatus
from sphered.scheduler.work import Attempt, Home, StageQueue, Work

SEGMENTS_IN_VIEW = 2048  # of one task set, that the scheduler chooses among


class CommittedSegment(NamedTuple):
    note: SegmentResult
    file: WorkFile


NOTHING = CommittedSegment(SegmentResult(), WorkFile(0, 0))


@dataclass(frozen=True)
class TaskSetOptions:
    """The settings that all the segments of a task set share."""

    task: Task
    attachments: Attachments = NO_ATTACHMENTS
    owners: Sequence[Home] = ()  # of the buckets
    copies: int = 1  # unsynced; 0 writes as the job's output must be
    max_failures: int = 0
    speculate: bool = True


@dataclass(eq=False)
class TaskSet:
    """Runs one program on each of a list of segments, and commits one result for each."""

    job: Context
    key: str
    options: TaskSetOptions
    segments: list[PlannedSegment]
    status: StageStatus
    on_value: Callable[[int, bytes], object] = lambda number, value: None
    commits: list[CommittedSegment] = field(init=False)

    def __post_init__(self) -> None:
        options, self._workspace = self.options, self.job.workspace
        self.commits = [NOTHING] * len(self.segments)
        self.queue = StageQueue(
            self._workspace.caller.uid,
            self.job.run,
            cpus=options.task.limits.cpus,
            speculate=options.speculate,
        )
        self._label = self.status.name + (" (survey)" if options.task.program == Survey() else "")
        self.revision = 0  # of `commits`
        self._failures = 0
        self._remaking: dict[int, trio.Lock] = {}
        self._owners = list(dict.fromkeys(owner.slave for owner in options.owners))
        place = {slave: number for number, slave in enumerate(self._owners)}
        self._routes = [place[owner.slave] for owner in options.owners]

    @property
    def fingerprint(self) -> str:
        return digest(self.key, [commit.note.fingerprint for commit in self.commits])

    def data(self, number: int, bucket: int = 0) -> list[Span]:
        note, file = self.commits[number]
        return look_up(note.data, bucket, file)

    def lengths(self, number: int, bucket: int = 0) -> list[Span]:
        note, file = self.commits[number]
        return look_up(note.lengths, bucket, file)

    def side_file(self, number: int, place: int) -> list[Span]:
        note, file = self.commits[number]
        return look_up(note.side_data, place, file)

    async def run(self, only: Sequence[int] | None = None) -> None:
        numbers = range(len(self.segments)) if only is None else only
        self.status.segments = len(numbers)
        await self.job.pool.require_cpus(self.queue.user, self.queue.cpus)
        resumed = await map_at_once(self._resume, numbers) if self._workspace.resumed else ()
        waiting = [n for at, n in enumerate(numbers) if not (resumed and resumed[at])]
        parts = {each.part for n in waiting for each in self.segments[n].inputs}
        await self._workspace.locate(s for p in parts if not p.is_bucket for s in p.content())
        # Files take turns, so that the scheduler has many of them, on many nodes, to choose from.
        turns: defaultdict[StoredPart | None, Iterator[int]] = defaultdict(itertools.count)
        waiting.sort(key=lambda number: next(turns[self.segments[number].part]))
        await map_at_once(self._complete, waiting, SEGMENTS_IN_VIEW)

    def _name(self, number: int) -> str:
        return f"{self.key}.{number}"

    async def _resume(self, number: int) -> bool:
        if not (found := await self._workspace.note(self._name(number), SegmentResult)):
            return False
        note, attr = found
        file = WorkFile(attr.ino, note.size, not self.options.copies, lost=attr.size != note.size)
        self._failures += bool(note.failure)
        self.status.resumed += 1
        self._count(number, note, file)
        return True

    async def _complete(self, number: int) -> None:
        self._count(number, *await self._compute(number))

    def _count(self, number: int, note: SegmentResult, file: WorkFile) -> None:
        self._keep(number, note, file)
        status = self.status
        if note.failure:
            status.failed += 1
            self.job.reporter.skip(note.failure)
            return
        status.done += 1
        status.bytes_read += note.bytes_read
        status.bytes_local += note.bytes_local
        status.bytes_written += note.bytes_written
        self.on_value(number, note.value)

    def _keep(self, number: int, note: SegmentResult, file: WorkFile) -> None:
        file.remake = functools.partial(self._remake, number, file)
        self.commits[number] = CommittedSegment(msgspec.structs.replace(note, value=b""), file)
        self.revision += 1

    async def _remake(self, number: int, lost: WorkFile) -> None:
        async with self._remaking.setdefault(number, trio.Lock()):
            if self.commits[number].file is not lost:
                return
            what = f"{self.status.name}: {self.segments[number].describe(number)}"
            self.job.reporter.say(f"{what}: its output is lost, and is computed again")
            self.status.recomputed += 1
            before = self.commits[number].note
            saved = await self._workspace.note(self._name(number), SegmentResult)
            note, file = await self._compute(number, saved[0] if saved else before)
            if note.fingerprint == before.fingerprint:
                self._keep(number, note, file)
                return
            await self._forget_losses(but=number)
            await self.job.start_over(f"{what} came out differently the second time")

    async def _forget_losses(self, but: int) -> None:
        """Removes the other lost commits now, since each would otherwise cost a replay."""
        others = {n: file for n, (_, file) in enumerate(self.commits) if file.size and n != but}
        await find_losses(self._workspace, [Span(f, 0, f.size) for f in others.values()])
        names = [self._name(number) for number, file in others.items() if file.lost]
        await map_at_once(self._workspace.remove, names)

    async def _compute(self, number: int, earlier: SegmentResult | None = None) -> CommittedSegment:
        segment = self.segments[number]
        what = f"{self.status.name}: {segment.describe(number)}"

        cause = Cause.RECOMPUTE if earlier else Cause.FIRST

        def note_retry(error: SectorError) -> None:
            nonlocal cause
            cause = Cause.RETRY
            self.status.retries += 1
            self.job.reporter.say(f"{what}: trying again: {error}")

        async def action() -> CommittedSegment:
            return await self._run_and_commit(number, earlier, cause)

        return await retry_recovering(self._workspace, what, segment.needs, action, note_retry)

    async def _run_and_commit(
        self, number: int, earlier: SegmentResult | None, cause: Cause
    ) -> CommittedSegment:
        segment = self.segments[number]
        if segment.failure:
            return await self._commit_failure(number, segment.failure)
        await self._workspace.locate(segment.needs())
        grant = await self.job.grants.acquire()
        attempts: list[Attempt] = []
        committed = False
        try:
            result = await self._run_anywhere(number, grant, attempts, cause)
            if result.failure:
                hint = await missing_file_hint(self.job.namespace, result.failure)
                return await self._commit_failure(number, result.failure + hint)
            note = SegmentResult.of(result)
            if earlier and earlier.fingerprint == note.fingerprint:
                note = msgspec.structs.replace(note, value=earlier.value)  # the driver has seen it
            file = await self._workspace.save_extents(
                self._name(number), note, result.extents, durable=not self.options.copies
            )
            committed = True
            return CommittedSegment(note, file)
        finally:
            grant.release(wasted=not committed or len(attempts) > 1)

    async def _commit_failure(self, number: int, failure: str) -> CommittedSegment:
        self._failures += 1
        if self._failures > (allowed := self.options.max_failures):
            self.status.failed += 1
            over = f"more than max_failures = {allowed} segments failed; the last: "
            raise JobFailure(f"{self.status.name}: {over if allowed else ''}{failure}")
        note = SegmentResult(failure=failure)
        return CommittedSegment(note, await self._workspace.save(self._name(number), note))

    async def _run_anywhere(
        self, number: int, grant: SharedGrant, attempts: list[Attempt], cause: Cause
    ) -> Result:
        segment, status = self.segments[number], self.status

        async def perform(attempt: Attempt, host: HostConnection) -> Result:
            attempts.append(attempt)
            status.attempts += 1
            status.duplicates += attempt.duplicate
            if len(attempts) > 1:
                why = "it lags" if attempt.duplicate else f"{attempts[-2].node.name} is silent"
                what = f"{status.name}: {segment.describe(number)}"
                self.job.reporter.say(f"{what}: also given to {host.node.name}, since {why}")
            reason = Cause.DUPLICATE if attempt.duplicate else Cause.RETRY
            trace = Trace(self._label, host.node, number, reason if len(attempts) > 1 else cause)
            with tracing(self.job.reporter.attempts, trace, segment):
                result = await self._attempt(number, grant, attempt, host, trace)
            status.nodes[host.node.name] = status.nodes.get(host.node.name, 0) + 1
            for part_range in segment.inputs:
                if part_range.keep and host.node.slave not in part_range.part.kept_at:
                    part_range.part.kept_at += (host.node.slave,)
            return result

        work = Work(self.queue, segment.part, segment.size, self._homes(segment))
        return await self.job.pool.run(work, perform)

    def _homes(self, segment: PlannedSegment) -> tuple[Home, ...]:
        pool, part = self.job.pool, segment.part
        if part and segment.inputs[0].keep and (kept := pool.homes(part.kept_at)):
            return kept
        spans = [span for part_range in segment.inputs for span in part_range.spans]
        holders = holders_of(segment.beside.content() if segment.beside else spans)
        if not holders and segment.home:
            return (segment.home,)
        anywhere = tuple(Home(slave.name, slave.location) for slave in holders)
        return pool.homes(slave.name for slave in holders) or anywhere

    async def _attempt(
        self, number: int, grant: SharedGrant, attempt: Attempt, host: HostConnection, trace: Trace
    ) -> Result:
        segment, options, workspace = self.segments[number], self.options, self._workspace
        target = OutputTarget(
            grant, self._owners or [host.node.output_slave], options.copies, segment.beside
        )
        callbacks = TaskCallbacks(workspace, options.attachments, target, node=host.node)
        targets = await callbacks.targets()
        needs = segment.needs()
        await workspace.locate(needs)
        require_present(needs)
        task = segment.task(options.task, number, callbacks.source)
        task = msgspec.structs.replace(task, routes=self._routes)
        caller, files = workspace.caller, options.attachments.messages
        request = RunTask(
            0, self.job.tag, caller.uid, caller.gid, task, files, targets, sync=not options.copies
        )
        stderr = StderrLogger(self.job.reporter, f"{self.status.name}: {segment.describe(number)}:")
        result = await host.run(request, callbacks.answer, stderr.add, attempt)
        note_result(trace, result, segment, callbacks.destinations)
        return result
