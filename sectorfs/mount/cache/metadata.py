"""The master's recent answers, and how long the kernel may trust each. No I/O, and no clock.

An answer holds for CACHE_SECONDS from when it was asked for, unless its subject has changed since
then. The notice of a change can overtake the answer that it outdates, so changes are remembered.
"""

import math
import stat
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from sectorfs.protocol.namespace import JOBS_INO, Attr, Entry
from sectorfs.protocol.sessions import CACHE_SECONDS

Key = TypeVar("Key")
Value = TypeVar("Value")
Name = tuple[int, bytes]  # a folder, and a name in it

# The kernel counts a time-out from when the caller wakes up, which is somewhat later.
TRUST_SECONDS = 0.9 * CACHE_SECONDS
CONTENTION_SECONDS = 5.0


class ExpiringMap(Generic[Key, Value]):
    """Keeps an item for at least `seconds`, and never holds more than two such periods' items."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._new: dict[Key, Value] = {}
        self._old: dict[Key, Value] = {}
        self._next_turn = -math.inf

    def put(self, key: Key, value: Value, now: float) -> None:
        self.latest(now)[key] = value

    def latest(self, now: float) -> dict[Key, Value]:
        """Where to put items now."""
        if now >= self._next_turn:
            self._old, self._new = self._new, {}
            self._next_turn = now + self._seconds
        return self._new

    def get(self, key: Key, default: Value) -> Value:
        return self._new.get(key, self._old.get(key, default))


class AttrAnswer(Struct, frozen=True, gc=False):
    attr: Attr
    asked: float
    amended: float = -math.inf  # it includes this mount's changes from before then


class _Binding(Struct, frozen=True, gc=False):
    ino: int = 0
    asked: float = -math.inf
    in_kernel_until: float = -math.inf


_UNBOUND = _Binding()


class MetadataCache:
    def __init__(self) -> None:
        self._attrs: ExpiringMap[int, AttrAnswer | None] = ExpiringMap(CACHE_SECONDS)
        self._names: ExpiringMap[Name, _Binding] = ExpiringMap(CACHE_SECONDS)
        self._changes: ExpiringMap[int | Name, float] = ExpiringMap(CACHE_SECONDS)
        self._all_changed = -math.inf
        self._any_changed = -math.inf
        self._contended: ExpiringMap[int, float] = ExpiringMap(CONTENTION_SECONDS)

    def trust(self, subject: int | Name, answer: AttrAnswer, now: float) -> float:
        """For how many more seconds an answer holds, about its inode or a name of it."""
        amended = answer.amended if subject == answer.attr.ino else -math.inf
        return self.trust_since(subject, answer.asked, now, amended)

    def trust_since(
        self, subject: int | Name, asked: float, now: float, amended: float = -math.inf
    ) -> float:
        known = max(asked, amended)
        if self._any_changed >= known and known <= max(
            self._changes.get(subject, -math.inf), self._all_changed
        ):
            return 0.0
        return max(asked + TRUST_SECONDS - now, 0.0)

    def trust_all(self, asked: float, now: float) -> float:
        """For how many more seconds every answer holds that was asked for then."""
        return max(asked + TRUST_SECONDS - now, 0.0) if self._any_changed < asked else 0.0

    def attr(self, ino: int, now: float) -> AttrAnswer | None:
        answer = self._attrs.get(ino, None)
        return answer if answer and self.trust(ino, answer, now) else None

    def lookup(self, name: Name, now: float) -> AttrAnswer | None:
        binding = self._names.get(name, _UNBOUND)
        if name[0] == JOBS_INO or not (known := self.attr(binding.ino, now)):
            return None
        answer = AttrAnswer(
            known.attr, min(known.asked, binding.asked), max(known.asked, known.amended)
        )
        return answer if self.trust(name, answer, now) else None

    def note_attr(self, answer: AttrAnswer, now: float) -> float:
        """Returns the kernel's time-out."""
        seconds = self.trust(answer.attr.ino, answer, now)
        if seconds:
            self._attrs.put(answer.attr.ino, answer, now)
        return seconds

    def note_name(self, name: Name, answer: AttrAnswer, now: float) -> float:
        """Returns the kernel's time-out."""
        seconds = self.trust(name, answer, now) if self.caches_names(name[0], now) else 0.0
        until = self._names.get(name, _UNBOUND).in_kernel_until
        if seconds:
            until = max(until, answer.asked + CACHE_SECONDS)
        self._names.put(name, _Binding(answer.attr.ino, answer.asked, until), now)
        return seconds

    def note_absent(self, name: Name, now: float) -> None:
        if self.ino_of(name):
            self._names.put(name, _Binding(in_kernel_until=self.cached_until(name)), now)

    def note_listed(self, folder: int, entries: list[Entry], asked: float, now: float) -> None:
        """`note_attr` and `note_name` for each, given `trust_all` and `caches_names`."""
        attrs, names, until = self._attrs.latest(now), self._names.latest(now), now + CACHE_SECONDS
        for entry in entries:
            attr = entry.attr
            attrs[attr.ino] = AttrAnswer(attr, asked)
            names[folder, entry.name] = _Binding(attr.ino, asked, until)

    def note_prefetched(self, folder: int, entries: list[Entry], asked: float, now: float) -> None:
        """Entries that the kernel is not told of. One without a version is a bare name."""
        for entry in entries:
            name, attr = (folder, entry.name), entry.attr
            if attr.version and self.trust_since(name, asked, now):
                until = self._names.get(name, _UNBOUND).in_kernel_until
                self._names.put(name, _Binding(attr.ino, asked, until), now)
                self.note_attr(AttrAnswer(attr, asked), now)

    def caches_names(self, folder: int, now: float) -> bool:
        """Taking a name back from the kernel needs the folder's lock, which a caller may hold while
        it waits for the very mount that waits for us. So the kernel keeps no names of a folder in
        which that has just been necessary."""
        return folder != JOBS_INO and self._contended.get(folder, -math.inf) <= now

    def changed(self, subject: int | Name, now: float) -> None:
        self._changes.put(subject, now, now)
        self._any_changed = now

    def made_here(self, name: Name, child: Attr, now: float) -> None:
        """The kernel asks for the folder's attributes next, and they follow from the child's."""
        folder = name[0]
        before = self.attr(folder, now)
        self.changed(folder, now)
        if before:
            nlink = before.attr.nlink + stat.S_ISDIR(child.mode)
            time, version = child.ctime, before.attr.version + 1
            after = replace(before.attr, nlink=nlink, mtime=time, ctime=time, version=version)
            self.note_attr(AttrAnswer(after, before.asked, math.nextafter(now, math.inf)), now)

    def ino_of(self, name: Name) -> int:
        """What `name` last led to, or 0."""
        return self._names.get(name, _UNBOUND).ino

    def cached_until(self, name: Name) -> float:
        """Until when the kernel may use the name without asking."""
        return self._names.get(name, _UNBOUND).in_kernel_until

    def renamed_to(self, name: Name, ino: int, now: float) -> None:
        """After `moved_here`: what the kernel now takes the name for."""
        self._names.put(name, _Binding(ino, in_kernel_until=self.cached_until(name)), now)

    def moved_here(self, names: list[Name], inos: list[int], now: float) -> None:
        """This mount has removed one name, or renamed one to another. They led to `inos`."""
        if not inos[0]:
            self._all_changed = now
        # In a rename the kernel takes a name's time-out along.
        until = max(self._names.get(name, _UNBOUND).in_kernel_until for name in names)
        for name, ino in zip(names, inos, strict=True):
            for subject in (name, name[0], ino):
                self.changed(subject, now)
            self._names.put(name, _Binding(in_kernel_until=until), now)

    def changed_elsewhere(self, name: Name, now: float) -> float:
        """Returns the time until which the kernel may go on using the name."""
        self.changed(name, now)
        until = self._names.get(name, _UNBOUND).in_kernel_until
        if max(until, self._contended.get(name[0], -math.inf)) > now:
            self._contended.put(name[0], now + CONTENTION_SECONDS, now)
        return until
