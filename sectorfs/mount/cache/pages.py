"""Filling the kernel's pages of one open file, and dropping them in time.

What the kernel does:

- It serves a cached page without asking. If new attributes show that another host has changed the
  file, it drops the page only after it has accepted them, if at all.
- A drop waits for each page's lock. A read or a write may hold that lock while it waits for the
  mount, so a handler must not wait for the drop of a page that its own request has locked.
- A drop also makes it ignore the sizes that are on their way to it (see `sizes`).
- It acts on a reply only when the caller wakes, and does not say when that is.

The rule is that outdated pages are dropped before the change is acknowledged, and before the kernel
learns of a size that reaches into their padding. And a drop or a write starts only when the file is
quiet, which the mount finds out by watching the callers in /proc. `protocol` lists the waits.
"""

import errno
import math
import mmap
from collections.abc import Callable

import trio

from sectorfs.client.changes.logged_file import LoggedFile
from sectorfs.client.files.file import File
from sectorfs.client.files.layout_cache import Data
from sectorfs.errors import SectorError
from sectorfs.mount.cache.append_gate import AppendGate
from sectorfs.mount.cache.protocol import (
    HELD_UP_POLL_SECONDS,
    LONGEST_DROP_SECONDS,
    LONGEST_QUIET_SECONDS,
    LONGEST_VOIDING_SECONDS,
    POLL_SECONDS,
    UNSEEN_WAKING_SECONDS,
    WAKING_NANOSECONDS,
    WAKING_SECONDS,
)
from sectorfs.mount.cache.sizes import KernelSize, ReplyKind, SizeReply
from sectorfs.mount.kernel import callers
from sectorfs.mount.kernel.interface import Kernel, KernelNotice


