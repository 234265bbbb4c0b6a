"""The master's side of one slave's connection: it works off the slave's backlog."""

import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence

import trio

from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.replicas.catalog import PAGE
from sectorfs.master.replicas.overview import left_to_drain
from sectorfs.master.replicas.pacing import RateLimiter
from sectorfs.master.replicas.reconciler import SlaveScan
from sectorfs.master.replicas.registry import Slave
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.cluster import (
    MAX_EXTENT_IDS,
    CheckExtents,
    DeleteExtents,
    ListExtents,
)
from sectorfs.protocol.extents import MAX_EXTENT
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.rpc import Connection

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
ORDER_SECONDS = 600.0
LAST_COPY_SECONDS = 10.0  # long enough for the backup to have tried every slave again
INVENTORY_SECONDS = 6 * 3600.0
LIST_PAGE = 4 * PAGE


class ConnectedSlave:
    """Sends one slave its deletions, checks and listings, for as long as its connection lasts."""

    def __init__(
        self, slave: Slave, connection: Connection, state: ReplicaState, pace: RateLimiter
    ) -> None:
        """`pace` is shared by all links, for the pages of their routine inventories."""
        self.slave = slave
        self.connection = connection
        self.ended = trio.Event()
        self._state = state
        self._pace = pace
        self._backlog = slave.backlog
        self._store = state.store
        self._registry = state.registry
        self._catalog = state.catalog
        self._reconciler = state.reconciler
        # A check that crossed a deletion would record a copy that is gone.
        self._checking_or_deleting = trio.Lock()

    async def run(self) -> None:
        """Returns once the connection has ended, with the slave marked down."""
        try:
            async with open_background() as nursery:
                nursery.start_soon(self._keep_deleting)
                nursery.start_soon(self._keep_checking)
                nursery.start_soon(self._keep_taking_inventory)
                nursery.start_soon(self._keep_watching_a_drain)
                await self.connection.closed.wait()
        except SectorError as error:
            log.warning("dropping %s: %s", self.slave.name, error)
        finally:
            self.connection.close()
            self._registry.leave(self.slave, trio.current_time())
            self.ended.set()
        log.warning("%s is down", self.slave.name)

    async def call(self, request: Request[Reply]) -> Reply:
        with trio.move_on_after(ORDER_SECONDS):
            reply = await self.connection.call(request)
            if not self.ended.is_set():
                return reply
        # Nothing is known of the order now, and the slave ends it before it registers again.
        self.connection.close("it did not carry out an order")
        raise Unreachable(f"{self.slave.name} did not answer")

    async def scan(self, scan: SlaveScan, *, verify: bool = False, routine: bool = False) -> None:
        """Compares all that the slave holds with all that it should."""
        pause = self._pace.wait if routine else trio.lowlevel.checkpoint
        await self._list(b"", scan, pause)
        self.slave.quarantined = 0 if scan.purge else scan.unknown
        await self._check_suspects(scan)
        for id in list(self._backlog.corrupt) if verify else ():  # the damage may have passed
            await self.check([id], SlaveScan(), verify=True)
            self._reconciler.to_salvage.add(id)
        for batch in self._recorded(most_bytes=4 * MAX_EXTENT if verify else 1 << 62):
            await self.check(batch, scan, verify=verify)
            await pause()

    async def _keep_deleting(self) -> None:
        while True:
            await trio.sleep(POLL_SECONDS)
            if not (deletions := list(self._backlog.deletions)):
                continue
            deletions = await self._wait_until_deletable(deletions)
            for start in range(0, len(deletions), MAX_EXTENT_IDS):
                async with self._checking_or_deleting:
                    due = deletions[start : start + MAX_EXTENT_IDS]
                    batch = self._reconciler.to_delete(self.slave, due)
                    with self._tolerating_refusal():
                        self._registry.report(self.slave, await self.call(DeleteExtents(batch)))
                    self._backlog.dequeue_deletions(batch)

    async def _wait_until_deletable(self, deletions: list[bytes]) -> list[bytes]:
        """Waits until the backup has the commits that released these extents, and returns them.

        A master that is restored from the backup must find every extent that its files name. On
        full disks, though, the backup in turn waits for the deletions. Then all but one copy of
        each extent go first, and the last copies go only if that has made no room.
        """
        store = self._store
        await store.synced()
        released, stuck_since = store.committed, trio.current_time()
        while store.backed_up < released:
            if store.standbys_lack(released) or not store.backup_lacks_room:
                stuck_since = trio.current_time()
            elif surplus := self._still_held_by_others(deletions):
                return surplus
            elif trio.current_time() > stuck_since + LAST_COPY_SECONDS:
                log.warning("%s deletes ahead of the backup, to make room for it", self.slave.name)
                break
            await trio.sleep(POLL_SECONDS / 4)
        return deletions

    def _still_held_by_others(self, deletions: list[bytes]) -> list[bytes]:
        """The slave with the lowest id keeps the last copy."""
        others = (
            slave.backlog.deletions for slave in self._registry.live() if slave.id < self.slave.id
        )
        return list(set().union(*others).intersection(deletions))

    async def _keep_checking(self) -> None:
        for turn in itertools.count():
            await trio.sleep(POLL_SECONDS)
            with self._tolerating_refusal():
                for _ in range(min(len(self._backlog.closed_grants), PAGE)):
                    await self._list(
                        self._backlog.closed_grants.pop(), SlaveScan(), self._pace.wait
                    )
                if turn % 10 == 0:
                    self._reconciler.recheck_corrupt(self.slave)
                await self._check_suspects(SlaveScan())

    async def _keep_taking_inventory(self) -> None:
        due = 0.0
        while True:
            if self._backlog.needs_inventory or trio.current_time() > due:
                self._backlog.needs_inventory, self._backlog.in_inventory = False, True
                due = trio.current_time() + 60
                with self._tolerating_refusal():
                    await self.scan(SlaveScan(), routine=True)
                    self._backlog.in_inventory = False
                    due = trio.current_time() + INVENTORY_SECONDS
            await trio.sleep(5 * POLL_SECONDS)

    async def _keep_watching_a_drain(self) -> None:
        """Finds out when a draining slave holds no more writes that may yet be committed."""
        while True:
            await trio.sleep(POLL_SECONDS)
            if self._backlog.awaits_commits and self._is_draining_and_empty():
                with self._tolerating_refusal():
                    await self._list(b"", scan := SlaveScan(), self._pace.wait)
                    await self._check_suspects(scan)
                    is_clear = not scan.pending and self._is_draining_and_empty()
                    self._backlog.awaits_commits = not is_clear

    def _is_draining_and_empty(self) -> bool:
        slave = self.slave
        return slave.draining and slave.vitals.draining and not left_to_drain(self._state, slave)

    async def _list(
        self, prefix: bytes, scan: SlaveScan, pause: Callable[[], Awaitable[None]]
    ) -> None:
        after = b""
        while True:
            page = await self.call(ListExtents(after, prefix, LIST_PAGE, scan.with_sizes))
            self._reconciler.listed(self.slave, page.extents, scan, page.lengths)
            if not page.more or not page.extents:
                return
            after = page.extents[-1]
            await pause()
            await self._check_suspects(scan)

    async def _check_suspects(self, scan: SlaveScan) -> None:
        suspects = self._backlog.suspects
        while suspects:
            await self.check([suspects.pop() for _ in range(min(PAGE, len(suspects)))], scan)

    async def check(self, ids: Sequence[bytes], scan: SlaveScan, *, verify: bool = False) -> None:
        async with self._checking_or_deleting:
            before = self._reconciler.to_check(self.slave, ids)
            if before:
                checksums = [extent.checksum for extent in before.values()]
                findings = await self.call(CheckExtents(list(before), verify, checksums))
                self._reconciler.checked(self.slave, before, findings, scan)

    def _recorded(self, most_bytes: int) -> Iterator[list[bytes]]:
        batch: list[bytes] = []
        size = 0
        for page in self._catalog.pages_on(self.slave.id):
            for extent in page:
                batch.append(extent.id)
                size += extent.length
                if len(batch) == PAGE or size >= most_bytes:
                    yield batch
                    batch, size = [], 0
        yield batch

    @contextlib.contextmanager
    def _tolerating_refusal(self) -> Iterator[None]:
        """A slave whose disk fails an order stays connected, as it may still serve reads."""
        try:
            yield
        except Unreachable:
            raise
        except SectorError as error:
            log.warning("%s could not carry out an order: %s", self.slave.name, error)
