"""Named blobs, each a file that ends in its checksum. Every method blocks."""

import errno
import os
import re
from pathlib import Path

from sectorfs.base.atomic import write_atomically
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.blocks import Damaged, append_checksum, strip_checksum

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class BlobStore:
    """The blobs in a store's folder. `ExtentStore` makes `folder`, and clears up in it."""

    def __init__(self, store_folder: Path) -> None:
        self.folder = store_folder / "blobs"

    def put(self, name: str, content: bytes) -> None:
        write_atomically(self._path(name), append_checksum(content), 0o600)

    def get(self, name: str) -> bytes:
        try:
            stored = self._path(name).read_bytes()
        except FileNotFoundError:
            raise SectorError(errno.ENOENT, f"it holds no blob {quoted(name)}") from None
        except OSError as error:
            raise Damaged(f"the blob {quoted(name)} cannot be read: {error.strerror}") from error
        if (content := strip_checksum(stored)) is None:
            raise Damaged(f"the blob {quoted(name)} fails its checksum")
        return content

    def names(self) -> list[str]:
        try:
            return sorted(filter(_NAME.fullmatch, os.listdir(self.folder)))
        except FileNotFoundError:
            return []

    def delete(self, names: list[str]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise SectorError(errno.EINVAL, f"{quoted(name[:200])} cannot be a blob's name")
        return self.folder / name


class OfflineBlobs:
    """Reads a slave's blobs for a restore, straight from its disk, so it need not be running."""

    def __init__(self, store_folder: Path) -> None:
        self._blobs = BlobStore(store_folder)

    async def names(self) -> list[str]:
        return os.listdir(self._blobs.folder)  # raises for a wrong path, which the user should see

    async def get(self, name: str) -> bytes:
        return self._blobs.get(name)
