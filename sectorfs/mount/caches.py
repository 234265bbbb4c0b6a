"""Keeping the kernel's caches of names, attributes and pages true to the cluster."""

import contextlib
import errno
import math
import stat
from collections import Counter, OrderedDict
from collections.abc import Callable

import msgspec
import pyfuse3
import trio

from sectorfs.client.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.answers import Answer, Answers, Name, Recent
from sectorfs.protocol.namespace import FIRST_VIRTUAL_INO, JOBS_INO, Attr, GetAttr
from sectorfs.protocol.sessions import Caller, Invalidate

BLOCK_SIZE = 256 << 10  # what programs are advised to read and write at once
REMEMBERED_VERSIONS = 1 << 17
THREADS = 64
INSTANTIATION_SECONDS = 0.1


def to_kernel(attr: Attr, attr_seconds: float = 0.0) -> pyfuse3.EntryAttributes:
    entry = pyfuse3.EntryAttributes()
    entry.st_ino = attr.ino
    entry.st_mode = attr.mode
    entry.st_nlink = attr.nlink
    entry.st_uid = attr.uid
    entry.st_gid = attr.gid
    entry.st_rdev = attr.rdev
    entry.st_size = attr.size
    entry.st_blksize = BLOCK_SIZE
    entry.st_blocks = -(-attr.allocated // 512)
    entry.st_atime_ns = attr.atime
    entry.st_mtime_ns = attr.mtime
    entry.st_ctime_ns = attr.ctime
    entry.attr_timeout = attr_seconds
    entry.entry_timeout = 0
    return entry


def require_real(*inos: int) -> None:
    if max(inos) >= FIRST_VIRTUAL_INO:
        raise SectorError(errno.EROFS)


class Caches:
    def __init__(self, files: Files, nursery: trio.Nursery) -> None:
        self.answers = Answers()
        self._files = files
        self._nursery = nursery
        self._page_versions: OrderedDict[int, int] = OrderedDict()  # least lately used first
        self._arriving: Recent[int, float] = Recent(INSTANTIATION_SECONDS)
        self._drops_waiting: set[int] = set()
        self._drops_unfinished: Counter[int] = Counter()
        self._threads = trio.CapacityLimiter(THREADS)
        self._mounted = False
        files.on_commit = self.attr_changed
        files.on_stale = self.drop_pages_soon

    def start(self) -> None:
        self._mounted = True

    def detach(self) -> None:
        self._mounted = False

    async def stop(self) -> None:
        """A thread that waits in the kernel needs the handlers to go on running."""
        self.detach()
        while self._threads.borrowed_tokens:
            await trio.sleep(0.01)

    async def attr(self, caller: Caller, ino: int) -> Answer:
        now = trio.current_time()
        if known := self.answers.attr(ino, now):
            return known
        answer = Answer(await self._files.client.call(GetAttr(caller, ino)), now)
        self.answers.note_attr(answer, trio.current_time())
        return answer

    def tell_attr(self, answer: Answer) -> pyfuse3.EntryAttributes:
        seconds = self.answers.note_attr(answer, trio.current_time())
        return to_kernel(self._files.current(answer.attr), seconds)

    def tell_entry(self, name: Name, answer: Answer) -> pyfuse3.EntryAttributes:
        entry = self.tell_attr(answer)
        now = trio.current_time()
        entry.entry_timeout = self.answers.note_name(name, answer, now)
        self._arriving.put(answer.attr.ino, now + INSTANTIATION_SECONDS, now)
        if name[0] == JOBS_INO:
            entry.attr_timeout = 0
        return entry

    def tell_new_entry(self, name: Name, answer: Answer) -> pyfuse3.EntryAttributes:
        """The kernel asks for the folder's attributes next, and they follow from the child's."""
        now = trio.current_time()
        child = answer.attr
        if folder := self.answers.attr(name[0], now):
            nlink = folder.attr.nlink + stat.S_ISDIR(child.mode)
            after = msgspec.structs.replace(
                folder.attr, nlink=nlink, mtime=child.ctime, ctime=child.ctime
            )
            self.answers.note_attr(Answer(after, folder.asked), now)
        else:
            self.answers.changed(name[0], now)
        return self.tell_entry(name, answer)

    def forgotten(self, ino: int) -> None:
        self._page_versions.pop(ino, None)
        if self._is_arriving(ino):
            self._arriving.put(ino, -math.inf, trio.current_time())

    def attr_changed(self, ino: int) -> bool:
        """Returns whether the kernel had the inode. It never waits for a lock to forget these."""
        self.answers.changed(ino, trio.current_time())
        try:
            if self._mounted:
                pyfuse3.invalidate_inode(ino, attr_only=True)
        except OSError:
            return False
        return True

    async def invalidate(self, notice: Invalidate) -> None:
        """Returns when no path leads to what is out of date. Pages follow in the background, and
        are checked at the next open, read or lock."""
        now = trio.current_time()
        self._files.invalidate(notice.inos)
        async with trio.open_nursery() as nursery:
            for ino in notice.inos:
                if not self.attr_changed(ino) and self._is_arriving(ino):
                    nursery.start_soon(self._chase_attr, ino)
            for name in notice.entries:
                if (until := self.answers.changed_elsewhere(name, now)) > now:
                    nursery.start_soon(self._drop_name, name, until)

    def has_pages_of(self, attr: Attr) -> bool:
        """Whether whatever pages the kernel has of the file are of this version."""
        return self._page_versions.get(attr.ino) == attr.version

    def note_pages(self, ino: int, version: int) -> None:
        self._page_versions[ino] = version
        self._page_versions.move_to_end(ino)
        if len(self._page_versions) > REMEMBERED_VERSIONS:
            self._page_versions.popitem(last=False)

    def drop_pages_soon(self, ino: int) -> None:
        self.attr_changed(ino)
        self._page_versions.pop(ino, None)
        if ino not in self._drops_waiting:
            self._drops_waiting.add(ino)
            self._drops_unfinished[ino] += 1
            self._nursery.start_soon(self._drop_pages, ino)

    async def finish_dropping_pages(self, ino: int) -> None:
        if ino in self._drops_unfinished:
            await self._in_thread(pyfuse3.invalidate_inode, ino)

    async def _drop_pages(self, ino: int) -> None:
        self._drops_waiting.remove(ino)
        await self._in_thread(pyfuse3.invalidate_inode, ino)
        self._drops_unfinished[ino] -= 1
        if not self._drops_unfinished[ino]:
            del self._drops_unfinished[ino]

    def _is_arriving(self, ino: int) -> bool:
        """The kernel makes an inode only when the process that looked it up wakes."""
        return self._arriving.get(ino, -math.inf) > trio.current_time()

    async def _chase_attr(self, ino: int) -> None:
        while self._is_arriving(ino):
            await trio.sleep(0.001)
            if self.attr_changed(ino):
                return

    async def _drop_name(self, name: Name, until: float) -> None:
        dropped = trio.Event()

        async def drop() -> None:
            await self._in_thread(pyfuse3.invalidate_entry, *name)
            dropped.set()

        self._nursery.start_soon(drop)
        with trio.move_on_at(until):
            await dropped.wait()

    async def _in_thread(self, notify: Callable[..., None], *arguments: object) -> None:
        """For notices that wait for the kernel's locks, and so for our own handlers."""

        def run() -> None:
            with contextlib.suppress(OSError):  # the kernel has forgotten it already
                if self._mounted:
                    notify(*arguments)

        await trio.to_thread.run_sync(run, limiter=self._threads)
