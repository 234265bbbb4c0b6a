"""Running a driver on an SPE host, and doing what it asks.

A request is named by its key, or else by its content and how often it has been made. So a driver
that is started again meets the streams and commits of the first time.
"""

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import trio

from sectorfs.base.sizes import format_size
from sectorfs.base.tasks import open_background
from sectorfs.errors import Fenced, SectorError
from sectorfs.protocol.extents import MAX_REPLICATION
from sectorfs.wire.framing import pack
from sectorfs.wire.messages import wire_name
from sectorfs.wire.router import Router
from sphered.jobs import recovery
from sphered.jobs.callbacks import TaskCallbacks
from sphered.jobs.context import Context
from sphered.jobs.destination import Destination
from sphered.jobs.digests import digest
from sphered.jobs.hints import missing_file_hint
from sphered.jobs.matching import Match, SearchedPaths, match_all
from sphered.jobs.output import Publication, is_published
from sphered.jobs.pairing import label
from sphered.jobs.pinning import pin
from sphered.jobs.planning.segments import StageInput
from sphered.jobs.programs import StageProgram, prepare
from sphered.jobs.reporter import StderrLogger
from sphered.jobs.stages import StageRun, release
from sphered.jobs.streams import (
    PartIdentity,
    Span,
    StoredPart,
    StoredStream,
    WorkFile,
    concatenate,
    fixed,
    joined,
    numbered_name,
    window,
)
from sphered.model import requests
from sphered.model.errors import JobFailure
from sphered.model.protocol import RunTask
from sphered.model.requests import MAX_PARTS_LISTED, MAX_REPLY_BYTES
from sphered.model.spec import MAX_TASKS, Spec, Stage
from sphered.model.status import JobState

MAX_STAGES_AT_ONCE = 256
MAX_RESULT_BYTES = 256 << 20  # of all the stages that a driver has not released
MAX_SMALL_FILE = MAX_REPLY_BYTES + (1 << 20)
SAFE_COPIES = 2  # of what cannot be computed again
INPUT = "input"


@dataclass(eq=False)
class _Started:
    run: StageRun
    results: list[requests.SegmentValue] = field(default_factory=list)
    failure: SectorError | None = None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    news: trio.Event = field(default_factory=trio.Event)
    ended: trio.Event = field(default_factory=trio.Event)


