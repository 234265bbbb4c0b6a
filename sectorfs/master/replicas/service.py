"""What the rest of the master asks about slaves and copies.

The synchronous methods are for use inside its transactions. `host` is a client's address.
"""

import errno
import time
from collections.abc import Collection, Sequence

import trio

from sectorfs.auth.tickets import Signer
from sectorfs.base.sizes import parse_size
from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.changes import SecurityPolicyChanged, SessionEnded
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas import files, overview
from sectorfs.master.replicas.admin_tasks import AdminTasks
from sectorfs.master.replicas.connections import SlaveConnections
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.placement import spread, wanted
from sectorfs.master.replicas.registry import SlaveRegistry
from sectorfs.master.replicas.routes import Audit, CheckReadable, ClusterRoutes
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.master.replicas.subscriber import ReplicaSubscriber
from sectorfs.master.replicas.topology import TopologyFile
from sectorfs.master.replicas.transports import Transports
from sectorfs.protocol.cluster import ClusterStatus, Replica, reserve
from sectorfs.protocol.extents import (
    Grant,
    Layout,
    NewExtent,
    Placement,
    SlaveInfo,
    Slice,
)
from sectorfs.protocol.topology import GetTopology, PlacedSlave, TopologyInForce
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import require_role

WATCH_SECONDS = 0.25


class Replicas:
    """This package's interface. It owns the state, and runs the tasks that act on it."""

    def __init__(self, store: Store, tree: Tree, config: MasterConfig, signer: Signer) -> None:
        self.signer = signer
        self._topology = TopologyFile(config.topology, store)
        registry = SlaveRegistry(
            store, self._topology.topology, config.repair_grace, trio.current_time()
        )
        self.state = ReplicaState(store, tree, signer, registry, parse_size(config.repair_rate))
        self._connections = SlaveConnections(self.state)
        self._admin_tasks = AdminTasks(self.state, self._connections)
        self._transports = Transports(config, registry, self.slave_connection)
        ReplicaSubscriber(self.state).subscribe()
        store.changes.subscribe(SessionEnded, lambda ended: self.close_grants(ended.session))
        store.changes.subscribe(
            SecurityPolicyChanged, lambda change: self.distrust(change.policy.revoked_slaves)
        )

    def add_routes(self, routes: Routes, check_readable: CheckReadable, audit: Audit) -> None:
        """`check_readable` raises unless the user could reach the file by a path and read it."""
        ClusterRoutes(
            self.state, self._connections, self._admin_tasks, self.status, check_readable, audit
        ).add_to(routes)
        self._transports.add_routes(routes)
        routes.add(GetTopology, self._get_topology)

    async def run(self) -> None:
        async with open_tasks() as nursery:
            nursery.start_soon(self._connections.run)
            nursery.start_soon(self._admin_tasks.run)
            nursery.start_soon(self._follow_topology)
            while True:
                await run_in_turns(self.state.policies.walk())
                self.state.extent_manager.tidy()
                await trio.sleep(WATCH_SECONDS)

    async def status(self) -> ClusterStatus:
        warnings = filter(None, [self._topology.warning, *self._transports.warnings()])
        return await overview.status(self.state, warnings)

    def location(self, host: str) -> str:
        return str(self.state.registry.locate(host))

    def slave_beside(self, name: str) -> SlaveInfo | None:
        """The slave of that name, or another disk of its host."""
        return next((slave.info for slave in self.state.registry.disks_of(name)), None)

    def slave_connection(self, id: int) -> Connection:
        for slave in self.state.registry.among([id]):
            return self._connections.of(slave).connection
        raise SectorError(errno.ENOENT, f"there is no slave with the id {id}")

    def live_slaves(self) -> list[SlaveInfo]:
        """Any first few of them are spread over sites, racks and hosts."""
        live = sorted(self.state.registry.live(), key=lambda slave: (not slave.willing, slave.id))
        willing = [slave for slave in live if slave.willing]
        return [slave.info for slave in spread(willing, len(willing)) + live[len(willing) :]]

    def distrust(self, names: Collection[str]) -> None:
        """All the slaves whose certificates are revoked."""
        for slave in self.state.registry.slaves.values():
            slave.revoked = slave.host_name in names

    def space(self) -> tuple[int, int]:
        return self.state.registry.space()

    def reservable(self, ino: int) -> int:
        """How many bytes below the folder fit in half of the slaves' reserves, with every copy.

        A slave that is nearly full counts for less, and a full one for nothing.
        """
        slaves = self.state.registry.writable
        shares = sorted(min(slave.room, reserve(slave.vitals.total)) // 2 for slave in slaves)
        if not (copies := min(self.wanted_copies(ino), len(shares))):
            return 0
        # No slave takes two copies, so the largest shares count only as far as the others match.
        return min(sum(shares[: len(shares) - full]) // (copies - full) for full in range(copies))

    def open_grant(self, session: bytes) -> Grant:
        return self.signer.grant(self.state.grants.open(session), time.time())

    def renew_grant(self, session: bytes, id: bytes) -> Grant:
        self.state.grants.check_open(id, session)
        return self.signer.grant(id, time.time())

    def close_grant(self, session: bytes, id: bytes) -> None:
        self.state.extent_manager.close_grant(id, session)

    def close_grants(self, session: bytes) -> None:
        for id in self.state.grants.of_session(session):
            self.close_grant(session, id)

    def place(
        self, ino: int, host: str, near: str = "", replication: int = 0, name: bytes = b""
    ) -> Placement:
        return self.state.extent_manager.place(ino, host, near, replication, name)

    def adopt(
        self,
        session: bytes | None,
        ino: int,
        extents: Sequence[NewExtent],
        slices: Sequence[Slice],
    ) -> None:
        """Checks all about slices that are to be laid over a file, and records new extents.

        With no session the master itself is the writer, and needs no tickets.
        """
        self.state.extent_manager.adopt(session, ino, extents, slices, time.time())

    def locate(self, rows: Sequence[Slice], start: int, end: int, host: str) -> Layout:
        """Clips the slices to the range. Their tickets cover them whole."""
        return self.state.extent_manager.locate(rows, start, end, host, time.time())

    def wanted_copies(self, ino: int) -> int:
        return wanted(self.state.policies.of(ino), self.state.registry)

    def copies_of(self, ino: int) -> list[Replica]:
        """The live slaves that hold some of the file."""
        return files.replicas_of(self.state, ino)

    async def health_of(self, inode: Inode) -> str:
        """A folder's health is that of the worst file below it."""
        if inode.is_folder:
            return await files.folder_health(self.state, inode.ino)
        return files.file_health(self.state, inode.ino)

    async def _get_topology(self, _: GetTopology, connection: Connection) -> TopologyInForce:
        require_role(connection.peer, Role.ADMIN, Role.HOST, Role.ACCOUNT, Role.SPHERED)
        infos = (slave.info for slave in self.state.registry.slaves.values())
        slaves = [
            PlacedSlave(info.name, info.host, info.location, info.failure_domain) for info in infos
        ]
        return self._topology.in_force(sorted(slaves, key=lambda slave: slave.name))

    async def _follow_topology(self) -> None:
        while True:
            await trio.sleep(2 * WATCH_SECONDS)
            if self._topology.reload():
                self.state.registry.relocate(self._topology.topology)
