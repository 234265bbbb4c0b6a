"""The user of a request: mode bits (`auth.permissions`), privileges, paths and folder leases."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from sectorfs.auth.permissions import Owned, UserRights
from sectorfs.errors import SectorError
from sectorfs.master.fs.folder_leases import FolderLeaseManager
from sectorfs.master.fs.inode_ranges import InodeRanges
from sectorfs.master.fs.rules import FolderRules
from sectorfs.master.fs.trash.queue import IntakeQueue
from sectorfs.master.meta.changes import Actor
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO
from sectorfs.master.meta.history.view import read_only
from sectorfs.master.meta.inode import OLD_VERSION, Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.session import Handles, SessionState
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Role

LINKS_TRIED = 64
OVERLAY_FOLDERS = (b"work", b"index")  # which overlayfs makes in its workdir, with no rights


@dataclass(slots=True)
class Access:
    """Finds the effective user of a request, and holds what that user's checks consult."""

    tree: Tree
    handles: Handles
    authority: Authority
    folders: FolderLeaseManager
    ranges: InodeRanges
    rules: FolderRules
    trash_queue: IntakeQueue

    def user(self, session: SessionState, caller: Caller) -> "EffectiveUser":
        effective = self.authority.user(session.peer, caller)
        # A trusted host's kernel has walked the path, perhaps before a folder on it was closed.
        is_host = session.peer.role is not Role.ACCOUNT
        if caller.umask is not None:
            effective = replace(effective, umask=caller.umask & 0o777)
        return EffectiveUser(
            self, session, effective, session.caches and is_host and effective == caller
        )


class EffectiveUser(UserRights):
    """The user for whom one request acts. Its `require` methods raise if a right is missing."""

    __slots__ = ("_access", "actor", "path_checked", "session")

    def __init__(
        self, access: Access, session: SessionState, caller: Caller, path_checked: bool = False
    ) -> None:
        super().__init__(caller)
        self._access = access
        self.path_checked = path_checked  # a trusted kernel has checked the path
        self.actor = Actor(caller, session.mount_point)
        self.session = session

    def require_privilege(self, inode: Owned, want: int) -> None:
        if want & os.W_OK:
            if inode.ino >= FIRST_SNAPSHOT_INO:
                raise read_only()
            self._access.rules.check_change(self.session.peer, inode.ino)
        self._access.authority.check_privilege(self.uid, inode.ino, want)

    def is_let_in(self, inode: Owned) -> bool:
        """overlayfs makes its work folders and its unfinished copies with no rights, and uses them
        by the mounter's capabilities, which FUSE does not pass on. A trusted kernel has checked
        those. Its word is taken only where its host could have changed the mode anyway."""
        if inode.mode & 0o777 or not self.path_checked:
            return False
        if inode.uid == self.uid:
            return True
        if not stat.S_ISDIR(inode.mode):
            return False
        owner = Caller(inode.uid, self.caller.gid)
        if self._access.authority.user(self.session.peer, owner).uid != inode.uid:
            return False
        return any(name in OVERLAY_FOLDERS for _, name in self._access.tree.names(inode.ino))

    def reach(self, ino: int) -> Inode:
        """The inode, if the user has it open or could have come to it by a path.

        It first recalls any lease under which another session may have changed it. In the trash,
        it waits for the files that are queued.
        """
        access = self._access
        if not (inode := access.tree.find(ino)):
            if access.folders.held and (maker := access.ranges.session_that_may_make(ino)):
                access.folders.require_log_sent(self.session, maker)
            inode = access.tree.get(ino)
        if inode.parent == OLD_VERSION or (
            ino >= FIRST_SNAPSHOT_INO
            and access.tree.snapshots.is_dropped(ino)
            and not self._holds(ino)
        ):
            raise SectorError(errno.ESTALE, "the file has been removed")
        access.folders.require_current(self.session, inode)
        if access.trash_queue.folders:
            access.trash_queue.require_settled(inode)
        if not (self.path_checked or self._holds(ino)):
            for above in access.tree.lineage(inode.parent) if access.folders.held else ():
                access.folders.require_current(self.session, above)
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
        """A searchable folder whose names are to change."""
        folder = self.searchable(ino)
        self.will_change(ino)
        return folder

    def will_change(self, folder: int) -> None:
        """Recalls the folder's lease, since its holder counts on making every change itself."""
        self._access.folders.require_free(self.session, folder)

    def will_change_below(self, folder: int) -> None:
        """Recalls every lease in the folder's tree, for a change of its path, rights or policy."""
        self._access.folders.require_free_below(self.session, folder)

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
