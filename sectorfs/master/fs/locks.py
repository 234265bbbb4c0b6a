"""Granting, storing and waiting for locks. Their rules are in lock_table.py."""

import errno
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.master.fs.lock_table import FileLocks, Owner, SessionLock, would_deadlock
from sectorfs.master.meta.changes import SessionEnded
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.session import SessionState, check_handle
from sectorfs.protocol.files import LOCK_END, CancelLockWait, FindConflict, Lock, LockKind, SetLock
from sectorfs.protocol.namespace import Attr
from sectorfs.wire.framing import pack, unpack

MAX_LOCKS = 4096  # on one file
MAX_WAIT = 300.0


@dataclass(eq=False, slots=True)
class _Wait:
    wanted: SessionLock
    interruption: trio.CancelScope
    woken: trio.Event = field(default_factory=trio.Event)  # set once the lock seems free for it


class LockManager:
    """Answers requests for fcntl and flock locks, and wakes those who wait for one."""

    def __init__(self, store: Store, tree: Tree) -> None:
        self._store = store
        self._tree = tree
        self._held: dict[int, FileLocks] = {}
        self._rows: dict[tuple[int, SessionLock], int] = {}  # by inode and lock
        self._waits: dict[int, list[_Wait]] = {}  # by inode, the oldest first
        self._wanted: dict[Owner, list[tuple[int, SessionLock]]] = {}
        with store.transaction():
            for row, ino, packed in store.rows("SELECT id, ino, held FROM locks ORDER BY id"):
                self._load(row, ino, unpack(packed, list[SessionLock]))
        store.changes.subscribe(SessionEnded, self._session_ended)

    def set_lock(self, request: SetLock, session: SessionState) -> Attr:
        lock, ino = request.lock, request.handle.ino
        needs = LockKind.NONE if lock.flock else lock.kind
        check_handle(
            session,
            request.handle,
            read=needs is LockKind.SHARED,
            write=needs is LockKind.EXCLUSIVE,
        )
        wanted = _session_lock(session, lock)
        attr = self._tree.get(ino).attr
        if self._conflict(ino, wanted):
            if request.wait > 0:
                raise MustWait(self._turn(ino, wanted, min(request.wait, MAX_WAIT)))
            raise SectorError(errno.EAGAIN, "the file is locked")
        self._set(ino, wanted)
        return attr

    def find_conflict(self, request: FindConflict, session: SessionState) -> Lock | None:
        check_handle(session, request.handle)
        if not (other := self._conflict(request.handle.ino, _session_lock(session, request.lock))):
            return None
        return other.lock if other.session == session.id else replace(other.lock, pid=0, owner=0)

    def cancel_wait(self, request: CancelLockWait, session: SessionState) -> None:
        for wait in self._waits.get(request.ino, ()):
            if (wait.wanted.session, wait.wanted.lock.owner) == (session.id, request.owner):
                wait.interruption.cancel()

    def on_file(self, ino: int) -> list[SessionLock]:
        return self._held[ino].all() if ino in self._held else []

    def of_session(self, session: bytes) -> list[tuple[int, Lock]]:
        """Its locks, each with the file's inode."""
        files = self._held.items()
        return [(ino, held.lock) for ino, locks in files for held in locks.of_session(session)]

    def release_all(self, session: bytes, ino: int) -> None:
        """Releases every lock that the session holds on the file."""
        if ino in self._held:
            self._change(ino, self._held[ino].of_session(session), [])

    def _session_ended(self, change: SessionEnded) -> None:
        for ino in list(self._held):
            self.release_all(change.session, ino)

    def _conflict(self, ino: int, wanted: SessionLock) -> SessionLock | None:
        return next(self._held[ino].conflicts(wanted), None) if ino in self._held else None

    def _load(self, row: int, ino: int, locks: list[SessionLock]) -> None:
        if len(locks) == 1:
            self._remember(ino, {}, {locks[0]: row})
        else:
            self._store.write("DELETE FROM locks WHERE id = ?", row)
            self._change(ino, [], locks)

    def _set(self, ino: int, wanted: SessionLock) -> None:
        held = self._held.get(ino) or FileLocks()
        removed, added = held.change_for(wanted)
        if held.count - len(removed) + len(added) > MAX_LOCKS:
            raise SectorError(errno.ENOLCK, f"over the limit of {MAX_LOCKS} locks on a file")
        self._change(ino, removed, added)

    def _change(self, ino: int, removed: list[SessionLock], added: list[SessionLock]) -> None:
        old = {one: self._rows[ino, one] for one in removed}
        new = {one: self._store.next_id("lock") for one in added}
        for row in old.values():
            self._store.write("DELETE FROM locks WHERE id = ?", row)
        for one, row in new.items():
            self._store.write("INSERT INTO locks VALUES (?, ?, ?)", row, ino, pack([one]))
        self._remember(ino, old, new)
        self._store.on_rollback(lambda: self._remember(ino, new, old))
        if removed:
            self._wake_next(ino)

    def _remember(
        self, ino: int, removed: dict[SessionLock, int], added: dict[SessionLock, int]
    ) -> None:
        held = self._held.setdefault(ino, FileLocks())
        held.change(removed, added)
        if not held.count:
            del self._held[ino]
        for one in removed:
            del self._rows[ino, one]
        self._rows.update({(ino, one): row for one, row in added.items()})

    def _wake_next(self, ino: int) -> None:
        """Wakes the first waiter whose lock is free. That one wakes the next when it has tried."""
        for wait in self._waits.get(ino, ()):
            if not self._conflict(ino, wait.wanted):
                wait.woken.set()
                return

    @asynccontextmanager
    async def _turn(self, ino: int, wanted: SessionLock, seconds: float) -> AsyncIterator[None]:
        if wanted.lock.flock:
            # As on Linux: two who both upgrade a shared flock would otherwise wait for ever.
            self._set(ino, SessionLock(wanted.session, replace(wanted.lock, kind=LockKind.NONE)))
        wait = _Wait(wanted, trio.CancelScope())
        with self._queued(ino, wait):
            with trio.move_on_after(seconds) as timer, wait.interruption:
                while self._conflict(ino, wanted):
                    if would_deadlock(self._held, self._wanted, ino, wanted):
                        raise SectorError(errno.EDEADLK)
                    if wait.woken.is_set():  # another took it first, but a later one's may be free
                        wait.woken = trio.Event()
                        self._wake_next(ino)
                    await wait.woken.wait()
            if wait.interruption.cancel_called:
                raise SectorError(errno.EINTR)
            if timer.cancelled_caught:
                raise SectorError(errno.EAGAIN, "the file is still locked")
            yield

    @contextmanager
    def _queued(self, ino: int, wait: _Wait) -> Iterator[None]:
        owner = wait.wanted.owner
        self._waits.setdefault(ino, []).append(wait)
        self._wanted.setdefault(owner, []).append((ino, wait.wanted))
        try:
            yield
        finally:
            self._waits[ino].remove(wait)
            self._wanted[owner].remove((ino, wait.wanted))
            if not self._waits[ino]:
                del self._waits[ino]
            if not self._wanted[owner]:
                del self._wanted[owner]
            if wait.woken.is_set():
                self._wake_next(ino)


def _session_lock(session: SessionState, lock: Lock) -> SessionLock:
    if lock.flock:
        lock = replace(lock, start=0, end=LOCK_END)
    if not 0 <= lock.start < lock.end <= LOCK_END:
        raise SectorError(errno.EINVAL, f"bytes {lock.start} to {lock.end} cannot be locked")
    return SessionLock(session.id, lock)
