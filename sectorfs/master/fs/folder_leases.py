"""Storing and recalling the leases on folders. protocol/changes.py says what each kind covers.

| State    | Event                                                      | Next state             |
|----------|------------------------------------------------------------|------------------------|
| free     | LeaseFolders, if nobody else is using it (`folder_grants`) | held                   |
| free     | it is made in a log                                        | held                   |
| held     | a request needs what the lease covers                      | recalled               |
| held     | the session resumes, or the security policy changes        | recalled               |
| recalled | a reminder is due                                          | recalled (RecallLease) |
| recalled | the holder stays connected for too long, yet keeps it      | free (revoked)         |
| any      | the log releases it, or removes the folder                 | free                   |
| any      | the holder's session ends                                  | free (revoked)         |
| any      | the master restarts                                        | held                   |

A silent holder keeps the lease until its session ends, because it may have told a program that a
change was made. A folder that another session has recalled is not leased again for a while.

Each `require_` method makes the request wait, by raising `MustWait`, if it has to recall a lease.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import trio
from cachetools import TTLCache

from sectorfs.base.events import KeyedEvents
from sectorfs.master.fs.lease_table import LONGEST_FLUSH, REMINDERS
from sectorfs.master.meta.changes import (
    EntryRemoved,
    LeaseRevoked,
    SecurityPolicyChanged,
    SessionEnded,
    SessionResumed,
)
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.files import RecallLease
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.framing import pack, unpack

log = logging.getLogger(__name__)

CONTENDED_SECONDS = 10.0
MOST_CONTENDED = 1 << 16
SILENCE_SECONDS = 10.0  # a frozen holder seems to be connected for less than this


class HeldFolder(NamedTuple):
    """The lease on one folder."""

    holder: bytes
    fence: int
    user: Caller  # the effective user of every change under it
    write_back: bool


class FolderLeaseManager:
    """Knows who holds each folder's lease, and makes requests wait until it is given back."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        sessions: Sessions,
        invalidator: Invalidator,
        timeout: float,
        nursery: trio.Nursery,
    ) -> None:
        sql = "SELECT ino, session, fence, holding_user, write_back FROM folder_leases"
        self.held = {
            ino: HeldFolder(holder, fence, unpack(user, Caller), bool(write_back))
            for ino, holder, fence, user, write_back in store.rows(sql)
        }
        # Whether the master must know of each change in a folder before its call returns.
        self.must_write_through: Callable[[int], bool] = lambda folder: False
        self._store = store
        self._tree = tree
        self._sessions = sessions
        self._invalidator = invalidator
        self._timeout = timeout
        self._nursery = nursery
        self._released = KeyedEvents()
        self._recalling: set[tuple[int, int]] = set()  # folder and fence
        self._awaited: Counter[int] = Counter()  # how many requests wait for each folder's tree
        self._contended = TTLCache[int, None](MOST_CONTENDED, CONTENDED_SECONDS, trio.current_time)
        store.changes.subscribe(EntryRemoved, self._entry_removed)
        store.changes.subscribe(SessionEnded, self._session_ended)
        store.changes.subscribe_after((SessionResumed, SecurityPolicyChanged), self._recall_stale)

    def is_held_by_another(self, session: SessionState, folder: int) -> bool:
        held = self.held.get(folder)
        return held is not None and held.holder != session.id

    def require_current(self, session: SessionState, inode: Inode) -> None:
        """Waits until no other session can have unsent changes to the inode."""
        if self.held and inode.nlink:
            self.require_current_files(session, inode.ino if inode.is_folder else inode.parent)

    def require_current_files(self, session: SessionState, folder: int) -> None:
        """Waits until no other session can have unsent changes to the folder, or a file in it."""
        held = self.held.get(folder)
        if held and held.write_back and held.holder != session.id:
            raise MustWait(self._given_back(session, folder, [folder]))

    def require_current_names(self, session: SessionState, *folders: int) -> None:
        """Waits until no other session can have unsent names for any of the folders."""
        if held := [folder for folder in folders if self.is_held_by_another(session, folder)]:
            raise MustWait(self._given_back(session, held[0], held))

    def require_free(self, session: SessionState, folder: int) -> None:
        """Waits until nobody holds the folder's lease, not even `session`."""
        if folder in self.held:
            raise MustWait(self._given_back(session, folder, [folder]))

    def require_all_free(self, session: SessionState, top: int, folders: list[int]) -> None:
        """Recalls these leases, and grants none at or below `top` until the request has run."""
        if folders:
            raise MustWait(self._given_back(session, top, folders))

    def require_free_below(self, session: SessionState, top: int) -> None:
        """Recalls all the leases at or below the folder, whoever holds them, and waits.

        When it returns, the store has every change to that tree whose call has returned.
        """
        if self.held and (folders := self._leased_below(top)):
            raise MustWait(self._given_back(session, top, folders))

    @asynccontextmanager
    async def all_recalled_below(self, top: int) -> AsyncIterator[None]:
        """Does what `require_free_below` does, for work that the master begins by itself."""
        async with AsyncExitStack() as turns:
            while folders := self._leased_below(top):
                await turns.enter_async_context(self._given_back(None, top, folders))
            yield

    def require_log_sent(self, session: SessionState, holder: bytes) -> None:
        """Waits until another session has sent its write-back changes, wherever they are."""
        folders = [i for i, held in self.held.items() if held.holder == holder and held.write_back]
        if folders and holder != session.id:
            raise MustWait(self._given_back(session, folders[0], folders))

    def require_logs_sent(self, session: SessionState, top: int, *, below: bool) -> None:
        """Waits until no session, not even `session`, can have unsent changes to the folder or,
        with `below`, to its tree."""
        leased = self._leased_below(top) if below else [top]
        if folders := [ino for ino in leased if (held := self.held.get(ino)) and held.write_back]:
            raise MustWait(self._given_back(session, top, folders))

    async def wait_for_recalls(self) -> None:
        """Returns when the leases that are now being recalled have ended."""
        for folder, fence in list(self._recalling):
            while (held := self.held.get(folder)) and held.fence == fence:
                await self._released.wait(folder)

    def is_wanted(self, folder: int) -> bool:
        """Whether a lease on it would soon be recalled, as far as earlier recalls show."""
        return folder in self._awaited or folder in self._contended

    def is_awaited(self, folder: int) -> bool:
        """Whether a request is waiting for leases at or below the folder."""
        return folder in self._awaited

    def above_others(self, session: SessionState) -> set[int]:
        """The folders that have another session's lease at or below them."""
        found: set[int] = set()
        for ino in [ino for ino, held in self.held.items() if held.holder != session.id]:
            for folder in self._tree.lineage(ino):
                if folder.ino in found:
                    break
                found.add(folder.ino)
        return found

    def grant(self, folder: int, lease: HeldFolder) -> None:
        row = folder, lease.holder, lease.fence, pack(lease.user), int(lease.write_back)
        self._store.write("INSERT INTO folder_leases VALUES (?, ?, ?, ?, ?)", *row)
        self.held[folder] = lease
        self._store.on_rollback(lambda: self.held.pop(folder))

    def release(self, session: SessionState, folder: int, fence: int) -> None:
        held = self.held.get(folder)
        if held and (held.holder, held.fence) == (session.id, fence):
            self.note_cached(session, folder)
            self._end(folder)

    def note_cached(self, holder: SessionState, folder: int) -> None:
        """For a lease that is about to end. The holder's kernel may have cached whatever the holder
        answered by itself."""
        sql = "SELECT ino FROM entries WHERE parent = ?"
        files = self._store.column(sql, folder) if self.held[folder].write_back else []
        self._invalidator.note_listing(holder, folder, files)

    def _end(self, folder: int) -> None:
        self._store.write("DELETE FROM folder_leases WHERE ino = ?", folder)
        held = self.held.pop(folder)
        self._store.on_rollback(lambda: self.held.setdefault(folder, held))
        self._released.fire(folder)

    def _revoke(self, folder: int) -> None:
        with self._store.transaction():
            self._end(folder)
            self._store.emit(LeaseRevoked(folder))

    def _leased_below(self, top: int) -> list[int]:
        is_below = {top: True}

        def unknown_above(ino: int) -> Iterator[int]:
            for folder in self._tree.lineage(ino):
                yield folder.ino
                if folder.ino in is_below:
                    return

        for ino in self.held:
            path = list(unknown_above(ino))
            is_below |= dict.fromkeys(path, is_below.get(path[-1], False))
        return [ino for ino in self.held if is_below[ino]]

    def _entry_removed(self, change: EntryRemoved) -> None:
        if not change.inode.nlink and change.inode.ino in self.held:
            self._end(change.inode.ino)

    def _session_ended(self, change: SessionEnded) -> None:
        for ino in [ino for ino, held in self.held.items() if held.holder == change.session]:
            self._revoke(ino)

    def _recall_stale(self, changes: list[SessionResumed | SecurityPolicyChanged]) -> None:
        """A client that reconnects may have missed a grant, and a new policy may take away the
        privileges that a grant rested on."""
        for change in changes:
            for ino, held in self.held.items():
                if isinstance(change, SecurityPolicyChanged) or held.holder == change.session:
                    self._start_recall(ino, held)

    @asynccontextmanager
    async def _given_back(
        self, session: SessionState | None, top: int, folders: Collection[int]
    ) -> AsyncIterator[None]:
        """Nothing at or below `top` is leased again until the waiting request has had its turn."""
        self._awaited[top] += 1
        try:
            recalled = {ino: held for ino in folders if (held := self.held.get(ino))}
            for ino, held in recalled.items():
                self._start_recall(ino, held)
            for ino, held in recalled.items():
                while self.held.get(ino) is held:
                    await self._released.wait(ino)
                if session and held.holder != session.id:
                    self._contended[ino] = None
            yield
        finally:
            self._awaited[top] -= 1
            if not self._awaited[top]:
                del self._awaited[top]

    def _start_recall(self, folder: int, held: HeldFolder) -> None:
        if (folder, held.fence) not in self._recalling:
            self._recalling.add((folder, held.fence))
            self._nursery.start_soon(self._recall, folder, held)

    async def _recall(self, folder: int, held: HeldFolder) -> None:
        """Only time in which the holder is connected counts towards the timeout."""
        patience = self._timeout * (LONGEST_FLUSH if held.write_back else 1) + SILENCE_SECONDS
        reminders = 0
        while self.held.get(folder) is held:
            holder = self._sessions.by_id[held.holder]
            if patience <= 0:
                log.warning("%s did not give back its lease on folder %d", holder.identity, folder)
                self._revoke(folder)
                break
            began, connection = trio.current_time(), holder.connection
            await self._sessions.notify(holder, RecallLease(folder, held.fence, folder=True))
            await trio.sleep(REMINDERS.after(reminders))
            if connection and connection is holder.connection:
                patience -= min(trio.current_time() - began, SILENCE_SECONDS / 2)
            reminders += 1
        self._recalling.remove((folder, held.fence))
