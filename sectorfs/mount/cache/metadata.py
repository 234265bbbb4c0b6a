"""The metadata cache: the master's recent answers about inodes and names. No I/O, and no clock.

An answer is trusted for a fixed time from when it was asked for, unless its subject (an inode or a
name) has changed since then. An `Invalidate` can overtake the answer that it outdates, so the cache
also remembers when each subject changed.
"""

import math
import stat
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from sectorfs.mount.cache.protocol import CONTENTION_SECONDS, TRUST_SECONDS
from sectorfs.protocol.namespace import JOBS_INO, Attr, Entry, is_trash_name
from sectorfs.protocol.sessions import CACHE_SECONDS

Key = TypeVar("Key")
Value = TypeVar("Value")
Name = tuple[int, bytes]  # a folder, and a name in it


class ExpiringMap(Generic[Key, Value]):
    """A map that keeps an item for at least `seconds`, and never holds more than two such periods'
    items. It expires them in bulk, so an item costs no more than in a dict."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._new: dict[Key, Value] = {}
        self._old: dict[Key, Value] = {}
        self._next_turn = -math.inf

    def put(self, key: Key, value: Value, now: float) -> None:
        (self._new if now < self._next_turn else self.latest(now))[key] = value

    def latest(self, now: float) -> dict[Key, Value]:
        """Returns the dict that takes new items now, for a caller that has many."""
        if now >= self._next_turn:
            self._old, self._new = self._new, {}
            self._next_turn = now + self._seconds
        return self._new

    def get(self, key: Key, default: Value) -> Value:
        return self._new.get(key, self._old.get(key, default))

    def values_of(self, keys: list[Key]) -> list[Value]:
        """The values of those keys that it has, and perhaps some that they had before."""
        return [items[key] for items in (self._old, self._new) for key in items.keys() & keys]


class AttrAnswer(Struct, frozen=True, gc=False):
    """An inode's attributes from the master, with the time from which their age counts."""

    attr: Attr
    asked: float  # when the request was sent
    amended: float = -math.inf  # it includes this mount's changes from before then


class _Binding(Struct, frozen=True, gc=False):
    """The inode that a name led to, and until when the kernel may have the name cached."""

    ino: int = 0
    asked: float = -math.inf
    in_kernel_until: float = -math.inf


_UNBOUND = _Binding()


