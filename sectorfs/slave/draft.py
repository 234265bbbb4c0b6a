"""An extent's bytes as they come in: in memory if it is small, else in a file."""

import contextlib
import ctypes
import os
from pathlib import Path

from sectorfs.protocol.blocks import checksum_of, chunks, sum_blocks
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.slave.records import Entry, encode_head, write_at

# Both calls only save time, so their failures are of no concern.
_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_START_WRITING = 2
_WRITE_BEHIND = 2 << 20


class Draft:
    def __init__(self, extent: bytes, length: int, folder: Path, *, sync: bool) -> None:
        self.content = bytearray()
        self.path = f"{folder}/{os.urandom(8).hex()}" if length > SMALL_EXTENT else ""
        self._extent = extent
        self._length = length
        self._sync = sync
        self._sums = bytearray()
        self._filled = 0
        if self.path:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            _libc.fallocate(self._descriptor, 0, 0, self.entry.size)

    @property
    def entry(self) -> Entry:
        return Entry(self._extent, self._length, checksum_of(self._sums))

    def add(self, data: memoryview) -> None:
        """Takes whole blocks, except at the end."""
        for low, high in chunks(0, len(data)):
            self._sums += sum_blocks(data[low:high])
            if self.path:
                self._write(data[low:high])
            else:
                self.content += data[low:high]

    def head(self, salt: int) -> bytes:
        return encode_head(self._extent, self._length, bytes(self._sums), salt)

    def finish(self, salt: int) -> None:
        """Completes the file."""
        write_at(self._descriptor, self.head(salt), self._length)
        if self._sync:
            os.fsync(self._descriptor)

    def _write(self, chunk: memoryview) -> None:
        write_at(self._descriptor, chunk, self._filled)
        self._filled += len(chunk)
        if self._sync and self._filled % _WRITE_BEHIND == 0:
            _libc.sync_file_range(self._descriptor, 0, self._filled, _START_WRITING)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        if self.path:
            os.close(self._descriptor)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)
