"""Listing ahead of a program that walks a tree, such as find, du, rsync or git."""

import itertools
import stat
from dataclasses import dataclass, field

import trio

from sectorfs.client.session.client import Client
from sectorfs.mount.cache.metadata import ExpiringMap
from sectorfs.mount.cache.protocol import TRUST_SECONDS, USEFUL_SECONDS
from sectorfs.mount.cache.read_order import ListedFolders
from sectorfs.protocol.namespace import MAX_LISTING, Attr, ListFolder, ListFolders, Listing
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller

FEWEST_ENTRIES_AHEAD = 1024
MOST_FOLDERS_AHEAD = 1024  # in one request
MOST_WAITING = 1 << 16
MOST_RECENT_PAGES = 4  # of one folder


@dataclass(slots=True)
class ListingPage:
    """A part of a folder's listing, and when it was asked for."""

    listing: Listing
    after: int  # the cookie of the entry before its first
    asked: float
    missed: set[bytes] | None = None  # the names that it has been used to deny
    _by_name: dict[bytes, Attr] | None = None

    def find(self, name: bytes) -> Attr | None:
        if self._by_name is None:
            self._by_name = {entry.name: entry.attr for entry in self.listing.entries}
        return self._by_name.get(name)


@dataclass(slots=True)
class _Walk:
    """One user's progress through a tree."""

    # The folders seen but not yet listed, as a stack: the last is the next to be visited.
    waiting: dict[int, None] = field(default_factory=dict)
    pages: dict[int, ListingPage] = field(default_factory=dict)  # not yet taken, oldest first
    used: int = 0  # how many entries were taken since the latest request
    moved: float = 0.0  # when it last listed a folder


class WalkPrefetcher:
    """Fetches listings. A user who lists a folder just after its parent is taken to be walking the
    tree depth first, so the same request also lists the folders that would come next."""

    def __init__(self, client: Client) -> None:
        self.listed = ListedFolders()
        self._client = client
        self._walks: dict[Caller, _Walk] = {}
        self._recent: ExpiringMap[tuple[Caller, int], list[ListingPage]] = ExpiringMap(
            CACHE_SECONDS
        )

    def take(self, caller: Caller, ino: int) -> ListingPage | None:
        """Returns the folder's first page, if it was fetched ahead. It may have changed since."""
        walk = self._walk_of(caller)
        if page := walk.pages.pop(ino, None):
            walk.used += len(page.listing.entries)
        return page

    def recent_pages(self, caller: Caller, ino: int) -> list[ListingPage]:
        """Returns the folder's latest pages, newest first. They may be out of date."""
        return self._recent.get((caller, ino), [])

    async def fetch(
        self, caller: Caller, ino: int, after: int, limit: int, *, unasked: bool = False
    ) -> ListingPage:
        """A page that is `unasked` is the mount's own idea, so it is also kept for `take`."""
        walk, asked = self._walk_of(caller), trio.current_time()
        if after or ino not in walk.waiting:
            request = ListFolder(caller, ino, after, limit, unasked)
            listings = {ino: await self._client.call(request)}
        else:
            del walk.waiting[ino]
            # A slow walker gets little, since it would not use up more in time.
            room, walk.used = min(max(2 * walk.used, FEWEST_ENTRIES_AHEAD), MAX_LISTING), 0
            ahead = list(itertools.islice(reversed(walk.waiting), MOST_FOLDERS_AHEAD))
            listings = await self._client.call(ListFolders(caller, ino, ahead, room, unasked))
        seen = {
            entry.attr.ino: None
            for listing in listings.values()
            for entry in reversed(listing.entries)
            if stat.S_ISDIR(entry.attr.mode)
        }
        if len(walk.waiting) < MOST_WAITING and after:
            walk.waiting = seen | walk.waiting
        elif len(walk.waiting) < MOST_WAITING:
            walk.waiting |= seen
        pages = {each: ListingPage(listing, after, asked) for each, listing in listings.items()}
        recent = self._recent.latest(trio.current_time())
        for folder, page in pages.items():
            self.listed.note(folder, page.listing, after)
            earlier = self.recent_pages(caller, folder) if after else []
            recent[caller, folder] = [page, *earlier][:MOST_RECENT_PAGES]
            walk.waiting.pop(folder, None)
            walk.pages.pop(folder, None)
            if folder != ino or (unasked and not after):
                walk.pages[folder] = page
        return pages[ino]

    def _walk_of(self, caller: Caller) -> _Walk:
        now = trio.current_time()
        if not (walk := self._walks.get(caller)) or now > walk.moved + CACHE_SECONDS:
            recent = now - CACHE_SECONDS
            self._walks = {one: its for one, its in self._walks.items() if its.moved > recent}
            walk = self._walks[caller] = _Walk()
        walk.moved = now
        oldest = now - TRUST_SECONDS + USEFUL_SECONDS
        if walk.pages and next(iter(walk.pages.values())).asked < oldest:
            expired = [ino for ino, page in walk.pages.items() if page.asked < oldest]
            if len(walk.waiting) < MOST_WAITING:
                walk.waiting |= dict.fromkeys(reversed(expired))
            for ino in expired:
                del walk.pages[ino]
        return walk
