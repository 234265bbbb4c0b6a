"""The slaves' connections: registration, heartbeats, and the carrying out of repair's orders."""

import contextlib
import errno
import logging
import time
from collections.abc import Mapping
from typing import NoReturn

import trio
from msgspec.structs import replace

from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError, Unreachable, quoted
from sectorfs.master.replicas.catalog import Extent
from sectorfs.master.replicas.connected_slave import ConnectedSlave
from sectorfs.master.replicas.hosts import failure_domain_of
from sectorfs.master.replicas.pacing import RateLimiter
from sectorfs.master.replicas.placement import health, read_order
from sectorfs.master.replicas.reconciler import SlaveScan
from sectorfs.master.replicas.registry import Slave
from sectorfs.master.replicas.repair import RepairOrder
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.cluster import (
    MAX_EXTENT_IDS,
    CheckExtents,
    CopyExtents,
    CopyOrder,
    Health,
    Heartbeat,
    HeartbeatReply,
    Register,
    Registered,
)
from sectorfs.protocol.disks import check_disk_name, slave_name
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import require_role

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.05
SALVAGE_SECONDS = 0.5
INVENTORY_PAGE_SECONDS = 0.015


class SlaveConnections:
    """Registers slaves, takes their heartbeats, and sends them the repair planner's orders."""

    def __init__(self, state: ReplicaState) -> None:
        self._state = state
        self._connected: dict[str, ConnectedSlave] = {}
        self._by_connection: dict[Connection, ConnectedSlave] = {}
        self._dismissed: set[bytes] = set()  # stores whose slave is yet to be told to stop
        self._pace = RateLimiter(INVENTORY_PAGE_SECONDS)
        self._nursery: trio.Nursery | None = None

    async def run(self) -> NoReturn:
        planner = self._state.planner
        async with open_tasks() as self._nursery:
            self._nursery.start_soon(self._keep_salvaging)
            while True:
                start = trio.current_time()
                for order in planner.plan(start):
                    self._nursery.start_soon(self._trim if order.remaining else self._copy, order)
                # With more to do, it rests as long as it worked.
                await trio.sleep(trio.current_time() - start if planner.has_more else ROUND_SECONDS)

    def of(self, slave: Slave) -> ConnectedSlave:
        """Raises Unreachable if the slave is down."""
        connected = self._connected.get(slave.name)
        if not connected or connected.slave is not slave or connected.ended.is_set():
            raise Unreachable(f"{slave.name} is down")
        return connected

    def dismiss(self, slave: Slave) -> None:
        """Disconnects a slave that was forgotten. It is told to stop when it next registers."""
        if (connected := self._connected.get(slave.name)) and slave.up:
            self._dismissed.add(slave.store)
            connected.connection.close("it was forgotten")

    async def register(self, request: Register, connection: Connection) -> Registered:
        state, peer = self._state, connection.peer
        require_role(peer, Role.SLAVE)
        if self._nursery is None:
            raise Unreachable("the master is starting")
        if request.disk:
            check_disk_name(request.disk)
        name = slave_name(peer.name, request.disk)
        if request.store in self._dismissed:
            self._dismissed.remove(request.store)
            raise SectorError(errno.ESTALE, f"{name} was forgotten: start it to join again")
        state.registry.check_store(name, request.store)
        domain = await failure_domain_of(request, peer.host)
        while (earlier := self._connected.get(name)) and not earlier.ended.is_set():
            earlier.connection.close("it has registered again")
            await earlier.ended.wait()
        state.grants.check_watermark(request.watermark, name)
        slave = state.registry.join(name, peer.host, replace(request, failure_domain=domain))
        connected = ConnectedSlave(slave, connection, state, self._pace)
        self._connected[name] = self._by_connection[connection] = connected
        self._nursery.start_soon(self._attend, connected)
        await state.store.synced()
        return Registered(slave.info, state.signer.slave_key)

    async def heartbeat(self, request: Heartbeat, connection: Connection) -> HeartbeatReply:
        state, connected = self._state, self._by_connection.get(connection)
        if not connected or connected.ended.is_set():
            raise SectorError(errno.EPROTO, "a slave must register before its first heartbeat")
        state.registry.report(connected.slave, request.vitals)
        connected.slave.backlog.suspect(request.lost[:MAX_EXTENT_IDS])
        # What is written under an open grant is looked at when the grant closes.
        late = state.grants.not_open(request.new[:MAX_EXTENT_IDS])
        state.reconciler.listed(connected.slave, late, SlaveScan())
        return HeartbeatReply(
            connected.slave.info, state.grants.watermark, connected.slave.draining
        )

    async def _attend(self, connected: ConnectedSlave) -> None:
        try:
            await connected.run()
        finally:
            self._by_connection.pop(connected.connection, None)

    async def _copy(self, order: RepairOrder) -> None:
        state, target = self._state, order.slave
        wanted = {extent: state.registry.among(extent.cohort.holders) for extent in order.extents}
        state.planner.copied(order, await self._fetch(target, wanted), trio.current_time())

    async def _keep_salvaging(self) -> NoReturn:
        """An extent with no sound copy is pieced together from the sound blocks of the others."""
        state = self._state
        while True:
            await trio.sleep(SALVAGE_SECONDS)
            for id in list(state.reconciler.to_salvage):
                extent, damaged = state.catalog.find(id), state.registry.with_salvageable_copy(id)
                if extent and damaged and health(extent.cohort, state.registry) is Health.LOST:
                    target = max(damaged, key=lambda slave: (slave.writable, slave.room))
                    await self._fetch(target, {extent: damaged})
                    with contextlib.suppress(SectorError):
                        await self.of(target).check([id], SlaveScan())
                    if state.registry.with_salvageable_copy(id) != damaged:
                        continue  # more has turned up meanwhile
                state.reconciler.to_salvage.remove(id)
                await trio.lowlevel.checkpoint()

    async def _fetch(self, target: Slave, wanted: Mapping[Extent, list[Slave]]) -> dict[bytes, str]:
        """Has `target` copy each extent from those slaves. Returns the failures."""
        state = self._state
        copies, sources = [], {}
        for (id, length, checksum, *_), holders in wanted.items():
            live = [slave for slave in holders if slave.up]
            nearest = read_order(live, target.info.host, target.location, id)
            sources.update({slave.id: slave.info for slave in nearest})
            ticket = state.signer.ticket(id, 0, length, time.time())
            copies.append(CopyOrder(id, length, checksum, tuple(s.id for s in nearest), ticket))
        try:
            copied = await self.of(target).call(CopyExtents(copies, list(sources.values())))
            state.registry.report(target, copied.vitals)
            failures = copied.failures
        except SectorError as error:
            failures = {extent.id: str(error) for extent in wanted}
        if failures and target.up:
            why = quoted(next(iter(failures.values())))
            log.info("%s could not copy %d extents: %s", target.name, len(failures), why)
        return failures

    async def _trim(self, order: RepairOrder) -> None:
        """Has the remaining holders verify their copies, so that the surplus ones can go."""
        ids = [extent.id for extent in order.extents]
        check = CheckExtents(ids, True, [extent.checksum for extent in order.extents])
        failed: set[bytes] = set()

        async def verify(holder: Slave) -> None:
            try:
                findings = await self.of(holder).call(check)
            except SectorError:
                failed.update(ids)
            else:
                failed.update(findings.missing, findings.bad)
                holder.backlog.suspect([*findings.missing, *findings.bad])

        async with open_tasks() as nursery:
            for holder in order.remaining:
                nursery.start_soon(verify, holder)
        self._state.planner.verified(order, failed, trio.current_time())
