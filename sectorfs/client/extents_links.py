"""A client's bulk connections: a bounded cache of them, and a watch on their progress.

A transfer has no deadline as long as bytes move. When it stalls, the slave is probed on another
connection: one that answers is only slow, and one that does not fails all its transfers at once
and is tried last for a while.
"""

import contextlib
import errno
from collections.abc import Callable

import trio

from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol.data import Probe
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.wire.bulk import dial_locally, dial_tcp
from sectorfs.wire.channel import Channel, Result, Steps
from sectorfs.wire.tls import Credentials

INLINE_BYTES = 256 << 10  # a larger transfer is worth a thread
CHANNELS_PER_SLAVE = 16
MAX_IDLE_CHANNELS = 256
IDLE_SECONDS = 120.0
TICK_SECONDS = 0.5
PROBE_SECONDS = 3.0
STALL_SECONDS = 30.0
SUSPECT_SECONDS = 10.0
PASSING = {errno.EHOSTUNREACH, errno.EAGAIN, errno.EMFILE}  # down, starting or crowded

Exchange = Callable[[Channel], Steps[Result]]


class _Transfer:
    __slots__ = ("channel", "moved", "stalled")

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.moved = -1
        self.stalled = 0.0  # counted in ticks, so that a pause of our own blames nobody


class SlaveLink:
    """The connections to one slave."""

    def __init__(self, links: "SlaveLinks", slave: SlaveInfo) -> None:
        self.slave = slave
        self.local = bool(slave.socket)  # until a connection shows otherwise
        self.used = trio.current_time()
        self.suspect = False
        self._links = links
        self._name = f"{slave.name} at {slave.host}:{slave.port}"
        self._slots = trio.Semaphore(CHANNELS_PER_SLAVE)
        self._transfers: set[_Transfer] = set()
        self._probing = False
        self._failed = 0.0

    @property
    def busy(self) -> bool:
        return self._slots.value < CHANNELS_PER_SLAVE

    async def run(self, exchange: Exchange[Result], size: int = 0) -> Result:
        """Runs an exchange that moves about `size` bytes. It must be safe to run twice."""
        self.used = asked = trio.current_time()
        try:
            self._slots.acquire_nowait()
        except trio.WouldBlock:
            await self._slots.acquire()
        try:
            if self._failed <= asked and (cached := self._links.take_idle(self)):
                # The slave may have closed it meanwhile, which is no sign of trouble.
                with contextlib.suppress(Unreachable):
                    return await self._run_on(cached, exchange, size)
            if self._failed > asked:
                raise Unreachable(f"{self._name} does not answer")
            try:
                return await self._run_on(await self._dial(), exchange, size)
            except Unreachable:
                self._note_failure()
                raise
        finally:
            self._slots.release()

    def watch(self, nursery: trio.Nursery) -> None:
        """Called every tick."""
        in_doubt = self.suspect and trio.current_time() > self._failed + SUSPECT_SECONDS
        for transfer in self._transfers:
            if transfer.moved != transfer.channel.moved:
                transfer.moved, transfer.stalled = transfer.channel.moved, 0.0
                continue
            in_doubt = True
            transfer.stalled += TICK_SECONDS
            if transfer.stalled >= STALL_SECONDS:
                self._note_failure()
                transfer.channel.abort(f"no byte moved for {STALL_SECONDS:.0f} s")
        if in_doubt and not self._probing:
            self._probing = True
            nursery.start_soon(self._probe)

    async def _run_on(self, channel: Channel, exchange: Exchange[Result], size: int) -> Result:
        transfer = _Transfer(channel)
        self._transfers.add(transfer)
        reusable = False
        try:
            drive = channel.run if size <= INLINE_BYTES else channel.run_in_thread
            result = await drive(exchange(channel))
            reusable, self.suspect = True, False
            return result
        except SectorError as refusal:
            reusable = not isinstance(refusal, Unreachable | ProtocolError)
            raise
        finally:
            self._transfers.remove(transfer)
            if reusable:
                self._links.keep_idle(self, channel)
            else:
                channel.close()

    async def _dial(self) -> Channel:
        slave = self.slave
        channel = dial_locally(slave.socket, self._name) or await dial_tcp(
            slave.host, slave.port, self._links.credentials, self._name
        )
        self.local = channel.local
        return channel

    async def _probe(self) -> None:
        moved = self._bytes_moved()
        try:
            with contextlib.suppress(SectorError), trio.move_on_after(PROBE_SECONDS):
                with contextlib.closing(await self._dial()) as channel:
                    await channel.run(channel.call(Probe()))
                self.suspect = False
                return
            if self._bytes_moved() == moved:  # else the probe was only crowded out
                self._note_failure()
                for transfer in self._transfers:
                    transfer.channel.abort("it has gone silent")
        finally:
            self._probing = False

    def _bytes_moved(self) -> int:
        return sum(each.channel.moved for each in self._transfers if each.stalled < PROBE_SECONDS)

    def _note_failure(self) -> None:
        self.suspect = True
        self._failed = trio.current_time()


class SlaveLinks:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self._links: dict[tuple[str, int, str], SlaveLink] = {}
        self._idle: dict[Channel, tuple[SlaveLink, float]] = {}  # the longest idle first

    def to(self, slave: SlaveInfo) -> SlaveLink:
        key = (slave.host, slave.port, slave.socket)
        if key not in self._links:
            self._links[key] = SlaveLink(self, slave)
        return self._links[key]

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

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                while True:
                    await trio.sleep(TICK_SECONDS)
                    self._expire(trio.current_time() - IDLE_SECONDS)
                    for link in self._links.values():
                        link.watch(nursery)
        finally:
            for channel in list(self._idle):
                self._close(channel)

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
