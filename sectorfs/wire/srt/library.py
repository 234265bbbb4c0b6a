"""The part of libsrt 1.5's C interface that Sector uses. The numbers are from srt.h."""

import ctypes
import enum
import errno
import functools
import socket
import struct
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

SONAME = "libsrt.so.1.5"
FILE_MODE = 1
ALLOW_EMPTY_POLL = 1
WOULD_BLOCK = (6001, 6002, 6003)
ENDED = (2001, 5004)  # the connection is lost, or libsrt has since reaped its socket
SOCKADDR_BYTES = 128
_LOG_ONLY_FATAL = 2


class Option(enum.IntEnum):
    """A socket option's number."""

    SEND_BLOCKS = 1
    RECEIVE_BLOCKS = 2
    PACKETS_IN_FLIGHT = 4
    SEND_BUFFER = 5
    RECEIVE_BUFFER = 6
    LINGER = 7
    UDP_SEND_BUFFER = 8
    UDP_RECEIVE_BUFFER = 9
    RENDEZVOUS = 12
    SHARE_PORT = 15
    MAX_RATE = 16
    UNSENT_PACKETS = 19
    REPEAT_LOSS_REPORTS = 33
    CONNECT_TIMEOUT = 36
    CONGESTION_CONTROL = 47
    MESSAGES = 48
    PAYLOAD_SIZE = 49
    TRANSFER_TYPE = 50
    IPV6_ONLY = 54
    RESEND_SPARINGLY = 61


class SocketState(enum.IntEnum):
    CONNECTING = 4
    CONNECTED = 5


class Readiness(enum.IntFlag):
    """The events of libsrt's epoll."""

    READ = 1
    WRITE = 4
    BROKEN = 8
    ON_EDGES = 1 << 31


class PollEvent(ctypes.Structure):
    _fields_ = [("socket", c_int), ("ready", c_int)]


class SocketTotals(NamedTuple):
    """The part of a socket's statistics that rate control uses."""

    packets_sent: int
    packets_received: int
    round_trip_ms: float


_TOTALS = struct.Struct("=8xqq304xd")  # within SRT_TRACEBSTATS, which only grows at its end


class SrtError(OSError):
    """A failed call into libsrt. `code` is its own error number."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(errno.EAGAIN if code in WOULD_BLOCK else errno.EIO, f"SRT: {message}")
        self.code = code


_ARGUMENTS: dict[str, list[Any]] = {
    "startup": [],
    "create_socket": [],
    "setsockflag": [c_int, c_int, c_char_p, c_int],
    "getsockflag": [c_int, c_int, c_void_p, POINTER(c_int)],
    "bind": [c_int, c_char_p, c_int],
    "connect": [c_int, c_char_p, c_int],
    "getsockname": [c_int, c_void_p, POINTER(c_int)],
    "getsockstate": [c_int],
    "bstats": [c_int, c_void_p, c_int],
    "close": [c_int],
    "epoll_create": [],
    "epoll_set": [c_int, c_int],
    "epoll_add_usock": [c_int, c_int, POINTER(ctypes.c_uint)],
    "epoll_uwait": [c_int, POINTER(PollEvent), c_int, c_int64],
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(SONAME)
    for name, arguments in _ARGUMENTS.items():
        getattr(library, f"srt_{name}").argtypes = arguments
    library.srt_getlasterror_str.restype = c_char_p
    library.srt_setloglevel(_LOG_ONLY_FATAL)
    library.srt_startup()
    return library


@functools.cache
def packet_calls() -> tuple[Callable[..., int], Callable[..., int]]:
    """`srt_sendmsg` and `srt_recvmsg`, bare. They never block, so they keep the GIL."""
    library = ctypes.PyDLL(SONAME)
    library.srt_recvmsg.argtypes = [c_int, c_void_p, c_int]
    return library.srt_sendmsg, library.srt_recvmsg


def last_error() -> SrtError:
    library = _library()
    return SrtError(library.srt_getlasterror(None), library.srt_getlasterror_str().decode())


def is_available() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def call(name: str, *arguments: object) -> int:
    """Calls `srt_NAME`, and raises SrtError if it fails."""
    result: int = getattr(_library(), f"srt_{name}")(*arguments)
    if result == -1:
        raise last_error()
    return result


def set_option(handle: int, option: Option, layout: str, *values: int | bytes) -> None:
    """`layout` is the C type of the option's value, as the struct module writes it."""
    value = struct.pack(layout, *values)
    call("setsockflag", handle, option, value, len(value))


def get_option(handle: int, option: Option) -> int:
    value = c_int()
    call("getsockflag", handle, option, ctypes.byref(value), c_int(ctypes.sizeof(value)))
    return value.value


def get_totals(handle: int) -> SocketTotals:
    buffer = ctypes.create_string_buffer(2048)
    call("bstats", handle, buffer, 0)
    return SocketTotals(*_TOTALS.unpack_from(buffer))


def pack_address(host: str, port: int) -> bytes:
    """A `struct sockaddr` for a numeric address."""
    if ":" in host:
        address = socket.inet_pton(socket.AF_INET6, host)
        return struct.pack("H", socket.AF_INET6) + struct.pack(">H4x16s4x", port, address)
    address = socket.inet_pton(socket.AF_INET, host)
    return struct.pack("H", socket.AF_INET) + struct.pack(">H4s8x", port, address)


def bound_port(handle: int) -> int:
    address = ctypes.create_string_buffer(SOCKADDR_BYTES)
    call("getsockname", handle, address, c_int(SOCKADDR_BYTES))
    return int.from_bytes(address.raw[2:4], "big")  # in the same place for IPv4 and IPv6
