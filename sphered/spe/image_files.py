"""Laying an image out on a node's disk. These functions block, so they run in threads.

Each distinct file of a user is stored once, in a folder of `contents`, and images hold hard links
to it. So a new version of an image needs only the files that no other image has. All of it belongs
to the host, and sandboxes see it read-only.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sectorfs.errors import quoted
from sphered.model.view import ImageEntry
from sphered.runner.folders import remove_tree
from sphered.runner.task_io import Failed


class MissingFile(NamedTuple):
    start: int  # in the pinned image
    entry: ImageEntry


class ImageFiles:
    """One image's folder, and the names of its files among the user's contents."""

    def __init__(self, top: Path, contents: Path) -> None:
        self.top = top
        self._top = bytes(top) + b"/"
        self._contents = bytes(contents) + b"/"
        self._names = b""  # joined by slashes, since a list would take several times the memory

    def lay_out(self, entries: list[ImageEntry], start: int) -> list[MissingFile]:
        """Makes all but the files that must be fetched. `start` is where the first one's are."""
        files = (entry for entry in entries if stat.S_ISREG(entry.mode))
        self._names = b"/".join(map(_content_name, files))
        os.makedirs(self._contents, 0o700, exist_ok=True)
        _make_folder(self._top)
        folders, missing = {b""}, []
        for entry in entries:
            above, _, name = entry.path.rpartition(b"/")
            # Its folder must be a real one, or a symlink could lead the host out of the image.
            if above not in folders or name in (b"", b".", b"..") or entry.path[:1] == b"/":
                raise Failed(f"{quoted(entry.path)} cannot stand in a job's view of Sector")
            path = self._top + entry.path
            if stat.S_ISDIR(entry.mode):
                _make_folder(path)
                folders.add(entry.path)
            elif stat.S_ISLNK(entry.mode):
                os.symlink(entry.target, path)
            else:
                try:
                    os.link(self._contents + _content_name(entry), path)
                except OSError:  # there is none, or it has all the links that it may have
                    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
                    missing.append(MissingFile(start, entry))
            start += entry.size
        return missing

    def fill(self, files: Iterable[MissingFile], start: int, data: memoryview) -> None:
        """Writes the files' shares of the bytes from `start` on. A file's shares come in order."""
        for first, entry in files:
            path, share = self._top + entry.path, data[max(first - start, 0) :]
            written = max(start - first, 0)
            with open(path, "ab") as file:
                written += file.write(share[: entry.size - written])
            if written == entry.size:
                os.chmod(path, _mode_of(entry))
                os.utime(path, ns=(entry.mtime, entry.mtime))  # Python checks its .pyc by it
                with contextlib.suppress(FileExistsError):
                    os.link(path, self._contents + _content_name(entry))

    def remove(self) -> None:
        remove_tree(self.top)
        for name in filter(None, self._names.split(b"/")):
            with contextlib.suppress(FileNotFoundError):
                if os.stat(self._contents + name).st_nlink == 1:
                    os.unlink(self._contents + name)


def _mode_of(entry: ImageEntry) -> int:
    """The submitter's right to read it has been checked, and no other user can reach this copy."""
    return 0o555 if entry.mode & 0o111 else 0o444


def _content_name(entry: ImageEntry) -> bytes:
    return b"%x.%x.%x.%x.%o" % (entry.ino, entry.version, entry.size, entry.mtime, _mode_of(entry))


def _make_folder(path: bytes) -> None:
    os.mkdir(path)
    os.chmod(path, 0o755)  # whatever the host's umask
