"""The host's side of the memory that it shares with a sandbox: the outbox, inbox and progress."""

import contextlib
import ctypes
import os
import struct

import trio

from sectorfs.base import linux
from sectorfs.wire.shared_memory import SharedMemory
from sphered.runner.task_io import BUFFER_SIZE
from sphered.spe.worker.messages import PROGRESS_BYTES


class SharedBuffers(SharedMemory):
    """One sandbox's inbox, outbox and progress figure, in memory that the host shares."""

    def __init__(self) -> None:
        super().__init__("boxes", 2 * BUFFER_SIZE + PROGRESS_BYTES)
        self.outbox = self.view[:BUFFER_SIZE]
        self.inbox = self.view[BUFFER_SIZE : 2 * BUFFER_SIZE]

    @property
    def progress(self) -> float:
        (claimed,) = struct.unpack_from("d", self.view, 2 * BUFFER_SIZE)
        return float(claimed) if 0 <= claimed <= 1 else 0.0

    @progress.setter
    def progress(self, value: float) -> None:
        struct.pack_into("d", self.view, 2 * BUFFER_SIZE, value)

    @property
    def bytes_in_use(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    async def note_use(self, part: memoryview) -> None:
        """Gives a much used part of a buffer huge pages, for as long as the sandbox lasts."""
        start = linux.address_of(part) - linux.address_of(self.view) if part else 0
        if pages := self.small_pages(start, start + len(part)):
            await trio.to_thread.run_sync(self.enlarge, pages)

    def wipe(self) -> None:
        # Zeroing the pages costs a tenth of what freeing them and faulting new ones in would.
        end = 0
        with contextlib.suppress(OSError):  # there is no more data
            while True:
                start = os.lseek(self.descriptor, end, linux.SEEK_DATA)
                end = os.lseek(self.descriptor, start, linux.SEEK_HOLE)
                ctypes.memset(linux.address_of(self.view) + start, 0, end - start)
