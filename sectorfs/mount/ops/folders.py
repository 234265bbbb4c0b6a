"""The handlers that list folders, holding one page of each at a time."""

import bisect
import errno
import itertools
import stat

import pyfuse3
import trio
from pyfuse3 import ReaddirToken, RequestContext

from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.changes.view import ABSENT
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.lookups import LookupPrefetcher, as_on_a_local_disk
from sectorfs.mount.cache.metadata import AttrAnswer
from sectorfs.mount.cache.protocol import USEFUL_SECONDS
from sectorfs.mount.cache.walks import ListingPage, WalkPrefetcher
from sectorfs.mount.kernel.callers import caller_of
from sectorfs.mount.kernel.interface import Kernel, to_kernel
from sectorfs.mount.ops.handlers import handler
from sectorfs.mount.virtual.view import ViewEntry
from sectorfs.mount.virtual.views import VirtualInodes, is_virtual
from sectorfs.protocol.namespace import MAX_LISTING, Entry
from sectorfs.protocol.sessions import Caller

DOTS = 2  # the positions that "." and ".." take up, before the master's cookies
SMALLEST_PAGE = 128
MOST_IN_A_REPLY = 256  # entries, which is more than the kernel usually has room for


class OpenFolder:
    """One reader's place in a real folder."""

    def __init__(
        self, kernel: Kernel, walks: WalkPrefetcher, caches: MountCaches, caller: Caller, ino: int
    ) -> None:
        self._kernel = kernel
        self._walks = walks
        self._caches = caches
        self._caller = caller
        self.ino = ino
        self._page: ListingPage | None = None

    async def read(self, position: int, token: ReaddirToken) -> None:
        page, first, is_new = await self._page_at(position)
        reply_dots(self._kernel, token, position, self.ino, page.listing.parent)
        entries = page.listing.entries[first : first + MOST_IN_A_REPLY]

        def reply(entry: Entry, attr: pyfuse3.EntryAttributes) -> bool:
            return self._kernel.reply_listed(token, entry.name, attr, entry.cookie + DOTS)

        is_cached = self._caches.metadata.caches_names(self.ino, trio.current_time())
        if is_cached and self._all_hold(page, entries):
            self._caches.reply_listed(self.ino, entries, page.asked, reply)
            return
        for index, entry in enumerate(entries):
            if index and not is_new and self._is_old(page, entry):
                return
            answer = AttrAnswer(entry.attr, page.asked)
            if not reply(entry, self._caches.reply_entry((self.ino, entry.name), answer)):
                return

    async def _page_at(self, position: int) -> tuple[ListingPage, int, bool]:
        """Returns the page, the index of the next entry in it, and whether the page is new to this
        reader."""
        page, after = self._page, max(position - DOTS, 0)
        if position == 0 or page is None or after < page.after:
            return self._take_listed_ahead(after) or await self._fetch(after, MAX_LISTING), 0, True
        entries = page.listing.entries
        first = bisect.bisect_right(entries, after, key=lambda entry: entry.cookie)
        if page.listing.more if first == len(entries) else self._is_old(page, entries[first]):
            # A slow reader gets small pages, since it would not use up large ones in time.
            limit = min(max(2 * first, SMALLEST_PAGE), MAX_LISTING)
            return await self._fetch(after, limit), 0, True
        return page, first, False

    def _take_listed_ahead(self, after: int) -> ListingPage | None:
        if after or self.ino in self._caches.metadata.in_trash:
            return None
        page = self._walks.take(self._caller, self.ino)
        if page is None or not self._is_still_true(page):
            return None
        self._page = page
        return page

    async def _fetch(self, after: int, limit: int) -> ListingPage:
        try:
            self._page = await self._walks.fetch(self._caller, self.ino, after, limit)
        except SectorError as error:
            raise as_on_a_local_disk(error, self.ino) from None
        return self._page

    def _all_hold(self, page: ListingPage, entries: list[Entry]) -> bool:
        """Whether none of the entries is old, which is quicker to check for all at once."""
        trust, now = self._caches.metadata.trust_listed, trio.current_time()
        return trust(self.ino, entries, page.asked, now) >= USEFUL_SECONDS

    def _is_still_true(self, page: ListingPage) -> bool:
        seconds = self._caches.metadata.trust_since(self.ino, page.asked, trio.current_time())
        return seconds >= USEFUL_SECONDS and self._all_hold(page, page.listing.entries)

    def _is_old(self, page: ListingPage, entry: Entry) -> bool:
        """Whether the entry must be fetched again. The kernel would take old attributes for current
        ones, and cut its pages to an old size."""
        trust, now = self._caches.metadata.trust_since, trio.current_time()
        subjects = (entry.attr.ino, (self.ino, entry.name))
        return min(trust(subject, page.asked, now) for subject in subjects) < USEFUL_SECONDS


