"""Brings the catalog and what a slave really holds into agreement.

A listing or a heartbeat only makes an extent a suspect. The catalog changes only on the answer to a
direct check, and only if no copy or deletion of that extent overlapped the check.
"""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import xxhash

from sectorfs.master.meta.store.store import Store
from sectorfs.master.replicas.catalog import REMEMBERED, SCRATCH, Catalog, Extent
from sectorfs.master.replicas.grants import GrantTable, Unrecorded
from sectorfs.master.replicas.placement import health
from sectorfs.master.replicas.registry import Slave, SlaveRegistry
from sectorfs.master.replicas.repair import RepairPlanner
from sectorfs.protocol.cluster import CheckResult, Health, Quarantine

log = logging.getLogger(__name__)

EXAMPLES = 3


@dataclass(slots=True)
class SlaveScan:
    """The options and the findings of one comparison of a slave with the catalog."""

    purge: bool = False  # deletes what would be quarantined
    with_sizes: bool = False  # also finds out `unknown_bytes`
    checked: int = 0
    checked_bytes: int = 0
    missing: int = 0
    bad: int = 0
    unknown: int = 0
    unknown_bytes: int = 0
    unknown_examples: list[str] = field(default_factory=list)
    unknown_digest: int = 0
    pending: int = 0

    def add_unknown(self, id: bytes, length: int) -> None:
        self.unknown += 1
        self.unknown_bytes += length
        self.unknown_digest ^= xxhash.xxh3_64_intdigest(id)
        if len(self.unknown_examples) < EXAMPLES:
            self.unknown_examples.append(id.hex())

    def quarantine(self, slave: str) -> Quarantine:
        digest = f"{self.unknown_digest:016x}"
        return Quarantine(slave, self.unknown, self.unknown_bytes, self.unknown_examples, digest)


class Reconciler:
    """Decides what follows from a slave's listings and from its answers to checks."""

    def __init__(
        self,
        store: Store,
        registry: SlaveRegistry,
        catalog: Catalog,
        grants: GrantTable,
        planner: RepairPlanner,
    ) -> None:
        self.to_salvage: set[bytes] = set()  # extents of which a damaged copy has turned up
        self._store = store
        self._registry = registry
        self._catalog = catalog
        self._grants = grants
        self._planner = planner

    def listed(
        self, slave: Slave, ids: Sequence[bytes], scan: SlaveScan, lengths: Sequence[int] = ()
    ) -> None:
        """Queues a check or a deletion for each listed extent that the slave should not have."""
        known = self._catalog.find_all(ids)
        for id, length in zip(ids, lengths or itertools.repeat(0), strict=False):
            if id in known:
                if slave.id not in known[id].cohort.holders:
                    slave.backlog.suspect([id])
                continue
            kind = self._grants.classify(id)
            if kind is Unrecorded.UNKNOWN:
                scan.add_unknown(id, length)
            scan.pending += kind is Unrecorded.PENDING
            if kind is Unrecorded.GARBAGE or (kind is Unrecorded.UNKNOWN and scan.purge):
                slave.backlog.queue_deletion(id)

    def to_delete(self, slave: Slave, deletions: Sequence[bytes]) -> list[bytes]:
        """Those that are still safe to delete, since the copies that were to stay may have gone."""
        known = self._catalog.find_all(deletions)
        needed = {id for id, extent in known.items() if not self._is_replaced(extent)}
        held = set(filter(self._grants.is_protected, deletions))
        slave.backlog.dequeue_deletions(spared := needed | held)
        slave.backlog.suspect(needed)
        slave.quarantined += len(held - known.keys())
        return [id for id in deletions if id not in spared]

    def to_check(self, slave: Slave, ids: Sequence[bytes]) -> dict[bytes, Extent]:
        """The extents that are worth checking, as the catalog has them before the check is sent."""
        return self._catalog.find_all([id for id in ids if id not in slave.backlog.deletions])

    def checked(
        self, slave: Slave, before: Mapping[bytes, Extent], findings: CheckResult, scan: SlaveScan
    ) -> None:
        """Applies a check's findings. `before` is what `to_check` returned."""
        missing, bad, unlike = set(findings.missing), set(findings.bad), set(findings.unlike)
        scan.checked += len(before)
        scan.checked_bytes += sum(extent.length for extent in before.values())
        in_doubt = [
            id
            for id, extent in before.items()
            if id in missing or id in bad or slave.id not in extent.cohort.holders
        ]
        with self._store.transaction():
            for id, extent in self._catalog.find_all(in_doubt).items():
                recorded = slave.id in extent.cohort.holders
                if recorded != (slave.id in before[id].cohort.holders) or self._is_busy(slave, id):
                    continue
                if id in bad and not recorded and self._is_replaced(extent):
                    slave.backlog.queue_deletion(id, extent.length)
                elif id in bad:
                    self._keep_until_replaced(slave, id, is_usable=id not in unlike)
                else:
                    slave.backlog.corrupt.pop(id, None)
                if id not in missing and id not in bad:
                    self._catalog.add_holder(extent, slave.id)
                elif recorded:
                    self._lose(slave, extent, id in bad, scan)

    def recheck_corrupt(self, slave: Slave) -> None:
        corrupt = slave.backlog.corrupt
        known = self._catalog.find_all(list(corrupt))
        due = [id for id in corrupt if id not in known or self._is_replaced(known[id])]
        for id in due:
            del corrupt[id]
        self.listed(slave, due, SlaveScan())

    def _is_busy(self, slave: Slave, id: bytes) -> bool:
        order = self._planner.in_flight.get(id)
        arriving = order is not None and order.slave is slave and not order.remaining
        return arriving or id in slave.backlog.deletions

    def _lose(self, slave: Slave, extent: Extent, is_bad: bool, scan: SlaveScan) -> None:
        self._catalog.drop_holders(extent, [slave.id])
        if extent.cohort.policy != SCRATCH:
            scan.bad += is_bad
            scan.missing += not is_bad
            fault = "bad" if is_bad else "missing"
            log.warning("the copy of extent %s on %s is %s", extent.id.hex(), slave.name, fault)

    def _keep_until_replaced(self, slave: Slave, id: bytes, is_usable: bool) -> None:
        corrupt = slave.backlog.corrupt
        if id in corrupt or len(corrupt) < REMEMBERED:
            if is_usable and not corrupt.get(id):
                self.to_salvage.add(id)
            corrupt[id] = is_usable

    def _is_replaced(self, extent: Extent) -> bool:
        return health(extent.cohort, self._registry) in (Health.HEALTHY, Health.MISPLACED)
