"""One job from its spec to its output.

A job is always replayed from the top, and each step is skipped if its result is committed. So a
first run, a take-over and a recovery are the same code.
"""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.base.sizes import counted
from sectorfs.base.tasks import open_tasks
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.jobs import SpecRun
from sectorfs.protocol.namespace import JOBS_INO, JOBS_NAME
from sectorfs.wire.messages import Message
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context, Engine
from sphered.jobs.destination import Destination
from sphered.jobs.driver import DriverRun
from sphered.jobs.hints import try_command
from sphered.jobs.kept_results import KeptResults, results_folder
from sphered.jobs.matching import JobPaths, Match, SearchedPaths, match_all
from sphered.jobs.output import Publication, is_published
from sphered.jobs.pairing import find_companions, label
from sphered.jobs.pinning import pin
from sphered.jobs.planning.segments import StageInput
from sphered.jobs.preflight import check_later_stages
from sphered.jobs.programs import prepare
from sphered.jobs.provenance import Provenance
from sphered.jobs.reporter import JobReporter
from sphered.jobs.stages import StageRun, release
from sphered.jobs.streams import StoredStream, attach_companions
from sphered.jobs.submission import SubmittedSpec
from sphered.jobs.view_pinning import drop_spares
from sphered.jobs.view_search import USUAL_MOUNT
from sphered.jobs.workspace import REPLICATION, Workspace, folder_name
from sphered.model.errors import JobFailure
from sphered.model.record import Record
from sphered.model.spec import Spec

MAX_REPLAYS = 20
REPLAY_PAUSES = Backoff(0.1, 5.0, factor=2)
STAGES_KEPT = 2  # the next stage's input, and what a lost piece of that is computed from
OUTPUT = "output"
PRIVATE = 0o077

OpenEngine = Callable[[str, int], AbstractAsyncContextManager[Engine]]  # by name, for a uid


class _Capacity(Message, frozen=True):
    slots: int
    nodes: int


async def run_job(
    run: SpecRun,
    submitted: SubmittedSpec,
    namespace: JobPaths,
    open_engine: OpenEngine,
    reporter: JobReporter,
) -> None:
    """Returns once the output is in place, or raises the reason why it will not be."""
    reporter.start()
    async with open_engine(submitted.spec.engine, run.owner.uid) as engine:
        await _run_on(engine, run, namespace, reporter, submitted)


async def _run_on(
    engine: Engine,
    run: SpecRun,
    namespace: JobPaths,
    reporter: JobReporter,
    submitted: SubmittedSpec,
) -> None:
    spec, folders = submitted.spec, [folder_name(run.id), results_folder(run)]
    tag = f"run-{run.id}-{os.urandom(4).hex()}"
    # The owner keeps every right, which making the output and clearing up after it take.
    umask = PRIVATE if run.owner.umask is None else run.owner.umask & PRIVATE
    try:
        for replays in range(MAX_REPLAYS):
            workspace, own = await map_at_once(
                lambda name: Workspace.open(namespace, name), folders
            )
            if not replays:
                await _open_log(run, workspace, reporter)
            files = namespace, workspace, KeptResults(run, own)
            facts = umask, Provenance(run.name, run.owner.uid, submitted.text), spec.reuses
            job = Context(run.id, run.name, tag, *files, *engine, reporter, *facts)
            with job.replay:
                try:
                    await _replay(job, spec, _spec_path(run, namespace))
                except JobFailure as failure:
                    if failure.errno in (errno.EIO, errno.ENODATA):
                        await drop_spares(workspace)
                    raise
                return
            reporter.start()
            await trio.sleep(REPLAY_PAUSES.after(replays) if replays else 0)
        raise JobFailure(f"gave up after losing its work {MAX_REPLAYS} times: see the log")
    finally:
        engine.pool.end_job(tag)
        engine.driver_pool.end_job(tag)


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


