"""The path of every request in a session, from the wire to its reply.

A handler is synchronous and runs in one transaction. A mutation's reply is stored in that same
transaction, and a retry gets the stored reply, so no retry or race applies a mutation twice.
The master sends no reply, not even an error, before the state that it describes is durable.
A lookup of what is durable already does not wait for the commits of other requests.

A task and its turns of the event loop cost more than most handlers. So a request is answered as it
is read, unless it has something to wait for.

A session whose handler has run for long lets the other sessions go first, so that one client's bulk
work delays another's request by about one handler.
"""

import contextlib
import errno
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import msgspec
import trio

from sectorfs.errors import SectorError, Unreachable, error_from_wire
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.invalidation import Invalidation, Invalidator
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.changes import ApplyBatch, BatchApplied, LoggedOpen, LoggedRelease
from sectorfs.protocol.extents import CloseGrant
from sectorfs.protocol.files import Abandon, Close, CloseMany, Open, Opened, ReleaseLease, SetLock
from sectorfs.protocol.groups import GetAccountIds
from sectorfs.protocol.namespace import GetAttr, Lookup, ReadLink, Resolve
from sectorfs.protocol.security import WatchRevoked
from sectorfs.protocol.sessions import EndSession, Mutation, OpenSession, Reassert
from sectorfs.wire.framing import unpack
from sectorfs.wire.identity import Peer
from sectorfs.wire.messages import Request, reply_type, wire_name
from sectorfs.wire.rpc import Answered, AnyRequest, Connection, Outcome, Routes

MAX_UNSETTLED = 1 << 20  # bounds the replies that are stored for one session
MAX_SERIAL = 1 << 62
LONG_HANDLER_SECONDS = 0.002
IDLE_SECONDS = 0.25  # without a request from any other session
ROUNDS_GIVEN_WAY = 4  # of the event loop: enough to read, handle and answer a waiting request

# Their replies show only inodes and entries, whose changes the store follows one by one.
_LOOKUPS = frozenset({GetAttr, Lookup, ReadLink, Resolve})

Handler = Callable[[Any, SessionState], object]


class MustWait(Exception):
    """Raised by a handler that cannot go on yet, for a lease or a lock.

    Its transaction is rolled back. The dispatcher enters `turn`, which waits, and then runs the
    handler again from the start.
    """

    def __init__(self, turn: contextlib.AbstractAsyncContextManager[None]) -> None:
        self.turn = turn


def _is_a_change(request: Request[Any]) -> bool:
    """Whether a read-only master refuses it. Readers, and writers that give up, may go on."""
    if isinstance(request, Open):
        return request.write or request.truncate
    if isinstance(request, ApplyBatch):
        return not all(isinstance(each, LoggedOpen | LoggedRelease) for each in request.changes)
    harmless = (Abandon, Close, CloseGrant, CloseMany, ReleaseLease, SetLock)
    return isinstance(request, Mutation) and not isinstance(request, harmless)


async def _give_way(session: SessionState) -> None:
    """The session's requests pass one in each round, and the first only after a few rounds."""
    async with session.queue:
        if session.ran_long:
            for _ in range(ROUNDS_GIVEN_WAY):
                await trio.lowlevel.checkpoint()
            session.ran_long = False


async def _run_in_turn(
    handler: Callable[[Any, SessionState], Awaitable[object]],
    request: Request[Any],
    session: SessionState,
) -> object:
    async with contextlib.AsyncExitStack() as turns:
        while True:
            try:
                return await handler(request, session)
            except MustWait as waiting:
                turn = waiting.turn
            await turns.enter_async_context(turn)


