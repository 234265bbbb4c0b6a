"""Making and accepting control connections: TCP, then TLS, then typed calls."""

import contextlib
import errno
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import trio

from sectorfs.base.addresses import split_address
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable
from sectorfs.wire.framing import FrameKind, encode_frame
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes, describe
from sectorfs.wire.tls import Credentials, certificate_refusal, peer_from, require_role
from sectorfs.wire.tls_stream import TlsStream

log = logging.getLogger(__name__)

CONNECT_TIMEOUT = 5.0
MAX_CONNECTIONS = 8192
MAX_CONNECTIONS_PER_HOST = 1024


async def dial(
    address: str, credentials: Credentials, role: Role, routes: Routes | None = None
) -> Connection:
    """A connection to the service with `role` at `address`. The caller runs it."""
    context = credentials.client_context()
    host, port = split_address(address)
    service = f"the {role.noun} at {address}"
    with trio.move_on_after(CONNECT_TIMEOUT):
        try:
            tcp = await trio.open_tcp_stream(host, port)
        except OSError as error:
            why = describe(error)
            raise Unreachable(f"cannot reach {service}: {why}") from error
        try:
            with contextlib.ExitStack() as on_failure:
                stream = TlsStream(tcp, context, server=False)
                on_failure.callback(stream.close)
                peer = peer_from(await stream.handshake(), host)
                require_role(peer, role)
                on_failure.pop_all()
        except trio.BrokenResourceError as error:
            failure = certificate_refusal(error) or Unreachable(describe(error))
            failure.strerror = f"TLS with {service} failed: {failure}"
            raise failure from error
        return Connection(stream, peer, routes)
    raise Unreachable(f"{service} did not answer in {CONNECT_TIMEOUT:.0f} s")


@contextlib.asynccontextmanager
async def connect(
    address: str, credentials: Credentials, role: Role, routes: Routes | None = None
) -> AsyncIterator[Connection]:
    """A running connection, for the length of a block."""
    connection = await dial(address, credentials, role, routes)
    async with open_background() as nursery:
        nursery.start_soon(connection.run)
        yield connection


async def serve(
    listener: trio.SocketListener,
    credentials: Credentials,
    routes: Routes,
    *,
    handle: Callable[[Connection], Awaitable[None]] = Connection.run,
    allow_anonymous: bool = False,
) -> None:
    """Answers every connection until cancelled.

    `handle` runs each one. It may first raise SectorError, which the peer gets as the reason
    for the refusal.
    """
    open_from: Counter[str] = Counter()

    async def accept(tcp: trio.SocketStream) -> None:
        try:
            host = tcp.socket.getpeername()[0]
        except OSError:
            return
        over_limit = (
            open_from[host] >= MAX_CONNECTIONS_PER_HOST or open_from.total() >= MAX_CONNECTIONS
        )
        open_from[host] += 1
        try:
            context = credentials.server_context(allow_anonymous=allow_anonymous)
            with contextlib.closing(TlsStream(tcp, context, server=True)) as stream:
                with trio.fail_after(1 if over_limit else CONNECT_TIMEOUT):
                    certificate = await _handshake(stream)
                try:
                    if over_limit:
                        raise SectorError(errno.EMFILE, _limit_message())
                    await handle(Connection(stream, peer_from(certificate, host), routes))
                except SectorError as refusal:
                    await _refuse(stream, refusal)
        except (trio.BrokenResourceError, trio.TooSlowError, OSError) as error:
            log.info("no connection with %s: %s", host, describe(error))
        finally:
            open_from[host] -= 1
            if not open_from[host]:
                del open_from[host]

    await trio.serve_listeners(accept, [listener])


def _limit_message() -> str:
    return (
        f"over the limit of {MAX_CONNECTIONS_PER_HOST} connections from one host, "
        f"or {MAX_CONNECTIONS} in all"
    )


async def _handshake(stream: TlsStream) -> dict[str, Any] | None:
    try:
        return await stream.handshake()
    except trio.BrokenResourceError:
        # An alert is on its way, to tell the peer what is wrong with its certificate.
        with contextlib.suppress(trio.BrokenResourceError, OSError):
            await stream.shut_down()
        raise


async def _refuse(stream: TlsStream, refusal: SectorError) -> None:
    with trio.move_on_after(1):
        await stream.send_all(encode_frame(FrameKind.ERROR, 0, (refusal.errno, str(refusal))))
        await stream.shut_down()
