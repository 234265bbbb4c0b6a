"""chmod, chown, truncate, utimes, chattr and setting ACLs."""

import errno
import os

from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.capabilities import require_may_drop_capability, require_may_set_capability
from sectorfs.master.fs.contents import FileContents, require_file
from sectorfs.master.fs.flags import allowed_attributes, set_flags
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO
from sectorfs.master.meta.history.view import read_only
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState, check_handle
from sectorfs.protocol.files import MAX_FILES_EMPTIED, EmptyFiles
from sectorfs.protocol.namespace import PROTECTED, Attr, SetAttr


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
        if request.flags is not None:
            return set_flags(self._access, self._leases, user, inode, request.flags).attr
        return self.change(user, inode, request, through_handle=handle is not None)

    def empty_files(self, request: EmptyFiles, session: SessionState) -> None:
        if len(request.inos) > MAX_FILES_EMPTIED:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_FILES_EMPTIED} files at once")
        for ino in request.inos:
            try:
                self.set_attr(SetAttr(request.caller, ino, size=0), session)
            except SectorError as error:
                if error.errno != errno.ESTALE:
                    raise

    def set_capability(self, user: EffectiveUser, inode: Inode, value: bytes | None) -> None:
        if value is None:
            is_writer = user.uid in self._access.handles.writers(user.session, inode.ino)
            require_may_drop_capability(user, inode, is_writer)
        else:
            require_may_set_capability(user, inode, value)
        if inode.is_folder:
            user.will_change(inode.ino)
        else:  # or a write from before would be committed afterwards, and remove it
            self._leases.require_turn(user.session, inode.ino)
        self._tree.update(inode.ino, capability=value or b"", ctime=self._tree.now())

    def change(
        self, user: EffectiveUser, inode: Inode, request: SetAttr, *, through_handle: bool
    ) -> Attr:
        """A truncation `through_handle` needs no rights besides those of the handle."""
        if inode.ino >= FIRST_SNAPSHOT_INO:
            raise read_only()
        if request.handle:
            is_writer = request.handle.writable
        else:
            is_writer = user.uid in self._access.handles.writers(user.session, inode.ino)
        now = self._tree.now()
        columns = user.changed_attributes(inode, request, now, is_writer)
        if inode.flags & PROTECTED:
            columns = allowed_attributes(inode, request, columns, now)
        if request.mode is not None or request.acl is not None:
            rules = self._access.rules
            columns["mode"] = rules.allowed_mode(inode.parent, columns["mode"], inode.nlink)
        if request.size is not None:
            require_file(inode)
            if through_handle:
                user.require_privilege(inode, os.W_OK)
            else:
                user.require(inode, os.W_OK)
        if inode.is_folder:
            user.will_change(inode.ino)
            if "mode" in columns or "default_acl" in columns:
                self._access.rules.check_new_rights(inode.ino)
            if "mode" in columns:  # as it is after a change of owner or ACL too
                user.will_change_below(inode.ino)
        elif columns or request.size is not None:
            self._leases.require_turn(user.session, inode.ino)
            if inode.capability and "uid" in columns:
                columns["capability"] = b""
        if request.size is not None:
            self._contents.truncate(user, inode, request.size)
        if not columns and (request.size is not None or not user.owns(inode)):
            return self._tree.get(inode.ino).attr
        return self._tree.update(inode.ino, ctime=now, **columns).attr
