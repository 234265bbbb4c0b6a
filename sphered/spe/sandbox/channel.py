"""The host's end of a socket or a pipe from a sandbox. Nothing that arrives on one is trusted."""

import array
import codecs
import contextlib
import errno
import os
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

import trio

from sectorfs.errors import ProtocolError, SectorError
from sectorfs.wire.framing import Frame, FrameKind, FrameParser, encode_frame, unpack
from sphered.model.protocol import MAX_LOG, Printed


class HungUp(SectorError):
    def __init__(self) -> None:
        super().__init__(errno.EPIPE, "a worker has ended")


class WorkerChannel:
    """Exchanges messages and descriptors with a process in a sandbox."""

    def __init__(self) -> None:
        near, self.far_end = socket.socketpair()
        near.setblocking(False)
        self._socket = near
        self._parser = FrameParser()
        self._frames: deque[Frame] = deque()
        self._descriptor: int | None = None

    async def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        unsent = memoryview(encode_frame(FrameKind.REQUEST, 0, message))
        while unsent:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            try:
                unsent = unsent[self._socket.sendmsg([unsent], [rights] if descriptors else []) :]
                descriptors = ()
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)
            except OSError:
                raise HungUp from None

    async def receive(self, expected: Any) -> Any:
        if self._frames:
            await trio.lowlevel.checkpoint()
        while not self._frames:
            await trio.lowlevel.wait_readable(self._socket)
            with contextlib.suppress(BlockingIOError):
                self._frames.extend(self._parser.feed(self._read()))
        return unpack(self._frames.popleft().body, expected)

    def take_descriptor(self) -> int:
        """The one that came with the last message."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            raise ProtocolError("a descriptor is missing")
        return descriptor

    def close(self) -> None:
        self._hold(None)
        self._socket.close()
        self.far_end.close()

    def _read(self) -> bytes:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        except ConnectionError:
            raise HungUp from None
        for descriptor in descriptors:
            self._hold(descriptor)
        if not data:
            raise HungUp
        return data

    def _hold(self, descriptor: int | None) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor


class OutputTail:
    """Keeps the end of what is written to a pipe."""

    def __init__(self) -> None:
        near, far = os.pipe()
        os.set_blocking(near, False)
        os.fchmod(far, 0o622)  # or a job of another user could not open /dev/stderr
        self.far_end = open(far, "wb")  # noqa: SIM115
        self._pipe = open(near, "rb", buffering=0)  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail = ""
        self._end = self._told = 0  # characters that were written, and that `news` has given
        self._is_overdue = False

    async def follow(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._pipe)
            if not self._read():
                return
            await trio.sleep(0.002)  # a flood slows its writer, and not the host

    @property
    def has_news(self) -> bool:
        return self._told < self._end

    def news(self, most: int) -> Printed:
        """The next `most` characters. An unfinished line waits for one more call."""
        start = max(self._told, self._end - len(self._tail))
        text = self._tail[len(self._tail) - (self._end - start) :][:most]
        if not self._is_overdue:
            text = text[: text.rfind("\n") + 1]
        self._is_overdue = not text
        self._told = start + len(text)
        return Printed(text, self._told)

    def take(self) -> Printed:
        """Returns the output that is kept, and starts afresh."""
        self._read()
        last = self._decoder.decode(b"", final=True)
        taken = Printed(self._tail + last, self._end + len(last))
        self._tail, self._end, self._told = "", 0, 0
        return taken

    def close(self) -> None:
        self._pipe.close()
        self.far_end.close()

    def _read(self) -> bool:
        """Reads what the pipe holds. Returns False at the pipe's end."""
        data = self._pipe.read(1 << 20)
        text = self._decoder.decode(data or b"")
        self._tail = (self._tail + text)[-MAX_LOG:]
        self._end += len(text)
        return data != b""
