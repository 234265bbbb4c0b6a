"""The idle connections, threads and tunnels that the links to all slaves share."""

import trio

from sectorfs.dataplane.tunnels import MAX_TUNNELS, AskMaster
from sectorfs.wire.channel import BulkChannel
from sectorfs.wire.tls import Credentials

MAX_IDLE_CHANNELS = 256
MAX_THREADS = 128


class ConnectionPool:
    """Keeps connections for their links to use again, and bounds what all links use together."""

    def __init__(self, credentials: Credentials, nursery: trio.Nursery) -> None:
        self.credentials = credentials
        self.nursery = nursery
        self.ask: AskMaster | None = None  # without a master, other hosts are reached by TCP
        self.threads = trio.CapacityLimiter(MAX_THREADS)
        self.room_for_tunnels = trio.Semaphore(MAX_TUNNELS)
        self._idle: dict[BulkChannel, tuple[object, float]] = {}  # the longest idle first
        self._route_wanted = trio.Event()

    def report_soon(self) -> None:
        """Brings the next report to the master forward, since its reply holds the routes."""
        self._route_wanted.set()

    def take_idle(self, link: object) -> BulkChannel | None:
        for channel, (owner, _) in reversed(self._idle.items()):
            if owner is link:
                del self._idle[channel]
                return channel
        return None

    def keep_idle(self, link: object, channel: BulkChannel) -> None:
        self._idle[channel] = (link, trio.current_time())
        if len(self._idle) > MAX_IDLE_CHANNELS:
            self._close(next(iter(self._idle)))

    def close_idle(self, before: float) -> None:
        for channel, (_, since) in list(self._idle.items()):
            if since < before:
                self._close(channel)

    def _close(self, channel: BulkChannel) -> None:
        del self._idle[channel]
        channel.close()
