"""Counts every inode afresh while the tree is in use, and corrects the totals that differ.

It reads the inodes in pages, and reads again each page in which one has changed meanwhile. Once no
such page is left, the pages show the tree at one moment. From then on it follows the ledger's
charges, so it can compare the totals at its own pace.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sectorfs.master.meta.changes import EntryAdded, EntryRemoved, InodeCreated, InodeUpdated
from sectorfs.master.meta.inode import OLD_VERSION
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.usage.ledger import (
    IS_FOLDER,
    OWN_SIZE,
    SETS_POLICY,
    UsageLedger,
    pack_folders,
    spread,
)
from sectorfs.master.meta.usage.totals import Amounts, Charge, Folders, add_to

PAGE = 256  # inode numbers
FEW_PAGES = 8
_INODES = (
    f"SELECT ino, nlink, {IS_FOLDER}, parent, uid, {OWN_SIZE}, {SETS_POLICY} FROM inodes "
    f"WHERE ino >= ? AND ino < ? AND parent <> {OLD_VERSION}"
)
_LINKS = "SELECT ino, folders FROM usage_links WHERE ino >= ? AND ino < ?"
_NAMED_IN = "SELECT DISTINCT parent FROM entries WHERE ino = ?"
_COUNTED = "SELECT DISTINCT folder FROM folder_usage WHERE folder > ? ORDER BY folder LIMIT ?"


class Miscount(NamedTuple):
    """One owner's total in one folder, which was wrong."""

    folder: int
    uid: int
    stored: Amounts
    counted: Amounts


class _CountedPage(NamedTuple):
    parents: dict[int, int]  # of its folders, but for tops
    sums: dict[tuple[Folders, int], list[int]]  # by the folders that name the inodes, and owner


class Recount:
    """One pass over all the inodes."""

    def __init__(self, store: Store, ledger: UsageLedger) -> None:
        self._store = store
        self._ledger = ledger
        self._totals = ledger.totals
        self._pages: dict[int, _CountedPage] = {}
        self._changed: set[int] = set()  # pages
        self._counted = defaultdict[int, dict[int, list[int]]](dict)  # by folder and owner

    def run(self) -> Iterator[Miscount | None]:
        """Yields None wherever the caller may let others change the tree."""
        with self._noting_changes():
            yield from self._read_pages()
        for folders, uid, size, files, linked, policies in self._totals.uncommitted:
            self._add([(folders, uid, -size, -files, -linked, -policies)])  # they will follow
        self._totals.followers.append(self._add)
        try:
            yield from self._add_up()
            yield from self._compare()
        finally:
            self._totals.followers.remove(self._add)

    @contextlib.contextmanager
    def _noting_changes(self) -> Iterator[None]:
        def note(change: InodeCreated | InodeUpdated | EntryAdded | EntryRemoved) -> None:
            inode = change.after if isinstance(change, InodeUpdated) else change.inode
            self._changed.add(inode.ino // PAGE)

        kinds = InodeCreated, InodeUpdated, EntryAdded, EntryRemoved
        with self._store.changes.subscribed(kinds, note):
            yield

    def _read_pages(self) -> Iterator[None]:
        page, sql = -1, "SELECT MIN(ino) FROM inodes WHERE ino >= ?"
        while (first := self._store.value(sql, (page + 1) * PAGE)) is not None:
            self._read(page := first // PAGE)
            yield None
        left = len(self._changed) + 1
        while FEW_PAGES < len(self._changed) < left:  # for as long as it gains on the changes
            left = len(self._changed)
            for page in sorted(self._changed):
                self._read(page)
                yield None
        for page in sorted(self._changed):
            self._read(page)

    def _read(self, number: int) -> None:
        self._changed.discard(number)
        page = self._pages[number] = _CountedPage({}, {})
        span = number * PAGE, (number + 1) * PAGE
        links: dict[int, bytes] = dict(self._store.rows(_LINKS, *span))
        for ino, nlink, is_folder, parent, uid, size, policies in self._store.rows(_INODES, *span):
            if not nlink or ino in self._ledger.tops:
                continue
            folders: Folders = (parent,)
            if is_folder:
                page.parents[ino] = parent
            elif nlink > 1:
                folders = tuple(sorted(self._store.column(_NAMED_IN, ino)))
                if folders != (parent,) and links.pop(ino, None) != pack_folders(folders):
                    self._record_links(ino, folders)
            add_to(page.sums, (folders, uid), size, 1, 0, policies)
        for ino in links:
            self._record_links(ino, None)

    def _record_links(self, ino: int, folders: Folders | None) -> None:
        if not self._store.refusal:
            self._ledger.record_links(ino, folders)

    def _add_up(self) -> Iterator[None]:
        def path(folder: int) -> Folders:
            found: dict[int, None] = {}
            while folder not in found:  # a damaged tree may have a loop
                found[folder] = None
                page = self._pages.get(folder // PAGE)
                folder = page.parents.get(folder, folder) if page else folder
            return tuple(found)

        for page in self._pages.values():
            for (folders, uid), (size, files, _, policies) in page.sums.items():
                everywhere, partly = spread(list(map(path, folders)))
                self._add(
                    [(everywhere, uid, size, files, 0, policies), (partly, uid, 0, 0, files, 0)]
                )
            yield None
        self._pages.clear()

    def _add(self, charges: Iterable[Charge]) -> None:
        for folders, uid, size, files, linked, policies in charges:
            for folder in folders:
                add_to(self._counted[folder], uid, size, files, linked, policies)

    def _compare(self) -> Iterator[Miscount | None]:
        folders, after = {*self._counted, *self._totals.folders_in_log()}, OLD_VERSION - 1
        while page := self._store.column(_COUNTED, after, PAGE):
            folders.update(page)
            after = page[-1]
            yield None
        for folder in sorted(folders):
            stored = self._totals.by_owner(folder, only_committed=True)
            counted = {uid: Amounts(*each) for uid, each in self._counted[folder].items()}
            for uid in sorted({*stored, *counted}):
                found = Miscount(
                    folder, uid, stored.get(uid, Amounts()), counted.get(uid, Amounts())
                )
                if found.stored != found.counted:
                    self._correct(found)
                    yield found
            yield None

    def _correct(self, found: Miscount) -> None:
        if not self._store.refusal:
            more = (right - wrong for right, wrong in zip(found.counted, found.stored, strict=True))
            with self._store.transaction():
                self._totals.charge((found.folder,), found.uid, *more)
