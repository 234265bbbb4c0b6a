"""The names by which a call in the kernel may still know each inode. No I/O, and no clock.

Time passes in ticks, so that a mount that was paused forgets nothing.
"""

import stat
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sectorfs.mount.cache.metadata import Name
from sectorfs.protocol.namespace import Attr

TICK_SECONDS = 0.25
HOLD_TICKS = 6  # the kernel's time-out, and time for a call that began just before its end


@dataclass(eq=False, slots=True)
class DentryStamp:
    tick: int


@dataclass(slots=True)
class _Names:
    ctime: int | None  # the inode's, when all of these were last known to be right
    stamps: dict[Name, DentryStamp] = field(default_factory=dict)  # the latest last


class DentrySnapshot(NamedTuple):
    """Keeps the names that were held when a lookup arrived, however long its answer takes."""

    tick: int
    names: Mapping[int, _Names]


class DentryTracker:
    def __init__(self) -> None:
        self._now = DentryStamp(0)
        self._new: dict[int, _Names] = {}
        self._old: dict[int, _Names] = {}
        self.snapshot = DentrySnapshot(0, ChainMap(self._new, self._old))

    def tick(self) -> None:
        self._now = DentryStamp(self._now.tick + 1)
        if self._now.tick % HOLD_TICKS == 0:
            self._old, self._new = self._new, {}
        self.snapshot = DentrySnapshot(self._now.tick, ChainMap(self._new, self._old))

    def suspect_aliases(
        self, name: Name, attr: Attr, since: DentrySnapshot | None = None
    ) -> Iterator[Name]:
        """The inode's other held names, if it may have lost any. The latest come first."""
        since = since or self.snapshot
        names = self._find(attr.ino) or since.names.get(attr.ino)
        # Any change of an inode's names changes its ctime.
        if names is None or (has_links(attr) and names.ctime == attr.ctime):
            return
        for other, stamp in reversed(names.stamps.items()):
            if stamp.tick < since.tick - HOLD_TICKS:
                return
            if other != name:
                yield other

    def note(self, name: Name, attr: Attr) -> bool:
        """The kernel is told of a name. Returns whether it may cache it: not beside a rival."""
        if self._find(attr.ino) is None:
            self._new[attr.ino] = _Names(attr.ctime, {name: self._now})
            return True
        is_alone = not any(self.suspect_aliases(name, attr))
        self._put(name, attr.ino, self._now)
        if is_alone:
            self.confirm(attr)
        return is_alone

    def confirm(self, attr: Attr) -> None:
        """None of the inode's held names is out of date."""
        if names := self._find(attr.ino):
            names.ctime = attr.ctime

    def mark_changed(self, name: Name, ino: int) -> DentryStamp | None:
        """The name has changed. If it is held, returns what `dropped` needs."""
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

    def _find(self, ino: int) -> _Names | None:
        return self._new.get(ino) or self._old.get(ino)

    def _put(self, name: Name, ino: int, stamp: DentryStamp) -> None:
        if ino not in self._new:
            names = self._new[ino] = self._old.pop(ino)
            oldest = self._now.tick - 2 * HOLD_TICKS
            names.stamps = {each: its for each, its in names.stamps.items() if its.tick >= oldest}
        self._new[ino].stamps.pop(name, None)
        self._new[ino].stamps[name] = stamp


def has_links(attr: Attr) -> bool:
    return attr.nlink > 1 and not stat.S_ISDIR(attr.mode)
