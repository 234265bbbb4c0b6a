"""Looking names up, by listing the folder where that is cheaper.

A program such as make or git asks about a folder's files one by one. One listing then answers for
all of them at a fraction of the cost, and for the names that are missing too.
"""

import errno
import math

import trio

from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError, quoted
from sectorfs.mount.cache.metadata import (
    AttrAnswer,
    ExpiringMap,
    MetadataCache,
    Name,
)
from sectorfs.mount.cache.protocol import TRUST_SECONDS
from sectorfs.mount.cache.walks import MOST_RECENT_PAGES, ListingPage, WalkPrefetcher
from sectorfs.protocol.namespace import MAX_LISTING, MAX_NAME, Lookup, is_hidden_name
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller
from sectorfs.protocol.snapshots import LIVE_INO_BITS

FEWEST_LOOKUPS = 4  # in a folder, before it is listed
ENTRIES_FOR_A_LOOKUP = 128  # listing this many costs about as much as one lookup


def as_on_a_local_disk(error: SectorError, folder: int) -> SectorError:
    """Has a folder that another client removed give ENOENT, which `rm -rf` and `find` expect.

    A dropped snapshot was not empty, so it keeps ESTALE, on which the kernel follows the path anew.
    """
    if error.errno == errno.ESTALE and not folder >> LIVE_INO_BITS:
        return SectorError(errno.ENOENT, "the folder has been removed")
    return error


class LookupPrefetcher:
    """Answers lookups from the metadata cache or from the caller's recent listings, and lists a
    folder once it has had enough of them."""

    def __init__(self, client: Client, metadata: MetadataCache, walks: WalkPrefetcher) -> None:
        self._client = client
        self._metadata = metadata
        self._walks = walks
        self._found: ExpiringMap[int, int] = ExpiringMap(CACHE_SECONDS)  # lookups, by folder
        self._listed: ExpiringMap[int, float] = ExpiringMap(CACHE_SECONDS)

    async def find(self, caller: Caller, name: Name) -> AttrAnswer:
        folder, now = name[0], trio.current_time()
        try:
            if answer := self._metadata.lookup(name, now) or self._find_listed(caller, name, now):
                return answer
            if self._is_worth_listing(folder, now):
                self._found.put(folder, 0, now)
                self._listed.put(folder, now, now)
                await self._list(caller, name)
                if answer := self._find_listed(caller, name, now := trio.current_time()):
                    return answer
            answer = AttrAnswer(await self._client.call(Lookup(caller, *name)), now)
        except SectorError as error:
            if error.errno == errno.ENOENT:
                self._metadata.note_absent(name, trio.current_time())
            raise as_on_a_local_disk(error, folder) from None
        self._found.put(folder, self._found.get(folder, 0) + 1, now)
        return answer

    def _find_listed(self, caller: Caller, name: Name, now: float) -> AttrAnswer | None:
        """Returns None if no listing can tell, and raises ENOENT if one shows no such name."""
        pages, trust = self._walks.recent_pages(caller, name[0]), self._metadata.trust_since
        if not pages or not self._metadata.caches_names(name[0], now):
            return None
        for page in pages:
            if attr := page.find(name[1]):
                # An entry without a version is a bare name, in a folder that may not be searched.
                if (
                    attr.version
                    and trust(name, page.asked, now)
                    and trust(attr.ino, page.asked, now)
                ):
                    return AttrAnswer(attr, page.asked)
                return None
        if self._denies(pages[0], name, now):
            raise SectorError(errno.ENOENT, f"there is no {quoted(name[1])}")
        return None

    def _denies(self, page: ListingPage, name: Name, now: float) -> bool:
        """A listing denies each name only once. The program may go on to make that name, and lose
        to another mount whose `Invalidate` is still on its way. It must then find the name."""
        entries, trust = page.listing.entries, self._metadata.trust_since
        if page.after or page.listing.more or len(name[1]) > MAX_NAME:
            return False
        if is_hidden_name(*name):
            return False
        if not (entries and entries[0].attr.version):  # nothing shows that it may be searched
            return False
        if not (trust(name[0], page.asked, now) and trust(name, page.asked, now)):
            return False
        page.missed = missed = page.missed or set()
        is_first = name[1] not in missed
        missed.add(name[1])
        return is_first

    async def _list(self, caller: Caller, name: Name) -> None:
        """Lists the whole folder, or of a large one the page that starts at the name."""
        folder, after, pages = name[0], 0, MOST_RECENT_PAGES
        if self._most_entries(folder, trio.current_time()) > pages * MAX_LISTING:
            after, pages = self._walks.listed.cookie_before(*name), 1
        try:
            for _ in range(pages):
                page = await self._walks.fetch(caller, folder, after, MAX_LISTING, unasked=True)
                if not page.listing.more:
                    break
                after = page.listing.entries[-1].cookie
        except SectorError as error:
            if error.errno != errno.EACCES:  # one may search a folder that one may not read
                raise

    def _is_worth_listing(self, folder: int, now: float) -> bool:
        found = self._found.get(folder, 0)
        if found < FEWEST_LOOKUPS or not self._metadata.caches_names(folder, now):
            return False
        if now < self._listed.get(folder, -math.inf) + TRUST_SECONDS:
            return False
        return found * ENTRIES_FOR_A_LOOKUP >= min(self._most_entries(folder, now), MAX_LISTING)

    def _most_entries(self, folder: int, now: float) -> float:
        """Each new name raises a folder's version, so that bounds the count of its entries."""
        known = self._metadata.attr(folder, now)
        return known.attr.version if known else math.inf
