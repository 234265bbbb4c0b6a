"""Running tasks for `sphere try` in the very sandbox that an SPE host would make for them."""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import trio
from msgspec.structs import replace

from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sphered.jobs.view_search import FoundView
from sphered.model.protocol import MAX_LOG, PROGRESS_INTERVAL, Printed, Task
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.spe.attempt import fork_for
from sphered.spe.config import SpeConfig
from sphered.spe.failures import describe_exit, describe_failure
from sphered.spe.sandbox.channel import HungUp
from sphered.spe.sandbox.confinement import Bind, require_free
from sphered.spe.sandbox.sandbox import JobProcess, ProcessKey, Sandbox, SandboxUser
from sphered.spe.worker import messages

MOST_BINDS = 200  # further files of `read` are copied

ReadSource = Callable[[int, int, memoryview], object]
WriteLane = Callable[[Lane, int, memoryview], object]


def local_config(scratch: Path) -> SpeConfig:
    """That of this machine's SPE host if the user may read it, and else the defaults."""
    (scratch / "sandboxes").mkdir(exist_ok=True)
    path = SYSTEM_CONFIG_FOLDER / "spe.toml"
    if os.access(path, os.R_OK):
        return replace(SpeConfig.load(path), data=scratch)
    return SpeConfig(masters=[], credentials=scratch / "none", data=scratch, slave="")


def view_binds(view: FoundView, mount: Path, skeleton: Path) -> tuple[Bind, ...]:
    """Lays out the view in `skeleton`, with empty places over which the mount's files are bound."""
    whole = set(view.tops)
    tops = [top for top in whole if not _has_ancestor_in(top, whole)]
    tops.sort(key=lambda top: bool(top) and not stat.S_ISDIR(view.entries[top].mode))
    # Root's jobs run as a user with no rights, whom the mount would refuse.
    bound = set(tops[:MOST_BINDS] if os.geteuid() else ())
    if b"" in bound:
        return (Bind(mount, mount),)
    skeleton.mkdir()
    skeleton.chmod(0o755)
    for path, entry in sorted(view.entries.items()):
        if _has_ancestor_in(path, bound):
            continue
        source, target = (top / os.fsdecode(path) for top in (mount, skeleton))
        if stat.S_ISLNK(entry.mode):
            target.symlink_to(os.fsdecode(entry.target))
            continue
        if stat.S_ISDIR(entry.mode):
            target.mkdir()
        elif path in bound:
            target.touch()
        else:
            shutil.copyfile(source, target)
            os.utime(target, ns=(entry.mtime, entry.mtime))
        target.chmod(0o755 if entry.mode & stat.S_IXUSR else 0o644)
    places = [mount / os.fsdecode(path) for path in sorted(bound)]
    return (Bind(skeleton, mount), *(Bind(place, place) for place in places))


def _has_ancestor_in(path: bytes, folders: set[bytes]) -> bool:
    while path:
        if (path := os.path.dirname(path)) in folders:
            return True
    return False


class TrialSandbox:
    """Serves one stage's tasks from local files, and holds each to a job's limits."""

    def __init__(self, sandbox: Sandbox, config: SpeConfig, files: Path, read: ReadSource) -> None:
        self._sandbox = sandbox
        self._config = config
        self._files = files
        self._read = read
        self._shown = 0  # characters of the task's standard error

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, config: SpeConfig, view: tuple[Bind, ...], files: Path, read: ReadSource
    ) -> AsyncIterator["TrialSandbox"]:
        require_free(config, view)
        sandbox = Sandbox(config, SandboxUser(os.geteuid(), os.getegid()), view)
        try:
            try:
                await sandbox.start()
            except SectorError as error:
                raise Failed(f"{error}. To run it as yourself, add --unconfined") from None
            yield cls(sandbox, config, files, read)
        finally:
            await sandbox.close()

    async def run(self, task: Task, write: WriteLane) -> TaskOutcome:
        """Prints the program's standard error as it comes. Its failure is in the outcome."""
        sandbox, fork = self._sandbox, fork_for(self._config, task)
        if not sandbox.job:
            shutil.copytree(self._files, sandbox.folder / "files", dirs_exist_ok=True)
        job = sandbox.job or await sandbox.begin(ProcessKey("try", fork, ()))
        patience, self._shown = 0.0, 0
        try:
            outcome = await self._supervise(job, task, write)
        except HungUp:
            outcome, patience = TaskOutcome(failure="it has ended"), 1.0
        except Failed as failure:
            outcome = TaskOutcome(failure=str(failure))
        if not (outcome.failure or outcome.holds_buffers):
            self._show(job.log.take())
            return outcome
        status, log = await sandbox.end_job(patience)
        self._show(log)
        reason = describe_exit(status) if patience else outcome.failure
        return replace(outcome, failure=reason and describe_failure(task, reason, log.text, fork))

    async def _supervise(self, job: JobProcess, task: Task, write: WriteLane) -> TaskOutcome:
        async def hold_to_limits() -> None:
            raise Failed(await self._sandbox.watch(job))

        async def pass_on_log() -> None:
            while True:
                await trio.sleep(PROGRESS_INTERVAL)
                self._show(job.log.news(MAX_LOG))

        seconds = task.limits.timeout or self._config.timeout
        async with open_background() as nursery:
            for each in (job.log.follow, hold_to_limits, pass_on_log):
                nursery.start_soon(each)
            with trio.move_on_after(seconds):
                await job.channel.send(messages.StartTask(task, 0))
                return await self._serve(job, write)
        raise Failed(f"it went over the time limit of {seconds:g} s: raise `timeout`")

    async def _serve(self, job: JobProcess, write: WriteLane) -> TaskOutcome:
        buffers = self._sandbox.buffers
        while True:
            match await job.channel.receive(messages.FromJob):
                case TaskOutcome() as outcome:
                    return outcome
                case messages.FetchInput(source, start, end, offset):
                    self._read(source, start, buffers.inbox[offset : offset + end - start])
                case messages.Push(chunks):
                    for each in chunks:
                        write(each.lane, each.number, buffers.outbox[each.offset :][: each.length])
                case messages.PushInline(chunks, outbox):
                    for each in chunks:
                        write(
                            each.lane, each.number, memoryview(outbox)[each.offset :][: each.length]
                        )
                    continue
            await job.channel.send(messages.HostReply())  # it keeps no in-memory objects

    def _show(self, printed: Printed) -> None:
        if (new := printed.end - self._shown) > 0:
            print(printed.text[-new:], end="", file=sys.stderr, flush=True)
            self._shown = printed.end
