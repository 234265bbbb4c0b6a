"""One sandbox. It serves one user and one view for all its life, and one job at a time."""

import contextlib
import errno
import functools
import mmap
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import trio

from sectorfs.base import linux
from sectorfs.base.sizes import format_size, parse_size
from sectorfs.errors import SectorError
from sphered.model.protocol import Printed
from sphered.runner.folders import remove_tree
from sphered.spe.config import SpeConfig
from sphered.spe.objects import MOST_OBJECTS
from sphered.spe.sandbox import usage
from sphered.spe.sandbox.buffers import SharedBuffers
from sphered.spe.sandbox.channel import HungUp, OutputTail, WorkerChannel
from sphered.spe.sandbox.confinement import PACKAGES, Bind, confined, environment, how_to_allow
from sphered.spe.sandbox.syscalls import seccomp_filter
from sphered.spe.worker.messages import OWN_MEMORY, Ended, Fork, SandboxReady, Stop

SANDBOX_TIMEOUT = 60.0  # seconds for a sandbox to start, or to clear up after a job
WATCH_INTERVAL = 0.1
FILES_WATCHED_EVERY = 3


@dataclass(frozen=True)
class SandboxUser:
    uid: int
    gid: int


@dataclass(frozen=True)
class ProcessKey:
    """Tasks may share a process only if all of this is the same."""

    job: str
    fork: Fork
    attachments: tuple[tuple[bytes, int, bytes], ...]  # name, mode and key


@dataclass
class JobProcess:
    """The process in a sandbox that runs one job's tasks, as the host sees it."""

    key: ProcessKey
    channel: WorkerChannel = field(default_factory=WorkerChannel)
    log: OutputTail = field(default_factory=OutputTail)
    objects: set[int] = field(default_factory=set)  # the inodes of those that it was given
    object_bytes: int = 0
    is_retired: bool = False  # it may run no further task
    checks: int = 0  # at what it uses
    peak_memory: int = 0  # that those have found during its current task
    next_check: float = field(default_factory=lambda: trio.current_time() + WATCH_INTERVAL)

    def serves(self, key: ProcessKey) -> bool:
        return self.key == key and not self.is_retired

    def allow_object(self, descriptor: int) -> None:
        """An in-memory object counts against the host's budget, and not the job's memory."""
        found = os.fstat(descriptor)
        if found.st_ino not in self.objects and len(self.objects) < MOST_OBJECTS:
            self.objects.add(found.st_ino)
            self.object_bytes += found.st_size + mmap.PAGESIZE


