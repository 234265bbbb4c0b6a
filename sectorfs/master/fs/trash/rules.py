"""What the file system must refuse in the trash, and what a look into it must wait for."""

import errno

from sectorfs.errors import SectorError
from sectorfs.master.fs.folder_leases import FolderLeaseManager
from sectorfs.master.fs.rules import FolderRules
from sectorfs.master.fs.trash.folders import day_name
from sectorfs.master.fs.trash.intake import Trash
from sectorfs.master.meta.changes import WriteBegan
from sectorfs.master.meta.inode import LONGEST_BUFFERING, Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.namespace import ROOT_INO
from sectorfs.wire.identity import Peer


class TrashRules:
    """Adds the trash's rules to other `FolderRules`. Whatever was written there would expire."""

    def __init__(self, store: Store, tree: Tree, trash: Trash, others: FolderRules) -> None:
        self._tree = tree
        self._area, self._backlog = trash.area, trash.backlog
        self._others = others
        store.changes.subscribe(WriteBegan, self._write_began)

    def check_new_name(self, folder: int, name: bytes) -> None:
        if self._area.contains(folder):
            raise SectorError(errno.EROFS, "nothing can be made in the trash, or moved into it")
        self._others.check_new_name(folder, name)

    def check_removal(self, inode: Inode) -> None:
        if inode.ino == self._area.top:
            raise SectorError(errno.EBUSY, "the trash itself cannot be moved or removed")
        if self._backlog.copies and self._area.has_name_of(inode):
            self._backlog.require_complete_below(inode.ino)
        elif self._backlog.copies:
            self._backlog.require_copied(inode)
        self._others.check_removal(inode)

    def check_new_rights(self, folder: int) -> None:
        # `rsync -a` of a tree that has a `.trash` would close everybody's, or give it away.
        if folder == self._area.top:
            raise SectorError(errno.EROFS, "the trash itself keeps its owner and mode")
        self._others.check_new_rights(folder)

    def check_change(self, peer: Peer, ino: int) -> None:
        if self._backlog.copies and (inode := self._tree.find(ino)):
            self._backlog.require_copied(inode)
        self._others.check_change(peer, ino)

    def allowed_mode(self, folder: int, mode: int, nlink: int = 1) -> int:
        return self._others.allowed_mode(folder, mode, nlink)

    def allows_lease(self, folder: int) -> bool:
        return folder != self._area.top and self._others.allows_lease(folder)

    def _write_began(self, change: WriteBegan) -> None:
        inode, contains = change.inode, self._area.contains
        if contains(inode.parent) and all(map(contains, self._tree.folders_of(inode))):
            raise SectorError(errno.EROFS, "a file in the trash cannot be written: move it out")


class TrashLooks:
    """Makes a look into the trash wait for the removals that have returned, and are not yet there.

    It recalls only the write-back leases under which such a removal could change what is shown.
    """

    def __init__(self, tree: Tree, trash: Trash, leases: FolderLeaseManager) -> None:
        self._tree = tree
        self._area, self._table, self._backlog = trash.area, trash.table, trash.backlog
        self._queue = trash.queue
        self._leases = leases

    def require_complete(self, folder: int) -> None:
        self._queue.require_empty_for(folder)
        if self._backlog.copies and self._area.contains(folder):
            self._backlog.require_complete(folder)

    def require_current_name(self, session: SessionState, folder: int, found: int) -> None:
        """For a name that was found, which a newer version may be about to take."""
        self._queue.require_empty_for(folder)
        if self._backlog.copies:
            self.require_complete(folder)
            self.require_complete(found)
        if self._leases.held and folder != self._area.top and (source := self._source(folder)):
            self._leases.require_logs_sent(session, source, below=False)

    def require_current_names(self, session: SessionState, folder: int) -> None:
        """For a listing, or a name that is missing."""
        self.require_complete(folder)
        if self._leases.held and (source := self._source(folder)):
            self._leases.require_logs_sent(session, source, below=True)

    def _source(self, folder: int) -> int:
        """The live folder whose removals may yet come to this one, or 0."""
        if folder == self._area.top:
            return ROOT_INO
        if not self._area.contains(folder) or not (row := self._table.find(folder)):
            return 0
        day = next(each for each in self._tree.lineage(folder) if each.parent == self._area.top)
        is_recent = self._tree.names(day.ino)[0][1] >= day_name(
            self._tree.now() - LONGEST_BUFFERING
        )
        return row.source if is_recent else 0
