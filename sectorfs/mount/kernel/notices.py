"""Sending the notices that wait for the kernel's locks, and so for the mount's own handlers.

They go through another process, for the reason that `notifier` gives.
"""

import contextlib
import errno
import itertools
import logging
import os
import socket
import struct
import subprocess
import sys

import trio

from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sectorfs.mount.kernel import notifier
from sectorfs.mount.kernel.interface import KernelNotice
from sectorfs.mount.kernel.patches import hooks

log = logging.getLogger(__name__)

INVAL_INODE, INVAL_ENTRY = 2, 3  # of <linux/fuse.h>
MOST_AT_ONCE = 256  # each takes a thread


class NoticeQueue:
    """Hands notices to the notifier process, and follows each until it has finished."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._unsent: dict[int, KernelNotice] = {}
        self._sent: dict[int, KernelNotice] = {}
        self._changed = trio.Event()

    def drop_pages(self, ino: int, start: int, length: int) -> KernelNotice:
        return self._add(INVAL_INODE, struct.pack("=Qqq", ino, start, length))

    def drop_name(self, folder: int, name: bytes) -> KernelNotice:
        return self._add(INVAL_ENTRY, struct.pack("=QII", folder, len(name), 0) + name + b"\0")

    async def run(self) -> None:
        """Keeps a notifier running until cancelled. A new one is given the unfinished notices."""
        while True:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with trio.socket.from_stdlib_socket(ours) as link:
                with theirs:
                    process = _start_notifier(theirs)
                async with open_background() as nursery:
                    nursery.start_soon(self._send, link)
                    await self._receive(link)
            if (status := await trio.to_thread.run_sync(process.wait)) >= 0:
                raise SectorError(errno.EIO, f"the mount's notifier failed with status {status}")
            log.warning("the notifier was killed: starting another")
            self._unsent, self._sent = self._sent | self._unsent, {}

    def _add(self, kind: int, body: bytes) -> KernelNotice:
        header = notifier.OUT_HEADER.pack(notifier.OUT_HEADER.size + len(body), kind, 0)
        notice = self._unsent[next(self._numbers)] = KernelNotice(header + body)
        self._changed.set()
        return notice

    async def _send(self, link: trio.socket.SocketType) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                while self._unsent and len(self._sent) < MOST_AT_ONCE:
                    number = next(iter(self._unsent))
                    notice = self._sent[number] = self._unsent.pop(number)
                    await link.send(notifier.ORDER.pack(number) + notice.message)
                self._changed = trio.Event()
                await self._changed.wait()

    async def _receive(self, link: trio.socket.SocketType) -> None:
        with contextlib.suppress(ConnectionError):
            while report := await link.recv(notifier.REPORT.size):
                number, thread = notifier.REPORT.unpack(report)
                if thread == notifier.FINISHED:
                    self._sent.pop(number).finished.set()
                    self._changed.set()
                else:
                    self._sent[number].thread = thread


def _start_notifier(link: socket.socket) -> subprocess.Popen[bytes]:
    with open("/dev/fuse", "r+b", buffering=0) as device:
        hooks.join_connection(device.fileno())
        descriptors = (link.fileno(), device.fileno())
        return subprocess.Popen(
            [sys.executable, "-I", "-S", notifier.__file__, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd=os.sep,
            pass_fds=descriptors,
            start_new_session=True,  # a signal to the mount's process group must not reach it
        )
