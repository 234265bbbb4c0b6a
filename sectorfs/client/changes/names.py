"""Checking a change of names or attributes against the view, and logging it.

Nothing here waits. Each method returns None, having done nothing, if the change is not for the log:
the view cannot tell its outcome, or the user lacks a right, which the master must audit. It raises
only the errors that follow from the names alone.
"""

import errno
import os
import stat
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from sectorfs.auth.audience import rights_beyond
from sectorfs.auth.permissions import SET_IDS, inherited
from sectorfs.client.changes.leases import HeldLeases
from sectorfs.client.changes.log import ChangeLog, LogBatch
from sectorfs.client.changes.open_files import LoggedOpenFiles
from sectorfs.client.changes.view import FolderView, LeasedView, NodeView
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.changes import (
    LoggedLink,
    LoggedMake,
    LoggedRemove,
    LoggedRename,
    LoggedSetAttr,
)
from sectorfs.protocol.namespace import (
    FOLDER_SIZE,
    JOBS_NAME,
    MAX_NAME,
    RENAME_NOREPLACE,
    RESERVED_NAMES,
    ROOT_INO,
    Attr,
    Link,
    Remove,
    Rename,
    SetAttr,
    is_hidden_name,
)
from sectorfs.protocol.sessions import Caller

OTHERS_RIGHTS = 0o077
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK)


class ViewChange(Struct, frozen=True):
    """A change that has been made in the view."""

    attr: Attr
    awaited: LogBatch | None  # the batch that must be applied before the call returns


