"""The process that runs one job's tasks, one at a time."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import struct
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from sectorfs.errors import error_from_wire
from sectorfs.wire.shared_memory import map_aligned
from sphered.model.protocol import MAX_LOG, Task, Udf
from sphered.runner.folders import TaskFolders
from sphered.runner.functions import Function
from sphered.runner.objects import Objects
from sphered.runner.run import run_task
from sphered.runner.task_io import BUFFER_SIZE, Chunk, Failed, TaskIO, TaskOutcome
from sphered.runner.variables import enter_environment, sizing_variables
from sphered.runner.views import ViewTracker
from sphered.spe.worker import messages
from sphered.spe.worker.channel import HostChannel
from sphered.spe.worker.messages import FILES, MAX_INLINE, OWN_MEMORY, SCRATCH
from sphered.spe.worker.metering import TaskMeter

MOST_OPEN_FILES = 4096
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class HostTaskIO:
    """The TaskIO of a sandbox, which asks the SPE host to move the bytes."""

    def __init__(self, channel: HostChannel, shared: memoryview) -> None:
        self.outbox = self.inbox = memoryview(b"")
        self.inputs: dict[int, bytes] = {}  # that came with the task
        self._shared = shared
        self._channel = channel
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def expose_buffers(self) -> ViewTracker:
        """Sets up the inbox and outbox for one task. The tracker shows if the UDF keeps them."""
        tracker, buffers = ViewTracker.of(self._shared)
        self.outbox, self.inbox = buffers[:BUFFER_SIZE], buffers[BUFFER_SIZE : 2 * BUFFER_SIZE]
        return tracker

    def withdraw_buffers(self) -> None:
        self.outbox = self.inbox = memoryview(b"")

    def fetch(self, source: int, start: int, end: int, offset: int) -> None:
        if source in self.inputs:
            self.inbox[offset : offset + end - start] = self.inputs[source][start:end]
        else:
            self._ask(messages.FetchInput(source, start, end, offset))

    def push(self, chunks: list[Chunk]) -> None:
        used = max(chunk.offset + chunk.length for chunk in chunks)
        if used > MAX_INLINE or os.getpid() != self._pid:
            self._ask(messages.Push(chunks))
            return
        with self._lock:
            self._channel.send_with_next(messages.PushInline(chunks, bytes(self.outbox[:used])))

    def recall(self, name: bytes, lasting: bool) -> int | None:
        return next(iter(self._ask(messages.GetObject(name, lasting))[1]), None)

    def note_use(self, name: bytes, lasting: bool) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._channel.send_with_next(messages.UsedObject(name, lasting))

    def keep(self, name: bytes, lasting: bool, descriptor: int) -> bool:
        return bool(self._ask(messages.KeepObject(name, lasting), [descriptor])[0])

    def call(self, body: bytes) -> bytes:
        return self._ask(messages.Call(body))[0]

    def report(self, progress: float) -> None:
        struct.pack_into("d", self._shared, 2 * BUFFER_SIZE, progress)

    def _ask(self, message: object, descriptors: Sequence[int] = ()) -> tuple[bytes, list[int]]:
        if os.getpid() != self._pid:
            raise RuntimeError("a segment cannot be read or written from a forked process")
        with self._lock:
            self._channel.send(message, descriptors)
            answer, received = self._channel.receive(messages.HostReply)
        if answer.errno:
            raise error_from_wire(answer.errno, answer.error)
        return answer.body, received


def begin_job(socket: int, buffers: int, shared: memoryview, fork: messages.Fork) -> NoReturn:
    """Takes on the job's limits and variables, and then serves it. `shared` maps `buffers`."""
    _set_limits(fork)
    os.environ.update(sizing_variables(fork.cpus, fork.memory))
    try:
        enter_environment(fork.environment, fork.env)
        if fork.needs_new_python:
            _become_python(socket, buffers, fork)
    except Failed as failure:
        channel = HostChannel(socket)
        while True:
            channel.receive(messages.StartTask)
            channel.send(TaskOutcome(failure=str(failure)))
    os.close(buffers)
    _serve_job(HostChannel(socket), shared, fork)


