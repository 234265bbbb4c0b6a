"""Many bulk connections inside one stream, under TLS.

Transfers between two programs thus share one handshake and one congestion window. Each connection
in the tunnel is called a lane, and ends in a socket pair, so that its user has an ordinary socket.
On the wire, a lane's number and a length precede each run of bytes.
"""

import contextlib
import itertools
import socket
import ssl
import struct
from collections.abc import Callable

import trio

from sectorfs.errors import Unreachable
from sectorfs.wire.control import CONNECT_TIMEOUT
from sectorfs.wire.identity import Peer
from sectorfs.wire.tls import Credentials, peer_from

_HEADER = struct.Struct(">Qi")
_OPEN, _CLOSE = -1, 0  # in place of a length
_RUN_BYTES = 512 << 10
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, ssl.SSLError)


class _TlsLayer:
    """TLS over any stream. Unlike trio.SSLStream, it does not yield to trio for each record."""

    def __init__(self, stream: trio.abc.Stream, context: ssl.SSLContext, server: bool) -> None:
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._sending = trio.StrictFIFOLock()
        self._buffer = memoryview(bytearray(_RUN_BYTES))
        self._plaintext = self._buffer[:0]
        self.session = context.wrap_bio(self._incoming, self._outgoing, server_side=server)

    async def handshake(self) -> None:
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                self.session.do_handshake()
                break
            await self._stream.send_all(self._outgoing.read())
            await self._fetch()
        await self._stream.send_all(self._outgoing.read())

    async def send(self, data: bytes | memoryview) -> None:
        async with self._sending:
            while data:
                data = data[self.session.write(data) :]
            await self._stream.send_all(self._outgoing.read())

    async def receive(self, most: int) -> memoryview:
        """The view is valid until the next call."""
        while not self._plaintext:
            filled = 0
            with contextlib.suppress(ssl.SSLWantReadError):
                while room := self._buffer[filled:]:
                    got: int = self.session.read(len(room), room)  # type: ignore[assignment]
                    if not got:
                        raise trio.BrokenResourceError("it hung up")
                    filled += got
            self._plaintext = self._buffer[:filled]
            if not filled:
                await self._fetch()
        data, self._plaintext = self._plaintext[:most], self._plaintext[most:]
        return data

    async def _fetch(self) -> None:
        if not self._incoming.write(await self._stream.receive_some()):
            raise trio.BrokenResourceError("it hung up")


class Tunnel:
    """One end of a tunnel. The side that is given `accept` is the server. The other opens lanes."""

    def __init__(
        self,
        stream: trio.abc.Stream,
        credentials: Credentials,
        accept: Callable[[socket.socket], None] | None = None,
    ) -> None:
        context = credentials.server_context() if accept else credentials.client_context()
        self._tls = _TlsLayer(stream, context, server=bool(accept))
        self._accept = accept
        self._lanes: dict[int, trio.socket.SocketType] = {}
        self._numbers = itertools.count(1)
        self._used = trio.current_time()

    async def handshake(self, host: str) -> Peer:
        try:
            with trio.fail_after(CONNECT_TIMEOUT):
                await self._tls.handshake()
        except (*_BROKEN, trio.TooSlowError) as error:
            raise Unreachable(f"TLS with {host} failed: {error!r}") from error
        return peer_from(self._tls.session.getpeercert(), host)

    async def run(self, idle_seconds: float, on_open: Callable[[], object] = lambda: None) -> bool:
        """Carries lanes until the stream breaks, or until it has been idle, which gives True."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._deliver_all)
                on_open()
                while self._lanes or trio.current_time() < self._used + idle_seconds:
                    await trio.sleep(idle_seconds / 8)
                self._nursery.cancel_scope.cancel()
                return True
            return False
        finally:
            for lane in self._lanes.values():
                lane.close()

    def open_lane(self) -> socket.socket | None:
        """None if the tunnel is closing."""
        closing = self._nursery.cancel_scope.cancel_called
        return None if closing else self._add_lane(next(self._numbers))

    def _add_lane(self, number: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _RUN_BYTES)
        self._lanes[number] = trio.socket.from_stdlib_socket(ours)
        self._nursery.start_soon(self._forward, number)
        return theirs

    async def _forward(self, number: int) -> None:
        lane, length = self._lanes[number], _OPEN
        try:
            if not self._accept:
                await self._tls.send(_HEADER.pack(number, _OPEN))
            while length:
                try:
                    data = await lane.recv(_RUN_BYTES)
                except OSError:
                    data = b""
                length = len(data)
                await self._tls.send(memoryview(_HEADER.pack(number, length) + data))
        except _BROKEN:
            self._nursery.cancel_scope.cancel()
        finally:
            self._lanes.pop(number).close()
            self._used = trio.current_time()

    async def _deliver_all(self) -> None:
        with contextlib.suppress(*_BROKEN):
            while True:
                header = b""
                while len(header) < _HEADER.size:
                    header += await self._tls.receive(_HEADER.size - len(header))
                await self._deliver(*_HEADER.unpack(header))
        self._nursery.cancel_scope.cancel()

    async def _deliver(self, number: int, length: int) -> None:
        lane = self._lanes.get(number)
        if length == _OPEN and self._accept and not lane:
            try:
                self._accept(self._add_lane(number))
            except OSError:
                await self._tls.send(_HEADER.pack(number, _CLOSE))
        elif length == _CLOSE and lane:
            with contextlib.suppress(OSError):
                lane.shutdown(socket.SHUT_RDWR)
        while length > 0:
            data = await self._tls.receive(length)
            length -= len(data)
            with contextlib.suppress(OSError, trio.ClosedResourceError):  # its user has left
                while lane and data:
                    data = data[await lane.send(data) :]
