"""Telling clients what has changed under their caches.

A change is acknowledged once each interested client has answered, or what it was told has run
out. So a frozen client delays a change by CACHE_SECONDS at most, and still reads nothing stale.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import trio

from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.interests import Interests
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.namespace import Attr, ListFolder, ListFolders, Listing, Rename
from sectorfs.protocol.sessions import CACHE_SECONDS, Invalidate
from sectorfs.wire.messages import Request

EVERY_NAME = b""  # the entry that a listing is interested in
INOS_PER_MESSAGE = 4096


@dataclass(slots=True)
class Invalidation:
    inos: list[int] = field(default_factory=list)
    entries: list[tuple[int, bytes]] = field(default_factory=list)
    until: float = 0.0  # when the last of the answers that it outdates runs out
    answered: trio.Event = field(default_factory=trio.Event)


class Invalidator:
    def __init__(self, tree: Tree, sessions: Sessions, nursery: trio.Nursery) -> None:
        self._tree = tree
        self._sessions = sessions
        self._nursery = nursery
        self._interests = Interests[SessionState]()
        # What an earlier master told its clients is not known, and has to run out.
        anyone_caches = any(session.caches for session in sessions.by_id.values())
        self._blind_until = trio.current_time() + (CACHE_SECONDS if anyone_caches else 0)
        self._last_until = self._blind_until
        sessions.on_resumed.append(self._refresh_open_files)

    def note(self, session: SessionState, request: Request[Any], reply: object) -> None:
        if session.caches:
            self._interests.note(session, _subjects(request, reply), trio.current_time())

    def is_cached(self, ino: int, *, besides: SessionState | None) -> bool:
        return bool(self._interests.readers(ino, trio.current_time()).keys() - {besides})

    def announce(self, author: SessionState | None = None) -> list[Invalidation]:
        """Sends all that the tree has collected to the interested sessions but its author."""
        now = trio.current_time()
        notices = defaultdict[SessionState, Invalidation](Invalidation)

        def notices_for(readers: dict[SessionState, float]) -> Iterator[Invalidation]:
            for session, until in readers.items():
                if session.caches and session is not author and session.id in self._sessions.by_id:
                    notices[session].until = max(notices[session].until, until)
                    yield notices[session]

        for ino in self._tree.changed_inos:
            # One that is away hears of all its open files when it resumes.
            present = (one for one in self._sessions.handles.holders(ino) if one.connection)
            holders = dict.fromkeys(present, now + CACHE_SECONDS)
            for notice in notices_for(self._interests.readers(ino, now) | holders):
                notice.inos.append(ino)
        for entry in self._tree.changed_entries:
            readers = self._interests.readers((entry[0], EVERY_NAME), now)
            for session, until in self._interests.readers(entry, now).items():
                readers[session] = max(until, readers.get(session, 0))
            for notice in notices_for(readers):
                notice.entries.append(entry)
        self.forget_changes()
        for session, notice in notices.items():
            self._last_until = max(self._last_until, notice.until)
            self._nursery.start_soon(self._deliver, session, notice)
        return list(notices.values())

    def forget_changes(self) -> None:
        self._tree.changed_inos.clear()
        self._tree.changed_entries.clear()

    async def heard(self, notices: Iterable[Invalidation]) -> None:
        for notice in notices:
            with trio.move_on_at(notice.until):
                await notice.answered.wait()
        if trio.current_time() < self._blind_until:
            await trio.sleep_until(self._blind_until)

    async def all_heard(self) -> None:
        """For a retry, which cannot tell which notices its first copy sent."""
        await trio.sleep_until(self._last_until)

    async def _deliver(self, session: SessionState, notice: Invalidation) -> None:
        if await self._sessions.tell(session, Invalidate(notice.inos, notice.entries)):
            notice.answered.set()

    def _refresh_open_files(self, session: SessionState) -> None:
        """They may have changed while the session could not be told."""
        inos = list({handle.ino for handle in session.handles.values()}) if session.caches else []
        for start in range(0, len(inos), INOS_PER_MESSAGE):
            notice = Invalidation(inos[start : start + INOS_PER_MESSAGE])
            self._nursery.start_soon(self._deliver, session, notice)


def _subjects(request: Request[Any], reply: object) -> Iterator[Hashable]:
    """The inodes and entries that a client learns about from an answer."""
    if isinstance(attr := getattr(reply, "attr", reply), Attr):
        yield attr.ino
    if ino := getattr(request, "ino", 0):
        yield ino
    place = getattr(request, "naming", None) or request
    if parent := getattr(place, "parent", 0):
        yield parent
        yield parent, getattr(place, "name", EVERY_NAME)
    if isinstance(request, Rename):
        yield request.new_parent
        yield request.new_parent, request.new_name
    if isinstance(request, ListFolder) and isinstance(reply, Listing):
        yield from _listed(request.ino, reply)
    if isinstance(request, ListFolders) and isinstance(reply, dict):
        for folder, listing in reply.items():
            yield from _listed(folder, listing)


def _listed(folder: int, listing: Listing) -> list[Hashable]:
    return [folder, (folder, EVERY_NAME), *[entry.attr.ino for entry in listing.entries]]
