"""Leases on new folders, and spares: open files that a client names later.

Together they let a client create a file in a new folder without waiting for the master.
"""

import errno
import os
import stat
from dataclasses import dataclass

from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.names import NameRequests, gid_in
from sectorfs.master.fs.opening import OpenFiles
from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.meta.inode import NO_FOLDER
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState, check_handle
from sectorfs.protocol.files import Close, Opened
from sectorfs.protocol.leased_folders import (
    MAX_RELEASES,
    MAX_SPARES,
    CloseAndRelease,
    MakeFolder,
    NameSpare,
    NewFolder,
    OpenSpares,
)
from sectorfs.protocol.namespace import Attr, MakeNode
from sectorfs.protocol.sessions import FIRST_SPARE_HANDLE


@dataclass
class SpareRequests:
    """Answers the requests of a client that creates files in a folder that it has leased."""

    tree: Tree
    access: Access
    names: NameRequests
    orphans: Orphans
    leases: LeaseManager
    files: OpenFiles

    def make_folder(self, request: MakeFolder, session: SessionState) -> NewFolder:
        mode = stat.S_IFDIR | request.mode & 0o7777
        node = MakeNode(request.caller, request.parent, request.name, mode)
        attr = self.names.make_node(node, session)
        user, folder = self.access.user(session, request.caller), self.tree.get(attr.ino)
        if not user.may(folder, os.W_OK | os.X_OK):
            return NewFolder(attr)
        self.leases.take(session, folder.ino)
        # A spare is placed before its folder is known, so its writer would make a second copy.
        wants_one_copy = self.tree.policy(folder.ino)[0] == 1
        return NewFolder(attr, True, None if wants_one_copy else gid_in(folder, user))

    def open_spares(self, request: OpenSpares, session: SessionState) -> list[Opened]:
        if not 0 < request.count <= MAX_SPARES:
            raise SectorError(errno.EINVAL, f"ask for 1 to {MAX_SPARES} spares at once")
        user = self.access.user(session, request.caller)
        user.require_may_add(user.searchable(request.folder))
        spares = []
        for _ in range(request.count):
            inode = self.tree.make(stat.S_IFREG, user.uid, user.caller.gid, NO_FOLDER, nlink=0)
            self.orphans.keep(inode.ino)
            spares.append(self.files.open_new(user, inode, FIRST_SPARE_HANDLE + inode.ino))
        return spares

    def name_spare(self, request: NameSpare, session: SessionState) -> Attr:
        check_handle(session, request.handle, write=True)
        return self.names.name_spare(request.handle.ino, request.naming, session).attr

    def let_go(self, request: CloseAndRelease, session: SessionState) -> None:
        if max(len(request.handles), len(request.leases)) > MAX_RELEASES:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_RELEASES} at once")
        for handle in request.handles:
            self.files.close(Close(handle), session)
        for ino in request.leases:
            if not self.access.handles.writers(session, ino):
                self.leases.give_up(session, ino)