def _spec_path(run: SpecRun, namespace: JobPaths) -> bytes:
    mount = run.mount_point or next(iter(namespace.mounts), USUAL_MOUNT)
    return os.path.join(mount, JOBS_NAME, run.file_name)


async def _replay(job: Context, spec: Spec, spec_path: bytes) -> None:
    if job.reuses:
        await job.results.load()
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
    runs: list[StageRun] = []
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
        runs.append(run)
        if len(runs) == number + 1:  # `sphere try` cannot run a driver
            run.how_to_repeat = functools.partial(_how_to_repeat, spec_path, runs)
        stream = await run.run(program)
        finished.append(run)
        if later and len(finished) > STAGES_KEPT:
            await release(job, [finished.pop(0)])
    if destination and stream:
        publication = Publication(destination, OUTPUT, spec.replication, final=True)
        await publication.publish(stream, merged=merged, part_name=part_name)
        job.reporter.say(f"published {spec.output!r}")
    elif destination:
        raise JobFailure(
            f"the driver published nothing as {spec.output!r}: have it call `job.publish` with no "
            "`path`, or leave `output` out"
        )
    if job.reuses:
        await _keep_results(job)


def _how_to_repeat(spec_path: bytes, runs: list[StageRun], segment: int) -> str:
    return try_command(spec_path, len(runs), segment, [run.default_size for run in runs])


async def _keep_results(job: Context) -> None:
    try:
        await job.results.keep()
    except Fenced:
        raise
    except SectorError as error:  # the output is in place, so the job is done all the same
        job.reporter.say(f"its results could not be kept for the next run: {error}")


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
    """Gives the workspace the output's replication, so output has its copies from the start."""
    workspace = job.workspace
    folder = destination.home.ino if destination else workspace.output_policy[0]
    workspace.output_policy = folder, spec.replication
    try:
        wanted = b"%d" % spec.replication
        if not spec.replication:
            wanted = await workspace.paths.get_xattr(folder, REPLICATION)
        await map_at_once(
            lambda own: workspace.paths.set_xattr(own.folder, REPLICATION, wanted.strip()),
            [workspace, job.results.own],
        )
    except SectorError as error:
        if error.errno != errno.EACCES:  # a folder that can be written and not read
            raise


async def _without_new_open_files(job: Context, found: list[Match]) -> list[Match]:
    """A log that stays open all day must not hold a standing job back from the other files.

    Leaving out a file that is in the output already would lose its part, so that one is waited for.
    """
    unsettled = await job.namespace.unsettled((m.attr.ino, m.attr.version) for m in found)
    left_out = unsettled.difference(job.results.earlier_facts.inputs)
    others = [each for each in found if each.attr.ino not in left_out]
    if not (left_out and others):
        return found
    first = quoted(next(each.name for each in found if each.attr.ino in left_out))
    files = counted(len(found) - len(others), "file")
    job.reporter.say(f"left out {files} that a program is still writing, such as {first}")
    return others


async def _pin_input(job: Context, spec: Spec, destination: Destination | None) -> StoredStream:
    companions = spec.stages[0].companions

    async def find() -> list[Match]:
        found = await match_all(job.namespace, spec.input, reach := SearchedPaths())
        if not companions:
            found = await _without_new_open_files(job, found)
        found += await find_companions(job.namespace, found, spec.input, companions, reach)
        if destination:
            await destination.keep_clear_of(reach)
        if reach.passed_over:
            markers = counted(len(reach.passed_over), "marker")
            first = quoted(min(reach.passed_over))
            job.reporter.say(f"passed over {markers} of other programs, such as {first}")
        return found

    stream = await pin(job.workspace, "input", find)
    job.provenance.add_inputs(part.name for part in stream.parts)
    if spec.watch:
        job.results.facts.inputs = [part.identity.ino for part in stream.parts if part.identity]
    stream.parts = attach_companions(stream.parts, len(companions))
    await label(job.namespace, stream.parts, spec.input)
    return stream
