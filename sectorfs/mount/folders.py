"""The handlers that list folders, holding one page of each at a time."""

import bisect
import itertools
import stat
from dataclasses import dataclass

import pyfuse3
import trio
from pyfuse3 import ReaddirToken, RequestContext

from sectorfs.client.client import Client
from sectorfs.client.files import Files
from sectorfs.mount.answers import Answer
from sectorfs.mount.caches import Caches, to_kernel
from sectorfs.mount.callers import caller_of
from sectorfs.mount.handlers import handler
from sectorfs.mount.views import Child, Views, is_virtual
from sectorfs.protocol.namespace import Entry, ListFolder, Listing
from sectorfs.protocol.sessions import Caller

DOTS = 2  # the positions that "." and ".." take up, before the master's cookies
SMALLEST_PAGE, LARGEST_PAGE = 128, 4096
USEFUL_SECONDS = 0.2  # what must be left of an entry's time-out, or each stat would ask again


@dataclass(slots=True)
class Page:
    listing: Listing
    after: int
    asked: float


class OpenFolder:
    def __init__(self, client: Client, caches: Caches, caller: Caller, ino: int) -> None:
        self._client = client
        self._caches = caches
        self._caller = caller
        self._ino = ino
        self._page: Page | None = None

    async def read(self, position: int, token: ReaddirToken) -> None:
        after = max(position - DOTS, 0)
        page = self._page
        if position == 0 or page is None or after < page.after:
            page = await self._fetch(after, LARGEST_PAGE)
            first, just_fetched = 0, True
        else:
            entries = page.listing.entries
            first = bisect.bisect_right(entries, after, key=lambda entry: entry.cookie)
            spent = (
                page.listing.more if first == len(entries) else self._is_old(page, entries[first])
            )
            if just_fetched := spent:
                # A slow reader gets small pages, since it would not use up large ones in time.
                page = await self._fetch(after, min(max(2 * first, SMALLEST_PAGE), LARGEST_PAGE))
                first = 0
        reply_dots(token, position, self._ino, page.listing.parent)
        entries = page.listing.entries
        all_fresh = just_fetched or self._is_untouched(page)
        for index in range(first, len(entries)):
            entry = entries[index]
            if not all_fresh and index > first and self._is_old(page, entry):
                return
            told = self._caches.tell_entry((self._ino, entry.name), Answer(entry.attr, page.asked))
            if not pyfuse3.readdir_reply(token, entry.name, told, entry.cookie + DOTS):
                return

    async def _fetch(self, after: int, limit: int) -> Page:
        asked = trio.current_time()
        listing = await self._client.call(ListFolder(self._caller, self._ino, after, limit))
        self._page = Page(listing, after, asked)
        return self._page

    def _is_untouched(self, page: Page) -> bool:
        return self._caches.answers.trust_all(page.asked, trio.current_time()) >= USEFUL_SECONDS

    def _is_old(self, page: Page, entry: Entry) -> bool:
        """The kernel would take old attributes for news, and cut its pages to an old size."""
        trust, now = self._caches.answers.trust, trio.current_time()
        answer = Answer(entry.attr, page.asked)
        name = (self._ino, entry.name)
        return min(trust(entry.attr.ino, answer, now), trust(name, answer, now)) < USEFUL_SECONDS


class OpenVirtualFolder:
    def __init__(self, views: Views, caller: Caller, ino: int) -> None:
        self._views = views
        self._caller = caller
        self._ino = ino
        self._pages = views.pages(caller, ino)
        self._page: list[Child] = []
        self._first = 0  # the index of the page's first child

    async def read(self, position: int, token: ReaddirToken) -> None:
        index = max(position - DOTS, 0)
        if position == 0 or index < self._first:
            self._pages = self._views.pages(self._caller, self._ino)
            self._page, self._first = [], 0
        while index >= self._first + len(self._page):
            if (page := await anext(self._pages, None)) is None:
                break
            self._first += len(self._page)
            self._page = page
        reply_dots(token, position, self._ino, self._ino)
        for number, child in enumerate(self._page[index - self._first :], index + 1):
            if not pyfuse3.readdir_reply(token, child.name, to_kernel(child.attr), number + DOTS):
                return
            self._views.remember(child)


class Folders:
    def __init__(self, files: Files, caches: Caches, views: Views) -> None:
        self._files = files
        self._client = files.client
        self._caches = caches
        self._views = views
        self._open: dict[int, OpenFolder | OpenVirtualFolder] = {}
        self._numbers = itertools.count(1)

    @handler
    async def opendir(self, ino: int, context: RequestContext) -> int:
        fh = next(self._numbers)
        if is_virtual(ino):
            self._open[fh] = OpenVirtualFolder(self._views, caller_of(context), ino)
        else:
            self._open[fh] = OpenFolder(self._client, self._caches, caller_of(context), ino)
        return fh

    @handler
    async def readdir(self, fh: int, position: int, token: ReaddirToken) -> None:
        await self._open[fh].read(position, token)

    @handler
    async def releasedir(self, fh: int) -> None:
        del self._open[fh]

    @handler
    async def fsyncdir(self, fh: int, data_only: bool) -> None:
        """Any other change of names is durable by the time that it returns."""
        await self._files.filling.require_names()


def reply_dots(token: ReaddirToken, position: int, ino: int, parent: int) -> None:
    for number, (name, target) in enumerate([(b".", ino), (b"..", parent)], 1):
        if position < number:
            entry = pyfuse3.EntryAttributes()
            entry.st_ino, entry.st_mode = target, stat.S_IFDIR
            pyfuse3.readdir_reply(token, name, entry, number)
