"""Listing ahead of a program that walks a tree, such as find, du or rsync."""

import itertools
import stat
from dataclasses import dataclass, field

import trio

from sectorfs.client.session.client import Client
from sectorfs.mount.cache.protocol import TRUST_SECONDS, USEFUL_SECONDS
from sectorfs.mount.cache.read_order import ListedFolders
from sectorfs.protocol.namespace import MAX_LISTING, ListFolder, ListFolders, Listing
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller

FEWEST_ENTRIES_AHEAD = 1024
MOST_FOLDERS_AHEAD = 1024  # in one request
MOST_WAITING = 1 << 16


@dataclass(slots=True)
class ListingPage:
    """A part of a folder's listing, and when it was asked for."""

    listing: Listing
    after: int  # the cookie of the entry before its first
    asked: float


@dataclass(slots=True)
class _Walk:
    """One user's progress through a tree."""

    # The folders seen but not yet listed, as a stack: the last is the next to be visited.
    waiting: dict[int, None] = field(default_factory=dict)
    pages: dict[int, ListingPage] = field(default_factory=dict)
    used: int = 0  # how many entries were taken since the latest request
    moved: float = 0.0  # when it last listed a folder


class WalkPrefetcher:
    """Fetches listings. A user who lists a folder just after its parent is taken to be walking the
    tree depth first, so the same request also lists the folders that would come next."""

    def __init__(self, client: Client) -> None:
        self.listed = ListedFolders()
        self._client = client
        self._walks: dict[Caller, _Walk] = {}

    def take(self, caller: Caller, ino: int) -> ListingPage | None:
        """Returns the folder's first page, if it was fetched ahead. It may have changed since."""
        walk = self._walk_of(caller)
        if not (page := walk.pages.get(ino)):
            return None
        if trio.current_time() > page.asked + TRUST_SECONDS - USEFUL_SECONDS:
            walk.waiting |= dict.fromkeys(reversed(walk.pages))
            walk.pages.clear()
            return None
        walk.used += len(page.listing.entries)
        return walk.pages.pop(ino)

    async def fetch(self, caller: Caller, ino: int, after: int, limit: int) -> ListingPage:
        walk, asked = self._walk_of(caller), trio.current_time()
        if after or ino not in walk.waiting:
            listings = {ino: await self._client.call(ListFolder(caller, ino, after, limit))}
        else:
            del walk.waiting[ino]
            # A slow walker gets little, since it would not use up more in time.
            room, walk.used = min(max(2 * walk.used, FEWEST_ENTRIES_AHEAD), MAX_LISTING), 0
            ahead = list(itertools.islice(reversed(walk.waiting), MOST_FOLDERS_AHEAD))
            listings = await self._client.call(ListFolders(caller, ino, ahead, room))
            walk.pages = {
                each: ListingPage(listing, 0, asked) for each, listing in listings.items()
            }
            del walk.pages[ino]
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
        for listed, listing in listings.items():
            self.listed.note(listed, listing, after)
            walk.waiting.pop(listed, None)
        return ListingPage(listings[ino], after, asked)

    def _walk_of(self, caller: Caller) -> _Walk:
        now = trio.current_time()
        if not (walk := self._walks.get(caller)) or now > walk.moved + CACHE_SECONDS:
            recent = now - CACHE_SECONDS
            self._walks = {one: its for one, its in self._walks.items() if its.moved > recent}
            walk = self._walks[caller] = _Walk()
        walk.moved = now
        return walk
