"""A local disk and Sector, behind the one interface that a copy needs of either end."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

import trio

from sectorfs.auth.acls import split_value
from sectorfs.base import linux
from sectorfs.client.files.file import File
from sectorfs.client.files.files import Files
from sectorfs.client.files.layout_cache import Data
from sectorfs.client.paths import NameInFolder, Paths
from sectorfs.protocol.bulk import MAX_BULK_SIZE
from sectorfs.protocol.files import Create, Open
from sectorfs.protocol.namespace import (
    ACL_XATTR,
    DEFAULT_ACL_XATTR,
    SELINUX_XATTR,
    Attr,
    Link,
    ListXattrs,
    MakeNode,
    SetAttr,
    SetXattr,
)

_KEPT = (b"user.", b"trusted.", b"security.", ACL_XATTR, DEFAULT_ACL_XATTR)
# A host's security modules give these to each of its files, and they mean nothing elsewhere.
_HOST_LABELS = (SELINUX_XATTR, b"security.SMACK64", b"security.ima", b"security.evm")


@dataclass(frozen=True, slots=True)
class FileInfo:
    """What a copy needs of a file's attributes. Two are equal if the file seems unchanged."""

    mode: int
    size: int
    mtime: int
    ino: int = field(compare=False, repr=False)  # some disks keep it only while the file is open
    ctime: int = field(compare=False, repr=False)
    uid: int = field(compare=False, repr=False)
    gid: int = field(compare=False, repr=False)
    nlink: int = field(compare=False, repr=False)
    rdev: int = field(compare=False, repr=False)
    device: int = field(compare=False, repr=False, default=0)  # of the local disk that has it
    acl: bytes = field(compare=False, repr=False, default=b"")  # as in Attr
    flags: int = field(compare=False, repr=False, default=0)  # likewise, and 0 on a local disk

    @classmethod
    def of(cls, found: Attr) -> "FileInfo":
        rest = found.uid, found.gid, found.nlink, found.rdev, 0, found.acl, found.flags
        return cls(found.mode, found.size, found.mtime, found.ino, found.ctime, *rest)

    @classmethod
    def of_local(cls, path: bytes, *, follow: bool) -> "FileInfo":
        found, acl = os.stat(path, follow_symlinks=follow), b""
        try:
            acl = split_value(os.getxattr(path, ACL_XATTR, follow_symlinks=follow))[1]
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
                raise
        first = found.st_mode, found.st_size, found.st_mtime_ns, found.st_ino, found.st_ctime_ns
        return cls(
            *first, found.st_uid, found.st_gid, found.st_nlink, found.st_rdev, found.st_dev, acl
        )


class CopiedFile(Protocol):
    """An open file on either side: a `LocalFile`, or the client's `File`."""

    ino: int

    async def read(self, position: int, size: int) -> Data: ...
    async def seek(self, position: int, *, hole: bool) -> int: ...
    async def write(self, position: int, data: bytes) -> object: ...
    async def grow(self, size: int) -> None: ...
    async def sync(self) -> None: ...


