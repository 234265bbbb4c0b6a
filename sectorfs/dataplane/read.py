"""Reading slices from slaves: many at once, each from the first copy that serves it."""

import errno
import resource
import select
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import trio
from cachetools import LRUCache

from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.link import INLINE_BYTES, UNAVAILABLE, SlaveLink, learn_routes
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol.blocks import BLOCK, Damaged, ExtentFile
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.protocol.data import MAX_RANGES, Range, Read, Share
from sectorfs.protocol.extents import Ticket
from sectorfs.wire.channel import BulkChannel, Steps

POLL_SECONDS = 0.0002
MAX_SHARED_FILES = 1024
SHARED_SECONDS = 2.0  # an open descriptor keeps a deleted extent's space


class AllDamaged(SectorError):
    """Every copy that was named fails its checksum there, so waiting does not help."""


@dataclass(slots=True)
class ExtentRead:
    """Bytes of one extent, and where they are to go."""

    extent: bytes
    offset: int
    target: memoryview
    ticket: Ticket | None
    sources: list[SlaveLink]  # still to try, in order
    failures: dict[SlaveLink, SectorError] = field(default_factory=dict)

    def part(self, start: int, end: int) -> "ExtentRead":
        target, offset = self.target[start:end], self.offset + start
        return ExtentRead(
            self.extent, offset, target, self.ticket, [*self.sources], {**self.failures}
        )

    def halves(self) -> list["ExtentRead"]:
        """Splits a read that failed on every copy, as they may be damaged in different blocks."""
        damaged = [link for link, why in self.failures.items() if why.errno == errno.EBADMSG]
        first, last = self.offset // BLOCK, (self.offset + len(self.target) - 1) // BLOCK
        if len(damaged) < 2 or first == last:
            raise _unreadable(self)
        middle = (first + last + 1) // 2 * BLOCK - self.offset
        fresh = ExtentRead(self.extent, self.offset, self.target, self.ticket, [*self.failures])
        return [fresh.part(0, middle), fresh.part(middle, len(self.target))]


class ExtentReader:
    """Sends reads to the slaves in parallel, and tries the next copy of each that fails.

    A slave on this host shares its open files, which are then read directly.
    """

    def __init__(self) -> None:
        self._most_shared = min(
            MAX_SHARED_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
        )
        self._shared: LRUCache[tuple[SlaveLink, bytes], ExtentFile | None] = LRUCache(
            self._most_shared
        )

    async def run(self) -> None:
        while True:
            await trio.sleep(SHARED_SECONDS)
            self._shared.clear()

    async def fetch(self, reads: list[ExtentRead]) -> None:
        by_source: dict[SlaveLink, list[ExtentRead]] = {}
        for read in (part for one in reads for part in ([one] if one.sources else one.halves())):
            source = next((link for link in read.sources if not link.suspect), read.sources[0])
            read.sources.remove(source)
            by_source.setdefault(source, []).append(read)
        sizes = {link: sum(len(read.target) for read in share) for link, share in by_source.items()}
        await learn_routes([link for link, size in sizes.items() if size > INLINE_BYTES])
        work = [
            (link, batch)
            for link, share in by_source.items()
            for batch in _batches(share, link.stream_bytes(sizes[link]))
        ]
        if len(work) == 1:
            await self._fetch_from(*work[0])
            return
        async with open_tasks() as nursery:
            for link, batch in work:
                nursery.start_soon(self._fetch_from, link, batch)

    async def _fetch_from(self, link: SlaveLink, batch: list[ExtentRead]) -> None:
        try:
            rest = await self._read_shared(link, batch) if link.local else batch
            size = sum(len(read.target) for read in rest)
            failed = await link.run(lambda channel: _read(channel, rest), size) if rest else []
        except SectorError as error:
            # A copy of it, since its traceback would keep views of the caller's buffer alive.
            failed = [(read, SectorError(error.errno, str(error))) for read in batch]
        for read, failure in failed:
            read.failures[link] = failure
        if failed:
            await self.fetch([read for read, _ in failed])

    async def _read_shared(self, link: SlaveLink, batch: list[ExtentRead]) -> list[ExtentRead]:
        """Reads directly from the files that the slave shares. Returns the reads that are left."""
        rest: list[ExtentRead] = []
        at_once = 1 + self._most_shared // 16  # each holds a descriptor until all are read
        for first in range(0, len(batch), at_once):
            direct = []
            for read in batch[first : first + at_once]:
                if file := await self._file_of(link, read):
                    direct.append((file, read))
                else:
                    rest.append(read)
            if direct and not _read_on_event_loop(direct):
                for read in await trio.to_thread.run_sync(_read_files, direct):
                    self._shared[link, read.extent] = None
                    rest.append(read)
        return rest

    async def _file_of(self, link: SlaveLink, read: ExtentRead) -> ExtentFile | None:
        ticket, key = read.ticket, (link, read.extent)
        if ticket is None or ticket.start > 0 or ticket.end <= SMALL_EXTENT:
            return None
        if key not in self._shared:
            file = await link.run(lambda channel: _share(channel, Share(read.extent, ticket)))
            self._shared[key] = file
        return self._shared[key]


