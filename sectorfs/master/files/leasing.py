"""Granting, storing and recalling leases."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from sectorfs.errors import Fenced
from sectorfs.master.files.leases import Held, LeaseTable, Step
from sectorfs.master.sessions.desk import MustWait
from sectorfs.master.sessions.session import Session
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.master.signals import Signals
from sectorfs.master.store.store import Store
from sectorfs.protocol.files import RecallLease, ReleaseLease
from sectorfs.protocol.filling import FOLDER_RECALL_SECONDS
from sectorfs.protocol.sessions import CACHE_SECONDS

log = logging.getLogger(__name__)

TIDY_SECONDS = 0.25
_DELETE = "DELETE FROM leases WHERE ino = ?"


class Leasing:
    def __init__(
        self, store: Store, sessions: Sessions, timeout: float, nursery: trio.Nursery
    ) -> None:
        self.on_revoked: list[Callable[[int], object]] = []  # each hears of the inode
        self._store = store
        self._sessions = sessions
        self._nursery = nursery
        self._signals = Signals()
        self._table = LeaseTable(timeout)
        self._ended: set[int] = set()  # inodes whose stored lease may be out of date
        for ino, holder, fence in store.rows("SELECT ino, session, fence FROM leases"):
            self._table.held[ino] = Held(holder, fence)
        sessions.on_end.append(self._session_ended)

    def require_turn(self, session: Session, ino: int) -> None:
        """Has the request wait until no other session is buffering writes to the file."""
        if not self._table.may_write(ino, session.id):
            raise MustWait(self._turn(session, ino))

    def is_own(self, session: Session, ino: int) -> bool:
        return bool(self._table.fence_of(ino, session.id))

    def is_anothers(self, session: Session, ino: int) -> bool:
        return ino in self._table.held and self._table.held[ino].holder != session.id

    def before_change(self, session: Session, folder: int) -> None:
        """Has the request wait until no other session may be making files in the folder."""
        if self.is_anothers(session, folder):
            holder = self._sessions.by_id[self._table.held[folder].holder]
            raise MustWait(self._taken_back(folder, FOLDER_RECALL_SECONDS - holder.absent_for))

    def before_look(self, session: Session, folder: int) -> None:
        """The same, but a holder that is cut off or frozen does not keep readers out."""
        if self.is_anothers(session, folder):
            held = self._table.held[folder]
            if self._sessions.by_id[held.holder].connection and not held.outwaited:
                raise MustWait(self._outwaited(folder))

    def take(self, session: Session, ino: int) -> int:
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
        self._table.held[ino] = Held(session.id, fence)
        self._store.on_rollback(lambda: self._table.held.pop(ino))
        return fence

    def use(self, session: Session, ino: int, fence: int) -> None:
        if self._table.fence_of(ino, session.id) != fence:
            raise Fenced("the lease on the file has ended, so the writes under it are lost")
        self._table.committed(ino, trio.current_time())

    def release(self, request: ReleaseLease, session: Session) -> None:
        if self._table.fence_of(request.ino, session.id) == request.fence:
            self._end(request.ino)

    def give_up(self, session: Session, ino: int) -> None:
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

    def _session_ended(self, session: Session) -> None:
        self._tidy()  # no row may outlast its session
        for ino in [ino for ino, held in self._table.held.items() if held.holder == session.id]:
            self._revoke(ino)

    @asynccontextmanager
    async def _turn(self, session: Session, ino: int) -> AsyncIterator[None]:
        self._table.join_queue(ino, session.id)
        try:
            while not self._table.may_write(ino, session.id):
                with trio.move_on_at(self._press(ino)):
                    await self._signals.wait(ino)
            yield
        finally:
            self._table.leave_queue(ino, session.id)
            self._signals.fire(ino)

    @asynccontextmanager
    async def _taken_back(self, folder: int, patience: float) -> AsyncIterator[None]:
        if await self._recall_folder(folder, patience):
            self._revoke(folder)
        yield

    @asynccontextmanager
    async def _outwaited(self, folder: int) -> AsyncIterator[None]:
        if held := await self._recall_folder(folder, CACHE_SECONDS):
            held.outwaited = True
        yield

    async def _recall_folder(self, folder: int, patience: float) -> Held | None:
        """Returns the lease if it is still held. Nobody queues, as it is never given out again."""
        with trio.move_on_after(max(patience, 0)):
            while folder in self._table.held:
                with trio.move_on_at(self._press(folder)):
                    await self._signals.wait(folder)
        return self._table.held.get(folder)

    def _press(self, ino: int) -> float:
        if not (held := self._table.held.get(ino)):
            return math.inf  # it is another waiter's turn
        step, again_at = self._table.press(ino, trio.current_time())
        holder = self._sessions.by_id[held.holder]
        if step is Step.RECALL:
            self._nursery.start_soon(self._sessions.tell, holder, RecallLease(ino, held.fence))
        elif step is Step.REVOKE:
            log.warning("%s did not give back its lease on inode %d", holder.identity, ino)
            self._revoke(ino)
        return again_at
