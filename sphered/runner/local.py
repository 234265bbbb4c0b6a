"""A port for running a task in the caller's own process, with no SPE host."""

import errno
import mmap
from collections.abc import Callable

from sectorfs.errors import SectorError
from sphered.runner.task_io import BUFFER_SIZE, Chunk, Lane


class LocalTaskIO:
    """`read` fills a buffer from an offset of a source. `write` takes a lane's next bytes."""

    def __init__(
        self,
        read: Callable[[int, int, memoryview], object],
        write: Callable[[Lane, int, memoryview], object],
        buffer_size: int = BUFFER_SIZE,
    ) -> None:
        self.inbox = memoryview(mmap.mmap(-1, buffer_size, mmap.MAP_PRIVATE))
        self.outbox = memoryview(mmap.mmap(-1, buffer_size, mmap.MAP_PRIVATE))
        self._read = read
        self._write = write

    def fetch(self, source: int, start: int, end: int, offset: int) -> None:
        self._read(source, start, self.inbox[offset : offset + end - start])

    def push(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            data = self.outbox[chunk.offset : chunk.offset + chunk.length]
            self._write(chunk.lane, chunk.number, data)

    def recall(self, name: bytes, lasting: bool) -> int | None:
        return None

    def note_use(self, name: bytes, lasting: bool) -> None:
        pass

    def keep(self, name: bytes, lasting: bool, descriptor: int) -> bool:
        return False

    def call(self, body: bytes) -> bytes:
        raise SectorError(errno.ENOTSUP, "a driver needs an SPE host")

    def report(self, progress: float) -> None:
        pass
