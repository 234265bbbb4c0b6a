"""Laying an extent out in shared memory, from which slaves on this host copy it themselves.

That is one copy and one for each slave, where a socket takes two for each, and new pages besides.
"""

import contextlib

import trio

from sectorfs.dataplane.link import SlaveLink
from sectorfs.dataplane.write import Content, FileRanges, size_of, write_copies
from sectorfs.protocol.blocks import write_at
from sectorfs.protocol.data import Write
from sectorfs.protocol.extents import NewExtent
from sectorfs.wire.shared_memory import SharedMemory

STAGED_SIZES = range(2 << 20, (16 << 20) + 1)
MOST_BUFFERS = 10
IDLE_SECONDS = 5.0


class Staging:
    """Writes extents through a pool of shared-memory buffers, when their slaves are local."""

    def __init__(self) -> None:
        self._spare: list[SharedMemory] = []
        self._in_use = 0
        self._was_used = False

    async def run(self) -> None:
        """Frees the memory when writing stops."""
        try:
            while True:
                self._was_used = False
                await trio.sleep(IDLE_SECONDS)
                if not self._was_used:
                    self._free()
        finally:
            self._free()

    async def write_copies(
        self, request: Write, content: Content, candidates: list[SlaveLink], copies: int
    ) -> NewExtent:
        """Writes through a shared buffer if that is quicker and one is free, else by socket."""
        first = candidates[:copies]
        if (
            request.length not in STAGED_SIZES
            or isinstance(content, FileRanges)
            or not all(link.local for link in first)
            or not (memory := self._take())
        ):
            return await write_copies(request, content, candidates, copies)
        self._in_use += 1
        reusable = False
        try:
            await trio.to_thread.run_sync(_fill, memory, content)
            staged = FileRanges(memory.descriptor, [(0, request.length)])
            extent = await write_copies(request, staged, candidates, copies)
            # A slave that was given up on may yet read it, and must not find another extent there.
            reusable = {r.slave for r in extent.receipts} == {link.slave.id for link in first}
            return extent
        finally:
            self._in_use -= 1
            if reusable:
                self._spare.append(memory)
            else:
                memory.close()

    def _take(self) -> SharedMemory | None:
        self._was_used = True
        if self._spare:
            return self._spare.pop()
        if self._in_use < MOST_BUFFERS:
            with contextlib.suppress(OSError):
                return SharedMemory("extent", STAGED_SIZES[-1])
        return None

    def _free(self) -> None:
        while self._spare:
            self._spare.pop().close()


def _fill(memory: SharedMemory, buffers: list[memoryview]) -> None:
    memory.enlarge(memory.small_pages(0, size_of(buffers)))
    offset = 0
    for buffer in buffers:
        write_at(memory.descriptor, buffer, offset)  # unlike a copy in Python, it frees the GIL
        offset += len(buffer)
