"""What files ask of their copies, and how that reaches their extents."""

import errno
import functools
import itertools
import re
import stat
from collections.abc import Iterable, Iterator

from cachetools import LRUCache

from sectorfs.errors import SectorError, quoted
from sectorfs.master.meta.inode import OLD_VERSION, Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import (
    PAGE,
    REMEMBERED,
    SCRATCH,
    Catalog,
    Cohort,
    Extent,
    ReplicaPolicy,
)
from sectorfs.master.replicas.registry import SlaveRegistry
from sectorfs.protocol.extents import MAX_REPLICATION
from sectorfs.protocol.namespace import WORK_INO

_A_FEW = 4


class Policies:
    """Works out each file's policy, and applies changes of policy to extents in the background."""

    def __init__(self, store: Store, tree: Tree, catalog: Catalog, registry: SlaveRegistry) -> None:
        self._store = store
        self._tree = tree
        self._catalog = catalog
        self._registry = registry
        self._site_lists: LRUCache[int, tuple[str, ...]] = LRUCache(REMEMBERED)
        self._may_be_walking = True

    def parse_replication(self, value: bytes) -> int:
        digits = re.fullmatch(rb"\s*(\d{1,9})[\s\0]*", value)
        if not digits or not 1 <= int(digits[1]) <= MAX_REPLICATION:
            raise SectorError(
                errno.EINVAL,
                f"{quoted(value[:80])} is not a number of copies: give 1 to {MAX_REPLICATION}",
            )
        return int(digits[1])

    def parse_sites(self, value: bytes) -> int:
        """Stores the list of sites, and returns its number for an inode to keep."""
        known = {site.lower(): site for site in self._registry.sites()}
        named = set(re.findall(r"[^\s,;\0]+", value.decode(errors="replace")))
        sites = {known.get(name.strip("/").lower(), "") for name in named}
        if not sites or "" in sites or len(sites) > MAX_REPLICATION:
            raise SectorError(
                errno.EINVAL,
                f"{quoted(value[:80])} is not a list of up to {MAX_REPLICATION} sites: "
                f"choose among {', '.join(sorted(known.values()))}",
            )
        text = ",".join(sorted(sites))
        number: int | None = self._store.value("SELECT id FROM site_lists WHERE sites = ?", text)
        if number is None:
            number = self._store.next_id("site_list")
            self._store.write("INSERT INTO site_lists VALUES (?, ?)", number, text)
            self._store.on_rollback(self._site_lists.clear)
        return number

    def of(self, ino: int) -> ReplicaPolicy:
        """The strongest policy among the file's names. Its own settings override them all."""
        inode = self._tree.find(ino)
        if inode and inode.parent == OLD_VERSION:
            return self._in_snapshots(inode) or ReplicaPolicy()
        if not inode or inode.is_folder or inode.nlink < 2:
            return self._from_settings(*self._tree.policy(ino))
        inherited = set(map(self._tree.policy, self._tree.folders_of(inode)))
        own = ((inode.replication or count, inode.sites or sites) for count, sites in inherited)
        return functools.reduce(ReplicaPolicy.joined, itertools.starmap(self._from_settings, own))

    def of_content(self, ino: int) -> ReplicaPolicy:
        """The file's policy, raised to what it had in the snapshots that still show it."""
        policy, history = self.of(ino), self._tree.history
        inode = self._tree.find(ino) if history.latest else None
        earlier = inode and self._in_snapshots(inode)
        if not (inode and earlier) or policy.joined(earlier) == policy:
            return policy
        for snapshot in list(history.members(history.showing(inode))):
            if not snapshot.holds_copies:
                history.mark(snapshot, "holds_copies")
        return policy.joined(earlier)

    def _in_snapshots(self, inode: Inode) -> ReplicaPolicy | None:
        policies = [self._from_settings(*each) for each in self._tree.history.settings_of(inode)]
        return functools.reduce(ReplicaPolicy.joined, policies) if policies else None

    def _from_settings(self, replication: int, number: int) -> ReplicaPolicy:
        if number and number not in self._site_lists:
            text = self._store.value("SELECT sites FROM site_lists WHERE id = ?", number)
            self._site_lists[number] = tuple(text.split(","))
        return ReplicaPolicy(replication, self._site_lists.get(number, ()))

    def affects_policy(self, ino: int) -> bool:
        """Whether the file's policy counts for the extents that it shares with other files.

        That of a job's file does not, unless the file sets a number of copies.
        """
        inode = self._tree.find(ino)
        if inode and inode.nlink > 1 and not (inode.scratch or inode.replication):
            return any(map(self._affects_policy_there, self._tree.folders_of(inode)))
        return self._affects_policy_there(ino)

    def _affects_policy_there(self, ino: int) -> bool:
        for inode in self._tree.lineage(ino):
            if inode.scratch or inode.ino == WORK_INO:
                return False
            if inode.replication:
                break
        return True

    def review(self, extent: Extent, *, after_removal: bool = False) -> None:
        """Gives the extent the strongest policy among its files."""
        if after_removal:
            if extent.cohort.policy == SCRATCH:
                return
            # The policy can only have fallen, so a few files that want all of it settle that.
            some = self._catalog.files_of(extent.id, _A_FEW)
            if self._most(some) == extent.cohort.policy:
                return
        if policy := self._most(self._catalog.files_of(extent.id)):
            self._catalog.move(extent, Cohort(extent.cohort.holders, policy))

    def changed(self, ino: int) -> None:
        """Queues a walk of everything below `ino`. The queue outlasts a restart."""
        walk = self._store.next_id("policy_walk")
        self._store.write("INSERT INTO policy_walks VALUES (?, ?)", walk, ino)
        self._may_be_walking = True

    def is_walking(self) -> bool:
        if self._may_be_walking:  # every rename asks
            self._may_be_walking = bool(self._store.row("SELECT 1 FROM policy_walks LIMIT 1"))
        return self._may_be_walking

    def walk(self) -> Iterator[None]:
        """Reviews the extents below whatever has changed, a little at each step."""
        while row := self._store.row("SELECT id, ino FROM policy_walks ORDER BY id LIMIT 1"):
            reviewed: LRUCache[bytes, None] = LRUCache(
                REMEMBERED
            )  # many files may share one extent
            for ino in self.files_below(row[1]):
                for page in self._catalog.pages_of(ino):
                    with self._store.transaction():
                        fresh = [id for id in page if id not in reviewed]
                        for extent in self._catalog.find_all(fresh).values():
                            self.review(extent)
                            reviewed[extent.id] = None
                    yield
                yield
            self._store.write("DELETE FROM policy_walks WHERE id = ?", row[0])

    def files_below(self, top: int) -> Iterator[int]:
        """`top` and all below it, folders too. The tree may change between steps."""
        yield top
        stack = [(top, 0)]
        while stack:
            folder, after = stack.pop()
            entries = self._tree.entries(folder, after, PAGE)
            if len(entries) == PAGE:
                stack.append((folder, entries[-1].cookie))
            for entry in entries:
                if stat.S_ISDIR(entry.attr.mode):
                    stack.append((entry.attr.ino, 0))
                yield entry.attr.ino

    def _most(self, files: Iterable[int]) -> ReplicaPolicy | None:
        policies = {self.of_content(ino) for ino in files if self.affects_policy(ino)}
        return functools.reduce(ReplicaPolicy.joined, policies) if policies else None
