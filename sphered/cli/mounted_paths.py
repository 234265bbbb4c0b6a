"""Sector's tree as `sphere try` sees it."""

import errno
import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from sectorfs.errors import SectorError
from sectorfs.protocol.namespace import ROOT_INO, Attr, Entry
from sectorfs.protocol.trees import TreeEntry
from sphered.cli.indexing import file_state, xattr_of
from sphered.jobs.input_indexes import with_index_checked
from sphered.jobs.matching import JobPaths, Match


class Mounted(JobPaths):
    """Finds files by sphered's own rules, but through a mount, so it needs no credentials."""

    def __init__(self, mount: Path, origin: bytes) -> None:
        self.mount = mount
        self._origin = origin
        self.mounts = [bytes(mount)]
        self._paths = {ROOT_INO: bytes(mount)}

    async def stat(self, path: bytes | str, *, follow: bool = True, start: int = ROOT_INO) -> Attr:
        return self._attr(bytes(self.mount / os.fsdecode(path)), follow)

    async def entries(self, folder: int) -> AsyncIterator[Entry]:
        try:
            names = os.listdir(self._paths[folder])
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error
        for name in names:
            yield Entry(name, 0, self._attr(os.path.join(self._paths[folder], name), False))

    async def list_entries(self, folders: list[int], name: bytes = b"") -> list[TreeEntry]:
        try:
            return [
                self._tree_entry(folder, each)
                for folder in folders
                for each in ([name] if name else sorted(os.listdir(self._paths[folder])))
                if not name or os.path.lexists(os.path.join(self._paths[folder], name))
            ]
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error

    def _tree_entry(self, folder: int, name: bytes) -> TreeEntry:
        attr = self._attr(path := os.path.join(self._paths[folder], name), False)
        target = os.readlink(path) if stat.S_ISLNK(attr.mode) else b""
        rights = os.R_OK | os.X_OK if stat.S_ISDIR(attr.mode) else os.R_OK
        may = os.access(path, rights)
        return TreeEntry(folder, name, attr.ino, attr.mode, attr.size, attr.mtime, 0, target, may)

    async def read(
        self, ino: int, start: int = 0, end: int | None = None, *, what: str = ""
    ) -> bytes:
        try:
            with open(self._paths[ino], "rb") as file:
                file.seek(start)
                return file.read(-1 if end is None else end - start)
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error

    async def xattr(self, file: Attr, name: bytes) -> bytes:
        return xattr_of(self._paths[file.ino], name)

    async def check_index(self, file: Match) -> Match:
        """As sphered does. That takes the files' versions, which stat does not give."""
        if not file.idx:
            return file
        attr, index = (
            msgspec.structs.replace(each, version=file_state(self._paths[each.ino]).version)
            for each in (file.attr, file.idx)
        )
        return await with_index_checked(self, file._replace(attr=attr, idx=index))

    def _attr(self, path: bytes, follow: bool) -> Attr:
        try:
            found = os.stat(path, follow_symlinks=follow)
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error
        self._paths[found.st_ino] = path
        size, mtime = found.st_size, found.st_mtime_ns
        return Attr(found.st_ino, found.st_mode, 1, 0, 0, 0, size, 0, 0, mtime, 0, 0)