class DriverRun:
    """Runs one driver on an SPE host, and serves its requests for streams and stages.

    `result`, `merge` and `part_name` are what the driver has published as its own result.
    """

    def __init__(
        self,
        job: Context,
        spec: Spec,
        number: int,
        program: StageProgram,
        destination: Destination | None,
    ) -> None:
        self.result: StoredStream | None = None
        self.merge = False
        self.part_name = ""
        self._job = job
        self._spec = spec
        self._number = number
        self._prepared = program
        self._destination = destination
        self._streams: dict[str, StoredStream] = {}
        self._stages: dict[str, _Started] = {}
        self._asked: Counter[str] = Counter()
        self._running = self._held = 0
        self._nursery: trio.Nursery
        handlers: dict[type, Callable[[Any], Awaitable[object]]] = {
            requests.DescribeJob: self._describe_job,
            requests.OpenStream: self._open_stream,
            requests.MakeStream: self._make_stream,
            requests.ListParts: self._list_parts,
            requests.ReadStream: self._read_stream,
            requests.StartStage: self._start_stage,
            requests.RunStage: self._start_and_watch,
            requests.WatchStage: self._watch_stage,
            requests.Publish: self._publish,
            requests.Release: self._release,
            requests.WriteFile: self._write_file,
            requests.ReadFile: self._read_file,
        }
        self._router = Router(
            handlers, lambda name: JobFailure(f"{name} is not a request that a driver can make")
        )

    @property
    def _stage(self) -> Stage:
        return self._spec.stages[self._number]

    async def run(self, given: StoredStream | None) -> None:
        job, (task, attachments) = self._job, self._prepared
        if given:
            self._streams[INPUT] = given
        caller = job.workspace.caller
        if not job.driver_pool.has_hosts:
            job.reporter.say("waiting for an SPE host, since drivers run nowhere else")
        host = await job.driver_pool.host_for_driver(caller.uid)
        job.reporter.say(f"the driver {self._stage.app!r} runs on {host.node.name}")
        callbacks = TaskCallbacks(job.workspace, attachments, serve_driver=self._serve)
        request = RunTask(0, job.tag, caller.uid, caller.gid, task, attachments.messages)
        stderr = StderrLogger(job.reporter, "the driver said:")
        async with open_background() as self._nursery:
            try:
                result = await host.run(request, callbacks.answer, stderr.add)
            except SectorError as error:
                if error.errno in recovery.FINAL_ERRORS:
                    raise
                host.node.faults += 1
                await job.start_over(f"the driver was lost: {error}")
        if result.failure:
            raise JobFailure(
                result.failure + await missing_file_hint(job.namespace, result.failure)
            )

    async def _serve(self, body: bytes) -> bytes:
        request, handle = self._router.parse(body)
        return pack(await handle(request))

    def _name(self, request: requests.Keyed) -> str:
        if request.key:
            return digest(self._number, request.key)
        asked = digest(self._number, wire_name(type(request)), request)
        self._asked[asked] += 1
        return digest(asked, self._asked[asked])

    def _stream(self, name: str) -> StoredStream:
        if name not in self._streams:
            raise JobFailure(f"the stream {name[:80]!r} is not complete, or has been released")
        return self._streams[name]

    def _describe(self, name: str) -> requests.StreamInfo:
        parts = self._stream(name).parts
        size, indexed = sum(p.size for p in parts), any(p.index or p.index_fault for p in parts)
        return requests.StreamInfo(name, size, len(parts), _page(parts, 0), indexed)

    async def _describe_job(self, _: requests.DescribeJob) -> requests.JobInfo:
        job, spec = self._job, self._spec
        given = self._describe(INPUT) if INPUT in self._streams else None
        return requests.JobInfo(
            job.name, self._stage, given, spec.output, job.slots, job.nodes, spec.input
        )

    async def _open_stream(self, request: requests.OpenStream) -> requests.StreamInfo:
        async def find() -> list[Match]:
            found = await match_all(self._job.namespace, request.paths, reach := SearchedPaths())
            if self._destination:
                await self._destination.keep_clear_of(reach)
            return found

        if not request.paths:
            raise JobFailure("a stream needs at least one path")
        name = self._name(request)
        self._streams[name] = await pin(self._job.workspace, name, find)
        await label(self._job.namespace, self._streams[name].parts, request.paths)
        self._job.provenance.add_inputs(part.name for part in self._streams[name].parts)
        return self._describe(name)

    async def _make_stream(self, request: requests.MakeStream) -> requests.StreamInfo:
        async def content() -> AsyncIterator[bytes]:
            yield b"".join(request.parts)

        async def write() -> WorkFile:
            placement = await workspace.placement("", SAFE_COPIES)
            return await workspace.write(name, content(), placement)

        workspace, name = self._job.workspace, self._name(request)
        if attr := workspace.entries.get(name.encode()):
            file = WorkFile(attr.ino, attr.size, durable=True)
        else:
            file = await recovery.retry_recovering(workspace, "storing a stream", list, write)
        parts, position = [], 0
        for number, data in enumerate(request.parts):
            spans = fixed([Span(file, position, len(data))])
            parts.append(StoredPart(numbered_name(number, len(request.parts)), len(data), spans))
            parts[-1].identity = PartIdentity(digest(data).encode())
            position += len(data)
        self._streams[name] = StoredStream(name, parts)
        return self._describe(name)

    async def _list_parts(self, request: requests.ListParts) -> list[requests.PartInfo]:
        return _page(self._stream(request.stream).parts, max(request.start, 0))

    async def _read_stream(self, request: requests.ReadStream) -> list[bytes]:
        parts = self._stream(request.stream).parts
        contents, sizes = [], []
        for number, start, end in request.ranges:
            if not (0 <= number < len(parts) and 0 <= start <= end):
                raise JobFailure(f"the stream has no bytes {start} to {end} of a part {number}")
            contents.append(window(parts[number].content, start, end))
            sizes.append(max(min(end, parts[number].size) - start, 0))
        if sum(sizes) > MAX_REPLY_BYTES:
            raise JobFailure(f"one read may take {format_size(MAX_REPLY_BYTES)}")
        data = await recovery.read(self._job.workspace, "reading a stream", joined(contents))
        ranges, position = [], 0
        for size in sizes:
            ranges.append(data[position : position + size])
            position += size
        return ranges

    async def _start_stage(self, request: requests.StartStage) -> str:
        if request.key and self._name(request) in self._stages:
            return self._name(request)
        stage, reporter = request.stage, self._job.reporter
        stage.check()
        if stage.app or stage.companions:
            raise JobFailure("a driver's stage cannot have 'app' or 'with'")
        if stage.sweep and (request.inputs or request.tasks):
            raise JobFailure("a stage with 'sweep' has no input, and no 'tasks'")
        if not (0 <= request.tasks <= MAX_TASKS and 0 <= request.copies <= MAX_REPLICATION):
            raise JobFailure(f"a stage may have {MAX_TASKS:,} tasks and {MAX_REPLICATION} copies")
        if self._running >= MAX_STAGES_AT_ONCE:
            raise JobFailure(f"a driver may run {MAX_STAGES_AT_ONCE} stages at once")
        feeds = [StageInput(self._stream(i.stream), bool(i.keep), i.whole) for i in request.inputs]
        like = self._stream(request.like) if request.like else None
        name, copies = self._name(request), 0 if request.final else max(request.copies, 1)
        status = reporter.add_stage(stage.name)
        reporter.stages_ahead = len(self._spec.stages) - self._number - request.final
        run = StageRun(
            self._job, name, stage, status, feeds, request.tasks, request.only, like, copies
        )
        started = self._stages[name] = _Started(run)

        def collect(segment: int, value: bytes) -> None:
            self._held += len(value)
            started.results.append(requests.SegmentValue(segment, value))
            started.news.set()
            if self._held > MAX_RESULT_BYTES:
                raise JobFailure(
                    f"{status.name}: results handed back exceed {format_size(MAX_RESULT_BYTES)}: "
                    "write them as output"
                )

        run.on_value = collect
        self._running += 1
        self._nursery.start_soon(self._run_stage, started)
        return name

    async def _start_and_watch(self, request: requests.RunStage) -> tuple[str, requests.StageNews]:
        name = await self._start_stage(request.start)
        return name, await self._watch_stage(requests.WatchStage(name))

    async def _run_stage(self, started: _Started) -> None:
        run = started.run
        with started.scope:
            try:
                program = await prepare(self._job, run.stage, self._prepared.attachments)
                self._streams[run.id] = await run.run(program)
            except Fenced:
                raise
            except SectorError as error:
                started.failure, run.status.state = JobFailure(str(error)), JobState.FAILED
        self._running -= 1
        started.ended.set()
        started.news.set()
        if run.stage.buckets and run.id in self._streams:
            await self._locate_ahead(run.files())

    async def _locate_ahead(self, files: set[WorkFile]) -> None:
        """Fetches a shuffle's layouts while the driver prepares the stage that will read it."""
        with contextlib.suppress(SectorError):  # that stage asks again, and knows how to recover
            await self._job.workspace.locate(Span(f, 0, f.size) for f in files if f.size)

    async def _watch_stage(self, request: requests.WatchStage) -> requests.StageNews:
        if not (started := self._stages.get(request.stage)):
            raise JobFailure(f"there is no stage {request.stage[:80]!r}")
        with trio.move_on_after(1):
            if not request.eager:
                await started.ended.wait()
            while len(started.results) <= request.seen and not started.ended.is_set():
                if started.news.is_set():
                    started.news = trio.Event()
                await started.news.wait()
        if started.failure:
            raise started.failure
        results, size = [], 0
        for result in started.results[request.seen : request.seen + MAX_PARTS_LISTED]:
            size += len(result.value)
            if size > MAX_REPLY_BYTES:
                break
            results.append(result)
        complete = started.ended.is_set() and request.seen + len(results) >= len(started.results)
        output = self._describe(request.stage) if complete else None
        return requests.StageNews(results, started.run.status.segments, output)

    async def _publish(self, request: requests.Publish) -> None:
        stream = concatenate([self._stream(name) for name in request.streams])
        if not request.path:
            if self._number == len(self._spec.stages) - 1 and not self._destination:
                raise JobFailure("the key 'output' is missing: name a place for the result")
            self.result, self.merge, self.part_name = stream, request.merge, request.part_name
            return
        job, key = self._job, self._name(request)
        destination = await Destination.find(job, request.path, overwrite=request.overwrite)
        if not await is_published(job, key):
            await destination.check()
        publication = Publication(destination, key, self._spec.replication, final=False)
        await publication.publish(stream, merged=request.merge, part_name=request.part_name)

    async def _release(self, request: requests.Release) -> None:
        stages = []
        for name in request.streams:
            if started := self._stages.pop(name, None):
                started.scope.cancel()
                stages.append(started)
            else:
                self._streams.pop(name, None)
        self._nursery.start_soon(self._free, stages)

    async def _free(self, stages: list[_Started]) -> None:
        unpublished = []
        for started in stages:
            await started.ended.wait()
            self._held -= sum(len(result.value) for result in started.results)
            started.results.clear()
            output = self._streams.pop(started.run.id, None)
            if not (self.result and output) or set(output.parts).isdisjoint(self.result.parts):
                unpublished.append(started.run)
        await release(self._job, unpublished)

    async def _write_file(self, request: requests.WriteFile) -> None:
        job = self._job
        path = b"/".join((await job.namespace.unwatched.split(request.path))[1])
        above, name = os.path.split(path)
        folder = await job.namespace.unwatched.make_folders(above, 0o777, job.umask)
        await job.namespace.will_write(folder.ino, name)
        await job.namespace.write(
            folder.ino, name, request.content, mode=0o666, umask=job.umask, replace=True
        )

    async def _read_file(self, request: requests.ReadFile) -> bytes:
        namespace = self._job.namespace
        attr = await namespace.stat(b"/".join((await namespace.split(request.path))[1]))
        if not stat.S_ISREG(attr.mode) or attr.size > MAX_SMALL_FILE:
            limit = format_size(MAX_SMALL_FILE)
            raise JobFailure(f"{request.path!r} is not a file of at most {limit}", errno.EFBIG)
        content = await namespace.read(attr.ino, 0, MAX_SMALL_FILE)
        await namespace.require_settled([(os.fsencode(request.path), attr.ino, attr.version)])
        return content


def _page(parts: list[StoredPart], start: int) -> list[requests.PartInfo]:
    page, size = [], 0
    for part in parts[start : start + MAX_PARTS_LISTED]:
        size += len(part.name)
        if size > MAX_REPLY_BYTES // 2:
            break
        page.append(requests.PartInfo(part.name, part.size))
    return page
