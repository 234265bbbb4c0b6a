"""Keeping a session with whichever master is serving, across broken connections."""

import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio
from msgspec.structs import replace

from sectorfs.auth.masters import MasterFinder
from sectorfs.errors import Evicted, Fenced, SectorError, Unreachable
from sectorfs.protocol.sessions import Handle, OpenSession, Reassert, SessionInfo
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.rpc import Connection, Routes

log = logging.getLogger(__name__)

HANDLES_PER_PAGE = 4096


class CallMaster(Protocol):
    """`Client.call`, as the parts of a client see it."""

    async def __call__(self, request: Request[Reply], *, seconds: float | None = None) -> Reply: ...


class ClientSession:
    """Keeps this client connected to the serving master, and its session open.

    After a broken connection it resumes the session and lists its open handles again. If the
    master has ended the session, it calls `on_lost` and opens a new one.
    """

    def __init__(self, masters: MasterFinder, routes: Routes, opening: OpenSession) -> None:
        self.welcome: SessionInfo | None = None
        self.handles: dict[int, Handle] = {}
        # Each is called on every new connection, before other calls may use it.
        self.on_connected: list[Callable[[Connection], Awaitable[object]]] = []
        self.on_lost: list[Callable[[], object]] = []  # the session has ended; a new one follows
        self.is_evicted = False  # an admin has ended the session, and no new one has begun
        self.trouble: SectorError = Unreachable("not connected to a master")
        self.masters = masters
        self._routes = routes
        self._opening = opening
        self._connection: Connection | None = None
        self._changed = trio.Event()

    @property
    def connection(self) -> Connection | None:
        return self._connection if self._connection and self._connection.is_open else None

    def holds(self, handle: Handle) -> bool:
        """Whether the handle is open in the current session."""
        return self.handles.get(handle.number) == handle

    def forget(self, handle: Handle) -> None:
        if self.holds(handle):
            del self.handles[handle.number]

    async def connected(self) -> Connection:
        """Waits for a master, unless the last one to answer refused us."""
        while (connection := self.connection) is None:
            if not isinstance(self.trouble, Unreachable):
                raise SectorError(self.trouble.errno, str(self.trouble))
            await self._changed.wait()
        return connection

    async def run(self) -> None:
        await self.masters.keep_connected(self._routes, self._greet, self._use, self._note_failure)

    def _note_failure(self, error: SectorError) -> None:
        if self.connection is None:
            self.trouble = error
            self._announce_change()

    async def _greet(self, connection: Connection) -> None:
        await self._open_or_resume(connection)
        for prepare in self.on_connected:
            await prepare(connection)

    async def _use(self, connection: Connection, address: str) -> None:
        if self._connection is not None:
            log.info("connected again, to the master at %s", address)
        self._connection = connection
        self.trouble = Unreachable(f"lost the connection to the master at {address}")
        self._announce_change()
        await connection.closed.wait()

    async def _open_or_resume(self, connection: Connection) -> None:
        if self.welcome is not None:
            try:
                await connection.call(replace(self._opening, resume=self.welcome.session))
            except (Fenced, Evicted) as error:
                log.warning("starting a new session: %s", error)
                self.is_evicted = isinstance(error, Evicted)
                self.welcome = None
                self.handles.clear()
                for notice in self.on_lost:
                    notice()
            else:
                await self._reassert(connection)
                return
        self.welcome = await connection.call(self._opening)
        self.is_evicted = False

    async def _reassert(self, connection: Connection) -> None:
        handles = list(self.handles.values())
        for start in range(0, max(len(handles), 1), HANDLES_PER_PAGE):
            end = start + HANDLES_PER_PAGE
            await connection.call(Reassert(handles[start:end], last=end >= len(handles)))

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
