"""From a stage's keys to the program that SPE hosts run, and the files that go with it."""

import difflib
import os
import pkgutil
from typing import NamedTuple

import udfs
from sectorfs.errors import quoted
from sectorfs.wire.framing import pack
from sphered.jobs.callbacks import NO_ATTACHMENTS, Attachments
from sphered.jobs.concurrency import digest, map_at_once
from sphered.jobs.context import Context
from sphered.jobs.matching import SearchedPaths, match
from sphered.jobs.pinning import pin
from sphered.jobs.streams import StoredPart, StoredStream
from sphered.model.errors import JobFailure
from sphered.model.protocol import Command, Driver, Program, Task, TaskLimits, Udf
from sphered.model.spec import Stage
from sphered.runner.functions import is_code_file

MAX_ATTACHMENTS = 20_000


class StageProgram(NamedTuple):
    task: Task
    attachments: Attachments


async def prepare(
    job: Context, stage: Stage, inherited: Attachments = NO_ATTACHMENTS
) -> StageProgram:
    """Pins the stage's code and `files`. Hosts fetch them, and cache them by content."""
    files = dict(inherited.parts)

    async def pinned(key: str, pattern: str) -> StoredStream:
        name = digest("files", pattern)
        return await job.pins.get(
            name,
            lambda: pin(
                job.workspace,
                name,
                lambda: match(job.namespace, key, pattern, SearchedPaths(), everything=True),
            ),
        )

    def attach(part: StoredPart) -> None:
        other = files.setdefault(part.relative, part)
        if job.namespace.bare(other.name) != job.namespace.bare(part.name):
            raise JobFailure(
                f"{quoted(other.name)} and {quoted(part.name)} would both be "
                f"{quoted(part.relative)} in the working directory: rename one, or name its folder"
            )

    async def shipped(key: str, function: str) -> str:
        path, _, name = function.rpartition(":")
        if not is_code_file(path) or os.fsencode(path) in files:
            return function
        parts = (await pinned(key, path)).parts
        if len(parts) != 1:
            raise JobFailure(f"{key} {path!r} names {len(parts)} files, not one")
        attach(parts[0])
        return f"{os.fsdecode(parts[0].relative)}:{name}"

    for stream in await map_at_once(lambda pattern: pinned("files", pattern), stage.files):
        for part in stream.parts:
            attach(part)
    if len(files) > MAX_ATTACHMENTS:
        raise JobFailure(f"'files' names over {MAX_ATTACHMENTS:,} files: pack them in an archive")
    program: Program
    if stage.command:
        program = Command(stage.command, tuple(stage.ok_exit))
    elif stage.udf:
        program = Udf(await shipped("udf", stage.udf), pack(stage.params))
    else:
        # Only the application knows which of its stages shuffle.
        shuffle = {
            "buckets": stage.buckets,
            "key": stage.key[0] if len(stage.key) == 1 else stage.key,
        }
        params = {key: value for key, value in shuffle.items() if value} | stage.params
        program = Driver(await shipped("app", _driver_of(stage.app)), pack(params))
    task = Task(
        program,
        buckets=stage.buckets,
        combiner=stage.combiner and await shipped("combiner", stage.combiner),
        output_header=stage.output_header,
        key=stage.key,
        limits=TaskLimits(stage.memory, 0.0 if stage.app else stage.timeout, stage.cpus),
    )
    if len(files) == len(inherited.parts):
        return StageProgram(task, inherited)
    await job.workspace.locate(span for part in files.values() for span in part.content())
    return StageProgram(task, Attachments(files))


def _driver_of(app: str) -> str:
    if ":" in app:
        return app
    modules = pkgutil.iter_modules(udfs.__path__)
    known = [module.name for module in modules if not module.name.startswith("_")]
    if (name := app.strip().lower()) in known:
        return f"udfs.{name}:main"
    near = difflib.get_close_matches(name[:80], known, n=1)
    others = f"use one of {', '.join(known)}, or name a driver as 'lib/mine.py:main'"
    fix = f"did you mean {near[0]!r}?" if near else others
    raise JobFailure(f"app = {app[:80]!r} is not a built-in application: {fix}")
