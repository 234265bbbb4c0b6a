"""Finding one order of a history's changes that explains every answer in it. No I/O.

The changes must be linearizable: each takes effect at one moment between its call and its return.
One whose outcome is unknown takes effect at any later moment, or never. A sight, which is what one
call saw of one name or one mode, may come from a cache. So it must show every change of its subject
that had returned before the call, and may or may not show those that were still under way.
A mount shows its own change before it is durable, so it alone may see one that is then lost.
"""

import math
import stat
from dataclasses import dataclass

import pyfuse3

UNKNOWN = -1  # stands for any inode whose maker never heard its number


@dataclass(frozen=True)
class Change:
    began: int
    ended: float  # infinite if the outcome is unknown
    subjects: list  # the names and inodes that it changes. A name is a folder's inode and bytes
    effect: tuple  # a method of Tree, and its arguments
    result: object
    mount: object = None
    failed: float = -math.inf  # when the call returned, if the outcome is unknown

    def may_mislead(self, sight):
        is_ours = sight.mount == self.mount and sight.subject in self.subjects
        return is_ours and self.began < sight.ended and sight.began < self.failed

    def __str__(self):
        method, *arguments = self.effect
        return f"{self.began}-{self.ended}: {method.__name__}{tuple(arguments)} -> {self.result}"


@dataclass(frozen=True)
class Sight:
    ANY = "any inode"

    began: int
    ended: int
    subject: object
    value: object  # a name's inode or None, or an inode's mode
    mount: object = None

    def __str__(self):
        return f"{self.began}-{self.ended}: saw {self.subject} as {self.value}"


class Tree:
    """The model. Each change returns whether POSIX allows it, and is given the call's result."""

    def __init__(self, top, names=(), modes=()):
        self.top = top
        self.names = dict(names)  # an inode and its type, by name
        self.modes = dict(modes)

    def copy(self):
        return Tree(self.top, self.names, self.modes)

    def frozen(self):
        return frozenset(self.names.items()), frozenset(self.modes.items())

    def make(self, ino, name, mode):
        if ino:
            self.modes[ino] = mode
        return self._add(name, (ino or UNKNOWN, stat.S_ISDIR(mode)))

    def link(self, _, ino, name):
        return (ino, False) in self.names.values() and self._add(name, (ino, False))

    def chmod(self, _, ino, mode):
        if ino in self.modes:
            self.modes[ino] = stat.S_IFMT(self.modes[ino]) | mode
        return ino in self.modes

    def remove(self, _, name, is_folder):
        node = self.names.pop(name, None)
        return node is not None and node[1] == is_folder and self._is_empty(node)

    def rename(self, _, old, new, flags):
        source, target = self.names.get(old), self.names.get(new)
        if not source or not self._may_hold(new[0], source):
            return False
        if flags == pyfuse3.RENAME_EXCHANGE:
            self.names[old], self.names[new] = target, source
            return bool(target) and self._may_hold(old[0], target)
        if target and (flags or target[1] != source[1] or not self._is_empty(target)):
            return False
        if target != source or source[0] == UNKNOWN:
            self.names[new] = self.names.pop(old)
        return True

    def _add(self, name, node):
        is_free = name not in self.names and self._may_hold(name[0], None)
        self.names[name] = node
        return is_free

    def _is_empty(self, node):
        return all(folder != node[0] for folder, _ in self.names)

    def _may_hold(self, folder, node):
        """Whether the folder is still in the tree, and is not inside `node`."""
        while folder != self.top:
            places = [name for name, each in self.names.items() if each == (folder, True)]
            if not places or (folder, True) == node:
                return False
            folder = places[0][0]
        return True


class History:
    def __init__(self, top):
        self.top = top
        self.folders = []
        self.known = set()  # the inodes whose makers heard their numbers
        self._changes = []
        self._sights = []

    def __str__(self):
        events = sorted([*self._changes, *self._sights], key=lambda event: event.began)
        return "\n".join(map(str, events))

    def add(self, event):
        (self._changes if isinstance(event, Change) else self._sights).append(event)

    def is_linearizable(self):
        """A depth-first search over the orders. Sets of changes are bits, and so are sights."""
        changes = self._changes
        sights = [s for s in self._sights if not any(one.may_mislead(s) for one in changes)]
        certain = _bits(change.ended < math.inf for change in changes)
        changes_before = [_bits(other.ended < one.began for other in changes) for one in changes]
        sights_before = [_bits(sight.ended < one.began for sight in sights) for one in changes]
        must_show = [
            _bits(one.ended < sight.began and sight.subject in one.subjects for one in changes)
            for sight in sights
        ]
        stack, tried = [(0, 0, Tree(self.top))], set()
        while stack:
            done, seen, tree = stack.pop()
            # A sight changes nothing, so it is best placed at the first state that explains it.
            for index, sight in enumerate(sights):
                if not (seen >> index & 1 or must_show[index] & ~done) and self._shows(tree, sight):
                    seen |= 1 << index
            if not certain & ~done and seen == (1 << len(sights)) - 1:
                return True
            if (state := (done, seen, tree.frozen())) in tried:
                continue
            tried.add(state)
            for index in sorted(range(len(changes)), key=lambda index: -changes[index].ended):
                if (
                    done >> index & 1
                    or changes_before[index] & ~done
                    or sights_before[index] & ~seen
                ):
                    continue
                (method, *arguments), after = changes[index].effect, tree.copy()
                if method(after, changes[index].result, *arguments):
                    stack.append((done | 1 << index, seen, after))
        return False

    def _shows(self, tree, sight):
        if isinstance(sight.subject, int):
            return sight.subject not in self.known or tree.modes.get(sight.subject) == sight.value
        node = tree.names.get(sight.subject)
        if node is None or sight.value is None:
            return node is sight.value
        return sight.value in (Sight.ANY, node[0]) or (
            node[0] == UNKNOWN and sight.value not in self.known
        )


def _bits(flags):
    return sum(flag << index for index, flag in enumerate(flags))
