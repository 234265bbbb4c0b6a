"""Putting a job's output in its place: what it may replace, and what it takes over from that."""

import errno
import os
import stat
from dataclasses import dataclass

from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.links import Links, Place
from sectorfs.master.fs.lookup import check_name
from sectorfs.master.fs.names import Names, gid_in
from sectorfs.master.fs.xattrs import XattrRequests
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import RENAME_EXCHANGE, RENAME_NOREPLACE


@dataclass
class Outputs:
    tree: Tree
    links: Links
    names: Names
    leases: LeaseManager
    xattrs: XattrRequests

    def inherit_group(self, owner: EffectiveUser, draft: Inode, folder: Inode) -> None:
        """As if it were made in `folder`. chown could not do that for a user outside its group."""
        owner.require_owner(draft)
        owner.require_may_add(folder)
        mode = draft.mode & ~stat.S_ISGID | (folder.mode & stat.S_ISGID if draft.is_folder else 0)
        self.tree.update(draft.ino, gid=gid_in(folder, owner), mode=mode)

    def check(
        self, owner: EffectiveUser, target: Place, *, overwrite: bool, is_folder: bool
    ) -> Inode | None:
        """What an output would replace, if it may."""
        folder, name = owner.folder(target[0]), target[1]
        check_name(name)
        old = self.tree.child(*target)
        if old and old.is_folder:
            self.leases.require_names(owner.session, old.ino)
        if old and is_folder and self._is_empty_folder(old):
            owner.require_may_add(old)
            return old
        self.names.check_may_add(owner, folder, name)
        if old and old.from_job and not overwrite:
            raise SectorError(
                errno.EEXIST, f"{quoted(name)} exists: remove it, or set overwrite = true"
            )
        if old and not old.from_job and self._is_empty_folder(old):
            raise SectorError(
                errno.EEXIST,
                f"{quoted(name)} is a folder, and this output is one file: name a file in it",
            )
        if old:
            self._check_made_by_jobs(owner, folder, name, old)
        return old

    def move_in(
        self, owner: EffectiveUser, source: Place, output: Inode, target: Place, old: Inode | None
    ) -> None:
        if not old:
            self.names.move(owner, source, target, RENAME_NOREPLACE)
            return
        # `mkdir -p` and `>` leave the group and mode of what is there, so the output takes them on.
        if old.is_folder == output.is_folder and owner.may(old, os.W_OK):
            mode = old.mode if old.is_folder else stat.S_IFREG | old.mode & 0o777
            uid = old.uid if old.is_folder else output.uid
            output = self.tree.update(output.ino, uid=uid, gid=old.gid, mode=mode)
        if output.is_folder and self._is_empty_folder(old):
            # This only fills the folder, so it takes no right to the folder above.
            self.links.exchange(source, output, target, old)
            if not old.from_job:
                self.xattrs.copy(old, output)
        else:
            self.names.move(owner, source, target, RENAME_EXCHANGE)
        self.links.remove(source, self.tree.get(old.ino), owner.session)

    def _is_empty_folder(self, inode: Inode) -> bool:
        return inode.is_folder and self.tree.is_empty(inode.ino)

    def _check_made_by_jobs(
        self, owner: EffectiveUser, parent: Inode, name: bytes, top: Inode
    ) -> None:
        for path, inode in self.tree.walk(name, top):
            if not inode.from_job:
                raise SectorError(
                    errno.EEXIST,
                    f"{quoted(path)} exists and is not an earlier job's output, so `overwrite` "
                    "does not replace it: move it away, or choose another output",
                )
            owner.require_may_remove(parent if path == name else self.tree.get(inode.parent), inode)
            if inode.is_folder:
                owner.require(inode, os.R_OK | os.W_OK)
