"""This program's links to all slaves, and its reports about them to the master."""

import contextlib
import math
import weakref

import trio

from sectorfs.dataplane.link import IDLE_SECONDS, TICK_SECONDS, SlaveLink
from sectorfs.dataplane.pool import ConnectionPool
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.protocol.links import MAX_LINKS, REPORT_SECONDS, ReportLinks
from sectorfs.wire.tls import Credentials
from sectorfs.wire.tuning import untuned

ANSWER_SECONDS = 5.0


class SlaveLinks(ConnectionPool):
    """Makes the link to a slave when it is first needed, watches it, and drops it when idle."""

    def __init__(self, credentials: Credentials, nursery: trio.Nursery) -> None:
        super().__init__(credentials, nursery)
        self._links: dict[tuple[int, str, int, str], SlaveLink] = {}
        self._watched = weakref.WeakSet[SlaveLink]()  # a reader may still hold an expired one
        nursery.start_soon(self._watch)
        nursery.start_soon(self._report)

    def to(self, slave: SlaveInfo) -> SlaveLink:
        key = (slave.id, slave.host, slave.port, slave.socket)
        if key not in self._links:
            self._links[key] = SlaveLink(self, slave)
            self._watched.add(self._links[key])
        self._links[key].slave = slave  # its location or its failure domain may have changed
        return self._links[key]

    async def _watch(self) -> None:
        try:
            while True:
                await trio.sleep(TICK_SECONDS)
                self._expire(trio.current_time() - IDLE_SECONDS)
                for link in self._watched:
                    link.watch()
        finally:
            self.close_idle(math.inf)

    async def _report(self) -> None:
        while True:
            with trio.move_on_after(REPORT_SECONDS):
                await self._route_wanted.wait()
            self._route_wanted = trio.Event()
            links = [link for link in self._links.values() if link.needs_report][:MAX_LINKS]
            if self.ask and links:
                with contextlib.suppress(SectorError), trio.move_on_after(ANSWER_SECONDS):
                    uses = [link.report() for link in links]
                    routes = await self.ask(ReportLinks(uses, untuned()))
                    for link, route in zip(links, routes, strict=True):
                        link.follow(route)

    def _expire(self, before: float) -> None:
        self.close_idle(before)
        self._links = {
            key: link for key, link in self._links.items() if link.busy or link.used >= before
        }
