"""Calls to the master that survive lost connections, and apply once."""

import contextlib
import errno
import itertools
import math
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import trio

from sectorfs.client.extents import ExtentIO, open_extent_io
from sectorfs.client.grants import Grants
from sectorfs.client.session import FIRST_RETRY, SLOWEST_RETRY, Session
from sectorfs.config import ClientConfig
from sectorfs.errors import Fenced, SectorError, Unreachable
from sectorfs.protocol.files import Abandon, Close, Create, Open, Opened
from sectorfs.protocol.sessions import EndSession, Mutation, OpenSession, Welcome
from sectorfs.security.renewal import keep_renewed, renew_if_due
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.rpc import Routes
from sectorfs.wire.tasks import open_background
from sectorfs.wire.tls import Credentials

FOREVER = math.inf


class Client:
    def __init__(
        self, config: ClientConfig, session: Session, extents: ExtentIO, nursery: trio.Nursery
    ) -> None:
        self.config = config
        self.session = session
        self.extents = extents
        self.grants = Grants(self, nursery)
        self._nursery = nursery
        self._serials = itertools.count(1)
        self._unsettled: dict[int, None] = {}  # serials in flight, oldest first
        extents.use_master(self.call)

    @property
    def welcome(self) -> Welcome:
        if self.session.welcome is None:
            raise Unreachable("there is no session with a master")
        return self.session.welcome

    async def call(self, request: Request[Reply], *, seconds: float | None = None) -> Reply:
        """Tries for `seconds`, by default the configured deadline, then raises EIO.

        Raises Fenced if the request rests on a session that has ended.
        """
        seconds = self.config.deadline if seconds is None else seconds
        serial = 0
        if isinstance(request, Mutation):
            serial = next(self._serials)
            self._unsettled[serial] = None
            settled = next(iter(self._unsettled))
            request = msgspec.structs.replace(request, serial=serial, settled=settled)
        try:
            reply = await self._deliver(request, seconds)
        except (SectorError, trio.Cancelled) as error:
            refused = isinstance(error, SectorError) and error.errno != errno.EIO
            if isinstance(request, Open | Create) and not refused:
                self._nursery.start_soon(self._abandon, serial)
            raise
        finally:
            self._unsettled.pop(serial, None)
            if isinstance(request, Close) and self._holds(request):
                del self.session.handles[request.handle.number]
        if isinstance(reply, Opened):
            self.session.handles[reply.handle.number] = reply.handle
        return reply

    async def _deliver(self, request: Request[Reply], seconds: float) -> Reply:
        first_sent_in: Welcome | None = None
        why = ""
        pause = FIRST_RETRY
        with trio.move_on_after(seconds):
            while True:
                connection = self.session.connection or await self.session.connected()
                first_sent_in = first_sent_in or self.session.welcome
                if isinstance(request, Mutation) and first_sent_in is not self.session.welcome:
                    raise Fenced("the session ended while a change was under way")
                if not self._holds(request):
                    raise Fenced("the file is no longer open: its session has ended")
                try:
                    return await connection.call(request)
                except Unreachable as error:
                    why = str(error)
                await trio.sleep(pause)
                pause = min(pause * 1.5, SLOWEST_RETRY)
        if self.session.connection is None:
            why = str(self.session.trouble)
        raise SectorError(
            errno.EIO, f"gave up after {seconds:.0f} s: {why or 'the master did not answer'}"
        )

    async def _abandon(self, serial: int) -> None:
        with contextlib.suppress(SectorError):  # the next connection does not reassert it
            await self.call(Abandon(serial))

    def _holds(self, request: Request[Any]) -> bool:
        handle = getattr(request, "handle", None)
        return handle is None or self.session.handles.get(handle.number) == handle


@contextlib.asynccontextmanager
async def open_client(
    config: ClientConfig,
    *,
    routes: Routes | None = None,
    caches: bool = False,
    mount_point: bytes = b"",
    patience: float = 10.0,
) -> AsyncIterator[Client]:
    """A client with a session. A daemon waits for the master with `patience=FOREVER`.

    `routes` answers the master's calls: RecallLease, and with `caches` Invalidate.
    """
    credentials = Credentials(config.credentials)
    opening = OpenSession(caches=caches, mount_point=mount_point)
    session = Session(config.masters, credentials, routes or Routes(), opening)
    async with open_background() as nursery, open_extent_io(credentials) as extents:
        if config.security:
            with contextlib.suppress(OSError):  # keep_renewed tries again, and reports
                await renew_if_due(credentials, config.security)
            nursery.start_soon(keep_renewed, credentials, config.security)
        nursery.start_soon(session.run)
        with trio.move_on_after(patience):
            await session.connected()
        if session.connection is None:
            raise Unreachable(f"{session.trouble}. Is the cluster running?")
        try:
            yield Client(config, session, extents, nursery)
        finally:
            await _end(session)


async def _end(session: Session) -> None:
    """Frees the session's leases and locks now, not when it times out."""
    with trio.move_on_after(2, shield=True), contextlib.suppress(SectorError):
        if session.connection is not None:
            await session.connection.call(EndSession())
