"""The one way to read a range of a file: find its layout, fetch the bytes, and try again."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from sectorfs.dataplane.read import AllDamaged
from sectorfs.dataplane.retry import Retry, RetryPolicy
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import Layout
from sectorfs.protocol.slices import clip

Fetched = TypeVar("Fetched")


async def read_by_layout(
    start: int,
    end: int,
    locate: Callable[[int, SectorError | None], Awaitable[Layout | None]],
    fetch: Callable[[Layout, int, int], Awaitable[Fetched]],
    policy: RetryPolicy,
    what: str = "",
) -> list[Fetched]:
    """Fetches bytes `start` to `end`, one layout at a time, and returns the results in order.

    `locate` gives a layout that covers a position, or None if the file ends before it. After a
    failed fetch it is also given the error, and must then get a fresh layout, because the copies
    may have moved or the tickets expired. Its own errors are not retried.
    """
    results = []
    retry = Retry(policy, what)
    while start < end and (layout := await locate(start, retry.failure)):
        stop = min(end, layout.end)
        try:
            results.append(await fetch(layout, start, stop))
        except SectorError as error:
            no_copy = not all(each.slaves for each in clip(layout.slices, start, stop))
            retry.failed(error, data_is_lost=no_copy or isinstance(error, AllDamaged))
        else:
            if (start := stop) < end:
                retry = Retry(policy, what)
            continue
        await retry.pause()
    return results
