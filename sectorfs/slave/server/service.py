"""Answers the requests on a bulk connection.

Each connection has a thread of its own. So a request goes from the socket to the disk and back with
no hand-off, and may block on either.
"""

import contextlib
import errno
import logging
import mmap
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from sectorfs.auth.revocations import Revocations
from sectorfs.auth.tickets import Signer
from sectorfs.base import metrics
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol import data
from sectorfs.protocol.blocks import CHUNK, Damaged, chunks
from sectorfs.protocol.cluster import MAX_EXTENT_IDS, SMALL_EXTENT
from sectorfs.protocol.extents import MAX_EXTENT
from sectorfs.slave.server.relay import Relay
from sectorfs.slave.volume.blobs import BlobStore
from sectorfs.slave.volume.incoming import IncomingFile
from sectorfs.slave.volume.records import CatalogEntry
from sectorfs.slave.volume.store import ExtentStore
from sectorfs.wire.channel import BulkChannel, Steps
from sectorfs.wire.framing import FrameKind
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.messages import wire_name
from sectorfs.wire.router import Router
from sectorfs.wire.tls import require_role

log = logging.getLogger(__name__)

IDLE_SECONDS = 150.0  # longer than clients keep a connection, so that they are the ones to close
STALL_SECONDS = 60.0
# Short ranges are sent together, since waking the reader costs more than copying one.
JOINED_RANGES = 32
LONGEST_JOINED = 16 << 10


class DataService:
    """Serves reads, writes and blobs, and holds the state that a slave's connections share."""

    def __init__(self, store: ExtentStore, relay: Relay) -> None:
        self.relay = relay
        self.draining = False
        self.revocations = Revocations()
        self.store = store
        self.registration: tuple[int, Signer] | None = None  # the id and key from the master
        self.written: deque[bytes] = deque(maxlen=16 * MAX_EXTENT_IDS)  # for the master to hear of
        self.transferred = {"in": 0, "out": 0}  # bytes
        self.busy: set[BulkChannel] = set()
        self.spare_buffers: deque[memoryview] = deque(maxlen=32)

    def registered(self) -> tuple[int, Signer]:
        if self.registration is None:
            raise SectorError(errno.EAGAIN, "it has yet to reach a master")
        return self.registration

    def check_not_draining(self) -> None:
        if self.draining:
            raise SectorError(errno.EAGAIN, "it is being drained")

    def acknowledge(self, entry: CatalogEntry, synced: bool) -> data.Written:
        self.check_not_draining()
        slave, signer = self.registered()
        self.written.append(entry.id)
        self.transferred["in"] += entry.length
        return data.Written(entry.checksum, signer.receipt(slave, *entry[:3], synced))

    def attend(self, channel: BulkChannel, peer: Peer) -> None:
        """Blocks until the connection ends."""
        handler = _ConnectionHandler(self, channel, peer)
        try:
            while True:
                _, body = channel.block(channel.next_frame(data.MAX_REQUEST), IDLE_SECONDS)
                self.busy.add(channel)
                channel.block(handler.answer(body), STALL_SECONDS)
                self.busy.remove(channel)
        except Unreachable as error:
            log.debug("%s", error)
        except ProtocolError as error:
            log.warning("dropping %s: %s", peer, error)
            with contextlib.suppress(Unreachable):
                channel.block(refuse(channel, error), 1)
        finally:
            self.busy.discard(channel)


def refuse(channel: BulkChannel, refusal: SectorError) -> Steps[None]:
    return channel.send_frame(FrameKind.ERROR, (refusal.errno, str(refusal)))


