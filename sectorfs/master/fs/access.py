"""Permissions: mode bits as on Linux, the security server's privileges, and folder rules."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.rules import FolderRules
from sectorfs.master.meta.changes import Actor
from sectorfs.master.meta.inode import NO_FOLDER, Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.session import Handles, SessionState
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Role

LINKS_TRIED = 64
_VERBS = {os.R_OK: "read", os.W_OK: "write", os.X_OK: "search or run"}


def without_set_ids(mode: int) -> int:
    """The mode after a write or a change of owner. Setgid stays if the group cannot execute."""
    if stat.S_ISDIR(mode):
        return mode
    return mode & ~(stat.S_ISUID | (stat.S_ISGID if mode & stat.S_IXGRP else 0))


def require_named(inode: Inode) -> None:
    if inode.parent == NO_FOLDER:
        raise SectorError(errno.ESTALE, "the file could not be given its name")


@dataclass(slots=True)
class Access:
    """Finds the effective user of a request, and holds what that user's checks consult."""

    tree: Tree
    handles: Handles
    authority: Authority
    leases: LeaseManager
    rules: FolderRules

    def user(self, session: SessionState, caller: Caller) -> "EffectiveUser":
        effective = self.authority.user(session.peer, caller)
        # A trusted host's kernel has walked the path, perhaps before a folder on it was closed.
        is_host = session.peer.role is not Role.ACCOUNT
        if caller.umask is not None:
            effective = replace(effective, umask=caller.umask & 0o777)
        return EffectiveUser(
            self, session, effective, session.caches and is_host and effective == caller
        )


class EffectiveUser:
    """The user for whom one request acts. Its `require` methods raise if a right is missing."""

    __slots__ = ("_access", "actor", "caller", "is_root", "path_checked", "session", "uid")

    def __init__(
        self, access: Access, session: SessionState, caller: Caller, path_checked: bool = False
    ) -> None:
        self._access = access
        self.path_checked = path_checked  # a trusted kernel has checked the path
        self.actor = Actor(caller, session.mount_point)
        self.session = session
        self.caller = caller
        self.uid = caller.uid
        self.is_root = caller.uid == 0

    def in_group(self, gid: int) -> bool:
        return gid == self.caller.gid or gid in self.caller.groups

    def owns(self, inode: Inode) -> bool:
        return self.is_root or inode.uid == self.uid

    def may(self, inode: Inode, want: int) -> bool:
        """Whether the mode bits allow `want`, which is a mask as for os.access."""
        if self.is_root:
            return not want & os.X_OK or inode.is_folder or bool(inode.mode & 0o111)
        shift = 6 if inode.uid == self.uid else 3 if self.in_group(inode.gid) else 0
        return (inode.mode >> shift) & want == want

    def require(self, inode: Inode, want: int) -> None:
        if not self.may(inode, want):
            verb = next(v for bit, v in _VERBS.items() if want & bit and not self.may(inode, bit))
            raise SectorError(errno.EACCES, f"uid {self.uid} may not {verb} {_describe(inode)}")
        self.require_privilege(inode, want)

    def require_privilege(self, inode: Inode, want: int) -> None:
        """Makes the checks that apply whatever the mode bits say."""
        if want & os.W_OK:
            self._access.rules.check_change(self.session.peer, inode)
        self._access.authority.check_privilege(self.uid, inode.ino, want)

    def require_owner(self, inode: Inode) -> None:
        if not self.owns(inode):
            raise SectorError(errno.EPERM, f"uid {self.uid} does not own {_describe(inode)}")
        self.require_privilege(inode, os.W_OK)

    def require_may_add(self, folder: Inode) -> None:
        self.require(folder, os.W_OK | os.X_OK)
        if not folder.nlink:
            raise SectorError(errno.ENOENT, "the folder has been removed")

    def require_may_remove(self, folder: Inode, inode: Inode) -> None:
        self.require_may_add(folder)
        if folder.mode & stat.S_ISVTX and not self.owns(folder) and not self.owns(inode):
            raise SectorError(
                errno.EPERM,
                f"the folder is sticky, and uid {self.uid} does not own {_describe(inode)}",
            )
        if inode.is_folder:
            self.require_privilege(inode, os.W_OK)

    def reach(self, ino: int) -> Inode:
        """The inode, if the user has it open or could have come to it by a path."""
        inode = self._access.tree.get(ino)
        require_named(inode)
        if not (self.path_checked or self._holds(ino)):
            self.require_path_to(inode)
        return inode

    def require_path_to(self, inode: Inode) -> None:
        if self.is_root or inode.ino == ROOT_INO:
            return
        for folder in self._folders_of(inode):
            if self._may_search_down_to(folder):
                with contextlib.suppress(SectorError):
                    self._access.authority.check_privilege(self.uid, folder, os.X_OK)
                    return
        raise SectorError(
            errno.EACCES, f"uid {self.uid} may not search a folder above inode {inode.ino}"
        )

    def searchable(self, ino: int) -> Inode:
        """A folder in which the user may look names up."""
        folder = self.reach(ino)
        if not folder.is_folder:
            raise SectorError(errno.ENOTDIR)
        self.require(folder, os.X_OK)
        return folder

    def folder(self, ino: int) -> Inode:
        """A searchable folder whose names are to change. Recalls another session's lease on it."""
        folder = self.searchable(ino)
        self._access.leases.require_current_names(self.session, ino)
        return folder

    def _holds(self, ino: int) -> bool:
        return any(held.uid == self.uid for held in self._access.handles.held(self.session, ino))

    def _folders_of(self, inode: Inode) -> Iterator[int]:
        yield inode.parent
        if inode.nlink > 1 and not inode.is_folder:
            yield from (folder for folder, _ in self._access.tree.names(inode.ino, LINKS_TRIED))

    def _may_search_down_to(self, ino: int) -> bool:
        for folder in self._access.tree.lineage(ino):
            if not self.may(folder, os.X_OK):
                return False
            if folder.ino in (ROOT_INO, WORK_INO):
                return True
        return False


def _describe(inode: Inode) -> str:
    """Describes an inode without its name, which the user may have no right to list."""
    rights = f"{stat.filemode(inode.mode)} {inode.uid}:{inode.gid}"
    if inode.ino == ROOT_INO:
        return f"the root folder ({rights})"
    return f"the {'folder' if inode.is_folder else 'file'} ({rights}, inode {inode.ino})"
