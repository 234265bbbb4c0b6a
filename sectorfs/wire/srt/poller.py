"""Wakes trio tasks when SRT sockets are ready. They are not descriptors, so trio cannot watch."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import trio

from sectorfs.base.backoff import Backoff
from sectorfs.wire.srt.library import (
    ALLOW_EMPTY_POLL,
    WOULD_BLOCK,
    PollEvent,
    Readiness,
    SrtError,
    call,
)

EVENTS_AT_ONCE = 64
FIRST_RECHECK = 0.02
SLOWEST_RECHECK = 0.5

Result = TypeVar("Result")


class Socket:
    """A non-blocking SRT socket on which trio tasks can wait."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.closed = False
        self._token = trio.lowlevel.current_trio_token()
        self._changed = {Readiness.READ: trio.Event(), Readiness.WRITE: trio.Event()}
        _poller().add(handle, self)

    async def when_ready(self, direction: Readiness, attempt: Callable[[], Result]) -> Result:
        """Repeats `attempt` for as long as it would block."""
        rechecks = Backoff(FIRST_RECHECK, SLOWEST_RECHECK, factor=2)
        while True:
            try:
                return attempt()
            except SrtError as error:
                if error.code not in WOULD_BLOCK:
                    raise
            self._changed[direction] = trio.Event()
            # libsrt clears readiness apart from the check that found none, and can lose an edge.
            with trio.move_on_after(rechecks.next()):
                await self._changed[direction].wait()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            del _poller().sockets[self.handle]
            self.wake(Readiness.BROKEN)
            with contextlib.suppress(SrtError):  # libsrt may have reaped a broken socket
                call("close", self.handle)

    @contextlib.contextmanager
    def as_trio_errors(self) -> Iterator[None]:
        try:
            if self.closed:
                raise trio.ClosedResourceError
            yield
        except SrtError as error:
            raise (trio.ClosedResourceError if self.closed else trio.BrokenResourceError) from error

    def wake_from_thread(self, ready: int) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.wake, ready)

    def wake(self, ready: int) -> None:
        for direction, changed in self._changed.items():
            if ready & (direction | Readiness.BROKEN):
                changed.set()


class _Poller:
    """The process's one thread in libsrt's epoll, which wakes the sockets' tasks."""

    def __init__(self) -> None:
        self.sockets: dict[int, Socket] = {}
        self._poll = call("epoll_create")
        call("epoll_set", self._poll, ALLOW_EMPTY_POLL)
        threading.Thread(target=self._run, name="srt-poller", daemon=True).start()

    def add(self, handle: int, socket: Socket) -> None:
        self.sockets[handle] = socket
        wanted = Readiness.READ | Readiness.WRITE | Readiness.BROKEN | Readiness.ON_EDGES
        call("epoll_add_usock", self._poll, handle, ctypes.c_uint(wanted))

    def _run(self) -> None:
        events = (PollEvent * EVENTS_AT_ONCE)()
        while True:
            count = call("epoll_uwait", self._poll, events, EVENTS_AT_ONCE, -1)
            for event in events[:count]:
                if socket := self.sockets.get(event.socket):
                    socket.wake_from_thread(event.ready)


_poller = functools.cache(_Poller)
