"""Keeping the kernel's caches of names, attributes and pages true to the cluster."""

import contextlib
import errno
import math
import stat
from collections import OrderedDict
from collections.abc import Callable

import pyfuse3
import trio
from msgspec.structs import replace

from sectorfs.client.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.answers import Answer, Answers, Name, Recent, Value
from sectorfs.mount.held_names import TICK_SECONDS, HeldNames
from sectorfs.mount.sizes import Sizes
from sectorfs.protocol.namespace import FIRST_VIRTUAL_INO, JOBS_INO, Attr, Entry, GetAttr
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller, Invalidate

BLOCK_SIZE = 256 << 10  # what programs are advised to read and write at once
REMEMBERED_VERSIONS = 1 << 17
REMEMBERED_NODES = 1 << 16
THREADS = 64
NOTICE_START_SECONDS = 0.03  # for a thread that has been given a notice to send it
INSTANTIATION_SECONDS = 0.1
LONGEST_QUIET_SECONDS = 0.7 * CACHE_SECONDS
QUIET_POLL_SECONDS = 0.002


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


NO_ENTRY = to_kernel(Attr(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))  # a quicker ENOENT than an error


def require_real(*inos: int) -> None:
    if max(inos) >= FIRST_VIRTUAL_INO:
        raise SectorError(errno.EROFS)


def _remember(recent: OrderedDict[int, Value], ino: int, value: Value, limit: int) -> None:
    recent[ino] = value
    recent.move_to_end(ino)
    if len(recent) > limit:
        recent.popitem(last=False)


async def _wait(event: trio.Event, until: float) -> None:
    with trio.move_on_at(until):
        await event.wait()


