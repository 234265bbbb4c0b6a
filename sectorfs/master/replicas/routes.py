"""The requests with which users watch the copies, and admins steer them."""

import errno
from collections.abc import Awaitable, Callable

import trio

from sectorfs.errors import SectorError
from sectorfs.master.meta.store.database import SuppressRefusal
from sectorfs.master.replicas import files, overview, retirement
from sectorfs.master.replicas.admin_tasks import AdminTasks
from sectorfs.master.replicas.connections import SlaveConnections
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol import cluster
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import require_role

CheckReadable = Callable[[Connection, Caller, int], None]
Audit = Callable[[Peer, str], None]
WALK_SECONDS = 1.0  # that a status waits for a change of policy to reach the extents
_CLIENTS = (Role.ADMIN, Role.HOST, Role.ACCOUNT, Role.SPHERED)


class ClusterRoutes:
    """Handles the requests of `protocol.cluster`, and checks the sender's role for each."""

    def __init__(
        self,
        state: ReplicaState,
        connections: SlaveConnections,
        admin_tasks: AdminTasks,
        status: Callable[[], Awaitable[cluster.ClusterStatus]],
        check_readable: CheckReadable,
        audit: Audit,
    ) -> None:
        self._state = state
        self._connections = connections
        self._admin_tasks = admin_tasks
        self._check_readable = check_readable
        self._audit = audit
        self._status = status

    def add_to(self, routes: Routes) -> None:
        routes.add(cluster.Register, self._connections.register)
        routes.add(cluster.Heartbeat, self._connections.heartbeat)
        routes.add(cluster.ListSlaves, self._list_slaves)
        routes.add(cluster.ListReplicas, self._list_replicas)
        routes.add(cluster.ListTroubled, self._list_troubled)
        routes.add(cluster.GetStatus, self._get_status)
        routes.add(cluster.ForeseeOutage, self._foresee_outage)
        routes.add(cluster.Drain, self._drain)
        routes.add(cluster.WatchDrain, self._watch_drain)
        routes.add(cluster.Forget, self._forget)
        routes.add(cluster.Shrink, self._shrink)
        routes.add(cluster.StartAdminTask, self._start_task)
        routes.add(cluster.WatchAdminTask, self._watch_task)

    async def _list_slaves(
        self, request: cluster.ListSlaves, connection: Connection
    ) -> list[cluster.SlaveStatus]:
        require_role(connection.peer, *_CLIENTS, Role.SLAVE)
        return overview.slave_statuses(self._state)

    async def _list_replicas(
        self, request: cluster.ListReplicas, connection: Connection
    ) -> list[cluster.Replica]:
        self._check_readable(connection, request.caller, request.ino)
        return files.replicas_of(self._state, request.ino)

    async def _list_troubled(
        self, request: cluster.ListTroubled, connection: Connection
    ) -> cluster.TroubledFiles:
        def may_see(ino: int) -> bool:
            with SuppressRefusal():
                self._check_readable(connection, request.caller, ino)
                return True
            return False

        require_role(connection.peer, *_CLIENTS)
        return await files.list_troubled(self._state, request.health, request.cursor, may_see)

    async def _get_status(
        self, request: cluster.GetStatus, connection: Connection
    ) -> cluster.ClusterStatus:
        require_role(connection.peer, *_CLIENTS)
        with trio.move_on_after(WALK_SECONDS):
            while self._state.policies.is_walking():
                await trio.sleep(WALK_SECONDS / 20)
        return await self._status()

    async def _foresee_outage(
        self, request: cluster.ForeseeOutage, connection: Connection
    ) -> cluster.Outage:
        require_role(connection.peer, *_CLIENTS)
        if len(request.without) > 1024:
            raise SectorError(errno.E2BIG, "over the limit of 1024 places: name their sites")
        with_paths = connection.peer.role is Role.ADMIN
        return await overview.foresee_outage(self._state, request.without, with_paths)

    async def _drain(self, request: cluster.Drain, connection: Connection) -> None:
        require_role(connection.peer, Role.ADMIN)
        action = "cancelled the drain of" if request.cancel else "began to drain"
        for slave in self._state.registry.meant_by(request.slave):
            self._state.registry.drain(slave, not request.cancel)
            self._audit(connection.peer, f"{action} {slave.name}")
        await self._state.store.synced()

    async def _watch_drain(
        self, request: cluster.WatchDrain, connection: Connection
    ) -> cluster.AdminProgress:
        require_role(connection.peer, Role.ADMIN)
        progress = retirement.joint_progress(
            self._state, self._state.registry.meant_by(request.slave)
        )
        await self._state.store.synced()
        return progress

    async def _forget(self, request: cluster.Forget, connection: Connection) -> None:
        require_role(connection.peer, Role.ADMIN)
        slaves = self._state.registry.meant_by(request.slave)
        for slave in slaves:
            if slave.up or not request.force:
                retirement.check_forgettable(self._state, slave)
        for slave in slaves:
            self._state.registry.forget(slave)
            self._connections.dismiss(slave)
            self._audit(connection.peer, f"forgot {slave.name}{' by force' * request.force}")
        await self._state.store.synced()

    async def _shrink(
        self, request: cluster.Shrink, connection: Connection
    ) -> cluster.ExpectedSize:
        require_role(connection.peer, Role.ADMIN)
        self._state.registry.shrink()
        size = self._state.registry.size
        self._audit(connection.peer, f"accepted {size.slaves} slaves on {size.hosts} hosts")
        await self._state.store.synced()
        return size

    async def _start_task(self, request: cluster.StartAdminTask, connection: Connection) -> bytes:
        require_role(connection.peer, Role.ADMIN)
        self._audit(connection.peer, f"started a {request.kind}")
        return self._admin_tasks.start(request)

    async def _watch_task(
        self, request: cluster.WatchAdminTask, connection: Connection
    ) -> cluster.AdminProgress:
        require_role(connection.peer, Role.ADMIN)
        return await self._admin_tasks.watch(request.id)
