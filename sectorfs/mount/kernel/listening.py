"""How pyfuse3's workers wait for the kernel.

Left to themselves they go through the scheduler three times for each request, which costs more than
most handlers. But a program's next request tends to come within microseconds of an answer. So a
worker that has answered one lingers for the next, and only then joins those that wait.
"""

import contextlib
import select
import time
from types import SimpleNamespace

import pyfuse3
import trio

LINGER_SECONDS = 0.00005
SELECT_LIMIT = 1024  # of descriptors; poll has none, but waits in whole milliseconds
TURN_SECONDS = 0.001  # of requests on end, before other tasks get to run


class _Listener:
    def __init__(self) -> None:
        self.device: int | None = None
        self._waiting = trio.Lock()  # trio lets only one task wait for a descriptor
        self._turn_ends = 0.0

    async def wait_readable(self, device: int) -> None:
        self.device = device
        may_linger = time.monotonic() < self._turn_ends and device < SELECT_LIMIT
        if may_linger and select.select([device], [], [], LINGER_SECONDS)[0]:
            return
        self._turn_ends = 0.0
        async with self._waiting:
            await trio.lowlevel.wait_readable(device)
        self._turn_ends = time.monotonic() + TURN_SECONDS


_listener = _Listener()  # a process has one mount


def has_request() -> bool:
    """Whether the kernel has one that no worker has read yet."""
    requests = select.poll()
    if _listener.device is not None:
        requests.register(_listener.device, select.POLLIN)
    return bool(requests.poll(0))


def listen_eagerly() -> None:
    """pyfuse3 takes its event loop from this attribute, so that asyncio can stand in for trio."""
    lowlevel = vars(trio.lowlevel) | {"wait_readable": _listener.wait_readable}
    changed = {"Lock": contextlib.nullcontext, "lowlevel": SimpleNamespace(**lowlevel)}
    pyfuse3.trio = SimpleNamespace(**vars(trio) | changed)  # type: ignore[attr-defined]
