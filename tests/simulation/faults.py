"""The faults. Each ends by itself, and several may overlap.

To add one, write a method that inflicts it and returns a few words for the trace, and give it a
weight in `KINDS`.
"""

import math

import trio

from sectorfs.wire.framing import HEADER, FrameKind
from tests.simulation.network import LATENCY
from tests.simulation.scheduler import Waiter

KINDS = {
    "kill": 2,
    "lose_power": 2,
    "lose_power_in_a_sync": 1,
    "freeze": 3,
    "isolate": 2,
    "cut": 3,
    "cut_one_way": 3,
    "slow_down": 3,
    "reset": 4,
    "lose_reply": 6,
}
MEAN_PAUSE = 0.2
LONGEST_AMBUSH = 0.3  # that a fault waits for a message to strike at


class Faults:
    def __init__(self, world):
        self.all_end_at = 0.0
        self._world = world
        self._chance = world.chance
        self._cluster = world.cluster
        self._network = world.network
        self._scheduler = world.scheduler

    async def inflict(self, count):
        """Returns once that many have struck. One that finds nothing to strike does not count."""
        counts = self._world.trace.counts
        while counts["faults"] < count:
            await trio.sleep(self._chance.expovariate(1 / MEAN_PAUSE))
            (kind,) = self._chance.choices(list(KINDS), list(KINDS.values()))
            if words := await getattr(self, kind)(self._victim()):
                self._world.trace.note("FAULT", kind, words)
                counts.update(["faults", f"faults {kind}"])

    async def kill(self, host):
        await self._mid_request(host)
        return self._crash(host, power_lost=False)

    async def lose_power(self, host):
        await self._mid_request(host)
        return self._crash(host, power_lost=True)

    async def lose_power_in_a_sync(self, _):
        host, words = self._chance.choice(self._cluster.slaves), []
        disk = host.disk
        disk.before_sync = lambda: words.append(self._crash(host, power_lost=True))
        await trio.sleep(LONGEST_AMBUSH)
        disk.before_sync = None
        return words and words[0]

    async def freeze(self, host):
        await self._mid_request(host)
        if not host.is_up:
            return None
        seconds = self._length(host)
        host.process.frozen_until = max(host.process.frozen_until, self._scheduler.now + seconds)
        return f"{host.name} for {seconds:.3f} s"

    async def isolate(self, host):
        await self._mid_request(host)
        self._isolate(host, seconds := self._length(host))
        return f"{host.name} for {seconds:.3f} s"

    async def cut(self, host):
        other, seconds = self._peer_of(host), self._length()
        self._network.cut(host, other, seconds)
        self._network.cut(other, host, seconds)
        return f"{host.name} and {other.name} for {seconds:.3f} s"

    async def cut_one_way(self, host):
        await self._mid_request(host)
        source, target = self._chance.sample([host, self._peer_of(host)], 2)
        self._network.cut(source, target, seconds := self._length())
        return f"{source.name} to {target.name} for {seconds:.3f} s"

    async def slow_down(self, host):
        source, target = self._chance.sample([host, self._peer_of(host)], 2)
        delay, seconds = self._between(0.002, 0.5), self._length()
        self._network.delays[source, target] = delay, self._scheduler.now + seconds
        return f"{source.name} to {target.name} by {delay:.3f} s, for {seconds:.3f} s"

    async def reset(self, host):
        """Only one end knows of it, so what that had sent may still arrive, even late."""
        if not (sender := await self._ambush(lambda one, _: one.process.host is host)):
            return None
        sender.reset()
        return f"{host.name} to {sender.peer.process.host.name}"

    async def lose_reply(self, _):
        """The request has been carried out, and the connection breaks before its reply arrives."""

        def is_reply_to_mount(sender, kind):
            return kind == FrameKind.REPLY and sender.peer.process.host in self._cluster.mounts

        if not (sender := await self._ambush(is_reply_to_mount)):
            return None
        sender.peer.reset()
        return f"{sender.process.host.name} to {sender.peer.process.host.name}"

    def _crash(self, host, power_lost):
        if not host.is_up:
            return None
        seconds = self._length(host)
        host.crash(power_lost=power_lost)
        if power_lost:
            self._isolate(host, seconds)
        self._scheduler.after(seconds, host.start)
        return f"{host.name} for {seconds:.3f} s"

    def _isolate(self, host, seconds):
        for other in (self._cluster.security, *self._cluster.hosts):
            self._network.cut(host, other, seconds)
            self._network.cut(other, host, seconds)

    async def _mid_request(self, host):
        """Most often waits until the host is handling a request or a reply."""
        if self._chance.random() < 0.7:
            sender = await self._ambush(lambda one, _: one.peer.process.host is host)
            if sender:
                arrival = sender.peer.last_arrival - self._scheduler.now
                await trio.sleep(
                    min(arrival, LONGEST_AMBUSH) + self._chance.uniform(0, LATENCY / 4)
                )

    async def _ambush(self, is_wanted):
        """Returns the socket that next sends a wanted request or reply, if one soon does."""
        waiter, senders, scheduler = Waiter(), [], self._scheduler

        def trap(sender, data):
            kind = data[1] if len(data) > HEADER.size else None
            if (
                kind in (FrameKind.REQUEST, FrameKind.REPLY)
                and not senders
                and is_wanted(sender, kind)
            ):
                senders.append(sender)
                scheduler.after(0, waiter.wake)

        self._network.on_send = trap
        scheduler.after(LONGEST_AMBUSH, waiter.wake)
        await waiter.wait()
        self._network.on_send = None
        return senders[0] if senders else None

    def _victim(self):
        cluster = self._cluster
        (hosts,) = self._chance.choices(
            [[cluster.master], cluster.slaves, cluster.mounts], [1, 2, 3]
        )
        return self._chance.choice(hosts)

    def _peer_of(self, host):
        cluster = self._cluster
        if host is not cluster.master and self._chance.random() < 0.5:
            return cluster.master
        peers = cluster.slaves if host in cluster.mounts else cluster.hosts
        return self._chance.choice([other for other in peers if other is not host])

    def _length(self, host=None):
        """Most are short, and some outlast every time-out. All wait while the master is away."""
        is_long = self._chance.random() < (0.05 if host is self._cluster.master else 0.15)
        seconds = self._between(1.5, 12) if is_long else self._between(0.01, 1.5)
        self.all_end_at = max(self.all_end_at, self._scheduler.now + seconds)
        return seconds

    def _between(self, least, most):
        return math.exp(self._chance.uniform(math.log(least), math.log(most)))
