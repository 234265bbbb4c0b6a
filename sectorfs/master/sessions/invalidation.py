"""Telling clients what has changed under their caches.

The master acknowledges a change only when each client that may have cached the old state has
confirmed its invalidation, or that client's cache has expired. So a frozen client delays a change
by CACHE_SECONDS at most, and still reads nothing stale.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import trio

from sectorfs.master.meta.changes import (
    EntryAdded,
    EntryRemoved,
    InodeUpdated,
    SecurityPolicyChanged,
    SessionResumed,
    SlicesMoved,
    SnapshotListChanged,
)
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.interests import EVERY_NAME, Interests, subjects_of
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.bulk import BULK_HANDLES
from sectorfs.protocol.sessions import CACHE_SECONDS, Handle, Invalidate
from sectorfs.wire.messages import Request

INOS_PER_MESSAGE = 4096


@dataclass(slots=True)
class Invalidation:
    """What one transaction has made stale in one client's cache."""

    inos: list[int] = field(default_factory=list)
    entries: list[tuple[int, bytes]] = field(default_factory=list)
    acls: list[int] = field(default_factory=list)
    until: float = 0.0  # by then the client has dropped all of it anyway
    answered: trio.Event = field(default_factory=trio.Event)


class Invalidator:
    """Follows the change records, and sends `Invalidate` to the clients that they concern."""

    def __init__(self, store: Store, sessions: Sessions, nursery: trio.Nursery) -> None:
        self._sessions = sessions
        self._nursery = nursery
        self._interests = Interests[SessionState]()
        self._author: SessionState | None = None
        self._sent: list[Invalidation] = []  # for the author's request
        self._voided: list[Invalidation] = []  # for the latest security policy
        # Nobody knows what an earlier master told its clients, so that has to expire.
        anyone_caches = any(session.caches for session in sessions.by_id.values())
        self._unknown_until = trio.current_time() + (CACHE_SECONDS if anyone_caches else 0)
        self._last_until = self._unknown_until
        store.changes.subscribe_after((InodeUpdated, EntryAdded, EntryRemoved), self._invalidate)
        store.changes.subscribe_after((SnapshotListChanged,), self._invalidate_snapshots)
        store.changes.subscribe_after((SlicesMoved,), self._report_moves)
        store.changes.subscribe_after((SessionResumed,), self._refresh_open_files)
        store.changes.subscribe(SecurityPolicyChanged, self._void_bulk_opens)

    def note_reply(self, session: SessionState, request: Request[Any], reply: object) -> None:
        """Remembers what the session may cache from this reply."""
        if session.caches:
            self._interests.note(session, subjects_of(request, reply), trio.current_time())

    def note_listing(self, session: SessionState, folder: int, files: list[int]) -> None:
        """Remembers that the session may cache the folder, all of its names, and these files."""
        if session.caches:
            subjects = [folder, (folder, EVERY_NAME), *files]
            self._interests.note(session, subjects, trio.current_time())

    def is_listed(self, folder: int, *, besides: SessionState) -> bool:
        """Whether another session may take a name in the folder to be missing, without asking."""
        return self._has_reader((folder, EVERY_NAME), besides)

    def knows_all_caches(self) -> bool:
        """Whether all that an earlier master told its clients has expired."""
        return trio.current_time() >= self._unknown_until

    def is_cached(self, ino: int, *, besides: SessionState | None) -> bool:
        return self._has_reader(ino, besides)

    def cached_among(self, inos: set[int], *, besides: SessionState) -> set[int]:
        return {ino for ino in self._interests.noted_among(inos) if self._has_reader(ino, besides)}

    def begin_request(self, author: SessionState) -> None:
        """Until `end_request`, changes are this session's own, so it is not told about them."""
        self._author = author

    def end_request(self) -> list[Invalidation]:
        """Returns the invalidations that the request has caused."""
        sent, self._sent, self._author = self._sent, [], None
        return sent

    async def wait_for(self, invalidations: Iterable[Invalidation]) -> None:
        """Returns when no client can still be using what these have made stale."""
        for invalidation in invalidations:
            with trio.move_on_at(invalidation.until):
                await invalidation.answered.wait()
        if trio.current_time() < self._unknown_until:
            await trio.sleep_until(self._unknown_until)

    async def wait_for_all(self) -> None:
        """For a retried request, as nobody knows which invalidations its first copy caused."""
        await trio.sleep_until(self._last_until)

    async def wait_for_policy(self) -> None:
        """Returns when no client can still use a file that it opened ahead under an older one."""
        await self.wait_for(self._voided)

    def _has_reader(self, subject: int | tuple[int, bytes], besides: SessionState | None) -> bool:
        readers = self._interests.readers(subject, trio.current_time(), besides)
        return bool(readers) and any(map(self._may_use_cache, readers))

    def _may_use_cache(self, session: SessionState) -> bool:
        """An ended session's client has gone, unless it was evicted. Then it can be told of no
        change, so its cache has to expire."""
        return session.id in self._sessions.by_id or session.is_evicted

    def _invalidate(self, changes: list[InodeUpdated | EntryAdded | EntryRemoved]) -> None:
        if self._interests.is_alone(self._author, trio.current_time()):  # then only handles count
            is_open = self._sessions.handles.holders
            changes = [c for c in changes if type(c) is InodeUpdated and is_open(c.after.ino)]
        inos: set[int] = set()
        entries: set[tuple[int, bytes]] = set()
        acls: set[int] = set()
        for change in changes:
            if isinstance(change, InodeUpdated):
                before, after = change.before, change.after
                inos.add(after.ino)
                if (
                    before.acl != after.acl
                    or before.default_acl != after.default_acl
                    or before.capability != after.capability
                    or (after.acl and before.mode != after.mode)
                ):
                    acls.add(after.ino)
            else:
                entries.add((change.folder, change.name))
        self._send(inos, entries, besides=self._author, acls=acls)

    def _invalidate_snapshots(self, changes: list[SnapshotListChanged]) -> None:
        """The author too is told of the other folders, since it cannot know that they show it."""
        for change in changes:
            self._send({change.folder}, {(change.folder, change.name)}, besides=self._author)
            entries = {(folder, change.name) for folder in change.others}
            self._send(set(change.others), entries, besides=None)

    def _report_moves(self, changes: list[SlicesMoved]) -> None:
        """A reader would find out by itself, but only after waiting for any copy that is silent."""
        for change in changes:
            for holder in self._sessions.handles.holders(change.ino):
                if holder.caches and holder.connection:
                    message = Invalidate([], moved=[change.ino])
                    self._nursery.start_soon(self._sessions.notify, holder, message)

    def _send(
        self,
        inos: set[int],
        entries: set[tuple[int, bytes]],
        besides: SessionState | None,
        acls: Container[int] = (),
    ) -> None:
        now = trio.current_time()
        stale = defaultdict[SessionState, Invalidation](Invalidation)
        for ino in inos:
            readers = self._interests.readers(ino, now, besides)
            for holder in self._sessions.handles.holders(ino):
                # One that is away hears of its open files when it resumes.
                if holder is not besides and holder.connection:
                    readers[holder] = now + CACHE_SECONDS
            for invalidation in self._of_readers(readers, stale) if readers else ():
                invalidation.inos.append(ino)
                if ino in acls:
                    invalidation.acls.append(ino)
        listers = {
            folder: self._interests.readers((folder, EVERY_NAME), now, besides)
            for folder in {folder for folder, _ in entries}
        }
        for entry in entries:
            readers = self._interests.readers(entry, now, besides)
            for session, until in listers[entry[0]].items():
                readers[session] = max(until, readers.get(session, 0))
            for invalidation in self._of_readers(readers, stale) if readers else ():
                invalidation.entries.append(entry)
        for session, invalidation in stale.items():
            self._last_until = max(self._last_until, invalidation.until)
            self._nursery.start_soon(self._deliver, session, invalidation)
        if self._author:
            self._sent += stale.values()

    def _of_readers(
        self, readers: dict[SessionState, float], stale: defaultdict[SessionState, Invalidation]
    ) -> Iterator[Invalidation]:
        """The invalidation of each reader that must be told, extended to when its cache expires."""
        for session, until in readers.items():
            if session.caches and self._may_use_cache(session):
                stale[session].until = max(stale[session].until, until)
                yield stale[session]

    async def _deliver(self, session: SessionState, invalidation: Invalidation) -> None:
        message = Invalidate(invalidation.inos, invalidation.entries, invalidation.acls)
        if await self._sessions.notify(session, message):
            invalidation.answered.set()

    def _refresh_open_files(self, changes: list[SessionResumed]) -> None:
        """A session's open files may have changed while it could not be told."""
        for change in changes:
            session = self._sessions.by_id[change.session]
            self._invalidate_handles(session, session.handles.values())

    def _void_bulk_opens(self, _: SecurityPolicyChanged) -> None:
        """A client opens these files ahead of its programs, whose privileges may now be fewer."""
        self._voided = []
        for session in self._sessions.by_id.values():
            handles = (each for each in session.handles.values() if each.number in BULK_HANDLES)
            self._voided += self._invalidate_handles(session, handles)

    def _invalidate_handles(
        self, session: SessionState, handles: Iterable[Handle]
    ) -> list[Invalidation]:
        inos = list({handle.ino for handle in handles}) if session.caches else []
        until = trio.current_time() + CACHE_SECONDS
        sent = [
            Invalidation(inos[start : start + INOS_PER_MESSAGE], until=until)
            for start in range(0, len(inos), INOS_PER_MESSAGE)
        ]
        for invalidation in sent:
            self._nursery.start_soon(self._deliver, session, invalidation)
        return sent
