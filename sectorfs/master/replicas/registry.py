"""The slaves that have joined, and the state that each is in."""

import difflib
import errno
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
from cachetools import LRUCache

from sectorfs.errors import SectorError, quoted
from sectorfs.master.meta.store.store import Store
from sectorfs.master.replicas.backlog import SlaveBacklog
from sectorfs.master.replicas.catalog import REMEMBERED
from sectorfs.master.replicas.size import grown, store_size, stored_size
from sectorfs.master.replicas.topology import UNLISTED, Location, Topology, canonical
from sectorfs.protocol.cluster import ExpectedSize, Register, Vitals, reserve
from sectorfs.protocol.disks import FIRST_DISK, MAX_DISKS, host_name, slave_name
from sectorfs.protocol.extents import SlaveInfo

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Slave:
    """What the master knows of one slave, whether it is up or down."""

    info: SlaveInfo
    store: bytes
    down_since: float | None
    draining: bool = False
    gone: bool = False  # down for longer than the grace period, so its copies no longer count
    revoked: bool = False  # its certificate was, so it gets no grace and no readers
    location: Location = UNLISTED
    vitals: Vitals = field(default_factory=lambda: Vitals(0, 0))
    backlog: SlaveBacklog = field(default_factory=SlaveBacklog)
    quarantined: int = 0
    origin: str = ""  # the address that it last connected from

    @property
    def id(self) -> int:
        return self.info.id

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def host_name(self) -> str:
        """The name in its certificate, which the host's other disks share."""
        return host_name(self.name)

    @property
    def domain(self) -> str:
        """Its failure domain: the host that it is on."""
        return self.info.failure_domain

    def is_at(self, host: str) -> bool:
        return host in (self.info.host, self.domain)

    @property
    def up(self) -> bool:
        return self.down_since is None

    @property
    def room(self) -> int:
        return max(0, self.vitals.free - reserve(self.vitals.total))

    @property
    def willing(self) -> bool:
        """Whether it would take a write, if it had the room.

        After a drain is cancelled, it takes copies at once. It refuses clients until it hears of
        that, and they turn to another slave.
        """
        return self.up and not (self.draining or self.vitals.fault)

    @property
    def writable(self) -> bool:
        return self.willing and self.room > 0

    def has_salvageable_copy(self, extent: bytes) -> bool:
        """Whether it holds a corrupt copy whose other blocks can be read."""
        return self.backlog.corrupt.get(extent, False)


def hosts_of(slaves: Iterable[Slave]) -> set[str]:
    return {slave.domain for slave in slaves}


