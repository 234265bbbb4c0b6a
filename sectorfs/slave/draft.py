"""An extent's bytes as they come in: in memory if it is small, else in a file."""

import contextlib
import os
from pathlib import Path

from sectorfs.protocol.blocks import checksum_of, chunks, sum_blocks
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.slave.records import Entry, encode_head, write_at


class Draft:
    def __init__(self, extent: bytes, length: int, folder: Path) -> None:
        self.content = bytearray()
        self.path = f"{folder}/{os.urandom(8).hex()}" if length > SMALL_EXTENT else ""
        self._extent = extent
        self._length = length
        self._sums = bytearray()
        if self.path:
            self._offset = self.entry.start
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    @property
    def entry(self) -> Entry:
        return Entry(self._extent, self._length, checksum_of(self._sums))

    def add(self, data: memoryview) -> None:
        """Takes whole blocks, except at the end."""
        for low, high in chunks(0, len(data)):
            self._sums += sum_blocks(data[low:high])
            if self.path:
                write_at(self._descriptor, data[low:high], self._offset + low)
        if self.path:
            self._offset += len(data)
        else:
            self.content += data

    def head(self, salt: int) -> bytes:
        return encode_head(self._extent, self._length, bytes(self._sums), salt)

    def finish(self, salt: int, sync: bool) -> None:
        """Completes the file."""
        write_at(self._descriptor, self.head(salt), 0)
        if sync:
            os.fsync(self._descriptor)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        if self.path:
            os.close(self._descriptor)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)