class Sandbox:
    """A bubblewrap container with a worker in it, and the folders and buffers that it uses."""

    def __init__(self, config: SpeConfig, user: SandboxUser, view: tuple[Bind, ...] = ()) -> None:
        self.user = user
        self.view = view
        self.runs_as = SandboxUser(
            user.uid or config.unprivileged_id, user.gid or config.unprivileged_id
        )
        if os.geteuid() not in (0, user.uid):
            self.runs_as = SandboxUser(os.geteuid(), os.getegid())
        self.job: JobProcess | None = None
        self.folder = Path(tempfile.mkdtemp(dir=config.data / "sandboxes"))
        self._config = config
        self._control = WorkerChannel()
        self._process: subprocess.Popen[bytes] | None = None
        self._proc = -1
        self._one_thread = trio.CapacityLimiter(1)  # so that no look outlasts the descriptors
        self.buffers = SharedBuffers()

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(self) -> None:
        far_end = self._control.far_end
        worker = [
            sys.executable,
            "-sm",
            "sphered.spe.worker",
            f"{far_end.fileno()}",
            f"{self.buffers.descriptor}",
        ]
        with contextlib.closing(OutputTail()) as log:
            self._spawn(worker, log, far_end.fileno(), self.buffers.descriptor)
            far_end.close()
            with trio.move_on_after(SANDBOX_TIMEOUT), contextlib.suppress(HungUp):
                await self._control.receive(SandboxReady)
                self._proc = self._control.take_descriptor()
                return
            raise _unavailable(log)

    async def try_out(self) -> None:
        """Raises why jobs cannot be confined, at a fraction of the cost of starting."""
        with contextlib.closing(OutputTail()) as log:
            package = PACKAGES / "sphered" / "__init__.py"
            process = self._spawn(["test", "-x", sys.executable, "-a", "-r", str(package)], log)
            if await trio.to_thread.run_sync(process.wait, abandon_on_cancel=True):
                raise _unavailable(log)

    async def begin(self, key: ProcessKey) -> JobProcess:
        # Many programs, such as DuckDB, size themselves by these files of a container.
        limits = {"memory.max": key.fork.memory, "cpu.max": f"{key.fork.cpus * 100_000} 100000"}
        for name, limit in limits.items():
            (self.folder / "cgroup" / name).write_text(f"{limit}\n")
            (self.folder / "cgroup" / name).chmod(0o644)
        job = self.job = JobProcess(key)
        with job.channel.far_end as socket, job.log.far_end as pipe:
            await self._control.send(key.fork, [socket.fileno(), pipe.fileno()])
        return job

    async def end_job(self, patience: float = 0.0) -> tuple[int, Printed]:
        """Ends the job's processes and clears its data. Returns its exit status and last output.

        It first waits `patience` seconds for the job's process to end by itself.
        """
        assert self.job
        job, ended = self.job, None
        with trio.move_on_after(patience):
            ended = await self._control.receive(Ended)
        with trio.move_on_after(SANDBOX_TIMEOUT):
            await self._control.send(Stop())
            ended = ended or await self._control.receive(Ended)
        if ended is None:
            raise HungUp
        last_output = job.log.take()
        self._drop_job()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._wipe)
        return ended.status, last_output

    async def watch(self, job: JobProcess) -> str:
        """Returns once the job exceeds a limit, and says which. Checks keep their pace across
        calls.
        """
        while True:
            await trio.sleep_until(job.next_check)
            with_files = job.checks % FILES_WATCHED_EVERY == 0
            job.checks += 1
            job.next_check = trio.current_time() + WATCH_INTERVAL
            look = functools.partial(self._excess, job, with_files)
            if excess := await trio.to_thread.run_sync(look, limiter=self._one_thread):
                return excess

    def _excess(self, job: JobProcess, with_files: bool) -> str:
        limits, buffers = job.key.fork, os.fstat(self.buffers.descriptor)
        space, in_memory_files = limits.scratch, 0
        if with_files:
            for file in {file[1:3]: file for file in usage.unnamed_files(self._proc)}.values():
                if file.st_dev != buffers.st_dev:
                    space -= file.st_blocks * 512
                elif file.st_ino != buffers.st_ino:
                    in_memory_files += file.st_blocks * 512
            for name in ("tmp", "shm"):
                space -= usage.space_in_use(self.folder / name, space)
        if space < 0:
            return f"it went over the limit of {format_size(limits.scratch)} on scratch space"
        objects = min(job.object_bytes, parse_size(self._config.object_memory))
        memory = limits.memory + OWN_MEMORY - max(0, in_memory_files - objects)
        counted = buffers.st_blocks * 512 + max(in_memory_files, objects)
        in_use = usage.memory_in_use(self._proc, counted, memory)
        job.peak_memory = max(job.peak_memory, in_use)
        if in_use > memory:
            return f"it went over the memory limit of {format_size(limits.memory)}: raise `memory`"
        return ""

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            self._drop_job()
            self._control.close()
            await trio.to_thread.run_sync(self._destroy, limiter=self._one_thread)

    def _spawn(
        self, command: list[str], log: OutputTail, *descriptors: int
    ) -> subprocess.Popen[bytes]:
        for name in ("tmp", "shm"):
            (self.folder / name).mkdir(0o700)
            self.give_to_user(self.folder / name)
        for name in ("files", "cgroup"):
            (self.folder / name).mkdir()
            (self.folder / name).chmod(0o755)
        with open(linux.memfd_create("seccomp"), "wb", buffering=0) as rules:
            os.pwrite(rules.fileno(), seccomp_filter(), 0)
            ids = (self.runs_as.uid, self.runs_as.gid)
            # Not trio's open_process: --die-with-parent follows the thread that spawned it.
            self._process = subprocess.Popen(
                [*confined(self._config, self.folder, *ids, rules.fileno(), self.view), *command],
                stdin=subprocess.DEVNULL,
                stdout=log.far_end,
                stderr=log.far_end,
                pass_fds=[rules.fileno(), *descriptors],
                env=environment(),
                cwd="/",
                umask=0o022,
                start_new_session=True,
            )
        return self._process

    def give_to_user(self, path: Path) -> None:
        if os.geteuid() == 0:
            os.chown(path, self.runs_as.uid, self.runs_as.gid, follow_symlinks=False)

    def _drop_job(self) -> None:
        if self.job:
            self.job.channel.close()
            self.job.log.close()
            self.job = None

    def remove_attachments(self) -> None:
        for path in (self.folder / "files").iterdir():
            remove_tree(path)

    def _wipe(self) -> None:
        self.remove_attachments()
        self.buffers.wipe()

    def _destroy(self) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)  # it ends by itself, and then nothing in it is left
            self._process.kill()
            self._process.wait()
        if self._proc >= 0:
            os.close(self._proc)
        self.buffers.close()
        remove_tree(self.folder)


def _unavailable(log: OutputTail) -> SectorError:
    said = (
        log.take().text.strip().rpartition("\n")[2] or "Python or this package is unreadable in it"
    )
    return SectorError(errno.ENOTSUP, f"a sandbox cannot be made ({said}). {how_to_allow()}")
