"""Keeping the kernel's names, attributes and pages true to the cluster, as `protocol` says."""

import contextlib
import errno
import functools
import math
import stat
from collections.abc import Callable
from dataclasses import dataclass

import pyfuse3
import trio
from cachetools import LRUCache
from msgspec.structs import replace

from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.cache.acls import KnownAcls, acls_differ
from sectorfs.mount.cache.dentries import DentryTracker
from sectorfs.mount.cache.metadata import AttrAnswer, ExpiringMap, MetadataCache, Name
from sectorfs.mount.cache.pages import FilePages
from sectorfs.mount.cache.protocol import (
    INSTANTIATION_SECONDS,
    POLL_SECONDS,
    SIZE_MEMORY_SECONDS,
    TICK_SECONDS,
    TRUST_SECONDS,
)
from sectorfs.mount.cache.sizes import KernelSize, ReplyKind, SizeReply
from sectorfs.mount.kernel.interface import Kernel, to_kernel
from sectorfs.protocol.namespace import JOBS_INO, Attr, Entry, GetAttr
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller, Invalidate

REMEMBERED_VERSIONS = 1 << 17
REMEMBERED_NODES = 1 << 16
_NOT_OPEN = contextlib.nullcontext()


async def _wait(event: trio.Event, until: float) -> None:
    with trio.move_on_at(until):
        await event.wait()


@dataclass(slots=True)
class _Replying:
    """Stops tracking a reply that was never sent. A generator would cost more than a setattr."""

    sizes: KernelSize
    reply: SizeReply

    def __enter__(self) -> SizeReply:
        return self.reply

    def __exit__(self, *_: object) -> None:
        self.sizes.abandon(self.reply)


