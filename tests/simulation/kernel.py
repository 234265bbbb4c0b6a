"""A model of the kernel's side of a FUSE mount.

It caches names and attributes for as long as the mount says, and obeys the mount's notices. It has
no page cache, so every read and write is direct.
"""

import errno
import itertools
from collections import defaultdict
from dataclasses import dataclass

import pyfuse3
import trio

from sectorfs.mount.kernel.interface import KernelNotice
from tests.simulation.scheduler import Waiter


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
    valid_until: float
    version: int  # when it last changed. A reply to a request from before then is ignored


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
            self.drop_attributes(ino)

        return self._notice(drop)

    def drop_name(self, folder, name):
        async def drop():
            async with self.folder_locks[folder]:
                self.names.pop((folder, name), None)
                self.drop_attributes(folder)

        return self._notice(drop)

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
        known = self.inodes.get(entry.st_ino)
        if not (known and asked and known.version > asked):
            until = trio.current_time() + entry.attr_timeout
            self.inodes[entry.st_ino] = Inode(Stat.of(entry), until, next(self.versions))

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
        self.process.spawn(send)
        return notice
