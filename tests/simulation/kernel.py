"""A model of the kernel's side of a FUSE mount.

It caches names and attributes for as long as the mount says, keeps the pages that were read, and
obeys the mount's notices. It never forgets an inode, and has no mappings and no locks on pages.
"""

import contextvars
import errno
import itertools
import math
import mmap
from collections import defaultdict
from dataclasses import dataclass, field, replace

import pyfuse3
import trio

from sectorfs.mount.kernel.interface import KernelNotice
from tests.simulation.scheduler import Waiter

PAGE = mmap.PAGESIZE


def failure(code):
    return OSError(code, errno.errorcode[code])


@dataclass(frozen=True)
class Stat:
    ino: int
    mode: int
    nlink: int
    size: int

    @classmethod
    def of(cls, entry):
        return cls(entry.st_ino, entry.st_mode, entry.st_nlink, entry.st_size)


@dataclass
class Inode:
    stat: Stat
    mtime: int
    valid_until: float = 0.0
    version: int = 0  # when it last changed. A reply to a request from before then is ignored
    is_resizing: bool = False  # by a call on this host, during which all replies are ignored
    pages: dict = field(default_factory=dict)  # by position. A drop puts a new dict here
    lock: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)  # held for a change

    def resize(self, size):
        self.stat = replace(self.stat, size=size)


class Kernel:
    """The kernel's side of one mount. To the mount it is a `FuseConnection`."""

    device = "0:0"

    def __init__(self, process):
        self.process = process
        self.operations = None  # pyfuse3's, once it is mounted
        self.inodes = {}
        self.names = {}  # an inode and until when it is valid, by folder and name
        self.folder_locks = defaultdict(trio.StrictFIFOLock)
        self.rename_lock = trio.StrictFIFOLock()
        self.versions = itertools.count(1)
        self._submit = None  # takes the requests that pyfuse3 does not pass on
        self._detail = self._pid = 0  # of the request whose handler is starting
        self._requests = {}  # a Waiter for each, by number

    # What the mount calls.

    def mount(self, operations, submit, *_):
        self.operations, self._submit = operations, submit

    async def serve(self, *_):
        await trio.sleep_forever()

    def close(self):
        pass

    def request_detail(self):
        return self._detail

    def request_pid(self):
        return self._pid

    def has_request(self):
        return False

    def drop_attributes(self, ino):
        if inode := self.inodes.get(ino):
            inode.valid_until, inode.version = 0.0, next(self.versions)
        return inode is not None

    def drop_pages(self, ino, start, length):
        async def drop():
            if self.drop_attributes(ino):
                inode, end = self.inodes[ino], start + length if length else math.inf
                kept = (at for at in inode.pages if at + PAGE <= start or at >= end)
                inode.pages = {at: inode.pages[at] for at in kept}

        return self._notice(drop)

    def drop_name(self, folder, name):
        async def drop():
            async with self.folder_locks[folder]:
                self.names.pop((folder, name), None)
                self.drop_attributes(folder)
            notice.finished.set()

        # The notifier outlives the mount. A task of the mount's would die with the folder's lock.
        notice = KernelNotice(b"")
        trio.lowlevel.spawn_system_task(drop, context=contextvars.Context())
        return notice

    def reply_listed(self, page, *entry):
        page.append(entry)
        return True

    def reply_error(self, number, code):
        self._reply(number, failure(code) if code else None)

    # What programs and the simulation call.

    async def ask(self, pid, operation, *arguments, detail=0):
        async def handle(number):
            self._detail, self._pid = detail, pid
            try:
                self._reply(number, await getattr(self.operations, operation)(*arguments))
            except pyfuse3.FUSEError as error:
                self._reply(number, failure(error.errno))

        return await self._request(handle)

    async def ask_hooks(self, operation, *arguments):
        async def handle(number):
            self._submit(operation, number, arguments)

        return await self._request(handle)

    def fail_requests(self):
        while self._requests:
            self._requests.popitem()[1].wake()

    def note_attributes(self, entry, asked=None):
        if not (inode := self.inodes.get(entry.st_ino)):
            inode = self.inodes[entry.st_ino] = Inode(Stat.of(entry), entry.st_mtime_ns)
        if inode.is_resizing or (asked and inode.version > asked):
            return
        if (inode.stat.size, inode.mtime) != (entry.st_size, entry.st_mtime_ns):
            inode.pages = {}
        inode.stat, inode.mtime = Stat.of(entry), entry.st_mtime_ns
        inode.valid_until = trio.current_time() + entry.attr_timeout
        inode.version = next(self.versions)

    def note_entry(self, folder, name, entry, asked=None):
        self.note_attributes(entry, asked)
        self.names[folder, name] = entry.st_ino, trio.current_time() + entry.entry_timeout

    async def _request(self, handle):
        if not self.process.alive:
            raise failure(errno.ENOTCONN)
        number = next(self.versions)
        request = self._requests[number] = Waiter()
        request.reply = failure(errno.ENOTCONN)
        self.process.spawn(handle, number)
        await request.wait()
        if isinstance(request.reply, OSError):
            raise request.reply
        return request.reply

    def _reply(self, number, value):
        if self.process.alive:
            request = self._requests.pop(number)
            request.reply = value
            request.wake()

    def _notice(self, drop):
        async def send():
            await drop()
            notice.finished.set()

        notice = KernelNotice(b"")
        # Not in the process of the mount, or its crash would leave the folder locked for good.
        trio.lowlevel.spawn_system_task(send)
        return notice
