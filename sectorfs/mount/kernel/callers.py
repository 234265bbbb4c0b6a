"""What FUSE does not say about the process behind a request, read from /proc."""

import contextlib
import functools
import io
import os
import re
import signal
import time

import pyfuse3
from msgspec.structs import replace

from sectorfs.protocol.sessions import Caller

# The numbers of open, openat and openat2. None is that of a rename in a 32-bit program.
_OPEN_CALLS = {"x86_64": (b"2", b"257", b"437"), "aarch64": (b"56", b"437")}.get(
    os.uname().machine, ()
)

KEPT_IO_FILES = 32

_io_files: dict[int, io.FileIO] = {}  # by pid


def caller_of(context: pyfuse3.RequestContext) -> Caller:
    # The clock is part of the key, so that a change of groups is seen within a second.
    return _caller(context.uid, context.gid, context.pid, int(time.monotonic()))


def caller_with(uid: int, gid: int, pid: int) -> Caller:
    """Like `caller_of`, for a request that comes through the hooks."""
    return _caller(uid, gid, pid, int(time.monotonic()))


def writer_of(context: pyfuse3.RequestContext, umask: int | None = None) -> Caller:
    """Like `caller_of`, with the umask. It is for a request that may submit a spec, since the job's
    output follows the writer's umask.

    FUSE gives the umask only when a name is made. It is not cached, since a shell may change it.
    """
    if umask is None:
        umask = next((int(mask, 8) for mask in _status(context.pid, b"Umask:")), None)
    return replace(caller_of(context), umask=umask)


def is_being_killed(pid: int) -> bool:
    """Whether the thread has SIGKILL pending. It cannot die until its request has a reply."""
    return any(int(mask, 16) >> signal.SIGKILL - 1 & 1 for mask in _status(pid, b"SigPnd:"))


def program_of(pid: int) -> bytes:
    """The thread's name, which is its program's unless it has chosen another."""
    return _read(f"{pid}/comm").rstrip(b"\n")


def state_of(pid: int) -> bytes:
    """R if the thread is runnable, D if it waits for a lock, and empty if it cannot be seen."""
    return b"".join(_status(pid, b"State:")[:1])


def runtime_of(pid: int) -> int:
    """Returns how many nanoseconds the thread has run on a processor."""
    return int(b"".join(_read(f"{pid}/schedstat").split()[:1]) or 0)


def writes_of(pid: int) -> int | None:
    """How many calls of `write` and its like the thread has finished."""
    return _count_writes(_read(f"{pid}/task/{pid}/io"))


def writes_of_caller(pid: int) -> int | None:
    """`writes_of` for a thread that waits for us. Its file is kept open for its next call."""
    with contextlib.suppress(OSError, KeyError):  # the pid is new, or now another thread's
        return _count_writes(os.pread(_io_files[pid].fileno(), 512, 0))
    if pid in _io_files or len(_io_files) >= KEPT_IO_FILES:
        _io_files.pop(pid if pid in _io_files else next(iter(_io_files))).close()
    with contextlib.suppress(OSError):
        _io_files[pid] = io.FileIO(f"/proc/{pid}/task/{pid}/io")
    return writes_of(pid)


def is_io_worker(pid: int) -> bool:
    """Whether it is one of io_uring's threads, whose writes are not counted."""
    return _read(f"{pid}/comm").startswith(b"iou-")


def is_opening(pid: int) -> bool | None:
    """Whether the thread is seen to wait in `open`. None if it has yet to fall asleep."""
    call = _read(f"{pid}/task/{pid}/syscall").partition(b" ")[0].strip()
    return None if call == b"running" else call in _OPEN_CALLS


def process_of(pid: int) -> int:
    return int(b"".join(_status(pid, b"Tgid:")) or 0)


def ancestry(pid: int) -> list[int]:
    """The thread's process, its parent, and so on."""
    line: list[int] = []
    pid = process_of(pid)
    while pid and pid not in line:
        line.append(pid)
        pid = int(b"".join(_status(pid, b"PPid:")) or 0)
    return line


def open_inodes(pid: int, device: str) -> set[int]:
    """Returns the inodes that the process has open in the file system on `device`, without asking
    that file system. It may block."""
    mounts = (line.split() for line in _read(f"{pid}/mountinfo").splitlines())
    ours = {fields[0] for fields in mounts if fields[2].decode() == device}
    inos = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fdinfo"):
            found = re.search(rb"mnt_id:\t(\d+)\nino:\t(\d+)", _read(f"{pid}/fdinfo/{descriptor}"))
            if found and found[1] in ours:
                inos.add(int(found[2]))
    return inos


def mapped_for_writing(pid: int, device: str) -> dict[int, bytes]:
    """The paths of the process's shared, writable mappings on `device`, by inode. It may block."""
    # A process without code is in execve. Its maps cannot be read until we have closed its files.
    if _status(pid, b"VmExe:")[:1] == [b"0"]:
        return {}
    numbers = b"%02x:%02x" % tuple(map(int, device.split(":")))
    mappings = re.findall(rb"w.s \w+ %s (\d+) +(.*)" % numbers, _read(f"{pid}/maps"))
    return {int(ino): path for ino, path in mappings}


@functools.lru_cache(1024)
def _caller(uid: int, gid: int, pid: int, second: int) -> Caller:
    return Caller(uid, gid, tuple(map(int, _status(pid, b"Groups:"))))


def _count_writes(counters: bytes) -> int | None:
    count = counters.partition(b"syscw: ")[2].partition(b"\n")[0]
    return int(count) if count else None


def _read(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # the kernel's own request, or a process of another PID namespace
        return b""


def _status(pid: int, field: bytes) -> list[bytes]:
    return _read(f"{pid}/status").partition(b"\n" + field)[2].partition(b"\n")[0].split()
