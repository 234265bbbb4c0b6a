"""A record's key: which bucket it goes to, and sorting by it in bounded memory."""

import heapq
import marshal
import os
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import xxhash

from sphered.records.dialects import Dialect

KeyOf = Callable[[bytes], bytes]

COST_OF_RECORD = 100  # bytes that Python spends on a record and its key, beyond their text
BLOCKS_IN_RUN = 1024  # a merge holds one block of each run


def key_of(record: bytes) -> bytes:
    """The text before any tab."""
    key, tab, _ = record.partition(b"\t")
    return key if tab else key.rstrip(b"\r\n")


def key_in(dialect: Dialect, columns: Sequence[int]) -> KeyOf:
    """A row's key is its cells in these columns, with NULs between. With none, it is `key_of`."""

    def key(row: bytes) -> bytes:
        cells = dialect.cells_of(row)
        wanted = [cells[column] if column < len(cells) else "" for column in columns]
        return "\0".join(wanted).encode(errors="surrogateescape")

    return key if columns else key_of


def bucket_of_cells(key: bytes, buckets: int) -> int:
    """Keys that differ only in the spaces about them, or in how an accent is stored, meet."""
    if not key.isascii():
        text = unicodedata.normalize("NFC", key.decode(errors="surrogateescape"))
        key = text.encode(errors="surrogateescape")
    return bucket_of(b"\t".join(map(bytes.strip, key.split(b"\0"))), buckets)


def bucket_of(key: bytes | str, buckets: int) -> int:
    """The same on every node and in every run: XXH3-64 of the key, modulo the buckets."""
    return xxhash.xxh3_64_intdigest(key.encode() if isinstance(key, str) else key) % buckets


def sorted_by_key(
    records: Iterable[bytes], memory: int, scratch: Path, key: KeyOf = key_of
) -> Iterator[bytes]:
    """Records with equal keys keep their order. What is over `memory` goes through `scratch`."""
    held: list[bytes] = []
    room = memory
    runs = []
    with tempfile.TemporaryFile(dir=scratch) as file:
        for record in records:
            held.append(record)
            room -= 2 * len(record) + COST_OF_RECORD
            if room < 0:
                held.sort(key=key)
                runs.append(_read_run(file, _write_run(file, held)))
                held, room = [], memory
        held.sort(key=key)
        yield from heapq.merge(*runs, held, key=key) if runs else held


def _write_run(file: IO[bytes], records: list[bytes]) -> list[tuple[int, int]]:
    """The length and offset of each block."""
    step = -(-len(records) // BLOCKS_IN_RUN)
    blocks = []
    for first in range(0, len(records), step):
        offset = file.tell()
        blocks.append((file.write(marshal.dumps(records[first : first + step], 2)), offset))
    file.flush()
    return blocks


def _read_run(file: IO[bytes], blocks: list[tuple[int, int]]) -> Iterator[bytes]:
    for length, offset in blocks:
        yield from marshal.loads(os.pread(file.fileno(), length, offset))
