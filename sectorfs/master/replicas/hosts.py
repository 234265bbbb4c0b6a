"""Which host a slave is on. Slaves that share one fail together."""

import socket

import trio

from sectorfs.auth.rules import parse_host
from sectorfs.master.replicas.topology import canonical
from sectorfs.protocol.cluster import Register

RESOLVE_SECONDS = 2.0


async def failure_domain_of(request: Register, origin: str) -> str:
    """The domain that the slave's config names, or else its address.

    `origin` is the address that it connects from.
    """
    if request.failure_domain or not request.host:
        return request.failure_domain or origin
    try:
        return str(parse_host(request.host))
    except ValueError:
        addresses = await _resolve(request.host)
    # Debian gives a host's own name a loopback address, which says nothing about a distant slave.
    usable = [address for address in addresses if not _is_loopback(address)]
    if canonical(origin) in addresses or (addresses and not usable and not _is_loopback(origin)):
        return origin
    return min(usable or addresses, default=request.host)


def _is_loopback(address: str) -> bool:
    return parse_host(address).is_loopback


async def _resolve(name: str) -> list[str]:
    with trio.move_on_after(RESOLVE_SECONDS):
        try:
            found = await trio.socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        return [canonical(str(address[0])) for *_, address in found]
    return []