class MetadataCache:
    """The attributes and names that the mount may use without asking the master, and the time-outs
    that it may give the kernel for them."""

    def __init__(self) -> None:
        self._attrs: ExpiringMap[int, AttrAnswer | None] = ExpiringMap(CACHE_SECONDS)
        self._names: ExpiringMap[Name, _Binding] = ExpiringMap(CACHE_SECONDS)
        self._changes: ExpiringMap[int | Name, float] = ExpiringMap(CACHE_SECONDS)
        self._all_changed = -math.inf
        self._any_changed = -math.inf
        self._contended: ExpiringMap[int, float] = ExpiringMap(CONTENTION_SECONDS)
        self._any_contended = -math.inf  # until when
        # The folders that the kernel knows in the trash. Any removal may change their names, even
        # one of this mount's or one that is still in a log, and no `Invalidate` tells of that.
        self.in_trash: set[int] = set()

    def trust(self, subject: int | Name, answer: AttrAnswer, now: float) -> float:
        """Returns how many more seconds an answer holds, about its inode or about a name of it."""
        if self._any_changed < answer.asked:
            return max(answer.asked + TRUST_SECONDS - now, 0.0)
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

    def trust_listed(self, folder: int, entries: list[Entry], asked: float, now: float) -> float:
        """Returns how many more seconds all of these entries hold, or 0 if any has changed."""
        if self._any_changed >= asked:
            subjects: list[int | Name] = [entry.attr.ino for entry in entries]
            subjects += [(folder, entry.name) for entry in entries]
            if max([self._all_changed, *self._changes.values_of(subjects)]) >= asked:
                return 0.0
        return max(asked + TRUST_SECONDS - now, 0.0)

    def attr(self, ino: int, now: float) -> AttrAnswer | None:
        answer = self._attrs.get(ino, None)
        return answer if answer and self.trust(ino, answer, now) else None

    def lookup(self, name: Name, now: float) -> AttrAnswer | None:
        binding = self._names.get(name, _UNBOUND)
        if binding is _UNBOUND or name[0] == JOBS_INO or name[0] in self.in_trash:
            return None
        if not (known := self.attr(binding.ino, now)):
            return None
        answer = AttrAnswer(
            known.attr, min(known.asked, binding.asked), max(known.asked, known.amended)
        )
        return answer if self.trust(name, answer, now) else None

    def note_attr(self, answer: AttrAnswer, now: float) -> float:
        """Caches the attributes, and returns the kernel's time-out for them."""
        seconds = self.trust(answer.attr.ino, answer, now)
        if seconds:
            self._attrs.put(answer.attr.ino, answer, now)
        return seconds

    def note_name(self, name: Name, answer: AttrAnswer, now: float) -> float:
        """Caches the name, and returns the kernel's time-out for it."""
        if stat.S_ISDIR(answer.attr.mode):
            is_in_trash = name[0] in self.in_trash or is_trash_name(*name)
            (self.in_trash.add if is_in_trash else self.in_trash.discard)(answer.attr.ino)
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
        """Does `note_attr` and `note_name` for each entry. The caller must have checked
        `trust_listed` and `caches_names`."""
        attrs, names, until = self._attrs.latest(now), self._names.latest(now), now + CACHE_SECONDS
        for entry in entries:
            attr = entry.attr
            attrs[attr.ino] = AttrAnswer(attr, asked)
            names[folder, entry.name] = _Binding(attr.ino, asked, until)

    def caches_names(self, folder: int, now: float) -> bool:
        """Whether the kernel may cache the folder's names. Dropping a name needs the folder's lock,
        which a caller may hold while it waits for the very mount that waits for us. So the kernel
        gets no names of a folder in which a drop has just been necessary."""
        if folder == JOBS_INO or folder in self.in_trash:
            return False
        return now >= self._any_contended or self._contended.get(folder, -math.inf) <= now

    def changed(self, subject: int | Name, now: float) -> None:
        self._changes.put(subject, now, now)
        self._any_changed = now

    def all_changed(self, now: float) -> None:
        self._all_changed = self._any_changed = now

    def made_here(self, name: Name, child: Attr, now: float) -> None:
        """This mount has made a name. The kernel will ask for the folder's attributes next, so they
        are worked out from the child's."""
        folder = name[0]
        before = self.attr(folder, now)
        self.changed(folder, now)
        if before:
            nlink = before.attr.nlink + stat.S_ISDIR(child.mode)
            time, version = child.ctime, before.attr.version + 1
            after = replace(before.attr, nlink=nlink, mtime=time, ctime=time, version=version)
            self.note_attr(AttrAnswer(after, before.asked, math.nextafter(now, math.inf)), now)

    def ino_of(self, name: Name) -> int:
        """Returns the inode that `name` last led to, or 0."""
        return self._names.get(name, _UNBOUND).ino

    def cached_until(self, name: Name) -> float:
        """Returns the time until which the kernel may use the name without asking."""
        return self._names.get(name, _UNBOUND).in_kernel_until

    def renamed_to(self, name: Name, ino: int, now: float) -> None:
        """Records, after `moved_here`, which inode the kernel now has under the name."""
        self._names.put(name, _Binding(ino, in_kernel_until=self.cached_until(name)), now)

    def moved_here(self, names: list[Name], inos: list[int], now: float) -> None:
        """This mount has removed one name, or renamed one to another. They led to `inos`."""
        if not inos[0]:
            self._all_changed = now
        # In a rename the kernel takes a name's time-out along.
        until = max([self._names.get(name, _UNBOUND).in_kernel_until for name in names])
        changes, self._any_changed = self._changes.latest(now), now
        for name, ino in zip(names, inos, strict=True):
            changes[name] = changes[name[0]] = changes[ino] = now
            self._names.put(name, _Binding(in_kernel_until=until), now)

    def changed_elsewhere(self, name: Name, now: float) -> float:
        """Records another client's change. Returns the time until which the kernel may go on using
        the name."""
        self.changed(name, now)
        until = self._names.get(name, _UNBOUND).in_kernel_until
        if max(until, self._contended.get(name[0], -math.inf)) > now:
            self._any_contended = now + CONTENTION_SECONDS
            self._contended.put(name[0], self._any_contended, now)
        return until
