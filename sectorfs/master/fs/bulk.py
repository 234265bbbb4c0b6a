"""Opening many small files at once, with a few queries for all of them."""

import errno
import os
from dataclasses import dataclass

from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.contents import require_file
from sectorfs.master.fs.opening import OpenFiles
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.maps import ALL, FileMaps
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.bulk import (
    BULK_HANDLES,
    MAX_BULK_FILES,
    MAX_BULK_SIZE,
    MAX_BULK_SLICES,
    OpenedMany,
    OpenedSmallFile,
    OpenMany,
)


@dataclass
class BulkOpening:
    """Answers OpenMany."""

    tree: Tree
    maps: FileMaps
    access: Access
    files: OpenFiles
    replicas: Replicas

    def open_many(self, request: OpenMany, session: SessionState) -> OpenedMany:
        if len(request.inos) > MAX_BULK_FILES:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_BULK_FILES} files at once")
        if not BULK_HANDLES.start <= request.first_handle <= BULK_HANDLES.stop - MAX_BULK_FILES:
            raise SectorError(errno.EINVAL, "the handles' numbers are out of range")
        user = self.access.user(session, request.caller)
        self.tree.load(request.inos)
        inodes = {
            number: inode
            for number, ino in enumerate(request.inos, request.first_handle)
            if (inode := self._openable(user, ino))
        }
        stored = {inode.ino: self.tree.stored(inode.ino) for inode in inodes.values()}
        short = self.maps.read_short(list(stored.values()), MAX_BULK_SLICES)
        maps = {ino: short[stored_as] for ino, stored_as in stored.items() if stored_as in short}
        inodes = {number: inode for number, inode in inodes.items() if inode.ino in maps}
        # Located together, files that adjoin in an extent share a ticket, and so can share a read.
        pieces = [piece for inode in inodes.values() for piece in maps[inode.ino]]
        layout = self.replicas.locate(pieces, 0, ALL, session.peer.host)
        located = iter(layout.slices)
        opened = [
            OpenedSmallFile(
                self.files.new_handle(user, inode, number, read=True, write=False),
                inode.attr,
                [next(located) for _ in maps[inode.ino]],
            )
            for number, inode in inodes.items()
        ]
        parents = () if user.path_checked else {inode.parent for inode in inodes.values()}
        above = {folder.ino for parent in parents for folder in self.tree.lineage(parent)}
        return OpenedMany(opened, layout.slaves, sorted(above))

    def _openable(self, user: EffectiveUser, ino: int) -> Inode | None:
        try:
            inode = user.reach(ino)
            require_file(inode)
            user.require(inode, os.R_OK)
        except StoreFailed:
            raise
        except (SectorError, MustWait):  # a guess must not recall a lease
            return None
        if (
            inode.size > MAX_BULK_SIZE
            or not inode.nlink
            or (inode.nlink > 1 and not user.path_checked)  # it has more folders above it
            or self.files.leases.is_held_by_another(user.session, ino)
        ):
            return None
        return inode
