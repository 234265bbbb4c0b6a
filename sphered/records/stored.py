"""Stored bytes, as the code that finds records sees them."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Protocol

FIRST_READ = 16 << 10
LARGEST_READ = 1 << 20


class Stored(Protocol):
    name: bytes
    size: int

    def read(self, start: int, end: int) -> bytes: ...


def chunks_of(stored: Stored, start: int, end: int) -> Iterator[bytes]:
    """Reads a little at first, since what is looked for is most often near."""
    length = FIRST_READ
    while start < end:
        yield stored.read(start, min(start + length, end))
        start += length
        length = min(length * 4, LARGEST_READ)


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in blocks that end with a line. The very last may lack its newline."""
    unfinished: list[bytes] = []
    for chunk in chunks:
        end = chunk.rfind(b"\n") + 1
        if end:
            yield b"".join([*unfinished, chunk[:end]])
            unfinished.clear()
        unfinished.append(chunk[end:])
    if rest := b"".join(unfinished):
        yield rest


def lines_of(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for block in whole_lines(chunks):
        yield from io.BytesIO(block)


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the chunks again."""
    rest, taken, length = iter(chunks), [], 0
    while length < size and (chunk := next(rest, None)) is not None:
        taken.append(chunk)
        length += len(chunk)
    return b"".join(chunk[:size] for chunk in taken)[:size], itertools.chain(taken, rest)


def after(chunks: Iterable[bytes], start: int) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[start:]
        start = max(start - len(chunk), 0)


def file_of(chunks: Iterable[bytes]) -> BinaryIO:
    return io.BufferedReader(_Chunks(chunks), FIRST_READ)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._rest = filter(None, chunks)
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if length := self._chunk.readinto(buffer):
            return length
        self._chunk = io.BytesIO(next(self._rest, b""))
        return self._chunk.readinto(buffer)
