"""Keeps a file's extents on the same slaves, and FILE.idx beside FILE."""

import os
from collections.abc import Iterable

from cachetools import LRUCache

from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import REMEMBERED, Catalog
from sectorfs.master.replicas.placement import Affinity
from sectorfs.protocol.extents import INDEX_SUFFIX


class Affinities:
    """Works out which slaves a file's next extent should prefer."""

    def __init__(self, tree: Tree, catalog: Catalog) -> None:
        self._tree = tree
        self._catalog = catalog
        self._chosen: LRUCache[bytes, tuple[int, ...]] = LRUCache(
            REMEMBERED
        )  # by seed; not yet committed

    def of_file(self, ino: int) -> Affinity:
        names = self._tree.names(ino)
        affinity = self.of_name(*names[0]) if names else Affinity(b"%d" % ino)
        return affinity._replace(preferred=affinity.preferred or self._catalog.holders_at_end(ino))

    def of_name(self, folder: int, name: bytes) -> Affinity:
        if not name:
            return Affinity(os.urandom(8))
        # The seed is the older inode if there is one, as it may have been placed before its naming.
        pair = self.pair(folder, name)
        seed = b"%d" % min(pair) if pair else b"%d/%s" % (folder, name.removesuffix(INDEX_SUFFIX))
        if chosen := self._chosen.get(seed):
            return Affinity(seed, chosen)
        return Affinity(seed, next(filter(None, map(self._catalog.holders_at_end, pair)), ()))

    def of_extent(self, extent: bytes) -> Affinity:
        files = self._catalog.files_of(extent, limit=1)
        return self.of_file(files[0]) if files else Affinity(extent)

    def pair(self, folder: int, name: bytes) -> list[int]:
        """FILE and FILE.idx, or the one that exists, given the name of either."""
        data = name.removesuffix(INDEX_SUFFIX)
        found = (self._tree.child(folder, member) for member in (data, data + INDEX_SUFFIX))
        return [inode.ino for inode in found if inode and inode.is_file]

    def group_of(self, ino: int) -> list[int]:
        """The files that are placed together with this one, itself included."""
        names = self._tree.names(ino)
        return self.pair(*names[0]) if names else [ino]

    def remember(self, affinity: Affinity, slaves: Iterable[int]) -> None:
        """Makes the file's other extents follow this choice, before the catalog shows it."""
        self._chosen[affinity.seed] = tuple(slaves)