class SlaveRegistry:
    """Keeps the slaves with their locations and states, and the size that the cluster should be."""

    def __init__(self, store: Store, topology: Topology, grace: float, now: float) -> None:
        self.version = 0  # grows with each change that bears on where copies belong
        self.started = now
        self.slaves: dict[int, Slave] = {}
        self.writable: list[Slave] = []
        self.open_sites: set[str] = set()  # those with a writable slave
        self.open_racks: set[Location] = set()
        self.open_hosts: set[str] = set()
        self.size = self._least_size = stored_size(store)
        self._store = store
        self._grace = grace
        self._clients: LRUCache[str, Location] = LRUCache(REMEMBERED)
        for id, name, store_id, host, port, socket, draining, domain in store.rows(
            "SELECT id, name, store, host, port, socket, draining, failure_domain FROM slaves "
            "WHERE forgotten = 0 ORDER BY id"
        ):
            info = SlaveInfo(id, name, host, port, "", socket, domain)
            self.slaves[id] = Slave(info, store_id, down_since=now, draining=bool(draining))
        self.relocate(topology)

    def among(self, ids: Iterable[int]) -> list[Slave]:
        """The slaves with these ids, except those that were forgotten."""
        return [self.slaves[id] for id in ids if id in self.slaves]

    def live(self) -> list[Slave]:
        return [slave for slave in self.slaves.values() if slave.up]

    def with_salvageable_copy(self, extent: bytes) -> list[Slave]:
        return [slave for slave in self.slaves.values() if slave.has_salvageable_copy(extent)]

    def find(self, name: str) -> Slave | None:
        return next((slave for slave in self.slaves.values() if slave.name == name), None)

    def on_host(self, host: str) -> list[Slave]:
        """The slaves on a host, given any name or address that one of them has for it."""
        host = canonical(host)
        domains = hosts_of(slave for slave in self.slaves.values() if slave.is_at(host))
        return [slave for slave in self.slaves.values() if slave.domain in domains]

    def disks_of(self, name: str) -> list[Slave]:
        """The slaves that have the same certificate as the one of this name."""
        host = host_name(name)
        return [slave for slave in self.slaves.values() if slave.host_name == host]

    def called(self, name: str) -> list[Slave]:
        """One slave for HOST:DISK, and all that share the certificate for a plain name."""
        if ":" not in name:
            return self.disks_of(name)
        slave = self.find(name.removesuffix(f":{FIRST_DISK}"))
        return [slave] if slave else []

    def exact_name(self, slave: Slave) -> str:
        """What a command takes for this slave alone."""
        has_more = len(self.called(slave.name)) > 1
        return slave_name(slave.name, FIRST_DISK) if has_more else slave.name

    def meant_by(self, name: str) -> list[Slave]:
        """The slaves of that name, or else those at that address."""
        return self.called(name) or self.on_host(name) or [self.named(name)]

    def named(self, name: str) -> Slave:
        if slave := self.find(name):
            return slave
        fix = self.suggestion_for(name) or "`sector status` lists them"
        raise SectorError(errno.ENOENT, f"there is no slave or host {quoted(name[:80])}: {fix}")

    def suggestion_for(self, name: str) -> str:
        """Offers the slave or host that a misspelt name is nearest to, if there is one."""
        known = {each.lower(): each for s in self.slaves.values() for each in (s.name, s.host_name)}
        near = difflib.get_close_matches(name[:80].lower(), known, n=1)
        return f"did you mean {known[near[0]]}?" if near else ""

    def sites(self) -> set[str]:
        """Those that have a slave, or that the topology file expects one in."""
        joined = (slave.location for slave in self.slaves.values())
        return {location.site for location in (*joined, *self._topology.locations.values())}

    def locate(self, host: str) -> Location:
        """Where a client is. Unless its very address is listed, it is with its host's slaves."""
        if host not in self._clients:
            topology, address = self._topology, canonical(host)
            named = [s for s in self.slaves.values() if topology.listed(s.host_name)]
            beside = self.on_host(address) or [s for s in named if s.origin == address]
            places = [slave.location for slave in beside if slave.location != UNLISTED]
            found = topology.listed(address) or _agreed(places) or topology.locate(address)
            self._clients[host] = found or next(iter(places), UNLISTED)
        return self._clients[host]

    def check_store(self, name: str, store: bytes) -> None:
        if (known := self.find(name)) and known.store != store:
            raise SectorError(
                errno.ESTALE,
                f"the store of {name} is not the one that it joined with. If its disk is not "
                "mounted, mount it. If the data is gone, run "
                f"`sector forget {self.exact_name(known)}`",
            )
        if not known and len(self.disks_of(name)) > MAX_DISKS:
            raise SectorError(
                errno.ESTALE,
                f"{host_name(name)} has its limit of {MAX_DISKS + 1} disks: "
                "`sector forget` those that are gone",
            )

    def join(self, name: str, host: str, request: Register) -> Slave:
        self.check_store(name, request.store)
        known = self.find(name)
        id = known.id if known else (self._store.value("SELECT MAX(id) FROM slaves") or 0) + 1
        address = canonical(request.host or host)
        domain = canonical(request.failure_domain or address)
        info = SlaveInfo(id, name, address, request.port, "", request.socket, domain)
        self._store.write(
            "INSERT INTO slaves VALUES (?, ?, ?, ?, ?, ?, 0, 0, ?) ON CONFLICT (id) DO UPDATE "
            "SET host = excluded.host, port = excluded.port, socket = excluded.socket, "
            "failure_domain = excluded.failure_domain",
            *(id, name, request.store, info.host, info.port, info.socket, domain),
        )
        slave = self.slaves.setdefault(id, Slave(info, request.store, None))
        slave.info, slave.vitals, slave.backlog = info, request.vitals, SlaveBacklog()
        slave.down_since, slave.gone, slave.revoked = None, False, False
        slave.origin = canonical(host)
        # A host's disks fail together, even while only some have told of its new address or name.
        for other in self.disks_of(name):
            if other.domain != domain:
                sql = "UPDATE slaves SET failure_domain = ? WHERE id = ?"
                self._store.write(sql, domain, other.id)
                other.info = msgspec.structs.replace(other.info, failure_domain=domain)
        self.relocate(self._topology)
        log.info("%s is up at %s", name, slave.location)
        return slave

    def leave(self, slave: Slave, now: float) -> None:
        slave.down_since, slave.backlog = now, SlaveBacklog()
        self._changed()

    def report(self, slave: Slave, vitals: Vitals) -> None:
        if vitals.fault and vitals.fault != slave.vitals.fault:
            log.warning("%s takes no writes: %s", slave.name, quoted(vitals.fault))
        was_writable, slave.vitals = slave.writable, vitals
        slave.backlog.awaits_commits |= not vitals.draining
        if slave.writable != was_writable:
            self._changed()

    def expire(self, now: float) -> None:
        for slave in self.slaves.values():
            if not slave.gone and slave.down_since is not None:
                slave.gone = slave.revoked or now - slave.down_since >= self._grace
                if slave.gone:
                    log.warning("%s has not come back: replacing its copies", slave.name)
                    self._changed()

    def drain(self, slave: Slave, draining: bool) -> None:
        self._keep_size(self.size)
        self._store.write("UPDATE slaves SET draining = ? WHERE id = ?", int(draining), slave.id)
        slave.draining = draining
        slave.backlog.awaits_commits |= not draining
        self._changed()

    def forget(self, slave: Slave) -> None:
        self._keep_size(self.size)
        self._store.write("UPDATE slaves SET forgotten = 1 WHERE id = ?", slave.id)
        del self.slaves[slave.id]
        self._changed()

    def shrink(self) -> None:
        staying = [slave for slave in self.slaves.values() if not slave.draining]
        hosts = len(hosts_of(staying))
        self._keep_size(ExpectedSize(len(staying), hosts, one_host_accepted=hosts == 1))
        self._changed()

    def relocate(self, topology: Topology) -> None:
        """Applies a topology. A line for one slave also places the unlisted slaves of its host."""
        self._topology = topology
        self._clients.clear()
        named: defaultdict[str, list[Location]] = defaultdict(list)
        for slave in self.slaves.values():
            named[slave.domain] += filter(None, [topology.listed(slave.host_name)])
        for slave in self.slaves.values():
            lines = map(topology.listed, (slave.host_name, slave.domain, slave.info.host))
            ranges = map(topology.locate, (slave.info.host, slave.domain))
            choices = (*lines, _agreed(named[slave.domain]), *ranges)
            slave.location = next(filter(None, choices), UNLISTED)
            slave.info = msgspec.structs.replace(slave.info, location=str(slave.location))
        self._changed()

    def space(self) -> tuple[int, int]:
        """Total and free bytes that files can use. A disk that slaves share counts once."""
        disks = {s.vitals.disk or s.id: s for s in sorted(self.live(), key=lambda s: s.willing)}
        total = sum(s.vitals.total - reserve(s.vitals.total) for s in disks.values())
        return total, min(total, sum(s.room for s in disks.values() if s.willing))

    def _keep_size(self, size: ExpectedSize) -> None:
        store_size(self._store, size)
        self._least_size = size

    def _changed(self) -> None:
        self.version += 1
        self.writable = [slave for slave in self.slaves.values() if slave.writable]
        self.open_racks = {slave.location for slave in self.writable}
        self.open_sites = {location.site for location in self.open_racks}
        self.open_hosts = hosts_of(self.writable)
        staying = [slave for slave in self.slaves.values() if not slave.draining]
        self.size = grown(self._least_size, len(staying), len(hosts_of(staying)))


def _agreed(places: list[Location]) -> Location | None:
    """The first, if they are all in one site."""
    return places[0] if len({place.site for place in places}) == 1 else None
