"""Opening and reading small files ahead of a program that reads through a folder or a tree.

A thread earns credit with each small file that it opens, and the mount spends that on the files
that it expects next. A right guess earns more than it cost, and any other open earns little. So the
prefetching grows quickly while it is right, and what it wastes stays in proportion to what the
program uses. In a folder that no guess has led to, the thread starts afresh: nothing is spent until
it has opened several files, so a program that wants one file is served only that.
"""

import itertools
import math
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

import trio

from sectorfs.client.files.file import File
from sectorfs.client.files.files import Files
from sectorfs.client.files.prefetch import OpenBatch
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.metadata import ExpiringMap
from sectorfs.mount.cache.read_order import ListedFolders, Order
from sectorfs.protocol.bulk import MAX_BULK_SIZE
from sectorfs.protocol.files import Open
from sectorfs.protocol.namespace import JOBS_INO, Attr
from sectorfs.protocol.sessions import Caller

FEWEST_OPENS = 3  # in one folder, before anything is fetched ahead
FEWEST_MISSES = 8  # or else in any folders, in a row
MOST_UNREAD = 2  # opens since a thread last read, beyond which only handles are fetched for it
IDLE_SECONDS = 3.0  # after which a thread starts afresh
# Credit is counted in bytes, and a file costs its size and FILE_COST.
FILE_COST = 32 << 10
LEAST_SPENT = 8 * FILE_COST  # at once
MOST_AHEAD = 512 * FILE_COST
HIT_EARNS, MISS_EARNS = 3.0, 0.5  # times the file's cost
MOST_EXAMINED = 2048  # entries, for one guess
MOST_REMEMBERED = 1 << 14  # files and folders of one thread


@dataclass(slots=True)
class Reader:
    """What one thread has lately opened."""

    credit: float = LEAST_SPENT
    misses: int = 0  # in a row
    unread_opens: int = MOST_UNREAD
    is_on_course: bool = False  # a guess has been right since it entered the folder
    opened: set[int] = field(default_factory=set)
    entered: set[int] = field(default_factory=set)  # the folders above those files
    folder: int = 0  # of the latest file
    ino: int = 0
    opens_in_folder: int = 0
    step: tuple[int, int, int] = 0, 0, 0  # a folder, and the latest two files opened in one
    has_moved: bool = False  # from one folder to another
    hits_until_guess: int = 0
    order: Order = Order.LISTED
    skips_files: bool = False


class ReadPrefetcher:
    """Answers opens for reading, from the files that were opened ahead if it can."""

    def __init__(self, files: Files, caches: MountCaches, listed: ListedFolders) -> None:
        self._files = files
        self._ahead = files.prefetcher
        self._caches = caches
        self._listed = listed
        self._readers: ExpiringMap[tuple[int, Caller], tuple[Reader, float] | None] = ExpiringMap(
            IDLE_SECONDS
        )

    def reader(self, caller: Caller, pid: int) -> Reader:
        now = trio.current_time()
        reader, seen = self._readers.get((pid, caller), None) or (None, -math.inf)
        if reader is None or now > seen + IDLE_SECONDS:
            reader = Reader()
        self._readers.put((pid, caller), (reader, now), now)
        return reader

    async def open(self, request: Open, reader: Reader) -> File | None:
        """Returns None if the master must be asked, and may start to fetch what comes next."""
        caller, ino = request.caller, request.ino
        is_hit = self._ahead.has(caller, ino)
        if ino not in reader.opened:
            self._follow(reader, caller, ino, is_hit)
        if not is_hit or not (taken := await self._ahead.take(caller, ino)):
            return None
        opened, batch = taken
        if self._is_current(ino, batch):
            return self._files.adopt(request, opened)
        self._files.client.closes.add([opened.handle])
        return None

    def _is_current(self, ino: int, batch: OpenBatch) -> bool:
        if self._files.is_open(ino):  # it may have buffered changes
            return False
        trust, now = self._caches.metadata.trust_since, trio.current_time()
        return all(trust(each, batch.asked, now) for each in (ino, *batch.folders))

    def _follow(self, reader: Reader, caller: Caller, ino: int, is_hit: bool) -> None:
        folder = self._caches.dentries.folder_of(ino)
        if folder in (0, JOBS_INO):
            return
        self._advance(reader, folder, ino)
        size = self._caches.size_replied(ino)
        if size > MAX_BULK_SIZE:
            return
        reader.misses = 0 if is_hit else reader.misses + 1
        reader.is_on_course |= is_hit
        if not reader.is_on_course and reader.opens_in_folder < FEWEST_OPENS:
            reader.credit = min(reader.credit, LEAST_SPENT)
            if reader.misses < FEWEST_MISSES:
                return
        earned = (size + FILE_COST) * (HIT_EARNS if is_hit else MISS_EARNS)
        reader.credit = min(reader.credit + earned, MOST_AHEAD)
        reader.hits_until_guess = reader.hits_until_guess - 1 if is_hit else 0
        if reader.hits_until_guess <= 0 and reader.credit >= LEAST_SPENT:
            self._guess(reader, caller)

    def _advance(self, reader: Reader, folder: int, ino: int) -> None:
        if len(reader.opened) + len(reader.entered) >= MOST_REMEMBERED:
            reader.opened.clear()
            reader.entered.clear()
        reader.opened.add(ino)
        reader.unread_opens += 1
        if folder == reader.folder:
            reader.step = folder, reader.ino, ino
            reader.opens_in_folder += 1
        else:
            reader.has_moved, reader.opens_in_folder = bool(reader.folder), 1
            reader.is_on_course = False
            for above in self._listed.lineage(folder):
                if above in reader.entered:
                    break
                reader.entered.add(above)
        reader.folder, reader.ino = folder, ino

    def _guess(self, reader: Reader, caller: Caller) -> None:
        """Spends the reader's credit on the next files that are not yet on their way."""
        inos, to_read, ahead, room = [], set(), 0, MOST_AHEAD
        for attr in itertools.islice(self._expected(reader), MOST_EXAMINED):
            if not stat.S_ISREG(attr.mode) or attr.size > MAX_BULK_SIZE:
                continue
            if attr.ino in reader.opened:
                continue
            cost = attr.size + FILE_COST
            if not self._ahead.has(caller, attr.ino):
                if reader.credit <= 0:
                    break
                reader.credit -= cost
                inos.append(attr.ino)
                if reader.unread_opens <= MOST_UNREAD and not self._caches.has_pages(attr):
                    to_read.add(attr.ino)
            ahead, room = ahead + 1, room - cost
            if room <= 0:
                break
        reader.hits_until_guess = ahead // 2
        self._ahead.start(caller, list(dict.fromkeys(inos)), to_read)

    def _expected(self, reader: Reader) -> Iterator[Attr]:
        """A guess goes beyond the folder only for a reader that has moved, and takes every file."""
        listed = self._listed.get(reader.step[0])
        if listed and (found := listed.order_of(*reader.step[1:])):
            reader.order, reader.skips_files = found[0], not found[1]
        if reader.has_moved and not reader.skips_files:
            return self._listed.rest_of_walk(
                reader.folder, reader.ino, reader.order, reader.entered
            )
        return self._listed.rest_of_folder(reader.folder, reader.ino, reader.order)
