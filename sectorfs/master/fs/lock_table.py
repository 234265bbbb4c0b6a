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

    def of_session(self, session: bytes) -> list[SessionLock]:
        return [claim for own in self._by_session.get(session, {}).values() for claim in own]

    def conflicts(self, wanted: SessionLock) -> Iterator[SessionLock]:
        lock = wanted.lock
        for (flock, kind, bits), claims in self._by_class.items() if lock.kind else ():
            if flock == lock.flock and LockKind.EXCLUSIVE in (kind, lock.kind):
                first = bisect.bisect_right(claims, lock.start - (1 << bits), key=_start)
                for index in range(first, bisect.bisect_left(claims, lock.end, key=_start)):
                    if claims[index].excludes(wanted):
                        yield claims[index]

    def change_for(self, wanted: SessionLock) -> tuple[list[SessionLock], list[SessionLock]]:
        """The locks that go and those that come, when `wanted` meets no conflict and is set."""
        session, lock = wanted
        own = self._by_session.get(session, {}).get(wanted.owner, [])
        first = bisect.bisect_left(own, lock.start, key=lambda claim: claim.lock.end)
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
            [claim for claim in touched if claim not in result],
            [claim for claim in result if claim not in touched],
        )

    def change(self, going: Iterable[SessionLock], coming: Iterable[SessionLock]) -> None:
        for claim in going:
            owners = self._by_session[claim.session]
            _remove(owners[claim.owner], claim)
            _remove(self._by_class[_class_of(claim)], claim)
            if not self._by_class[_class_of(claim)]:
                del self._by_class[_class_of(claim)]
            if not owners[claim.owner]:
                del owners[claim.owner]
            if not owners:
                del self._by_session[claim.session]
            self.count -= 1
        for claim in coming:
            own = self._by_session.setdefault(claim.session, {}).setdefault(claim.owner, [])
            bisect.insort(own, claim, key=_order)
            bisect.insort(self._by_class.setdefault(_class_of(claim), []), claim, key=_order)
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


def _class_of(claim: SessionLock) -> tuple[bool, LockKind, int]:
    """Locks of about one length, so that those which reach into a range start just before it."""
    lock = claim.lock
    return lock.flock, lock.kind, (lock.end - lock.start).bit_length()


def _start(claim: SessionLock) -> int:
    return claim.lock.start


def _order(claim: SessionLock) -> tuple[int, Owner]:
    return claim.lock.start, claim.owner


def _remove(claims: list[SessionLock], claim: SessionLock) -> None:
    del claims[bisect.bisect_left(claims, _order(claim), key=_order)]