class LoggedNames:
    """Makes the changes that the master's `NameRequests` and `Attributes` will make again."""

    def __init__(
        self, view: LeasedView, log: ChangeLog, leases: HeldLeases, open_files: LoggedOpenFiles
    ) -> None:
        self._view = view
        self._log = log
        self._leases = leases
        self._open_files = open_files

    def folder_for_new(self, caller: Caller, parent: int, name: bytes) -> FolderView | None:
        """The folder, if the name is free and the caller may add it in the log."""
        folder = self._changeable(caller, parent, name)
        return folder if folder and name not in folder.names else None

    def add_node(
        self, folder: FolderView, name: bytes, ino: int, mode: int, umask: int, target: bytes = b""
    ) -> tuple[NodeView, LoggedMake]:
        """Makes an inode in the view. The caller logs the change."""
        rights, now = folder.terms.rights, self._view.now()
        mode, gid = rights.mode_in(folder.attr, mode), rights.gid_in(folder.attr)
        mode, acl, default_acl = inherited(folder.attr, mode, umask)
        nlink, size = (2, FOLDER_SIZE) if stat.S_ISDIR(mode) else (1, len(target))
        attr = Attr(ino, mode, nlink, rights.uid, gid, 0, size, 0, now, now, now, 1, btime=now)
        node = NodeView(attr)
        if acl or default_acl:
            node.attr = replace(node.attr, acl=acl, default_acl=default_acl)
        folder.used = trio.current_time()
        if stat.S_ISDIR(mode):
            inner = FolderView(node.attr, folder.attr.ino, folder.terms, folder.space, folder.used)
            self._view.folders[ino] = inner
        else:
            node.is_known, node.is_covered, node.content = True, folder.terms.write_back, target
            self._view.nodes[ino] = node
        self._view.add_name(folder, name, node, now)
        return node, LoggedMake(now, folder.attr.ino, name, ino, mode, target)

    def make(
        self, folder: FolderView, name: bytes, ino: int, mode: int, umask: int, target: bytes
    ) -> ViewChange | None:
        if (kind := stat.S_IFMT(mode)) not in _KINDS:
            return None
        mode = kind | 0o777 if kind == stat.S_IFLNK else mode
        node, change = self.add_node(folder, name, ino, mode, umask, target)
        write_back = folder.terms.write_back
        batch = self._log.add(change, write_back, folder.attr.ino, ino)
        if not write_back:
            self._open_files.hand_over(node)
        return ViewChange(node.attr, None if write_back else batch)

    def link(self, request: Link) -> ViewChange | None:
        node = self._view.nodes.get(request.ino)
        folder = self.folder_for_new(request.caller, request.parent, request.name)
        if not (node and folder and node.is_covered and node.attr.nlink == 1):
            return None
        if node.folders[0].space is not folder.space or not folder.terms.rights.owns(node.attr):
            return None
        if self._open_files.is_in_use(request.ino):
            return None
        now = self._view.now()
        self._view.update(node, nlink=2, ctime=now)
        self._view.add_name(folder, request.name, node, now)
        folder.used = trio.current_time()
        change = LoggedLink(now, request.ino, request.parent, request.name)
        self._log.add(change, True, request.ino, request.parent)
        return ViewChange(node.attr, None)

    def remove(self, request: Remove) -> ViewChange | None:
        if not (folder := self._changeable(request.caller, request.parent, request.name)):
            return None
        if not (node := folder.names.get(request.name)):
            raise SectorError(errno.ENOENT, f"there is no {quoted(request.name)}")
        ino = node.attr.ino
        if request.cached not in (0, ino) or not self._may_replace(folder, node, request.folder):
            return None
        write_back, now = folder.terms.write_back and self._is_covered(node), self._view.now()
        self._unname(folder, request.name, now, touch=True)
        change = LoggedRemove(now, request.parent, request.name, request.folder)
        batch = self._log.add(change, write_back, request.parent, ino)
        return ViewChange(node.attr, None if write_back else batch)

    def rename(self, request: Rename) -> ViewChange | None:
        source = self._changeable(request.caller, request.parent, request.name)
        target = self._changeable(request.caller, request.new_parent, request.new_name)
        if not (source and target and source.space is target.space):
            return None
        if not (node := source.names.get(request.name)):
            raise SectorError(errno.ENOENT, f"there is no {quoted(request.name)}")
        ino, old = node.attr.ino, target.names.get(request.new_name)
        old_ino, is_folder = old.attr.ino if old else 0, stat.S_ISDIR(node.attr.mode)
        if old and request.flags == RENAME_NOREPLACE and request.cached[0] in (0, ino):
            raise SectorError(errno.EEXIST, f"{quoted(request.new_name)} exists")
        if (
            request.flags not in (0, RENAME_NOREPLACE)
            or request.cached[0] not in (0, ino)
            or request.replaced not in (0, old_ino)
            or ino == old_ino
            or not self._may_remove(source, node)
            or (is_folder and not self._may_move_folder(ino, source, target))
            or (old and not self._may_replace(target, old, is_folder))
        ):
            return None
        write_back = source.terms.write_back and self._is_covered(node)
        write_back &= not old or self._is_covered(old)
        if ino in self._open_files.unnamed or self._open_files.is_in_use(ino):
            self._open_files.hand_over(node)
        now = self._view.now()
        if old:
            self._unname(target, request.new_name, now, touch=False)
        self._view.remove_name(source, request.name, now, touch=bool(old) or source is not target)
        self._view.add_name(target, request.new_name, node, now)
        if moved := self._view.folders.get(ino):
            moved.parent = target.attr.ino
        self._view.update(moved or node, ctime=now)
        source.used = target.used = trio.current_time()
        places = request.parent, request.name, request.new_parent, request.new_name
        change = LoggedRename(now, *places, request.flags)
        batch = self._log.add(change, write_back, request.parent, request.new_parent, ino, old_ino)
        return ViewChange(node.attr, None if write_back else batch)

    def set_attr(self, request: SetAttr, is_writer: bool) -> ViewChange | None:
        """`is_writer` says that the calling process has the file open for writing."""
        inode = self._view.nodes.get(request.ino) or self._view.folders.get(request.ino)
        if not inode:
            return None
        folder = inode if isinstance(inode, FolderView) else inode.folders[0]
        if not self._leases.usable(folder.attr.ino, request.caller):
            return None
        before, rights, now = inode.attr, folder.terms.rights, self._view.now()
        if self._open_files.is_in_use(before.ino) or not rights.owns(before) or before.capability:
            return None
        try:
            fields = rights.changed_attributes(before, request, now, is_writer)
        except SectorError:
            return None
        after = replace(before, **fields)
        if after.uid != before.uid and after.uid in folder.terms.limited_uids:
            return None
        if isinstance(inode, FolderView):
            if request.size is not None or not _keeps_paths_open(inode, after):
                return None
            self._open_files.name_files(before.ino)
        elif before.ino in self._open_files.unnamed:
            if not (is_writer and request.size is None and _only_adds_rights(before, after)):
                return None
            self._view.update(inode, ctime=now, **fields)
            return ViewChange(inode.attr, None)
        elif (size := request.size) is not None:
            may_write = is_writer or rights.may(before, os.W_OK)
            is_plain = stat.S_ISREG(before.mode) and not before.mode & SET_IDS
            if not (
                may_write and is_plain and (not size or size <= before.allocated == before.size)
            ):
                return None
            self._open_files.truncated(inode, size)
            cut = {"size": size, "allocated": size, "mtime": now, "version": before.version + 1}
            self._view.update(inode, **cut)
        self._view.update(inode, ctime=now, **fields)
        folder.used = trio.current_time()
        batch = self._log_set_attr(request, before, fields, now, folder.terms.write_back)
        batch.touched.add(folder.attr.ino)
        return ViewChange(inode.attr, None if folder.terms.write_back else batch)

    def _log_set_attr(
        self, request: SetAttr, before: Attr, fields: dict[str, Any], now: int, write_back: bool
    ) -> LogBatch:
        """tar sets the times, the owner and the mode in turn, which become one change."""
        logged = dict(fields)
        if request.mode is None and not request.acl:
            logged.pop("mode", None)
        if logged.pop("acl", before.acl) != before.acl:
            logged["acl"] = request.acl
        is_same_owner = (logged.get("uid"), logged.get("gid")) == (before.uid, before.gid)
        if is_same_owner and not before.mode & SET_IDS:
            del logged["uid"], logged["gid"]
        batch = self._log.batch()
        last = batch.changes[-1] if batch.changes else None
        # The master changes the owner before the mode, and truncates before either.
        if type(last) is LoggedSetAttr and last.ino == before.ino:
            is_in_order = "uid" not in logged or (last.mode is None and last.uid is None)
            if is_in_order and last.size is None and request.size is None:
                batch.changes[-1] = replace(last, time=now, **logged)
                return batch
        change = LoggedSetAttr(now, before.ino, size=request.size, **logged)
        return self._log.add(change, write_back, before.ino)

    def _changeable(self, caller: Caller, parent: int, name: bytes) -> FolderView | None:
        folder = self._leases.usable(parent, caller)
        if not folder or len(name) > MAX_NAME or is_hidden_name(parent, name):
            return None
        if parent == ROOT_INO and (name in RESERVED_NAMES or name == JOBS_NAME):
            return None
        return folder if folder.terms.rights.may(folder.attr, os.W_OK | os.X_OK) else None

    def _is_covered(self, node: NodeView) -> bool:
        inner = self._view.folders.get(node.attr.ino)
        return inner.terms.write_back if inner else node.is_covered

    def _may_remove(self, folder: FolderView, node: NodeView) -> bool:
        rights = folder.terms.rights
        if not rights.removes_only_own(folder.attr):
            return True
        attr = self._view.attr(node.attr.ino)
        return attr is not None and rights.owns(attr)

    def _may_replace(self, folder: FolderView, node: NodeView, by_folder: bool) -> bool:
        if not self._may_remove(folder, node) or by_folder != stat.S_ISDIR(node.attr.mode):
            return False
        if not by_folder:
            return True
        inner = self._leases.usable(node.attr.ino, folder.terms.caller)
        if inner and inner.names:
            raise SectorError(errno.ENOTEMPTY)
        return inner is not None and inner.space is folder.space and not inner.has_snapshots

    def _may_move_folder(self, ino: int, source: FolderView, target: FolderView) -> bool:
        """Only under a write-back lease is it certain that nobody else has a lease below."""
        if not source.terms.write_back:
            return False
        if source is target:
            return True
        moved = self._leases.usable(ino, source.terms.caller)
        if not (moved and source.terms.rights.may(moved.attr, os.W_OK)):
            return False
        above_target = self._lineage(target)
        return ino not in above_target and not above_target.isdisjoint(self._lineage(source))

    def _lineage(self, folder: FolderView) -> set[int]:
        """The folder and those above it, as far as the leases show them."""
        found, ino = set(), folder.attr.ino
        while ino not in found:
            found.add(ino)
            ino = self._view.folders[ino].parent if ino in self._view.folders else ino
        return found

    def _unname(self, folder: FolderView, name: bytes, now: int, *, touch: bool) -> None:
        node = folder.names[name]
        ino = node.attr.ino
        if len(node.folders) < 2 or self._open_files.is_in_use(ino):
            self._open_files.hand_over(node)  # whoever has it open needs a handle to keep it
        self._view.remove_name(folder, name, now, touch=touch)
        self._view.update(node, nlink=node.attr.nlink - 1, ctime=now)
        if inner := self._view.folders.get(ino):
            self._view.drop_folder(inner)
        folder.used = trio.current_time()


def _only_adds_rights(before: Attr, after: Attr) -> bool:
    """Such a change may wait for the file's `close`, since nobody loses a right by it."""
    is_same_owner = (before.uid, before.gid) == (after.uid, after.gid)
    is_wider = after.mode == before.mode | after.mode & OTHERS_RIGHTS
    if before.acl or after.acl:
        is_wider &= before.acl == after.acl and not rights_beyond(before, after)
    return is_same_owner and is_wider and not before.mode & SET_IDS


def _keeps_paths_open(folder: FolderView, after: Attr) -> bool:
    """Whether the leases below the folder may stay, whose users could reach them by a path."""
    before, terms = folder.attr, folder.terms
    if terms.write_back:
        return terms.path_checked or terms.rights.may(after, os.X_OK)
    is_same_owner = (before.uid, before.gid) == (after.uid, after.gid)
    if (before.acl or after.acl) and rights_beyond(before, after) & os.X_OK:
        return False
    return is_same_owner and not before.mode & ~after.mode & 0o111