class _ConnectionHandler:
    """Answers the requests of one connection, one at a time."""

    def __init__(self, service: DataService, channel: BulkChannel, peer: Peer) -> None:
        self._service = service
        self._store = service.store
        self._channel = channel
        self._peer = peer
        self._request = ""  # the name of the one being answered
        self._unread = 0  # bytes that the request announced and that have yet to be taken
        handlers: dict[type, Callable[[Any], Steps[None]]] = {
            data.Probe: lambda _: self._reply(None),
            data.Read: self._read,
            data.Share: self._share,
            data.Write: self._write,
            data.PutBlob: self._put_blob,
            data.GetBlob: self._get_blob,
            data.ListBlobs: self._list_blobs,
            data.DeleteBlobs: self._delete_blobs,
        }
        self._router = Router(handlers)

    def answer(self, body: bytes) -> Steps[None]:
        request, handler = self._router.parse(body)
        self._request = wire_name(type(request))
        metrics.requests[self._request] += 1
        try:
            self._buffer = self._service.spare_buffers.pop()
        except IndexError:
            self._buffer = memoryview(mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE))  # aligned
        yield from self._or_refuse(handler(request))
        self._service.spare_buffers.append(self._buffer)
        del self._buffer  # an idle connection holds none

    def _or_refuse(self, steps: Steps[None]) -> Steps[None]:
        try:
            yield from steps
        except (Unreachable, ProtocolError):
            raise
        except OSError as error:
            while self._unread:  # a sender hears nothing until it has sent everything
                yield from self._receive(self._buffer[: self._unread])
            if not isinstance(error, SectorError):
                error = SectorError(errno.EIO, f"its disk failed: {error.strerror}")
            metrics.count_error(self._request, error.errno)
            yield from refuse(self._channel, error)

    def _reply(self, value: object, content: bytes | memoryview = b"") -> Steps[None]:
        return self._channel.send_frame(FrameKind.REPLY, value, content)

    def _expect(self, length: int, limit: int) -> None:
        if not 0 <= length <= limit:
            raise ProtocolError(f"{length} bytes were announced, and the limit is {limit}")
        self._unread = length

    def _receive(self, view: memoryview) -> Steps[None]:
        self._unread -= len(view)
        return self._channel.receive_into(view)

    def _signer(self) -> Signer:
        self._service.revocations.check(self._peer)
        return self._service.registered()[1]

    def _read(self, request: data.Read) -> Steps[None]:
        if len(request.ranges) > data.MAX_RANGES:
            raise ProtocolError(f"over the limit of {data.MAX_RANGES} ranges in a request")
        now = time.time()
        for first in range(0, len(request.ranges), JOINED_RANGES):
            for wanted in request.ranges[first : first + JOINED_RANGES]:
                yield from self._or_refuse(self._read_range(wanted, now))
            yield from self._channel.flush()

    def _read_range(self, wanted: data.Range, now: float) -> Steps[None]:
        start, end = wanted.offset, wanted.offset + wanted.length
        self._signer().check_ticket(wanted.ticket, wanted.extent, start, end, now)
        entry, file = self._store.open(wanted.extent)
        self._service.transferred["out"] += wanted.length
        for low, high in chunks(start, end):
            view = self._buffer[: high - low]
            try:
                file.read_into(low, view)
            except Damaged as damage:
                self._store.mark_corrupt(entry, damage)
                raise
            if wanted.length <= LONGEST_JOINED:
                self._channel.queue_frame(FrameKind.REPLY, len(view), view)
            else:
                yield from self._reply(len(view), view)

    def _share(self, request: data.Share) -> Steps[None]:
        ticket = request.ticket
        self._signer().check_ticket(ticket, request.extent, ticket.start, ticket.end, time.time())
        entry, file = self._store.open(request.extent)
        covered = ticket.start == 0 and ticket.end >= entry.length
        if self._channel.local and covered and not entry.pack and not entry.bad:
            shared = data.Shared(file.length, file.sums)
            yield from self._channel.send_frame(FrameKind.REPLY, shared, descriptor=file.descriptor)
        else:
            yield from self._reply(None)

    def _write(self, request: data.Write) -> Steps[None]:
        self._expect(0 if request.source or request.relay else request.length, MAX_EXTENT)
        signer = self._signer()
        signer.check_grant(request.grant, request.extent, time.time())
        self._service.check_not_draining()
        if not 0 < request.length <= MAX_EXTENT:
            raise SectorError(errno.EINVAL, f"an extent is 1 to {MAX_EXTENT} bytes")
        if request.source:
            entry = self._write_from_source(request)
        elif request.relay:
            ticket = signer.ticket(request.extent, 0, request.length, time.time())
            relay = self._service.relay
            with relay.turn, relay.fetch(request.relay, request.extent, ticket) as content:
                entry = self._store.write(request.extent, content, sync=request.sync)
        elif request.length <= SMALL_EXTENT:
            content = self._buffer[: request.length]
            yield from self._receive(content)
            entry = self._store.write(request.extent, content, sync=request.sync)
        else:
            with self._incoming_file(request) as incoming:
                while self._unread:
                    view = self._buffer[: self._unread]
                    yield from self._receive(view)
                    incoming.add(view)
            entry = incoming.entry
        yield from self._reply(self._service.acknowledge(entry, request.sync))

    def _incoming_file(
        self, request: data.Write
    ) -> contextlib.AbstractContextManager[IncomingFile]:
        # A stream from another host would push out what this host's own readers use.
        evict = not self._channel.local
        return self._store.writing(
            request.extent, request.length, sync=request.sync, cache=request.cache, evict=evict
        )

    def _write_from_source(self, request: data.Write) -> CatalogEntry:
        if request.length <= SMALL_EXTENT:
            (content,) = self._read_source(request)
            return self._store.write(request.extent, content, sync=request.sync)
        with self._incoming_file(request) as incoming:
            for view in self._read_source(request):
                incoming.add(view)
        return incoming.entry

    def _read_source(self, request: data.Write) -> Iterator[memoryview]:
        descriptor, filled = self._channel.take_descriptor(), 0
        try:
            lengths = [length for _, length in request.source]
            if min(lengths) < 0 or sum(lengths) != request.length:
                raise OSError(errno.EINVAL, "its ranges do not add up to the extent")
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            for offset, length in request.source:
                while length:
                    got = os.preadv(descriptor, [self._buffer[filled : filled + length]], offset)
                    if not got:
                        raise OSError(errno.EINVAL, f"it ends at byte {offset}")
                    offset, length, filled = offset + got, length - got, (filled + got) % CHUNK
                    if not filled:
                        yield self._buffer
            yield self._buffer[:filled]
        except (OSError, OverflowError) as error:  # the sender's fault, and not this disk's
            raise SectorError(errno.EINVAL, f"cannot read what was passed: {error}") from error
        finally:
            os.close(descriptor)

    def _require_master(self) -> None:
        require_role(self._peer, Role.MASTER)
        self._service.revocations.check(self._peer)

    def _blobs(self) -> BlobStore:
        self._require_master()
        return self._store.blobs

    def _put_blob(self, request: data.PutBlob) -> Steps[None]:
        self._expect(request.length, data.MAX_BLOB)
        self._require_master()
        content = bytearray(request.length)
        yield from self._receive(memoryview(content))
        self._store.put_blob(request.name, bytes(content))
        yield from self._reply(None)

    def _get_blob(self, request: data.GetBlob) -> Steps[None]:
        content = self._blobs().get(request.name)
        yield from self._reply(len(content), content)

    def _list_blobs(self, request: data.ListBlobs) -> Steps[None]:
        yield from self._reply(self._blobs().names())

    def _delete_blobs(self, request: data.DeleteBlobs) -> Steps[None]:
        self._blobs().delete(request.names)
        yield from self._reply(None)
