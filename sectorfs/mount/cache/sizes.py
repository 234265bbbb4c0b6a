"""Tracking the size that the kernel may have for an open file. No I/O, and no clock.

What the kernel does:

- When a read returns less than it asked for, the kernel pads the page with zeros and caches it. It
  shows a reader all of a cached page that lies within its own size for the file. So if that size
  ever reaches into the padding, the reader gets zeros that nobody wrote.
- Its size grows with a reply that has attributes, and with each write. It drops the padded page
  only afterwards, if at all.
- Its size shrinks with a reply that has attributes, or with a short read. But it ignores such a
  reply if the inode's attribute version (`attr_version` in its source) has changed between the
  request and the caller's waking. Every notice and every write changes that version. It also
  ignores such replies for as long as one of its own truncations is under way.

The rule is that the kernel's size never passes the start of any padding. So:

- No larger size is replied, and no write past the padding returns, until that page is dropped.
  Meanwhile the size is *held back*: replies give the position where the padding starts.
- Notices and writes wait until the callers have woken, so that no smaller size is ignored.
- A read that ends before the kernel's size is refused, since the mount cannot know when the kernel
  sent it, nor therefore whether the kernel will heed its end. The kernel then repeats the read, and
  no notice or write is let through until the repeat has its reply.

This module does the bookkeeping, and `pages` does the waiting.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from sectorfs.mount.cache.protocol import REPEATING_SECONDS, WAKING_SECONDS


class ReplyKind(Enum):
    """The ways in which a reply gives the kernel a size."""

    ATTRIBUTES = auto()
    SHORT_READ = auto()
    CHANGE = auto()  # to a truncation or a setattr, which the kernel never ignores


@dataclass(eq=False, slots=True)
class SizeReply:
    """A reply that gives the kernel a size. It is tracked from its request until its caller has
    woken."""

    pid: int
    kind: ReplyKind
    attr_version: int  # when its request came
    limit: float  # where the padding began then
    size: int = 0  # raised by any larger size that is replied after it
    sent: float = math.inf  # when; infinite until then
    runtime: int | None = None  # the caller's CPU time, when it was first seen to be runnable


@dataclass(eq=False, slots=True)
class PageDrop:
    """A drop of pages that is under way."""

    zeros_from: float = math.inf  # for the pages read since it began, which may outlast it


class KernelSize:
    """What the mount knows of the kernel's size for one open file, and of its padded pages."""

    def __init__(self, ceiling: int, zeros_from: float = math.inf) -> None:
        self.ceiling = ceiling  # the kernel's size is no larger
        self.zeros_from = zeros_from  # no cached page has padding before this position
        self.replies: list[SizeReply] = []
        self._known = -1  # the kernel's size, if that is certain
        self._earlier_ceiling = 0  # before attributes lowered it, which may have been ignored
        self._attr_version = 0  # counts the notices and writes
        self._drops: list[PageDrop] = []
        self._refused: list[range] = []  # the reads refused at this attribute version
        self._replied_since_refusal = 0  # the largest size
        self._found_end = 0  # where the latest short read found the file to end
        self._repeaters: dict[int, float] = {}  # until when each pid's repeat of a read is awaited

    @property
    def is_settled(self) -> bool:
        """Whether no reply is being tracked, and no repeat of a read is awaited."""
        return not (self.replies or self._repeaters)

    @property
    def is_being_changed(self) -> bool:
        """Whether a truncation or a setattr has yet to return to its caller."""
        return any(one.kind is ReplyKind.CHANGE for one in self.replies)

    @property
    def may_hold_back(self) -> bool:
        """Whether a request that still awaits its reply came while a page had padding."""
        return any(one.sent == math.inf and one.limit < math.inf for one in self.replies)

    def heard_from(self, pid: int, *, reading: bool = False) -> None:
        """A thread that makes a request has taken in its earlier replies."""
        if pid and self.replies:
            for reply in [one for one in self.replies if one.pid == pid and one.sent < math.inf]:
                self.delivered(reply)
        if not reading:
            self._repeaters.pop(pid, None)

    def begin(self, pid: int, kind: ReplyKind, now: float) -> SizeReply:
        """Starts to track the reply to a request that has just come."""
        self.heard_from(pid)
        if self.replies:
            for old in [one for one in self.replies if now > one.sent + WAKING_SECONDS]:
                self.delivered(old)
        self.replies.append(reply := SizeReply(pid, kind, self._attr_version, self.zeros_from))
        return reply

    def reply_size(self, reply: SizeReply, size: int, now: float) -> int:
        """Returns the size that the reply may give, for a file of `size`. If a drop has overtaken
        the request, the kernel will keep its old size, so the caller must not be shown a larger one
        that it might map."""
        limit = reply.limit if reply.kind is ReplyKind.ATTRIBUTES else math.inf
        size = int(min(size, self.zeros_from, limit))
        if size == self._known == self.ceiling:
            self.replies.remove(reply)
            return size
        self._raise_ceiling(size)
        self._replied_since_refusal = max(self._replied_since_refusal, size)
        self._known = -1
        reply.size, reply.sent = size, now
        return size

    def abandon(self, reply: SizeReply) -> None:
        """Stops tracking a reply if it was never sent, as when the request failed."""
        if reply.sent == math.inf and reply in self.replies:
            self.replies.remove(reply)

    def delivered(self, reply: SizeReply) -> None:
        """The caller has woken, so the kernel has now heeded the reply or ignored it."""
        self.replies.remove(reply)
        if reply.kind is ReplyKind.ATTRIBUTES and self.replies and self.is_being_changed:
            return
        if reply.kind is ReplyKind.CHANGE or reply.attr_version == self._attr_version:
            may_be_ignored = reply.kind is ReplyKind.ATTRIBUTES
            self._earlier_ceiling = may_be_ignored * max(self._earlier_ceiling, self.ceiling)
            self.ceiling = min(self.ceiling, reply.size)
            if reply.kind is not ReplyKind.SHORT_READ and all(
                r.sent == math.inf for r in self.replies
            ):
                self._known = self.ceiling

    def may_be_ignored(self, reply: SizeReply) -> None:
        """A notice or a write is under way, and may reach the kernel after this request."""
        reply.attr_version = -1

    def bump_attr_version(self) -> None:
        """Records a notice or a write. The kernel ignores the sizes in replies to earlier
        requests."""
        self._attr_version += 1
        self._refused.clear()

    def expect_growth(self, end: int) -> None:
        """The kernel's size may be about to grow to `end`."""
        if end > self.ceiling:
            self._known = -1
        self._raise_ceiling(end)

    def write_came(self, end: int) -> None:
        """The kernel ignores sizes from the start of a write that extends the file through its
        pages, which is before the mount hears of it. So the latest smaller size may not count."""
        self.expect_growth(min(self._earlier_ceiling, end))

    def grown(self, end: int) -> None:
        """This mount has made the file at least `end` long, so cached zeros before it are real."""
        self._raise_ceiling(end)
        self.zeros_from = max(self.zeros_from, end)
        for drop in self._drops:
            drop.zeros_from = max(drop.zeros_from, end)

    def begin_drop(self) -> PageDrop:
        """The drop must cover at least all the pages from `zeros_from` on."""
        self._drops.append(drop := PageDrop())
        return drop

    def end_drop(self, drop: PageDrop) -> None:
        self._drops.remove(drop)
        self.zeros_from = max(self.zeros_from, drop.zeros_from)

    def asked_for(self, start: int, *, is_read_ahead: bool = False) -> None:
        """The kernel reads no page beyond its size, so a read there shows that it ignored a smaller
        size. Read-ahead is treated in the same way, since no program notices its refusal and the
        repeat makes the smaller size certain."""
        if self.ceiling < self._earlier_ceiling and (is_read_ahead or self.ceiling <= start):
            self.expect_growth(self._earlier_ceiling)

    def read_ended(self, end: int) -> None:
        """A read has ended short at `end`, so the kernel pads its page from there."""
        self.zeros_from = min(self.zeros_from, end)
        for drop in self._drops:
            drop.zeros_from = min(drop.zeros_from, end)

    def is_repeat(self, start: int, end: int) -> bool:
        """Whether the read overlaps a refused one. That one had its pages locked, so the kernel
        sent this one after the refusal."""
        refused = self._refused
        return bool(refused) and any(start < each.stop and each.start < end for each in refused)

    def may_shrink(self, pid: int, start: int, stop: int, end: int, now: float) -> bool:
        """Whether a read from `start` to `stop` may have its reply, though the file ends at `end`,
        before `ceiling`. If so, the reply is tracked as one that gives a size."""
        if not self.is_repeat(start, stop) or self._replied_since_refusal > end:
            return False
        reply = self.begin(pid, ReplyKind.SHORT_READ, now)
        reply.size, reply.sent = end, now
        self._replied_since_refusal = end
        self._known = -1
        return True

    def expect_repeat(self, pid: int, now: float, end: int | None = None) -> None:
        """Keeps the file from being quiet until `pid` repeats a read, which found the file to end
        at `end`."""
        self._found_end = self._found_end if end is None else end
        self._repeaters[pid] = now + REPEATING_SECONDS

    def refused(self, start: int, stop: int, end: int) -> None:
        if self._replied_since_refusal > end:
            self._refused.clear()
        if not self._refused:
            self._replied_since_refusal = 0
        self._refused.append(range(start, stop))

    def awaits_repeat(self, now: float) -> bool:
        if self.ceiling <= self._found_end or now >= max(self._repeaters.values(), default=0):
            self._repeaters.clear()
        return bool(self._repeaters)

    def _raise_ceiling(self, size: int) -> None:
        self.ceiling = max(self.ceiling, size)
        for reply in self.replies:
            reply.size = max(reply.size, size)
