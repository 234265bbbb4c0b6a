"""The slaves that have joined, and the state that each is in."""

import difflib
import errno
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from sectorfs.errors import SectorError, quoted
from sectorfs.master.replicas.backlog import Backlog
from sectorfs.master.replicas.recent import Recent
from sectorfs.master.replicas.topology import UNLISTED, Location, Topology
from sectorfs.master.store.store import Store
from sectorfs.protocol.cluster import Register, Vitals, reserve
from sectorfs.protocol.extents import SlaveInfo

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Slave:
    info: SlaveInfo
    store: bytes
    down_since: float | None
    draining: bool = False
    gone: bool = False  # down for longer than the grace period, so its copies no longer count
    revoked: bool = False  # its certificate was, so it gets no grace and no readers
    location: Location = UNLISTED
    vitals: Vitals = field(default_factory=lambda: Vitals(0, 0))
    backlog: Backlog = field(default_factory=Backlog)
    quarantined: int = 0

    @property
    def id(self) -> int:
        return self.info.id

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def up(self) -> bool:
        return self.down_since is None

    @property
    def room(self) -> int:
        return max(0, self.vitals.free - reserve(self.vitals.total))

    @property
    def willing(self) -> bool:
        """It would take a write, if it had the room. Until it hears that a drain is cancelled it
        still refuses clients, who then turn to another; copies it takes at once."""
        return self.up and not (self.draining or self.vitals.fault)

    @property
    def writable(self) -> bool:
        return self.willing and self.room > 0

    def has_remains_of(self, extent: bytes) -> bool:
        """A damaged copy, whose other blocks can be read."""
        return self.backlog.spoiled.get(extent, False)


class Roster:
    def __init__(self, store: Store, topology: Topology, grace: float, now: float) -> None:
        self.version = 0  # grows with each change that bears on where copies belong
        self.started = now
        self.slaves: dict[int, Slave] = {}
        self.writable: list[Slave] = []
        self.open_sites: set[str] = set()  # those with a writable slave
        self.open_racks: set[Location] = set()
        self._store = store
        self._grace = grace
        self._clients: Recent[str, Location] = Recent()
        self.ever_joined: int = store.value("SELECT COUNT(DISTINCT name) FROM slaves")
        for id, name, store_id, host, port, socket, draining in store.rows(
            "SELECT id, name, store, host, port, socket, draining FROM slaves "
            "WHERE forgotten = 0 ORDER BY id"
        ):
            info = SlaveInfo(id, name, host, port, "", socket)
            self.slaves[id] = Slave(info, store_id, down_since=now, draining=bool(draining))
        self.relocate(topology)

    def among(self, ids: Iterable[int]) -> list[Slave]:
        """Leaves out those that were forgotten."""
        return [self.slaves[id] for id in ids if id in self.slaves]

    def live(self) -> list[Slave]:
        return [slave for slave in self.slaves.values() if slave.up]

    def with_remains(self, extent: bytes) -> list[Slave]:
        return [slave for slave in self.slaves.values() if slave.has_remains_of(extent)]

    def find(self, name: str) -> Slave | None:
        return next((slave for slave in self.slaves.values() if slave.name == name), None)

    def named(self, name: str) -> Slave:
        if slave := self.find(name):
            return slave
        near = difflib.get_close_matches(name[:80], [s.name for s in self.slaves.values()], n=1)
        fix = f"did you mean {near[0]}?" if near else "`sector status` lists them"
        raise SectorError(errno.ENOENT, f"there is no slave {quoted(name[:80])}: {fix}")

    def sites(self) -> set[str]:
        """Those that have a slave, or that the topology file expects one in."""
        joined = (slave.location for slave in self.slaves.values())
        return {location.site for location in (*joined, *self._topology.locations.values())}

    def locate(self, host: str) -> Location:
        """Where a client is. One that is not listed is with a slave on its host, if any."""
        if host not in self._clients:
            beside = (s.location for s in self.slaves.values() if s.info.host == host)
            self._clients.put(host, self._topology.locate(host) or next(beside, UNLISTED))
        return self._clients[host]

    def check_store(self, name: str, store: bytes) -> None:
        if (known := self.find(name)) and known.store != store:
            raise SectorError(
                errno.ESTALE,
                f"the store of {name} is not the one that it joined with. If its disk is not "
                f"mounted, mount it. If the data is gone, run `sector forget {name}`",
            )

    def join(self, name: str, host: str, request: Register) -> Slave:
        self.check_store(name, request.store)
        known = self.find(name)
        id = known.id if known else (self._store.value("SELECT MAX(id) FROM slaves") or 0) + 1
        info = SlaveInfo(id, name, request.host or host, request.port, "", request.socket)
        self._store.write(
            "INSERT INTO slaves VALUES (?, ?, ?, ?, ?, ?, 0, 0) ON CONFLICT (id) DO UPDATE "
            "SET host = excluded.host, port = excluded.port, socket = excluded.socket",
            *(id, name, request.store, info.host, info.port, info.socket),
        )
        self.ever_joined = self._store.value("SELECT COUNT(DISTINCT name) FROM slaves")
        slave = self.slaves.setdefault(id, Slave(info, request.store, None))
        slave.info, slave.vitals, slave.backlog = info, request.vitals, Backlog()
        slave.down_since, slave.gone, slave.revoked = None, False, False
        self.relocate(self._topology)
        log.info("%s is up at %s", name, slave.location)
        return slave

    def leave(self, slave: Slave, now: float) -> None:
        slave.down_since, slave.backlog = now, Backlog()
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
        self._store.write("UPDATE slaves SET draining = ? WHERE id = ?", int(draining), slave.id)
        slave.draining = draining
        slave.backlog.awaits_commits |= not draining
        self._changed()

    def forget(self, slave: Slave) -> None:
        self._store.write("UPDATE slaves SET forgotten = 1 WHERE id = ?", slave.id)
        del self.slaves[slave.id]
        self._changed()

    def relocate(self, topology: Topology) -> None:
        self._topology = topology
        self._clients.clear()
        for slave in self.slaves.values():
            slave.location = topology.locate(slave.info.host, slave.name) or UNLISTED
            slave.info = msgspec.structs.replace(slave.info, location=str(slave.location))
        self._changed()

    def space(self) -> tuple[int, int]:
        """Total and free bytes that files can use. A disk that slaves share counts once."""
        disks = {s.vitals.disk or s.id: s for s in sorted(self.live(), key=lambda s: s.willing)}
        total = sum(s.vitals.total - reserve(s.vitals.total) for s in disks.values())
        return total, min(total, sum(s.room for s in disks.values() if s.willing))

    def _changed(self) -> None:
        self.version += 1
        self.writable = [slave for slave in self.slaves.values() if slave.writable]
        self.open_racks = {slave.location for slave in self.writable}
        self.open_sites = {location.site for location in self.open_racks}
