"""Pinning the code and the files of a stage, as its `ProgramPlanner` asks."""

from typing import NamedTuple

from msgspec.structs import replace

from sphered.jobs.callbacks import NO_ATTACHMENTS, Attachments
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.context import Context
from sphered.jobs.digests import digest
from sphered.jobs.matching import SearchedPaths, match
from sphered.jobs.pinning import pin
from sphered.jobs.planning.program import ProgramPlanner
from sphered.jobs.streams import StoredStream
from sphered.jobs.view_pinning import PinnedView, pin_view, view_name
from sphered.model.protocol import InputSource, Task, TaskView, ViewImage
from sphered.model.spec import Stage


class StageProgram(NamedTuple):
    """What all of a stage's segments run, and the files in their working directory."""

    task: Task
    attachments: Attachments


async def prepare(
    job: Context, stage: Stage, inherited: Attachments = NO_ATTACHMENTS
) -> StageProgram:
    """Pins the stage's code, `files` and view. Hosts fetch them, and cache them by content."""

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
    has_view = bool(stage.environment or stage.read)
    if len(files) == len(inherited.parts) and not has_view:
        return StageProgram(task, inherited)
    await job.workspace.locate(span for part in files.values() for span in part.content())
    attachments = Attachments(files)
    if has_view:
        view = await job.views.get(view_name(stage), lambda: _pin_view(job, stage))
        task = _with_view(task, view, attachments)
    return StageProgram(task, attachments)


async def _pin_view(job: Context, stage: Stage) -> PinnedView:
    async with job.pinning_view:
        room = job.pool.largest_read_cache(job.workspace.caller.uid)
        return await pin_view(job.workspace, stage, room)


def _with_view(task: Task, view: PinnedView, attachments: Attachments) -> Task:
    """The images are not located until a host asks, which one that has them never does."""
    images = []
    for place, key, manifest_size, part in view.images:
        attachments.sources[number := -len(attachments.sources) - 1] = part
        source = InputSource(number, part.name, part.size, key=key)
        images.append(ViewImage(place, manifest_size, source))
    return replace(task, view=TaskView(view.mounts, images), environment=view.environment)
