"""An extent's checksums: one xxh3 for each block, and one over those for the whole."""

import errno
import os
from collections.abc import Iterator

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from sectorfs.base import linux
from sectorfs.errors import SectorError

BLOCK = 16 << 10
SUM_BYTES = 8
CHUNK = 32 * BLOCK  # handled at a time, so that it is still in the CPU's cache for the next step


class Damaged(SectorError):
    def __init__(self, why: str) -> None:
        super().__init__(errno.EBADMSG, f"the copy is damaged: {why}")


def as_damage(error: OSError, doing: str) -> OSError:
    """What to raise for a failed call on a copy. Some errors say nothing about its bytes."""
    if error.errno in (errno.EAGAIN, errno.EINVAL, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        return SectorError(errno.EAGAIN, f"{doing} failed: {error.strerror}")
    return Damaged(f"{doing}: {error.strerror}")


def append_checksum(content: bytes) -> bytes:
    """For small values that are stored whole, outside any extent."""
    return content + xxh3_64_digest(content)


def strip_checksum(stored: bytes) -> bytes | None:
    """Undoes `append_checksum`. Returns None if the checksum does not match."""
    content = stored[:-SUM_BYTES]
    return content if stored[-SUM_BYTES:] == xxh3_64_digest(content) else None


def sums_size(length: int) -> int:
    return -(-length // BLOCK) * SUM_BYTES


def sum_blocks(data: memoryview) -> bytes:
    return b"".join([xxh3_64_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)])


def checksum_of(sums: bytes | bytearray) -> int:
    return xxh3_64_intdigest(sums)


def chunks(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Cuts a range at every multiple of CHUNK."""
    while start < end:
        stop = min(end, start - start % CHUNK + CHUNK)
        yield start, stop
        start = stop


class ExtentFile:
    """An extent's bytes behind a descriptor, which closes when the last reader lets go."""

    def __init__(self, descriptor: int, start: int, length: int, sums: bytes) -> None:
        self.descriptor = descriptor
        self.start = start
        self.length = length
        self.sums = sums

    def __del__(self) -> None:
        os.close(self.descriptor)

    def read_into(self, offset: int, target: memoryview, *, nowait: bool = False) -> None:
        """Raises Damaged, or with `nowait`, BlockingIOError rather than wait for the disk."""
        end = offset + len(target)
        if end > self.length:
            raise SectorError(errno.EINVAL, f"the extent ends at {self.length}, before {end}")
        for low, high in chunks(offset, end):
            part = target[low - offset : high - offset]
            if low % BLOCK or (high % BLOCK and high < self.length):
                self._read_ragged(low, part, nowait)
            else:
                self._read_blocks(low, [part], nowait)

    def prefetch(self, offset: int, length: int) -> None:
        first, end = offset - offset % BLOCK, offset + length
        size = end + -end % BLOCK - first
        os.posix_fadvise(self.descriptor, self.start + first, size, os.POSIX_FADV_WILLNEED)

    def _read_ragged(self, offset: int, target: memoryview, nowait: bool) -> None:
        """Only the blocks at its ends, which must be read whole, are copied twice."""
        end = offset + len(target)
        first, last = offset - offset % BLOCK, min(self.length, end + -end % BLOCK)
        low = min(offset + -offset % BLOCK, last)
        high = max(low, end - end % BLOCK)
        before, after = memoryview(bytearray(low - first)), memoryview(bytearray(last - high))
        self._read_blocks(first, [before, target[low - offset : high - offset], after], nowait)
        target[: low - offset] = before[offset - first : end - first]
        target[high - offset :] = after[: max(0, end - high)]

    def _read_blocks(self, offset: int, runs: list[memoryview], nowait: bool) -> None:
        read = linux.preadv_nowait if nowait else os.preadv
        try:
            got = read(self.descriptor, runs, self.start + offset)
        except OSError as error:
            if nowait:
                raise BlockingIOError from error
            raise as_damage(error, f"reading at byte {offset}") from error
        if got < sum(map(len, runs)):
            raise BlockingIOError if nowait else Damaged(f"it is cut short at byte {offset + got}")
        found = b"".join(map(sum_blocks, filter(len, runs)))
        if not self.sums.startswith(found, sums_size(offset)):
            raise Damaged(f"a checksum fails in bytes {offset} to {offset + got}")


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written
