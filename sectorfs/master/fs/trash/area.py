"""Which folders lie in the trash, and for how long the others keep what is removed."""

import errno
import re
import stat

from sectorfs.errors import SectorError, quoted
from sectorfs.master.meta.changes import EntryRemoved, InodeUpdated
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO, TRASH_NAME, WORK_INO, is_trash_name

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
DEFAULT_SECONDS = 7 * _UNITS["d"]
MOST_DAYS = 3650
REMEMBERED_FOLDERS = 1 << 16
_LEFT_OUT = -1  # in place of the seconds, whatever the folders below set
_INSIDE = -2  # likewise


def parse_retention(value: bytes) -> int:
    """The value of `Inode.trash` for a time such as `7d`."""
    text = value.decode("utf-8-sig", errors="replace").strip(" \t\r\n\0").lower()
    match = re.fullmatch(r"([0-9]{1,10}) *([dhms])", "0s" if text == "0" else text)
    if not match or (seconds := int(match[1]) * _UNITS[match[2]]) > MOST_DAYS * _UNITS["d"]:
        raise SectorError(
            errno.EINVAL,
            f"{quoted(value[:80])} is not a time to keep trash for: give one such as 7d, 12h, "
            f"30m or 45s, of at most {MOST_DAYS}d, or 0 for none",
        )
    return seconds + 1


def trash_setting(tree: Tree, ino: int) -> int:
    """The value of `Inode.trash` that the inode sets or inherits."""
    settings = (inode.trash for inode in tree.lineage(ino))
    return next(filter(None, settings), DEFAULT_SECONDS + 1)


def describe_retention(tree: Tree, ino: int) -> str:
    """The time that the inode sets or inherits, in the largest unit that divides it."""
    seconds = trash_setting(tree, ino) - 1
    unit = next(unit for unit, length in _UNITS.items() if not seconds % length)
    return f"{seconds // _UNITS[unit]}{unit}" if seconds else "0"


class TrashArea:
    """Owns the trash's top folder. Every change asks it about a folder, so it caches the answer."""

    def __init__(self, store: Store, tree: Tree) -> None:
        self._store = store
        self._tree = tree
        self._known: dict[int, int] = {}
        self.top: int = self._find_top() or self._make_top()
        store.changes.subscribe(InodeUpdated, self._inode_updated)
        store.changes.subscribe(EntryRemoved, self._entry_removed)

    def retention(self, folder: int) -> int:
        """For how many seconds the trash keeps what is removed from the folder."""
        return max(0, self._seconds(folder))

    def contains(self, folder: int) -> bool:
        return self._seconds(folder) == _INSIDE

    def has_name_of(self, inode: Inode) -> bool:
        return bool(inode.nlink) and any(map(self.contains, self._tree.folders_of(inode)))

    def _seconds(self, ino: int) -> int:
        if (seconds := self._known.get(ino)) is not None:
            return seconds
        if len(self._known) > REMEMBERED_FOLDERS:
            self._known.clear()
        unknown, seconds = [], _LEFT_OUT  # unless it leads to the root
        for folder in self._tree.lineage(ino):
            if folder.ino in self._known:
                seconds = self._known[folder.ino]
                break
            unknown.append(folder)
        for folder in reversed(unknown):
            if folder.ino == self.top:
                seconds = _INSIDE
            elif folder.ino in (JOBS_INO, WORK_INO):
                seconds = _LEFT_OUT
            elif folder.ino == ROOT_INO:
                seconds = DEFAULT_SECONDS
            if folder.trash and seconds >= 0:
                seconds = folder.trash - 1
            self._known[folder.ino] = seconds
        self._store.on_rollback(self._known.clear)
        return seconds

    def _find_top(self) -> int | None:
        sql = "SELECT ino FROM entries WHERE parent = ? AND cookie = 0"
        top: int | None = self._store.value(sql, ROOT_INO)
        return top

    def _make_top(self) -> int:
        name = TRASH_NAME
        while self._tree.child(ROOT_INO, name):
            name += b"~"
        with self._store.transaction():
            # Sticky, so that the root's owner alone may purge a day. Nobody may add a name.
            top = self._tree.make(stat.S_IFDIR | 0o1777, 0, 0, ROOT_INO)
            # No listing shows an entry with the cookie 0, and the root's links do not count it.
            sql = "INSERT INTO entries (parent, name, ino, cookie) VALUES (?, ?, ?, 0)"
            self._store.write(sql, ROOT_INO, name, top.ino)
            self._tree.usage.set_apart(top)
        return top.ino

    def _inode_updated(self, change: InodeUpdated) -> None:
        before, after = change.before, change.after
        if (before.parent != after.parent or before.trash != after.trash) and after.is_folder:
            self._known.clear()

    def _entry_removed(self, change: EntryRemoved) -> None:
        """The trash takes its usual name once no user's file has it."""
        if is_trash_name(change.folder, change.name) and not self._tree.child(ROOT_INO, TRASH_NAME):
            self._tree.rename_entry(ROOT_INO, self._tree.names(self.top)[0][1], TRASH_NAME)