class FilePages:
    """The kernel's pages of one open file. Every read, write and size of the file passes here."""

    def __init__(self, ino: int, sizes: KernelSize, kernel: Kernel, nursery: trio.Nursery) -> None:
        self.sizes = sizes
        self.gate = AppendGate(sizes.ceiling)
        self.openings = 0
        self.may_be_cached = False  # whether the kernel may have any page of the file
        self.writing_back = 0  # how many calls of `write_back` are under way
        self._ino = ino
        self._kernel = kernel
        self._nursery = nursery
        self._changes = 0  # counts the changes that did not go through the kernel's pages
        # Set when the latest drop of all pages finishes. None if there is no such drop under way.
        self._dropped: trio.Event | None = None
        self._unsent = False  # that drop's notice is not sent yet, so it covers further changes
        self._overdue = False  # the change was acknowledged before that drop had finished
        self._held_back = False  # a reply held a size back, and the kernel may yet act on it
        self._in_flight: set[KernelNotice] = set()
        self._tail_readers: set[int] = set()  # up to two that read the end since the last write
        self._read_while_writing: list[range] = []
        self._writing = False  # the kernel lets one write to a file through at a time
        # The reply to the latest write, to tell when its caller has woken.
        self._writer = SizeReply(0, ReplyKind.CHANGE, 0, math.inf, sent=-math.inf)

    def invalidate(self) -> None:
        """Starts to drop all pages, since the file has changed without going through them."""
        self._changes += 1
        if self.may_be_cached and not self._unsent:
            earlier, self._unsent, self._dropped = self._dropped, True, trio.Event()
            self._nursery.start_soon(self._drop_all, self._dropped, earlier)

    async def finish_dropping(self) -> None:
        if self._dropped is not None:
            await self._dropped.wait()

    @property
    def has_notices(self) -> bool:
        """Whether any notice is unsent or unfinished."""
        if self._dropped is not None:
            return True
        return bool(self._in_flight) and self._has_unfinished_notice()

    async def finish_notices(self) -> None:
        with trio.move_on_after(LONGEST_DROP_SECONDS):
            await self.finish_dropping()
            for notice in list(self._in_flight):
                await notice.finished.wait()

    async def let_notices_arrive(self) -> None:
        """Before the reply to a write or an open. A notice that arrived after it would make the
        kernel ignore the size that the next reader asks for."""
        if not (self._unsent or self._in_flight):
            return
        with trio.move_on_after(LONGEST_DROP_SECONDS):
            while self._unsent or not self._have_notices_arrived():
                await trio.sleep(POLL_SECONDS)

    async def before_acknowledging(self, until: float, is_held_up: Callable[[], bool]) -> None:
        """Waits for the drop, before the mount replies to an `Invalidate`. It does not wait for a
        page that a write has locked, since that write may be waiting for the lease of the change's
        author."""
        while self._dropped is not None and trio.current_time() < until:
            with trio.move_on_after(HELD_UP_POLL_SECONDS):
                await self._dropped.wait()
            if is_held_up() and not self._unsent and self._have_notices_arrived():
                break
        self._overdue = self._dropped is not None

    async def before_replying(self) -> None:
        """Holds a getattr until it may have its reply. A size may be held back only until its
        change has been acknowledged, so after that the request waits for the drop."""
        if self._overdue and self.sizes.zeros_from < math.inf:
            with trio.move_on_after(LONGEST_DROP_SECONDS):
                await self.finish_dropping()
        await self.gate.enter()

    def begin_reply(self, pid: int, kind: ReplyKind) -> SizeReply:
        """Starts to track the reply to a request for the size."""
        reply = self.sizes.begin(pid, kind, trio.current_time())
        if self._writing or (self._in_flight and self._has_unfinished_notice()):
            self.sizes.may_be_ignored(reply)
        return reply

    def reply_size(
        self, size: int, pid: int, reply: SizeReply | None, kind: ReplyKind = ReplyKind.ATTRIBUTES
    ) -> int:
        """Returns the size that the reply may give, which is less than `size` if it is held
        back."""
        if reply is None or reply not in self.sizes.replies:
            reply = self.begin_reply(pid, kind)
        if size > self.sizes.zeros_from and self._dropped is None and not self._writing:
            self.invalidate()
        allowed = self.sizes.reply_size(reply, size, trio.current_time())
        self._held_back |= allowed < size
        self.gate.replied(allowed, pid)
        return allowed

    def is_quiet(self) -> bool:
        """Whether a notice or a write could go ahead without making the kernel ignore a size."""
        if self.sizes.is_settled:
            return True
        return not self._has_size_in_flight() and not self.sizes.awaits_repeat(trio.current_time())

    async def wait_until_quiet(self, until: float = math.inf) -> None:
        """Gives up in the end, except that it always lets the caller of a short read wake."""
        latest = min(until, trio.current_time() + LONGEST_QUIET_SECONDS)
        asking = [reply for reply in self.sizes.replies if reply.kind is ReplyKind.ATTRIBUTES]
        while trio.current_time() < latest:
            if self.is_quiet() and not any(reply in self.sizes.replies for reply in asking):
                return
            await trio.sleep(POLL_SECONDS)
        while self._has_size_in_flight(ReplyKind.SHORT_READ):
            await trio.sleep(POLL_SECONDS)

    async def read(
        self, file: File | LoggedFile, start: int, size: int, pid: int, *, direct: bool
    ) -> Data:
        """Reads for the kernel. `direct` means that the bytes will not go into its pages."""
        self.may_be_cached = True
        self.gate.reads += 1
        if self._writing:
            self._read_while_writing.append(range(start, start + size))
        try:
            return await self._read(file, start, size, pid, direct)
        finally:
            self.gate.reads -= 1

    def probed(self, pid: int) -> bool:
        """The kernel may be about to append through its pages (see `append_gate`). Returns whether
        `prepare_append` must run before the probe has its reply."""
        self.sizes.heard_from(pid)
        if not (at_risk := self.gate.probed(pid)):
            self.gate.probe_replied()
        return at_risk

    async def prepare_append(self) -> None:
        """Drops the pages that a misplaced append would overwrite, and lets their readers
        finish."""
        await self.wait_until_quiet()
        await self._drop(self.gate.end, 0)  # and the attributes, so that readers must ask
        await self.gate.let_readers_finish()
        await self._drop(self.gate.end, 0)  # a mapping or a splice reads without asking
        self.gate.probe_replied()

    async def begin_write(self, pid: int, end: int = 0, *, cached: bool) -> None:
        """Waits until the file is quiet. While a write through the pages (`cached`) is under way,
        the kernel accepts no size at all."""
        self.sizes.heard_from(pid)
        self.gate.begin_write()
        self.may_be_cached |= cached
        self._writing = cached
        if cached:
            self.sizes.write_came(end)
        if not self.is_quiet():
            await self.wait_until_quiet()
        self._writing = True
        self.sizes.bump_attr_version()

    def end_write(self, pid: int, end: int) -> None:
        self.gate.end_write(end, may_go_on=end % mmap.PAGESIZE == 0)
        self._writing = False
        self._tail_readers.clear()
        self._read_while_writing.clear()
        self.sizes.bump_attr_version()
        self._writer.pid, self._writer.sent, self._writer.runtime = pid, trio.current_time(), None

    async def wrote_through(self, start: int, end: int, pid: int, *, misplaced: bool) -> None:
        """The kernel has copied a write into its pages. Drops those that are wrong as a result. The
        write is `misplaced` if it was an append and the file really ended elsewhere."""
        self.sizes.expect_growth(end)
        if misplaced:
            self.invalidate()
            self._overdue = True
        has_gap = self._dropped is not None and self.sizes.zeros_from < start
        if misplaced or has_gap or self._may_be_reread(start, end, pid):
            first = int(min(self.sizes.zeros_from, start))
            last_page = (end - 1) // mmap.PAGESIZE * mmap.PAGESIZE
            if first < last_page:
                await self._drop(first, last_page - first)
            # The write itself has this page locked, unless there is something in it to drop.
            await self._drop(last_page, 1, unless_locked=True)
        if misplaced:
            await self.let_notices_arrive()
        self.sizes.grown(end)

    async def wrote_around(self, overwritten: int | None, end: int, size: int) -> None:
        """A write has bypassed the pages. It began at `overwritten`, which is None for an append.
        The kernel takes it to end at `end`, and the file is now `size` long."""
        self.sizes.expect_growth(end)
        if overwritten is not None and self.may_be_cached:
            await self._drop(overwritten, end - overwritten)
        if self.sizes.zeros_from < max(end, size):
            await self._drop_tail()
        self.sizes.grown(end)

    async def extended(self, start: int, end: int) -> None:
        """A call other than a write has made the file at least `end` long. The kernel takes all
        between its old size and `start` to be a hole. It cannot write dirty pages back
        meanwhile."""
        self.sizes.expect_growth(end)
        if self._dropped is not None and self.sizes.zeros_from < start:
            await self._drop(int(self.sizes.zeros_from), 0, unless_locked=True)
        self.sizes.grown(end)

    async def write_back(self) -> None:
        """Has the kernel send us what programs have changed in their mappings."""
        self.writing_back += 1
        try:
            await self.wait_until_quiet()
            await self._notify(0, 0).finished.wait()
        finally:
            self.writing_back -= 1

    async def _read(
        self, file: File | LoggedFile, start: int, size: int, pid: int, direct: bool
    ) -> Data:
        sizes, stop = self.sizes, start + size
        sizes.heard_from(pid, reading=True)
        if sizes.is_repeat(start, stop):
            sizes.expect_repeat(pid, trio.current_time())
        data: Data = b""
        while True:
            before = (self._changes, file.size)
            rest = await file.read(start + len(data), size - len(data))
            data = b"".join((data, rest)) if data else rest
            if (end := start + len(data)) == stop:
                return data
            if not direct:
                sizes.asked_for(start, is_read_ahead=size > mmap.PAGESIZE)
            if end < sizes.ceiling and not direct:
                await self._let_sizes_arrive(pid, end)
            if before == (self._changes, file.size):  # or else the end may have moved
                break
        if not direct:
            sizes.asked_for(start, is_read_ahead=size > mmap.PAGESIZE)
            if len(self._tail_readers) < 2:
                self._tail_readers.add(pid)
        shrinks, now = end < sizes.ceiling and not direct, trio.current_time()
        if shrinks and (self._writing or not sizes.may_shrink(pid, start, stop, end, now)):
            sizes.refused(start, stop, end)
            raise SectorError(errno.EINTR)  # a program sees this only if the repeat is refused
        sizes.read_ended(end)
        return data

    async def _drop_all(self, dropped: trio.Event, earlier: trio.Event | None) -> None:
        await self.wait_until_quiet()
        self._unsent = False
        drop = self.sizes.begin_drop()
        await self._notify(0, 0).finished.wait()
        if earlier is not None:  # its notice must not come after the acknowledgement either
            await earlier.wait()
        await self._void_old_sizes()
        self.sizes.end_drop(drop)
        dropped.set()
        if self._dropped is dropped:
            self._dropped, self._overdue = None, False

    async def _void_old_sizes(self) -> None:
        """Of two overlapping requests for attributes, the kernel heeds the one whose caller wakes
        first. So a size that was held back could win over the true size in a later reply, and that
        later reader would stop short. A notice makes the kernel ignore all replies so far."""
        if not (self._held_back or self.sizes.may_hold_back):
            return
        if not self.is_quiet():
            await self.wait_until_quiet()
        latest = trio.current_time() + LONGEST_VOIDING_SECONDS
        # Once the drop is overdue, requests wait for it, and the kernel must heed their replies.
        while not self._overdue:
            self.sizes.bump_attr_version()
            self._kernel.drop_attributes(self._ino)
            # A request that we have yet to read is void too, so it must still get the old size.
            if not self._kernel.has_request() or trio.current_time() > latest:
                break
            await trio.lowlevel.checkpoint()
            if self._has_size_in_flight(ReplyKind.SHORT_READ) or self.sizes.awaits_repeat(
                trio.current_time()
            ):
                break  # the kernel must heed a read that shrinks the file, or it would show zeros
        self._held_back = False

    async def _drop_tail(self) -> None:
        drop = self.sizes.begin_drop()
        try:
            await self._drop(int(self.sizes.zeros_from), 0)
        finally:
            self.sizes.end_drop(drop)

    async def _drop(self, start: int, length: int, *, unless_locked: bool = False) -> None:
        """With `unless_locked`, returns as soon as the notice is found waiting for a page's
        lock."""
        notice = self._notify(start, length)
        with trio.move_on_after(LONGEST_DROP_SECONDS):
            while not (notice.finished.is_set() or (unless_locked and notice.has_arrived())):
                with trio.move_on_after(POLL_SECONDS if unless_locked else math.inf):
                    await notice.finished.wait()

    def _may_be_reread(self, start: int, end: int, pid: int) -> bool:
        """The kernel unlocks a write's pages before it sends them. If it has dropped one since, a
        reader may have filled it again without the write."""
        if self.sizes.zeros_from < end and self._tail_readers - {pid}:
            return True
        reads = self._read_while_writing
        return bool(reads) and any(each.start < end and start < each.stop for each in reads)

    def _notify(self, start: int, length: int) -> KernelNotice:
        self.sizes.bump_attr_version()
        notice = self._kernel.drop_pages(self._ino, start, length)
        self._in_flight = {each for each in self._in_flight if not each.finished.is_set()}
        self._in_flight.add(notice)
        return notice

    def _has_unfinished_notice(self) -> bool:
        return not all(notice.finished.is_set() for notice in self._in_flight)

    def _have_notices_arrived(self) -> bool:
        return all(notice.has_arrived() for notice in self._in_flight)

    async def _let_sizes_arrive(self, pid: int, end: int) -> None:
        """Before a short read's reply, waits for everything that is on its way to change the
        kernel's size. Later notices and writes are held back for the read's repeat."""
        latest = trio.current_time() + LONGEST_DROP_SECONDS
        while trio.current_time() < latest:
            owed = self._has_size_in_flight()
            if end >= self.sizes.ceiling:
                return
            changing = self.sizes.is_being_changed
            if not changing:  # a truncation by this mount needs no repeat
                self.sizes.expect_repeat(pid, trio.current_time(), end)
            writer_woke = _has_woken(self._writer)
            if writer_woke and not (owed or changing) and self._have_notices_arrived():
                return
            await trio.sleep(POLL_SECONDS)

    def _has_size_in_flight(self, kind: ReplyKind | None = None) -> bool:
        """Whether a reply with a size has been sent, and its caller has yet to wake."""
        owed = False
        for reply in [each for each in self.sizes.replies if each.sent < math.inf]:
            if _has_woken(reply):
                self.sizes.delivered(reply)
            elif kind in (None, reply.kind):
                owed = True
        return owed


def _has_woken(reply: SizeReply) -> bool:
    """A reply makes its caller runnable, and acting on the reply is the first thing that the caller
    then does. So it is done once the caller sleeps again, or has run for a while."""
    age = trio.current_time() - reply.sent
    if age > WAKING_SECONDS:
        return True
    if not (state := callers.state_of(reply.pid)):
        return age > UNSEEN_WAKING_SECONDS
    if state != b"R":
        return True
    runtime = callers.runtime_of(reply.pid)
    if reply.runtime is None:
        reply.runtime = runtime
    return runtime > reply.runtime + WAKING_NANOSECONDS
