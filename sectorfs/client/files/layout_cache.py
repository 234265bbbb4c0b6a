"""The cache of what an open file holds at the master: its attributes and its layout."""

import errno
import functools
import math
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
import trio

from sectorfs.client.files.prefetch import ContentCache
from sectorfs.client.session.client import Client
from sectorfs.dataplane.layouts import read_by_layout
from sectorfs.dataplane.retry import RetryPolicy
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import Layout
from sectorfs.protocol.files import GetLayout
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Handle
from sectorfs.protocol.slices import clip

Data = bytes | bytearray | memoryview

MAX_WINDOWS = 32
SLICES_PER_WINDOW = 256  # aimed at; the span follows how fragmented the file turns out to be
NARROWEST_SPAN = 1 << 16
WIDEST_SPAN = 1 << 34
REPEAT_SECONDS = 1.0  # a read this soon after a failed one is taken for its repetition


class LayoutCache:
    """Reads a file's committed content, and keeps its attributes and layout between reads.

    A large file's layout is fetched in windows, each of which covers one range of the file. They
    are all dropped when the file's version changes.
    """

    def __init__(
        self, client: Client, contents: ContentCache, attr: Attr, on_stale: Callable[[], object]
    ) -> None:
        self.attr = attr
        self.generation = 0  # grows whenever what was read before may be out of date
        self.on_new_version: Callable[[], object] = lambda: None
        self._client = client
        self._contents = contents
        self._on_stale = on_stale
        self._windows: deque[Layout] = deque(maxlen=MAX_WINDOWS)
        self._size_is_current = False
        self._change_announced = False  # so that the next version is not reported again
        self._span = WIDEST_SPAN
        self._gave_up = -math.inf

    @functools.cached_property
    def _fetching(self) -> trio.Lock:
        return trio.Lock()

    def observe(self, attr: Attr, *, ours: bool = False) -> None:
        """Takes in attributes from the master, which may arrive out of order."""
        if attr.version < self.attr.version:
            return
        changed = attr.version > self.attr.version
        self.attr = attr
        if changed:
            self.forget()
            if not (ours or self._change_announced):
                self._on_stale()
            self._change_announced = False
            self.on_new_version()

    def invalidate(self) -> None:
        """Drops the layout and tells the cache above, since another client may have written."""
        self.forget()
        self._change_announced = True
        self._on_stale()

    def forget(self) -> None:
        self.generation += 1
        self._windows.clear()
        self._size_is_current = False

    def keep(self, attr: Attr, layout: Layout) -> None:
        """Caches a window, unless it belongs to another version of the file."""
        if attr.version == self.attr.version:
            self._windows.appendleft(layout)
            self._size_is_current = True

    async def layout_at(self, handle: Handle, position: int) -> Layout | None:
        """A window that holds `position`, or None if the file ends before it."""
        if not self._knows(position):
            async with self._fetching:
                if not self._knows(position):
                    return await self._fetch(handle, position)
        return self._window_at(position)

    def read_prefetched(self, start: int, end: int) -> Data | None:
        """Returns None unless the file's current bytes have been fetched ahead."""
        return self._contents.read_now(self.attr, start, end) if self._size_is_current else None

    async def read(self, handle: Handle, start: int, end: int, slave: int | None = None) -> Data:
        """Returns fewer bytes only at the file's end. With `slave`, it reads only that copy."""
        may_be_cached = slave is None and self._size_is_current
        if may_be_cached and (cached := await self._contents.read(self.attr, start, end)):
            return cached
        asking_slaves = False

        def locate(position: int, failure: SectorError | None) -> Awaitable[Layout | None]:
            nonlocal asking_slaves
            asking_slaves = False
            if failure:
                self._windows.clear()
            return self.layout_at(handle, position)

        def fetch(layout: Layout, start: int, end: int) -> Awaitable[memoryview]:
            nonlocal asking_slaves
            asking_slaves = True
            source = layout if slave is None else _held_by(slave, layout, start, end)
            return self._client.extents.read(source, start, end)

        # The kernel repeats a failed read at once, which must not double the wait.
        waits = slave is None and trio.current_time() > self._gave_up + REPEAT_SECONDS
        policy = _read_policy(self._client.config.deadline if waits else 0.0)
        try:
            parts = await read_by_layout(start, end, locate, fetch, policy)
        except SectorError:
            if asking_slaves:
                self._gave_up = trio.current_time()
            raise
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def seek(self, handle: Handle, position: int, *, hole: bool) -> int:
        """The next hole, or the next data. The file's end counts as a hole."""
        start = position
        while layout := await self.layout_at(handle, position):
            for one in clip(layout.slices, position, layout.end):
                if not hole:
                    return one.position
                if one.position > position:
                    break
                position += one.length
            if hole and position < layout.end:
                return position
            position = layout.end
        if hole and position > start:
            return position
        raise SectorError(errno.ENXIO)

    def _window_at(self, position: int) -> Layout | None:
        return next((each for each in self._windows if each.start <= position < each.end), None)

    def _knows(self, position: int) -> bool:
        past_the_end = self._size_is_current and position >= self.attr.size
        return past_the_end or self._window_at(position) is not None

    async def _fetch(self, handle: Handle, position: int) -> Layout | None:
        start = position - position % self._span
        while True:
            generation = self.generation
            reply = await self._client.call(GetLayout(handle, start, start + self._span))
            undisturbed = generation == self.generation
            layout = reply.layout
            self.observe(reply.attr)
            if undisturbed:
                self.keep(reply.attr, layout)
            if position >= reply.attr.size:
                return None
            if len(layout.slices) > 2 * SLICES_PER_WINDOW:
                fitting = (layout.end - layout.start) * SLICES_PER_WINDOW // len(layout.slices)
                self._span = max(fitting, NARROWEST_SPAN)
            elif len(layout.slices) < SLICES_PER_WINDOW // 4:
                self._span = min(2 * self._span, WIDEST_SPAN)
            if position < layout.end:
                return layout
            start = position


@functools.cache
def _read_policy(seconds: float) -> RetryPolicy:
    """There is always a second try, since the first may only have had an outdated layout."""
    return RetryPolicy(seconds, least_tries=2, immediate_first_retry=True)


def _held_by(slave: int, layout: Layout, start: int, end: int) -> Layout:
    slices = clip(layout.slices, start, end)
    if any(slave not in one.slaves for one in slices):
        raise SectorError(errno.EIO, f"this copy lacks some of bytes {start} to {end}")
    only_there = [msgspec.structs.replace(one, slaves=(slave,)) for one in slices]
    return Layout(start, end, only_there, layout.slaves)