class MountCaches:
    """All of one mount's caches, as the handlers use them.

    The `reply_*` methods make a reply for the kernel, and record what it may cache as a result. No
    notice is sent without need, since each can make the kernel ignore a size (see `sizes`).
    """

    def __init__(
        self, files: Files, changes: LoggedTree, kernel: Kernel, nursery: trio.Nursery
    ) -> None:
        self.metadata = MetadataCache()
        self.dentries = DentryTracker()
        self.acls = KnownAcls()
        self._with_acls = self.acls.attrs
        self._kernel = kernel
        self._files = files
        self._changes = changes
        self._nursery = nursery
        # All of these are by inode.
        # When the kernel was given attributes that it may cache, unless they were dropped since.
        self._attr_replied: ExpiringMap[int, float] = ExpiringMap(CACHE_SECONDS)
        self._forgotten: ExpiringMap[int, float] = ExpiringMap(INSTANTIATION_SECONDS)  # when
        # The version of the file that the kernel's pages hold.
        self._page_versions: LRUCache[int, int] = LRUCache(REMEMBERED_VERSIONS)
        self._pages: dict[int, FilePages] = {}  # of the open files
        self._closed_pages: dict[int, FilePages] = {}  # of those closed with notices on their way
        # The size that the kernel may have for a file that is not open.
        self._sizes_replied: ExpiringMap[int, int] = ExpiringMap(SIZE_MEMORY_SECONDS)
        self._unreported: set[int] = set()  # open files with a commit that the kernel has missed
        # The last attributes of all but regular files. The master is not told when a folder or a
        # pipe is open, so it does not keep a removed one, and yet fstat must still work.
        self._nodes: LRUCache[int, Attr] = LRUCache(REMEMBERED_NODES)
        self._mounted = False
        files.on_commit = self._committed
        files.on_stale = self._invalidate_pages
        changes.watch(self._logged, self._lost, self._listed_with_lease)

    def start(self) -> None:
        """Call it once the kernel can take notices."""
        self._mounted = True
        self._nursery.start_soon(self._count_ticks)
        self._nursery.start_soon(self._expire_acls)

    def detach(self) -> None:
        """Call it before unmounting."""
        self._mounted = False

    async def attr(self, caller: Caller, ino: int) -> AttrAnswer:
        """Returns the inode's attributes, from a lease, the cache or else the master."""
        now = trio.current_time()
        if leased := self._changes.attr(ino):
            return AttrAnswer(leased, now)
        if known := self.metadata.attr(ino, now):
            return known
        try:
            answer = AttrAnswer(await self._files.client.call(GetAttr(caller, ino)), now)
        except SectorError as error:
            if error.errno != errno.ESTALE or ino not in self._nodes:
                raise
            answer = AttrAnswer(replace(self._nodes[ino], nlink=0), now)
        self.metadata.note_attr(answer, trio.current_time())
        return answer

    async def acls_of(self, caller: Caller, ino: int) -> Attr:
        """Returns attributes whose ACLs and capability are as fresh as the kernel's attributes."""
        if known := self._with_acls.get(ino):
            return known
        answer = await self.attr(caller, ino)
        is_current = bool(self.metadata.trust(ino, answer, trio.current_time()))
        self.acls.note(answer.attr, is_current=is_current)
        return answer.attr

    def acls_changed(self, ino: int) -> None:
        now = trio.current_time()
        self.metadata.changed(ino, now)
        self.acls.changed(ino, is_open=ino in self._pages)
        # The kernel may have the ACLs cached without the attributes, so the next notice must go.
        self._attr_replied.put(ino, now, now)

    def replying(
        self, ino: int, pid: int, kind: ReplyKind
    ) -> contextlib.AbstractContextManager[SizeReply | None]:
        """Wraps the handling of a request whose reply gives the kernel the file's size."""
        pages = self._pages.get(ino)
        return _Replying(pages.sizes, pages.begin_reply(pid, kind)) if pages else _NOT_OPEN

    async def reply_current_attr(
        self, caller: Caller, ino: int, pid: int, is_statx: bool
    ) -> pyfuse3.EntryAttributes:
        """Makes the reply to a getattr."""
        if pages := self._pages.get(ino):
            await pages.before_replying()
        with self.replying(ino, pid, ReplyKind.ATTRIBUTES) as reply:
            answer = await self.attr(caller, ino)
            entry = self.reply_attr(answer, pid, reply)
        if is_statx:
            self._kernel.add_birth_time(answer.attr.btime)
        return entry

    def reply_attr(
        self, answer: AttrAnswer, pid: int = 0, reply: SizeReply | None = None
    ) -> pyfuse3.EntryAttributes:
        """Makes a reply with attributes, which include this mount's unsent changes."""
        now = trio.current_time()
        attr = self._changes.current(answer.attr)
        if seconds := self.metadata.note_attr(answer, now):
            self._attr_replied.put(attr.ino, now, now)
        if attr.acl or attr.default_acl or attr.capability or attr.ino in self._with_acls:
            self.acls.note(attr, is_current=bool(seconds))
        if not stat.S_ISREG(attr.mode):
            self._nodes[attr.ino] = attr
        elif not (pages := self._pages.get(attr.ino)):
            self._sizes_replied.put(attr.ino, attr.size, now)
            # It is not open, so the caller came by the name that it has just lost. With no links
            # the kernel would fail a `link` itself, although the name may lead to a new file.
            if not attr.nlink:
                return to_kernel(replace(attr, nlink=1))
        else:
            size = pages.reply_size(attr.size, pid, reply)
            if size > pages.gate.end and pages.gate.is_appending():
                self._send_attr_notice(attr.ino)  # so that the kernel ignores this reply
            if size < attr.size:
                return to_kernel(replace(attr, size=size))
        return to_kernel(attr, seconds)

    def reply_entry(self, name: Name, answer: AttrAnswer, pid: int = 0) -> pyfuse3.EntryAttributes:
        """Makes a reply with a name and its inode's attributes."""
        ino = answer.attr.ino
        before = self._with_acls.get(ino)
        entry = self.reply_attr(answer, pid)
        # The kernel drops an inode's ACLs as it renews the attributes, but not for a new name.
        if (after := self._with_acls.get(ino)) is not before and acls_differ(before, after):
            self._send_attr_notice(ino)
        entry.entry_timeout = self.metadata.note_name(name, answer, trio.current_time())
        if not self.dentries.note(name, answer.attr):
            entry.entry_timeout = 0
        if name[0] == JOBS_INO:
            entry.attr_timeout = 0
        return entry

    def reply_listed(
        self,
        folder: int,
        entries: list[Entry],
        asked: float,
        add: Callable[[Entry, pyfuse3.EntryAttributes], bool],
    ) -> None:
        """A quicker `reply_entry`, for as many entries as `add` accepts. None may have changed
        since they were asked for, and the folder must be one whose names the kernel caches."""
        now = trio.current_time()
        seconds = max(asked + TRUST_SECONDS - now, 0.0)
        when, sizes, count = self._attr_replied.latest(now), self._sizes_replied.latest(now), 0
        for entry in entries:
            attr = entry.attr
            is_plain = stat.S_ISREG(attr.mode) and attr.ino not in self._pages
            has_acls = attr.acl or attr.capability or attr.ino in self._with_acls
            if is_plain and not has_acls and not self._files.is_open(attr.ino):
                when[attr.ino], sizes[attr.ino] = now, attr.size
                reply = to_kernel(attr, seconds)
            else:
                reply = self.reply_attr(AttrAnswer(attr, asked))
            reply.entry_timeout = seconds if self.dentries.note((folder, entry.name), attr) else 0
            if not add(entry, reply):
                break
            count += 1
        self.metadata.note_listed(folder, entries[:count], asked, now)

    def reply_new_entry(self, name: Name, answer: AttrAnswer) -> pyfuse3.EntryAttributes:
        """Makes the reply for a name that this mount has just made."""
        self.metadata.made_here(name, answer.attr, trio.current_time())
        return self.reply_entry(name, answer)

    def forgotten(self, ino: int) -> None:
        """The kernel has evicted the inode, and its pages with it."""
        self._page_versions.pop(ino, None)
        self._nodes.pop(ino, None)
        self.acls.forgotten(ino)
        self.metadata.in_trash.discard(ino)
        self._forgotten.put(ino, trio.current_time(), trio.current_time())

    def attr_changed(self, ino: int) -> None:
        """This mount has changed the inode in a way that the kernel cannot foresee."""
        self.metadata.changed(ino, trio.current_time())
        if (known := self._with_acls.get(ino)) and known.capability:  # a write has removed it
            self.acls_changed(ino)
        if (pages := self._pages.get(ino)) and not pages.is_quiet():
            self._nursery.start_soon(self._drop_attr_when_quiet, ino)
        else:
            self._drop_attr(ino)

    def report_commits(self, ino: int) -> None:
        """Drops the attributes that this mount's commits have outdated. That is put off until a
        close or an fsync, since a notice for each commit would come in the midst of reads."""
        if ino in self._unreported:
            self._unreported.remove(ino)
            self.attr_changed(ino)

    async def invalidate(self, notice: Invalidate) -> None:
        """Handles the master's `Invalidate`. Returns when no path leads to what is out of date."""
        self._files.forget_layouts(notice.moved)
        until = trio.current_time() + CACHE_SECONDS
        for ino in self._pages.keys() & notice.inos:
            if pages := self._pages.get(ino):
                await pages.wait_until_quiet(until)
        for ino in notice.acls:
            self.acls_changed(ino)
        now = trio.current_time()
        async with trio.open_nursery() as nursery:
            for ino in notice.inos:
                self.metadata.changed(ino, now)
                if (pages := self._pages.get(ino)) and pages.may_be_cached:  # one notice drops both
                    is_held_up = functools.partial(self._files.is_being_written, ino)
                    nursery.start_soon(pages.before_acknowledging, until, is_held_up)
                elif not self._drop_attr(ino):
                    nursery.start_soon(self._drop_attr_once_instantiated, ino)
            for name in notice.entries:
                ino = self.metadata.ino_of(name)
                if (until := self.metadata.changed_elsewhere(name, now)) > now:
                    nursery.start_soon(_wait, self.drop_name(name, ino), until)
                elif self.dentries.mark_changed(name, ino):
                    self.drop_name(name, ino)
            self._files.invalidate(notice.inos)

    def drop_name(self, name: Name, ino: int) -> trio.Event:
        """Has the kernel drop a name that `ino` has lost. That takes the folder's lock, so once
        the event is set, no rename is using the name."""
        stamp, dropped = self.dentries.mark_changed(name, ino), trio.Event()

        async def drop() -> None:
            await self._kernel.drop_name(*name).finished.wait()
            if stamp:
                self.dentries.dropped(name, ino, stamp)
            dropped.set()

        self._nursery.start_soon(drop)
        return dropped

    def has_pages(self, attr: Attr) -> bool:
        """Whether the kernel may still have this version of the file."""
        return self._page_versions.get(attr.ino) == attr.version

    def size_replied(self, ino: int) -> int:
        """Returns the size that the kernel was lately given for a file, or 0."""
        return self._sizes_replied.get(ino, 0)

    def opened(self, attr: Attr) -> bool:
        """Records an open. Returns whether the kernel may keep its pages, being of this version."""
        current = self.has_pages(attr)
        if attr.ino not in self._pages:
            ceiling = max(attr.size, self._sizes_replied.get(attr.ino, 0))
            sizes = KernelSize(ceiling, attr.size if current else math.inf)
            self._pages[attr.ino] = FilePages(attr.ino, sizes, self._kernel, self._nursery)
        self._pages[attr.ino].openings += 1
        self._pages[attr.ino].may_be_cached |= current
        return current

    async def finish_opening(self, ino: int) -> None:
        """Waits for the notices from before the file's last close, which could make the kernel
        ignore a read's end."""
        if earlier := self._closed_pages.get(ino):
            await earlier.finish_notices()
            self._pages[ino].sizes.bump_attr_version()

    def pages(self, ino: int) -> FilePages:
        """Returns the pages of a file, which must be open."""
        return self._pages[ino]

    def probed(self, ino: int, pid: int) -> bool:
        return ino in self._pages and self._pages[ino].probed(pid)

    async def extended(self, attr: Attr) -> None:
        """A truncation may have extended the file, and its caller must be given the whole size."""
        if pages := self._pages.get(attr.ino):
            await pages.extended(attr.size, attr.size)

    def note_version(self, ino: int, version: int) -> None:
        """Records which version of the file the kernel's pages hold."""
        self._page_versions[ino] = version

    def closed(self, ino: int) -> None:
        pages = self._pages[ino]
        pages.openings -= 1
        if not pages.openings:
            del self._pages[ino]
            if pages.has_notices:
                self._closed_pages[ino] = pages
                self._nursery.start_soon(self._forget_pages, ino, pages)
            self._sizes_replied.put(ino, pages.sizes.ceiling, trio.current_time())
        self.report_commits(ino)

    async def _forget_pages(self, ino: int, pages: FilePages) -> None:
        await pages.finish_notices()
        if self._closed_pages.get(ino) is pages:
            del self._closed_pages[ino]

    def _invalidate_pages(self, ino: int) -> None:
        if pages := self._pages.get(ino):
            self._page_versions.pop(ino, None)
            pages.invalidate()

    def _logged(self, ino: int) -> None:
        self.metadata.changed(ino, trio.current_time())

    def _listed_with_lease(self, entries: list[Entry], asked: float) -> None:
        now = trio.current_time()
        for entry in entries:
            self.metadata.note_attr(AttrAnswer(entry.attr, asked), now)

    def _lost(self, ino: int) -> None:
        """The master never had a version that the kernel was shown, and may give its number to
        other content."""
        self._page_versions.pop(ino, None)
        self._invalidate_pages(ino)
        self.metadata.all_changed(trio.current_time())
        self.attr_changed(ino)

    def _committed(self, ino: int) -> None:
        self.metadata.changed(ino, trio.current_time())
        self._unreported.add(ino)

    def _drop_attr(self, ino: int) -> bool:
        """Sends a notice if the kernel may have the attributes cached. Returns False if it was
        given the inode but does not have it."""
        now = trio.current_time()
        if self._mounted and now < self._attr_replied.get(ino, -math.inf) + CACHE_SECONDS:
            if not self._send_attr_notice(ino):
                return False
            self._attr_replied.put(ino, -math.inf, now)
        return True

    def _send_attr_notice(self, ino: int) -> bool:
        if pages := self._pages.get(ino):
            pages.sizes.bump_attr_version()
        return self._kernel.drop_attributes(ino)

    async def _drop_attr_when_quiet(self, ino: int) -> None:
        if pages := self._pages.get(ino):
            await pages.wait_until_quiet()
        self._drop_attr(ino)

    async def _drop_attr_once_instantiated(self, ino: int) -> None:
        """The kernel makes an inode only when the caller of the lookup wakes, and a notice before
        then is lost. So this tries again."""
        replied = self._attr_replied.get(ino, -math.inf)
        while self._forgotten.get(ino, -math.inf) < replied:
            if self._drop_attr(ino) or trio.current_time() > replied + INSTANTIATION_SECONDS:
                return
            await trio.sleep(POLL_SECONDS)

    async def _count_ticks(self) -> None:
        while True:
            await trio.sleep(TICK_SECONDS)
            self.dentries.tick()

    async def _expire_acls(self) -> None:
        while True:
            await trio.sleep(2 * CACHE_SECONDS)
            self.acls.expire()
