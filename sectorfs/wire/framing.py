"""Frames: a fixed header, then one msgpack body. No I/O happens here.

Whatever bytes arrive, parsing gives frames or raises ProtocolError, and a length is checked
before memory is spent on it. Bulk bytes are never inside a body: they follow the frame that
announces them.
"""

import enum
import errno
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import msgspec

from sectorfs.errors import ProtocolError, SectorError

PROTOCOL_VERSION = 2
MAX_BODY = 8 << 20
HEADER = struct.Struct(">BBQI")  # version, kind, call number, length of the body


class FrameKind(enum.IntEnum):
    """What a frame holds."""

    REQUEST = 1  # [wire name, fields]
    REPLY = 2
    ERROR = 3  # [errno, message]
    CANCEL = 4
    PING = 5
    PONG = 6


_KINDS = {kind.value: kind for kind in FrameKind}


class Frame(msgspec.Struct, frozen=True, gc=False):
    """One parsed frame. A reply has the same call number as its request."""

    kind: FrameKind
    call: int
    body: bytes


def pack(value: object) -> bytes:
    """For values that are stored or hashed: the bytes for a value must never change."""
    return _encode(
        lambda plain: msgpack.packb(msgspec.to_builtins(plain, builtin_types=(bytes,))), value
    )


def _encode(encoder: Callable[[object], bytes], value: object) -> bytes:
    try:
        return encoder(value)
    except (OverflowError, UnicodeEncodeError) as error:
        raise SectorError(errno.EINVAL, f"a value cannot be sent: {error}") from error


def unpack(body: bytes | msgspec.Raw, expected: Any) -> Any:
    """A `Raw` is part of a body that was unpacked before, so its lengths are checked already."""
    try:
        if len(body) > 256 and not isinstance(body, msgspec.Raw):
            # Unpacking allocates each list at its claimed length, so check those lengths first.
            checker = msgpack.Unpacker(max_buffer_size=len(body))
            checker.feed(body)
            checker.skip()
        return _decoder(expected)(body)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from error
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed message: {type(error).__name__} {error}") from error


@functools.cache
def _decoder(expected: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(expected).decode


def encode_frame(kind: FrameKind, call: int, value: object = None) -> bytes:
    body = _encode(msgspec.msgpack.encode, value)  # several times as fast as `pack`
    if len(body) > MAX_BODY:
        raise SectorError(errno.EMSGSIZE, _too_large(len(body), MAX_BODY))
    return HEADER.pack(PROTOCOL_VERSION, kind, call, len(body)) + body


def parse_header(header: bytes | bytearray, max_body: int = MAX_BODY) -> tuple[FrameKind, int, int]:
    """The kind, call number and body length of the frame that `header` starts."""
    version, kind, call, length = HEADER.unpack_from(header)
    if version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"the peer speaks protocol {version} and this program {PROTOCOL_VERSION}: "
            "install the same release on both"
        )
    if length > max_body:
        raise ProtocolError(_too_large(length, max_body))
    try:
        return _KINDS[kind], call, length
    except KeyError:
        raise ProtocolError(f"unknown kind of frame {kind}") from None


def _too_large(length: int, limit: int) -> str:
    return f"a message of {length} bytes is over the limit of {limit}"


class FrameParser:
    """Cuts a stream of bytes into frames."""

    def __init__(self, max_body: int = MAX_BODY) -> None:
        self._max_body = max_body
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> Iterator[Frame]:
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            kind, call, length = parse_header(self._buffer, self._max_body)
            end = HEADER.size + length
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            yield Frame(kind, call, body)
