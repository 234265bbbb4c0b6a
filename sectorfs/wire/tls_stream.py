"""TLS straight on a non-blocking socket.

A small message costs trio.SSLStream several visits to the scheduler each way. Here it is sent at
once, and received after one.
"""

import select
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

import trio

Result = TypeVar("Result")

RECORD_BYTES = 16 << 10


class TlsStream(trio.abc.Stream):
    """A TLS stream for one task that sends and one that receives.

    TLS 1.3 never renegotiates, so after the handshake the two never wait for the same event.
    """

    def __init__(self, tcp: trio.SocketStream, context: ssl.SSLContext, *, server: bool) -> None:
        """Takes the socket over from `tcp`."""
        plain = socket.socket(fileno=tcp.socket.detach())
        plain.setblocking(False)
        try:
            self._socket = context.wrap_socket(plain, server, do_handshake_on_connect=False)
        except OSError as error:
            plain.close()
            raise trio.BrokenResourceError from error
        self._arrivals = select.poll()  # asking costs a fraction of a read that finds nothing
        self._arrivals.register(self._socket, select.POLLIN)

    async def handshake(self) -> dict[str, Any] | None:
        """Returns the peer's certificate."""
        await self._retry(self._socket.do_handshake)
        return await self._retry(self._socket.getpeercert)

    def send_nowait(self, data: bytes) -> bool:
        """Sends a small message without waiting, if it can.

        On False, the caller must pass the same bytes to `send_all` before any others. That call
        also reports any failure.
        """
        try:
            return len(data) <= RECORD_BYTES and self._socket.send(data) == len(data)
        except OSError:
            return False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        while view:
            view = view[await self._retry(self._socket.send, view) :]
        await trio.lowlevel.checkpoint()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self._socket.pending():
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.wait_readable(self._socket)
        most = max_bytes or RECORD_BYTES
        data = await self._retry(self._socket.recv, most)
        try:
            while len(data) < most and self._arrivals.poll(0):
                if not (record := self._socket.recv(most - len(data))):
                    break
                data += record
        except OSError:  # only part of a record has come; a real failure shows in the next call
            pass
        return data

    async def shut_down(self) -> None:
        """Ends our side, and reads until the peer ends its own.

        Closing with unread bytes would reset the connection, and the peer would lose what we
        sent last.
        """
        self._socket.shutdown(socket.SHUT_WR)
        while await self._retry(self._socket.recv, RECORD_BYTES):
            await trio.lowlevel.checkpoint()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    async def _retry(self, step: Callable[..., Result], *arguments: object) -> Result:
        while True:
            try:
                return step(*arguments)
            except (ssl.SSLWantReadError, BlockingIOError):
                wait = trio.lowlevel.wait_readable
            except ssl.SSLWantWriteError:
                wait = trio.lowlevel.wait_writable
            except OSError as error:
                raise trio.BrokenResourceError from error
            await wait(self._socket)