class OpenLeasedFolder:
    """One reader's place in a folder whose names this mount knows, since it holds the lease.

    The reader gets the names that the folder had when it began, less those that have gone since. So
    the lease may end meanwhile.
    """

    def __init__(
        self,
        kernel: Kernel,
        changes: LoggedTree,
        lookups: LookupPrefetcher,
        caches: MountCaches,
        caller: Caller,
        ino: int,
        listing: tuple[int, list[bytes]],
    ) -> None:
        self._kernel = kernel
        self._changes = changes
        self._lookups = lookups
        self._caches = caches
        self._caller = caller
        self.ino = ino
        self._parent, self._names = listing

    async def read(self, position: int, token: ReaddirToken) -> None:
        reply_dots(self._kernel, token, position, self.ino, self._parent)
        first, has_replied = max(position - DOTS, 0), False
        if self._reply_known(first, token):
            return
        for index in range(first, len(self._names)):
            name = self._names[index]
            if attr := self._changes.lookup(self._caller, self.ino, name):
                answer = AttrAnswer(attr, trio.current_time())
            elif has_replied:  # those entries must not grow old while the master is asked
                return
            else:
                answer = await self._find(name)
            if answer.attr is not ABSENT:
                entry = self._caches.reply_entry((self.ino, name), answer)
                if not self._kernel.reply_listed(token, name, entry, index + 1 + DOTS):
                    return
                has_replied = True

    def _reply_known(self, first: int, token: ReaddirToken) -> bool:
        """The quick way, for a run of entries that the lease covers. Returns whether it took it."""

        def reply(entry: Entry, attr: pyfuse3.EntryAttributes) -> bool:
            return self._kernel.reply_listed(token, entry.name, attr, entry.cookie + DOTS)

        metadata, now = self._caches.metadata, trio.current_time()
        if not metadata.caches_names(self.ino, now):
            return False
        names = self._names[first : first + SMALLEST_PAGE]
        entries = self._changes.known_entries(self._caller, self.ino, names, first + 1)
        if not (entries and metadata.trust_listed(self.ino, entries, now, now)):
            return False
        self._caches.reply_listed(self.ino, entries, now, reply)
        return True

    async def _find(self, name: bytes) -> AttrAnswer:
        try:
            return await self._lookups.find(self._caller, (self.ino, name))
        except SectorError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return AttrAnswer(ABSENT, 0.0)


class OpenVirtualFolder:
    """One reader's place in a folder of `.replicas` or `.cluster`."""

    def __init__(self, kernel: Kernel, views: VirtualInodes, caller: Caller, ino: int) -> None:
        self._kernel = kernel
        self._views = views
        self._caller = caller
        self.ino = ino
        self._pages = views.pages(caller, ino)
        self._page: list[ViewEntry] = []
        self._first = 0  # the index of the page's first child

    async def read(self, position: int, token: ReaddirToken) -> None:
        index = max(position - DOTS, 0)
        if position == 0 or index < self._first:
            self._pages = self._views.pages(self._caller, self.ino)
            self._page, self._first = [], 0
        while index >= self._first + len(self._page):
            if (page := await anext(self._pages, None)) is None:
                break
            self._first += len(self._page)
            self._page = page
        reply_dots(self._kernel, token, position, self.ino, self.ino)
        for number, child in enumerate(self._page[index - self._first :], index + 1):
            if not self._kernel.reply_listed(
                token, child.name, to_kernel(child.attr), number + DOTS
            ):
                return
            self._views.remember(child)


class FolderOps:
    """Keeps the kernel's handles of folders."""

    def __init__(
        self,
        changes: LoggedTree,
        kernel: Kernel,
        caches: MountCaches,
        views: VirtualInodes,
        walks: WalkPrefetcher,
        lookups: LookupPrefetcher,
    ) -> None:
        self._changes = changes
        self._lookups = lookups
        self._kernel = kernel
        self._walks = walks
        self._caches = caches
        self._views = views
        self._open: dict[int, OpenFolder | OpenLeasedFolder | OpenVirtualFolder] = {}
        self._callers: dict[int, Caller] = {}  # who opened each real folder
        self._numbers = itertools.count(1)

    @handler
    async def opendir(self, ino: int, context: RequestContext) -> int:
        fh = next(self._numbers)
        if is_virtual(ino):
            self._open[fh] = OpenVirtualFolder(self._kernel, self._views, caller_of(context), ino)
        else:
            caller = self._callers[fh] = caller_of(context)
            self._open[fh] = OpenFolder(self._kernel, self._walks, self._caches, caller, ino)
        return fh

    @handler
    async def readdir(self, fh: int, position: int, token: ReaddirToken) -> None:
        if position == 0 and fh in self._callers:
            self._begin_listing(fh)
        await self._open[fh].read(position, token)

    @handler
    async def releasedir(self, fh: int) -> None:
        del self._open[fh]
        self._callers.pop(fh, None)

    @handler
    async def fsyncdir(self, fh: int, data_only: bool) -> None:
        await self._changes.sync(self._open[fh].ino)

    def _begin_listing(self, fh: int) -> None:
        """Chooses where the names come from, until the reader rewinds."""
        caller, ino = self._callers[fh], self._open[fh].ino
        if listing := self._changes.listing(caller, ino):
            parts = self._kernel, self._changes, self._lookups, self._caches
            self._open[fh] = OpenLeasedFolder(*parts, caller, ino, listing)
        elif isinstance(self._open[fh], OpenLeasedFolder):
            self._open[fh] = OpenFolder(self._kernel, self._walks, self._caches, caller, ino)


def reply_dots(kernel: Kernel, token: ReaddirToken, position: int, ino: int, parent: int) -> None:
    """Adds "." and ".." to the reply, unless the reader is past them."""
    for number, (name, target) in enumerate([(b".", ino), (b"..", parent)], 1):
        if position < number:
            entry = pyfuse3.EntryAttributes()
            entry.st_ino, entry.st_mode = target, stat.S_IFDIR
            kernel.reply_listed(token, name, entry, number)
