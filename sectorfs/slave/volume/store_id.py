"""The file that records which store a slave has, and on which disk.

It lies beside the slave's credentials, so it remains when the disk is not mounted. That tells a
vanished store from a new slave.
"""

import errno
import os
from pathlib import Path

from sectorfs.base.atomic import write_atomically
from sectorfs.errors import SectorError


class StoreIdFile:
    """Reads and writes that file: the store's id on one line, and the mount point on the next."""

    def __init__(self, credentials: Path, disk: str = "") -> None:
        self._path = credentials / (f"store-id.{disk}" if disk else "store-id")

    def exists(self) -> bool:
        return self._path.exists()

    def is_first_of_several(self) -> bool:
        """Whether the host has further disks, whose files have this one's name and a suffix."""
        return self._path.name == "store-id" and any(self._path.parent.glob("store-id.*"))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def names(self, store_id: bytes) -> bool:
        return self._read()[0] == store_id.hex().encode()

    def record(self, store_id: bytes, folder: Path) -> None:
        lines = store_id.hex().encode(), bytes(_mount_point(folder))
        if self._read() != lines:
            write_atomically(self._path, b"%s\n%s\n" % lines, 0o600)

    def check_new_disk(self, folder: Path) -> None:
        """Refuses to make a new store if the old one's disk seems merely not to be mounted."""
        before, now = Path(os.fsdecode(self._read()[1])), _mount_point(folder)
        if now in before.parents:
            raise SectorError(
                errno.ESTALE,
                f"the last store was on a disk of its own at {before}, but {folder} is now on the "
                f"disk at {now}: mount the new disk, or to store data there after all, remove "
                f"{self._path}",
            )

    def _read(self) -> tuple[bytes, bytes]:
        content = self._path.read_bytes() if self.exists() else b""
        store_id, _, mount_point = content.removesuffix(b"\n").partition(b"\n")
        return store_id, mount_point


def _mount_point(folder: Path) -> Path:
    folder = folder.resolve()
    return next(step for step in (folder, *folder.parents) if os.path.ismount(step))
