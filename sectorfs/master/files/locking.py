"""Granting, storing and waiting for locks."""

import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.master.files.locks import Claim, applied, conflicts, would_deadlock
from sectorfs.master.sessions.desk import MustWait
from sectorfs.master.sessions.session import Session, check_handle
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.master.signals import Signals
from sectorfs.master.store.store import Store
from sectorfs.master.tree import Tree
from sectorfs.protocol.files import LOCK_END, CancelLockWait, FindConflict, Lock, LockKind, SetLock
from sectorfs.protocol.namespace import Attr
from sectorfs.wire.framing import pack, unpack

MAX_LOCKS = 4096  # on one file
MAX_WAIT = 300.0


class Locking:
    def __init__(self, store: Store, tree: Tree, sessions: Sessions) -> None:
        self._store = store
        self._tree = tree
        self._signals = Signals()
        self._waiting: dict[trio.CancelScope, tuple[int, Claim]] = {}
        self._held: dict[int, list[Claim]] = {
            ino: unpack(held, list[Claim])
            for ino, held in store.rows("SELECT ino, held FROM locks")
        }
        sessions.on_end.append(self._session_ended)

    def set_lock(self, request: SetLock, session: Session) -> Attr:
        lock, ino = request.lock, request.handle.ino
        needs = LockKind.NONE if lock.flock else lock.kind
        check_handle(
            session,
            request.handle,
            read=needs is LockKind.SHARED,
            write=needs is LockKind.EXCLUSIVE,
        )
        wanted = _claim(session, lock)
        attr = self._tree.get(ino).attr
        if self._in_the_way(ino, wanted):
            if request.wait > 0:
                raise MustWait(self._turn(ino, wanted, min(request.wait, MAX_WAIT)))
            raise SectorError(errno.EAGAIN, "the file is locked")
        self._set(ino, applied(self._held.get(ino, ()), wanted))
        return attr

    def find_conflict(self, request: FindConflict, session: Session) -> Lock | None:
        check_handle(session, request.handle)
        if not (other := self._in_the_way(request.handle.ino, _claim(session, request.lock))):
            return None
        return other.lock if other.session == session.id else replace(other.lock, pid=0, owner=0)

    def cancel_wait(self, request: CancelLockWait, session: Session) -> None:
        for scope, (ino, claim) in self._waiting.items():
            if (ino, claim.session, claim.lock.owner) == (request.ino, session.id, request.owner):
                scope.cancel()

    def give_up(self, session: Session, ino: int) -> None:
        self._set(ino, [claim for claim in self._held.get(ino, ()) if claim.session != session.id])

    def _session_ended(self, session: Session) -> None:
        for ino in list(self._held):
            self.give_up(session, ino)

    def _in_the_way(self, ino: int, wanted: Claim) -> Claim | None:
        return next(conflicts(self._held.get(ino, ()), wanted), None)

    def _set(self, ino: int, claims: list[Claim]) -> None:
        old = self._held.get(ino, [])
        if claims == old:
            return
        if len(claims) > MAX_LOCKS:
            raise SectorError(errno.ENOLCK, f"over the limit of {MAX_LOCKS} locks on a file")
        self._store.write("DELETE FROM locks WHERE ino = ?", ino)
        if claims:
            self._store.write("INSERT INTO locks VALUES (?, ?)", ino, pack(claims))
        self._remember(ino, claims)
        self._store.on_rollback(lambda: self._remember(ino, old))
        self._signals.fire(ino)

    def _remember(self, ino: int, claims: list[Claim]) -> None:
        self._held[ino] = claims
        if not claims:
            del self._held[ino]

    @asynccontextmanager
    async def _turn(self, ino: int, wanted: Claim, seconds: float) -> AsyncIterator[None]:
        if wanted.lock.flock:
            # As on Linux: two who both upgrade a shared flock would otherwise wait for ever.
            unlock = Claim(wanted.session, replace(wanted.lock, kind=LockKind.NONE))
            self._set(ino, applied(self._held[ino], unlock))
        with trio.move_on_after(seconds) as timer, trio.CancelScope() as interruption:
            self._waiting[interruption] = (ino, wanted)
            try:
                while self._in_the_way(ino, wanted):
                    if would_deadlock(self._held, self._waiting.values(), ino, wanted):
                        raise SectorError(errno.EDEADLK)
                    await self._signals.wait(ino)
            finally:
                del self._waiting[interruption]
        if interruption.cancel_called:
            raise SectorError(errno.EINTR)
        if timer.cancelled_caught:
            raise SectorError(errno.EAGAIN, "the file is still locked")
        yield


def _claim(session: Session, lock: Lock) -> Claim:
    if lock.flock:
        lock = replace(lock, start=0, end=LOCK_END)
    if not 0 <= lock.start < lock.end <= LOCK_END:
        raise SectorError(errno.EINVAL, f"bytes {lock.start} to {lock.end} cannot be locked")
    return Claim(session.id, lock)
