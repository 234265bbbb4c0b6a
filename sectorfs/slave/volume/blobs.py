"""Named blobs, each a file that ends in its checksum. Every method blocks."""

import errno
import os
import re
from pathlib import Path

from xxhash import xxh3_64_digest

from sectorfs.base.config import sync_folder, write_atomically
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.blocks import SUM_BYTES, Damaged

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._make_folder()
        for incoming in folder.glob(".*"):
            incoming.unlink()

    def put(self, name: str, content: bytes) -> None:
        if not self._folder.exists():  # removed by hand; the master sends the backup again
            self._make_folder()
        write_atomically(self._path(name), content + xxh3_64_digest(content), 0o600)

    def get(self, name: str) -> bytes:
        try:
            stored = self._path(name).read_bytes()
        except FileNotFoundError:
            raise SectorError(errno.ENOENT, f"it holds no blob {quoted(name)}") from None
        except OSError as error:
            raise Damaged(f"the blob {quoted(name)} cannot be read: {error.strerror}") from error
        content = stored[:-SUM_BYTES]
        if stored[-SUM_BYTES:] != xxh3_64_digest(content):
            raise Damaged(f"the blob {quoted(name)} fails its checksum")
        return content

    def names(self) -> list[str]:
        try:
            return sorted(filter(_NAME.fullmatch, os.listdir(self._folder)))
        except FileNotFoundError:
            return []

    def delete(self, names: list[str]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def _make_folder(self) -> None:
        self._folder.mkdir(exist_ok=True)
        sync_folder(self._folder.parent)

    def _path(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise SectorError(errno.EINVAL, f"{quoted(name[:200])} cannot be a blob's name")
        return self._folder / name
