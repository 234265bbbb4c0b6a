"""Setting SRT connections up: listening, calling and rendezvous. Hosts are numeric addresses."""

import contextlib
import errno
from collections.abc import Sequence

import trio

from sectorfs.wire.srt.library import (
    FILE_MODE,
    WOULD_BLOCK,
    Option,
    Ready,
    SrtError,
    State,
    call,
    call_for_address,
    pack_address,
    set_option,
)
from sectorfs.wire.srt.poller import Socket
from sectorfs.wire.srt.stream import PACKET, PAYLOAD, SrtStream

WINDOW = 32 << 20  # bytes in flight: a gigabit at 250 ms
UDP_BUFFER = 4 << 20
CONNECT_SECONDS = 3.0


class SrtListener(trio.abc.Listener[SrtStream]):
    def __init__(self, socket: Socket, port: int) -> None:
        self.port = port
        self._socket = socket

    async def accept(self) -> SrtStream:
        await trio.lowlevel.checkpoint()
        socket = self._socket
        while True:
            with socket.as_trio_errors():
                handle, peer = await socket.when_ready(
                    Ready.READ, lambda: call_for_address("accept", socket.handle)
                )
            with contextlib.suppress(SrtError):  # the caller has gone already
                return SrtStream(Socket(handle), peer)

    async def aclose(self) -> None:
        self._socket.close()
        await trio.lowlevel.checkpoint()


class Endpoint:
    """A bound UDP port that is yet to listen, call or meet. Raises OSError.

    It takes the first free one of `ports`; port 0 is any. Within a process, `shared` endpoints
    may take the same port.
    """

    def __init__(self, host: str, ports: Sequence[int] = (0,), *, shared: bool = False) -> None:
        for port in ports:
            self._socket = Socket(call("create_socket"))
            try:
                self._configure(ipv6=":" in host, shared=shared)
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
                await self._socket.when_ready(Ready.WRITE, check_connected)
                return SrtStream(self._socket, (host, port))
            raise OSError(errno.ETIMEDOUT, f"{host} does not answer on UDP port {port}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def _configure(self, *, ipv6: bool, shared: bool) -> None:
        handle = self._socket.handle
        # The transfer type resets other options, and the flight limit caps the receive buffer.
        for option, value in (
            (Option.TRANSFER_TYPE, FILE_MODE),
            (Option.SEND_BLOCKS, False),
            (Option.RECEIVE_BLOCKS, False),
            (Option.MESSAGES, True),
            (Option.PAYLOAD_SIZE, PAYLOAD),
            (Option.SHARE_PORT, shared),
            (Option.REPEAT_LOSS_REPORTS, True),  # or a lost resend has the whole window resent
            (Option.RESEND_SPARINGLY, True),
            (Option.PACKETS_IN_FLIGHT, WINDOW // PACKET),
            (Option.SEND_BUFFER, WINDOW),
            (Option.RECEIVE_BUFFER, WINDOW),
            (Option.UDP_SEND_BUFFER, UDP_BUFFER),
            (Option.UDP_RECEIVE_BUFFER, UDP_BUFFER),
        ):
            set_option(handle, option, "i", value)
        # This one only paces. The file mode's own is erratic, and overruns a bottleneck.
        set_option(handle, Option.CONGESTION_CONTROL, "4s", b"live")
        set_option(handle, Option.LINGER, "ii", 0, 0)  # SrtStream.aclose drains without blocking
        if ipv6:
            set_option(handle, Option.IPV6_ONLY, "i", False)
