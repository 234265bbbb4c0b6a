"""Puts the simulation in the place of the operating system. All patching is here.

The daemons run unchanged from their entry points. What is replaced lies below them: parts of the
standard library and of trio, and the mount's connection to the kernel. Nothing is put back, so each
round runs in a process of its own.
"""

import gc
import itertools
import os
import random
import select
import socket
import ssl
import sys
import threading
import time
from types import SimpleNamespace

import trio

from sectorfs.master.meta.store import store
from sectorfs.mount import daemon
from sectorfs.mount.kernel import point
from tests.simulation.network import Listener, Poll, Socket, TlsContext
from tests.simulation.scheduler import current_process

EPOCH = 1_700_000_000  # before any real certificate is due for renewal
ROOMY_DISK = os.statvfs_result((4096, 4096, 1 << 28, 1 << 27, 1 << 27, 0, 0, 0, 0, 255))


def run(main, scheduler, threads, network, seed):
    """Runs the async function `main` in the simulated world."""

    async def start():
        scheduler.ready = trio._core._run.GLOBAL_RUN_CONTEXT.runner.runq
        _replace_time(scheduler)
        _replace_chance(seed)
        _replace_threads(scheduler, threads)
        _replace_network(network, scheduler, threads)
        _replace_disks(seed)
        _replace_fuse()
        await main()

    trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING = True
    trio._core._run._r = scheduler
    trio.run(start, clock=scheduler)


def _replace_time(scheduler):
    readings = itertools.count()  # a real clock never gives the same nanosecond twice
    time.monotonic = scheduler.current_time
    time.time = lambda: EPOCH + scheduler.now
    time.time_ns = lambda: EPOCH * 10**9 + int(scheduler.now * 1e9) + next(readings)
    trio.sleep = scheduler.sleep


def _replace_chance(seed):
    random.seed(seed)
    os.getpid = lambda: 1  # clients send it, and its length would change when messages arrive
    os.urandom = random.Random(seed).randbytes
    gc.disable()  # or else finalizers would run at moments that depend on memory

    # A set of plain objects is ordered by their addresses, so number the objects instead.
    numbers, numbered = {}, []

    def number(instance):
        if (found := numbers.get(id(instance))) is None:
            found = numbers[id(instance)] = len(numbered)
            numbered.append(instance)  # so that no other takes its address
        return found

    for name, module in list(sys.modules.items()):
        for kind in vars(module).values() if name.startswith("sectorfs.") else ():
            is_ours = isinstance(kind, type) and kind.__module__ == name
            if is_ours and kind.__hash__ is object.__hash__:
                kind.__hash__ = number


def _replace_threads(scheduler, threads):
    def new_thread(target, args=(), **_):
        return SimpleNamespace(start=lambda: threads.start(lambda: target(*args)))

    threading.Thread = new_thread
    trio.to_thread.run_sync = threads.run_sync
    trio.from_thread.check_cancelled = threads.check_cancelled
    time.sleep = lambda seconds: threads.wait(lambda: scheduler.sleep(seconds))


def _replace_network(network, scheduler, threads):
    class NewSocket:
        shutdown = Socket.shutdown

        def __new__(cls, *_, fileno=None, **__):
            return fileno or Socket(network)

    socket.socket = NewSocket
    ssl.SSLContext, ssl.SSLSocket = TlsContext, Socket
    select.poll = lambda: Poll(scheduler, threads)
    trio.open_tcp_stream = network.open_tcp_stream
    trio.open_tcp_listeners = network.open_tcp_listeners
    trio.SocketListener = Listener
    trio.socket.from_stdlib_socket = lambda plain: plain
    trio.lowlevel.wait_readable = Socket.wait_readable
    trio.lowlevel.wait_writable = lambda _: trio.lowlevel.checkpoint()
    trio.lowlevel.notify_closing = lambda _: None


def _replace_disks(seed):
    if random.Random(seed).random() < 0.5:
        store.QUICK_SYNC_SECONDS = 0  # as on a slow disk, the master syncs in a thread
    os.fsync = os.fdatasync = lambda descriptor: current_process.get().disk.sync(descriptor)
    os.statvfs = lambda _: ROOMY_DISK


def _replace_fuse():
    daemon.FuseConnection = lambda _: current_process.get().kernel
    point.prepare = lambda *_, **__: None
