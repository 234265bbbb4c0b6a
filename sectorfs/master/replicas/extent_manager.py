"""The life of an extent: where it is first written, its commit, its readers and its release."""

import errno
from collections.abc import Iterable, Sequence

from cachetools import LRUCache

from sectorfs.auth.tickets import Signer
from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.affinity import Affinities
from sectorfs.master.replicas.catalog import (
    REMEMBERED,
    SCRATCH,
    Catalog,
    Cohort,
    Extent,
    ReplicaPolicy,
)
from sectorfs.master.replicas.grants import GrantTable
from sectorfs.master.replicas.placement import (
    Affinity,
    durable_count,
    read_order,
    wanted,
    write_order,
)
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.replicas.registry import Slave, SlaveRegistry
from sectorfs.master.replicas.shortage import SpaceShortage
from sectorfs.protocol.extents import (
    EXTENT_ID_BYTES,
    GRANT_ID_BYTES,
    MAX_EXTENT,
    MAX_REPLICATION,
    Layout,
    NewExtent,
    Placement,
    Slice,
    Ticket,
)
from sectorfs.protocol.namespace import JOBS_INO

SLAVES_OFFERED = 12


class ExtentManager:
    """Places new extents, checks and records their commits, locates them, and releases them."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        signer: Signer,
        registry: SlaveRegistry,
        catalog: Catalog,
        grants: GrantTable,
        policies: Policies,
        affinities: Affinities,
        shortage: SpaceShortage,
    ) -> None:
        self._store = store
        self._tree = tree
        self._signer = signer
        self._registry = registry
        self._catalog = catalog
        self._grants = grants
        self._policies = policies
        self._affinities = affinities
        self._shortage = shortage
        # Files whose writer was told that one copy will do. That stays true if the policy rises.
        self._offered_one: LRUCache[int, None] = LRUCache(REMEMBERED)

    def place(self, ino: int, host: str, near: str, replication: int, name: bytes) -> Placement:
        """Chooses the slaves for a write, the best first, and how many must acknowledge it."""
        if not 0 <= replication <= MAX_REPLICATION:
            raise SectorError(errno.EINVAL, f"replication must be 1 to {MAX_REPLICATION}")
        inode = self._tree.get(ino)
        policy = self._policies.of(ino)
        copies = durable_count(ReplicaPolicy(replication or policy.replication), self._registry)
        if copies == 1 and inode.is_file and not replication:
            self._offered_one[ino] = None
        slaves = self._candidates(copies, use_reserve=JOBS_INO in (ino, inode.parent))
        if inode.is_folder:
            affinity = self._affinities.of_name(ino, name)
        elif replication or wanted(policy, self._registry) < len(self._registry.slaves):
            affinity = self._affinities.of_file(ino)
        else:
            affinity = Affinity(b"%d" % ino)  # every slave gets a copy in the end
        disks = self._registry.disks_of(near) if near else []
        first = max(disks, key=lambda disk: (disk.writable, disk.room)) if disks else None
        origin = (first.info.host, first.location) if first else (host, self._registry.locate(host))
        order = write_order(slaves, *origin, policy, affinity, first)
        rooms = [(disk.info, disk.room) for disk in disks if disk.writable] if disks[1:] else []
        return Placement([slave.info for slave in order[:SLAVES_OFFERED]], copies, rooms)

    def adopt(
        self,
        session: bytes | None,
        ino: int,
        extents: Sequence[NewExtent],
        slices: Sequence[Slice],
        now: float,
    ) -> None:
        """Checks that the session may use these slices in the file, and records new extents."""
        # The master only moves bytes that the file had, which snapshots may show too.
        policy_of = self._policies.of if session else self._policies.of_content
        policy = SCRATCH if self._tree.get(ino).scratch else policy_of(ino)
        written = {extent.id: extent for extent in extents}
        named = list(dict.fromkeys(piece.extent for piece in slices))
        known = self._catalog.find_all(named)
        for id in named:
            if id in written:
                self._check_written(written[id], session)
            if id in known:
                self._share(known[id], ino, policy)
            elif id in written and not self._grants.has_tombstone(id):
                new = written[id]
                cohort = Cohort((), policy).held_by(receipt.slave for receipt in new.receipts)
                known[id] = Extent(id, new.length, new.checksum, new.synced, cohort)
                self._check_durable(known[id], ino, policy)
                self._catalog.add(known[id])
            else:
                raise SectorError(errno.ESTALE, "the data was removed before it could be used")
        for piece in slices:
            start, end = piece.offset, piece.offset + piece.length
            if piece.extent not in written and session is not None:
                self._signer.check_ticket(piece.ticket, piece.extent, start, end, now)
            if not 0 <= start < end <= known[piece.extent].length:
                raise SectorError(errno.EINVAL, "a slice reaches outside its extent")

    def slices_changed(self, ids: Iterable[bytes]) -> list[Extent]:
        """Releases those that no file uses any more, and returns the others."""
        kept = []
        for extent in self._catalog.find_all(list(set(ids))).values():
            if self._catalog.files_of(extent.id, limit=1):
                self._policies.review(extent, after_removal=True)
                kept.append(extent)
            else:
                self._release(extent)
        return kept

    def locate(
        self,
        rows: Sequence[Slice],
        start: int,
        end: int,
        host: str,
        now: float,
    ) -> Layout:
        """The slices in the range, each with a ticket and with its holders, the nearest first."""
        extents = self._catalog.find_all(list({row.extent for row in rows}))
        location = self._registry.locate(host)
        orders: dict[Cohort, tuple[int, ...]] = {}
        damaged = [slave for slave in self._registry.slaves.values() if slave.backlog.corrupt]
        tickets = self._tickets(rows, now)
        slices = []
        for row in rows:
            id, part = row.extent, row.within(start, end)
            cohort = extents[id].cohort if id in extents else Cohort((), SCRATCH)
            if cohort not in orders:
                trusted = [s for s in self._registry.among(cohort.holders) if not s.revoked]
                order = read_order(trusted, host, location, id)
                # A slave that looks down may still answer. Scratch data is recomputed instead.
                orders[cohort] = tuple(s.id for s in order if s.up or cohort.policy != SCRATCH)
            if part.length:
                ticket = tickets[id, row.offset]
                salvageable = (slave.id for slave in damaged if slave.has_salvageable_copy(id))
                sources = tuple(dict.fromkeys((*orders[cohort], *salvageable)))
                slices.append(Slice(part.position, part.length, id, part.offset, sources, ticket))
        slaves = self._registry.among({id for piece in slices for id in piece.slaves})
        return Layout(start, end, slices, [slave.info for slave in slaves])

    def close_grant(self, grant: bytes, session: bytes) -> None:
        def queue_listings() -> None:
            for slave in self._registry.live():
                slave.backlog.queue_closed_grant(grant)

        if self._grants.close(grant, session):
            self._store.after(queue_listings)

    def tidy(self) -> None:
        if all(slave.up and slave.backlog.is_clean for slave in self._registry.slaves.values()):
            self._grants.drop_ownerless_tombstones()

    def _tickets(self, rows: Sequence[Slice], now: float) -> dict[tuple[bytes, int], Ticket]:
        """By extent and offset. Slices that adjoin share one, since a ticket for a whole extent
        lets a reader on the slave's host read it directly."""
        runs: list[tuple[bytes, list[int], int]] = []  # extent, offsets, end
        for id, offset, length in sorted((row.extent, row.offset, row.length) for row in rows):
            if runs and runs[-1][0] == id and offset <= runs[-1][2]:
                runs[-1][1].append(offset)
                runs[-1] = id, runs[-1][1], max(runs[-1][2], offset + length)
            else:
                runs.append((id, [offset], offset + length))
        tickets = {}
        for id, offsets, end in runs:
            ticket = self._signer.ticket(id, offsets[0], end, now)
            tickets.update({(id, offset): ticket for offset in offsets})
        return tickets

    def _candidates(self, copies: int, use_reserve: bool) -> list[Slave]:
        everyone = self._registry.slaves.values()
        freeing = self._shortage.awaiting_deletions()
        if use_reserve:
            candidates = [slave for slave in everyone if slave.willing and slave.vitals.free]
        else:
            candidates = [slave for slave in self._registry.writable if slave not in freeing]
        if len(candidates) >= copies:
            return candidates
        willing = [slave for slave in everyone if slave.willing]
        if len(willing) < copies:
            raise Unreachable(
                f"a write needs {copies} of the slaves, and {len(willing)} can take one: "
                "see `sector status`"
            )
        awaited = [slave for slave in everyone if not (slave.up or slave.gone or slave.draining)]
        if len({*candidates, *freeing, *awaited}) >= copies:
            self._shortage.has_waiting_writer = True
            raise Unreachable("waiting for deleted data to go, or for a slave with room to return")
        raise SectorError(errno.ENOSPC, "the cluster is full: delete files, or add a slave")

    def _check_written(self, extent: NewExtent, session: bytes | None) -> None:
        if len(extent.id) != EXTENT_ID_BYTES or not 0 < extent.length <= MAX_EXTENT:
            raise SectorError(errno.EINVAL, "an extent's id or length is not valid")
        if not extent.receipts:
            raise SectorError(errno.EACCES, "an extent comes with no receipt")
        self._grants.check_open(extent.id[:GRANT_ID_BYTES], session)
        self._signer.check_receipts(extent)

    def _check_durable(self, extent: Extent, ino: int, policy: ReplicaPolicy) -> None:
        if policy == SCRATCH:
            return
        needed = 1 if ino in self._offered_one else durable_count(policy, self._registry)
        holders = self._registry.among(extent.cohort.holders) if extent.synced else []
        if len(holders) < needed:
            raise SectorError(
                errno.EIO,
                f"the data is on disk at {len(holders)} of the {needed} slaves that it needs",
            )
        if sum(slave.up or not slave.draining for slave in holders) < needed:
            raise Unreachable("the data is on a slave that is being drained, and is down")

    def _share(self, extent: Extent, ino: int, policy: ReplicaPolicy) -> None:
        """Raises a committed extent's policy to satisfy one more file."""
        holders, present = extent.cohort
        if present == SCRATCH:
            self._check_durable(extent, ino, policy)
            self._catalog.move(extent, Cohort(holders, policy))
        elif self._policies.affects_policy(ino):
            self._catalog.move(extent, Cohort(holders, present.joined(policy)))

    def _release(self, extent: Extent) -> None:
        def queue_deletions() -> None:
            for slave in self._registry.among(extent.cohort.holders):
                if slave.up:
                    slave.backlog.queue_deletion(extent.id, extent.length)

        self._catalog.remove(extent)
        self._grants.add_tombstone(extent.id)
        self._store.after(queue_deletions)
