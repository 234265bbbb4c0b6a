"""Reading slices from slaves: many at once, each from the first copy that serves it."""

import errno
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import trio
from cachetools import LRUCache

from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.link import INLINE_BYTES, PASSING, SlaveLink, learn_routes
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol.blocks import BLOCK, Damaged, ExtentFile
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.protocol.data import MAX_RANGES, Range, Read, Share
from sectorfs.protocol.extents import Ticket
from sectorfs.wire.channel import Channel, Steps

POLL_SECONDS = 0.0002
MAX_SHARED_FILES = 1024
SHARED_SECONDS = 2.0  # an open descriptor keeps a deleted extent's space


class AllDamaged(SectorError):
    """Every copy that was named fails its checksum there, so waiting does not help."""


@dataclass(slots=True)
class Piece:
    """Bytes of one extent, and where they are to go."""

    extent: bytes
    offset: int
    target: memoryview
    ticket: Ticket | None
    sources: list[SlaveLink]  # still to try, in order
    failures: dict[SlaveLink, SectorError] = field(default_factory=dict)

    def part(self, start: int, end: int) -> "Piece":
        target, offset = self.target[start:end], self.offset + start
        return Piece(self.extent, offset, target, self.ticket, [*self.sources], {**self.failures})

    def halves(self) -> list["Piece"]:
        """To try afresh once all copies have failed, as they may be damaged in different blocks."""
        damaged = [link for link, why in self.failures.items() if why.errno == errno.EBADMSG]
        first, last = self.offset // BLOCK, (self.offset + len(self.target) - 1) // BLOCK
        if len(damaged) < 2 or first == last:
            raise _unreadable(self)
        middle = (first + last + 1) // 2 * BLOCK - self.offset
        fresh = Piece(self.extent, self.offset, self.target, self.ticket, [*self.failures])
        return [fresh.part(0, middle), fresh.part(middle, len(self.target))]


class Reader:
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

    async def fetch(self, pieces: list[Piece]) -> None:
        by_source: dict[SlaveLink, list[Piece]] = {}
        for piece in (part for one in pieces for part in ([one] if one.sources else one.halves())):
            source = next((link for link in piece.sources if not link.suspect), piece.sources[0])
            piece.sources.remove(source)
            by_source.setdefault(source, []).append(piece)
        sizes = {
            link: sum(len(piece.target) for piece in share) for link, share in by_source.items()
        }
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

    async def _fetch_from(self, link: SlaveLink, batch: list[Piece]) -> None:
        try:
            rest = await self._read_shared(link, batch) if link.local else batch
            size = sum(len(piece.target) for piece in rest)
            failed = await link.run(lambda channel: _read(channel, rest), size) if rest else []
        except SectorError as error:
            # A copy of it, since its traceback would keep views of the caller's buffer alive.
            failed = [(piece, SectorError(error.errno, str(error))) for piece in batch]
        for piece, failure in failed:
            piece.failures[link] = failure
        if failed:
            await self.fetch([piece for piece, _ in failed])

    async def _read_shared(self, link: SlaveLink, batch: list[Piece]) -> list[Piece]:
        """Reads straight from the slave's files, as far as it hands them over and all is well.
        Returns the other pieces."""
        rest: list[Piece] = []
        at_once = 1 + self._most_shared // 16  # each holds a descriptor until all are read
        for first in range(0, len(batch), at_once):
            reads = []
            for piece in batch[first : first + at_once]:
                if file := await self._file_of(link, piece):
                    reads.append((file, piece))
                else:
                    rest.append(piece)
            if reads and not _read_promptly(reads):
                for piece in await trio.to_thread.run_sync(_read_files, reads):
                    self._shared[link, piece.extent] = None
                    rest.append(piece)
        return rest

    async def _file_of(self, link: SlaveLink, piece: Piece) -> ExtentFile | None:
        ticket, key = piece.ticket, (link, piece.extent)
        if ticket is None or ticket.start > 0 or ticket.end <= SMALL_EXTENT:
            return None
        if key not in self._shared:
            file = await link.run(lambda channel: _share(channel, Share(piece.extent, ticket)))
            self._shared[key] = file
        return self._shared[key]


def _read_promptly(reads: list[tuple[ExtentFile, Piece]]) -> bool:
    """On the event loop, if that is quicker than a thread. False leaves all to be read again."""
    size = sum(len(piece.target) for _, piece in reads)
    if size > 4 * INLINE_BYTES:
        return False
    if all(_read_if_cached(*read) for read in reads):
        return True
    if size <= 4 * BLOCK:
        # A flash disk answers sooner than a thread could be woken, twice.
        for file, piece in reads:
            file.prefetch(piece.offset, len(piece.target))
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline:
            if all(_read_if_cached(*read) for read in reads):
                return True
    return False


def _read_files(reads: list[tuple[ExtentFile, Piece]]) -> list[Piece]:
    """Returns the pieces that could not be read."""
    damaged = []
    for file, piece in reads:
        try:
            file.read_into(piece.offset, piece.target)
        except SectorError:
            damaged.append(piece)
    return damaged


def _read_if_cached(file: ExtentFile, piece: Piece) -> bool:
    try:
        file.read_into(piece.offset, piece.target, nowait=True)
    except (BlockingIOError, Damaged):
        return False
    return True


def _batches(pieces: list[Piece], share: int) -> Iterator[list[Piece]]:
    """Cuts what one slave is to send into requests for `share` bytes."""
    batch: list[Piece] = []
    room = share
    for piece in pieces:
        while len(piece.target) > room:
            yield [*batch, piece.part(0, room)]
            batch, room, piece = [], share, piece.part(room, len(piece.target))
        batch.append(piece)
        room -= len(piece.target)
        if not room or len(batch) == MAX_RANGES:
            yield batch
            batch, room = [], share
    if batch:
        yield batch


def _read(channel: Channel, pieces: list[Piece]) -> Steps[list[tuple[Piece, SectorError]]]:
    """Returns the pieces that the slave refused."""
    request = Read([Range(p.extent, p.offset, len(p.target), p.ticket) for p in pieces])
    yield from channel.ask(request)
    refused = []
    for piece in pieces:
        unfilled = piece.target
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
            refused.append((piece, SectorError(refusal.errno, f"{channel.peer}: {refusal}")))
    return refused


def _share(channel: Channel, request: Share) -> Steps[ExtentFile | None]:
    try:
        shared = (yield from channel.call(request)) if channel.local else None
    except (Unreachable, ProtocolError):
        raise
    except SectorError:
        return None  # Read will say why, for that piece alone
    if shared is None:
        return None
    return ExtentFile(channel.take_descriptor(), 0, shared.length, shared.sums)


def _unreadable(piece: Piece) -> SectorError:
    reasons = "; ".join(map(str, piece.failures.values())) or "no live slave holds it"
    message = f"cannot read extent {piece.extent.hex()}: {reasons}"
    codes = {failure.errno for failure in piece.failures.values()}
    for code in (errno.EKEYEXPIRED, errno.EACCES):
        if code in codes:
            return SectorError(code, message)
    if codes == {errno.EBADMSG}:
        return AllDamaged(errno.EIO, message)
    return Unreachable(message) if codes & PASSING else SectorError(errno.EIO, message)
