"""Setting SRT connections up, by rendezvous. Hosts are numeric addresses."""

import errno
from collections.abc import Sequence

import trio

from sectorfs.wire.srt.library import (
    FILE_MODE,
    WOULD_BLOCK,
    Option,
    Readiness,
    SocketState,
    SrtError,
    bound_port,
    call,
    pack_address,
    set_option,
)
from sectorfs.wire.srt.poller import Socket
from sectorfs.wire.srt.stream import PACKET, PAYLOAD, SrtStream
from sectorfs.wire.tuning import SOCKET_BUFFER

WINDOW = 32 << 20  # bytes in flight: a gigabit at 250 ms
CONNECT_SECONDS = 3.0


class Endpoint:
    """A bound UDP port that is yet to meet another. Raises OSError.

    It takes the first free one of `ports`; port 0 is any.
    """

    def __init__(self, host: str, ports: Sequence[int] = (0,)) -> None:
        for port in ports:
            self._socket = Socket(call("create_socket"))
            try:
                self._configure(ipv6=":" in host)
                address = pack_address(host, port)
                call("bind", self._socket.handle, address, len(address))
            except SrtError:
                self._socket.close()
            else:
                self.port = bound_port(self._socket.handle)
                return
        raise OSError(errno.EADDRINUSE, f"UDP ports {ports[0]} to {ports[-1]} of {host} are taken")

    async def connect(self, host: str, port: int, *, seconds: float = CONNECT_SECONDS) -> SrtStream:
        """Calls an endpoint that is calling this one."""
        handle = self._socket.handle

        def check_connected() -> None:
            state = call("getsockstate", handle)
            if state == SocketState.CONNECTING:
                raise SrtError(WOULD_BLOCK[0], "still connecting")
            if state != SocketState.CONNECTED:
                raise OSError(errno.ECONNREFUSED, f"no SRT connection to {host} port {port}")

        try:
            set_option(handle, Option.RENDEZVOUS, "i", True)
            set_option(handle, Option.CONNECT_TIMEOUT, "i", int(seconds * 1000))
            address = pack_address(host, port)
            call("connect", handle, address, len(address))
            with trio.move_on_after(seconds):
                await self._socket.when_ready(Readiness.WRITE, check_connected)
                return SrtStream(self._socket)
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
            (Option.MESSAGES, True),
            (Option.PAYLOAD_SIZE, PAYLOAD),
            (Option.SHARE_PORT, False),
            (Option.REPEAT_LOSS_REPORTS, True),  # or a lost resend has the whole window resent
            (Option.RESEND_SPARINGLY, True),
            (Option.PACKETS_IN_FLIGHT, WINDOW // PACKET),
            (Option.SEND_BUFFER, WINDOW),
            (Option.RECEIVE_BUFFER, WINDOW),
            (Option.UDP_SEND_BUFFER, SOCKET_BUFFER),
            (Option.UDP_RECEIVE_BUFFER, SOCKET_BUFFER),
        ):
            set_option(handle, option, "i", value)
        # This one only paces. The file mode's own is erratic, and overruns a bottleneck.
        set_option(handle, Option.CONGESTION_CONTROL, "4s", b"live")
        set_option(handle, Option.LINGER, "ii", 0, 0)  # SrtStream.aclose drains without blocking
        if ipv6:
            set_option(handle, Option.IPV6_ONLY, "i", False)
