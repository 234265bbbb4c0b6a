"""What the kernel may take an open file's size to be. No I/O, and no clock.

The kernel fills a page with zeros from where our answer to a read ends, and shows a reader all of a
page that lies within its idea of the size. So that size must never pass those zeros:

- It grows with the attributes that we tell, and with each write. The kernel drops pages only
  afterwards, if at all. So no larger size is told, and no write past the zeros is answered, until
  we have had that page dropped.
- It shrinks with attributes, or with a short answer to a read. The kernel ignores either if a
  notice or a write has come between its asking and its caller's waking. So those wait for the
  caller. And a read that is shorter than the kernel may expect is refused, since it is not known
  when the kernel asked: the kernel then asks again, while nothing else is let through.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

REPEATING_SECONDS = 0.4  # for the kernel to repeat a read
WAKING_SECONDS = 0.7  # the longest that a caller is taken to need for waking


class ReplyKind(Enum):
    ATTRIBUTES = auto()
    SHORT_READ = auto()
    CHANGE = auto()  # to a truncation or a setattr, which the kernel never ignores


@dataclass(eq=False, slots=True)
class SizeReply:
    """One that gives the kernel a size, from its request until its caller has woken."""

    pid: int
    kind: ReplyKind
    attr_version: int  # before its request
    limit: float  # where the zeros began then
    size: int = 0  # raised by any larger size that is told after it
    sent: float = math.inf
    runtime: int | None = None  # the caller's, when it was first found not to be asleep


@dataclass(eq=False, slots=True)
class PageDrop:
    zeros_from: float = math.inf  # among the pages that were read since it began


class KernelSize:
    def __init__(self, ceiling: int, zeros_from: float = math.inf) -> None:
        self.ceiling = ceiling  # the kernel's size is no larger
        self.zeros_from = zeros_from  # no cached page is filled up from an earlier position
        self.replies: list[SizeReply] = []
        self._known = -1  # the kernel's size, if that is certain
        self._earlier_ceiling = 0  # before attributes lowered it, which may have been ignored
        self._attr_version = 0  # notices and writes
        self._drops: list[PageDrop] = []
        self._refused: list[range] = []  # since the last disturbance
        self._replied_since_refusal = 0
        self._found_end = 0
        self._repeaters: dict[int, float] = {}  # by pid, until when each is waited for

    @property
    def is_settled(self) -> bool:
        return not (self.replies or self._repeaters)

    @property
    def may_hold_back(self) -> bool:
        """Whether a request that has yet to be answered came while a page held zeros."""
        return any(one.sent == math.inf and one.limit < math.inf for one in self.replies)

    def heard_from(self, pid: int, *, reading: bool = False) -> None:
        """A thread that makes a request has taken in its earlier replies."""
        if pid and self.replies:
            for reply in [one for one in self.replies if one.pid == pid and one.sent < math.inf]:
                self.taken(reply)
        if not reading:
            self._repeaters.pop(pid, None)

    def begin(self, pid: int, kind: ReplyKind, now: float) -> SizeReply:
        self.heard_from(pid)
        for old in [one for one in self.replies if now > one.sent + WAKING_SECONDS]:
            self.taken(old)
        self.replies.append(reply := SizeReply(pid, kind, self._attr_version, self.zeros_from))
        return reply

    def reply_size(self, reply: SizeReply, size: int, now: float) -> int:
        """Returns the size that may be told. If a drop has overtaken the request, the kernel will
        keep its size, and the caller must not be shown a larger one to map."""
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
        if reply.sent == math.inf and reply in self.replies:
            self.replies.remove(reply)

    def taken(self, reply: SizeReply) -> None:
        self.replies.remove(reply)
        if reply.kind is ReplyKind.CHANGE or reply.attr_version == self._attr_version:
            may_be_ignored = reply.kind is ReplyKind.ATTRIBUTES
            self._earlier_ceiling = may_be_ignored * max(self._earlier_ceiling, self.ceiling)
            self.ceiling = min(self.ceiling, reply.size)
            if reply.kind is not ReplyKind.SHORT_READ and all(
                r.sent == math.inf for r in self.replies
            ):
                self._known = self.ceiling

    def may_be_ignored(self, reply: SizeReply) -> None:
        """A notice is on its way, and may reach the kernel after the request."""
        reply.attr_version = -1

    def bump_attr_version(self) -> None:
        self._attr_version += 1
        self._refused.clear()

    def expect_growth(self, end: int) -> None:
        if end > self.ceiling:
            self._known = -1
        self._raise_ceiling(end)

    def grown(self, end: int) -> None:
        """This mount has made the file at least that long, and the cached zeros are true to it."""
        self._raise_ceiling(end)
        self.zeros_from = max(self.zeros_from, end)
        for drop in self._drops:
            drop.zeros_from = max(drop.zeros_from, end)

    def begin_drop(self) -> PageDrop:
        """Of all pages from `zeros_from` on, at least."""
        self._drops.append(drop := PageDrop())
        return drop

    def end_drop(self, drop: PageDrop) -> None:
        self._drops.remove(drop)
        self.zeros_from = max(self.zeros_from, drop.zeros_from)

    def asked_for(self, start: int, *, is_read_ahead: bool = False) -> None:
        """The kernel reads no page that lies beyond its size. And read-ahead can be refused
        unnoticed, so it is used to make sure of a smaller size."""
        if self.ceiling < self._earlier_ceiling and (is_read_ahead or self.ceiling <= start):
            self.expect_growth(self._earlier_ceiling)

    def read_ended(self, end: int) -> None:
        self.zeros_from = min(self.zeros_from, end)
        for drop in self._drops:
            drop.zeros_from = min(drop.zeros_from, end)

    def is_repeat(self, start: int, end: int) -> bool:
        """A refused read had its pages locked, so this one was asked for after the refusal."""
        return any(start < each.stop and each.start < end for each in self._refused)

    def may_shrink(self, pid: int, start: int, stop: int, end: int, now: float) -> bool:
        """Whether a read of `start` to `stop` may be answered, though it ends before `ceiling`."""
        if not self.is_repeat(start, stop) or self._replied_since_refusal > end:
            return False
        reply = self.begin(pid, ReplyKind.SHORT_READ, now)
        reply.size, reply.sent = end, now
        self._replied_since_refusal = end
        self._known = -1
        return True

    def expect_repeat(self, pid: int, now: float, end: int | None = None) -> None:
        """Of a read that has found the file to end at `end`."""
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
