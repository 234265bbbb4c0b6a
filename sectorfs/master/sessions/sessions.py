"""Opening, resuming and ending sessions.

Sessions are stored and handles are not: a client names its handles again when it resumes. Until
every stored session has done so or expired, any inode may be open somewhere.
"""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

import trio
from msgspec.structs import replace

from sectorfs.errors import Evicted, Fenced, SectorError, Unreachable
from sectorfs.master.meta.changes import (
    HandleReturning,
    SecurityPolicyChanged,
    SessionEnded,
    SessionResumed,
    WriteEnded,
)
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.session import ClientRecord, Handles, SessionState
from sectorfs.protocol.sessions import EndSession, Handle, OpenSession, Reassert, SessionInfo
from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.messages import Request
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import require_role

log = logging.getLogger(__name__)

USER_ROLES = (Role.ADMIN, Role.HOST, Role.ACCOUNT, Role.SPHERED)
MAX_SESSIONS_EACH = 4096  # of one host or account
MAX_MOUNT_POINT = 512
MAX_WORD = 64  # of what a client says of its process
REMEMBERED_EVICTIONS = 1024
TICK = 0.25
CALL_SECONDS = 10.0


class Sessions:
    """The table of sessions. It ends those whose client stays away or is no longer admitted."""

    def __init__(
        self, store: Store, authority: Authority, timeout: float, location: Callable[[str], str]
    ) -> None:
        self.handles = Handles()
        self.by_id = {
            id_: SessionState(id_, identity, bool(caches), unpack(packed or pack({}), ClientRecord))
            for id_, identity, caches, packed in store.rows(
                "SELECT id, identity, caches, client FROM sessions"
            )
        }
        self._store = store
        self._authority = authority
        self._timeout = timeout
        self._location = location
        self._by_connection: dict[Connection, SessionState] = {}
        self._awaited = set(self.by_id.values())
        for id_, last in store.rows("SELECT session, MAX(serial) FROM replies GROUP BY session"):
            self.by_id[id_].last_stored = last
        store.changes.subscribe(SecurityPolicyChanged, self._end_unadmitted)

    @property
    def recovering(self) -> bool:
        """Whether some session from before this master started has yet to name its handles."""
        return bool(self._awaited)

    def of(self, connection: Connection) -> SessionState:
        if session := self._by_connection.get(connection):
            return session
        raise Unreachable("this connection has no session")

    async def open(self, request: OpenSession, connection: Connection) -> SessionInfo:
        peer = connection.peer
        require_role(peer, Role.SPE, *USER_ROLES)
        if connection in self._by_connection:
            raise SectorError(errno.EINVAL, "this connection already has a session")
        identity = self._authority.identity(peer)
        account = self._authority.account(peer)
        if not request.resume:
            session = self._start(identity, request.caches, _record(request, peer, time.time()))
        elif (known := self.by_id.get(request.resume)) and known.identity == identity:
            session = known
            self._update(session, _record(request, peer, session.record.started))
        else:
            await self._store.synced()
            if self._store.row("SELECT 1 FROM evictions WHERE session = ?", request.resume):
                raise Evicted(
                    "an admin has evicted this client: its locks and unsaved writes are lost"
                )
            raise Fenced("the session has ended, and its locks and unsaved writes with it")
        self._disconnect(session, "the session has moved to another connection")
        session.peer, session.connection, session.absent_for = peer, connection, 0.0
        session.mount_point = request.mount_point[:MAX_MOUNT_POINT]
        session.reasserted.clear()
        self._by_connection[connection] = session
        await self._store.synced()
        cluster = self._authority.policy.cluster
        return SessionInfo(session.id, cluster, self._timeout, self._location(peer.host), account)

    def reassert(self, request: Reassert, session: SessionState) -> None:
        for handle in request.handles:
            self.restore_handle(session, handle)
            session.reasserted.add(handle.number)
        if request.last:
            for number in session.handles.keys() - session.reasserted:
                self.handles.remove(session, session.handles[number])
            session.reasserted.clear()
            self._awaited.discard(session)
            self._store.emit(SessionResumed(session.id))

    def restore_handle(self, session: SessionState, handle: Handle) -> None:
        self._authority.signer.check_handle(handle, session.id)
        self._store.emit(HandleReturning(handle.ino))
        self.handles.add(session, handle)

    def end_own(self, request: EndSession, session: SessionState) -> None:
        self._end(session)

    def evict(self, session: SessionState) -> None:
        """Ends a session at an admin's wish."""
        self._disconnect(session, "an admin has evicted it")
        session.is_evicted = True
        with self._store.transaction():
            number = 1 + (self._store.value("SELECT MAX(id) FROM evictions") or 0)
            self._store.write("INSERT INTO evictions VALUES (?, ?)", number, session.id)
            self._store.write("DELETE FROM evictions WHERE id <= ?", number - REMEMBERED_EVICTIONS)
            self._end(session)

    def seconds_left(self, session: SessionState) -> float:
        """Until a session without a connection ends."""
        return max(0.0, self._timeout - session.absent_for)

    def disconnected(self, connection: Connection) -> None:
        if session := self._by_connection.pop(connection, None):
            session.connection = None

    def _end_unadmitted(self, _: SecurityPolicyChanged) -> None:
        admitted = self._authority.is_admitted
        self._drop([s for s in self.by_id.values() if not admitted(s.identity)], "is not admitted")

    async def notify(self, session: SessionState, request: Request[None]) -> bool:
        """Sends a request to the session's client, and returns whether it answered."""
        with trio.move_on_after(CALL_SECONDS), contextlib.suppress(SectorError):
            await self._store.synced()
            if session.connection:
                await session.connection.call(request)
                return True
        return False

    async def expire(self) -> NoReturn:
        # Counting ticks keeps a master that was itself paused from blaming its clients.
        while True:
            await trio.sleep(TICK)
            absent = [session for session in self.by_id.values() if not session.connection]
            for session in absent:
                session.absent_for += TICK
            self._drop([s for s in absent if s.absent_for > self._timeout], "has not come back")

    def _start(self, identity: str, caches: bool, record: ClientRecord) -> SessionState:
        if sum(other.identity == identity for other in self.by_id.values()) >= MAX_SESSIONS_EACH:
            raise SectorError(errno.EMFILE, f"over the limit of {MAX_SESSIONS_EACH} sessions")
        session = SessionState(os.urandom(16), identity, caches, record)
        row = session.id, identity, int(caches), pack(record)
        self._store.write("INSERT INTO sessions VALUES (?, ?, ?, ?)", *row)
        self.by_id[session.id] = session
        return session

    def _update(self, session: SessionState, record: ClientRecord) -> None:
        if record != session.record:
            session.record = record
            sql = "UPDATE sessions SET client = ? WHERE id = ?"
            self._store.write(sql, pack(record), session.id)

    def _drop(self, sessions: Iterable[SessionState], why: str) -> None:
        for session in sessions:
            log.info(
                "ending the session %s of %s, which %s", session.client_id, session.identity, why
            )
            self._disconnect(session, f"{session.identity} {why}")
            self._end(session)

    def _disconnect(self, session: SessionState, why: str) -> None:
        if connection := session.connection:
            self.disconnected(connection)
            connection.close(why)

    def _end(self, session: SessionState) -> None:
        if session.connection:
            self.disconnected(session.connection)
        del self.by_id[session.id]
        self._awaited.discard(session)
        handles = list(session.handles.values())
        for handle in handles:
            self.handles.remove(session, handle)
        with self._store.transaction():
            self._store.emit(SessionEnded(session.id))
            for ino in {handle.ino for handle in handles if handle.writable}:
                self._store.emit(WriteEnded(ino, lost_writes=True))
            self._store.write("DELETE FROM replies WHERE session = ?", session.id)
            self._store.write("DELETE FROM sessions WHERE id = ?", session.id)


def _record(request: OpenSession, peer: Peer, started: float) -> ClientRecord:
    fields = ("host", "user", "program", "version")
    words = {name: getattr(request.process, name)[:MAX_WORD] for name in fields}
    mount_point = request.mount_point[:MAX_MOUNT_POINT]
    return ClientRecord(replace(request.process, **words), peer.host, mount_point, started)
