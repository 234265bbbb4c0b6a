"""A bulk connection: frames, raw bytes and descriptors over one socket, whatever carries it.

Each operation is a generator that yields the poll event it waits for. So an exchange is written
once, and runs either on the event loop, which is quickest for a few bytes, or in a thread, where
copying and encrypting many bytes holds nothing else up.
"""

import contextlib
import os
import select
import socket
import ssl
import sys
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

import trio

from sectorfs.errors import ProtocolError, Unreachable, error_from_wire
from sectorfs.wire.framing import HEADER, MAX_BODY, FrameKind, encode_frame, parse_header, unpack
from sectorfs.wire.messages import Reply, Request, reply_type
from sectorfs.wire.pacing import Pacer
from sectorfs.wire.router import envelope

Result = TypeVar("Result")
Steps = Generator[int, None, Result]

_TLS_RECORD = 16 << 10
_DESCRIPTOR_ROOM = socket.CMSG_LEN(4)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_TICK_MS = 250
_PACED_BYTES = 16 << 10


class BulkChannel:
    """One end of a bulk connection.

    A method that returns `Steps` does nothing until `run`, `run_in_thread` or `block` drives it.
    """

    def __init__(self, connected: socket.socket, peer: str, *, local: bool = False) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.peer = peer
        self.local = local  # a Unix socket to the peer itself, which can carry descriptors
        self.moved = 0  # bytes, in both directions
        self.pacer: Pacer | None = None  # of what is sent; only for an exchange in a thread
        self._buffered = memoryview(b"")  # bytes read past a frame, and not yet consumed
        self._queued: list[bytes] = []  # frames that are yet to be sent
        self._descriptor: int | None = None
        self._why_aborted = ""

    def handshake(self) -> Steps[None]:
        assert isinstance(self.socket, ssl.SSLSocket)
        while True:
            try:
                return self.socket.do_handshake()
            except OSError as error:
                yield self._awaited(error, select.POLLIN)

    def send(self, data: bytes | bytearray | memoryview) -> Steps[None]:
        view = memoryview(data)
        while view:
            try:
                sent = self.socket.send(view[:_PACED_BYTES] if self.pacer else view)
            except OSError as error:
                yield self._awaited(error, select.POLLOUT)
            else:
                self.moved += sent
                view = view[sent:]
                if self.pacer:
                    time.sleep(self.pacer.reserve(sent, time.monotonic()))
                    yield select.POLLOUT  # a chance to be cancelled

    def receive_into(self, view: memoryview) -> Steps[None]:
        if buffered := self._buffered[: len(view)]:
            view[: len(buffered)] = buffered
            view, self._buffered = view[len(buffered) :], self._buffered[len(buffered) :]
        while view:
            try:
                got = self.socket.recv_into(view)
            except OSError as error:
                yield self._awaited(error, select.POLLIN)
            else:
                if not got:
                    raise self._lost("it hung up")
                self.moved += got
                view = view[got:]

    def send_frame(
        self, kind: FrameKind, value: object, data: bytes | memoryview = b"", descriptor: int = -1
    ) -> Steps[None]:
        """Sends a frame, with a descriptor if one is given, and then `data`."""
        yield from self.flush()
        frame = encode_frame(kind, 0, value)
        if len(data) <= _TLS_RECORD:
            frame, data = frame + data, b""  # wakes the peer once, not twice
        while descriptor >= 0:
            try:
                frame = frame[socket.send_fds(self.socket, [frame], [descriptor]) :]
                break
            except OSError as error:
                yield self._awaited(error, select.POLLOUT)
        yield from self.send(frame)
        if data:
            yield from self.send(data)

    def queue_frame(self, kind: FrameKind, value: object, data: bytes | memoryview) -> None:
        """Like `send_frame`, but keeps a copy until the next of those, or a `flush`."""
        self._queued.append(encode_frame(kind, 0, value) + data)

    def flush(self) -> Steps[None]:
        if self._queued:
            queued, self._queued = self._queued, []
            yield from self.send(b"".join(queued))

    def receive_frame(self, max_body: int = MAX_BODY) -> Steps[tuple[FrameKind, bytes]]:
        self._drop_descriptor()
        while len(self._buffered) < HEADER.size:
            try:
                arrived = self._receive_some()
            except OSError as error:
                yield self._awaited(error, select.POLLIN)
            else:
                if not arrived:
                    raise self._lost("it hung up")
                self.moved += len(arrived)
                self._buffered = memoryview(bytes(self._buffered) + arrived)
        kind, _, length = parse_header(bytes(self._buffered[: HEADER.size]), max_body)
        rest = self._buffered[HEADER.size :]
        if length <= len(rest):
            self._buffered = rest[length:]
            return kind, bytes(rest[:length])
        self._buffered, body = rest, bytearray(length)
        yield from self.receive_into(memoryview(body))
        return kind, bytes(body)

    def next_frame(self, max_body: int = MAX_BODY) -> Steps[tuple[FrameKind, bytes]]:
        """Like `receive_frame`, but waits first, to save a read when no frame can be there yet."""
        self._drop_descriptor()  # a refused request's would keep its file open meanwhile
        decrypted = isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()
        if not (self._buffered or decrypted):
            yield select.POLLIN
        return (yield from self.receive_frame(max_body))

    def take_descriptor(self) -> int:
        """Returns the descriptor that came with the latest frame. The caller closes it."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            raise ProtocolError(f"no descriptor came from {self.peer}: is `ulimit -n` too low?")
        return descriptor

    def ask(
        self, request: Request[Any], data: bytes | memoryview = b"", descriptor: int = -1
    ) -> Steps[None]:
        return self.send_frame(FrameKind.REQUEST, envelope(request), data, descriptor)

    def answer_to(self, request: Request[Reply]) -> Steps[Reply]:
        kind, body = yield from self.receive_frame()
        if kind is FrameKind.ERROR:
            raise error_from_wire(*unpack(body, tuple[int, str]))
        return cast(Reply, unpack(body, reply_type(type(request))))

    def call(self, request: Request[Reply], data: bytes | memoryview = b"") -> Steps[Reply]:
        yield from self.ask(request, data)
        return (yield from self.answer_to(request))

    async def run(self, steps: Steps[Result]) -> Result:
        """Runs an exchange on the event loop."""
        try:
            while True:
                if next(steps) == select.POLLIN:
                    await trio.lowlevel.wait_readable(self.socket)
                else:
                    await trio.lowlevel.wait_writable(self.socket)
        except StopIteration as end:
            return cast(Result, end.value)
        finally:
            steps.close()

    async def run_in_thread(self, steps: Steps[Result], threads: trio.CapacityLimiter) -> Result:
        return await trio.to_thread.run_sync(
            self.block, steps, sys.maxsize, trio.from_thread.check_cancelled, limiter=threads
        )

    def block(
        self, steps: Steps[Result], patience: float, check: Callable[[], None] = lambda: None
    ) -> Result:
        """Runs an exchange in this thread, and fails it after `patience` seconds of silence."""
        poller = select.poll()
        try:
            while True:
                poller.register(self.socket, next(steps))
                check()
                waited = 0.0
                while not poller.poll(_TICK_MS):
                    check()
                    waited += _TICK_MS / 1000
                    if waited >= patience:
                        raise self._lost(f"it was silent for {patience:.0f} s")
        except StopIteration as end:
            return cast(Result, end.value)
        finally:
            steps.close()

    def abort(self, why: str) -> None:
        """Fails the exchange in progress, whichever thread runs it."""
        self._why_aborted = why
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # SSLSocket's would drop TLS

    def close(self) -> None:
        self._drop_descriptor()
        self.socket.close()

    def _receive_some(self) -> bytes:
        """Reads enough for a frame and a small extent after it, to save a system call."""
        if not self.local:
            return self.socket.recv(_TLS_RECORD)
        arrived, extras, _, _ = self.socket.recvmsg(_TLS_RECORD, _DESCRIPTOR_ROOM, _CLOSE_ON_EXEC)
        for _, kind, content in extras:
            if kind == socket.SCM_RIGHTS and content:
                self._drop_descriptor()
                self._descriptor = int.from_bytes(content, sys.byteorder)
        return arrived

    def _drop_descriptor(self) -> None:
        if self._descriptor is not None:
            os.close(self.take_descriptor())

    def _awaited(self, error: OSError, usual: int) -> int:
        """The event to wait for before trying again, if `error` says only that it is too soon."""
        if isinstance(error, BlockingIOError):
            return usual
        if isinstance(error, ssl.SSLWantReadError):
            return select.POLLIN
        if isinstance(error, ssl.SSLWantWriteError):
            return select.POLLOUT
        raise self._lost(str(error.strerror or error)) from error

    def _lost(self, why: str) -> Unreachable:
        return Unreachable(f"lost the connection to {self.peer}: {self._why_aborted or why}")
