"""The connections from this program to one slave, and the watch on their progress.

A transfer has no deadline as long as bytes move. When it stalls, the slave is probed on another
connection: one that answers is only slow, and one that does not fails all its transfers at once
and is tried last for a while.
"""

import contextlib
import errno
import math
import time
from collections.abc import Callable

import trio

from sectorfs.dataplane.pool import ConnectionPool
from sectorfs.dataplane.tunnels import TunnelKeeper
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol.data import Probe
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.protocol.links import LinkUse, Route, Transport
from sectorfs.wire.bulk import LONG_ROUND_TRIP, dial_locally, dial_tcp, round_trip_of
from sectorfs.wire.channel import BulkChannel, Result, Steps
from sectorfs.wire.pacing import Meter, Pacer

INLINE_BYTES = 256 << 10  # a larger transfer is worth a thread
CHANNELS_PER_SLAVE = 16
TICK_SECONDS = 0.5
PROBE_SECONDS = 3.0
STALL_SECONDS = 30.0
LANE_STALL_SECONDS = 300.0  # a lane may queue behind others, and SRT notices a dead peer itself
SUSPECT_SECONDS = 10.0
ROUTE_SECONDS = 2.0
IDLE_SECONDS = 120.0  # after which connections close, and the slave is forgotten
UNAVAILABLE = {errno.EHOSTUNREACH, errno.EAGAIN, errno.EMFILE}  # down, starting or crowded

Exchange = Callable[[BulkChannel], Steps[Result]]
StartedExchange = tuple[BulkChannel, Steps[Result]]


class _Transfer:
    """The progress of one exchange that is under way."""

    __slots__ = ("channel", "counted", "stall_limit", "stalled")

    def __init__(self, channel: BulkChannel, stall_limit: float) -> None:
        self.channel = channel
        self.stall_limit = stall_limit
        self.counted = channel.moved
        self.stalled = -TICK_SECONDS  # counted in ticks, so that a pause of our own blames nobody


