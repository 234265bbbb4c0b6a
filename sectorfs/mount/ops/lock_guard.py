"""Protecting what a lock guards besides its own file's writes: mappings, and other files."""

import errno
import math
from collections.abc import Iterable

import trio

from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.metadata import ExpiringMap
from sectorfs.mount.kernel import callers
from sectorfs.mount.kernel.interface import Kernel
from sectorfs.protocol.files import Lock

RECHECK_SECONDS = 1.0  # how long a process that has lost no lock goes unchecked
# SQLite unlocks these bytes of its index several times in each transaction, and shares that file
# within one host only.
SQLITE_INDEX, SQLITE_LOCKS = b"-shm", range(120, 129)


class LockGuard:
    """Refuses changes by programs that have lost a lock, and writes mappings back at an unlock.

    A program whose lock has ended with the mount's session still believes that it holds it. So it
    may change nothing in the mount until it has closed the locked file, and nor may the programs
    that it has started.
    """

    def __init__(self, files: Files, kernel: Kernel, caches: MountCaches) -> None:
        self._files = files
        self._kernel = kernel
        self._caches = caches
        # For each file that has lost locks, the processes that have opened it afresh since.
        self._reopeners: dict[int, set[int]] = {}
        self._checked: ExpiringMap[int, float] = ExpiringMap(RECHECK_SECONDS)  # when, by pid
        self._last_loss = -math.inf
        files.client.session.on_lost.append(self._note_loss)

    def opened(self, ino: int, pid: int) -> None:
        """Whoever opens the file afresh holds none of its lost locks."""
        if ino in self._reopeners:
            self._reopeners[ino].add(callers.process_of(pid))

    async def check_change(self, pid: int) -> None:
        """Like `check_write`, for a change that needs the master. If the mount is disconnected
        while it holds locks, this first waits to hear whether they have survived."""
        client = self._files.client
        if client.session.connection is None and self._files.holds_locks():
            with trio.move_on_after(client.config.deadline):
                await client.session.connected()
            if client.session.connection is None:
                raise SectorError(errno.EIO, str(client.session.trouble))
        await self.check_write(pid)

    async def check_write(self, pid: int) -> None:
        """Raises EIO if the process or one of its ancestors still has a file open whose lock is
        lost."""
        if not self._reopeners:
            return
        lost, now = self._files.with_lost_locks(), trio.current_time()
        self._reopeners = {ino: pids for ino, pids in self._reopeners.items() if ino in lost}
        if self._checked.get(pid, -math.inf) > max(self._last_loss, now - RECHECK_SECONDS):
            return
        if await trio.to_thread.run_sync(self._has_lost_lock, pid, self._reopeners):
            raise SectorError(errno.EIO, f"process {pid} has lost a lock, and must close its file")
        self._checked.put(pid, now, now)

    async def write_back_mappings(self, locked: int, lock: Lock, mappable: Iterable[int]) -> None:
        """Call it before `lock` replaces an exclusive one. Only /proc says which files are
        mapped."""
        if cached := {
            ino: pages for ino in mappable if (pages := self._caches.pages(ino)).may_be_cached
        }:
            mapped = await trio.to_thread.run_sync(
                callers.mapped_for_writing, lock.pid, self._kernel.device
            )
            if mapped.get(locked, b"").endswith(SQLITE_INDEX) and lock.start in SQLITE_LOCKS:
                del mapped[locked]
            for ino in mapped.keys() & cached.keys():
                await cached[ino].write_back()

    def _note_loss(self) -> None:
        self._last_loss = trio.current_time()
        self._reopeners = {ino: set() for ino in self._files.with_lost_locks()}

    def _has_lost_lock(self, pid: int, reopeners: dict[int, set[int]]) -> bool:
        line = callers.ancestry(pid)
        inos = {ino for ino, pids in reopeners.items() if pids.isdisjoint(line)}
        return any(inos & callers.open_inodes(process, self._kernel.device) for process in line)
