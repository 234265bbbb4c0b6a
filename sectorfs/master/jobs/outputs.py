"""Putting a job's output in its place: what it may replace, and what it takes over from that."""

import errno
import os
import stat
from dataclasses import dataclass

from sectorfs.auth.audience import rights_beyond
from sectorfs.auth.permissions import inherited, protected
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.fs.links import Dentry, Links
from sectorfs.master.fs.lookup import check_name
from sectorfs.master.fs.names import NameRequests
from sectorfs.master.fs.quotas.service import Quotas
from sectorfs.master.fs.trash.intake import Trash
from sectorfs.master.fs.trash.trees import TreeIntake
from sectorfs.master.fs.xattrs import XattrRequests
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.jobs import JOB_XATTR, SPEC_XATTR
from sectorfs.protocol.namespace import RENAME_EXCHANGE, RENAME_NOREPLACE


@dataclass
class Outputs:
    """Checks the target of a job's output, and moves the output there as the job's owner."""

    tree: Tree
    links: Links
    names: NameRequests
    xattrs: XattrRequests
    trash: Trash
    tree_intake: TreeIntake
    quotas: Quotas

    def inherit_group(self, owner: EffectiveUser, output: Inode, folder: Inode) -> None:
        """Gives the output the group and the ACLs that it would have got in `folder`.

        chown could not do that for a user outside that group.
        """
        owner.require_owner(output)
        owner.require_may_add(folder)
        mode = output.mode & ~stat.S_ISGID | (folder.mode & stat.S_ISGID if output.is_folder else 0)
        shared, acl, default_acl = inherited(folder, mode, umask=0)
        mode = shared | mode & stat.S_IRWXU  # the owner has yet to fill it
        self.tree.update(
            output.ino, gid=owner.gid_in(folder), mode=mode, acl=acl, default_acl=default_acl
        )

    def check(
        self, owner: EffectiveUser, target: Dentry, *, overwrite: bool, is_folder: bool
    ) -> Inode | None:
        """Raises unless an output may go to `target`. Returns what it would replace."""
        folder, name = owner.folder(target[0]), target[1]
        check_name(name)
        old = self.tree.child(*target)
        if old and old.is_folder:
            if self.trash.area.contains(old.ino):
                raise SectorError(errno.EROFS, "an output cannot go to the trash")
            owner.will_change_below(old.ino)
            self.names.check_has_no_snapshots(old)
        if old and is_folder and self._is_empty_folder(old):
            if folder.flags or old.flags:  # the output takes its place
                raise protected(folder if folder.flags else old)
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

    def is_made_by(self, job: bytes, output: Inode) -> bool:
        return self.xattrs.has(output, JOB_XATTR, job)

    def move_in(
        self,
        owner: EffectiveUser,
        source: Dentry,
        output: Inode,
        target: Dentry,
        old: Inode | None,
        *,
        to_trash: bool,
    ) -> None:
        if not old:
            self.names.move(owner, source, target, RENAME_NOREPLACE)
            return
        if output.is_folder:
            self.quotas.pass_on(old.ino, output.ino)
        # `mkdir -p` and `>` leave the group, mode and ACLs of what is there, and so does this.
        if old.is_folder == output.is_folder and owner.may(old, os.W_OK):
            mode = old.mode if old.is_folder else stat.S_IFREG | old.mode & 0o777
            uid = old.uid if old.is_folder else output.uid
            if uid != output.uid:  # the spec is for the job's owner alone
                self.xattrs.discard(output, SPEC_XATTR)
            acls = {"acl": old.acl, "default_acl": old.default_acl}
            output = self.tree.update(output.ino, uid=uid, gid=old.gid, mode=mode, **acls)
        elif (old.acl or output.acl) and rights_beyond(output, old) & os.R_OK:
            output = self.tree.update(output.ino, mode=output.mode & ~0o077)
        if output.is_folder and self._is_empty_folder(old):
            # This only fills the folder, so it takes no right to the folder above.
            self.links.exchange(owner, source, output, target, old)
            if not old.from_job:
                self.xattrs.copy(old, output)
        else:
            if to_trash:
                self.tree_intake.take(target, old)
            self.names.move(owner, source, target, RENAME_EXCHANGE)
        self.links.remove(owner, source, self.tree.get(old.ino))

    def _is_empty_folder(self, inode: Inode) -> bool:
        return inode.is_folder and self.tree.is_empty(inode.ino)

    def _check_made_by_jobs(
        self, owner: EffectiveUser, parent: Inode, name: bytes, top: Inode
    ) -> None:
        for path, inode in self.tree.walk(name, top, sampled=True):
            if not inode.from_job:
                raise SectorError(
                    errno.EEXIST,
                    f"{quoted(path)} exists and is not an earlier job's output, so `overwrite` "
                    "does not replace it: move it away, or choose another output",
                )
            owner.require_may_remove(parent if path == name else self.tree.get(inode.parent), inode)
            if inode.is_folder:
                owner.require(inode, os.R_OK | os.W_OK)
                self.names.check_has_no_snapshots(inode)
