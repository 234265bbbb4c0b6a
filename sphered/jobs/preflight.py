"""Finding a later stage's mistakes before the first stage has spent any time."""

import contextlib
from collections.abc import Sequence

import msgspec
import trio

from sectorfs.errors import SectorError
from sphered.jobs.callbacks import TaskCallbacks
from sphered.jobs.context import Context
from sphered.jobs.programs import StageProgram
from sphered.model.errors import JobFailure
from sphered.model.protocol import RunTask
from sphered.model.spec import Stage

CHECK_TIMEOUT = 20.0  # seconds for one stage's check


async def check_later_stages(
    job: Context, stages: Sequence[Stage], programs: Sequence[StageProgram]
) -> None:
    """A stage that runs the same code as an earlier one needs no check of its own."""
    code = [(task, attachments.messages) for task, attachments in programs]
    for number, stage in enumerate(stages):
        is_new = number and code[number] not in code[:number]
        if is_new and (failure := await _failure_of(job, stage, programs[number])):
            raise JobFailure(f"{stage.name or f'stage {number + 1}'}: {failure}")


async def _failure_of(job: Context, stage: Stage, program: StageProgram) -> str:
    """Has an SPE host parse or load the stage's code, and compare its limits with its own."""
    caller, (task, attachments) = job.workspace.caller, program
    await job.pool.require_cpus(caller.uid, stage.cpus)
    pool = job.driver_pool if stage.app else job.pool
    task = msgspec.structs.replace(task, check_only=True)
    request = RunTask(0, job.tag, caller.uid, caller.gid, task, attachments.messages)
    # Trouble with a host or a slave is left for the stage, which knows how to get past it.
    with trio.move_on_after(CHECK_TIMEOUT), contextlib.suppress(SectorError):
        host = await pool.host_for_driver(caller.uid, stage.cpus)
        answer = TaskCallbacks(job.workspace, attachments).answer
        return (await host.run(request, answer, lambda printed: None)).failure
    return ""
