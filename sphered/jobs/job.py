"""One job from its spec to its output.

A job is always replayed from the top, and each step is skipped if its result is committed. So a
first run, a take-over and a recovery are the same code.
"""

import errno
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.base.sizes import counted
from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.jobs import ClaimRun, SpecRun
from sectorfs.protocol.namespace import JOBS_INO, GetAttr
from sectorfs.wire.messages import Message
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context, Engine
from sphered.jobs.destination import Destination
from sphered.jobs.driver import DriverRun
from sphered.jobs.matching import JobPaths, Match, SearchedPaths, match_all
from sphered.jobs.output import REPLICATION, Publication, is_published
from sphered.jobs.pairing import find_companions, label
from sphered.jobs.pinning import pin
from sphered.jobs.planning.segments import StageInput
from sphered.jobs.preflight import check_later_stages
from sphered.jobs.programs import prepare
from sphered.jobs.reporter import JobReporter
from sphered.jobs.stages import StageRun
from sphered.jobs.streams import StoredStream, attach_companions
from sphered.jobs.view_pinning import drop_spares
from sphered.jobs.workspace import Workspace
from sphered.model.errors import JobFailure
from sphered.model.parse import check_spec_size, parse_spec
from sphered.model.record import Record
from sphered.model.spec import Spec

MAX_REPLAYS = 20
STAGES_KEPT = 2  # the next stage's input, and what a lost piece of that is computed from
OUTPUT = "output"
PRIVATE = 0o077
QUICK_TO_PARSE = 16 << 10

OpenEngine = Callable[[str, int], AbstractAsyncContextManager[Engine]]  # by name, for a uid


class _Capacity(Message, frozen=True):
    slots: int
    nodes: int


async def run_job(
    run: SpecRun, namespace: JobPaths, open_engine: OpenEngine, reporter: JobReporter
) -> None:
    """Returns once the output is in place, or raises the reason why it will not be."""
    reporter.start()
    try:
        spec = await _read_spec(run, namespace)
    except SectorError:
        if run.published:  # all was done but to say so, and then the spec was removed
            return
        raise
    reporter.status.output = spec.output
    async with open_engine(spec.engine, run.owner.uid) as engine:
        await _run_on(engine, run, namespace, reporter, spec)


async def _run_on(
    engine: Engine, run: SpecRun, namespace: JobPaths, reporter: JobReporter, spec: Spec
) -> None:
    tag = f"run-{run.id}-{os.urandom(4).hex()}"
    # The owner keeps every right, which making the output and clearing up after it take.
    umask = PRIVATE if run.owner.umask is None else run.owner.umask & PRIVATE
    try:
        for replays in range(MAX_REPLAYS):
            workspace = await Workspace.open(namespace, run.id)
            if not replays:
                await _open_log(run, workspace, reporter)
            job = Context(run.id, run.name, tag, namespace, workspace, *engine, reporter, umask)
            with job.replay:
                try:
                    await _replay(job, spec)
                except JobFailure as failure:
                    if failure.errno in (errno.EIO, errno.ENODATA):
                        await drop_spares(workspace)
                    raise
                return
            reporter.start()
            await trio.sleep(Backoff(0.1, 5.0, factor=2).after(replays) if replays else 0)
        raise JobFailure(f"gave up after losing its work {MAX_REPLAYS} times: see the log")
    finally:
        engine.pool.end_job(tag)
        engine.driver_pool.end_job(tag)


async def _read_spec(run: SpecRun, namespace: JobPaths) -> Spec:
    attr = await namespace.client.call(GetAttr(run.owner, run.spec))
    check_spec_size(attr.size)
    content = await namespace.read(run.spec, 0, attr.size)
    await namespace.client.call(ClaimRun(run.id))  # a run that lasts has the text that was read
    name = os.fsdecode(run.file_name)
    if len(content) <= QUICK_TO_PARSE:
        return parse_spec(content, name)
    return await trio.to_thread.run_sync(parse_spec, content, name)


async def _open_log(run: SpecRun, workspace: Workspace, reporter: JobReporter) -> None:
    if not workspace.resumed:
        reporter.say(f"started {quoted(run.file_name)}")
        if run.owner.umask is None:
            reporter.say("the umask of whoever wrote the spec is unknown, so the output is private")
        return
    try:
        attr = await workspace.paths.stat(run.name + b".log", follow=False, start=JOBS_INO)
        log = await workspace.paths.read(attr.ino, 0, 2 << 20)
        xattrs = await workspace.paths.xattrs(attr.ino)
        reporter.append(log)
        reporter.attempts.carry_on(Record.from_xattrs(xattrs))
    except SectorError as error:
        if error.errno != errno.ENOENT:
            reporter.say(f"the earlier log cannot be read: {error}")
    reporter.say("taken over: carrying on from committed work")


