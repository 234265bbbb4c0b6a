"""Addresses in the form HOST:PORT, and listening on them."""

import errno

import trio

from sectorfs.errors import SectorError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise SectorError(errno.EINVAL, f"{address!r} is not an address: write HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def listen(address: str) -> trio.SocketListener:
    host, port = split_address(address)
    try:
        return (await trio.open_tcp_listeners(port, host=host))[0]
    except OSError as error:
        raise SectorError(errno.EADDRINUSE, f"cannot listen on {address}: {error}") from error


def port_of(listener: trio.SocketListener) -> int:
    return int(listener.socket.getsockname()[1])
