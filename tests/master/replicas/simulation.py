"""The real placement and repair code on a real store, with slaves that are only sets of ids.

Orders take a random time, so they cross each other as they do on a network. Every deletion is
checked against what the disks truly hold.
"""

import heapq
import itertools
import random
import stat
from collections import Counter, defaultdict
from pathlib import Path

from sectorfs.auth.tickets import MasterSigner
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.postgres import Postgres
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas import files, fsck
from sectorfs.master.replicas.catalog import SCRATCH
from sectorfs.master.replicas.placement import health, read_order, wanted
from sectorfs.master.replicas.reconciler import SlaveScan
from sectorfs.master.replicas.registry import SlaveRegistry
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.master.replicas.topology import Topology
from sectorfs.protocol.cluster import CheckResult, Register, Vitals
from sectorfs.protocol.extents import NewExtent, Slice
from sectorfs.protocol.namespace import ROOT_INO

MIB = 1 << 20
GRACE = 60.0
SESSION = b"session"
TICK = 0.25


def client_at(site):
    return f"10.{site}.255.1"


class World:
    def __init__(
        self, database, sites=1, racks=3, per_rack=1, seed=0, capacity=1 << 40, rate=1 << 30
    ):
        self.random = random.Random(seed)
        self.now = 0.0
        self.database = database  # a path, or PostgreSQL's URL
        self.rate = rate
        places = itertools.product(range(1, sites + 1), range(1, racks + 1), range(1, per_rack + 1))
        self.hosts = {f"slave-{n}": "10.%d.%d.%d" % at for n, at in enumerate(places, 1)}  # noqa: UP031
        self.topology = Topology(
            "".join(
                f"10.{site}.{rack}.0/24 /site-{site}/rack-{rack}\n"
                for site in range(1, sites + 1)
                for rack in (*range(1, racks + 2), 255)
            )
        )
        self.capacity = defaultdict(lambda: capacity)
        self.disks = defaultdict(dict)  # by slave's name: lengths by extent
        self.rotten = defaultdict(set)  # of which only a full read knows
        self.known_bad = defaultdict(set)
        self.marks = {}
        self.sent = []  # time, extent, source, target
        self.deleted = Counter()
        self.failure_rate = 0.0
        self._numbers = itertools.count()
        self.start_master()

    def start_master(self, slaves=None):
        if isinstance(self.database, Path):
            self.store = Store(Sqlite(self.database))
            self.store.database.execute("PRAGMA synchronous = OFF")
            self.store.database.sync = lambda: None
        else:
            self.store = Store(Postgres(self.database))
        self.tree = Tree(self.store)
        self.tree.create_root(0, 0)
        self.registry = SlaveRegistry(self.store, self.topology, GRACE, self.now)
        self.state = ReplicaState(
            self.store, self.tree, MasterSigner(b"secret"), self.registry, self.rate
        )
        self.catalog = self.state.catalog
        self.grant = self.state.grants.open(SESSION)
        self._events = []
        self._asked = set()  # backlogs with a check or a deletion in flight
        for name in self.hosts if slaves is None else slaves:
            self.start(name)

    def stop_master(self):
        self.store.commit()
        for slave in self.registry.live():
            self.marks[slave.name] = self.state.grants.watermark
        self.store.close()

    def start(self, name, host=None):
        self.hosts[name] = host or self.hosts[name]
        self.state.grants.check_watermark(self.marks.get(name, b""), name)
        request = Register(name.encode(), 1, self._vitals(name))
        return self.registry.join(name, self.hosts[name], request)

    def stop(self, name):
        self.registry.leave(self.registry.named(name), self.now)

    def names_at(self, site):
        return [name for name, host in self.hosts.items() if host.startswith(f"10.{site}.")]

    def make(self, name=None, parent=ROOT_INO, folder=False, **columns):
        mode = stat.S_IFDIR | 0o755 if folder else stat.S_IFREG | 0o644
        ino = self.tree.make(mode, 0, 0, parent, nlink=1 + folder).ino
        self.tree.add_entry(parent, name or b"file-%d" % ino, ino)
        if folder:
            self.tree.update(parent, nlink=self.tree.get(parent).nlink + 1)
        if columns:
            self.tree.update(ino, **columns)
        return ino

    def upload(self, ino, length=MIB, site=1, synced=True, copies=None):
        """Stores an extent as a client would, and commits nothing."""
        placement = self.state.extent_manager.place(ino, client_at(site), "", 0, b"")
        id = self.grant + self.random.randbytes(8)
        receipts = []
        for info in placement.slaves[: copies or placement.copies]:
            self._store_copy(info.name, id, length)
            receipts.append(self.state.signer.receipt(info.id, id, length, 2**64 - 1, synced))
        return NewExtent(id, length, 2**64 - 1, synced, receipts)

    def commit(self, ino, extent, session=SESSION):
        self.lay(
            ino, [Slice(self.tree.get(ino).size, extent.length, extent.id, 0)], [extent], session
        )

    def lay(self, ino, slices, extents=(), session=SESSION):
        with self.store.transaction():
            self.state.extent_manager.adopt(session, ino, extents, slices, self.now)
            for piece in slices:
                row = (ino, piece.position, piece.length, piece.extent, piece.offset)
                self.store.write("INSERT INTO slices VALUES (?, ?, ?, ?, ?)", *row)
                end = piece.position + piece.length
                self.tree.update(ino, size=end, allocated=end)

    def write(self, name=None, parent=ROOT_INO, extents=1, length=MIB, site=1, **columns):
        ino = self.make(name, parent, **columns)
        for _ in range(extents):
            self.commit(ino, self.upload(ino, length, site))
        return ino

    def layout(self, ino, site=1, start=0, end=1 << 60):
        sql = "SELECT position, length, extent, extent_offset FROM slices WHERE ino = ?"
        rows = [Slice(*row) for row in self.store.rows(sql, ino)]
        return self.state.extent_manager.locate(rows, start, end, client_at(site), self.now)

    def clone(self, ino, parent=ROOT_INO, **columns):
        copy = self.make(None, parent, **columns)
        self.lay(copy, self.layout(ino).slices)
        return copy

    def remove(self, ino):
        with self.store.transaction():
            extents = self.extents_of(ino)
            self.store.write("DELETE FROM slices WHERE ino = ?", ino)
            folder, name = self.tree.names(ino)[0]
            self.tree.drop_entries(folder, {name: self.tree.get(ino)})
            self.tree.erase(self.tree.update(ino, nlink=0))
            self.state.extent_manager.slices_changed(extents)

    def set_policy(self, ino, replication=0, sites=b"", walk=True):
        number = self.state.policies.parse_sites(sites) if sites else 0
        self.tree.update(ino, replication=replication, sites=number)
        self.state.policies.changed(ino)
        if walk:
            list(self.state.policies.walk())

    def extents_of(self, ino):
        return self.store.column("SELECT extent FROM slices WHERE ino = ?", ino)

    def disks_with(self, extent):
        return {name for name, disk in self.disks.items() if extent in disk}

    def holders(self, ino):
        """The slaves that are up and truly hold the file, which each must do whole."""
        (names,) = {frozenset(self.disks_with(extent)) for extent in self.extents_of(ino)}
        return [slave for slave in self.registry.live() if slave.name in names]

    def names(self, ino):
        return {slave.name for slave in self.holders(ino)}

    def sites(self, ino):
        return sorted(slave.location.site for slave in self.holders(ino))

    def health(self, ino):
        return files.file_health(self.state, ino)

    def states(self):
        return {health(cohort, self.registry) for cohort in self.catalog.counts}

    def complaints(self):
        return list(filter(None, fsck.check_metadata(self.state)))

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._tick()

    def settle(self):
        for _ in range(20_000):
            self._tick()
            backlogs = [slave.backlog for slave in self.registry.live()]
            pending = any(b.deletions or b.suspects or b.closed_grants for b in backlogs)
            if self.state.planner.is_idle and not pending and not self._events:
                return
        raise AssertionError("repair never came to rest")

    def pass_grace(self):
        self.now += GRACE
        self.settle()

    def scrub(self):
        for name, rotten in self.rotten.items():
            self.known_bad[name] |= rotten
        for slave in self.registry.live():
            slave.backlog.needs_inventory = True

    def assert_disks_match_the_catalog(self):
        recorded = defaultdict(set)
        for cohort in self.catalog.counts:
            for extent in itertools.chain.from_iterable(self.catalog.pages(cohort)):
                for slave in self.registry.among(cohort.holders):
                    recorded[slave].add(extent.id)
        for slave in self.registry.live():
            assert recorded[slave] == self.disks[slave.name].keys(), slave.name

    def _tick(self):
        while True:
            for order in self.state.planner.plan(self.now):
                self._later(
                    self._trim if order.remaining else self._copy, order, order.slave.backlog
                )
            if not self.state.planner.has_more:
                break
        for slave in self.registry.live():
            self._attend(slave)
        self.now += TICK
        while self._events and self._events[0][0] <= self.now:
            _, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.store.commit()

    def _later(self, action, *arguments):
        when = self.now + self.random.uniform(0, 3 * TICK)
        heapq.heappush(self._events, (when, next(self._numbers), action, arguments))

    def _vitals(self, name):
        total, slave = self.capacity[name], self.registry.find(name)
        used = sum(self.disks[name].values())
        return Vitals(total, total - used, draining=bool(slave and slave.draining))

    def _store_copy(self, name, id, length):
        self.disks[name][id] = length
        self.rotten[name].discard(id)
        self.known_bad[name].discard(id)
        self.registry.report(self.registry.named(name), self._vitals(name))

    def _is_sound(self, slave, id):
        if id in self.rotten[slave.name]:
            self.known_bad[slave.name].add(id)
        if id not in self.disks[slave.name] or id in self.rotten[slave.name]:
            slave.backlog.suspect([id])
            return False
        return True

    def _copy(self, order, backlog):
        target, failed = order.slave, set()
        for extent in order.extents:
            live = [slave for slave in self.registry.among(extent.cohort.holders) if slave.up]
            nearest = read_order(live, target.info.host, target.location, extent.id)
            source = next((slave for slave in nearest if self._is_sound(slave, extent.id)), None)
            if source and target.backlog is backlog:
                self._store_copy(target.name, extent.id, extent.length)
                self.sent.append((self.now, extent.id, source, target))
            else:
                failed.add(extent.id)
            if self.random.random() < self.failure_rate:  # the answer is lost
                failed.add(extent.id)
        self._later(self._answer, self.state.planner.copied, order, failed, backlog)

    def _trim(self, order, backlog):
        failed = {
            extent.id
            for extent in order.extents
            if not all(
                holder.up and self._is_sound(holder, extent.id) for holder in order.remaining
            )
        }
        self._later(self._answer, self.state.planner.verified, order, failed, backlog)

    def _answer(self, report, order, failed, backlog):
        if order.slave.backlog is not backlog:
            failed = {extent.id for extent in order.extents}
        report(order, failed, self.now)

    def _attend(self, slave):
        backlog, disk, reconciler = slave.backlog, self.disks[slave.name], self.state.reconciler
        if slave.draining != slave.vitals.draining:
            self.registry.report(slave, self._vitals(slave.name))
        if backlog.needs_inventory:
            backlog.needs_inventory = False
            reconciler.listed(slave, list(disk), scan := SlaveScan())
            slave.quarantined = scan.unknown
            backlog.suspect(e.id for page in self.catalog.pages_on(slave.id) for e in page)
        while backlog.closed_grants:
            grant = backlog.closed_grants.pop()
            reconciler.listed(slave, [id for id in disk if id.startswith(grant)], SlaveScan())
        if slave.vitals.draining and backlog.awaits_commits:
            reconciler.listed(slave, list(disk), scan := SlaveScan())
            backlog.awaits_commits = bool(scan.pending)
        if backlog.corrupt:
            reconciler.recheck_corrupt(slave)
        if id(backlog) in self._asked or not (backlog.deletions or backlog.suspects):
            return
        self._asked.add(id(backlog))
        if backlog.deletions and (not backlog.suspects or self.random.random() < 0.5):
            self._later(self._delete, slave, backlog, list(backlog.deletions))
        else:
            before = reconciler.to_check(slave, sorted(backlog.suspects))
            backlog.suspects.clear()
            self._later(self._look, slave, backlog, before)

    def _look(self, slave, backlog, before):
        missing = [id for id in before if id not in self.disks[slave.name]]
        findings = CheckResult(missing, [id for id in before if id in self.known_bad[slave.name]])
        self._later(self._checked, slave, backlog, before, findings)

    def _checked(self, slave, backlog, before, findings):
        self._asked.remove(id(backlog))
        if slave.backlog is backlog:
            self.state.reconciler.checked(slave, before, findings, SlaveScan())

    def _delete(self, slave, backlog, ids):
        self._asked.remove(id(backlog))
        if slave.backlog is not backlog:
            return
        ids = self.state.reconciler.to_delete(slave, ids)
        for extent in self.catalog.find_all(ids).values():
            assert slave.id not in extent.cohort.holders, "a recorded copy was deleted"
        for extent_id in ids:
            self.disks[slave.name].pop(extent_id, None)
            self.rotten[slave.name].discard(extent_id)
            self.known_bad[slave.name].discard(extent_id)
            self.deleted[slave.name] += 1
        backlog.dequeue_deletions(ids)
        self.registry.report(slave, self._vitals(slave.name))

    def least_margin(self):
        """The copies on the disks less the wanted count, for the extent that is worst off."""
        copies = Counter(itertools.chain.from_iterable(self.disks.values()))
        return min(
            copies[extent.id] - wanted(cohort.policy, self.registry)
            for cohort in self.catalog.counts
            if cohort.policy != SCRATCH
            for page in self.catalog.pages(cohort)
            for extent in page
        )