def _become_python(socket: int, buffers: int, fork: messages.Fork) -> NoReturn:
    """Replaces this process with the environment's Python, which then calls `resume_job`."""
    python = Path(os.fsdecode(fork.environment), "bin", "python")
    if not (fork.environment and python.exists()):
        python = Path(sys.executable)
    script = Path(__file__).with_name("own_python.py")
    packages = [path for path in sys.path if path.endswith("-packages")]
    limits = msgspec.json.encode(msgspec.structs.replace(fork, env={})).decode()
    arguments = [str(socket), str(buffers), limits, sys.implementation.cache_tag, *packages]
    for descriptor in (socket, buffers):
        os.set_inheritable(descriptor, True)
    try:
        os.execv(python, [str(python), "-s", str(script), *arguments])
    except OSError as error:
        raise Failed(f"{python} cannot be run on this node: {error.strerror}") from None


def resume_job(socket: int, buffers: int, fork: str) -> NoReturn:
    shared = map_aligned(buffers)
    os.close(buffers)
    os.set_inheritable(socket, False)
    _serve_job(HostChannel(socket), shared, msgspec.json.decode(fork, type=messages.Fork))


def _serve_job(channel: HostChannel, shared: memoryview, fork: messages.Fork) -> NoReturn:
    _bound_freed_memory(fork.memory)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    io = HostTaskIO(channel, shared)
    objects, evictions, pid = Objects(io), 0, os.getpid()
    folders = TaskFolders(SCRATCH, FILES, fork.memory, fork.scratch)
    while True:
        run, _ = channel.receive(messages.StartTask)
        if run.evictions != evictions:
            objects.forget()
            evictions = run.evictions
        tracker, io.inputs = io.expose_buffers(), run.inputs
        meter = TaskMeter()
        outcome = run_task(run.task, io, objects, folders, _enter_driver)
        io.withdraw_buffers()
        if os.getpid() != pid:
            os._exit(0)  # a UDF forked, and its child has returned
        kill_all_others()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        # The next task would use the same memory, so a process that keeps a view of it gets none.
        has_udf = isinstance(run.task.program, Udf) or bool(run.task.combiner)
        holds = has_udf and tracker.is_outstanding()
        failure = outcome.failure[-MAX_LOG // 4 :]
        seconds, peak = meter.read()
        outcome = msgspec.structs.replace(outcome, cpu_seconds=seconds, peak_memory=peak)
        channel.send(msgspec.structs.replace(outcome, failure=failure, holds_buffers=holds))


def _enter_driver(task: Task, function: Function, io: TaskIO, params: dict[str, Any]) -> None:
    # Imported here so that a sandbox which only runs commands starts without loading the API.
    from sphered.api.driver import run_driver
    from sphered.api.params import checked_params

    if task.check_only:
        checked_params(function, params)
    else:
        run_driver(function, io.call, params)


def kill_all_others() -> None:
    """Kills all of the sandbox's processes but this one and the first."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


def _bound_freed_memory(limit: int) -> None:
    """Keeps the freed memory that malloc holds on to in proportion to the job's memory limit.

    Left alone, glibc raises both thresholds as it sees large blocks, and a sort that spills to disk
    then exceeds a small limit.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, min(limit // 16, 32 << 20))
    libc.mallopt(M_TRIM_THRESHOLD, min(limit // 8, 128 << 20))


def _set_limits(fork: messages.Fork) -> None:
    """Sets the rlimits, which stop a single process at once. The host watches the totals."""
    in_use = re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    assert in_use
    limits = {
        resource.RLIMIT_DATA: (int(in_use[1]) << 10) + OWN_MEMORY + fork.memory,
        resource.RLIMIT_NPROC: fork.processes,
        resource.RLIMIT_FSIZE: fork.scratch,
        resource.RLIMIT_NOFILE: MOST_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        most = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if most < 0 else min(limit, most),) * 2)
    Path("/proc/self/oom_score_adj").write_text("1000")