class SessionDispatcher:
    """Runs the handlers of sessions' requests, and applies each mutation exactly once."""

    def __init__(
        self, store: Store, sessions: Sessions, invalidator: Invalidator, authority: Authority
    ) -> None:
        self.routes = Routes(self._audit_refusal)
        # Runs after a handler that has written, and may raise to undo it.
        self.check_change: Handler | None = None
        self._store = store
        self._sessions = sessions
        self._invalidator = invalidator
        self._authority = authority
        self._last_changer: SessionState | None = None
        self._last_caller: SessionState | None = None
        self._caller_since = 0.0  # no other session has made a request since then
        self.routes.add(OpenSession, sessions.open)
        self.routes.add(WatchRevoked, authority.watch_revoked)
        self.routes.add(GetAccountIds, authority.get_account_ids)
        self.add(Reassert, sessions.reassert)
        self.add(EndSession, sessions.end_own)

    def add(
        self,
        kind: type[AnyRequest],
        handler: Callable[[AnyRequest, SessionState], object],
        *,
        repeatable: bool = False,
    ) -> None:
        """Adds a handler. A `repeatable` mutation may be applied twice, so no reply is stored."""
        self.routes.add(kind, functools.partial(self._answer, handler, repeatable))

    def add_waiting(
        self,
        kind: type[AnyRequest],
        handler: Callable[[AnyRequest, SessionState], Awaitable[object]],
    ) -> None:
        """Adds an asynchronous handler. It has no transaction, so it must change nothing."""

        async def answer(request: AnyRequest, connection: Connection) -> object:
            session = self._sessions.of(connection)
            try:
                reply = await _run_in_turn(handler, request, session)
            except SectorError as error:
                if self._note_refusal(request, connection, error):
                    await self._store.synced()
                raise
            self._invalidator.note_reply(session, request, reply)
            await self._store.synced()
            return reply

        self.routes.add(kind, answer)

    def _audit_refusal(self, request: Request[Any], peer: Peer, error: SectorError) -> None:
        is_unasked = getattr(request, "unasked", False)
        if error.errno in (errno.EACCES, errno.EPERM) and not is_unasked:
            self._authority.audit_refusal(peer, f"{wire_name(type(request))}: {error}")

    def _answer(
        self, handler: Handler, repeatable: bool, request: Request[Any], connection: Connection
    ) -> Outcome:
        session = self._sessions.of(connection)
        if session is not self._last_caller:
            self._last_caller, self._caller_since = session, trio.current_time()
        if not (session.ran_long or session.queue.locked()):
            try:
                return self._attempt(handler, repeatable, request, connection)
            except MustWait:
                pass  # the task tries again, since the reason may have gone when it starts
        return self._answer_in_turn(handler, repeatable, request, connection)

    async def _answer_in_turn(
        self, handler: Handler, repeatable: bool, request: Request[Any], connection: Connection
    ) -> object:
        session = self._sessions.of(connection)
        if session.ran_long or session.queue.locked():
            await _give_way(session)
        try:
            async with contextlib.AsyncExitStack() as turns:
                while True:
                    try:
                        outcome = self._attempt(handler, repeatable, request, connection)
                        break
                    except MustWait as waiting:
                        turn = waiting.turn
                    await turns.enter_async_context(turn)
        except SectorError as error:  # the wait has failed
            outcome = self._refuse(request, connection, error)
        return outcome.reply if isinstance(outcome, Answered) else await outcome

    def _attempt(
        self, handler: Handler, repeatable: bool, request: Request[Any], connection: Connection
    ) -> Outcome:
        """Runs the handler, and notes what the client will know. Only waiting is left for later."""
        try:
            session = self._sessions.of(connection)
            if isinstance(request, Mutation) and (stored := self._admit(request, session)):
                return self._repeat(request, session, stored)
            if (refusal := self._store.refusal) and _is_a_change(request):
                raise error_from_wire(refusal.errno, str(refusal))
            reply, invalidations = self._apply(handler, request, session, repeatable)
        except SectorError as error:
            return self._refuse(request, connection, error)
        self._invalidator.note_reply(session, request, reply)
        if not isinstance(request, Mutation):
            if self._needs_sync(request) and not self._store.sync_at_once(may_commit=False):
                return self._when_synced(reply)
            return Answered(reply)
        # Other changes could share its commit, unless one client is making them one at a time.
        is_alone = session is self._last_changer and request.settled == request.serial
        self._last_changer = session
        is_unseen = not invalidations and self._invalidator.knows_all_caches()
        is_idle = trio.current_time() > self._caller_since + IDLE_SECONDS
        others_idle = is_idle and session is self._last_caller
        if is_unseen and self._store.sync_at_once(may_commit=is_alone, others_idle=others_idle):
            return Answered(reply)
        return self._when_synced(
            reply, functools.partial(self._invalidator.wait_for, invalidations)
        )

    async def _when_synced(
        self, reply: object, and_after: Callable[[], Awaitable[None]] | None = None
    ) -> object:
        await self._store.synced()
        if and_after:
            await and_after()
        return reply

    def _apply(
        self, handler: Handler, request: Request[Any], session: SessionState, repeatable: bool
    ) -> tuple[object, list[Invalidation]]:
        before, started = self._store.uncommitted, time.monotonic()
        self._store.depends_on = 0
        self._invalidator.begin_request(session)
        try:
            with self._store.transaction():
                reply = handler(request, session)
                wrote = self._store.uncommitted > before
                if wrote and self.check_change:
                    self.check_change(request, session)
                if wrote and not repeatable and isinstance(request, Mutation):
                    self._store_reply(session, request.serial, reply)
        finally:
            invalidations = self._invalidator.end_request()
            session.ran_long |= time.monotonic() - started > LONG_HANDLER_SECONDS
        return reply, invalidations

    def _needs_sync(self, request: Request[Any]) -> bool:
        """Whether the reply may show what is not durable. No await may follow the handler first."""
        if type(request) not in _LOOKUPS or self._store.depends_on > self._store.committed:
            return True
        self._store.check_still_held()
        return False

    def _store_reply(self, session: SessionState, serial: int, reply: object) -> None:
        packed = msgspec.msgpack.encode(reply)
        sql = "DELETE FROM replies WHERE session = ? AND serial < ?"
        self._store.write(sql, session.id, session.settled)
        self._store.write("INSERT INTO replies VALUES (?, ?, ?)", session.id, serial, packed)
        session.last_stored = max(session.last_stored, serial)

    def _admit(self, request: Mutation[Any], session: SessionState) -> bytes | None:
        """Checks the mutation's serial, and returns its stored reply if it has been applied."""
        if not 0 <= request.settled <= request.serial < MAX_SERIAL:
            raise SectorError(errno.EINVAL, "the request's serial is out of range")
        session.settled = max(session.settled, request.settled)
        if request.serial < session.settled:
            raise SectorError(errno.EALREADY, "the request is a late copy of one that is settled")
        if request.serial - session.settled > MAX_UNSETTLED:
            raise Unreachable("too many changes have followed one that is still unanswered")
        if request.serial > session.last_stored:
            return None
        sql = "SELECT reply FROM replies WHERE session = ? AND serial = ?"
        stored: bytes | None = self._store.value(sql, session.id, request.serial)
        return stored

    def _repeat(self, request: Mutation[Any], session: SessionState, stored: bytes) -> Outcome:
        reply = unpack(stored, reply_type(type(request)))
        for opened in reply.opened if isinstance(reply, BatchApplied) else [reply]:
            if isinstance(opened, Opened):  # the client could not reassert a handle it never got
                self._sessions.restore_handle(session, opened.handle)
        self._invalidator.note_reply(session, request, reply)
        return self._when_synced(reply, self._invalidator.wait_for_all)

    def _refuse(
        self, request: Request[Any], connection: Connection, error: SectorError
    ) -> Awaitable[NoReturn]:
        async def refuse(needs_sync: bool) -> NoReturn:
            if needs_sync:
                await self._store.synced()
            raise error

        return refuse(self._note_refusal(request, connection, error))

    def _note_refusal(
        self, request: Request[Any], connection: Connection, error: SectorError
    ) -> bool:
        """Returns whether the error may show what is not durable."""
        if error.errno in (errno.ENOENT, errno.ENODATA):  # clients cache these too
            self._invalidator.note_reply(self._sessions.of(connection), request, None)
        return error.errno != errno.ENOENT or self._needs_sync(request)
