"""TCP and TLS in memory, behind the calls of `socket`, `ssl`, `select` and trio that we use.

Bytes arrive in order after a seeded delay. A cut holds them back until it heals, as TCP would. A
handshake swaps the two certificates, and nothing is encrypted. Each daemon has a host of its own,
so no Unix socket is ever reached.
"""

import errno
import functools
import itertools
import os
import select
import socket
import struct
from collections import deque
from types import SimpleNamespace

import trio
from cryptography import x509
from cryptography.x509.oid import NameOID

from tests.simulation.scheduler import Waiter, current_process

LATENCY = 0.0002
FIN, RESET = "FIN", "RESET"
# A thread that serves an idle connection wakes only to count the time, so it may oversleep.
OVERSLEEP = 40


def _error(code):
    return OSError(code, os.strerror(code))


class Network:
    def __init__(self, scheduler, chance, trace):
        self.scheduler = scheduler
        self.cut_until = {}  # by the sending and the receiving host
        self.delays = {}  # the same: how slow the link is, and until when
        self.on_send = None  # is shown each sender and its bytes
        self.sockets = {}  # the open ones, by number
        self.numbers = itertools.count(1 << 20)
        self._chance = chance
        self._trace = trace
        self._listeners = {}

    def cut(self, source, target, seconds):
        until = max(self.cut_until.get((source, target), 0), self.scheduler.now + seconds)
        self.cut_until[source, target] = until

    def close_all(self, process, *, silently):
        for one in [one for one in self.sockets.values() if one.process is process]:
            one.close(silently)

    def carry(self, sender, packet):
        receiver, now = sender.peer, self.scheduler.now
        link = sender.process.host, receiver.process.host
        slowness, until = self.delays.get(link, (0, 0))
        delay = (LATENCY + (slowness if now < until else 0)) * (0.5 + self._chance.random())
        receiver.last_arrival = max(receiver.last_arrival, now + delay)
        receiver.in_flight.append(packet)
        self.scheduler.at(receiver.last_arrival, functools.partial(self._arrive, link, receiver))
        self._trace.count_packet(now, receiver.number)
        if self.on_send and type(packet) is bytes:
            self.on_send(sender, packet)

    async def open_tcp_listeners(self, port, *, host):
        listening = self._listeners[host, port] = Socket(self)
        listening.address = host, port
        return [Listener(listening)]

    async def open_tcp_stream(self, host, port):
        own = current_process.get().host
        await self.scheduler.sleep(2 * LATENCY)
        if (listening := self._listeners.get((host, port))) is None:
            raise _error(errno.ECONNREFUSED)
        other = listening.process.host
        while (until := self._cut_either_way_until(own, other)) > self.scheduler.now:
            await trio.sleep_until(until)
        if (listening := self._listeners[host, port]).closed:
            raise _error(errno.ECONNREFUSED)
        near, far = Socket(self), Socket(self, listening.process)
        near.peer, far.peer = far, near
        listening.backlog.append(far)
        listening.waiter.wake()
        return Stream(near)

    def _cut_either_way_until(self, one, other):
        return max(self.cut_until.get((one, other), 0), self.cut_until.get((other, one), 0))

    def _arrive(self, link, receiver):
        if (until := self.cut_until.get(link, 0)) > self.scheduler.now:
            self.scheduler.at(until, functools.partial(self._arrive, link, receiver))
        elif receiver.in_flight:
            receiver.take(receiver.in_flight.popleft())


