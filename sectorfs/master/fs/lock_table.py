"""The rules of fcntl and flock locks. No I/O happens here.

A lock belongs to an owner in a session. An owner's locks on a file never overlap, and those of
one kind that touch are one lock.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from sectorfs.protocol.files import Lock, LockKind

Owner = tuple[bytes, int, bool]  # a session, the kernel's owner there, and whether of flock locks


class SessionLock(NamedTuple):
    """A lock that is held or wanted."""

    session: bytes
    lock: Lock

    @property
    def owner(self) -> Owner:
        return self.session, self.lock.owner, self.lock.flock

    def excludes(self, other: "SessionLock") -> bool:
        one, two = self.lock, other.lock
        return (
            one.start < two.end
            and two.start < one.end
            and one.flock == two.flock
            and LockKind.EXCLUSIVE in (one.kind, two.kind)
            and self.owner != other.owner
        )


class FileLocks:
    """The locks on one file. A request looks only at those near its range."""

    def __init__(self) -> None:
        self.count = 0
        # Each lock is in one list of each, and the lists are in order of start.
        self._by_session: dict[bytes, dict[Owner, list[SessionLock]]] = {}
        self._by_class: dict[tuple[bool, LockKind, int], list[SessionLock]] = {}

    def all(self) -> list[SessionLock]:
        return [held for session in self._by_session for held in self.of_session(session)]

    def of_session(self, session: bytes) -> list[SessionLock]:
        return [held for own in self._by_session.get(session, {}).values() for held in own]

    def conflicts(self, wanted: SessionLock) -> Iterator[SessionLock]:
        lock = wanted.lock
        for (flock, kind, bits), locks in self._by_class.items() if lock.kind else ():
            if flock == lock.flock and LockKind.EXCLUSIVE in (kind, lock.kind):
                first = bisect.bisect_right(locks, lock.start - (1 << bits), key=_start)
                for index in range(first, bisect.bisect_left(locks, lock.end, key=_start)):
                    if locks[index].excludes(wanted):
                        yield locks[index]

    def change_for(self, wanted: SessionLock) -> tuple[list[SessionLock], list[SessionLock]]:
        """The locks to remove and those to add, in order to set `wanted`."""
        session, lock = wanted
        own = self._by_session.get(session, {}).get(wanted.owner, [])
        first = bisect.bisect_left(own, lock.start, key=lambda held: held.lock.end)
        touched = own[first : bisect.bisect_right(own, lock.end, key=_start)]
        start, end, result = lock.start, lock.end, []
        for _, old in touched:
            if old.kind == lock.kind:
                start, end = min(start, old.start), max(end, old.end)
                continue
            if old.start < lock.start:
                result.append(SessionLock(session, replace(old, end=lock.start)))
            if lock.end < old.end:
                result.append(SessionLock(session, replace(old, start=lock.end)))
        if lock.kind:
            result.append(SessionLock(session, replace(lock, start=start, end=end)))
        return (
            [held for held in touched if held not in result],
            [held for held in result if held not in touched],
        )

    def change(self, removed: Iterable[SessionLock], added: Iterable[SessionLock]) -> None:
        for held in removed:
            owners = self._by_session[held.session]
            _remove(owners[held.owner], held)
            _remove(self._by_class[_class_of(held)], held)
            if not self._by_class[_class_of(held)]:
                del self._by_class[_class_of(held)]
            if not owners[held.owner]:
                del owners[held.owner]
            if not owners:
                del self._by_session[held.session]
            self.count -= 1
        for held in added:
            own = self._by_session.setdefault(held.session, {}).setdefault(held.owner, [])
            bisect.insort(own, held, key=_order)
            bisect.insort(self._by_class.setdefault(_class_of(held), []), held, key=_order)
            self.count += 1


def would_deadlock(
    held: Mapping[int, FileLocks],
    waits: Mapping[Owner, Iterable[tuple[int, SessionLock]]],
    ino: int,
    new: SessionLock,
) -> bool:
    """Whether `new` would wait, through others, for its own owner. Never so for flock."""
    seen = set()
    ahead = [] if new.lock.flock else [(ino, new)]
    while ahead:
        ino, wanted = ahead.pop()
        for blocker in held[ino].conflicts(wanted) if ino in held else ():
            if blocker.owner == new.owner:
                return True
            if blocker.owner not in seen:
                seen.add(blocker.owner)
                ahead += waits.get(blocker.owner, ())
    return False


def _class_of(held: SessionLock) -> tuple[bool, LockKind, int]:
    """Groups locks by length, which bounds how far before a range an overlapping one starts."""
    lock = held.lock
    return lock.flock, lock.kind, (lock.end - lock.start).bit_length()


def _start(held: SessionLock) -> int:
    return held.lock.start


def _order(held: SessionLock) -> tuple[int, Owner]:
    return held.lock.start, held.owner


def _remove(locks: list[SessionLock], held: SessionLock) -> None:
    del locks[bisect.bisect_left(locks, _order(held), key=_order)]
