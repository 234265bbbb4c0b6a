"""Listing, checking and deleting the backup's blobs on one slave."""

import errno
from collections.abc import Callable

from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.blobs import Blobs
from sectorfs.errors import SectorError
from sectorfs.master.backup import format
from sectorfs.master.backup.format import CommitId, Item

READS_AT_ONCE = 4


async def items_on(blobs: Blobs, series: str) -> list[Item]:
    return [item for item in format.whole_items(await blobs.names()) if item.series == series]


async def find_fault(blobs: Blobs, snapshots: list[Item], head: CommitId, *, read: bool) -> str:
    """Why one of the snapshots could not be restored up to `head`, or "". With `read`, the slave
    also verifies every blob."""
    names = {name for name in await blobs.names() if format.series_in(name) == snapshots[0].series}
    items = {*snapshots, *format.whole_items(names)}
    if format.chain(items, oldest=True)[-1].last.position < head.position:
        return "a log is missing"
    faults = [f"{n} is missing" for item in items for n in item.blob_names() if n not in names]
    unread = [name for name in names if read and format.item_of(name)]

    async def read_some() -> None:
        while unread and not faults:
            try:
                await blobs.get(name := unread.pop())
            except SectorError as error:
                if error.errno == errno.EHOSTUNREACH:
                    raise
                faults.append(f"{name} is bad: {error}")

    async with open_tasks() as nursery:
        for _ in range(READS_AT_ONCE):
            nursery.start_soon(read_some)
    return faults[0] if faults else ""


async def delete_items(blobs: Blobs, series: str, is_unwanted: Callable[[Item], bool]) -> None:
    items = {name: format.item_of(name) for name in await blobs.names()}
    ours = {name: item for name, item in items.items() if item and item.series == series}
    # In this order a head goes before its parts, so what looks whole is whole.
    await blobs.delete(sorted(name for name, item in ours.items() if is_unwanted(item)))


async def series_on(blobs: Blobs) -> set[str]:
    return set(filter(None, map(format.series_in, await blobs.names())))


async def delete_series(blobs: Blobs, unwanted: list[str]) -> None:
    await blobs.delete(sorted(n for n in await blobs.names() if format.series_in(n) in unwanted))