class Socket:
    """A non-blocking socket. It also serves as its own TLS wrapper, and as trio's."""

    family = socket.AF_INET

    def __init__(self, network, process=None):
        self.process = process or current_process.get()
        self.number = next(network.numbers)
        self.address = self.process.host.address, 0
        self.peer = None
        self.closed = False
        self.waiter = Waiter()
        self.backlog = deque()
        self.in_flight = deque()
        self.last_arrival = 0.0
        self.certificate = None  # ours, until the handshake has sent it
        self._network = network
        self._peers_certificate = None
        self._shaken = False
        self._inbox = bytearray()
        self._ended = self._broken = self._shut = False
        network.sockets[self.number] = self
        if not self.process.alive:  # it is finishing the step in which it crashed
            self.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def is_readable(self):
        is_greeted = self._peers_certificate and not self._shaken
        return bool(self._inbox or self._ended or self._broken or is_greeted)

    def take(self, packet):
        if packet is RESET:
            self._broken = True
        elif packet is FIN:
            self._ended = True
        elif self.closed or self._broken:
            self._network.carry(self, RESET)
        elif type(packet) is dict:
            self._peers_certificate = packet
        else:
            self._inbox += packet
        self.waiter.wake()

    def reset(self):
        """Breaks this end, and loses what is on its way here. The peer learns when it sends."""
        self.in_flight.clear()
        self._broken = True
        self._network.scheduler.after(0, lambda: self.waiter.wake())

    async def wait_readable(self):
        if self.is_readable:
            await trio.lowlevel.checkpoint()
        while not self.is_readable:
            await self.waiter.wait()
        if self.closed:
            raise trio.ClosedResourceError

    async def accept(self):
        await trio.lowlevel.checkpoint()
        while not self.backlog:
            await self.waiter.wait()
        accepted = self.backlog.popleft()
        return accepted, accepted.getpeername()

    def do_handshake(self):
        if self.certificate:
            self._send(self.certificate)
            self.certificate = None
        if not self._peers_certificate:
            raise _error(errno.ECONNRESET if self.is_readable else errno.EAGAIN)
        self._shaken = True

    def getpeercert(self):
        return self._peers_certificate

    def send(self, data):
        self._send(bytes(data))
        return len(data)

    def recv(self, most):
        if not self._inbox and (self._broken or not self._ended):
            raise _error(errno.ECONNRESET if self._broken else errno.EAGAIN)
        data = bytes(self._inbox[:most])
        del self._inbox[:most]
        return data

    def recv_into(self, view):
        data = self.recv(len(view))
        view[: len(data)] = data
        return len(data)

    def shutdown(self, how):
        if self.peer and not (self._shut or self._broken):
            self._network.carry(self, FIN)
        self._shut = True
        if how == socket.SHUT_RDWR:
            self._ended = True
            self._network.scheduler.after(0, lambda: self.waiter.wake())

    def close(self, silently=False):
        if not self.closed:
            self._shut |= silently
            self.shutdown(socket.SHUT_RDWR)
            self.closed = True
            del self._network.sockets[self.number]

    def connect(self, _):
        raise _error(errno.ECONNREFUSED)

    def getsockopt(self, level, option, size=0):
        """TCP_INFO with the round trip, or else the size of a buffer."""
        return struct.pack("68xI", int(2e6 * LATENCY)) if size else 1 << 30

    def getsockname(self):
        return self.address

    def getpeername(self):
        return self.peer.address

    def fileno(self):
        return -1 if self.closed else self.number

    def detach(self):
        return self

    dup = detach

    def pending(self):
        return 0

    def _ignore(self, *_):
        pass

    setblocking = setsockopt = bind = listen = _ignore

    def _send(self, packet):
        if self._broken or self._shut:
            raise _error(errno.EPIPE)
        self._network.carry(self, packet)


class Stream(trio.abc.AsyncResource):
    """Stands in for `trio.SocketStream`, whose socket our code takes over at once."""

    def __init__(self, connected):
        self.socket = connected

    async def aclose(self):
        self.socket.close()


class Listener(trio.abc.Listener):
    """Stands in for `trio.SocketListener`. The port stays open until the process ends."""

    def __init__(self, listening):
        self.socket = listening

    async def accept(self):
        return Stream((await self.socket.accept())[0])

    async def aclose(self):
        pass


class TlsContext(SimpleNamespace):
    """Stands in for `ssl.SSLContext`."""

    def __init__(self, _):
        super().__init__(verify_flags=0)

    def load_verify_locations(self, _):
        pass

    def load_cert_chain(self, path):
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        fields = {
            "organizationalUnitName": NameOID.ORGANIZATIONAL_UNIT_NAME,
            "commonName": NameOID.COMMON_NAME,
        }
        subject = [
            (name, certificate.subject.get_attributes_for_oid(oid)[0].value)
            for name, oid in fields.items()
        ]
        self._certificate = {"subject": [subject], "serialNumber": f"{certificate.serial_number:x}"}

    def wrap_socket(self, plain, *_, **__):
        plain.certificate = self._certificate
        return plain


class Poll:
    """Stands in for `select.poll`, with one socket. A send never has to wait."""

    def __init__(self, scheduler, threads):
        self._scheduler = scheduler
        self._threads = threads
        self._socket = None

    def register(self, watched, event):
        self._socket, self._event = watched, event

    def poll(self, milliseconds):
        if self._socket is None:
            return []
        if milliseconds and not self._is_ready():
            seconds = milliseconds / 1000 * (1 if self._threads.running.cancellable else OVERSLEEP)
            waiter = self._socket.waiter = Waiter()  # an earlier time-out must not wake it
            self._scheduler.after(seconds, waiter.wake)
            self._threads.wait(waiter.wait)
        return [(self._socket.number, self._event)] if self._is_ready() else []

    def _is_ready(self):
        return self._event == select.POLLOUT or self._socket.is_readable
