"""Looking names up, by listing the folder where that is cheaper.

A program such as make or git asks about a folder's files one by one. One listing then answers for
all of them at a fraction of the cost.
"""

import errno
import math

import trio

from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError
from sectorfs.mount.cache.metadata import (
    AttrAnswer,
    ExpiringMap,
    MetadataCache,
    Name,
)
from sectorfs.mount.cache.protocol import TRUST_SECONDS
from sectorfs.mount.cache.walks import WalkPrefetcher
from sectorfs.protocol.namespace import MAX_LISTING, ListFolder, Lookup
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller

FEWEST_LOOKUPS = 4  # in a folder, before it is listed
ENTRIES_FOR_A_LOOKUP = 128  # listing this many costs about as much as one lookup


class LookupPrefetcher:
    """Answers lookups from the metadata cache, and fills it with a listing once a folder has had
    enough of them."""

    def __init__(self, client: Client, metadata: MetadataCache, walks: WalkPrefetcher) -> None:
        self._walks = walks
        self._client = client
        self._metadata = metadata
        self._found: ExpiringMap[int, int] = ExpiringMap(CACHE_SECONDS)  # lookups, by folder
        self._listed: ExpiringMap[int, float] = ExpiringMap(CACHE_SECONDS)

    async def find(self, caller: Caller, name: Name) -> AttrAnswer:
        folder, now = name[0], trio.current_time()
        if answer := self._metadata.lookup(name, now):
            return answer
        if self._is_worth_listing(folder, now):
            self._found.put(folder, 0, now)
            self._listed.put(folder, now, now)
            await self._list(caller, folder, now)
            if answer := self._metadata.lookup(name, now := trio.current_time()):
                return answer
        try:
            answer = AttrAnswer(await self._client.call(Lookup(caller, *name)), now)
        except SectorError as error:
            if error.errno == errno.ENOENT:
                self._metadata.note_absent(name, trio.current_time())
            raise
        self._found.put(folder, self._found.get(folder, 0) + 1, now)
        return answer

    async def _list(self, caller: Caller, folder: int, asked: float) -> None:
        try:
            listing = await self._client.call(ListFolder(caller, folder, unasked=True))
        except SectorError as error:
            if error.errno != errno.EACCES:  # one may search a folder that one may not read
                raise
        else:
            self._walks.listed.note(folder, listing, 0)
            self._metadata.note_prefetched(folder, listing.entries, asked, trio.current_time())

    def _is_worth_listing(self, folder: int, now: float) -> bool:
        found = self._found.get(folder, 0)
        if found < FEWEST_LOOKUPS or not self._metadata.caches_names(folder, now):
            return False
        if now < self._listed.get(folder, -math.inf) + TRUST_SECONDS:
            return False
        known = self._metadata.attr(folder, now)
        # Each new name raises a folder's version, so that bounds the count of its entries.
        most_entries = min(known.attr.version, MAX_LISTING) if known else MAX_LISTING
        return found * ENTRIES_FOR_A_LOOKUP >= most_entries
