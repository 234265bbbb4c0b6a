"""Fetching ahead of a sequential reader, far enough to keep its link full."""

import logging
import math
from collections import deque
from dataclasses import dataclass, field

import trio

from sectorfs.client.files.budget import MemoryBudget
from sectorfs.client.files.layout_cache import Data, LayoutCache
from sectorfs.errors import SectorError
from sectorfs.protocol.sessions import Handle

log = logging.getLogger(__name__)

LEAST_SEQUENTIAL_BYTES = 128 << 10  # bytes read in order before anything is fetched ahead
LARGEST_FETCH = 4 << 20
NEAR_WINDOW = 8 << 20
WIDEST_WINDOW = 64 << 20
WINDOW_PER_SECOND = 500 << 20  # of latency: four times what a gigabit link holds
REORDERING = 4 << 20  # the kernel's own read-ahead requests overtake each other
IDLE_SECONDS = 5.0


@dataclass(slots=True)
class Prefetch:
    """One range of the file that is being fetched, or that waits to be read."""

    start: int
    end: int
    unread: int
    data: Data | None = None  # stays None if it fails
    arrived: trio.Event = field(default_factory=trio.Event)
    unwanted: trio.Event = field(default_factory=trio.Event)


class ReadAhead:
    """Serves the reads of one open file, and fetches ahead while they are sequential."""

    def __init__(self, cache: LayoutCache, budget: MemoryBudget, nursery: trio.Nursery) -> None:
        self._cache = cache
        self._budget = budget
        self._nursery = nursery
        self._fetches: deque[Prefetch] = deque()  # each starts where the one before ends
        self._generation = cache.generation
        self._position = 0
        self._sequential_bytes = 0
        self._latency = math.inf  # of the quickest fetch
        self._last_read = 0.0

    async def read(self, handle: Handle, start: int, end: int) -> Data:
        self._follow(start, end)
        sources = [each for each in self._fetches if each.start < end and start < each.end]
        self._fetch_ahead(handle)
        parts: list[Data] = []
        for fetch in sources:
            if not fetch.arrived.is_set():
                await fetch.arrived.wait()
            if fetch.data is None or not fetch.start <= start < fetch.start + len(fetch.data):
                break
            part = memoryview(fetch.data)[start - fetch.start : end - fetch.start]
            parts.append(part)
            start += len(part)
            fetch.unread -= len(part)
        while self._fetches and self._is_used_up(self._fetches[0]):
            self._fetches.popleft().unwanted.set()
        if start < end and (rest := await self._cache.read(handle, start, end)):
            parts.append(rest)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def drop(self) -> None:
        # A fetch under way runs to its end: cancelling it would cost its connection.
        while self._fetches:
            self._fetches.pop().unwanted.set()
        self._sequential_bytes = 0

    def _is_used_up(self, fetch: Prefetch) -> bool:
        return fetch.unread <= 0 or fetch.end < self._position - REORDERING

    def _follow(self, start: int, end: int) -> None:
        self._last_read = trio.current_time()
        if self._generation != self._cache.generation:
            self._generation = self._cache.generation
            self.drop()
        if abs(start - self._position) > min(self._sequential_bytes, REORDERING):
            self.drop()
            self._position = end
        else:
            self._sequential_bytes += end - start
            self._position = max(self._position, end)

    def _fetch_ahead(self, handle: Handle) -> None:
        if self._sequential_bytes < LEAST_SEQUENTIAL_BYTES:
            return
        in_transit = 0 if self._latency == math.inf else int(self._latency * WINDOW_PER_SECOND)
        window = min(4 * self._sequential_bytes, NEAR_WINDOW + in_transit, WIDEST_WINDOW)
        size = min(self._sequential_bytes, LARGEST_FETCH)
        if self._fetches and self._fetches[-1].end < self._position - REORDERING:
            self.drop()
        start = self._fetches[-1].end if self._fetches else self._position
        while start < self._cache.attr.size and start + size <= self._position + window:
            end = min(start + size, self._cache.attr.size)
            if not self._budget.reserve_if_plentiful(end - start):
                return
            self._fetches.append(Prefetch(start, end, unread=end - start))
            self._nursery.start_soon(self._run, handle, self._fetches[-1])
            start = end

    async def _run(self, handle: Handle, fetch: Prefetch) -> None:
        began = trio.current_time()
        try:
            fetch.data = await self._cache.read(handle, fetch.start, fetch.end)
            self._latency = min(self._latency, trio.current_time() - began)
        except SectorError as error:
            log.debug("read-ahead failed, so the reader will try by itself: %s", error)
        except Exception:
            log.exception("read-ahead met a bug")
        fetch.arrived.set()
        while not fetch.unwanted.is_set():
            with trio.move_on_after(IDLE_SECONDS):
                await fetch.unwanted.wait()
            if trio.current_time() > self._last_read + IDLE_SECONDS:
                self.drop()
        self._budget.release(fetch.end - fetch.start)