async def _replay(job: Context, spec: Spec) -> None:
    destination = None
    if spec.output.strip():
        destination = await Destination.find(job, spec.output, overwrite=spec.overwrite)
    async with open_tasks() as nursery:
        nursery.start_soon(_fix_capacity, job)
        nursery.start_soon(_set_policy, job, spec, destination)
        stream = await _pin_input(job, spec, destination) if spec.input else None
        programs = await map_at_once(lambda stage: prepare(job, stage), spec.stages)
        if destination and not await is_published(job, OUTPUT):
            await destination.check(merged=spec.merge)
    if not job.workspace.resumed:
        await check_later_stages(job, spec.stages, programs)
    merged, part_name = spec.merge, spec.part_name
    finished: list[StageRun] = []
    for number, (stage, program) in enumerate(zip(spec.stages, programs, strict=True)):
        job.reporter.stages_ahead = later = len(spec.stages) - number - 1
        if stage.app:
            driver = DriverRun(job, spec, number, program, destination)
            await driver.run(stream)
            stream, merged = driver.result, spec.merge or (driver.merge and not later)
            part_name = spec.part_name or ("" if later else driver.part_name)
            continue
        if stream is None and number:
            raise JobFailure(f"stage {number + 1} has no input: the driver published nothing")
        if stream and any(part.side_files for part in stream.parts):
            raise JobFailure(
                f"stage {number} left files in $SPHERE_OUTDIR, and only the last stage's can be "
                "published: make it a job of its own, or keep them in $TMPDIR"
            )
        status = job.reporter.add_stage(stage.name)
        inputs = [StageInput(stream)] if stream else []
        run = StageRun(job, str(number), stage, status, inputs, copies=1 if later else 0)
        if not any(each.mixes_inputs or each.app for each in spec.stages[number:]):
            run.part_name = spec.part_name
        stream = await run.run(program)
        finished.append(run)
        if later and len(finished) > STAGES_KEPT:
            await finished.pop(0).release()
    if destination and stream:
        publication = Publication(destination, OUTPUT, spec.replication, final=True)
        await publication.publish(stream, merged=merged, part_name=part_name)
        job.reporter.say(f"published {spec.output!r}")
    elif destination:
        raise JobFailure(
            f"the driver published nothing as {spec.output!r}: have it call `job.publish` with no "
            "`path`, or leave `output` out"
        )


async def _fix_capacity(job: Context) -> None:
    if saved := await job.workspace.note("plan", _Capacity):
        plan = saved[0]
    else:
        with trio.move_on_after(1) as quick:
            await job.pool.nodes_for(job.workspace.caller.uid)
        if quick.cancelled_caught:
            job.reporter.say(f"waiting for {job.pool.article} {job.pool.noun}")
        nodes = await job.pool.nodes_for(job.workspace.caller.uid)
        plan = _Capacity(sum(node.slots for node in nodes), len(nodes))
        await job.workspace.save("plan", plan)
    job.slots, job.nodes = plan.slots, plan.nodes


async def _set_policy(job: Context, spec: Spec, destination: Destination | None) -> None:
    """Output gets the copies that it is to have from the start, not those of the job's folder."""
    workspace = job.workspace
    folder = destination.home.ino if destination else workspace.output_policy[0]
    workspace.output_policy = folder, spec.replication
    try:
        wanted = b"%d" % spec.replication
        if not spec.replication:
            wanted = await workspace.paths.get_xattr(folder, REPLICATION)
        await workspace.paths.set_xattr(workspace.folder, REPLICATION, wanted.strip())
    except SectorError as error:
        if error.errno != errno.EACCES:  # a folder that can be written and not read
            raise


async def _pin_input(job: Context, spec: Spec, destination: Destination | None) -> StoredStream:
    companions = spec.stages[0].companions

    async def find() -> list[Match]:
        found = await match_all(job.namespace, spec.input, reach := SearchedPaths())
        found += await find_companions(job.namespace, found, spec.input, companions, reach)
        if destination:
            await destination.keep_clear_of(reach)
        if reach.passed_over:
            markers = counted(len(reach.passed_over), "marker")
            first = quoted(min(reach.passed_over))
            job.reporter.say(f"passed over {markers} of other programs, such as {first}")
        return found

    stream = await pin(job.workspace, "input", find)
    stream.parts = attach_companions(stream.parts, len(companions))
    await label(job.namespace, stream.parts, spec.input)
    return stream
