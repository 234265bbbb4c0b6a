"""Pinning the code and the files of a stage, as its `ProgramPlanner` asks."""

from typing import NamedTuple

from sphered.jobs.callbacks import NO_ATTACHMENTS, Attachments
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context
from sphered.jobs.digests import digest
from sphered.jobs.matching import SearchedPaths, match
from sphered.jobs.pinning import pin
from sphered.jobs.planning.program import ProgramPlanner
from sphered.jobs.streams import StoredStream
from sphered.model.protocol import Task
from sphered.model.spec import Stage


class StageProgram(NamedTuple):
    """What all of a stage's segments run, and the files in their working directory."""

    task: Task
    attachments: Attachments


async def prepare(
    job: Context, stage: Stage, inherited: Attachments = NO_ATTACHMENTS
) -> StageProgram:
    """Pins the stage's code and `files`. Hosts fetch them, and cache them by content."""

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

    # Pinning all of `files` at once is quicker, and `job.pins` remembers them for the loop below.
    await map_at_once(lambda pattern: pinned("files", pattern), stage.files)
    planner = ProgramPlanner(stage, job.namespace.bare, inherited.parts)
    for key, pattern in planner.files_wanted():
        planner.attach(key, pattern, (await pinned(key, pattern)).parts)
    task, files = planner.task(), planner.files
    if len(files) == len(inherited.parts):
        return StageProgram(task, inherited)
    await job.workspace.locate(span for part in files.values() for span in part.content())
    return StageProgram(task, Attachments(files))
