"""System calls, as Linux carries them out on a FUSE mount.

Each names a file by its folder's inode and a name, as `openat` does. It uses the kernel's caches,
locks a folder while it uses its names, and is repeated once after ESTALE.
"""

import contextlib
import errno
import fcntl
import functools
import os
import stat
from dataclasses import dataclass
from types import SimpleNamespace

import pyfuse3
import trio

from sectorfs.mount.kernel.interface import APPENDS, DIRECT
from tests.simulation.kernel import PAGE, Stat, failure

READ_BYTES = 1 << 20
SETATTR_FIELDS = ("atime", "mtime", "ctime", "mode", "uid", "gid", "size")


@dataclass(frozen=True)
class Descriptor:
    ino: int
    fh: int
    flags: int


def system_call(method):
    """Traces the call, and repeats it after ESTALE without trusting any cached name."""

    @functools.wraps(method)
    async def call(self, *arguments):
        shown = [
            f"{len(one)} bytes" if type(one) is bytes and len(one) > 40 else one
            for one in arguments
        ]
        self._trace.note(self.name, method.__name__, *shown)
        try:
            for self._distrusts in (False, True):
                try:
                    result = await method(self, *arguments)
                    break
                except OSError as error:
                    if error.errno != errno.ESTALE or self._distrusts:
                        raise
        except OSError as error:
            self._trace.call_ended(self.name, method.__name__, error)
            raise
        shown = f"{len(result)} bytes" if type(result) is bytes else result
        self._trace.call_ended(self.name, method.__name__, shown)
        return result

    return call


