"""The sandbox's end of a socket to the host."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from sectorfs.wire.framing import HEADER, FrameKind, encode_frame, parse_header, unpack

MOST_UNSENT = 4096


class HostChannel:
    """Exchanges messages and descriptors with the SPE host. Its calls block."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(fileno=descriptor)
        self._unsent = b""

    def send_with_next(self, message: object) -> None:
        """Holds a message back, so that the host wakes once for several."""
        if len(self._unsent) > MOST_UNSENT:
            self._flush()
        self._unsent += encode_frame(FrameKind.REQUEST, 0, message)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        if descriptors:
            self._flush()
        frame, self._unsent = self._unsent + encode_frame(FrameKind.REQUEST, 0, message), b""
        sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
        if sent < len(frame):
            self.socket.sendall(frame[sent:])

    def receive(self, expected: Any) -> tuple[Any, list[int]]:
        """Ends this process if the host has gone."""
        header, descriptors, _, _ = socket.recv_fds(self.socket, HEADER.size, 2, socket.MSG_WAITALL)
        if not header:
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        body, length = b"", parse_header(header)[2]
        while len(body) < length:
            body += self.socket.recv(length - len(body), socket.MSG_WAITALL) or os._exit(0)
        return unpack(body, expected), descriptors

    def _flush(self) -> None:
        if self._unsent:
            self.socket.sendall(self._unsent)
            self._unsent = b""
