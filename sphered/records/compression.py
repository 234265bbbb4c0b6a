"""Decompressing an input as a stream, in bounded memory. A truncated one always fails."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from typing import IO, Any

import zstandard

from sectorfs.errors import quoted
from sphered.records.formats import BadRecords
from sphered.records.stored import LARGEST_READ, Stored

# zstandard's reader ends quietly on a cut frame, and its decompressor has no bound on output:
# this many bytes make 32 MiB at the most.
ZSTD_STEP = 1 << 10


class _File(io.RawIOBase):
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start, self._position = self._position, min(self._position + len(buffer), self._stored.size)
        buffer[: self._position - start] = self._stored.read(start, self._position)
        return self._position - start


def decompressed(stored: Stored) -> Iterator[bytes]:
    suffix = stored.name.lower().rpartition(b".")[2]
    file = io.BufferedReader(_File(stored), LARGEST_READ)
    try:
        if not stored.size:
            raise EOFError
        if suffix == b"zst":
            yield from _zstd_frames(file)
        else:
            opener: Any = {b"gz": gzip.open, b"bz2": bz2.open, b"xz": lzma.open}[suffix]
            with opener(file) as plain:
                yield from iter(lambda: plain.read(LARGEST_READ), b"")
    except EOFError:
        raise BadRecords(f"{quoted(stored.name)} is truncated: copy it in again") from None
    except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if getattr(error, "errno", None):
            raise
        raise BadRecords(f"{quoted(stored.name)} cannot be decompressed: {error}") from None


def _zstd_frames(file: IO[bytes]) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor()
    data = file.read(ZSTD_STEP)
    while data:
        frame = decompressor.decompressobj()
        while not frame.eof:
            if not data:
                raise EOFError
            if plain := frame.decompress(data):
                yield plain
            data = frame.unused_data or file.read(ZSTD_STEP)
