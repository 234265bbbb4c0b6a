"""Decompressing an input as a stream, in bounded memory. A truncated one always fails.

The libraries' file readers are not used: they take a damaged later stream, or a cut one, for
the file's end.
"""

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from sectorfs.errors import quoted
from sphered.records.formats import BadRecords
from sphered.records.stored import LARGEST_READ, Stored, chunks_of


def _inflate(stream: Any, data: bytes) -> Iterator[bytes]:
    while not stream.eof and (plain := stream.decompress(data, LARGEST_READ)):
        yield plain
        data = stream.unconsumed_tail


def _expand(stream: Any, data: bytes) -> Iterator[bytes]:
    yield stream.decompress(data, LARGEST_READ)
    while not stream.eof and not stream.needs_input:
        yield stream.decompress(b"", LARGEST_READ)


def _expand_whole(stream: Any, data: bytes) -> Iterator[bytes]:
    yield stream.decompress(data)


# How to start a stream, how to feed it, and how much at a time. zstandard has no bound on its
# output, but 1 KiB cannot give more than 32 MiB.
_CODECS: dict[bytes, tuple[Callable[[], Any], Callable[[Any, bytes], Iterator[bytes]], int]] = {
    b"gz": (lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), _inflate, 64 << 10),
    b"bz2": (bz2.BZ2Decompressor, _expand, 64 << 10),
    b"xz": (lzma.LZMADecompressor, _expand, 64 << 10),
    b"zst": (lambda: zstandard.ZstdDecompressor().decompressobj(), _expand_whole, 1 << 10),
}


def decompressed(stored: Stored) -> Iterator[bytes]:
    start_stream, feed, step = _CODECS[stored.name.lower().rpartition(b".")[2]]
    stream = start_stream()
    for chunk in chunks_of(stored, 0, stored.size):
        for at in range(0, len(chunk), step):
            data = chunk[at : at + step]
            while data := data.lstrip(b"\0") if stream.eof else data:  # zeros may pad a stream
                stream = start_stream() if stream.eof else stream
                try:
                    yield from filter(None, feed(stream, data))
                except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                    name = quoted(stored.name)
                    raise BadRecords(f"{name} cannot be decompressed: {error}") from None
                data = stream.unused_data if stream.eof else b""
    if not stream.eof:
        raise BadRecords(f"{quoted(stored.name)} is truncated: copy it in again")
