"""Stored bytes, as the code that finds records sees them."""

import io
from collections.abc import Iterable, Iterator
from typing import Protocol

FIRST_READ = 16 << 10
LARGEST_READ = 1 << 20
TAIL = 4096  # bytes that is_open_line needs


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


def is_open_line(tail: bytes) -> bool:
    """Whether these last bytes of a file are text that lacks its newline."""
    try:
        tail.lstrip(bytes(range(0x80, 0xC0))).decode()  # it may start within a character
    except UnicodeDecodeError:
        return False
    return bool(tail) and not tail.endswith(b"\n") and b"\0" not in tail