class SlaveLink:
    """The way from this program to one slave, as `sector status` lists it under links.

    It chooses the transport (a Unix socket, TCP or SRT), keeps to the route's bandwidth cap, and
    marks the slave as suspect while it does not answer.
    """

    def __init__(self, pool: ConnectionPool, slave: SlaveInfo) -> None:
        self.slave = slave
        self.local = False
        self.route = Route()
        self.routed = trio.Event()
        self.round_trip = math.inf
        self.used = trio.current_time()
        self.suspect = False
        self._pool = pool
        self._name = f"{slave.name} at {slave.host}:{slave.port}"
        self._srt = TunnelKeeper(slave, pool.credentials, pool.room_for_tunnels)
        self._tcp_blocked = False
        self._slots = trio.Semaphore(CHANNELS_PER_SLAVE)
        self._pacer = Pacer()
        self._pacing_lock = trio.Lock()
        self._transfers: set[_Transfer] = set()
        self._probing = False
        self._failed = 0.0
        self._meter = Meter()
        self._reported: Transport | None = None
        self._used_since_report = False
        if channel := self._dial_locally():
            pool.keep_idle(self, channel)

    @property
    def busy(self) -> bool:
        return self._slots.value < CHANNELS_PER_SLAVE or self._pacing_lock.locked()

    @property
    def is_stalled(self) -> bool:
        """Whether some transfer has moved no byte for a whole tick."""
        return any(transfer.stalled > 0 for transfer in self._transfers)

    @property
    def needs_report(self) -> bool:
        changed = self._reported not in (None, self.transport)
        return bool(self.slave.id) and (self._used_since_report or self.busy or changed)

    @property
    def transport(self) -> Transport:
        if self.local:
            return Transport.UNIX
        if self._srt.tunnel and self._prefers_srt:
            return Transport.SRT
        far = self.route.far or LONG_ROUND_TRIP <= self.round_trip < math.inf
        return self.route.forced or (Transport.PARALLEL_TCP if far else Transport.TCP)

    @property
    def _prefers_srt(self) -> bool:
        if self.route.forced or not self.route.far:
            return self.route.forced is Transport.SRT
        return self._tcp_blocked or LONG_ROUND_TRIP <= self.round_trip < math.inf

    def stream_bytes(self, total: int) -> int:
        """How much of a read of `total` bytes one stream is to carry."""
        if self.route.cap:
            return min(max(self.route.cap // 8, 2 * INLINE_BYTES), 4 << 20)
        if self.route.forced is Transport.TCP:
            return total
        streams, least = (8, 1 << 20) if self.transport is Transport.PARALLEL_TCP else (4, 4 << 20)
        return max(least, math.ceil(total / streams / (1 << 20)) << 20)

    def ask_for_route(self) -> bool:
        """Asks the master for this link's route, if it is unknown. Returns whether it asked."""
        if self.local or self.routed.is_set() or not (self._pool.ask and self.slave.id):
            return False
        self._used_since_report = True
        self._pool.report_soon()
        return True

    def follow(self, route: Route) -> None:
        self.route = Route() if self.local else route
        self._pacer.rate = self.route.cap
        self.routed.set()

    def report(self) -> LinkUse:
        rate, moved, eager = self._meter.read(trio.current_time())
        round_trip = self.round_trip if self.round_trip < math.inf else 0.0
        eager = eager or self._pacing_lock.locked() or not self.routed.is_set()
        self._reported, self._used_since_report = self.transport, False
        return LinkUse(self.slave.id, self.transport, round_trip, rate, moved, eager)

    async def run(self, exchange: Exchange[Result], size: int = 0, sends: bool = False) -> Result:
        """Runs an exchange that moves about `size` bytes. It must be safe to run twice."""
        self.used = asked = trio.current_time()
        if self._pacer.rate and size and not (sends and size > INLINE_BYTES):
            await self._wait_for_pacer(size)  # a large send is paced as it goes instead
        try:
            self._slots.acquire_nowait()
        except trio.WouldBlock:
            await self._slots.acquire()
        try:
            return await self._run_on_best_channel(exchange, size, asked)
        finally:
            self._slots.release()

    def start(self, exchange: Exchange[Result]) -> "StartedExchange[Result] | None":
        """Runs a small exchange up to its first wait, if an idle connection can take it now."""
        if self.suspect or self._pacer.rate or self._tcp_blocked:
            return None
        if not (channel := self._pool.take_idle(self)):
            return None
        try:
            next(steps := exchange(channel))
        except Unreachable:
            channel.close()
            return None
        return channel, steps

    async def finish(self, started: "StartedExchange[Result]") -> Result:
        return await self._run_on(started[0], lambda _: started[1], 0)

    def close_idle(self) -> None:
        """For when one connection seems dead. Each of the others might take as long to fail."""
        while channel := self._pool.take_idle(self):
            channel.close()

    def watch(self) -> None:
        """Runs every tick: it aborts transfers that have stalled, and probes a silent slave."""
        now = trio.current_time()
        needs_probe = (
            self.suspect and self._failed + SUSPECT_SECONDS < now < self.used + IDLE_SECONDS
        )
        for transfer in self._transfers:
            transfer.stalled = 0.0 if self._count(transfer) else transfer.stalled + TICK_SECONDS
            needs_probe |= transfer.stalled > 0
            if transfer.stalled >= transfer.stall_limit:
                self._note_failure()
                transfer.channel.abort(f"no byte moved for {transfer.stall_limit:.0f} s")
        if needs_probe and not self._probing:
            self._probing = True
            self._pool.nursery.start_soon(self._probe)

    async def _wait_for_pacer(self, size: int) -> None:
        async with self._pacing_lock if size > INLINE_BYTES else contextlib.nullcontext():
            await trio.sleep(self._pacer.reserve(size, time.monotonic()))

    async def _run_on_best_channel(
        self, exchange: Exchange[Result], size: int, asked: float
    ) -> Result:
        # Losing a tunnel or a cached connection is no sign that the slave is in trouble.
        if (
            self._failed <= asked
            and self._prefers_srt
            and (size > INLINE_BYTES or self._tcp_blocked)
        ):
            forced = self.route.forced is Transport.SRT
            if lane := await self._open_lane(wait=forced):
                with contextlib.suppress(*() if forced else (Unreachable,)):
                    return await self._run_on(lane, exchange, size, is_lane=True)
            elif forced:
                raise Unreachable(f"SRT is forced, and fails to {self._name}: {self._srt.trouble}")
        if self._failed <= asked and (cached := self._pool.take_idle(self)):
            with contextlib.suppress(Unreachable):
                return await self._run_on(cached, exchange, size)
        if self._failed > asked:
            raise Unreachable(f"{self._name} does not answer")
        try:
            channel, is_lane = await self._dial()
            if size > INLINE_BYTES and self._prefers_srt:  # now that the round trip is known
                self._want_tunnel()
            return await self._run_on(channel, exchange, size, is_lane)
        except Unreachable:
            self._note_failure()
            raise

    async def _run_on(
        self, channel: BulkChannel, exchange: Exchange[Result], size: int, is_lane: bool = False
    ) -> Result:
        transfer = _Transfer(channel, LANE_STALL_SECONDS if is_lane else STALL_SECONDS)
        self._transfers.add(transfer)
        began, large, reusable = trio.current_time(), size > INLINE_BYTES, False
        if large:
            self._meter.begin(began)
        channel.pacer = self._pacer if large and self._pacer.rate else None
        try:
            if large:
                result = await channel.run_in_thread(exchange(channel), self._pool.threads)
            else:
                result = await channel.run(exchange(channel))
            reusable, self.suspect = True, False
            return result
        except SectorError as refusal:
            reusable = not isinstance(refusal, Unreachable | ProtocolError)
            raise
        finally:
            self.used, self._used_since_report = trio.current_time(), True
            self._transfers.remove(transfer)
            self._count(transfer)
            if large:
                self._meter.end(self.used)
            if reusable and is_lane and self._tcp_blocked:
                self.round_trip = min(self.round_trip, self.used - began)
            if reusable and not is_lane:
                self._pool.keep_idle(self, channel)
            else:
                channel.close()

    def _count(self, transfer: _Transfer) -> int:
        moved = transfer.channel.moved - transfer.counted
        transfer.counted += moved
        self._meter.moved += moved
        return moved

    async def _open_lane(self, *, wait: bool) -> BulkChannel | None:
        self._want_tunnel()
        if wait:
            await self._srt.settled.wait()
        lane = self._srt.tunnel.open_lane() if self._srt.tunnel else None
        return BulkChannel(lane, self._name) if lane else None

    def _want_tunnel(self) -> None:
        if self._pool.ask:
            self._srt.want(self._pool.nursery, self._pool.ask, self.route.ports)

    def _dial_locally(self) -> BulkChannel | None:
        channel = dial_locally(self.slave.socket, self._name)
        self.local = channel is not None
        return channel

    async def _dial(self) -> tuple[BulkChannel, bool]:
        """Makes a connection. Also returns whether it is a lane, which is a stream in a tunnel."""
        if channel := self._dial_locally():
            return channel, False
        if self._tcp_blocked and (lane := await self._open_lane(wait=False)):
            return lane, True
        try:
            host, port = self.slave.host, self.slave.port
            channel = await dial_tcp(host, port, self._pool.credentials, self._name)
        except Unreachable:
            # A firewall that lets no connection in may still allow a rendezvous.
            await learn_routes([self])
            may_rendezvous = self.route.far and self.route.forced in (None, Transport.SRT)
            if (
                may_rendezvous
                and not self._srt.tunnel
                and (lane := await self._open_lane(wait=True))
            ):
                self._tcp_blocked = True
                return lane, True
            raise
        self._tcp_blocked = False
        self.round_trip = round_trip_of(channel.socket)
        return channel, False

    async def _probe(self) -> None:
        moved = self._meter.moved
        try:
            with contextlib.suppress(OSError), trio.move_on_after(PROBE_SECONDS):
                with contextlib.closing((await self._dial())[0]) as channel:
                    await channel.run(channel.call(Probe()))
                self.suspect = False
                return
            for transfer in self._transfers:
                self._count(transfer)
            if self._meter.moved == moved:  # else the probe was only crowded out
                self._note_failure()
                for transfer in self._transfers:
                    transfer.channel.abort("it has gone silent")
        finally:
            self._probing = False

    def _note_failure(self) -> None:
        self.suspect = True
        self._failed = trio.current_time()
        self.close_idle()


async def learn_routes(links: list[SlaveLink]) -> None:
    """Waits briefly for the master to route these links, before a large transfer."""
    if unrouted := [link for link in links if link.ask_for_route()]:
        with trio.move_on_after(ROUTE_SECONDS):
            for link in unrouted:
                await link.routed.wait()
        for link in unrouted:
            link.routed.set()