class Caches:
    """No notice is sent without need, since each can cost the kernel a size: see `Sizes`."""

    def __init__(self, files: Files, nursery: trio.Nursery) -> None:
        self.answers = Answers()
        self.held = HeldNames()
        self._files = files
        self._nursery = nursery
        self._attr_told: Recent[int, float] = Recent(CACHE_SECONDS)  # when, if not taken back
        self._forgotten: Recent[int, float] = Recent(INSTANTIATION_SECONDS)
        self._page_versions: OrderedDict[int, int] = OrderedDict()  # least lately used first
        self._paged: set[int] = set()  # open files of which the kernel may have pages
        self._unreported: set[int] = set()  # open files with a commit that the kernel has missed
        self._drops: dict[int, trio.Event] = {}  # the latest, until it has finished
        # The master is not told when a folder or a pipe is open, so it does not keep a removed one.
        self._nodes: OrderedDict[int, Attr] = OrderedDict()
        self._sizes = Sizes()
        self._threads = trio.CapacityLimiter(THREADS)
        self._mounted = False
        files.on_commit = self._committed
        files.on_stale = self.drop_pages_soon

    def start(self) -> None:
        self._mounted = True
        self._nursery.start_soon(self._count_ticks)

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
        try:
            answer = Answer(await self._files.client.call(GetAttr(caller, ino)), now)
        except SectorError as error:
            if error.errno != errno.ESTALE or ino not in self._nodes:
                raise
            answer = Answer(replace(self._nodes[ino], nlink=0), now)
        self.answers.note_attr(answer, trio.current_time())
        return answer

    def tell_attr(self, answer: Answer) -> pyfuse3.EntryAttributes:
        now = trio.current_time()
        attr = self._files.current(answer.attr)
        if seconds := self.answers.note_attr(answer, now):
            self._attr_told.put(attr.ino, now, now)
        if not stat.S_ISREG(attr.mode):
            _remember(self._nodes, attr.ino, attr, REMEMBERED_NODES)
        else:
            self._sizes.told(attr.ino, attr.size, now, is_open=self._files.is_open(attr.ino))
        return to_kernel(attr, seconds)

    def tell_entry(self, name: Name, answer: Answer) -> pyfuse3.EntryAttributes:
        entry = self.tell_attr(answer)
        entry.entry_timeout = self.answers.note_name(name, answer, trio.current_time())
        if not self.held.note(name, answer.attr):
            entry.entry_timeout = 0
        if name[0] == JOBS_INO:
            entry.attr_timeout = 0
        return entry

    def tell_listed(
        self,
        folder: int,
        entries: list[Entry],
        asked: float,
        reply: Callable[[Entry, pyfuse3.EntryAttributes], bool],
    ) -> None:
        """`tell_entry` for as many as `reply` takes, but quicker. Nothing may have changed since
        they were asked for, and the folder must be one whose names the kernel caches."""
        now = trio.current_time()
        seconds = self.answers.trust_all(asked, now)
        when, sizes, count = self._attr_told.latest(now), self._sizes.latest(now), 0
        for entry in entries:
            attr = entry.attr
            if stat.S_ISREG(attr.mode) and not self._files.is_open(attr.ino):
                when[attr.ino], sizes[attr.ino] = now, attr.size
                told = to_kernel(attr, seconds)
            else:
                told = self.tell_attr(Answer(attr, asked))
            told.entry_timeout = seconds if self.held.note((folder, entry.name), attr) else 0
            if not reply(entry, told):
                break
            count += 1
        self.answers.note_listed(folder, entries[:count], asked, now)

    def tell_new_entry(self, name: Name, answer: Answer) -> pyfuse3.EntryAttributes:
        self.answers.made_here(name, answer.attr, trio.current_time())
        return self.tell_entry(name, answer)

    def forgotten(self, ino: int) -> None:
        self._page_versions.pop(ino, None)
        self._nodes.pop(ino, None)
        self._forgotten.put(ino, trio.current_time(), trio.current_time())

    def attr_changed(self, ino: int) -> bool:
        """Returns False if the kernel was told of the inode but does not have it."""
        now = trio.current_time()
        self.answers.changed(ino, now)
        if self._mounted and now < self._attr_told.get(ino, -math.inf) + CACHE_SECONDS:
            try:
                pyfuse3.invalidate_inode(ino, attr_only=True)  # waits for no lock
            except OSError:
                return False
            self._attr_told.put(ino, -math.inf, now)
        return True

    def report_commits(self, ino: int) -> None:
        """At a close or an fsync. A notice for each commit would come in the midst of reads."""
        if ino in self._unreported:
            self._unreported.remove(ino)
            self.attr_changed(ino)

    async def invalidate(self, notice: Invalidate) -> None:
        """Returns when no path leads to what is out of date."""
        await self._keep_quiet(*notice.inos)
        now = trio.current_time()
        async with trio.open_nursery() as nursery:
            for ino in notice.inos:
                if not self.attr_changed(ino):
                    nursery.start_soon(self._chase_attr, ino)
            for name in notice.entries:
                ino = self.answers.ino_of(name)
                if (until := self.answers.changed_elsewhere(name, now)) > now:
                    nursery.start_soon(_wait, self.take_back(name, ino), until)
                elif self.held.doubt(name, ino):
                    self.take_back(name, ino)
            self._files.invalidate(notice.inos)
            for ino in self._drops.keys() & notice.inos:
                nursery.start_soon(self._await_drop, ino, self._drops[ino], now + CACHE_SECONDS)

    def take_back(self, name: Name, ino: int) -> trio.Event:
        """Has the kernel drop a name that `ino` has lost. That takes the folder's lock, so once
        the event is set, no rename is using the name."""
        told, dropped = self.held.doubt(name, ino), trio.Event()

        async def drop() -> None:
            await self._in_thread(pyfuse3.invalidate_entry, *name)
            if told:
                self.held.dropped(name, ino, told)
            dropped.set()

        self._nursery.start_soon(drop)
        return dropped

    def may_keep_pages(self, attr: Attr) -> bool:
        """For an open: whether the kernel's pages of the file are of this version."""
        current = self._page_versions.get(attr.ino) == attr.version
        if current:
            self._paged.add(attr.ino)
        return current

    def note_version(self, ino: int, version: int) -> None:
        _remember(self._page_versions, ino, version, REMEMBERED_VERSIONS)

    def note_pages(self, ino: int) -> None:
        self._paged.add(ino)

    def closed(self, ino: int) -> None:
        self.report_commits(ino)
        if not self._files.is_open(ino):
            self._paged.discard(ino)

    def drop_pages_soon(self, ino: int) -> None:
        if ino in self._paged:
            self._paged.remove(ino)
            self._page_versions.pop(ino, None)
            self._drops[ino] = trio.Event()
            self._nursery.start_soon(self._drop_pages, ino, self._drops[ino])

    async def finish_dropping_pages(self, ino: int) -> None:
        if ino in self._drops:
            await self._drops[ino].wait()

    async def check_short_read(self, ino: int, end: int, began: float) -> None:
        if self._sizes.must_refuse(ino, end, began, trio.current_time()):
            await trio.sleep(NOTICE_START_SECONDS)
            raise SectorError(errno.ESTALE)

    def _committed(self, ino: int) -> None:
        self.answers.changed(ino, trio.current_time())
        self._unreported.add(ino)

    async def _keep_quiet(self, *inos: int) -> None:
        """A hold may be lengthened or shortened while we wait."""
        latest = trio.current_time() + LONGEST_QUIET_SECONDS
        while trio.current_time() < min(latest, max(map(self._sizes.quiet_until, inos), default=0)):
            await trio.sleep(QUIET_POLL_SECONDS)

    async def _drop_pages(self, ino: int, dropped: trio.Event) -> None:
        def drop() -> None:
            # In the thread, since on a busy host a hold may begin before that gets to run.
            trio.from_thread.run(self._keep_quiet, ino)
            pyfuse3.invalidate_inode(ino)

        await self._in_thread(drop)
        dropped.set()
        if self._drops.get(ino) is dropped:
            del self._drops[ino]

    async def _await_drop(self, ino: int, dropped: trio.Event, until: float) -> None:
        """Not for a page that is locked by a write, which may wait for the author's lease."""
        while not dropped.is_set() and trio.current_time() < until:
            with trio.move_on_after(0.005):
                await dropped.wait()
            if self._files.is_being_written(ino):
                return

    async def _chase_attr(self, ino: int) -> None:
        """The kernel makes an inode only when the process that looked it up wakes."""
        told = self._attr_told.get(ino, -math.inf)
        while self._forgotten.get(ino, -math.inf) < told:
            if self.attr_changed(ino) or trio.current_time() > told + INSTANTIATION_SECONDS:
                return
            await trio.sleep(0.001)

    async def _count_ticks(self) -> None:
        while True:
            await trio.sleep(TICK_SECONDS)
            self.held.tick()

    async def _in_thread(self, notify: Callable[..., None], *arguments: object) -> None:
        """For notices that wait for the kernel's locks, and so for our own handlers."""

        def run() -> None:
            with contextlib.suppress(OSError):  # the kernel has forgotten it already
                if self._mounted:
                    notify(*arguments)

        await trio.to_thread.run_sync(run, limiter=self._threads)
