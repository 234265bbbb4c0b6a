"""An SRT connection as a trio stream, paced by a RateController.

A full packet is all data. A shorter one ends in a byte that says what it is: data, or a report of
how many packets have arrived. Data may be empty, since only a later packet shows the receiver that
the last one was lost.
"""

import contextlib
import ctypes
import functools
import struct
import time
from collections import deque
from typing import NamedTuple

import trio

from sectorfs.wire.srt.library import (
    ENDED,
    Option,
    Readiness,
    SocketState,
    SrtError,
    call,
    get_option,
    get_totals,
    last_error,
    packet_calls,
    set_option,
)
from sectorfs.wire.srt.poller import Socket
from sectorfs.wire.srt.rate_control import RateController, Round

PACKET = 1500
PAYLOAD = 1436  # what is left of a packet, over IPv6 too
CHUNK = 256 * PAYLOAD
DATA = b"\0"
REPORT = struct.Struct(">qqc")  # an ArrivalReport and REPORT_MARK
REPORT_MARK = b"\1"
REPORT_INTERVAL = 20_000_000
FEWEST_REPORTED = 8  # packets; or reports would be about each other, for ever
NEVER_EXPIRES = -1
IN_ORDER = 1
PACER_EXCESS = 1.12  # libsrt rounds its mean packet size and period down, and so sends too fast
SHORTEST_ROUND = 0.05
DRAIN_SECONDS = 10.0


class ArrivalReport(NamedTuple):
    """The receiver's count of the packets that have arrived so far."""

    time: int  # nanoseconds, by the receiver's clock
    packets: int

    def rate_since(self, earlier: "ArrivalReport") -> float | None:
        if self.time <= earlier.time:
            return None
        return (self.packets - earlier.packets) * 1e9 / (self.time - earlier.time)


class SrtStream(trio.abc.Stream):
    """A connected SRT socket as a stream of bytes."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._send, self._receive = packet_calls()
        self._inbox = ctypes.create_string_buffer(CHUNK + PAYLOAD)
        self._unread = b""
        self._sent_report = self._peer_report = ArrivalReport(0, 0)
        self._controller = RateController()
        self._controlling = False
        self._apply_rate()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data).cast("B")
        await trio.lowlevel.checkpoint_if_cancelled()
        with self._socket.as_trio_errors():
            for start in range(0, len(view), CHUNK):
                packets = _cut_into_packets(bytes(view[start : start + CHUNK]))
                send = functools.partial(self._send_packets, packets)
                await self._socket.when_ready(Readiness.WRITE, send)
                await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        take = functools.partial(self._take, max_bytes or CHUNK + PAYLOAD)
        with self._socket.as_trio_errors():
            return await self._socket.when_ready(Readiness.READ, take)

    async def aclose(self) -> None:
        try:
            with trio.move_on_after(DRAIN_SECONDS), contextlib.suppress(SrtError):
                while self._unsent_packets():
                    await trio.sleep(0.01)
        finally:
            self._socket.close()
        await trio.lowlevel.checkpoint()

    def _send_packets(self, packets: deque[bytes]) -> None:
        if not self._controlling:
            self._controlling = True
            trio.lowlevel.spawn_system_task(self._control_rate)
        send, handle = self._send, self._socket.handle
        while packets:
            if send(handle, packets[0], len(packets[0]), NEVER_EXPIRES, IN_ORDER) < 0:
                raise last_error()
            packets.popleft()

    def _take(self, most: int) -> bytes:
        if not self._unread:
            self._receive_packets()
        data, self._unread = self._unread[:most], self._unread[most:]
        return data

    def _receive_packets(self) -> None:
        receive, handle = self._receive, self._socket.handle
        inbox = ctypes.addressof(self._inbox)
        filled = 0
        while filled < CHUNK and (length := receive(handle, inbox + filled, PAYLOAD)) > 0:
            if length == PAYLOAD:
                filled += length
            elif length == REPORT.size and self._inbox[filled + length - 1] == REPORT_MARK:
                self._peer_report = ArrivalReport(*REPORT.unpack_from(self._inbox, filled)[:2])
            else:
                filled += length - 1
        error = last_error() if length < 0 and not filled else None
        self._unread = ctypes.string_at(inbox, filled)
        self._report()
        if error and (error.code not in ENDED or self._socket.closed):
            raise error

    def _report(self) -> None:
        now = time.monotonic_ns()
        if now - self._sent_report.time >= REPORT_INTERVAL:
            with contextlib.suppress(SrtError):
                packets = get_totals(self._socket.handle).packets_received
                if packets - self._sent_report.packets > FEWEST_REPORTED:
                    self._sent_report = ArrivalReport(now, packets)
                    self._send_alone(REPORT.pack(*self._sent_report, REPORT_MARK))

    def _send_alone(self, packet: bytes) -> None:
        self._send(self._socket.handle, packet, len(packet), NEVER_EXPIRES, IN_ORDER)

    async def _control_rate(self) -> None:
        """Runs for as long as something is unacknowledged."""
        handle = self._socket.handle
        self._controller.pause()
        with contextlib.suppress(SrtError):
            before, then, report = get_totals(handle), trio.current_time(), self._peer_report
            while self._unsent_packets():
                await trio.sleep(max(before.round_trip_ms / 1000, SHORTEST_ROUND))
                if not self._unread:  # reports must be heard though nobody is reading
                    with contextlib.suppress(SrtError):
                        self._receive_packets()
                    self._socket.wake(Readiness.READ)
                totals, now = get_totals(handle), trio.current_time()
                sent = (totals.packets_sent - before.packets_sent) / (now - then)
                arrived = self._peer_report.rate_since(report)
                round_trip = totals.round_trip_ms / 1000
                self._controller.observe(
                    Round(
                        sent * PACKET, (sent if arrived is None else arrived) * PACKET, round_trip
                    )
                )
                self._apply_rate()
                if not sent and self._unsent_packets():
                    self._send_alone(DATA)
                before, then, report = totals, now, self._peer_report
        self._controlling = False

    def _apply_rate(self) -> None:
        rate = self._controller.rate
        set_option(self._socket.handle, Option.MAX_RATE, "q", int(rate / PACER_EXCESS))

    def _unsent_packets(self) -> int:
        handle = self._socket.handle
        connected = call("getsockstate", handle) == SocketState.CONNECTED
        return get_option(handle, Option.UNSENT_PACKETS) if connected else 0


def _cut_into_packets(data: bytes) -> deque[bytes]:
    packets = deque([data[start : start + PAYLOAD] for start in range(0, len(data), PAYLOAD)])
    if len(packets[-1]) == PAYLOAD - 1:  # with its mark it would pass for a full one
        last = packets.pop()
        packets += (last[:1] + DATA, last[1:])
    if len(packets[-1]) < PAYLOAD:
        packets[-1] += DATA
    return packets
