"""Whole paths and whole files, as one user sees them."""

import errno
import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path

from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.extents import MAX_EXTENT, NewExtent, Place, Slice
from sectorfs.protocol.files import Assemble, Close, GetLayout, Open
from sectorfs.protocol.namespace import ROOT_INO, Attr, Entry, ListFolder, MakeNode, Resolve
from sectorfs.protocol.sessions import Caller


def local_caller() -> Caller:
    return Caller(os.geteuid(), os.getegid(), tuple(os.getgroups()), local_umask())


def local_umask() -> int:
    # os.umask can only read it by changing it, under other threads' feet.
    return int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8)


class Paths:
    """Paths are relative to Sector's root, with or without a leading slash.

    An absolute symlink is followed below `mount_points`: by default, the client's configured mount.
    """

    def __init__(
        self, client: Client, caller: Caller | None = None, mount_points: tuple[bytes, ...] = ()
    ) -> None:
        mount = client.config.mount
        self.client = client
        self.caller = caller or local_caller()
        self._mount_points = mount_points or ((os.fsencode(mount),) if mount else ())

    async def stat(self, path: bytes | str, *, follow: bool = True, start: int = ROOT_INO) -> Attr:
        request = Resolve(self.caller, os.fsencode(path), follow, start, self._mount_points)
        try:
            return await self.client.call(request)
        except SectorError as error:
            error.strerror = f"{quoted(path)}: {error}"
            raise

    async def entries(self, folder: int) -> AsyncIterator[Entry]:
        after = 0
        while True:
            listing = await self.client.call(ListFolder(self.caller, folder, after))
            for entry in listing.entries:
                yield entry
            if not listing.more:
                return
            after = listing.entries[-1].cookie

    async def make_folders(self, path: bytes | str, mode: int = 0o755) -> Attr:
        """As `mkdir -p` does."""
        path = os.fsencode(path).rstrip(b"/")
        try:
            found = await self.stat(path or b"/")
        except SectorError as error:
            if error.errno != errno.ENOENT:
                raise
            above, name = os.path.split(path)
            parent = await self.make_folders(above, mode)
            try:
                return await self.client.call(
                    MakeNode(self.caller, parent.ino, name, stat.S_IFDIR | mode)
                )
            except SectorError as refusal:
                if refusal.errno != errno.EEXIST:
                    refusal.strerror = f"cannot make the folder {quoted(path)}: {refusal}"
                    raise
            found = await self.stat(path)
        if not stat.S_ISDIR(found.mode):
            raise SectorError(errno.ENOTDIR, f"{quoted(path)} is not a folder")
        return found

    async def read(self, ino: int, start: int = 0, end: int | None = None) -> bytes:
        """Bytes `start` to `end` of a file, or as many of them as it has."""
        opened = await self.client.call(Open(self.caller, ino))
        try:
            end = opened.attr.size if end is None else min(end, opened.attr.size)
            layout = opened.layout
            parts = []
            while start < end:
                if layout is None or not layout.start <= start < layout.end:
                    layout = (await self.client.call(GetLayout(opened.handle, start, end))).layout
                stop = min(end, layout.end)
                if stop <= start:  # truncated meanwhile
                    break
                parts.append(await self.client.extents.read(layout, start, stop))
                start = stop
            return b"".join(parts)
        finally:
            await self.client.call(Close(opened.handle))

    async def write(
        self, folder: int, name: bytes, data: bytes, *, mode: int = 0o644, replace: bool = False
    ) -> Attr:
        """Makes a file that appears whole or not at all."""
        extents: list[NewExtent] = []
        slices = []
        held = await self.client.grants.acquire()
        committed = False
        try:
            for position in range(0, len(data), MAX_EXTENT):
                placement = await self.client.call(Place(self.caller, folder))
                piece = memoryview(data)[position : position + MAX_EXTENT]
                extent = await self.client.extents.write(piece, placement, await held.signed())
                extents.append(extent)
                slices.append(Slice(position, extent.length, extent.id, 0))
            file = Assemble(
                self.caller, folder, name, mode, len(data), slices, extents, replace=replace
            )
            attr = await self.client.call(file)
            committed = True
            return attr
        finally:
            held.release(wasted=not committed)