class LocalFile:
    def __init__(self, descriptor: int) -> None:
        self.ino = os.fstat(descriptor).st_ino
        self._descriptor = descriptor

    async def read(self, position: int, size: int) -> Data:
        return await trio.to_thread.run_sync(os.pread, self._descriptor, size, position)

    async def seek(self, position: int, *, hole: bool) -> int:
        whence = linux.SEEK_HOLE if hole else linux.SEEK_DATA
        return await trio.to_thread.run_sync(os.lseek, self._descriptor, position, whence)

    async def write(self, position: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            done = await trio.to_thread.run_sync(os.pwrite, self._descriptor, rest, position)
            rest, position = rest[done:], position + done

    async def grow(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    async def sync(self) -> None:
        await trio.to_thread.run_sync(os.fsync, self._descriptor)


class LocalSide:
    """The local disk, as the source or the target of a copy."""

    async def info(self, path: bytes, *, follow: bool = False) -> FileInfo:
        return FileInfo.of_local(path, follow=follow)

    async def children(self, folder: bytes) -> dict[bytes, FileInfo]:
        with os.scandir(folder) as entries:
            return {each.name: FileInfo.of_local(each.path, follow=False) for each in entries}

    def prefetch(self, files: list[FileInfo]) -> None:
        """Opening a local file takes no round trip."""

    async def make_folders(self, path: bytes, mode: int) -> None:
        os.makedirs(path, mode, exist_ok=True)

    async def read_link(self, path: bytes) -> bytes:
        return os.readlink(path)

    async def make_link(self, path: bytes, target: bytes) -> None:
        os.symlink(target, path)

    async def remove(self, path: bytes) -> None:
        os.unlink(path)

    async def rename(self, path: bytes, new_path: bytes) -> None:
        os.replace(path, new_path)

    async def set_mode_and_time(self, path: bytes, mode: int, mtime: int) -> None:
        os.chmod(path, mode)
        os.utime(path, ns=(mtime, mtime))

    async def set_link_time(self, path: bytes, mtime: int) -> None:
        os.utime(path, ns=(mtime, mtime), follow_symlinks=False)

    async def set_owner(self, path: bytes, uid: int, gid: int, *, follow: bool) -> None:
        os.chown(path, uid, gid, follow_symlinks=follow)

    async def make_hard_link(self, path: bytes, original: bytes) -> None:
        os.link(original, path, follow_symlinks=False)

    async def make_special(self, path: bytes, mode: int, rdev: int) -> None:
        os.mknod(path, mode, rdev)

    async def xattrs(self, path: bytes, info: FileInfo) -> dict[bytes, bytes]:
        try:
            names = map(os.fsencode, os.listxattr(path))
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return {}
        kept = [
            name for name in names if name.startswith(_KEPT) and not name.startswith(_HOST_LABELS)
        ]
        return {name: os.getxattr(path, name) for name in kept}

    async def set_xattr(self, path: bytes, name: bytes, value: bytes | None) -> None:
        if value is None:
            os.removexattr(path, name)
        else:
            os.setxattr(path, name, value)

    async def sync_folder(self, path: bytes) -> None:
        try:
            async with self.open(path) as folder:
                await folder.sync()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EINVAL):  # a drop box, or a disk that cannot
                raise

    @contextlib.asynccontextmanager
    async def open(self, path: bytes, *, write: bool = False) -> AsyncIterator[CopiedFile]:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW if write else os.O_RDONLY
        descriptor = os.open(path, flags, 0o600)
        try:
            yield LocalFile(descriptor)
        finally:
            os.close(descriptor)


class SectorSide:
    """Sector, as the source or the target of a copy."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._paths = Paths(files.client)
        self._caller = self._paths.caller
        self._folders: dict[bytes, int] = {}  # spares each file a round trip to a distant master

    async def info(self, path: bytes, *, follow: bool = False) -> FileInfo:
        return FileInfo.of(await self._paths.stat(path, follow=follow))

    async def children(self, folder: bytes) -> dict[bytes, FileInfo]:
        entries = self._paths.entries(await self._folder(folder))
        return {each.name: FileInfo.of(each.attr) async for each in entries}

    def prefetch(self, files: list[FileInfo]) -> None:
        """Starts to open and read the small ones together."""
        inos = {
            each.ino for each in files if stat.S_ISREG(each.mode) and each.size <= MAX_BULK_SIZE
        }
        self._files.prefetcher.start(self._caller, list(inos), inos)

    async def make_folders(self, path: bytes, mode: int) -> None:
        await self._paths.make_folders(os.path.dirname(path))
        self._folders[path] = (await self._paths.make_folders(path, mode)).ino

    async def read_link(self, path: bytes) -> bytes:
        return await self._paths.read_symlink(path)

    async def make_link(self, path: bytes, target: bytes) -> None:
        await self._paths.make_symlink(await self._entry(path), target)

    async def remove(self, path: bytes) -> None:
        await self._paths.remove(await self._entry(path))

    async def rename(self, path: bytes, new_path: bytes) -> None:
        await self._paths.rename(await self._entry(path), await self._entry(new_path))

    async def set_mode_and_time(self, path: bytes, mode: int, mtime: int) -> None:
        ino = (await self._paths.stat(path)).ino
        await self._files.set_attr(SetAttr(self._caller, ino, mode=mode, atime=mtime, mtime=mtime))

    async def set_link_time(self, path: bytes, mtime: int) -> None:
        ino = (await self._paths.stat(path, follow=False)).ino
        await self._files.set_attr(SetAttr(self._caller, ino, atime=mtime, mtime=mtime))

    async def set_owner(self, path: bytes, uid: int, gid: int, *, follow: bool) -> None:
        ino = (await self._paths.stat(path, follow=follow)).ino
        await self._files.set_attr(SetAttr(self._caller, ino, uid=uid, gid=gid))

    async def make_hard_link(self, path: bytes, original: bytes) -> None:
        ino = (await self._paths.stat(original, follow=False)).ino
        await self._files.client.call(Link(self._caller, ino, *await self._entry(path)))

    async def make_special(self, path: bytes, mode: int, rdev: int) -> None:
        await self._files.client.call(MakeNode(self._caller, *await self._entry(path), mode, rdev))

    async def xattrs(self, path: bytes, info: FileInfo) -> dict[bytes, bytes]:
        """With the policies that it sets itself, and not those that it inherits."""
        names = await self._files.client.call(ListXattrs(self._caller, info.ino, settings=True))
        return {name: await self._paths.get_xattr(info.ino, name) for name in names}

    async def set_xattr(self, path: bytes, name: bytes, value: bytes | None) -> None:
        ino = (await self._paths.stat(path)).ino
        await self._files.client.call(SetXattr(self._caller, ino, name, value))

    async def sync_folder(self, path: bytes) -> None:
        """The master answers only once a change of names is durable."""

    @contextlib.asynccontextmanager
    async def open(self, path: bytes, *, write: bool = False) -> AsyncIterator[CopiedFile]:
        if write:
            request = Create(self._caller, *await self._entry(path), 0o600, read=True)
            file = await self._files.open(request)
        else:
            file = await self._open_to_read(await self._paths.stat(path))
        async with file:
            yield file

    async def _open_to_read(self, attr: Attr) -> File:
        request = Open(self._caller, attr.ino)
        if taken := await self._files.prefetcher.take(self._caller, attr.ino):
            opened = taken[0]
            if opened.attr == attr:  # nothing tells this client of changes, so it must compare
                return self._files.adopt(request, opened)
            self._files.client.closes.add([opened.handle])
        return await self._files.open(request)

    async def _folder(self, path: bytes) -> int:
        if path not in self._folders:
            self._folders[path] = (await self._paths.stat(path)).ino
        return self._folders[path]

    async def _entry(self, path: bytes) -> NameInFolder:
        folder, name = os.path.split(path)
        return NameInFolder(await self._folder(folder), name)


Side = LocalSide | SectorSide


async def find(side: Side, path: bytes, *, follow: bool = False) -> FileInfo | None:
    try:
        return await side.info(path, follow=follow)
    except OSError as error:
        if error.errno != errno.ENOENT:
            raise
        return None
