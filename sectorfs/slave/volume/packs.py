"""A pack that is being filled with small records. Concurrent writers share one flush."""

import errno
import os
import threading
from pathlib import Path

from sectorfs.base.atomic import sync_folder
from sectorfs.protocol.blocks import write_at

PACK_BYTES = 16 << 20
# Flushing over blocks that are already written changes no metadata, so it skips the journal.
_ZEROED_AHEAD = 256 << 10


class OpenPack:
    """Appends records to a pack's file. Every method but `sync` needs the index's lock."""

    def __init__(self, path: Path, number: int) -> None:
        self.number = number
        self.end = 0
        self.size = 0
        self.sealed = False
        self.unlisted: set[int] = set()  # offsets of records that the catalog has yet to get
        self._file = open(str(path), "xb", buffering=0)  # noqa: SIM115
        self._flushing = threading.Lock()
        self._synced = 0
        self._failure: OSError | None = None
        sync_folder(path.parent)

    @property
    def indexed(self) -> int:
        return min(self.unlisted, default=self.size if self.sealed else self.end)

    def append(self, record: bytes) -> int:
        offset, end = self.end, self.end + len(record)
        if end > self.size:
            record += bytes(_ZEROED_AHEAD - end % _ZEROED_AHEAD if len(record) < 64 << 10 else 0)
        try:
            write_at(self._file.fileno(), record, offset)
        except OSError:
            self.sealed = True
            raise
        self.size, self.end = max(self.size, offset + len(record)), end
        self.unlisted.add(offset)
        self.sealed = end >= PACK_BYTES
        return offset

    def sync(self, offset: int) -> None:
        """Returns once the record at `offset`, and all before it, are on the disk."""
        with self._flushing:
            if self._synced <= offset and not self._failure:
                end = self.end
                try:
                    os.fdatasync(self._file.fileno())
                    # Not by stat: Linux would then stamp, and flush, the inode for the next write.
                    if not os.access(self._file.name, os.F_OK):
                        raise OSError(errno.ENOENT, f"{self._file.name} has been removed")
                    self._synced = end
                except OSError as error:
                    # The kernel reports a failed flush once, so a second try would prove nothing.
                    self._failure, self.sealed = error, True
            if self._synced <= offset and self._failure:
                raise OSError(*self._failure.args)

    def close(self) -> None:
        self._file.close()
