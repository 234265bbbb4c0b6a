"""Making whole files from slices, with no handle or lease."""

import errno
import os
import stat
from dataclasses import dataclass

from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.contents import FileContents, require_file
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.links import Links
from sectorfs.master.fs.lookup import check_name
from sectorfs.master.fs.names import NameRequests
from sectorfs.master.fs.sector_xattrs import parse_replication
from sectorfs.master.fs.xattrs import XattrRequests
from sectorfs.master.meta.inode import BORROWED, Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.files import MAX_FILES_ASSEMBLED, MAX_SLICES, Assemble, AssembleFiles
from sectorfs.protocol.namespace import Attr


@dataclass
class Assembly:
    """Answers Assemble, by which `put`, clones and services create a file in one step."""

    tree: Tree
    access: Access
    names: NameRequests
    links: Links
    contents: FileContents
    leases: LeaseManager
    xattrs: XattrRequests
    replicas: Replicas

    def assemble(self, request: Assemble, session: SessionState) -> Attr:
        user = self.access.user(session, request.caller)
        folder = user.folder(request.parent)
        check_name(request.name)
        self.names.check_may_add(user, folder, request.name)
        if (request.scratch or request.extend) and not self.tree.in_work_area(folder.ino):
            raise SectorError(errno.EINVAL, "only a job's state may be scratch, or be extended")
        old = self.tree.child(folder.ino, request.name)
        if old and request.extend:
            require_file(old)
            if not user.owns(old):
                user.require(old, os.W_OK)
            self.leases.require_turn(session, old.ino)
            return self._fill(user, old, request).attr
        if old and not request.replace:
            raise SectorError(errno.EEXIST, f"{quoted(request.name)} exists")
        if old:
            self.names.check_may_replace(user, folder, old, by_folder=False)
        inode = self.build(user, folder, request)
        self.links.add(user, (folder.ino, request.name), inode, old)
        return inode.attr

    def assemble_files(self, request: AssembleFiles, session: SessionState) -> list[Attr]:
        slices = sum(len(file.slices) for file in request.files)
        if len(request.files) > MAX_FILES_ASSEMBLED or slices > MAX_SLICES:
            limits = f"{MAX_FILES_ASSEMBLED} files and {MAX_SLICES} slices"
            raise SectorError(errno.E2BIG, f"over the limit of {limits} at once")
        return [self.assemble(file, session) for file in request.files]

    def build(self, user: EffectiveUser, folder: Inode, request: Assemble) -> Inode:
        """Creates the file. The caller must give it its name."""
        replication = request.replication and parse_replication(
            self.replicas, b"%d" % request.replication
        )
        mode = stat.S_IFREG | request.mode & 0o7777
        # A job pins its input by cloning it, which must not count against its owner's quota.
        is_clone = request.slices and not request.extents
        scratch = BORROWED if request.scratch and is_clone else int(request.scratch)
        empty = self.names.new_inode(
            user, folder, mode, umask=request.umask, replication=replication, scratch=scratch
        )
        return self._fill(user, empty, request)

    def _fill(self, user: EffectiveUser, inode: Inode, request: Assemble) -> Inode:
        self.contents.write(
            user.session,
            inode,
            {user.uid},
            size=request.size,
            mtime=self.tree.now(),
            extents=request.extents,
            slices=request.slices,
        )
        for name, value in request.xattrs.items():
            self.xattrs.set_on_new(user, self.tree.get(inode.ino), name, value)
        return self.tree.get(inode.ino)
