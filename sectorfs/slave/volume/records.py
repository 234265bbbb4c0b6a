"""An extent as it lies on disk: its bytes, and a head made of a header and the blocks' checksums.

Small extents follow each other in packs, head first. A large one is a file of its own, head last,
since the page cache takes aligned bytes in larger and cheaper pieces. Records describe themselves,
so the catalog can always be rebuilt from them.
"""

import contextlib
import errno
import fcntl
import itertools
import math
import mmap
import os
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_digest

from sectorfs.protocol.blocks import (
    BLOCK,
    CHUNK,
    SUM_BYTES,
    Damaged,
    as_damage,
    checksum_of,
    chunks,
    sum_blocks,
    sums_size,
)

OWN_FILE = 0  # in place of a pack's number

_MAGIC = b"SXT1"
_FIELDS = struct.Struct("<4s16sIQ")  # magic, id, length, checksum
_HEADER_BYTES = _FIELDS.size + 8  # and the salted hash of those
_PAGE = 4096
_SAMPLED_FILES = 16


class CatalogEntry(NamedTuple):
    """What an extent is, and where its record starts."""

    id: bytes
    length: int
    checksum: int
    pack: int = OWN_FILE
    offset: int = 0
    bad: bool = False

    @property
    def size(self) -> int:
        """Of the whole record."""
        return _HEADER_BYTES + sums_size(self.length) + self.length

    @property
    def start(self) -> int:
        """Of the extent's bytes in the file."""
        return self.offset + self.size - self.length if self.pack else 0


def encode_head(extent: bytes, length: int, sums: bytes, salt: int) -> bytes:
    fields = _FIELDS.pack(_MAGIC, extent, length, checksum_of(sums))
    return fields + xxh3_64_digest(fields, salt) + sums


def encode_record(extent: bytes, content: memoryview, salt: int) -> tuple[CatalogEntry, bytes]:
    """For a pack."""
    sums = sum_blocks(content)
    head = encode_head(extent, len(content), sums, salt)
    return CatalogEntry(extent, len(content), checksum_of(sums)), head + content


def is_salt_of(header: bytes, salt: int) -> bool:
    return header[_FIELDS.size : _HEADER_BYTES] == xxh3_64_digest(header[: _FIELDS.size], salt)


def parse_header(data: bytes, salt: int) -> CatalogEntry | None:
    return CatalogEntry(*_FIELDS.unpack_from(data)[1:]) if is_salt_of(data, salt) else None


def read_header(descriptor: int, salt: int) -> CatalogEntry | None:
    """Of an extent that has a file of its own."""
    return parse_header(os.pread(descriptor, _HEADER_BYTES, _header_offset(descriptor)), salt)


def _header_offset(descriptor: int) -> int:
    rest = os.fstat(descriptor).st_size - _HEADER_BYTES
    return rest - SUM_BYTES * math.ceil(rest / (BLOCK + SUM_BYTES))


def stored_headers(folder: Path) -> Iterator[bytes]:
    """A sample of what looks like headers in a store, unchecked."""
    for path in itertools.islice(folder.glob("extents/*/*"), _SAMPLED_FILES):
        with contextlib.suppress(OSError), path.open("rb") as file:
            yield os.pread(file.fileno(), _HEADER_BYTES, _header_offset(file.fileno()))
    for path in itertools.islice(folder.glob("packs/*"), _SAMPLED_FILES):
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            for magic in re.finditer(_MAGIC, data):
                yield data[magic.start() : magic.start() + _HEADER_BYTES]


def read_sums(
    read: Callable[[int, int], bytes | memoryview], entry: CatalogEntry, salt: int
) -> bytes:
    """The checksums of the blocks. `read` takes a length and an offset."""
    try:
        head = bytes(read(entry.size - entry.length, entry.offset if entry.pack else entry.length))
    except OSError as error:
        raise as_damage(error, "reading its header") from error
    sums = head[_HEADER_BYTES:]
    if checksum_of(sums) != entry.checksum or head != encode_head(
        entry.id, entry.length, sums, salt
    ):
        raise Damaged("its header fails its checksum")
    return sums


def verify(descriptor: int, entry: CatalogEntry, salt: int) -> None:
    """Checks what is on the disk, not what is cached, and evicts nothing. Raises Damaged."""
    with contextlib.suppress(OSError):  # some file systems have no direct I/O
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    buffer = memoryview(mmap.mmap(-1, CHUNK + 2 * _PAGE, mmap.MAP_PRIVATE))

    def read(length: int, offset: int) -> memoryview:
        skip = offset % _PAGE
        pages = buffer[: skip + length + -(skip + length) % _PAGE]
        try:
            got = os.preadv(descriptor, [pages], offset - skip)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # This disk wants another alignment, so read it through an emptied cache.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            got = os.preadv(descriptor, [pages], offset - skip)
        return pages[skip : min(skip + length, got)]

    sums = read_sums(read, entry, salt)
    for low, high in chunks(0, entry.length):
        try:
            found = sum_blocks(read(high - low, entry.start + low))
        except OSError as error:
            raise as_damage(error, f"reading at byte {low}") from error
        if found != sums[sums_size(low) : sums_size(high)]:
            raise Damaged(f"a checksum fails in bytes {low} to {high}")


def find_records(data: bytes, pack: int, base: int, salt: int) -> Iterator[CatalogEntry]:
    """The sound records in what a pack holds from offset `base`. Damage is stepped over."""
    at = data.find(_MAGIC)
    while at >= 0:
        step = 1
        if header := parse_header(data[at : at + _HEADER_BYTES], salt):
            entry = header._replace(pack=pack, offset=base + at)
            content = memoryview(data)[entry.start - base : at + entry.size]
            if checksum_of(sum_blocks(content)) == entry.checksum:
                yield entry
                step = entry.size
        at = data.find(_MAGIC, at + step)
