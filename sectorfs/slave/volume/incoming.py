"""A large extent's file, while its bytes come in."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path

from sectorfs.protocol.blocks import checksum_of, chunks, sum_blocks, write_at
from sectorfs.slave.volume.records import CatalogEntry, encode_head


class IncomingFile:
    """A temporary file that becomes an extent once it is complete, and is removed otherwise.

    With `direct` it bypasses the page cache, for as long as its chunks are aligned. With `evict`
    it passes through the cache and leaves once it is synced, so a disk gets it in one long write.
    """

    def __init__(
        self,
        extent: bytes,
        length: int,
        folder: Path,
        *,
        sync: bool,
        direct: bool = False,
        evict: bool = False,
    ) -> None:
        self.path = f"{folder}/{os.urandom(8).hex()}"
        self._extent = extent
        self._length = length
        self._sync = sync
        self._evict = evict
        self._sums = bytearray()
        self._filled = 0
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._direct = False
        if direct:
            with contextlib.suppress(OSError):  # some file systems have no direct I/O
                self._set_direct(True)

    @property
    def entry(self) -> CatalogEntry:
        return CatalogEntry(self._extent, self._length, checksum_of(self._sums))

    def add(self, data: memoryview) -> None:
        """Takes whole blocks, except at the end."""
        for low, high in chunks(0, len(data)):
            self._sums += sum_blocks(data[low:high])
            self._write(data[low:high])

    def finish(self, salt: int) -> None:
        """Completes the file."""
        self._set_direct(False)
        head = encode_head(self._extent, self._length, bytes(self._sums), salt)
        write_at(self._descriptor, head, self._length)
        if self._sync:
            os.fsync(self._descriptor)
            if self._evict:
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _write(self, chunk: memoryview) -> None:
        try:
            write_at(self._descriptor, chunk, self._filled)
        except OSError as error:
            if not self._direct or error.errno != errno.EINVAL:
                raise
            self._set_direct(False)
            write_at(self._descriptor, chunk, self._filled)
        self._filled += len(chunk)

    def _set_direct(self, direct: bool) -> None:
        if direct != self._direct:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
            self._direct = direct

    def __enter__(self) -> "IncomingFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
