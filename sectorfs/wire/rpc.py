"""Typed calls over one stream, many in flight and in both directions.

Requests are handled in no promised order, and each that has to wait gets a task of its own.
Cancelling a call cancels its handler. A bug in a handler fails that call alone. A peer that stays
silent is dropped, so no call waits on a dead or frozen one.
"""

import errno
import itertools
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import msgspec
import trio

from sectorfs.base import metrics
from sectorfs.errors import ProtocolError, SectorError, Unreachable, error_from_wire
from sectorfs.wire.framing import (
    MAX_BODY,
    Frame,
    FrameKind,
    FrameParser,
    encode_frame,
    unpack,
)
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.messages import Reply, Request, reply_type, wire_name
from sectorfs.wire.router import Router, envelope
from sectorfs.wire.tls import certificate_refusal
from sectorfs.wire.tls_stream import TlsStream

log = logging.getLogger(__name__)

PING_INTERVAL = 1.0
PINGS_BEFORE_DROP = 5
REQUESTS_PER_ROUND = 8  # of the event loop, so that a busy peer does not starve the others


class PeerLimits(NamedTuple):
    """How much one connection's peer may make us hold in memory."""

    body: int  # bytes in one message
    calls: int  # requests being handled at once
    unsent: int  # bytes that it has yet to read


MEMBER_LIMITS = PeerLimits(body=MAX_BODY, calls=4096, unsent=8 * MAX_BODY)
ANONYMOUS_LIMITS = PeerLimits(body=64 << 10, calls=8, unsent=256 << 10)


class Answered(msgspec.Struct, frozen=True):
    """The reply of a handler that had nothing to wait for, and so needs no task."""

    reply: object


Outcome = Answered | Awaitable[object]
AnyRequest = TypeVar("AnyRequest", bound=Request[Any])
Handler = Callable[[Any, "Connection"], Outcome]


class Routes(Router[Handler]):
    """The requests that one side of a connection answers.

    `on_error` hears of each SectorError that a handler raises, so that refusals can be audited.
    """

    def __init__(
        self, on_error: Callable[[Request[Any], Peer, SectorError], None] | None = None
    ) -> None:
        super().__init__()
        self._on_error = on_error

    def add(
        self,
        kind: type[AnyRequest],
        handler: Callable[[AnyRequest, "Connection"], Outcome],
    ) -> None:
        """Like `register`, and has the type checker match the handler with its request."""
        self.register(kind, handler)

    def report_error(self, request: Request[Any], peer: Peer, error: SectorError) -> None:
        if self._on_error:
            self._on_error(request, peer, error)


class _PendingCall:
    """A request that has been sent, and is waiting for its answer."""

    __slots__ = ("answer", "answered")

    def __init__(self) -> None:
        self.answered = trio.Event()
        self.answer: Frame | None = None  # stays None if the connection ends first


