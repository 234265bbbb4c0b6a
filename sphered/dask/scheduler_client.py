"""Calling a function on Dask's scheduler, without trusting the scheduler.

Dask's own client unpickles what it is sent, which would give the scheduler all of sphered's
rights. This speaks the one request that is needed, and reads replies as plain msgpack alone.
"""

import errno
import itertools
import pickle
import ssl
import struct
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import trio

from sectorfs.base.addresses import split_address
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.rpc import describe
from sphered.model.config import SpheredConfig

CALL_SECONDS = 30.0
MAX_REPLY = 4 << 20
MAX_FRAMES = 64
PICKLE_PROTOCOL = 5
_NUMBER = struct.Struct("<Q")


class _Reply(msgspec.Struct):
    status: str
    exception_text: str = ""


class SchedulerClient:
    """Calls functions on Dask's scheduler, and never unpickles a reply."""

    def __init__(self, config: SpheredConfig) -> None:
        self._config = config
        scheme, _, address = config.dask_scheduler.rpartition("://")
        self._host, self._port = split_address(address)
        self._is_tls = scheme == "tls"

    async def own_address(self) -> str:
        """This host's address on the way to the scheduler. Nothing is sent to find it."""
        try:
            found = await trio.socket.getaddrinfo(
                self._host, self._port, type=trio.socket.SOCK_DGRAM
            )
            family, kind, _, _, target = min(found, key=lambda each: each[0])
            with trio.socket.socket(family, kind) as probe:
                await probe.connect(target)
                return str(probe.getsockname()[0])
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"it cannot be reached: {describe(error)}") from error

    async def call(self, function: Callable[..., Any], *arguments: object) -> bytes:
        """`function` must be importable there, and return bytes."""
        context = self._tls_context() if self._is_tls else None
        greeting = {
            "compression": None,
            "python": sys.version_info[:3],
            "pickle-protocol": PICKLE_PROTOCOL,
        }
        request = {
            "op": "run_function",
            "function": pickle.dumps(function, PICKLE_PROTOCOL),
            "args": pickle.dumps(arguments, PICKLE_PROTOCOL),
        }
        try:
            with trio.fail_after(CALL_SECONDS):
                async with await trio.open_tcp_stream(self._host, self._port) as tcp:
                    stream = trio.SSLStream(tcp, context) if context else tcp
                    for message in (greeting, request):
                        await _send(stream, message)
                        frames = await _receive(stream)
        except trio.TooSlowError:
            raise Unreachable(f"it did not answer in {CALL_SECONDS:.0f} s") from None
        except SectorError:
            raise
        except (OSError, trio.BrokenResourceError) as error:
            raise Unreachable(f"it cannot be reached: {describe(error)}") from error
        reply = unpack(frames[0], _Reply)
        if reply.status != "OK":
            raise SectorError(
                errno.EIO,
                f"it failed with {reply.exception_text[:500]}. See its log, and that it and "
                "the workers have the same version of sector-sphere as sphered",
            )
        return frames[-1]

    def _tls_context(self) -> ssl.SSLContext:
        ca, identity = self._config.dask_tls_ca, self._config.dask_tls_identity
        assert ca and identity
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # as in Dask, whose CA vouches for members and not names
        try:
            context.load_verify_locations(ca)
            context.load_cert_chain(identity, password="")
        except OSError as error:
            raise SectorError(
                errno.EACCES, f"sphered cannot load {ca} and {identity}: {error.strerror}"
            ) from error
        return context


async def _send(stream: trio.abc.Stream, message: object) -> None:
    frame = pack(message)
    await stream.send_all(struct.pack("<3Q", 2 * _NUMBER.size + len(frame), 1, len(frame)) + frame)


async def _receive(stream: trio.abc.Stream) -> list[bytes]:
    """A message is a length that we can do without, a count, that many sizes, and the frames."""
    _, count = struct.unpack("<2Q", await _exactly(stream, 2 * _NUMBER.size))
    if not 0 < count <= MAX_FRAMES:
        raise ProtocolError("it does not answer as Dask's scheduler does")
    sizes = struct.unpack(f"<{count}Q", await _exactly(stream, count * _NUMBER.size))
    if sum(sizes) > MAX_REPLY:
        raise ProtocolError(f"its answer is over the limit of {MAX_REPLY} bytes")
    body = await _exactly(stream, sum(sizes))
    return [body[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]


async def _exactly(stream: trio.abc.Stream, size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        if not (more := await stream.receive_some(size - len(received))):
            raise Unreachable("it hung up: see whether its address starts with tcp:// or tls://")
        received += more
    return bytes(received)
