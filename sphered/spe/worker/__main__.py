"""The first process of a sandbox. It runs no user code, so each job forks from a clean parent
that has done its imports. As process 1 it cannot be killed from within, and all end with it."""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from sectorfs.wire.shared_memory import map_aligned
from sphered.runner.folders import remove_tree
from sphered.spe.worker.channel import HostChannel
from sphered.spe.worker.job import begin_job, kill_all_others
from sphered.spe.worker.messages import SCRATCH, SHARED_MEMORY, Ended, Fork, SandboxReady, Stop

PRELOADED = ("numpy", "sphered.api.driver", "sphered.api.calls")
PR_SET_DUMPABLE = 4

_libc = ctypes.CDLL(None)


def main(control: HostChannel, buffers: int) -> NoReturn:
    if os.getpid() != 1:
        sys.exit("a worker runs only in a sandbox that an SPE host has made")
    shared = map_aligned(buffers)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # so that no job can trace this process
    mount_points = set(SCRATCH.iterdir())
    processes = os.open("/proc", os.O_RDONLY)
    control.send(SandboxReady(), [processes])
    os.close(processes)
    while True:
        message, descriptors = control.receive(Fork | Stop)
        if isinstance(message, Fork):
            status = _wait(_fork(message, descriptors, buffers, shared, control), control)
            for path in _left_behind() - mount_points:
                remove_tree(path)
            if _left_behind() - mount_points:
                sys.exit("the scratch space could not be cleared")
            control.send(Ended(status))


def _left_behind() -> set[Path]:
    for folder in (SCRATCH, SHARED_MEMORY):
        folder.chmod(0o700)
    return {*SCRATCH.iterdir(), *SHARED_MEMORY.iterdir()}


def _fork(
    fork: Fork, descriptors: list[int], buffers: int, shared: memoryview, control: HostChannel
) -> int:
    socket, log = descriptors
    if fork.python and not fork.needs_new_python:
        for name in PRELOADED:
            importlib.import_module(name)
    gc.freeze()  # or the child's collector would touch, and so copy, every page
    if pid := os.fork():
        os.close(socket)
        os.close(log)
        return pid
    try:
        control.socket.close()
        _libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        begin_job(socket, buffers, shared, fork)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait(job: int, control: HostChannel) -> int:
    """Reaps orphans until the job's process ends or the host says Stop, and then ends the rest."""
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    status = None
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, code = os.waitpid(-1, os.WNOHANG if status is None else 0)
            if pid == job and status is None:
                status = os.waitstatus_to_exitcode(code)
                kill_all_others()
            elif not pid and woken in select.select([woken, control.socket.fileno()], [], [])[0]:
                os.read(woken, 4096)
            elif not pid:
                control.receive(Stop)
                kill_all_others()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    os.close(woken)
    os.close(waker)
    return status or 0


main(HostChannel(int(sys.argv[1])), int(sys.argv[2]))
