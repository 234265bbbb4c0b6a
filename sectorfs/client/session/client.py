"""Calls to the master that survive lost connections, and apply once."""

import contextlib
import errno
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import msgspec
import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.masters import MasterFinder
from sectorfs.auth.renewal import keep_renewed, renew_if_due
from sectorfs.base.backoff import Backoff
from sectorfs.base.config import ClientConfig
from sectorfs.base.tasks import open_background
from sectorfs.client.session.closes import CloseQueue
from sectorfs.client.session.grants import GrantPool
from sectorfs.client.session.process import describe_process
from sectorfs.client.session.session import ClientSession
from sectorfs.client.session.use import UseReporter
from sectorfs.dataplane.extents import ExtentIO, open_extent_io
from sectorfs.errors import Fenced, SectorError, Unreachable
from sectorfs.protocol.changes import BatchApplied
from sectorfs.protocol.clients import ReportUse
from sectorfs.protocol.files import Abandon, Close, Create, Open, Opened
from sectorfs.protocol.sessions import EndSession, Handle, Mutation, OpenSession, SessionInfo
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.rpc import Routes
from sectorfs.wire.tls import Credentials

FOREVER = math.inf
_NO_DEADLINE = contextlib.nullcontext()


class Client:
    """A connection to the cluster: `call` reaches the master, and `extents` the slaves."""

    def __init__(
        self, config: ClientConfig, session: ClientSession, extents: ExtentIO, nursery: trio.Nursery
    ) -> None:
        self.config = config
        self.session = session
        self.extents = extents
        self.grants = GrantPool(self.call, session, nursery)
        self.closes = CloseQueue(self.call, session, nursery)
        self.use = UseReporter(extents)
        self.last_answered = -math.inf  # when the latest request that got an answer was sent
        # Runs before each request, to send deferred changes that must reach the master first.
        self.before_request: Callable[[Request[Any]], Awaitable[None]] | None = None
        self._nursery = nursery
        self._serials = itertools.count(1)
        self._unsettled: dict[
            int, Mutation[Any]
        ] = {}  # by serial, those that await a reply, oldest first
        extents.use_master(self.call)

    @property
    def welcome(self) -> SessionInfo:
        if self.session.welcome is None:
            raise Unreachable("there is no session with a master")
        return self.session.welcome

    async def call(self, request: Request[Reply], *, seconds: float | None = None) -> Reply:
        """Tries for `seconds`, by default the configured deadline, then raises EIO.

        Raises Fenced if the request rests on a session that has ended.
        """
        seconds = self.config.deadline if seconds is None else seconds
        failures: list[str] = []
        with trio.move_on_after(seconds) if seconds < FOREVER else _NO_DEADLINE:
            if self.before_request:
                await self.before_request(request)
            if isinstance(request, Mutation):
                return cast(Reply, await self._send_mutation(request, failures))
            return await self._send_until_answered(request, failures)
        if self.session.connection is None:
            failures.append(str(self.session.trouble))
        why = failures[-1] if failures else "the master did not answer"
        raise SectorError(errno.EIO, f"gave up after {seconds:.0f} s: {why}")

    def holds(self, handle: Handle) -> bool:
        return self.session.holds(handle)

    def inodes_being_changed(self) -> set[int]:
        """The inodes that are named by the changes and opens that still await their replies."""
        return {inode_of(request) for request in self._unsettled.values()}

    async def _send_mutation(self, request: Mutation[Reply], failures: list[str]) -> Reply:
        serial = next(self._serials)
        self._unsettled[serial] = request
        request = msgspec.structs.replace(
            request, serial=serial, settled=next(iter(self._unsettled))
        )
        try:
            reply = await self._send_until_answered(request, failures)
        except (SectorError, trio.Cancelled) as error:
            refused = isinstance(error, SectorError) and error.errno != errno.EIO
            if isinstance(request, Open | Create) and not refused:
                self._nursery.start_soon(self._abandon, serial)
            raise
        finally:
            del self._unsettled[serial]
            if isinstance(request, Close):
                self.session.forget(request.handle)
        for opened in reply.opened if isinstance(reply, BatchApplied) else [reply]:
            if isinstance(opened, Opened):
                self.session.handles[opened.handle.number] = opened.handle
        return reply

    async def _send_until_answered(self, request: Request[Reply], failures: list[str]) -> Reply:
        first_sent_in: SessionInfo | None = None
        backoff = Backoff()
        while True:
            connection = self.session.connection or await self.session.connected()
            first_sent_in = first_sent_in or self.session.welcome
            if isinstance(request, Mutation) and first_sent_in is not self.session.welcome:
                raise Fenced("the session ended while a change was under way")
            if (handle := getattr(request, "handle", None)) and not self.holds(handle):
                raise Fenced("the file is no longer open: its session has ended")
            sent = trio.current_time()
            self.use.requests += 1
            try:
                reply = await connection.call(request)
            except Unreachable as error:
                failures[:] = [str(error)]
            except SectorError:
                self.last_answered = sent
                raise
            else:
                self.last_answered = sent
                return reply
            await trio.sleep(backoff.next())

    async def _abandon(self, serial: int) -> None:
        with contextlib.suppress(SectorError):  # the next connection does not reassert it
            await self.call(Abandon(serial))


def inode_of(request: Request[Any]) -> int:
    """The inode that a request names by its number or by a handle, or else 0."""
    handle: Handle | None = getattr(request, "handle", None)
    return handle.ino if handle else getattr(request, "ino", 0)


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
    process = describe_process(is_mount=bool(mount_point))
    opening = OpenSession(caches=caches, mount_point=mount_point, process=process)
    routes = routes or Routes()
    addresses = AddressBook.of(config)
    masters = MasterFinder(credentials, addresses)
    session = ClientSession(masters, routes, opening)
    async with open_background() as nursery, open_extent_io(credentials) as extents:
        if config.security:
            with contextlib.suppress(OSError):  # keep_renewed tries again, and reports
                await renew_if_due(credentials, addresses)
            nursery.start_soon(keep_renewed, credentials, addresses)
        nursery.start_soon(masters.follow)
        nursery.start_soon(session.run)
        with trio.move_on_after(patience):
            await session.connected()
        if session.connection is None:
            raise Unreachable(f"{session.trouble}. Is the cluster running?")
        client = Client(config, session, extents, nursery)
        routes.add(ReportUse, client.use.report)
        try:
            yield client
        finally:
            await _end(session)


async def _end(session: ClientSession) -> None:
    """Frees the session's leases and locks now, not when it times out."""
    with trio.move_on_after(2, shield=True), contextlib.suppress(SectorError):
        if session.connection is not None:
            await session.connection.call(EndSession())
