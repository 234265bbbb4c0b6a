"""The base class of the virtual files and folders."""

import errno
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from sectorfs.client.files.file import File
from sectorfs.client.files.files import Files
from sectorfs.client.files.layout_cache import Data
from sectorfs.errors import SectorError
from sectorfs.protocol.namespace import FIRST_VIRTUAL_INO, Attr
from sectorfs.protocol.sessions import Caller

FOLDER_MODE = stat.S_IFDIR | 0o555


class OpenView(NamedTuple):
    """A virtual file that is open for reading."""

    read: Callable[[int, int], Awaitable[Data]]
    file: File | None = None  # to be closed afterwards

    @classmethod
    def of_text(cls, text: bytes) -> "OpenView":
        async def read(position: int, size: int) -> bytes:
            return text[position : position + size]

        return cls(read)


class ViewEntry(NamedTuple):
    """A name in a virtual folder."""

    name: bytes
    view: "View"
    attr: Attr


@dataclass(frozen=True)
class View:
    """A virtual file or folder, whose inode number is a hash of its fields. The base class behaves
    as an empty folder."""

    @property
    def ino(self) -> int:
        return FIRST_VIRTUAL_INO | xxhash.xxh3_64_intdigest(repr(self).encode()) >> 2

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self.plain_attr(FOLDER_MODE)

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        yield []

    async def child(self, files: Files, caller: Caller, name: bytes) -> ViewEntry:
        found = None
        async for page in self.pages(files, caller):
            found = next((child for child in page if child.name == name), found)
        if found is None:
            raise SectorError(errno.ENOENT)
        return found

    async def open(self, files: Files, caller: Caller) -> OpenView:
        raise SectorError(errno.EISDIR)

    async def remove(self, files: Files, caller: Caller, name: bytes) -> None:
        raise SectorError(errno.EROFS)

    def plain_attr(self, mode: int, size: int = 0) -> Attr:
        now = time.time_ns()
        return Attr(self.ino, mode, 1, 0, 0, 0, size, 0, now, now, now, 0)
