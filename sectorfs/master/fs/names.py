"""Creating, linking, renaming and removing names. The checks are Linux's, in its order."""

import errno
import os
import stat
from collections.abc import Sequence
from typing import Any

from sectorfs.auth.permissions import inherited
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.links import Dentry, Links
from sectorfs.master.fs.lookup import MAX_PATH, check_name, existing
from sectorfs.master.fs.snapshots import SnapshotRequests
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO, is_snapshots_folder
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.namespace import (
    LINKABLE,
    RENAME_EXCHANGE,
    RENAME_NOREPLACE,
    RENAME_WHITEOUT,
    RESERVED_NAMES,
    ROOT_INO,
    WORK_INO,
    Attr,
    Link,
    MakeNode,
    Remove,
    RemoveTree,
    Rename,
)
from sectorfs.protocol.snapshots import SNAPSHOTS_NAME

MAX_LINKS = 65000
_DEVICES = (stat.S_IFCHR, stat.S_IFBLK)
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK, *_DEVICES)


class NameRequests:
    """Answers the requests that change a folder's entries: it checks, and `Links` acts."""

    def __init__(
        self, tree: Tree, access: Access, links: Links, snapshots: SnapshotRequests
    ) -> None:
        self._tree = tree
        self._access = access
        self._links = links
        self._snapshots = snapshots
        self._rules = access.rules

    def make_node(self, request: MakeNode, session: SessionState) -> Attr:
        user = self._access.user(session, request.caller)
        if is_snapshots_folder(request.parent):
            return self._snapshots.make(user, request)
        return self.make(user, request)

    def make(self, user: EffectiveUser, request: MakeNode, ino: int = 0) -> Attr:
        """`ino` is the number for the new inode, if the client has chosen it."""
        kind = request.mode & 0o170000 or stat.S_IFREG
        if kind not in _KINDS or not 0 <= request.rdev < 1 << 63:
            raise SectorError(errno.EINVAL, "there is no such kind of file")
        if kind == stat.S_IFLNK:
            _check_target(request.target)
        folder = user.folder(request.parent)
        self.check_free(user, folder, request.name)
        is_whiteout = kind == stat.S_IFCHR and not request.rdev
        if kind in _DEVICES and not user.is_root and not is_whiteout:
            raise SectorError(errno.EPERM, "only root may make a device")
        if kind == stat.S_IFLNK:
            target = request.target
            mode, size = kind | 0o777, len(target)
            inode = self.new_inode(user, folder, mode, ino=ino, target=target, size=size)
        else:
            rdev = request.rdev if kind in _DEVICES else 0
            inode = self.new_inode(
                user, folder, kind | request.mode & 0o7777, umask=request.umask, ino=ino, rdev=rdev
            )
        self._links.add(user, (folder.ino, request.name), inode)
        return inode.attr

    def link(self, request: Link, session: SessionState) -> Attr:
        return self.link_as(self._access.user(session, request.caller), request)

    def link_as(self, user: EffectiveUser, request: Link) -> Attr:
        inode = user.reach(request.ino)
        folder = user.folder(request.parent)
        self.check_free(user, folder, request.name)
        if inode.ino >= FIRST_SNAPSHOT_INO:
            raise SectorError(errno.EXDEV, "a file in a snapshot cannot be linked: copy it")
        user.require_may_link(inode)
        if (held := self._access.folders.held.get(inode.parent)) and held.write_back:
            user.will_change(inode.parent)  # it covers only files that have no name elsewhere
        is_new = inode.flags & LINKABLE and user.session in self._access.handles.holders(inode.ino)
        if not (inode.nlink or is_new):
            # On ESTALE a kernel looks the name up again, which may lead to a new file by now.
            code = errno.ESTALE if user.session.caches else errno.ENOENT
            raise SectorError(code, "the file has been removed")
        if inode.nlink >= MAX_LINKS:
            raise SectorError(errno.EMLINK, f"a file has at most {MAX_LINKS} names")
        return self._links.link(user, (folder.ino, request.name), inode).attr

    def remove(self, request: Remove, session: SessionState) -> None:
        user = self._access.user(session, request.caller)
        if is_snapshots_folder(request.parent):
            self._snapshots.remove(user, request)
        else:
            self.remove_as(user, request)

    def remove_as(self, user: EffectiveUser, request: Remove) -> None:
        folder = user.folder(request.parent)
        inode = existing(self._tree, folder, request.name)
        self._check_not_moved(request.cached, (folder.ino, request.name))
        self.check_may_replace(user, folder, inode, by_folder=request.folder)
        self._links.remove(user, (folder.ino, request.name), inode)

    def remove_files(self, user: EffectiveUser, parent: int, names: Sequence[bytes]) -> None:
        """Like `remove_as`, for up to SET_SIZE names of files in one folder."""
        folder = user.folder(parent)
        files = self._tree.children(parent, names)
        if len(files) < len(names) or any(inode.nlink > 1 for inode in files.values()):
            for name in names:  # one is refused, or its removal may change the next
                self.remove_as(user, Remove(user.caller, parent, name))
            return
        for inode in files.values():
            self.check_may_replace(user, folder, inode, by_folder=False)
        self._links.remove_files(user, parent, {name: files[name] for name in names})

    def remove_tree(self, request: RemoveTree, session: SessionState) -> None:
        user = self._access.user(session, request.caller)
        work = user.folder(WORK_INO)
        inode = existing(self._tree, work, request.name)
        user.require_may_remove(work, inode)
        self._links.remove(user, (WORK_INO, request.name), inode)

    def rename(self, request: Rename, session: SessionState) -> None:
        user = self._access.user(session, request.caller)
        source, target = (request.parent, request.name), (request.new_parent, request.new_name)
        for (parent, name), cached in zip((source, target), request.cached, strict=True):
            if cached and existing(self._tree, user.folder(parent), name).ino != cached:
                raise _stale_name(name)
        if request.replaced and not is_snapshots_folder(request.replaced):  # it is no entry
            self._check_not_moved(request.replaced, (user.folder(target[0]).ino, target[1]))
        self.move(user, source, target, request.flags)

    def move(self, user: EffectiveUser, source: Dentry, target: Dentry, flags: int) -> None:
        if flags != RENAME_EXCHANGE and flags & ~(RENAME_NOREPLACE | RENAME_WHITEOUT):
            raise SectorError(errno.EINVAL, f"rename has no flags {flags}")
        exchange = flags == RENAME_EXCHANGE
        folder, new_folder = user.folder(source[0]), user.folder(target[0])
        inode = existing(self._tree, folder, source[1])
        check_name(target[1])
        old = existing(self._tree, new_folder, target[1]) if exchange else self._tree.child(*target)
        if old and flags & RENAME_NOREPLACE:
            raise SectorError(errno.EEXIST, f"{quoted(target[1])} exists")
        if inode.is_folder and self._tree.is_below(new_folder.ino, inode.ino):
            raise SectorError(errno.EINVAL, "a folder cannot be moved into itself")
        if old and old.is_folder and self._tree.is_below(folder.ino, old.ino):
            code = errno.EINVAL if exchange else errno.ENOTEMPTY
            raise SectorError(code, f"{quoted(target[1])} holds what is to take its place")
        if old and old.ino == inode.ino:
            return
        self._check_may_move(user, folder, inode, new_folder, target[1])
        if old and exchange:
            self._check_may_move(user, new_folder, old, folder, source[1])
            _check_moved_folders(user, [inode, old], leave_parent=folder.ino != new_folder.ino)
            self._links.exchange(user, source, inode, target, old)
        else:
            if inode.is_folder:
                if old:  # these two refusals come before that for the folder's own mode
                    user.require_may_remove(new_folder, old)
                    if not old.is_folder:
                        raise SectorError(errno.ENOTDIR)
                _check_moved_folders(user, [inode], leave_parent=folder.ino != new_folder.ino)
            if old:
                self.check_may_replace(user, new_folder, old, by_folder=inode.is_folder)
            self._links.move(user, source, target, inode, old)
            if flags & RENAME_WHITEOUT:  # by which an overlay hides the name in its lower layers
                self.make(user, MakeNode(user.caller, *source, stat.S_IFCHR))

    def new_inode(
        self, user: EffectiveUser, folder: Inode, mode: int, *, umask: int = 0, **columns: Any
    ) -> Inode:
        gid = user.gid_in(folder)
        mode = user.mode_in(folder, self._rules.allowed_mode(folder.ino, mode))
        mode, acl, default_acl = inherited(folder, mode, umask)
        if acl or default_acl:
            columns |= {"acl": acl, "default_acl": default_acl}
        from_job = int(self._tree.in_work_area(folder.ino))
        return self._tree.make(mode, user.uid, gid, folder.ino, from_job=from_job, **columns)

    def check_free(self, user: EffectiveUser, folder: Inode, name: bytes) -> None:
        check_name(name)
        if self._tree.child(folder.ino, name):
            raise SectorError(errno.EEXIST, f"{quoted(name)} exists")
        self.check_may_add(user, folder, name)

    def check_may_add(self, user: EffectiveUser, folder: Inode, name: bytes) -> None:
        user.require_may_add(folder)
        if folder.ino == ROOT_INO and name in RESERVED_NAMES:
            raise SectorError(errno.EPERM, f"{quoted(name)} in the root is Sector's own")
        if name == SNAPSHOTS_NAME and not self._tree.child(folder.ino, name):
            raise SectorError(errno.EPERM, f"the name {quoted(name)} is Sector's own")
        self._rules.check_new_name(folder.ino, name)

    def check_may_replace(
        self, user: EffectiveUser, folder: Inode, old: Inode, *, by_folder: bool
    ) -> None:
        user.require_may_remove(folder, old)
        if by_folder != old.is_folder:
            raise SectorError(errno.EISDIR if old.is_folder else errno.ENOTDIR)
        self._rules.check_removal(old)
        if old.is_folder:
            user.will_change(old.ino)
            if not self._tree.is_empty(old.ino):
                raise SectorError(errno.ENOTEMPTY)
            self.check_has_no_snapshots(old)

    def check_has_no_snapshots(self, folder: Inode) -> None:
        """They would go with the folder, so `rm -r` would destroy what is there to undo it."""
        if self._tree.history.of_folder(folder.ino):
            raise SectorError(
                errno.ENOTEMPTY, "the folder has snapshots: drop those in its .snapshots first"
            )

    def _check_not_moved(self, cached: int, place: Dentry) -> None:
        """Refuses if the client has the name cached as a folder that has since moved elsewhere.

        After the removal its kernel would treat that folder as dead, though it still exists.
        """
        folder = self._tree.find(cached)
        if folder and folder.is_folder and folder.nlink:
            inode = self._tree.child(*place)
            if not inode or inode.ino != cached:
                raise _stale_name(place[1])

    def _check_may_move(
        self, user: EffectiveUser, folder: Inode, inode: Inode, new_folder: Inode, new_name: bytes
    ) -> None:
        user.require_may_remove(folder, inode)
        self.check_may_add(user, new_folder, new_name)
        self._rules.check_removal(inode)


def _check_moved_folders(user: EffectiveUser, moved: list[Inode], *, leave_parent: bool) -> None:
    for inode in moved:
        if inode.is_folder:
            if leave_parent:
                user.require(inode, os.W_OK)  # its ".." changes
            user.will_change_below(inode.ino)


def _stale_name(name: bytes) -> SectorError:
    return SectorError(errno.ESTALE, f"{quoted(name)} now leads to another file")


def _check_target(target: bytes) -> None:
    if len(target) > MAX_PATH:
        raise SectorError(errno.ENAMETOOLONG, f"a symlink has at most {MAX_PATH} bytes")
    if not target or b"\0" in target:
        raise SectorError(errno.EINVAL if target else errno.ENOENT, "a symlink must hold a path")
