"""This program's links to all slaves: a bounded cache of connections, and reports to the master."""

import contextlib
import weakref

import trio

from sectorfs.dataplane.link import IDLE_SECONDS, TICK_SECONDS, SlaveLink
from sectorfs.dataplane.tunnels import MAX_TUNNELS, AskMaster
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.protocol.links import MAX_LINKS, REPORT_SECONDS, ReportLinks
from sectorfs.wire.channel import Channel
from sectorfs.wire.tls import Credentials
from sectorfs.wire.tuning import untuned

MAX_IDLE_CHANNELS = 256
MAX_THREADS = 128
ANSWER_SECONDS = 5.0


class SlaveLinks:
    def __init__(self, credentials: Credentials, nursery: trio.Nursery) -> None:
        self.credentials = credentials
        self.nursery = nursery
        self.ask: AskMaster | None = None  # without a master, other hosts are reached by TCP
        self.threads = trio.CapacityLimiter(MAX_THREADS)
        self.room_for_tunnels = trio.Semaphore(MAX_TUNNELS)
        self._links: dict[tuple[int, str, int, str], SlaveLink] = {}
        self._watched = weakref.WeakSet[SlaveLink]()  # a reader may still hold an expired one
        self._idle: dict[Channel, tuple[SlaveLink, float]] = {}  # the longest idle first
        self._route_wanted = trio.Event()
        nursery.start_soon(self._watch)
        nursery.start_soon(self._report)

    def to(self, slave: SlaveInfo) -> SlaveLink:
        key = (slave.id, slave.host, slave.port, slave.socket)
        if key not in self._links:
            self._links[key] = SlaveLink(self, slave)
            self._watched.add(self._links[key])
        self._links[key].slave = slave  # its location or its failure domain may have changed
        return self._links[key]

    def report_soon(self) -> None:
        self._route_wanted.set()

    def take_idle(self, link: SlaveLink) -> Channel | None:
        for channel, (owner, _) in reversed(self._idle.items()):
            if owner is link:
                del self._idle[channel]
                return channel
        return None

    def keep_idle(self, link: SlaveLink, channel: Channel) -> None:
        self._idle[channel] = (link, trio.current_time())
        if len(self._idle) > MAX_IDLE_CHANNELS:
            self._close(next(iter(self._idle)))

    async def _watch(self) -> None:
        try:
            while True:
                await trio.sleep(TICK_SECONDS)
                self._expire(trio.current_time() - IDLE_SECONDS)
                for link in self._watched:
                    link.watch()
        finally:
            for channel in list(self._idle):
                self._close(channel)

    async def _report(self) -> None:
        while True:
            with trio.move_on_after(REPORT_SECONDS):
                await self._route_wanted.wait()
            self._route_wanted = trio.Event()
            links = [link for link in self._links.values() if link.has_news][:MAX_LINKS]
            if self.ask and links:
                with contextlib.suppress(SectorError), trio.move_on_after(ANSWER_SECONDS):
                    uses = [link.report() for link in links]
                    routes = await self.ask(ReportLinks(uses, untuned()))
                    for link, route in zip(links, routes, strict=True):
                        link.follow(route)

    def _expire(self, before: float) -> None:
        for channel, (_, since) in list(self._idle.items()):
            if since < before:
                self._close(channel)
        self._links = {
            key: link for key, link in self._links.items() if link.busy or link.used >= before
        }

    def _close(self, channel: Channel) -> None:
        del self._idle[channel]
        channel.close()
