"""The bulk links in use: routing them, sharing the cap between sites, arranging rendezvous."""

import errno
from collections.abc import Callable
from dataclasses import dataclass

import trio
from cachetools import LRUCache

from sectorfs.base.sizes import parse_size
from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.replicas.registry import SlaveRegistry
from sectorfs.master.replicas.tuning import UntunedHosts
from sectorfs.protocol.links import (
    MAX_LINKS,
    REPORT_SECONDS,
    LinkStatus,
    LinkUse,
    ListLinks,
    Meet,
    Rendezvous,
    ReportLinks,
    Route,
    Transport,
)
from sectorfs.wire.bulk import LONG_ROUND_TRIP
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes

MAX_KNOWN = 1 << 16
SHOWN_SECONDS = 600.0
SHARING_SECONDS = 2.5 * REPORT_SECONDS  # a link that has not reported for this long gives way
LEAST_SHARE = 64 << 10  # below this, a paced transfer would look stalled

LinkKey = tuple[object, int]  # a program, and a slave


class SharedCap:
    """A rate limit for all links between two sites.

    Links that could go faster share what the others leave unused.
    """

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._uses: dict[LinkKey, tuple[float, LinkUse]] = {}

    def note(self, key: LinkKey, use: LinkUse, now: float) -> None:
        self._uses = {k: v for k, v in self._uses.items() if v[0] > now - SHARING_SECONDS}
        self._uses[key] = (now, use)

    def share(self, key: LinkKey) -> int:
        modest = [use for other, (_, use) in self._uses.items() if other != key and not use.eager]
        left = self._cap - sum(use.moved for use in modest) / REPORT_SECONDS
        even = self._cap / len(self._uses)
        return max(LEAST_SHARE, int(max(even, left / (len(self._uses) - len(modest)))))


@dataclass(slots=True)
class _Seen:
    when: float
    status: LinkStatus


class Transports:
    """Tells clients and slaves how to reach each slave, and keeps the links that they report."""

    def __init__(
        self,
        config: MasterConfig,
        registry: SlaveRegistry,
        connection_to: Callable[[int], Connection],
    ) -> None:
        forced = config.wan_transport
        self._forced = None if forced == "auto" else Transport(forced)
        self._cap = parse_size(config.wan_rate)
        self._ports = config.wan_ports
        self._registry = registry
        self._connection_to = connection_to
        self._caps: dict[frozenset[str], SharedCap] = {}
        self._seen: LRUCache[tuple[str, int], _Seen] = LRUCache(MAX_KNOWN)
        self._tuning = UntunedHosts(registry, SHOWN_SECONDS)

    def add_routes(self, routes: Routes) -> None:
        routes.add(ReportLinks, self._report)
        routes.add(Rendezvous, self._arrange)
        routes.add(ListLinks, self._list)

    def warnings(self) -> list[str]:
        return self._tuning.warnings(trio.current_time())

    async def _report(self, request: ReportLinks, connection: Connection) -> list[Route]:
        if len(request.links) > MAX_LINKS:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_LINKS} links in a report")
        caps = [self._note(use, connection, trio.current_time()) for use in request.links]
        for use, cap in zip(request.links, caps, strict=True):
            if cap and use.round_trip >= LONG_ROUND_TRIP:
                self._tuning.note_long_link(
                    connection.peer, request.untuned, use.slave, trio.current_time()
                )
        return [
            Route(True, self._forced, self._cap and cap.share((connection, use.slave)), self._ports)
            if cap
            else Route()
            for use, cap in zip(request.links, caps, strict=True)
        ]

    def _note(self, use: LinkUse, connection: Connection, now: float) -> SharedCap | None:
        """Returns the cap that the link falls under, if it is between sites."""
        if (slave := self._registry.slaves.get(use.slave)) is None:
            return None
        peer = connection.peer
        sites = frozenset((self._site_of(peer), slave.location.site))
        far = len(sites) > 1 and use.transport is not Transport.UNIX
        source = peer.name if peer.role is Role.SLAVE else f"{peer.name} at {peer.host}"
        earlier = self._seen.pop((source, use.slave), None)
        rate = use.rate or (earlier.status.rate if earlier else 0.0)
        status = LinkStatus(source, slave.name, use.transport, use.round_trip, rate, far)
        self._seen[source, use.slave] = _Seen(now, status)
        if not far:
            return None
        cap = self._caps.setdefault(sites, SharedCap(self._cap))
        if self._cap:
            cap.note((connection, use.slave), use, now)
        return cap

    def _site_of(self, peer: Peer) -> str:
        disks = self._registry.disks_of(peer.name) if peer.role is Role.SLAVE else []
        return (disks[0].location if disks else self._registry.locate(peer.host)).site

    async def _arrange(self, request: Rendezvous, connection: Connection) -> int:
        first, last = self._ports
        if not first <= request.port <= last:
            raise SectorError(errno.EINVAL, f"UDP port {request.port} is outside wan_ports")
        order = Meet(connection.peer.host, request.port, self._ports)
        try:
            return await self._connection_to(request.slave).call(order)
        except SectorError as error:  # Unreachable would pass for the master's own state
            raise SectorError(errno.ECONNREFUSED, f"no rendezvous: {error}") from error

    async def _list(self, request: ListLinks, connection: Connection) -> list[LinkStatus]:
        since = trio.current_time() - SHOWN_SECONDS
        links = [
            seen.status
            for (_, slave), seen in self._seen.items()
            if seen.when > since and slave in self._registry.slaves  # or it has been forgotten
        ]
        return sorted(links, key=lambda link: (not link.far, link.source, link.slave))[:MAX_LINKS]