class Program:
    """One thread of root's on a mount. Its calls raise OSError as the real ones do."""

    def __init__(self, kernel, pid, trace):
        self.name = f"{kernel.process.host.name}/{pid % 100_000}"
        self.mount = kernel.process.host
        self._kernel = kernel
        self._pid = pid
        self._trace = trace
        self._context = SimpleNamespace(uid=0, gid=0, pid=pid, umask=0)
        self._ask = functools.partial(kernel.ask, pid)
        self._distrusts = False

    @system_call
    async def stat(self, folder, name):
        return await self._attributes(await self._walk(folder, name))

    @system_call
    async def listdir(self, folder):
        """Returns the inode of each name."""
        fh, found, position = await self._ask("opendir", folder, self._context), {}, 0
        try:
            while position is not None:
                async with self._kernel.folder_locks[folder]:
                    asked = next(self._kernel.versions)
                    await self._ask("readdir", fh, position, page := [])
                    for name, entry, _ in page:
                        if name not in (b".", b".."):
                            self._kernel.note_entry(folder, name, entry, asked)
                            found[name] = entry.st_ino
                position = page[-1][2] if page else None
        finally:
            await self._ask("releasedir", fh)
        return found

    @system_call
    async def mkdir(self, folder, name, mode=0o755):
        return await self._add_name(folder, name, "mkdir", folder, name, stat.S_IFDIR | mode)

    @system_call
    async def link(self, folder, name, new_folder, new_name):
        ino = await self._walk(folder, name)
        if self._is_folder(ino):
            raise failure(errno.EPERM)
        await self._add_name(new_folder, new_name, "link", ino, new_folder, new_name)

    @system_call
    async def link_inode(self, ino, folder, name):
        """As `link` does once it has looked up its source."""
        await self._add_name(folder, name, "link", ino, folder, name)

    @system_call
    async def unlink(self, folder, name):
        await self._remove(folder, name, "unlink")

    @system_call
    async def rmdir(self, folder, name):
        await self._remove(folder, name, "rmdir")

    @system_call
    async def rename(self, folder, name, new_folder, new_name, flags=0):
        """Returns False if the kernel took both names for links of one file, and did nothing."""
        kernel, old, new = self._kernel, (folder, name), (new_folder, new_name)
        async with contextlib.AsyncExitStack() as locks:
            if folder != new_folder:
                await locks.enter_async_context(kernel.rename_lock)
            for each in sorted({folder, new_folder}):
                await locks.enter_async_context(kernel.folder_locks[each])
            if not (source := await self._find(*old)):
                raise failure(errno.ENOENT)
            target = await self._find(*new)
            if target and flags == pyfuse3.RENAME_NOREPLACE:
                raise failure(errno.EEXIST)
            if not target and flags == pyfuse3.RENAME_EXCHANGE:
                raise failure(errno.ENOENT)
            if source == target:
                return False
            if target and not flags and self._is_folder(source) != self._is_folder(target):
                raise failure(errno.EISDIR if self._is_folder(target) else errno.ENOTDIR)
            with self._changing([old, new], source, target):
                await self._ask("rename", *old, *new, flags, self._context)
            moved, replaced = kernel.names.pop(old), kernel.names.pop(new, None)
            kernel.names[new] = moved
            if flags == pyfuse3.RENAME_EXCHANGE:
                kernel.names[old] = replaced
            return True

    @system_call
    async def chmod_inode(self, ino, mode):
        """As `chmod` does once it has looked up its name."""
        kind = stat.S_IFMT(self._kernel.inodes[ino].stat.mode)
        await self._set_attribute(ino, None, "mode", kind | mode)

    @system_call
    async def open(self, folder, name, flags=os.O_RDONLY, mode=0o644):
        if flags & os.O_CREAT:
            async with self._kernel.folder_locks[folder]:
                if not (ino := await self._find(folder, name, afresh=flags & os.O_EXCL)):
                    request = folder, name, stat.S_IFREG | mode, flags, self._context
                    info, entry = await self._ask("create", *request)
                    self._kernel.note_entry(folder, name, entry)
                    self._kernel.drop_attributes(folder)
                    self._opened(entry.st_ino, info, flags)
                    return Descriptor(entry.st_ino, info.fh, flags)
            if flags & os.O_EXCL:
                raise failure(errno.EEXIST)
        else:
            ino = await self._walk(folder, name)
        if self._is_folder(ino):
            raise failure(errno.EISDIR)
        info = await self._ask("open", ino, flags & ~os.O_CREAT, self._context)
        self._opened(ino, info, flags)
        return Descriptor(ino, info.fh, flags)

    @system_call
    async def read(self, file):
        """Returns the whole file."""
        read = self._read_direct if file.flags & os.O_DIRECT else self._read_cached
        content = b""
        while len(content) % PAGE == 0:
            try:
                data = await read(file, len(content))
            except InterruptedError:  # the file has shrunk meanwhile, and programs try again
                await trio.sleep(0.05)
                continue
            if not data:
                break
            content += data
        return content

    @system_call
    async def write(self, file, data, position=None):
        """With O_APPEND, no position is needed. Such a file must be open for writing only."""
        inode, detail = self._kernel.inodes[file.ino], DIRECT if file.flags & os.O_DIRECT else 0
        async with inode.lock:
            if file.flags & os.O_APPEND:
                detail, position = detail | APPENDS, inode.stat.size
            end = position + len(data)
            if not detail:
                _copy_to_pages(inode.pages, position, data)
            inode.is_resizing = end > inode.stat.size and not detail  # as in fuse_perform_write
            try:
                await self._ask("write", file.fh, position, data, detail=detail)
            except OSError:
                inode.pages = {}
                raise
            finally:
                inode.is_resizing = False
                self._kernel.drop_attributes(file.ino)
            inode.resize(max(inode.stat.size, end))
            if detail & DIRECT:
                inode.pages = {}

    @system_call
    async def ftruncate(self, file, size):
        await self._set_attribute(file.ino, file.fh, "size", size)

    @system_call
    async def fsync(self, file):
        await self._ask("fsync", file.fh, False)

    @system_call
    async def fsync_folder(self, folder):
        fh = await self._ask("opendir", folder, self._context)
        try:
            await self._ask("fsyncdir", fh, False)
        finally:
            await self._ask("releasedir", fh)

    @system_call
    async def getxattr(self, ino, name):
        return await self._ask("getxattr", ino, name, self._context)

    @system_call
    async def setxattr(self, ino, name, value):
        await self._ask("setxattr", ino, name, value, self._context)

    @system_call
    async def lock(self, file, kind, flock, wait):
        """Locks the whole file, with `flock` or else with `fcntl`. `kind` is as for `fcntl`."""
        wait = wait and kind != fcntl.F_UNLCK
        await self._kernel.ask_hooks(
            "setlk", file.fh, self._pid, kind, 0, 0, self._pid, flock, wait
        )

    @system_call
    async def close(self, file):
        try:
            await self._ask("flush", file.fh, detail=self._pid)
        finally:
            with contextlib.suppress(OSError):
                await self._ask("release", file.fh)

    @contextlib.asynccontextmanager
    async def opened(self, *arguments):
        """Around the use of a file. A failure of the block comes before one of the close."""
        file = await self.open(*arguments)
        try:
            yield file
        except OSError:
            with contextlib.suppress(OSError):
                await self.close(file)
            raise
        await self.close(file)

    async def read_file(self, folder, name, flags=os.O_RDONLY):
        """Returns None if there is no such file."""
        try:
            async with self.opened(folder, name, flags) as file:
                return await self.read(file)
        except FileNotFoundError:
            return None

    async def create(self, folder, name, mode=0o644):
        """Makes an empty file with O_EXCL, and returns its inode."""
        async with self.opened(folder, name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as file:
            return file.ino

    def _opened(self, ino, info, flags):
        inode = self._kernel.inodes[ino]
        if flags & os.O_TRUNC:
            inode.resize(0)
            self._kernel.drop_attributes(ino)
        if flags & os.O_TRUNC or not info.keep_cache:
            inode.pages = {}

    async def _attributes(self, ino):
        inode = self._kernel.inodes[ino]
        if trio.current_time() < inode.valid_until:
            return inode.stat
        asked = next(self._kernel.versions)
        entry = await self._ask("getattr", ino, self._context)
        self._kernel.note_attributes(entry, asked)
        return Stat.of(entry)

    async def _read_direct(self, file, position):
        return bytes(await self._ask("read", file.fh, position, READ_BYTES, detail=DIRECT))

    async def _read_cached(self, file, position):
        """Reads the page there. A short answer fills it up with zeros, and shrinks the file."""
        await self._attributes(file.ino)
        inode = self._kernel.inodes[file.ino]
        pages = inode.pages
        if position < inode.stat.size and position not in pages:
            asked, starts = next(self._kernel.versions), range(position, inode.stat.size, PAGE)
            try:
                data = await self._ask("read", file.fh, position, len(starts) * PAGE)
            except OSError:  # a failure of read-ahead goes unnoticed, and one page is asked for
                asked, starts = next(self._kernel.versions), starts[:1]
                data = await self._ask("read", file.fh, position, PAGE)
            for start in starts:
                part = bytes(data[start - position : start - position + PAGE])
                pages.setdefault(start, bytearray(part.ljust(PAGE, b"\0")))
            is_short = len(data) < min(len(starts) * PAGE, inode.stat.size - position)
            if is_short and inode.version < asked and not inode.is_resizing:
                inode.resize(position + len(data))
                inode.version = next(self._kernel.versions)
        return bytes(pages.get(position, b"")[: max(inode.stat.size - position, 0)])

    def _is_folder(self, ino):
        return stat.S_ISDIR(self._kernel.inodes[ino].stat.mode)

    def _cached(self, folder, name):
        ino, until = self._kernel.names.get((folder, name), (0, 0.0))
        return ino if trio.current_time() < until and not self._distrusts else 0

    async def _walk(self, folder, name):
        if not (ino := self._cached(folder, name)):
            async with self._kernel.folder_locks[folder]:
                ino = await self._find(folder, name)
        if not ino:
            raise failure(errno.ENOENT)
        return ino

    async def _find(self, folder, name, afresh=False):
        """Returns the inode or 0. The caller holds the folder's lock."""
        if not afresh and (ino := self._cached(folder, name)):
            return ino
        self._kernel.names.pop((folder, name), None)
        asked = next(self._kernel.versions)
        try:
            entry = await self._ask("lookup", folder, name, self._context)
        except FileNotFoundError:
            return 0
        if entry.st_ino:
            self._kernel.note_entry(folder, name, entry, asked)
        return entry.st_ino

    async def _add_name(self, folder, name, operation, *arguments):
        async with self._kernel.folder_locks[folder]:
            if await self._find(folder, name, afresh=True):
                raise failure(errno.EEXIST)
            with self._changing([(folder, name)]):
                entry = await self._ask(operation, *arguments, self._context)
            self._kernel.note_entry(folder, name, entry)
            return entry.st_ino

    async def _remove(self, folder, name, operation):
        async with self._kernel.folder_locks[folder]:
            if not (ino := await self._find(folder, name)):
                raise failure(errno.ENOENT)
            if self._is_folder(ino) != (operation == "rmdir"):
                raise failure(errno.EISDIR if self._is_folder(ino) else errno.ENOTDIR)
            with self._changing([(folder, name)], ino):
                await self._ask(operation, folder, name, self._context)
            del self._kernel.names[folder, name]

    async def _set_attribute(self, ino, fh, field, value):
        wanted = pyfuse3.EntryAttributes()
        setattr(wanted, f"st_{field}", value)
        fields = SimpleNamespace(**{f"update_{each}": each == field for each in SETATTR_FIELDS})
        inode = self._kernel.inodes[ino]
        async with inode.lock:
            inode.is_resizing = field == "size"
            try:
                entry = await self._ask("setattr", ino, wanted, fields, fh, self._context)
            finally:
                inode.is_resizing = False
            self._kernel.note_attributes(entry)

    @contextlib.contextmanager
    def _changing(self, names, *inos):
        """After a change the kernel distrusts the attributes, and after ENOENT the names."""
        try:
            yield
        except FileNotFoundError:
            for name in names:
                self._kernel.names.pop(name, None)
            raise
        for ino in (*inos, *(folder for folder, _ in names)):
            self._kernel.drop_attributes(ino)


def _copy_to_pages(pages, position, data):
    """Into those that are cached."""
    for start in range(position - position % PAGE, position + len(data), PAGE):
        if page := pages.get(start):
            low, high = max(start, position), min(start + PAGE, position + len(data))
            page[low - start : high - start] = data[low - position : high - position]
