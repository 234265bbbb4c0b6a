"""SRT sockets as trio streams and listeners. Hosts are numeric addresses."""

import contextlib
import ctypes
import errno
import functools
from collections.abc import Iterator, Sequence

import trio

from sectorfs.wire.srt.library import (
    CONNECTION_LOST,
    FILE_MODE,
    WOULD_BLOCK,
    Option,
    Ready,
    SrtError,
    State,
    call,
    call_for_address,
    get_option,
    pack_address,
    set_option,
)
from sectorfs.wire.srt.poller import Watch

WINDOW = 32 << 20  # bytes in flight: a gigabit at 250 ms
UDP_BUFFER = 4 << 20
PACKET = 1456
CHUNK = 1 << 20
CONNECT_SECONDS = 3.0
DRAIN_SECONDS = 10.0


class _Socket:
    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.closed = False
        self.watch = Watch(handle)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.watch.close()
            with contextlib.suppress(SrtError):  # libsrt may have reaped a broken socket
                call("close", self.handle)

    @contextlib.contextmanager
    def as_trio_errors(self) -> Iterator[None]:
        try:
            if self.closed:
                raise trio.ClosedResourceError
            yield
        except SrtError as error:
            raise (trio.ClosedResourceError if self.closed else trio.BrokenResourceError) from error


class SrtStream(trio.abc.Stream):
    def __init__(self, socket: _Socket, peer: tuple[str, int]) -> None:
        self.peer = peer
        self._socket = socket
        self._inbox = ctypes.create_string_buffer(CHUNK)

    def limit_rate(self, bytes_per_second: int | None) -> None:
        """Paces what this side sends, retransmissions included."""
        with self._socket.as_trio_errors():
            set_option(self._socket.handle, Option.MAX_RATE, "q", bytes_per_second or -1)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        socket = self._socket
        rest = memoryview(data).cast("B")
        with socket.as_trio_errors():
            while rest:
                chunk = bytes(rest[:CHUNK])
                send = functools.partial(call, "send", socket.handle, chunk, len(chunk))
                rest = rest[await socket.watch.when_ready(Ready.WRITE, send) :]

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        socket = self._socket
        most = min(max_bytes or CHUNK, CHUNK)
        with socket.as_trio_errors():
            try:
                count = await socket.watch.when_ready(
                    Ready.READ, lambda: call("recv", socket.handle, self._inbox, most)
                )
            except SrtError as error:
                if error.code != CONNECTION_LOST or socket.closed:
                    raise
                return b""
        return ctypes.string_at(self._inbox, count)

    async def aclose(self) -> None:
        try:
            with trio.move_on_after(DRAIN_SECONDS), contextlib.suppress(SrtError):
                while self._has_unsent():
                    await trio.sleep(0.01)
        finally:
            self._socket.close()
        await trio.lowlevel.checkpoint()

    def _has_unsent(self) -> bool:
        handle = self._socket.handle
        connected = call("getsockstate", handle) == State.CONNECTED
        return connected and get_option(handle, Option.UNSENT_PACKETS) > 0


class SrtListener(trio.abc.Listener[SrtStream]):
    def __init__(self, socket: _Socket, port: int) -> None:
        self.port = port
        self._socket = socket

    async def accept(self) -> SrtStream:
        await trio.lowlevel.checkpoint()
        socket = self._socket
        while True:
            with socket.as_trio_errors():
                handle, peer = await socket.watch.when_ready(
                    Ready.READ, lambda: call_for_address("accept", socket.handle)
                )
            with contextlib.suppress(SrtError):  # the caller has gone already
                return SrtStream(_Socket(handle), peer)

    async def aclose(self) -> None:
        self._socket.close()
        await trio.lowlevel.checkpoint()


class Endpoint:
    """A bound UDP port that is yet to listen, call or meet. Raises OSError.

    It takes the first free one of `ports`; port 0 is any.
    """

    def __init__(self, host: str, ports: Sequence[int] = (0,)) -> None:
        for port in ports:
            self._socket = _Socket(call("create_socket"))
            try:
                self._configure(ipv6=":" in host)
                address = pack_address(host, port)
                call("bind", self._socket.handle, address, len(address))
            except SrtError:
                self._socket.close()
            else:
                self.port = call_for_address("getsockname", self._socket.handle)[1][1]
                return
        raise OSError(errno.EADDRINUSE, f"UDP ports {ports[0]} to {ports[-1]} of {host} are taken")

    def listen(self) -> SrtListener:
        call("listen", self._socket.handle, 128)
        return SrtListener(self._socket, self.port)

    async def connect(
        self, host: str, port: int, *, rendezvous: bool = False, seconds: float = CONNECT_SECONDS
    ) -> SrtStream:
        """Calls a listener or, with `rendezvous`, an endpoint that is calling this one."""
        handle = self._socket.handle

        def check_connected() -> None:
            state = call("getsockstate", handle)
            if state == State.CONNECTING:
                raise SrtError(WOULD_BLOCK[0], "still connecting")
            if state != State.CONNECTED:
                raise OSError(errno.ECONNREFUSED, f"no SRT connection to {host} port {port}")

        try:
            set_option(handle, Option.RENDEZVOUS, "i", rendezvous)
            set_option(handle, Option.CONNECT_TIMEOUT, "i", int(seconds * 1000))
            address = pack_address(host, port)
            call("connect", handle, address, len(address))
            with trio.move_on_after(seconds):
                await self._socket.watch.when_ready(Ready.WRITE, check_connected)
                return SrtStream(self._socket, (host, port))
            raise OSError(errno.ETIMEDOUT, f"{host} does not answer on UDP port {port}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def _configure(self, *, ipv6: bool) -> None:
        handle = self._socket.handle
        # The transfer type resets other options, and the flight limit caps the receive buffer.
        for option, value in (
            (Option.TRANSFER_TYPE, FILE_MODE),
            (Option.SEND_BLOCKS, False),
            (Option.RECEIVE_BLOCKS, False),
            (Option.SHARE_PORT, False),
            (Option.PACKETS_IN_FLIGHT, WINDOW // PACKET),
            (Option.SEND_BUFFER, WINDOW),
            (Option.RECEIVE_BUFFER, WINDOW),
            (Option.UDP_SEND_BUFFER, UDP_BUFFER),
            (Option.UDP_RECEIVE_BUFFER, UDP_BUFFER),
        ):
            set_option(handle, option, "i", value)
        set_option(handle, Option.LINGER, "ii", 0, 0)  # SrtStream.aclose drains without blocking
        if ipv6:
            set_option(handle, Option.IPV6_ONLY, "i", False)
