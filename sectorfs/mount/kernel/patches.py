"""Every change that the mount makes to pyfuse3 and libfuse. There are two.

**The hooks** in `_hooks.c` replace three functions of libfuse, to get the requests (locks,
fallocate, lseek, copy_file_range, ioctl) and the details of requests that pyfuse3 does not pass on,
and the two that libfuse does not know (`_new_requests.h`). The dynamic linker binds pyfuse3 to them
only if they are loaded first, so this module must be imported before pyfuse3 is.
`require_hooks` checks the outcome.

**The wait for the next request.** pyfuse3's workers go through trio's scheduler three times for
each request, which costs more than most handlers. But a program's next request tends to come
within microseconds of a reply. So a worker that has replied polls briefly for the next request, and
only then joins those that wait.

Both depend on pyfuse3's internals, so a release whose source nobody has checked is refused. Before
adding one to `KNOWN_PYFUSE3` and to pyproject.toml, check in its `internal.pxi` that:

- it calls `fuse_session_new` and `fuse_session_receive_buf`, and reads again after EINTR;
- one thread reads the requests, and starts each handler before it reads the next request;
- it calls `fuse_reply_attr` as soon as `getattr` has returned;
- it finds `Lock` and `lowlevel.wait_readable` through the module's attribute `trio`, and uses that
  lock only to let one worker wait at a time.

Of libfuse, the hooks use only the public interface, which its soname keeps stable.
"""

import contextlib
import ctypes
import errno
import select
import time
from types import SimpleNamespace

import trio

from sectorfs.errors import SectorError
from sectorfs.mount.kernel import _hooks as hooks

ctypes.CDLL(hooks.__file__, ctypes.RTLD_GLOBAL)  # an import alone keeps its symbols private

import pyfuse3  # noqa: E402

__all__ = ["KNOWN_PYFUSE3", "has_request", "hooks", "patch_pyfuse3", "require_hooks"]

KNOWN_PYFUSE3 = ("3.4", "3.5")

LINGER_SECONDS = 0.00005  # how long a worker polls for the next request
# After a quick request it first polls for as long without sleeping, since waking a processor costs
# as much as such a request. A slow one has moved much data, which keeps its caller busy too.
QUICK_SECONDS = 0.00015
TURN_SECONDS = 0.001  # how long requests may follow each other before other tasks get to run
MOST_ROUNDS = 4  # of the event loop, that the other tasks then get
SELECT_LIMIT = 1024  # of descriptors; poll has none, but waits in whole milliseconds


class _RequestWaiter:
    """Takes the place of trio's `wait_readable`, and of the lock that pyfuse3 holds around it."""

    def __init__(self) -> None:
        self.device: int | None = None
        self._waiting = trio.Lock()  # trio lets only one task wait for a descriptor
        self._turn_ends = 0.0
        self._latest_request = 0.0  # when it came
        self._is_yielding = False  # a worker is letting other tasks run, and will then poll again

    async def wait_readable(self, device: int) -> None:
        self.device, now = device, time.monotonic()
        is_quick = now < self._latest_request + QUICK_SECONDS
        if now >= self._turn_ends and not self._is_yielding:
            await self._let_others_run()
        if self._is_yielding or not _linger(device, is_quick):
            async with self._waiting:
                await trio.lowlevel.wait_readable(device)
                while self._is_yielding:  # which costs less than taking the request over
                    await trio.lowlevel.wait_readable(device)
            self._turn_ends = time.monotonic() + TURN_SECONDS
        self._latest_request = time.monotonic()

    async def _let_others_run(self) -> None:
        self._is_yielding = True
        try:
            for _ in range(MOST_ROUNDS):
                await trio.lowlevel.checkpoint()
                if not trio.lowlevel.current_statistics().tasks_runnable:
                    break
        finally:
            self._is_yielding, self._turn_ends = False, time.monotonic() + TURN_SECONDS


def _linger(device: int, spin: bool) -> bool:
    """Returns whether a request has come."""
    if device >= SELECT_LIMIT:
        return False
    devices, until = [device], time.monotonic() + LINGER_SECONDS
    while spin and time.monotonic() < until:
        if select.select(devices, (), (), 0)[0]:
            return True
    return bool(select.select(devices, (), (), LINGER_SECONDS)[0])


_waiter = _RequestWaiter()  # a process has one mount


def patch_pyfuse3() -> None:
    """Call it before `pyfuse3.init`. It refuses a release of pyfuse3 that it does not know."""
    if ".".join(pyfuse3.__version__.split(".")[:2]) not in KNOWN_PYFUSE3:
        known = " and ".join(KNOWN_PYFUSE3)
        raise SectorError(
            errno.ENOSYS,
            f"cannot mount with pyfuse3 {pyfuse3.__version__}: the mount depends on pyfuse3's "
            f"internals, and knows only those of {known}. "
            f"Run `pip install 'pyfuse3=={KNOWN_PYFUSE3[-1]}.*'`",
        )
    # pyfuse3 takes its event loop from this attribute, so that asyncio can replace trio.
    lowlevel = vars(trio.lowlevel) | {"wait_readable": _waiter.wait_readable}
    changed = {"Lock": contextlib.nullcontext, "lowlevel": SimpleNamespace(**lowlevel)}
    pyfuse3.trio = SimpleNamespace(**vars(trio) | changed)  # type: ignore[attr-defined]


def require_hooks() -> None:
    """Call it after `pyfuse3.init`. It unmounts if pyfuse3 made its session without the hooks."""
    if not hooks.is_attached():
        pyfuse3.close()
        raise SectorError(
            errno.ENOSYS,
            "the lock extension could not attach to pyfuse3, so locks would hold on this host "
            "alone: reinstall pyfuse3 and sector-sphere from source, against the same libfuse",
        )


def has_request() -> bool:
    """Whether the kernel has sent a request that no worker has read yet."""
    requests = select.poll()
    if _waiter.device is not None:
        requests.register(_waiter.device, select.POLLIN)
    return bool(requests.poll(0))
