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
from sectorfs.master.replicas.core import Core
from sectorfs.master.replicas.hosts import failure_domain_of
from sectorfs.master.replicas.link import Link
from sectorfs.master.replicas.pacing import Metronome
from sectorfs.master.replicas.placement import health, read_order
from sectorfs.master.replicas.reconciler import Survey
from sectorfs.master.replicas.repair import Order
from sectorfs.master.replicas.roster import Slave
from sectorfs.protocol.cluster import (
    MAX_EXTENT_IDS,
    CheckExtents,
    CopyExtents,
    CopyOrder,
    Health,
    Heartbeat,
    Pulse,
    Register,
    Registered,
)
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import require_role

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.05
MEND_SECONDS = 0.5
INVENTORY_PAGE_SECONDS = 0.015


class Fleet:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._links: dict[str, Link] = {}
        self._dismissed: set[bytes] = set()  # stores whose slave is yet to be told to stop
        self._pace = Metronome(INVENTORY_PAGE_SECONDS)
        self._nursery: trio.Nursery | None = None

    async def run(self) -> NoReturn:
        planner = self._core.planner
        async with open_tasks() as self._nursery:
            self._nursery.start_soon(self._keep_mending)
            while True:
                start = trio.current_time()
                for order in planner.plan(start):
                    self._nursery.start_soon(self._trim if order.keepers else self._copy, order)
                # With more to do, it rests as long as it worked.
                await trio.sleep(trio.current_time() - start if planner.has_more else ROUND_SECONDS)

    def link(self, slave: Slave) -> Link:
        link = self._links.get(slave.name)
        if not link or link.slave is not slave or link.ended.is_set():
            raise Unreachable(f"{slave.name} is down")
        return link

    def dismiss(self, slave: Slave) -> None:
        if (link := self._links.get(slave.name)) and slave.up:
            self._dismissed.add(slave.store)
            link.connection.close("it was forgotten")

    async def register(self, request: Register, connection: Connection) -> Registered:
        core, peer = self._core, connection.peer
        require_role(peer, Role.SLAVE)
        if self._nursery is None:
            raise Unreachable("the master is starting")
        if request.store in self._dismissed:
            self._dismissed.remove(request.store)
            raise SectorError(errno.ESTALE, f"{peer.name} was forgotten: start it to join again")
        core.roster.check_store(peer.name, request.store)
        domain = await failure_domain_of(request, peer.host)
        while (earlier := self._links.get(peer.name)) and not earlier.ended.is_set():
            earlier.connection.close("it has registered again")
            await earlier.ended.wait()
        core.grants.check_mark(request.mark, peer.name)
        slave = core.roster.join(peer.name, peer.host, replace(request, failure_domain=domain))
        self._links[peer.name] = link = Link(slave, connection, core, self._pace)
        self._nursery.start_soon(link.run)
        await core.store.synced()
        return Registered(slave.info, core.signer.slave_key)

    async def heartbeat(self, request: Heartbeat, connection: Connection) -> Pulse:
        core, link = self._core, self._links.get(connection.peer.name)
        if not link or link.connection is not connection or link.ended.is_set():
            raise SectorError(errno.EPROTO, "a slave must register before its first heartbeat")
        core.roster.report(link.slave, request.vitals)
        link.slave.backlog.suspect(request.lost[:MAX_EXTENT_IDS])
        # What is written under an open grant is looked at when the grant closes.
        late = core.grants.not_open(request.new[:MAX_EXTENT_IDS])
        core.reconciler.listed(link.slave, late, Survey())
        return Pulse(link.slave.info, core.grants.mark, link.slave.draining)

    async def _copy(self, order: Order) -> None:
        core, target = self._core, order.slave
        wanted = {extent: core.roster.among(extent.cohort.holders) for extent in order.extents}
        core.planner.copied(order, await self._fetch(target, wanted), trio.current_time())

    async def _keep_mending(self) -> NoReturn:
        """An extent with no sound copy is pieced together from the sound blocks of the others."""
        core = self._core
        while True:
            await trio.sleep(MEND_SECONDS)
            for id in list(core.reconciler.to_mend):
                extent, remains = core.catalog.find(id), core.roster.with_remains(id)
                if extent and remains and health(extent.cohort, core.roster) is Health.LOST:
                    target = max(remains, key=lambda slave: (slave.writable, slave.room))
                    await self._fetch(target, {extent: remains})
                    with contextlib.suppress(SectorError):
                        await self.link(target).check([id], Survey())
                    if core.roster.with_remains(id) != remains:
                        continue  # more has turned up meanwhile
                core.reconciler.to_mend.remove(id)
                await trio.lowlevel.checkpoint()

    async def _fetch(self, target: Slave, wanted: Mapping[Extent, list[Slave]]) -> dict[bytes, str]:
        """Has `target` copy each extent from those slaves. Returns the failures."""
        core = self._core
        copies, sources = [], {}
        for (id, length, checksum, *_), holders in wanted.items():
            live = [slave for slave in holders if slave.up]
            nearest = read_order(live, target.info.host, target.location, id)
            sources.update({slave.id: slave.info for slave in nearest})
            ticket = core.signer.ticket(id, 0, length, time.time())
            copies.append(CopyOrder(id, length, checksum, tuple(s.id for s in nearest), ticket))
        try:
            copied = await self.link(target).call(CopyExtents(copies, list(sources.values())))
            core.roster.report(target, copied.vitals)
            failures = copied.failures
        except SectorError as error:
            failures = {extent.id: str(error) for extent in wanted}
        if failures and target.up:
            why = quoted(next(iter(failures.values())))
            log.info("%s could not copy %d extents: %s", target.name, len(failures), why)
        return failures

    async def _trim(self, order: Order) -> None:
        ids = [extent.id for extent in order.extents]
        check = CheckExtents(ids, True, [extent.checksum for extent in order.extents])
        failed: set[bytes] = set()

        async def verify(keeper: Slave) -> None:
            try:
                findings = await self.link(keeper).call(check)
            except SectorError:
                failed.update(ids)
            else:
                failed.update(findings.missing, findings.bad)
                keeper.backlog.suspect([*findings.missing, *findings.bad])

        async with open_tasks() as nursery:
            for keeper in order.keepers:
                nursery.start_soon(verify, keeper)
        self._core.planner.verified(order, failed, trio.current_time())
