"""Keeps a removed folder apart from what it had lost before, which goes to `NAME.~earlier~`.

A restore must not bring that back: a job would read each version as more input, git would find its
old locks, and SQLite would roll a committed transaction back from its old journal.

The master sees single removals, and cannot know which belong to one `rm -rf`. So it sets aside only
what is plainly earlier: versions, folders that were moved away, and temporary files. Locks and
journals are judged by `lock_files`, which makes versions of the stale ones.
"""

import re
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from cachetools import LRUCache

from sectorfs.master.fs.trash.lock_files import ENDINGS, JUST_WRITTEN, REMEMBERED, SHORTEST_PAUSE
from sectorfs.master.fs.trash.queue import IntakeQueue
from sectorfs.master.fs.trash.table import TrashTable
from sectorfs.master.fs.trash.versions import TrashNames, stem
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.sets import SET_SIZE
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree

SUFFIX = b".~earlier~"
MOST_EXAMINED = 16384  # in one folder, since other requests wait meanwhile
MOST_MOVED = 1024  # likewise
_VERSION_NAME = re.compile(rb"\.~([0-9]+|earlier)~\Z")
_IN_ORDER = "ON t.ino = e.ino WHERE e.parent = ? ORDER BY e.cookie DESC LIMIT ?"
_LOSSES = f"SELECT e.name, e.ino, t.is_version, t.source FROM entries e JOIN trashed t {_IN_ORDER}"
_CTIMES = f"SELECT e.ino, t.ctime FROM entries e JOIN inodes t {_IN_ORDER}"
_NEWEST = "SELECT ino FROM entries WHERE parent = ? AND cookie > 0 ORDER BY cookie LIMIT ?"


class _Suspect(NamedTuple):
    """A removed name that may have been a temporary file's."""

    copy: int  # 0 for a queued file, whose copy will have `removed` as its ctime
    removed: int
    pause: int  # that would show it


class EarlierLosses:
    """A file counts as temporary if it was its folder's newest, went just after it was written,
    and the removals in the folder's tree then paused for longer than that.
    """

    def __init__(
        self, store: Store, tree: Tree, table: TrashTable, queue: IntakeQueue, names: TrashNames
    ) -> None:
        self._store = store
        self._tree = tree
        self._table = table
        self._queue = queue
        self._names = names
        self._suspects: LRUCache[tuple[int, bytes], _Suspect] = LRUCache(REMEMBERED)
        # For a removed folder's counterpart, when the last run of removals in its tree began.
        self._began: LRUCache[int, int] = LRUCache(REMEMBERED)

    def note_removals(
        self, folder: int, files: Mapping[bytes, Inode], copies: dict[bytes, Inode], now: int
    ) -> None:
        """The files still have their names, and are to lose them in this order."""
        newest, gone = None, set()
        for name, inode in files.items():
            self._suspects.pop((folder, name), None)
            if 0 <= (age := now - inode.mtime) < JUST_WRITTEN and not name.endswith(ENDINGS):
                newest = newest or self._store.column(_NEWEST, folder, len(files) + 1)
                left = [ino for ino in newest if ino not in gone]
                # The newest name may also be another of its own, as after git's link and unlink.
                if len(left) > 1 and left[0] == inode.ino:
                    copy = copies[name].ino if name in copies else 0
                    self._suspects[folder, name] = _Suspect(copy, now, max(age, SHORTEST_PAUSE))
            gone.add(inode.ino)

    def set_aside(self, source: int, counterpart: Inode, now: int, expires: int) -> None:
        """For a counterpart whose source is being removed."""
        if not (names := self._find(source, counterpart, now)):
            return
        mode, uid, gid, above = (
            counterpart.mode,
            counterpart.uid,
            counterpart.gid,
            counterpart.parent,
        )
        policy = {"replication": counterpart.replication, "sites": counterpart.sites}
        aside = self._tree.make(mode, uid, gid, above, acl=counterpart.acl, **policy)
        self._table.add_folder(aside.ino, expires)
        self._table.set_version(aside.ino)  # so it is set aside in turn, if the folder above goes
        self._names.add(above, stem(self._tree.names(counterpart.ino)[0][1]) + SUFFIX, aside)
        self._queue.complete(counterpart.ino, names[:MOST_MOVED])
        for name in names[:MOST_MOVED]:
            self._names.move(
                (counterpart.ino, name), (aside.ino, name.removesuffix(SUFFIX) or name)
            )

    def _find(self, source: int, counterpart: Inode, now: int) -> list[bytes]:
        """The earlier losses. The counterpart gets the mtime that the temporary files left."""
        rows = self._latest_losses(counterpart.ino)
        removals, temporary, others = [], list[bytes](), []
        for name, ino, ctime, is_earlier in rows:
            suspect = self._suspects.pop((source, name), None)
            if is_earlier:
                others.append(name)
            elif suspect and (suspect.copy == ino or suspect.removed == ctime):
                removals.append((suspect.removed, name, ino, suspect.pause))
            else:
                removals.append((ctime, name, ino, 0))
        following = now if len(rows) < MOST_EXAMINED else 0  # when the next removal began
        run_began, longest_pause = following, 0
        for removed, name, ino, pause in sorted(removals, reverse=True):
            longest_pause = max(longest_pause, following - removed)
            if 0 < pause < longest_pause:
                if not temporary and removed > counterpart.mtime:
                    self._tree.update(counterpart.ino, mtime=removed)
                temporary.append(name)
            began = self._began.pop(ino, removed)
            following = min(following or began, began)
            if longest_pause <= SHORTEST_PAUSE:
                run_began = following
        self._began[counterpart.ino] = run_began
        return temporary + others

    def _latest_losses(self, counterpart: int) -> list[tuple[bytes, int, int, bool]]:
        """Each with its name, number and ctime, and whether it is a version or was moved away."""
        queued = reversed(self._queue.folders.get(counterpart, {}).items())
        losses = [(name, f.ino, f.removed, False) for name, f in islice(queued, MOST_EXAMINED)]
        asked = counterpart, MOST_EXAMINED - len(losses)
        rows = self._store.rows(_LOSSES, *asked)
        # A query of the inodes has all their buffered rows written first, which a few do not repay.
        ctimes = dict[int, int](self._store.rows(_CTIMES, *asked) if len(rows) > SET_SIZE else ())
        for name, ino, is_version, source in rows:
            ctime = ctimes.get(ino) or self._tree.get(ino).ctime
            # The flag is the inode's, so it may have been set for another of its names.
            is_earlier = source or (is_version and _VERSION_NAME.search(name))
            losses.append((name, ino, ctime, bool(is_earlier)))
        return losses
