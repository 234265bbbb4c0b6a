"""The rules of fcntl and flock locks. No I/O happens here.

A lock belongs to an owner in a session. An owner's locks on a file never overlap, and those of
one kind that touch are one lock.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sectorfs.protocol.files import Lock, LockKind


class Claim(NamedTuple):
    """A lock that is held or wanted."""

    session: bytes
    lock: Lock

    @property
    def owner(self) -> tuple[bytes, int, bool]:
        return self.session, self.lock.owner, self.lock.flock


def conflicts(held: Iterable[Claim], wanted: Claim) -> Iterator[Claim]:
    lock = wanted.lock
    for claim in held if lock.kind else ():
        other = claim.lock
        if (
            other.flock == lock.flock
            and claim.owner != wanted.owner
            and other.start < lock.end
            and lock.start < other.end
            and LockKind.EXCLUSIVE in (lock.kind, other.kind)
        ):
            yield claim


def applied(held: Iterable[Claim], wanted: Claim) -> list[Claim]:
    """The file's locks once `wanted`, which meets no conflict, is set."""
    session, lock = wanted
    start, end = lock.start, lock.end
    result = []
    for claim in held:
        old = claim.lock
        if claim.owner != wanted.owner or old.end < lock.start or lock.end < old.start:
            result.append(claim)
        elif old.kind == lock.kind:
            start, end = min(start, old.start), max(end, old.end)
        else:
            if old.start < lock.start:
                result.append(Claim(session, replace(old, end=lock.start)))
            if lock.end < old.end:
                result.append(Claim(session, replace(old, start=lock.end)))
    if lock.kind:
        result.append(Claim(session, replace(lock, start=start, end=end)))
    return sorted(result, key=lambda claim: claim.lock.start)


def would_deadlock(
    held: Mapping[int, Sequence[Claim]], waiting: Iterable[tuple[int, Claim]], ino: int, new: Claim
) -> bool:
    """Whether `new` would wait, through others, for its own owner. Never so for flock."""
    waits: dict[tuple[bytes, int, bool], list[tuple[int, Claim]]] = {}
    for wait in waiting:
        waits.setdefault(wait[1].owner, []).append(wait)
    ahead = [] if new.lock.flock else [(ino, new)]
    while ahead:
        ino, wanted = ahead.pop()
        for blocker in conflicts(held.get(ino, ()), wanted):
            if blocker.owner == new.owner:
                return True
            ahead += waits.pop(blocker.owner, ())
    return False
