"""Guessing which files a program will read next, from the listings that the mount has seen.

No I/O, and no clock. A listing is only a hint here, so an old one costs time but is never wrong.
"""

import bisect
import itertools
import stat
from collections.abc import Container, Iterator
from enum import Enum, auto

from cachetools import LRUCache

from sectorfs.protocol.namespace import Attr, Entry, Listing

REMEMBERED_ENTRIES = 1 << 16
FOLDER_COST = 2  # entries
DEEPEST = 64  # levels. Old listings of folders that have moved since may form a cycle


class Order(Enum):
    """The orders in which programs go through a folder."""

    LISTED = auto()  # tar, grep -r and rsync
    BY_NAME = auto()  # a shell's glob, and git
    AS_MADE = auto()  # cp -r, which sorts by inode, and programs that number their files


class ListedFolder:
    """The entries of a folder, or as many of them as have been seen."""

    __slots__ = ("_arranged", "entries", "parent")

    def __init__(self, parent: int, entries: list[Entry]) -> None:
        self.parent = parent
        self.entries = entries
        self._arranged: dict[Order, tuple[list[Attr], dict[int, int]]] = {}

    def arranged(self, order: Order) -> tuple[list[Attr], dict[int, int]]:
        """Returns the entries' attributes in that order, and each inode's index among them."""
        if order not in self._arranged:
            entries = self.entries
            if order is Order.BY_NAME:
                entries = sorted(entries, key=lambda entry: entry.name)
            elif order is Order.AS_MADE:
                entries = entries[::-1]
            attrs = [entry.attr for entry in entries]
            self._arranged[order] = attrs, {attr.ino: index for index, attr in enumerate(attrs)}
        return self._arranged[order]

    def order_of(self, first: int, second: int) -> tuple[Order, bool] | None:
        """Returns the order in which `second` comes soonest after `first`, and whether no file
        lies between them."""
        steps = {}
        for order in Order:
            attrs, index = self.arranged(order)
            if first not in index or second not in index:
                return None
            between = range(index[first] + 1, index[second])
            if index[first] < index[second] and all(stat.S_ISDIR(attrs[i].mode) for i in between):
                return order, True
            steps[order] = (index[second] - index[first]) % len(attrs)
        return min(steps, key=steps.__getitem__), False


class ListedFolders:
    """The folders that were listed most recently."""

    def __init__(self) -> None:
        self._folders: LRUCache[int, ListedFolder] = LRUCache(
            REMEMBERED_ENTRIES, lambda folder: len(folder.entries) + FOLDER_COST
        )

    def get(self, ino: int) -> ListedFolder | None:
        return self._folders.get(ino)

    def note(self, ino: int, listing: Listing, after: int) -> None:
        """Takes in a page of a listing, which starts after that cookie."""
        entries = listing.entries
        if (after or listing.more) and (known := self.get(ino)):
            last = entries[-1].cookie if listing.more else 1 << 62
            start = bisect.bisect_right(known.entries, after, key=lambda entry: entry.cookie)
            stop = bisect.bisect_right(known.entries, last, key=lambda entry: entry.cookie)
            entries = known.entries[:start] + entries + known.entries[stop:]
        self._folders[ino] = ListedFolder(
            listing.parent, entries[: REMEMBERED_ENTRIES - FOLDER_COST]
        )

    def cookie_before(self, ino: int, name: bytes) -> int:
        """Returns the cookie after which a listing starts at the name, or 0 if that is unknown."""
        entries = folder.entries if (folder := self.get(ino)) else []
        return next((entry.cookie - 1 for entry in entries if entry.name == name), 0)

    def lineage(self, ino: int) -> Iterator[int]:
        """Yields the folder, and then those above it for as long as they are known."""
        for _ in range(DEEPEST):
            yield ino
            if not (folder := self.get(ino)) or folder.parent == ino:
                return
            ino = folder.parent

    def rest_of_folder(self, folder: int, ino: int, order: Order) -> Iterator[Attr]:
        """Yields the folder's other entries, from the one after `ino` round to the one before."""
        if listed := self.get(folder):
            attrs, index = listed.arranged(order)
            if (at := index.get(ino)) is not None:
                positions = itertools.chain(range(at + 1, len(attrs)), range(at))
                yield from map(attrs.__getitem__, positions)

    def rest_of_walk(
        self, folder: int, ino: int, order: Order, entered: Container[int]
    ) -> Iterator[Attr]:
        """Yields what a depth-first walk meets after `ino`. Some walks enter a subfolder where they
        meet it, and some after all the files, so this goes into any that is not yet `entered`."""
        for above in self.lineage(folder):
            if not (listed := self.get(above)):
                return
            attrs, index = listed.arranged(order)
            if (at := index.get(ino)) is None:
                return
            yield from map(attrs.__getitem__, range(at + 1, len(attrs)))
            yield from self._below(attrs, order, entered, DEEPEST)
            ino = above

    def _below(
        self, attrs: list[Attr], order: Order, entered: Container[int], levels: int
    ) -> Iterator[Attr]:
        for attr in attrs if levels else ():
            is_new = stat.S_ISDIR(attr.mode) and attr.ino not in entered
            if is_new and (listed := self.get(attr.ino)):
                children = listed.arranged(order)[0]
                yield from children
                yield from self._below(children, order, entered, levels - 1)
