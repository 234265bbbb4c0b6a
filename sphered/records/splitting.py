"""Cutting a segment's bytes, which arrive in chunks, into its records."""

import io
import itertools
from collections.abc import Iterable, Iterator

from sectorfs.errors import quoted
from sphered.records.formats import BadRecords
from sphered.records.stored import LARGEST_READ, lines_of


def with_last_newline(chunks: Iterable[bytes]) -> Iterator[bytes]:
    last = b"\n"
    for chunk in chunks:
        last = chunk[-1:] or last
        yield chunk
    if last != b"\n":
        yield b"\n"


def in_blocks(records: Iterable[bytes]) -> Iterator[bytes]:
    block: list[bytes] = []
    room = LARGEST_READ
    for record in records:
        block.append(record)
        if (room := room - len(record)) < 0:
            yield b"".join(block)
            block, room = [], LARGEST_READ
    yield b"".join(block)


def in_whole_groups(name: bytes, chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Passes the chunks on, and fails if they end within a record of `count` lines."""
    lines, tail = 0, b"\n"
    for chunk in chunks:
        lines += chunk.count(b"\n")
        tail = (tail + chunk[-4 * count :])[-4 * count :]
        yield chunk
    blank = tail[len(tail.rstrip(b"\r\n")) :].count(b"\n") - 1
    if lines % count > blank:
        raise BadRecords(
            f"{quoted(name)} is not a whole number of {count}-line records: "
            f"the last has {lines % count}. Check `records`, and that the file is complete"
        )


def line_groups(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Leaves out the blank lines that may follow the last record."""
    lines = lines_of(chunks)
    while group := list(itertools.islice(lines, count)):
        if len(group) == count:
            yield b"".join(group)


def by_lengths(chunks: Iterable[bytes], lengths: Iterable[int]) -> Iterator[bytes]:
    rest, chunk = iter(chunks), io.BytesIO()
    for length in lengths:
        record = chunk.read(length)
        if missing := length - len(record):
            pieces = [record]
            while missing:
                chunk = io.BytesIO(next(rest))
                pieces.append(chunk.read(missing))
                missing -= len(pieces[-1])
            record = b"".join(pieces)
        yield record
