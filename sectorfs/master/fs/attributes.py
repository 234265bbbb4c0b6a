"""chmod, chown, truncate and utimes."""

import errno
import os
import stat

from sectorfs.auth.rules import MAX_ID
from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access, EffectiveUser, require_named, without_set_ids
from sectorfs.master.fs.contents import FileContents, clamp_time, require_file
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState, check_handle
from sectorfs.protocol.namespace import Attr, SetAttr

_SET_IDS = stat.S_ISUID | stat.S_ISGID


class Attributes:
    """Answers SetAttr, with the permission checks of each call that it stands for."""

    def __init__(
        self, tree: Tree, access: Access, contents: FileContents, leases: LeaseManager
    ) -> None:
        self._tree = tree
        self._access = access
        self._contents = contents
        self._leases = leases

    def set_attr(self, request: SetAttr, session: SessionState) -> Attr:
        user = self._access.user(session, request.caller)
        if handle := request.handle:
            check_handle(session, handle, write=request.size is not None)
            if handle.ino != request.ino:
                raise SectorError(errno.EBADF, "the handle is of another file")
        inode = self._tree.get(request.ino) if handle else user.reach(request.ino)
        require_named(inode)
        writers = self._access.handles.writers(session, inode.ino)
        is_writer = handle.writable if handle else user.uid in writers
        now = self._tree.now()
        columns = _new_owner(user, inode, request) | _new_times(user, inode, request, now)
        if request.mode is not None:
            gid = columns.get("gid", inode.gid)
            mode = _new_mode(user, inode, request.mode, gid, is_writer)
            columns["mode"] = self._access.rules.allowed_mode(inode.parent, mode, inode.nlink)
        if request.size is not None:
            require_file(inode)
            if handle:
                user.require_privilege(inode, os.W_OK)
            else:
                user.require(inode, os.W_OK)
        if columns and inode.is_folder:
            self._leases.require_current_names(session, inode.ino)
        elif columns or request.size is not None:
            self._leases.require_turn(session, inode.ino)
        if request.size is not None:
            self._contents.truncate(user, inode, request.size)
        if not columns and (request.size is not None or not user.owns(inode)):
            return self._tree.get(inode.ino).attr
        return self._tree.update(inode.ino, ctime=now, **columns).attr


def _new_owner(user: EffectiveUser, inode: Inode, request: SetAttr) -> dict[str, int]:
    if request.uid is None and request.gid is None:
        return {}
    uid = inode.uid if request.uid is None else request.uid
    gid = inode.gid if request.gid is None else request.gid
    if not (0 <= uid <= MAX_ID and 0 <= gid <= MAX_ID):
        raise SectorError(errno.EINVAL, f"{uid}:{gid} is not a user and a group")
    user.require_owner(inode)
    if not user.is_root and uid != inode.uid:
        raise SectorError(errno.EPERM, "only root may give a file to another user")
    if not user.is_root and gid != inode.gid and not user.in_group(gid):
        raise SectorError(errno.EPERM, f"uid {user.uid} is not in the group {gid}")
    return {"uid": uid, "gid": gid, "mode": without_set_ids(inode.mode)}


def _new_mode(user: EffectiveUser, inode: Inode, asked: int, gid: int, is_writer: bool) -> int:
    if stat.S_ISLNK(inode.mode):
        raise SectorError(errno.EOPNOTSUPP, "a symlink's mode cannot be changed")
    mode = stat.S_IFMT(inode.mode) | asked & 0o7777
    # The kernel drops setuid and setgid before a write by a chmod, in the name of the writer.
    only_drops_set_ids = mode < inode.mode and mode | inode.mode & _SET_IDS == inode.mode
    if only_drops_set_ids and inode.is_file and (is_writer or user.may(inode, os.W_OK)):
        user.require_privilege(inode, os.W_OK)
    else:
        user.require_owner(inode)
    return mode if user.is_root or user.in_group(gid) else mode & ~stat.S_ISGID


def _new_times(user: EffectiveUser, inode: Inode, request: SetAttr, now: int) -> dict[str, int]:
    asked = {"atime": request.atime, "mtime": request.mtime}
    times = {column: clamp_time(time) for column, time in asked.items() if time is not None}
    if request.times_are_now and not times:
        times = dict.fromkeys(asked, now)
    if not times:
        return times
    if not user.owns(inode) and request.size is not None:
        return {}  # truncating sets the times by itself, and needs no ownership
    if not user.owns(inode) and request.times_are_now:
        user.require(inode, os.W_OK)
        return dict.fromkeys(times, now)
    user.require_owner(inode)
    return times
