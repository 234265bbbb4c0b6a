"""The in-memory objects that a host holds: sealed memory files, which it never reads."""

import fcntl
import os
from collections import Counter
from typing import NamedTuple

from sectorfs.base import linux
from sectorfs.errors import ProtocolError
from sphered.runner.objects import SEALS

LEAST_COST = 4096
MOST_OBJECTS = 8192  # each takes a descriptor


class ObjectName(NamedTuple):
    uid: int
    job: str  # "" if it outlasts its job
    name: bytes


class ObjectStore:
    """Makes room by dropping the least lately used object of the user who holds the most."""

    def __init__(self, budget: int) -> None:
        self.evictions = 0
        self._budget = budget
        self._held: dict[ObjectName, int] = {}  # descriptors, the least lately used first
        self._used: Counter[int] = Counter()  # by uid

    def recall(self, name: ObjectName) -> int | None:
        if name in self._held:
            self._held[name] = self._held.pop(name)
        return self._held.get(name)

    def keep(self, name: ObjectName, descriptor: int) -> bool:
        """Takes over the descriptor."""
        if not _is_sealed(descriptor):
            os.close(descriptor)
            raise ProtocolError("an in-memory object is not a sealed memory file")
        cost = _cost(descriptor)
        if name in self._held or cost > self._budget:
            os.close(descriptor)
            return False
        while self._used.total() + cost > self._budget or len(self._held) >= MOST_OBJECTS:
            uid = self._used.most_common(1)[0][0]
            self._drop(next(each for each in self._held if each.uid == uid))
            self.evictions += 1
        self._held[name] = descriptor
        self._used[name.uid] += cost
        return True

    def end_job(self, job: str) -> None:
        for name in [name for name in self._held if name.job == job]:
            self._drop(name)

    def _drop(self, name: ObjectName) -> None:
        descriptor = self._held.pop(name)
        self._used[name.uid] -= _cost(descriptor)
        os.close(descriptor)


def _is_sealed(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, linux.F_GET_SEALS) & SEALS == SEALS
    except OSError:
        return False


def _cost(descriptor: int) -> int:
    return max(os.fstat(descriptor).st_size, LEAST_COST)
