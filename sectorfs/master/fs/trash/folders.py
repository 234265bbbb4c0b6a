"""The trash's folders. Each is the counterpart of one live folder on one day.

A counterpart has its source's owner, group, mode and ACLs, and so have all those above it. That is
all that guards the trash: the kernel and the master check its paths like any others. So a
counterpart never gains rights. If its source has, or is another folder by now, it becomes an
earlier version and a new one takes its name. If its source loses rights, it loses them too.
"""

import operator
import stat
import time

from sectorfs.auth.audience import narrowed, rights_beyond
from sectorfs.master.fs.trash.area import REMEMBERED_FOLDERS, TrashArea
from sectorfs.master.fs.trash.table import TrashTable
from sectorfs.master.fs.trash.versions import TrashNames
from sectorfs.master.meta.changes import EntryRemoved, InodeUpdated, XattrChanged
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import ROOT_INO

DAY = 86400 * 10**9
_SHARED = stat.S_IRWXG | stat.S_IRWXO
_POLICY = ("replication", "sites")
_SETTINGS = (*_POLICY, "durability", "trash")
_place_and_rights = operator.attrgetter("parent", "mode", "uid", "gid", "acl", "default_acl")


def day_name(now: int) -> bytes:
    return time.strftime("%Y-%m-%d", time.gmtime(now // 10**9)).encode()


class Counterparts:
    """Finds or makes the folder in today's trash that stands for a live one."""

    def __init__(
        self, store: Store, tree: Tree, area: TrashArea, table: TrashTable, names: TrashNames
    ) -> None:
        self._store = store
        self._tree = tree
        self._area = area
        self._table = table
        self._names = names
        self._day = 0
        self._known: dict[int, int] = {}  # by source
        store.changes.subscribe(InodeUpdated, self._inode_updated)
        store.changes.subscribe(EntryRemoved, self._entry_removed)
        store.changes.subscribe(XattrChanged, self._xattr_changed)

    def of(self, source: int, now: int, expires: int) -> int:
        if now // DAY != self._day or len(self._known) > REMEMBERED_FOLDERS:
            self._day = now // DAY
            self._known.clear()
        if found := self._known.get(source):
            return found
        unknown, found = [], self._area.top
        for folder in self._tree.lineage(source):
            if folder.ino in self._known:
                found = self._known[folder.ino]
                break
            unknown.append(folder)
        self._store.on_rollback(self._known.clear)
        for folder in reversed(unknown):
            name = day_name(now) if folder.ino == ROOT_INO else self._tree.names(folder.ino)[0][1]
            found = self._reuse(found, name, folder) or self._make(found, name, folder, expires)
            self._known[folder.ino] = found
        return found

    def close(self, source: Inode, now: int, expires: int) -> Inode:
        """The folder is about to be removed, so its counterpart takes on its last state."""
        counterpart = self._tree.get(self.of(source.ino, now, expires))
        del self._known[source.ino]
        self._table.detach(counterpart.ino, expires)
        above = self._tree.get(counterpart.parent)
        self._tree.update(above.ino, **times_for(above, self._tree.get(source.parent), now))
        columns = times_for(counterpart, source, now) | _settings_of(source)
        return self._tree.update(counterpart.ino, atime=source.atime, **columns)

    def make_detached(self, parent: int, name: bytes, source: Inode, expires: int) -> int:
        """A new counterpart, for a folder that has been removed."""
        made = self._make(parent, name, source, expires)
        self._table.detach(made, expires)
        return made

    def _reuse(self, parent: int, name: bytes, source: Inode) -> int | None:
        found = self._tree.child(parent, name)
        row = self._table.find(found.ino) if found else None
        if not (found and row and row.source == source.ino) or _admits_more(source, found):
            return None
        if (found.mode, _acls_of(found)) != (source.mode, _acls_of(source)):
            self._tree.update(found.ino, mode=source.mode, **_acls_of(source))
        return found.ino

    def _make(self, parent: int, name: bytes, source: Inode, expires: int) -> int:
        # A day inherits the root's settings as they are at any time.
        columns = {} if source.ino == ROOT_INO else _settings_of(source)
        columns |= {"atime": source.atime, "mtime": source.mtime, "btime": source.btime}
        made = self._tree.make(
            source.mode, source.uid, source.gid, parent, **columns, **_acls_of(source)
        )
        self._table.add_folder(made.ino, expires, source.ino)
        self._names.add(parent, name, made)
        return made.ino

    def _counterparts_of(self, source: int) -> list[Inode]:
        found = filter(self._area.contains, self._table.counterparts_of(source))
        return list(map(self._tree.get, found))

    def _inode_updated(self, change: InodeUpdated) -> None:
        before, after = change.before, change.after
        if not after.is_folder or _place_and_rights(before) == _place_and_rights(after):
            return
        self._known.clear()
        if _admits_more(before, after):
            for each in self._counterparts_of(after.ino):
                mode = each.mode & (after.mode | ~_SHARED) | after.mode & stat.S_ISVTX
                if each.gid != after.gid:
                    mode &= mode << 3 | ~stat.S_IRWXG  # its group is anybody else by now
                acl = b""
                if each.acl or after.acl:
                    mode, acl = narrowed(each, after)
                    mode |= after.mode & stat.S_ISVTX
                if (mode, acl) != (each.mode, each.acl):
                    self._tree.update(each.ino, mode=mode, acl=acl)

    def _entry_removed(self, change: EntryRemoved) -> None:
        is_moved = change.moved_to is not None
        if change.inode.is_folder and (is_moved or self._area.contains(change.folder)):
            self._known.clear()

    def _xattr_changed(self, change: XattrChanged) -> None:
        """The trash keeps as many copies, and at the same sites, as its source asks for."""
        if change.column in _POLICY:
            setting = getattr(self._tree.get(change.ino), change.column)
            for each in self._counterparts_of(change.ino):
                if change.ino != ROOT_INO:
                    self._tree.update(each.ino, **{change.column: setting})
                self._store.emit(XattrChanged(each.ino, change.name, change.column))


def times_for(counterpart: Inode, source: Inode, next_mtime: int) -> dict[str, int]:
    """The counterpart's times, for a removal that gives its source `next_mtime`.

    It keeps the mtime that its source had before a run of removals. Its ctime is the mtime that the
    latest of them left the source with, which shows whether anything else has happened since.
    """
    mtime = counterpart.mtime if counterpart.ctime == source.mtime else source.mtime
    return {"mtime": mtime, "ctime": next_mtime}


def _settings_of(folder: Inode) -> dict[str, int]:
    return {column: getattr(folder, column) for column in _SETTINGS}


def _acls_of(folder: Inode) -> dict[str, bytes]:
    return {"acl": folder.acl, "default_acl": folder.default_acl}


def _admits_more(folder: Inode, other: Inode) -> bool:
    """Whether somebody may have a right in it that they lack in the other. An owner has all."""
    if (folder.uid, folder.gid) != (other.uid, other.gid):
        return True
    if folder.acl or other.acl:
        more = rights_beyond(folder, other)
    else:
        more = folder.mode & ~other.mode & _SHARED
    return bool(more or other.mode & ~folder.mode & stat.S_ISVTX)