def _read_on_event_loop(reads: list[tuple[ExtentFile, ExtentRead]]) -> bool:
    """Reads without a thread, if that is quicker. After False, all must be read again."""
    size = sum(len(read.target) for _, read in reads)
    if size > 4 * INLINE_BYTES:
        return False
    if all(_read_if_cached(file, read) for file, read in reads):
        return True
    if size <= 4 * BLOCK:
        # A flash disk answers sooner than a thread could be woken, twice.
        for file, read in reads:
            file.prefetch(read.offset, len(read.target))
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline:
            if all(_read_if_cached(file, read) for file, read in reads):
                return True
    return False


def _read_files(reads: list[tuple[ExtentFile, ExtentRead]]) -> list[ExtentRead]:
    """Returns the reads that failed."""
    damaged = []
    for file, read in reads:
        try:
            file.read_into(read.offset, read.target)
        except SectorError:
            damaged.append(read)
    return damaged


def _read_if_cached(file: ExtentFile, read: ExtentRead) -> bool:
    try:
        file.read_into(read.offset, read.target, nowait=True)
    except (BlockingIOError, Damaged):
        return False
    return True


def _batches(reads: list[ExtentRead], share: int) -> Iterator[list[ExtentRead]]:
    """Cuts what one slave is to send into requests for `share` bytes."""
    batch: list[ExtentRead] = []
    room = share
    for read in reads:
        while len(read.target) > room:
            yield [*batch, read.part(0, room)]
            batch, room, read = [], share, read.part(room, len(read.target))
        batch.append(read)
        room -= len(read.target)
        if not room or len(batch) == MAX_RANGES:
            yield batch
            batch, room = [], share
    if batch:
        yield batch


def _read(
    channel: BulkChannel, reads: list[ExtentRead]
) -> Steps[list[tuple[ExtentRead, SectorError]]]:
    """Returns the reads that the slave refused."""
    request = Read([Range(p.extent, p.offset, len(p.target), p.ticket) for p in reads])
    yield from channel.ask(request)
    yield select.POLLIN  # no answer can be there yet
    refused = []
    for read in reads:
        unfilled = read.target
        try:
            while unfilled:
                length = yield from channel.answer_to(request)
                if not 0 < length <= len(unfilled):
                    raise ProtocolError(f"{channel.peer} sent bytes that were not asked for")
                yield from channel.receive_into(unfilled[:length])
                unfilled = unfilled[length:]
        except (Unreachable, ProtocolError):
            raise
        except SectorError as refusal:
            refused.append((read, SectorError(refusal.errno, f"{channel.peer}: {refusal}")))
    return refused


def _share(channel: BulkChannel, request: Share) -> Steps[ExtentFile | None]:
    try:
        shared = (yield from channel.call(request)) if channel.local else None
    except (Unreachable, ProtocolError):
        raise
    except SectorError:
        return None  # a Read request will say why
    if shared is None:
        return None
    return ExtentFile(channel.take_descriptor(), 0, shared.length, shared.sums)


def _unreadable(read: ExtentRead) -> SectorError:
    reasons = "; ".join(map(str, read.failures.values())) or "no live slave holds it"
    message = f"cannot read extent {read.extent.hex()}: {reasons}"
    codes = {failure.errno for failure in read.failures.values()}
    for code in (errno.EKEYEXPIRED, errno.EACCES):
        if code in codes:
            return SectorError(code, message)
    if codes == {errno.EBADMSG}:
        return AllDamaged(errno.EIO, message)
    return Unreachable(message) if codes & UNAVAILABLE else SectorError(errno.EIO, message)
