"""Granting, storing and recalling leases."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from sectorfs.base.signals import Signals
from sectorfs.errors import Fenced
from sectorfs.master.fs.lease_table import REMINDERS, HeldLease, LeaseTable, RecallStep
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.files import RecallLease, ReleaseLease

log = logging.getLogger(__name__)

TIDY_SECONDS = 0.25
_DELETE = "DELETE FROM leases WHERE ino = ?"


class LeaseManager:
    def __init__(
        self, store: Store, sessions: Sessions, timeout: float, nursery: trio.Nursery
    ) -> None:
        self.on_revoked: list[Callable[[int], object]] = []  # each hears of the inode
        self._store = store
        self._sessions = sessions
        self._nursery = nursery
        self._signals = Signals()
        self._timeout = timeout
        self._table = LeaseTable(timeout)
        self._recalling: set[int] = set()  # folders
        self._ended: set[int] = set()  # inodes whose stored lease may be out of date
        for ino, holder, fence in store.rows("SELECT ino, session, fence FROM leases"):
            self._table.held[ino] = HeldLease(holder, fence)
        sessions.on_end.append(self._session_ended)

    def require_turn(self, session: SessionState, ino: int) -> None:
        """Has the request wait until no other session is buffering writes to the file."""
        if not self._table.may_write(ino, session.id):
            raise MustWait(self._turn(session, ino))

    def is_own(self, session: SessionState, ino: int) -> bool:
        return bool(self._table.fence_of(ino, session.id))

    def is_anothers(self, session: SessionState, ino: int) -> bool:
        return ino in self._table.held and self._table.held[ino].holder != session.id

    def require_names(self, session: SessionState, folder: int) -> None:
        """Has the request wait until no other session may have names to send for the folder."""
        if self.is_anothers(session, folder):
            raise MustWait(self._given_back(folder))

    def take(self, session: SessionState, ino: int) -> int:
        """Returns the lease's fence."""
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
        if self._table.fence_of(request.ino, session.id) == request.fence:
            self._end(request.ino)

    def give_up(self, session: SessionState, ino: int) -> None:
        """The row goes a moment later, so that closing a file needs no commit. If the master
        stops before then, the next one recalls the lease like any other."""
        if self.is_own(session, ino):
            self._free(ino)
            if not self._ended:
                self._nursery.start_soon(self._tidy_soon)
            self._ended.add(ino)

    def erased(self, ino: int) -> None:
        if ino in self._table.held:
            self._end(ino)

    async def _tidy_soon(self) -> None:
        await trio.sleep(TIDY_SECONDS)
        self._tidy()

    def _tidy(self) -> None:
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
            for notice in self.on_revoked:
                notice(ino)

    def _session_ended(self, session: SessionState) -> None:
        self._tidy()  # no row may outlast its session
        for ino in [ino for ino, held in self._table.held.items() if held.holder == session.id]:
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

    @asynccontextmanager
    async def _given_back(self, folder: int) -> AsyncIterator[None]:
        """Nobody queues, since a folder's lease is never given out again."""
        if folder not in self._recalling:
            self._recalling.add(folder)
            self._nursery.start_soon(self._recall_folder, folder)
        while folder in self._table.held:
            await self._signals.wait(folder)
        yield

    async def _recall_folder(self, folder: int) -> None:
        """A silent holder may have told a program that it made a file, so it keeps the lease as it
        would a lock: until its session ends. Only time in which it answers counts against it."""
        ignored_for, reminders = 0.0, 0
        while held := self._table.held.get(folder):
            holder = self._sessions.by_id[held.holder]
            if ignored_for >= self._timeout:
                log.warning("%s did not give back its lease on folder %d", holder.identity, folder)
                self._revoke(folder)
                break
            pause = REMINDERS.after(reminders)
            if await self._sessions.tell(holder, RecallLease(folder, held.fence)):
                ignored_for += pause
            await trio.sleep(pause)
            reminders += 1
        self._recalling.remove(folder)

    def _recall_file(self, ino: int) -> float:
        if not (held := self._table.held.get(ino)):
            return math.inf  # it is another waiter's turn
        step, again_at = self._table.next_recall_step(ino, trio.current_time())
        holder = self._sessions.by_id[held.holder]
        if step is RecallStep.RECALL:
            self._nursery.start_soon(self._sessions.tell, holder, RecallLease(ino, held.fence))
        elif step is RecallStep.REVOKE:
            log.warning("%s did not give back its lease on inode %d", holder.identity, ino)
            self._revoke(ino)
        return again_at
