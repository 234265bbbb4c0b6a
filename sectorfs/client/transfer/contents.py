"""Copying one file so that it can be resumed, and takes its name only once it is verified.

The partial copy has a temporary name. A log on this host keeps a digest of each chunk as the
source gave it, and the finished copy is read back and compared with those. So a resumed copy is
checked whole, and no byte of the source crosses the network twice. Chunks of zeros are left out of
both the copy and the log, so a hole costs nothing, however long it is.
"""

import errno
import os
import re
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from sectorfs.client.transfer.sides import CopiedFile, FileInfo, Side, find
from sectorfs.errors import SectorError, quoted

CHUNK = 4 << 20
DIGEST = struct.Struct(">Q16s")  # a chunk's position, and its hash
PERMISSIONS = 0o777  # a copy has another owner, so it must not be set-user-id
PARTIAL_NAME = re.compile(rb"\.[0-9a-f]{16}\.sector-draft")


def partial_name(path: bytes) -> bytes:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{xxhash.xxh3_64_hexdigest(name)}.sector-draft".encode())


class DigestLog:
    """The digests of the chunks copied so far, kept in the user's cache folder."""

    def __init__(self, copy: "FileCopy") -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sector"
        version = copy.info.mode, copy.info.size, copy.info.mtime
        identity = type(copy.source).__name__, copy.source_path, copy.target_path, version
        self._path = cache / "copies" / xxhash.xxh3_128_hexdigest(repr(identity).encode())
        self._stored = copy.info.size > CHUNK  # a small file just starts again
        self.digests = bytearray()

    def resume(self, partial_size: int) -> int:
        """Loads the digests of an earlier try, and returns how many bytes need no copying."""
        done = 0
        if self._stored:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.touch()
            stored = self._path.read_bytes()
            for position, digest in DIGEST.iter_unpack(
                stored[: len(stored) // DIGEST.size * DIGEST.size]
            ):
                if position + CHUNK > partial_size:
                    break
                self.digests += DIGEST.pack(position, digest)
                done = position + CHUNK
            os.truncate(self._path, len(self.digests))
        return done

    def add(self, position: int, chunk: bytes) -> None:
        digest = digest_of(position, chunk)
        self.digests += digest
        if self._stored:
            with self._path.open("ab") as file:
                file.write(digest)

    def remove(self) -> None:
        if self._stored:
            self._path.unlink(missing_ok=True)


def digest_of(position: int, chunk: bytes) -> bytes:
    return DIGEST.pack(position, xxhash.xxh3_128_digest(chunk))


async def digests_of(file: CopiedFile, size: int) -> bytes:
    return b"".join([digest_of(*found) async for found in chunks_of(file, 0, size)])


async def chunks_of(file: CopiedFile, start: int, size: int) -> AsyncIterator[tuple[int, bytes]]:
    """The chunks that hold more than zeros, with their positions."""
    while start < size:
        chunk = bytes(await file.read(start, min(CHUNK, size - start)))
        if chunk != bytes(len(chunk)):
            yield start, chunk
            start += CHUNK
            continue
        try:
            start = await file.seek(start + CHUNK, hole=False) // CHUNK * CHUNK
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole follows
                return
            if error.errno != errno.EINVAL:  # a file system that cannot tell
                raise
            start += CHUNK


@dataclass(frozen=True, slots=True)
class FileCopy:
    """The copying of one regular file from one side to the other."""

    source: Side
    source_path: bytes
    target: Side
    target_path: bytes
    info: FileInfo  # of the source
    finish: Callable[[bytes], Awaitable[None]]  # sets the copy's attributes, before it is named

    async def has_equal_content(self) -> bool:
        async with (
            self.source.open(self.source_path) as original,
            self.target.open(self.target_path) as copy,
        ):
            size = self.info.size
            return await digests_of(original, size) == await digests_of(copy, size)

    async def run(self, advance: Callable[[int], object]) -> int:
        """Returns how many bytes an earlier try had copied. `advance` hears of progress."""
        partial = partial_name(self.target_path)
        log = DigestLog(self)
        earlier = await find(self.target, partial)
        usable = 0
        # A copy that was stopped just before its rename has its final mode, and may be read-only.
        if earlier and earlier.size <= self.info.size and earlier.mode & 0o600 == 0o600:
            usable = earlier.size
        resumed = log.resume(usable)
        if earlier and not resumed:
            await self.target.remove(partial)
        advance(resumed)
        try:
            intact = await self._fill(partial, log, resumed, advance)
        except OSError as error:
            if error.errno in (errno.EDQUOT, errno.ENOSPC):
                await self._account_for_draft(partial, log, error)
            raise
        unchanged = await self.source.info(self.source_path, follow=True) == self.info
        if intact and unchanged:
            await self.finish(partial)
            await self.target.rename(partial, self.target_path)
            log.remove()
            return resumed
        log.remove()
        await self.target.remove(partial)
        if not unchanged:
            raise SectorError(errno.EAGAIN, "it changed while it was being copied")
        if not resumed:
            raise SectorError(errno.EIO, "the copy did not read back as it was written")
        advance(-self.info.size)
        return await self.run(advance)

    async def _account_for_draft(self, partial: bytes, log: DigestLog, error: OSError) -> None:
        """A hidden draft must not take up scarce space unnoticed. One too short to resume goes."""
        draft = await find(self.target, partial)
        if draft and draft.size >= CHUNK and self.info.size > CHUNK:
            raise SectorError(
                error.errno or errno.EIO,
                f"{error.strerror}. The draft {quoted(partial)} stays: run the command again to "
                "resume, or remove it",
            ) from error
        log.remove()
        if draft:
            await self.target.remove(partial)

    async def _fill(
        self, partial: bytes, log: DigestLog, resumed: int, advance: Callable[[int], object]
    ) -> bool:
        size = self.info.size
        async with (
            self.source.open(self.source_path) as original,
            self.target.open(partial, write=True) as copy,
        ):
            done = resumed
            async for start, chunk in chunks_of(original, resumed, size):
                log.add(start, chunk)
                await copy.write(start, chunk)
                advance(start + len(chunk) - done)
                done = start + len(chunk)
            if done < size:
                await copy.grow(size)
                advance(size - done)
            await copy.sync()
            intact = await digests_of(copy, size) == log.digests
            named = await find(self.target, partial)
            if not named or named.ino != copy.ino:
                raise SectorError(errno.EBUSY, "another copy to the same target took its draft")
            return intact and named.size == size
