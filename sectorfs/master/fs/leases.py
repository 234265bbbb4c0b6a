"""Granting, storing and recalling the leases on files. Their states are in lease_table.py."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from sectorfs.base.events import KeyedEvents
from sectorfs.errors import Fenced
from sectorfs.master.fs.lease_table import HeldLease, LeaseTable, RecallStep
from sectorfs.master.meta.changes import InodeErased, LeaseRevoked, SessionEnded
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.files import RecallLease, ReleaseLease

log = logging.getLogger(__name__)

DELETE_DELAY = 0.25
_DELETE = "DELETE FROM leases WHERE ino = ?"


class LeaseManager:
    """Carries out what the lease table decides, and makes requests wait for a lease."""

    def __init__(
        self, store: Store, sessions: Sessions, timeout: float, nursery: trio.Nursery
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._nursery = nursery
        self._signals = KeyedEvents()
        self._table = LeaseTable(timeout)
        self._ended: set[int] = set()  # inodes whose stored lease may be out of date
        for ino, holder, fence in store.rows("SELECT ino, session, fence FROM leases"):
            self._table.held[ino] = HeldLease(holder, fence)
        store.changes.subscribe(InodeErased, self._inode_erased)
        store.changes.subscribe(SessionEnded, self._session_ended)

    def require_turn(self, session: SessionState, ino: int) -> None:
        """Makes the request wait until no other session is buffering writes to the file."""
        if not self._table.may_write(ino, session.id):
            raise MustWait(self._turn(session, ino))

    def is_own(self, session: SessionState, ino: int) -> bool:
        return bool(self._table.fence_of(ino, session.id))

    def is_held_by_another(self, session: SessionState, ino: int) -> bool:
        return ino in self._table.held and self._table.held[ino].holder != session.id

    def of_session(self, session: bytes) -> list[int]:
        """The files whose leases it holds."""
        return [ino for ino, held in self._table.held.items() if held.holder == session]

    def take(self, session: SessionState, ino: int) -> int:
        """Gives the session the lease, after waiting if need be, and returns its fence."""
        self.require_turn(session, ino)
        if fence := self._table.fence_of(ino, session.id):
            return fence
        fence = self._store.next_id("fence")
        self._store.write(
            "INSERT INTO leases VALUES (?, ?, ?) "
            "ON CONFLICT (ino) DO UPDATE SET session = excluded.session, fence = excluded.fence",
            ino,
            session.id,
            fence,
        )
        self._table.held[ino] = HeldLease(session.id, fence)
        self._store.on_rollback(lambda: self._table.held.pop(ino))
        return fence

    def use(self, session: SessionState, ino: int, fence: int) -> None:
        if self._table.fence_of(ino, session.id) != fence:
            raise Fenced("the lease on the file has ended, so the writes under it are lost")
        self._table.committed(ino, trio.current_time())

    def release(self, request: ReleaseLease, session: SessionState) -> None:
        if request.if_closed and self._sessions.handles.writers(session, request.ino):
            return
        if self._table.fence_of(request.ino, session.id) == request.fence:
            self._end(request.ino)

    def give_up(self, session: SessionState, ino: int) -> None:
        """Ends the session's lease, if it has one.

        The row is deleted a moment later, so that closing a file needs no commit. If the master
        stops before then, the next one recalls the lease like any other.
        """
        if self.is_own(session, ino):
            self._free(ino)
            if not self._ended:
                self._nursery.start_soon(self._delete_ended_soon)
            self._ended.add(ino)

    def _inode_erased(self, change: InodeErased) -> None:
        if change.inode.ino in self._table.held:
            self._end(change.inode.ino)

    async def _delete_ended_soon(self) -> None:
        await trio.sleep(DELETE_DELAY)
        self._delete_ended()

    def _delete_ended(self) -> None:
        with self._store.transaction():
            for ino in self._ended - self._table.held.keys():
                self._store.write(_DELETE, ino)
        self._ended.clear()

    def _end(self, ino: int) -> None:
        self._store.write(_DELETE, ino)
        self._free(ino)

    def _free(self, ino: int) -> None:
        held = self._table.held.pop(ino)
        self._store.on_rollback(lambda: self._table.held.setdefault(ino, held))
        self._signals.fire(ino)

    def _revoke(self, ino: int) -> None:
        with self._store.transaction():
            self._end(ino)
            self._store.emit(LeaseRevoked(ino))

    def _session_ended(self, change: SessionEnded) -> None:
        self._delete_ended()  # no row may outlast its session
        for ino in self.of_session(change.session):
            self._revoke(ino)

    @asynccontextmanager
    async def _turn(self, session: SessionState, ino: int) -> AsyncIterator[None]:
        self._table.join_queue(ino, session.id)
        try:
            while not self._table.may_write(ino, session.id):
                with trio.move_on_at(self._recall_file(ino)):
                    await self._signals.wait(ino)
            yield
        finally:
            self._table.leave_queue(ino, session.id)
            self._signals.fire(ino)

    def _recall_file(self, ino: int) -> float:
        if not (held := self._table.held.get(ino)):
            return math.inf  # it is another waiter's turn
        step, again_at = self._table.next_recall_step(ino, trio.current_time())
        holder = self._sessions.by_id[held.holder]
        if step is RecallStep.RECALL:
            self._nursery.start_soon(self._sessions.notify, holder, RecallLease(ino, held.fence))
        elif step is RecallStep.REVOKE:
            log.warning("%s did not give back its lease on inode %d", holder.identity, ino)
            self._revoke(ino)
        return again_at
