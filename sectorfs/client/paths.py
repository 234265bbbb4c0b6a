"""The path API: names, attributes and whole files, as one user sees them.

`sector put` and `sector get`, fsspec and sphered all use it. `Client.call` repeats a request until
the master answers, and reads and writes here are retried while slaves fail.
"""

import errno
import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from sectorfs.client.session.client import Client
from sectorfs.client.session.upload import Upload
from sectorfs.dataplane.layouts import read_by_layout
from sectorfs.dataplane.retry import RetryPolicy, is_transient, retrying
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.extents import Layout, Place
from sectorfs.protocol.files import Assemble, Close, GetLayout, Open
from sectorfs.protocol.namespace import (
    RENAME_NOREPLACE,
    ROOT_INO,
    Attr,
    Entry,
    GetXattr,
    ListFolder,
    ListXattrs,
    MakeNode,
    ReadLink,
    Remove,
    Rename,
    Resolve,
    SetXattr,
)
from sectorfs.protocol.sessions import Caller


class NameInFolder(NamedTuple):
    """A path whose folder has been looked up already. The name need not exist."""

    folder: int
    name: bytes


Target = bytes | str | NameInFolder


def local_caller() -> Caller:
    return Caller(os.geteuid(), os.getegid(), tuple(os.getgroups()), local_umask())


def local_umask() -> int:
    # os.umask can only read it by changing it, under other threads' feet.
    return int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8)


class Paths:
    """Sector's tree, by path, with the rights of one caller.

    Paths are relative to Sector's root, with or without a leading slash. An absolute symlink is
    followed if it points below `mount_points`, which default to the client's configured mount.
    `retry` says how long to wait for slaves, and defaults to the client's deadline.
    """

    def __init__(
        self,
        client: Client,
        caller: Caller | None = None,
        mount_points: tuple[bytes, ...] = (),
        *,
        retry: RetryPolicy | None = None,
    ) -> None:
        mount = client.config.mount
        self.client = client
        self.caller = caller or local_caller()
        self._mount_points = mount_points or ((os.fsencode(mount),) if mount else ())
        self._retry = retry or RetryPolicy(client.config.deadline, applies_to=is_transient)

    async def stat(self, path: bytes | str, *, follow: bool = True, start: int = ROOT_INO) -> Attr:
        request = Resolve(self.caller, os.fsencode(path), follow, start, self._mount_points)
        try:
            return await self.client.call(request)
        except SectorError as error:
            error.strerror = f"{quoted(path)}: {error}"
            raise

    async def find(self, path: bytes, *, follow: bool = True, start: int = ROOT_INO) -> Attr | None:
        """Like `stat`, but returns None if there is no such file."""
        try:
            return await self.stat(path, follow=follow, start=start)
        except SectorError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
                return None
            raise

    async def locate(self, target: Target) -> NameInFolder:
        """Looks up the folder that holds a path."""
        if isinstance(target, NameInFolder):
            return target
        folder, name = os.path.split(os.fsencode(target))
        return NameInFolder((await self.stat(folder or b"/")).ino, name)

    async def entries(self, folder: int) -> AsyncIterator[Entry]:
        after = 0
        while True:
            listing = await self.client.call(ListFolder(self.caller, folder, after))
            for entry in listing.entries:
                yield entry
            if not listing.more:
                return
            after = listing.entries[-1].cookie

    async def make_folder(self, target: Target, mode: int, umask: int = 0) -> Attr:
        folder, name = await self.locate(target)
        request = MakeNode(self.caller, folder, name, stat.S_IFDIR | mode, umask=umask)
        return await self.client.call(request)

    async def make_folders(self, path: bytes | str, mode: int = 0o755, umask: int = 0) -> Attr:
        """As `mkdir -p` does. Here and elsewhere, a default ACL takes the place of `umask`."""
        path = os.fsencode(path).rstrip(b"/")
        try:
            found = await self.stat(path or b"/")
        except SectorError as error:
            if error.errno != errno.ENOENT:
                raise
            above, name = os.path.split(path)
            parent = await self.make_folders(above, mode, umask)
            try:
                return await self.make_folder(NameInFolder(parent.ino, name), mode, umask)
            except SectorError as refusal:
                if refusal.errno != errno.EEXIST:
                    refusal.strerror = f"cannot make the folder {quoted(path)}: {refusal}"
                    raise
            found = await self.stat(path)
        if not stat.S_ISDIR(found.mode):
            raise SectorError(errno.ENOTDIR, f"{quoted(path)} is not a folder")
        return found

    async def make_symlink(self, target: Target, points_to: bytes) -> None:
        folder, name = await self.locate(target)
        await self.client.call(
            MakeNode(self.caller, folder, name, stat.S_IFLNK | 0o777, target=points_to)
        )

    async def read_symlink(self, path: bytes | str) -> bytes:
        link = await self.stat(path, follow=False)
        return await self.client.call(ReadLink(self.caller, link.ino))

    async def remove(self, target: Target, *, folder: bool = False) -> None:
        """Removes a file, or with `folder` an empty folder."""
        await self.client.call(Remove(self.caller, *await self.locate(target), folder=folder))

    async def rename(self, old: Target, new: Target, *, replace: bool = True) -> None:
        old, new = await self.locate(old), await self.locate(new)
        await self.client.call(Rename(self.caller, *old, *new, 0 if replace else RENAME_NOREPLACE))

    async def get_xattr(self, ino: int, name: bytes) -> bytes:
        return await self.client.call(GetXattr(self.caller, ino, name))

    async def set_xattr(self, ino: int, name: bytes, value: bytes) -> None:
        await self.client.call(SetXattr(self.caller, ino, name, value))

    async def xattrs(self, ino: int) -> dict[bytes, bytes]:
        names = await self.client.call(ListXattrs(self.caller, ino))
        return {name: await self.get_xattr(ino, name) for name in names}

    async def read(
        self, ino: int, start: int = 0, end: int | None = None, *, what: str = "reading a file"
    ) -> bytes:
        """Bytes `start` to `end` of a file, or as many of them as it has.

        `what` names the operation in the error, if the retry policy explains why it gave up.
        """
        opened = await self.client.call(Open(self.caller, ino))
        stop = opened.attr.size if end is None else min(end, opened.attr.size)

        async def layout_at(position: int, failure: SectorError | None) -> Layout | None:
            layout = opened.layout
            if failure or layout is None or not layout.start <= position < layout.end:
                layout = (await self.client.call(GetLayout(opened.handle, position, stop))).layout
            return layout if position < layout.end else None  # it may have been truncated

        try:
            fetch = self.client.extents.read
            return b"".join(await read_by_layout(start, stop, layout_at, fetch, self._retry, what))
        finally:
            await self.client.call(Close(opened.handle))

    async def write(
        self,
        folder: int,
        name: bytes,
        data: bytes,
        *,
        mode: int = 0o644,
        umask: int = 0,
        replace: bool = False,
        what: str = "",
    ) -> Attr:
        """Makes a file that appears whole or not at all. `what` is as for `read`."""

        async def write_once() -> Attr:
            with Upload(self.client) as upload:
                await upload.add_all(data, Place(self.caller, folder))
                content = len(data), upload.slices(), upload.extents
                file = Assemble(
                    self.caller, folder, name, mode, *content, replace=replace, umask=umask
                )
                return await self.client.call(file)

        return await retrying(self._retry, write_once, what or f"writing {quoted(name)}")
