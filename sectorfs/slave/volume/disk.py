"""How much room a slave's disk has, and whether it still takes writes."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sectorfs.base.atomic import write_atomically
from sectorfs.base.sizes import format_size
from sectorfs.errors import SectorError
from sectorfs.protocol.cluster import SMALL_EXTENT, reserve
from sectorfs.wire.bulk import boot_id

log = logging.getLogger(__name__)

STALL_SECONDS = 30.0
_MOST_MARGIN = 64 << 20  # left on the disk for the catalog, and for rewriting packs
# Other programs can take the margin too, so this much is held in a file, for deletions to use.
_SPARE_BYTES = 1 << 20


class Disk:
    """Reserves space for writes, and refuses them while the disk is full or failing."""

    def __init__(self, folder: Path, capacity: int | None, used: Callable[[], int]) -> None:
        self.on_trouble: Callable[[], None] = lambda: None  # called in any thread
        # Slaves with no capacity of their own may share a file system, which df counts once.
        self.name = "" if capacity else f"{boot_id()}/{folder.stat().st_dev}"
        self._folder = folder
        self._spare = folder / "spare-room"
        self._capacity = capacity
        self._used = used
        self._lock = threading.Lock()
        self._promised = 0  # bytes of writes in progress
        self._fault = ""
        self._probe_started: float | None = None

    @property
    def fault(self) -> str:
        started = self._probe_started
        if started and time.monotonic() > started + STALL_SECONDS:
            return f"the disk has not answered for {STALL_SECONDS:.0f} s"
        return self._fault

    def space(self) -> tuple[int, int]:
        """Total and free bytes for new extents: within the capacity, and less a margin."""
        try:
            total, free = self._raw_space()
        except OSError:
            return self._capacity or 0, 0
        free -= min(total // 50, _MOST_MARGIN)
        if self._capacity is not None:
            total, free = min(total, self._capacity), min(free, self._capacity - self._used())
        return total, max(0, free)

    def raw_free(self) -> int:
        """Bytes that the file system has left, the margin included. For rewriting packs."""
        return self._raw_space()[1]

    def use_spare_if_full(self) -> None:
        if self.raw_free() < _SPARE_BYTES:
            self._spare.unlink(missing_ok=True)

    def renew_spare(self) -> None:
        if not self._spare.exists() and self.raw_free() > 2 * _SPARE_BYTES:
            with contextlib.suppress(OSError):  # the probe judges the disk
                write_atomically(self._spare, os.urandom(_SPARE_BYTES), 0o600)  # incompressible

    @contextlib.contextmanager
    def room_for(self, length: int) -> Iterator[None]:
        """Reserves `length` bytes while the `with` block writes an extent."""
        if fault := self.fault:
            raise SectorError(errno.EIO, f"its disk takes no writes: {fault}")
        with self._lock:
            total, free = self.space()
            free -= self._promised + (reserve(total) if length > SMALL_EXTENT else 0)
            if length > free:
                self.on_trouble()
                room = format_size(max(0, free))
                raise SectorError(errno.ENOSPC, f"it has {room} left, for {format_size(length)}")
            self._promised += length
        try:
            with self.writing():
                yield
        finally:
            with self._lock:
                self._promised -= length

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the disk's errors into refusals, and takes a failing disk out of writing."""
        try:
            yield
        except SectorError:
            raise
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if error.errno not in (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                if not self._fault:
                    log.error("the store in %s takes no writes: %s", self._folder, error)
                self._fault = str(error.strerror)
            self.on_trouble()
            code = errno.ENOSPC if full else errno.EIO
            raise SectorError(code, f"its disk failed a write: {error.strerror}") from error

    def probe(self) -> None:
        """Finds out whether a faulty disk works again, or a busy one has stopped."""
        if not self._fault and not self._promised:
            return
        self._probe_started = time.monotonic()
        try:
            with self.writing():
                for folder in ("incoming", "packs"):
                    write_atomically(self._folder / folder / "probe", bytes(4096))
                    (self._folder / folder / "probe").unlink()
            if self._fault:
                log.info("the store in %s takes writes again", self._folder)
            self._fault = ""
        finally:
            self._probe_started = None

    def _raw_space(self) -> tuple[int, int]:
        disk = os.statvfs(self._folder)
        return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