class Connection:
    """One end of a control connection. It carries calls both ways for as long as `run` runs."""

    def __init__(self, stream: trio.abc.Stream, peer: Peer, routes: Routes | None = None) -> None:
        self.peer = peer
        self.closed = trio.Event()
        self.is_open = True  # until `closed` is set; it is quicker to read
        self.round_trip = 0.0  # seconds, as the latest ping measured
        self._stream = stream
        self._routes = routes or Routes()
        self._limits = ANONYMOUS_LIMITS if peer.role is Role.ANONYMOUS else MEMBER_LIMITS
        self._numbers = itertools.count(1)
        self._calls: dict[int, _PendingCall] = {}
        self._handling: dict[int, trio.CancelScope] = {}
        self._unsent = bytearray()
        self._has_unsent = trio.Event()  # stays set until all is sent
        self._send_nowait = stream.send_nowait if isinstance(stream, TlsStream) else None
        self._unanswered_pings = 0
        self._ping_sent = 0.0
        self._scope = trio.CancelScope()
        self._why_closed = ""
        self._refusal: SectorError | None = None

    async def call(self, request: Request[Reply]) -> Reply:
        """Raises the handler's SectorError, or Unreachable if the connection ends first."""
        if self._why_closed:
            raise self._lost()
        number = next(self._numbers)
        self._send(FrameKind.REQUEST, number, envelope(request))
        call = self._calls[number] = _PendingCall()
        try:
            await call.answered.wait()
        finally:
            del self._calls[number]
            if not call.answered.is_set():
                self._send(FrameKind.CANCEL, number)
        if call.answer is None:
            raise self._lost()
        if call.answer.kind is FrameKind.ERROR:
            raise error_from_wire(*unpack(call.answer.body, tuple[int, str]))
        return cast(Reply, unpack(call.answer.body, reply_type(type(request))))

    def close(self, why: str = "closed on this side") -> None:
        self._why_closed = self._why_closed or why
        self._scope.cancel()

    async def run(self) -> None:
        """Returns when the connection has ended, for whatever reason."""
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write)
                    nursery.start_soon(self._ping)
                    await self._read(nursery)
        finally:
            self.close()
            self.is_open = False
            self.closed.set()
            for call in self._calls.values():
                call.answered.set()
            await trio.aclose_forcefully(self._stream)

    def _lost(self) -> SectorError:
        if self._refusal:
            return error_from_wire(
                self._refusal.errno, f"the {self.peer.role.noun} refuses: {self._refusal}"
            )
        return Unreachable(f"lost the connection to {self.peer}: {self._why_closed}")

    def _send(self, kind: FrameKind, number: int, value: object = None) -> None:
        if len(self._unsent) > self._limits.unsent:
            self.close("it does not read what it is sent")
            return
        frame = encode_frame(kind, number, value)
        if self._why_closed:
            return
        if self._has_unsent.is_set() or not (self._send_nowait and self._send_nowait(frame)):
            self._unsent += frame
            self._has_unsent.set()

    async def _write(self) -> None:
        # Only this task waits to write, so a cancelled caller never leaves half a frame sent.
        try:
            while True:
                await self._has_unsent.wait()
                while self._unsent:
                    data, self._unsent = self._unsent, bytearray()
                    await self._stream.send_all(data)
                self._has_unsent = trio.Event()
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            self.close(describe(error))

    async def _ping(self) -> None:
        # Counting pings, not seconds, keeps a process that was itself paused from blaming its peer.
        while self._unanswered_pings < PINGS_BEFORE_DROP:
            self._unanswered_pings += 1
            self._ping_sent = trio.current_time()
            self._send(FrameKind.PING, 0)
            await trio.sleep(PING_INTERVAL)
        self.close("it has gone silent")

    async def _read(self, nursery: trio.Nursery) -> None:
        parser = FrameParser(self._limits.body)
        try:
            while data := await self._stream.receive_some(1 << 16):
                self._unanswered_pings = 0
                requests = 0
                for frame in parser.feed(data):
                    requests += frame.kind is FrameKind.REQUEST
                    if requests > REQUESTS_PER_ROUND:
                        requests = 1
                        await trio.lowlevel.checkpoint()
                    self._receive(frame, nursery)
            self.close("it hung up")
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            self._refusal = self._refusal or certificate_refusal(error)
            self.close(describe(error))
        except ProtocolError as error:
            log.warning("dropping %s: %s", self.peer, error)
            self._send(FrameKind.ERROR, 0, (error.errno, str(error)))
            await trio.sleep(0.1)  # lets the reason reach the peer
            self.close(str(error))

    def _receive(self, frame: Frame, nursery: trio.Nursery) -> None:
        match frame.kind:
            case FrameKind.REPLY | FrameKind.ERROR if call := self._calls.get(frame.call):
                call.answer = frame
                call.answered.set()
            case FrameKind.REQUEST if frame.call in self._handling:
                raise ProtocolError(f"call {frame.call} is already in flight")
            case FrameKind.REQUEST if len(self._handling) >= self._limits.calls:
                refusal = f"over the limit of {self._limits.calls} calls at once on a connection"
                self._send(FrameKind.ERROR, frame.call, (errno.EBUSY, refusal))
            case FrameKind.REQUEST:
                self._begin_answer(frame, nursery)
            case FrameKind.ERROR if frame.call == 0:  # about the connection, not about one call
                self._refusal = error_from_wire(*unpack(frame.body, tuple[int, str]))
                self.close(str(self._refusal))
            case FrameKind.CANCEL if scope := self._handling.get(frame.call):
                scope.cancel()
            case FrameKind.PING:
                self._send(FrameKind.PONG, 0)
            case FrameKind.PONG:
                self.round_trip = trio.current_time() - self._ping_sent

    def _begin_answer(self, frame: Frame, nursery: trio.Nursery) -> None:
        request = None
        try:
            request, handler = self._routes.parse(frame.body)
            metrics.requests[wire_name(type(request))] += 1
            outcome = handler(request, self)
            if isinstance(outcome, Answered):
                self._send(FrameKind.REPLY, frame.call, outcome.reply)
                return
        except Exception as error:
            outcome = _raise(error)
        self._handling[frame.call] = trio.CancelScope()
        nursery.start_soon(self._finish_answer, frame.call, request, outcome)

    async def _finish_answer(
        self, call: int, request: Request[Any] | None, outcome: Awaitable[object]
    ) -> None:
        name = wire_name(type(request)) if request else "unreadable"
        try:
            with self._handling[call]:
                try:
                    reply = await outcome
                except SectorError as error:
                    if request:
                        self._routes.report_error(request, self.peer, error)
                    raise
                self._send(FrameKind.REPLY, call, reply)
        except SectorError as error:
            metrics.count_error(name, error.errno)
            message = str(error).encode(errors="backslashreplace").decode()
            self._send(FrameKind.ERROR, call, (error.errno, message))
        except Exception:
            log.exception("a request from %s met a bug", self.peer)
            metrics.count_error(name, errno.EIO)
            self._send(FrameKind.ERROR, call, (errno.EIO, "internal error: see the service's log"))
        finally:
            del self._handling[call]


async def _raise(error: Exception) -> NoReturn:
    raise error


def describe(error: BaseException) -> str:
    """Why a stream or a connection attempt failed. trio keeps the reason in the cause."""
    cause = error.__cause__ or error
    while isinstance(cause, BaseExceptionGroup):
        cause = cause.exceptions[0]
    if isinstance(cause, ConnectionError | TimeoutError) and cause.errno:
        return os.strerror(cause.errno)
    return str(cause) or type(cause).__name__
