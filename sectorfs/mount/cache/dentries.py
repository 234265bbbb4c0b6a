"""Tracking the names (dentries) by which the kernel may know each inode. No I/O, and no clock.

What the kernel does: a system call keeps each name that it has looked up until it returns, even if
the name times out or another host renames it meanwhile. And if the kernel has two names for one
inode, it takes them for hard links, and reports a rename of one to the other as done.

The rule is that a name counts as *held* from the reply that gives it to the kernel until the kernel
has dropped it, or until no call can still be using it. While an inode is held by a name that it may
have lost, the kernel may not cache another name for it. `ops.placeholders` decides what a lookup
of that other name gets.

Time is counted in ticks of the running mount, so that a mount that was paused forgets nothing.
"""

import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from sectorfs.mount.cache.metadata import Name
from sectorfs.mount.cache.protocol import HOLD_TICKS
from sectorfs.protocol.namespace import Attr


@dataclass(eq=False, slots=True)
class DentryStamp:
    """When a name was given to the kernel. Its identity shows whether it was given again."""

    tick: int


class _InodeNames(Struct, gc=False):  # one is made for each entry of a listing
    """The held names of one inode."""

    ctime: int | None  # the inode's ctime when all of these were last known to be right
    stamps: dict[Name, DentryStamp]  # oldest first


class DentrySnapshot(NamedTuple):
    """Keeps the names that were held when a lookup arrived, however long the master takes."""

    tick: int
    new: dict[int, _InodeNames]
    old: dict[int, _InodeNames]


class DentryTracker:
    """The held names of every inode that the kernel has lately been given."""

    def __init__(self) -> None:
        self._now = DentryStamp(0)
        # Two generations, by inode. An inode that is not used for a whole one is forgotten.
        self._new: dict[int, _InodeNames] = {}
        self._old: dict[int, _InodeNames] = {}
        self.snapshot = DentrySnapshot(0, self._new, self._old)

    def tick(self) -> None:
        self._now = DentryStamp(self._now.tick + 1)
        if self._now.tick % HOLD_TICKS == 0:
            self._old, self._new = self._new, {}
        self.snapshot = DentrySnapshot(self._now.tick, self._new, self._old)

    def suspect_aliases(
        self, name: Name, attr: Attr, since: DentrySnapshot | None = None
    ) -> Iterator[Name]:
        """Yields the inode's other held names, newest first, if it may have lost any of them."""
        since = since or self.snapshot
        names = self._find(attr.ino) or since.new.get(attr.ino) or since.old.get(attr.ino)
        # Any change of an inode's names changes its ctime.
        if names is None or (has_links(attr) and names.ctime == attr.ctime):
            return
        for other, stamp in reversed(names.stamps.items()):
            if stamp.tick < since.tick - HOLD_TICKS:
                return
            if other != name:
                yield other

    def note(self, name: Name, attr: Attr) -> bool:
        """Records that the kernel is given a name. Returns whether it may cache the name, which it
        may not while the inode has a suspect alias."""
        names = self._new.get(attr.ino) or self._old.get(attr.ino)
        if names is None or (name in names.stamps and len(names.stamps) == 1):
            self._new[attr.ino] = names = names or _InodeNames(None, {})
            names.ctime, names.stamps[name] = attr.ctime, self._now
            return True
        is_alone = not any(self.suspect_aliases(name, attr))
        self._put(name, attr.ino, self._now)
        if is_alone:
            self.confirm(attr)
        return is_alone

    def folder_of(self, ino: int) -> int:
        """Returns the folder of the inode's newest held name, or 0 if it has none."""
        names = self._find(ino)
        return next(reversed(names.stamps))[0] if names and names.stamps else 0

    def confirm(self, attr: Attr) -> None:
        """Records that none of the inode's held names is out of date."""
        if names := self._find(attr.ino):
            names.ctime = attr.ctime

    def mark_changed(self, name: Name, ino: int) -> DentryStamp | None:
        """Records that the name has changed. If it is held, returns the stamp for `dropped`."""
        if not (names := self._find(ino)) or name not in names.stamps:
            return None
        names.ctime = None
        self._put(name, ino, stamp := DentryStamp(self._now.tick))
        return stamp

    def dropped(self, name: Name, ino: int, stamp: DentryStamp) -> None:
        """Called once the kernel has dropped the name. A newer reply may have given it back."""
        if (names := self._find(ino)) and names.stamps.get(name) is stamp:
            del names.stamps[name]

    def moved(self, ino: int, name: Name, new_name: Name | None) -> None:
        """The kernel has itself renamed a name, or removed it."""
        if (names := self._find(ino)) and names.stamps.pop(name, None) and new_name:
            self._put(new_name, ino, self._now)

    def _find(self, ino: int) -> _InodeNames | None:
        return self._new.get(ino) or self._old.get(ino)

    def _put(self, name: Name, ino: int, stamp: DentryStamp) -> None:
        if ino not in self._new:
            names = self._new[ino] = self._old.pop(ino)
            oldest = self._now.tick - 2 * HOLD_TICKS
            names.stamps = {each: its for each, its in names.stamps.items() if its.tick >= oldest}
        self._new[ino].stamps.pop(name, None)
        self._new[ino].stamps[name] = stamp


def has_links(attr: Attr) -> bool:
    """Whether the inode has several hard links."""
    return attr.nlink > 1 and not stat.S_ISDIR(attr.mode)
