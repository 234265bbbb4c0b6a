"""Carrying out the master's orders."""

import contextlib
import errno
import itertools
from collections.abc import Callable
from typing import TypeVar

import trio
from msgspec.structs import replace

from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.extents import ExtentIO
from sectorfs.errors import SectorError
from sectorfs.protocol import cluster
from sectorfs.protocol.cluster import CopyOrder, Vitals
from sectorfs.protocol.data import BuildExtent, Written
from sectorfs.protocol.extents import Layout, SlaveInfo, Slice
from sectorfs.slave.server.service import DataService
from sectorfs.slave.volume.records import CatalogEntry
from sectorfs.slave.volume.store import ExtentStore
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tuning import untuned

Result = TypeVar("Result")

BATCH_BYTES = 16 << 20  # smaller extents are fetched together, up to this much
BATCHES_AT_ONCE = 3  # each holds its bytes in memory


class Orders:
    """Handles the master's requests to list, check, delete, copy and build extents."""

    def __init__(self, service: DataService, io: ExtentIO) -> None:
        self._service = service
        self._store = service.store
        self._io = io
        self._batches = trio.CapacityLimiter(BATCHES_AT_ONCE)
        self.routes = Routes()
        self.routes.add(cluster.ListExtents, self._list)
        self.routes.add(cluster.CheckExtents, self._check)
        self.routes.add(cluster.DeleteExtents, self._delete)
        self.routes.add(cluster.CopyExtents, self._copy)
        self.routes.add(BuildExtent, self._build)

    def vitals(self) -> Vitals:
        disk = self._store.disk
        load = len(self._service.busy) + self._batches.borrowed_tokens
        return Vitals(
            *disk.space(),
            load,
            disk.fault,
            disk=disk.name,
            draining=self._service.draining,
            untuned=untuned(),
        )

    async def _list(self, order: cluster.ListExtents, _: Connection) -> cluster.Inventory:
        limit = min(order.limit, cluster.MAX_EXTENT_IDS)

        def take_inventory() -> cluster.Inventory:
            found = self._store.list_after(order.after, order.prefix, limit + 1)
            entries = map(self._store.index.get, found[:limit] if order.with_lengths else ())
            lengths = [entry.length if entry else 0 for entry in entries]
            return cluster.Inventory(found[:limit], len(found) > limit, lengths)

        return await on_disk(take_inventory)

    async def _check(self, order: cluster.CheckExtents, _: Connection) -> cluster.CheckResult:
        def check() -> cluster.CheckResult:
            findings = cluster.CheckResult()
            for extent, checksum in itertools.zip_longest(order.extents, order.checksums):
                trio.from_thread.check_cancelled()
                entry = self._store.check(extent, verify=order.verify)
                if entry is None:
                    findings.missing.append(extent)
                elif checksum not in (None, entry.checksum):
                    findings.bad.append(extent)
                    findings.unlike.append(extent)
                elif entry.bad:
                    findings.bad.append(extent)
            return findings

        return await on_disk(check)

    async def _delete(self, order: cluster.DeleteExtents, _: Connection) -> Vitals:
        await on_disk(lambda: self._store.delete(order.extents))
        with contextlib.suppress(SectorError):
            await on_disk(self._store.tidy)  # so that the answer shows the space that came back
        return self.vitals()

    async def _copy(self, request: cluster.CopyExtents, _: Connection) -> cluster.Copied:
        failures: dict[bytes, str] = {}
        wanted = await on_disk(lambda: [o for o in request.orders if not _holds(self._store, o)])
        async with open_tasks() as nursery:
            for batch in _in_batches(wanted):
                nursery.start_soon(self._copy_batch, batch, request.slaves, failures)
        return cluster.Copied(self.vitals(), failures)

    async def _build(self, order: BuildExtent, _: Connection) -> Written:
        own = self._service.registered()[0]
        slices = [
            replace(each, slaves=tuple(sorted(each.slaves, key=lambda slave: slave != own)))
            for each in order.layout.slices
        ]
        async with self._batches:
            content = await self._io.read(replace(order.layout, slices=slices), 0, order.layout.end)
            entry = await on_disk(lambda: self._store.write(order.extent, content, sync=True))
            return self._service.acknowledge(entry, synced=True)

    async def _copy_batch(
        self, batch: list[CopyOrder], slaves: list[SlaveInfo], failures: dict[bytes, str]
    ) -> None:
        slices, end = [], 0
        for order in batch:
            slices.append(Slice(end, order.length, order.extent, 0, order.sources, order.ticket))
            end += order.length
        try:
            async with self._batches:
                content = await self._io.read(Layout(0, end, slices, slaves), 0, end)
                copies = [
                    (
                        CatalogEntry(o.extent, o.length, o.checksum),
                        content[at.position : at.position + at.length],
                    )
                    for o, at in zip(batch, slices, strict=True)
                ]
                await on_disk(lambda: self._store.keep_copies(copies))
        except SectorError as error:
            if len(batch) == 1 or error.errno == errno.EHOSTUNREACH:
                failures.update((order.extent, str(error)) for order in batch)
                return
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                await self._copy_batch(half, slaves, failures)


async def on_disk(work: Callable[[], Result]) -> Result:
    """Runs in a thread that is never abandoned, so no order outlives its connection."""
    try:
        return await trio.to_thread.run_sync(work)
    except SectorError:
        raise
    except OSError as error:
        raise SectorError(errno.EIO, f"the slave's disk failed: {error}") from error


def _holds(store: ExtentStore, order: CopyOrder) -> bool:
    entry = store.check(order.extent, verify=True, sync=True)
    return entry is not None and not entry.bad and entry.checksum == order.checksum


def _in_batches(orders: list[CopyOrder]) -> list[list[CopyOrder]]:
    batches: list[list[CopyOrder]] = []
    room = 0
    for order in orders:
        if order.length > room:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(order)
        room -= order.length
    return batches
