"""Reading and writing extents on slaves. Layouts, placements and grants come from the caller.

Failures are SectorErrors: ENOSPC; EKEYEXPIRED, which a fresh layout or grant cures; or EIO and
Unreachable, when every slave named has been tried, and a fresh layout may name others.
"""

import errno
import mmap
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio

from sectorfs.base import linux
from sectorfs.base.tasks import open_background
from sectorfs.dataplane.links import SlaveLinks
from sectorfs.dataplane.read import ExtentRead, ExtentReader
from sectorfs.dataplane.staging import Staging
from sectorfs.dataplane.tunnels import AskMaster
from sectorfs.dataplane.write import FileRanges, as_content, in_writing_order, size_of
from sectorfs.errors import SectorError
from sectorfs.protocol.blocks import CHUNK, chunks
from sectorfs.protocol.data import Write
from sectorfs.protocol.extents import MAX_EXTENT, Grant, Layout, NewExtent, Placement
from sectorfs.protocol.slices import clip
from sectorfs.wire.tls import Credentials

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

__all__ = ["ExtentIO", "FileRanges", "new_buffer", "open_extent_io"]

_HUGE_PAGE = 2 << 20
_ZEROS = memoryview(bytes(CHUNK))


class ExtentIO:
    """Reads and writes extents on the slaves. Each call tries every slave that it is given once."""

    def __init__(self, credentials: Credentials, nursery: trio.Nursery) -> None:
        self.links = SlaveLinks(credentials, nursery)
        self.bytes_read = self.bytes_written = 0  # the latter counts one copy
        self._reader = ExtentReader()
        self._staging = Staging()
        nursery.start_soon(self._reader.run)
        nursery.start_soon(self._staging.run)

    def use_master(self, ask: AskMaster) -> None:
        """Lets the master route links between sites, and show all links in its status."""
        self.links.ask = ask

    async def read(self, layout: Layout, start: int, end: int) -> memoryview:
        buffer = new_buffer(end - start)
        await self._reader.fetch(self._plan_reads(layout, start, buffer, zeroed=True))
        return buffer

    async def read_into(self, layout: Layout, start: int, buffer: "WriteableBuffer") -> None:
        """Fills the whole buffer. After a failure, nothing in it is to be trusted."""
        reads = self._plan_reads(layout, start, memoryview(buffer).cast("B"), zeroed=False)
        try:
            await self._reader.fetch(reads)
        finally:
            for read in reads:
                read.target.release()  # or the owner of a mapping could not close it

    async def write(
        self,
        data: "ReadableBuffer | Sequence[ReadableBuffer] | FileRanges",
        placement: Placement,
        grant: Grant,
        *,
        sync: bool = True,
        cache: bool = True,
    ) -> NewExtent:
        """Makes one extent. `data` must not change meanwhile. Without `cache`, a synced extent
        goes to the slaves' disks and does not stay in their memory."""
        content = as_content(data)
        length = size_of(content)
        if not 0 < length <= MAX_EXTENT:
            raise SectorError(errno.EINVAL, f"an extent is 1 to {MAX_EXTENT} bytes, not {length}")
        candidates = in_writing_order(map(self.links.to, placement.slaves))
        request = Write(grant.new_extent_id(), length, grant, sync, cache)
        extent = await self._staging.write_copies(request, content, candidates, placement.copies)
        self.bytes_written += length
        return extent

    def _plan_reads(
        self, layout: Layout, start: int, buffer: memoryview, zeroed: bool
    ) -> list[ExtentRead]:
        end = start + len(buffer)
        if buffer and not layout.start <= start <= end <= layout.end:
            raise SectorError(errno.EINVAL, f"the layout does not cover bytes {start} to {end}")
        slaves = {slave.id: slave for slave in layout.slaves}
        reads, holes, filled = [], [], 0
        for each in clip(layout.slices, start, end):
            if not each.length:
                continue
            low, high = each.position - start, each.position + each.length - start
            sources = [self.links.to(slaves[slave]) for slave in each.slaves if slave in slaves]
            reads.append(
                ExtentRead(each.extent, each.offset, buffer[low:high], each.ticket, sources)
            )
            holes.append((filled, low))
            self.bytes_read += each.length
            filled = high
        if not zeroed:
            for hole in (*holes, (filled, len(buffer))):
                for low, high in chunks(*hole):
                    buffer[low:high] = _ZEROS[: high - low]
        return reads


def new_buffer(size: int) -> memoryview:
    """Zeroed memory. Faulting a large buffer in by small pages costs more than filling it."""
    if size < 2 * _HUGE_PAGE:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(linux.MADV_HUGEPAGE)
    return memoryview(memory)


@asynccontextmanager
async def open_extent_io(credentials: Credentials) -> AsyncIterator[ExtentIO]:
    async with open_background() as nursery:
        yield ExtentIO(credentials, nursery)
