"""What a slave does by itself: maintaining its store, and scrubbing it."""

import contextlib
import errno
import logging
from collections.abc import Callable

import trio

from sectorfs.errors import SectorError
from sectorfs.slave.server.orders import on_disk
from sectorfs.slave.volume.label import LockedFolder
from sectorfs.slave.volume.store import ExtentStore

log = logging.getLogger(__name__)

MAINTENANCE_SECONDS = 2.0
SEEK_BYTES = 128 << 10  # what finding an extent on the disk is charged as
SCRUB_STEP_BYTES = 4 << 20
# A scrub rests nine times as long as it worked, within these bounds.
LEAST_REST = 30.0
MOST_REST = 7 * 86400.0


async def maintain(
    store: ExtentStore, locked: LockedFolder, on_recovered: Callable[[], None]
) -> None:
    """Keeps repairing and tidying the store. Raises ESTALE if the store vanishes."""
    while True:
        await trio.sleep(MAINTENANCE_SECONDS)
        await on_disk(store.close_files)
        if not await on_disk(locked.is_in_place):
            raise SectorError(errno.ESTALE, f"the store in {locked.folder} has vanished")
        for step in (locked.repair_label, store.remake_folders, store.disk.probe, store.tidy):
            with contextlib.suppress(SectorError):  # the disk's state says what is wrong
                await on_disk(step)
        with contextlib.suppress(SectorError):
            if await on_disk(store.index.recover_if_failed):
                on_recovered()


async def scrub(store: ExtentStore, rate: int) -> None:
    """Verifies every extent over and over, at no more than `rate` bytes a second."""
    worked = 0.0
    while True:
        await trio.sleep(min(max(9 * worked, LEAST_REST), MOST_REST))
        worked = 0.0
        try:
            while cost := await on_disk(lambda: scrub_step(store)):
                worked += cost / rate
                await trio.sleep(cost / rate)
        except SectorError as error:
            log.warning("the scrub stopped short: %s", error)


def scrub_step(store: ExtentStore) -> int:
    """Verifies the next few extents, and returns the cost in bytes, or 0 at the end of a pass.

    The position is stored, so a scrub goes on where it was after a restart.
    """
    with store.index.locked() as catalog:
        before = catalog.note("scrubbed")
    cost, last = 0, b""
    for last in store.list_after(before, b"", SCRUB_STEP_BYTES // SEEK_BYTES):
        entry = store.check(last, verify=True)
        cost += SEEK_BYTES + (entry.length if entry else 0)
        if cost >= SCRUB_STEP_BYTES:
            break
    if last != before:
        with store.index.locked() as catalog:
            catalog.set_note("scrubbed", last)
            if not last:
                catalog.check()
    return cost
