"""What FUSE does not say about the process behind a request, read from /proc."""

import functools
import signal
import time

import pyfuse3
from msgspec.structs import replace

from sectorfs.protocol.sessions import Caller


def caller_of(context: pyfuse3.RequestContext) -> Caller:
    # The clock is part of the key, so that a change of groups is seen within a second.
    return _caller(context.uid, context.gid, context.pid, int(time.monotonic()))


def writer_of(context: pyfuse3.RequestContext, umask: int | None = None) -> Caller:
    """For a request that may submit a spec, whose job's output follows the writer's umask.

    FUSE tells the umask only when a name is made. It is not cached, since a shell may change it.
    """
    if umask is None:
        umask = next((int(mask, 8) for mask in _status(context.pid, b"Umask:")), None)
    return replace(caller_of(context), umask=umask)


def is_being_killed(pid: int) -> bool:
    """A killed process cannot die before its request is answered."""
    return any(int(mask, 16) >> signal.SIGKILL - 1 & 1 for mask in _status(pid, b"SigPnd:"))


@functools.lru_cache(1024)
def _caller(uid: int, gid: int, pid: int, second: int) -> Caller:
    return Caller(uid, gid, tuple(map(int, _status(pid, b"Groups:"))))


def _status(pid: int, field: bytes) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/status", "rb") as lines:
            return next((line.split()[1:] for line in lines if line.startswith(field)), [])
    except OSError:  # the kernel's own request, or a process of another PID namespace
        return []
