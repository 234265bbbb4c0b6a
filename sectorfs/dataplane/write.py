"""Writing one extent to several slaves at once, and to others in place of those that fail."""

import contextlib
import errno
import functools
import os
import select
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.link import INLINE_BYTES, UNAVAILABLE, SlaveLink, learn_routes
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol.blocks import chunks
from sectorfs.protocol.data import MAX_RANGES, Write, Written
from sectorfs.protocol.extents import NewExtent
from sectorfs.wire.channel import BulkChannel, Steps

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


@dataclass(frozen=True, slots=True)
class FileRanges:
    """Bytes in a file or memfd. A slave on this host takes them through the descriptor."""

    descriptor: int
    ranges: list[tuple[int, int]]  # offsets and lengths


LARGEST_SENT_IN_TURN = 64 << 10  # a socket takes this much without a wait
Content = FileRanges | list[memoryview]


def as_content(data: "ReadableBuffer | Sequence[ReadableBuffer] | FileRanges") -> Content:
    if isinstance(data, FileRanges):
        return data
    parts: Any = data if isinstance(data, list | tuple) else [data]
    views = [memoryview(part).cast("B") for part in parts if memoryview(part).nbytes]
    if len(views) > 1 and size_of(views) < max(len(views) * 4096, INLINE_BYTES):
        return [memoryview(b"".join(views))]  # a copy costs less than waking the slave for each
    return views


def size_of(content: Content) -> int:
    if isinstance(content, FileRanges):
        return sum(length for _, length in content.ranges)
    return sum(map(len, content))


def in_writing_order(links: Iterable[SlaveLink]) -> list[SlaveLink]:
    """Puts the best slave of each host first, so that copies land on different hosts."""
    ranked = sorted(links, key=lambda link: link.suspect)
    best = {link.slave.failure_domain: link for link in reversed(ranked)}
    return sorted(ranked, key=lambda link: link is not best[link.slave.failure_domain])


async def write_copies(
    request: Write, content: Content, candidates: list[SlaveLink], copies: int
) -> NewExtent:
    """Writes `copies` copies of an extent, trying the candidates in order."""
    copies = max(copies, 1)
    written: dict[SlaveLink, Written] = {}
    if request.length > INLINE_BYTES:
        await learn_routes(candidates[:copies])
    elif request.length <= LARGEST_SENT_IN_TURN and isinstance(content, list):
        written = await _write_in_turn(request, content, candidates[:copies])
    if len(written) < copies:
        untried = [link for link in candidates if link not in written]
        untried.sort(key=lambda link: link.suspect)
        await _write_in_parallel(request, content, untried, copies, written)
    checksums = {copy.checksum for copy in written.values()}
    if len(checksums) > 1:
        raise SectorError(errno.EIO, "the data changed while it was being written")
    receipts = [copy.receipt for copy in written.values()]
    return NewExtent(request.extent, request.length, checksums.pop(), request.sync, receipts)


async def _write_in_turn(
    request: Write, content: Content, links: list[SlaveLink]
) -> dict[SlaveLink, Written]:
    """Sends to every slave, and then takes each answer. A task for each would cost more than a
    small write does. It returns the copies that were made, and leaves any trouble to its caller."""
    exchange = functools.partial(_write, request=request, content=content)
    started = {link: each for link in links if (each := link.start(exchange))}
    written = {}
    try:
        for link in list(started):
            with contextlib.suppress(SectorError):
                written[link] = await link.finish(started.pop(link))
    finally:
        for channel, _ in started.values():
            channel.close()
    return written


async def _write_in_parallel(
    request: Write,
    content: Content,
    untried: list[SlaveLink],
    copies: int,
    written: dict[SlaveLink, Written],
) -> None:
    """Adds copies to `written`. It keeps them on different hosts if it can, and sends the bytes to
    each far site only once."""
    failures: list[SectorError] = []
    crossings: dict[str, tuple[SlaveLink, trio.Event]] = {}  # the first write to each far site
    holding = set(written)  # have a copy, or are being sent one
    with_room = {*untried, *written}

    def take_next() -> SlaveLink | None:
        hosts = {link.slave.failure_domain for link in with_room}
        taken = {link.slave.failure_domain for link in holding} if len(hosts) >= copies else set()
        link = next((link for link in untried if link.slave.failure_domain not in taken), None)
        if link:
            untried.remove(link)
            holding.add(link)
        return link

    async def write_to(link: SlaveLink) -> Written:
        if not link.route.far or request.length <= INLINE_BYTES:
            return await _send(link, request, content)
        site = link.slave.location.split("/")[1]
        first, ended = crossings.setdefault(site, (link, trio.Event()))
        if first is not link:
            await ended.wait()
            if not first.suspect:
                relayed = msgspec.structs.replace(request, relay=first.slave.id)
                with contextlib.suppress(SectorError):
                    return await link.run(lambda channel: channel.call(relayed))
        try:
            return await _send(link, request, content)
        finally:
            ended.set()

    async def write_one_copy() -> None:
        while link := take_next():
            try:
                written[link] = await write_to(link)
                return
            except SectorError as error:
                holding.remove(link)
                if error.errno == errno.ENOSPC:
                    with_room.remove(link)
                failures.append(SectorError(error.errno, f"{link.slave.name}: {error}"))
                if error.errno == errno.EKEYEXPIRED:
                    return

    if (missing := copies - len(written)) == 1:
        await write_one_copy()
    else:
        async with open_tasks() as nursery:
            for _ in range(missing - 1):
                nursery.start_soon(write_one_copy)
            await write_one_copy()
    if len(written) < copies:
        raise _unwritable(copies, len(written), failures)


async def _send(link: SlaveLink, request: Write, content: Content) -> Written:
    size = request.length
    if isinstance(content, FileRanges):
        size = 0 if link.local and len(content.ranges) <= MAX_RANGES else INLINE_BYTES + size
    return await link.run(lambda channel: _write(channel, request, content), size, sends=True)


def _write(channel: BulkChannel, request: Write, content: Content) -> Steps[Written]:
    if not isinstance(content, FileRanges):
        yield from channel.ask(request, content[0])
        for view in content[1:]:
            yield from channel.send(view)
    elif channel.local and len(content.ranges) <= MAX_RANGES:
        by_descriptor = msgspec.structs.replace(request, source=content.ranges)
        yield from channel.ask(by_descriptor, descriptor=content.descriptor)
    else:
        yield from channel.ask(request)
        for offset, length in content.ranges:
            for start, end in chunks(offset, offset + length):
                data = os.pread(content.descriptor, end - start, start)
                if len(data) < end - start:
                    raise ProtocolError(f"the file to send ends before byte {end}")
                yield from channel.send(data)
    yield select.POLLIN  # no answer can be there yet
    return (yield from channel.answer_to(request))


def _unwritable(wanted: int, made: int, failures: list[SectorError]) -> SectorError:
    reasons = "; ".join(map(str, failures)) or "too few slaves are up"
    message = f"could write {made} of {wanted} copies: {reasons}"
    codes = [failure.errno for failure in failures]
    if errno.EKEYEXPIRED in codes:
        return SectorError(errno.EKEYEXPIRED, message)
    if not codes or made + sum(code in UNAVAILABLE for code in codes) >= wanted:
        return Unreachable(message)
    return SectorError(
        next((c for c in (errno.ENOSPC, errno.EACCES) if c in codes), errno.EIO), message
    )
