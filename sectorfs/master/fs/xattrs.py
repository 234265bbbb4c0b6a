"""Extended attributes. Sector's own, under `user.sector.`, are listed in sector_xattrs.py.

ACLs and `security.capability` are fields of the inode, and all others are rows of their own.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Awaitable, Callable

from sectorfs.auth.acls import inode_xattrs
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.attributes import Attributes
from sectorfs.master.fs.flags import check_xattr
from sectorfs.master.fs.quotas.requests import READABLE_XATTRS, SETTABLE_XATTRS
from sectorfs.master.fs.quotas.service import Quotas
from sectorfs.master.fs.sector_xattrs import SECTOR_PREFIX, SECTOR_XATTRS
from sectorfs.master.meta.changes import XattrChanged
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.jobs import INPUTS_XATTR, LONGEST_LISTED_TEXT, SKIPPED_XATTR, SPEC_XATTR
from sectorfs.protocol.namespace import (
    ACL_XATTR,
    CAPABILITY_XATTR,
    INODE_XATTRS,
    MAX_NAME,
    PROTECTED,
    SELINUX_XATTR,
    GetXattr,
    ListXattrs,
    SetAttr,
    SetXattr,
)

MAX_VALUE = 64 << 10  # Linux's limit
MAX_LIST = 64 << 10  # likewise, of all the names
MAX_TOTAL = 1 << 20
MAX_IN_WORK_AREA = 6 << 20  # of one value, and of them all
_ROOTS_NAMESPACES = (b"trusted.", b"security.")
_NAMESPACES = (b"user.", *_ROOTS_NAMESPACES)
_SETTABLE = {name: xattr for name, xattr in SECTOR_XATTRS.items() if xattr.parse}


class XattrRequests:
    """Answers getxattr, listxattr, setxattr and removexattr."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        access: Access,
        attributes: Attributes,
        replicas: Replicas,
        quotas: Quotas,
    ) -> None:
        # Read-only attributes whose values come from the layers above. None is no value.
        self.computed: dict[bytes, Callable[[Inode], Awaitable[str | None]]] = {}
        self._store = store
        self._tree = tree
        self._access = access
        self._attributes = attributes
        self._replicas = replicas
        self._quotas = quotas

    async def get(self, request: GetXattr, session: SessionState) -> bytes:
        user = self._access.user(session, request.caller)
        inode = user.reach(request.ino)
        if request.name in INODE_XATTRS:  # whoever may see the mode may see these
            if own := inode_xattrs(inode.attr).get(request.name):
                return own
            raise _absent(request.name)
        _check_name(request.name)
        if _may_hold(user, inode, request.name):
            if not request.name.startswith(b"security."):
                user.require(inode, os.R_OK)
            if request.name in READABLE_XATTRS:
                return self._quotas.requests.get_xattr(user, inode, request.name)
            if xattr := SECTOR_XATTRS.get(request.name):
                if (text := await xattr.read(self._replicas, inode)) is None:
                    raise SectorError(errno.ENODATA)
                return text.encode()
            if (read := self.computed.get(request.name)) and (
                text := await read(inode)
            ) is not None:
                return text.encode()
            if (value := self._value(inode, request.name)) is not None:
                return value
        raise _absent(request.name)

    def list_names(self, request: ListXattrs, session: SessionState) -> list[bytes]:
        user = self._access.user(session, request.caller)
        inode = user.reach(request.ino)
        names = [name for name in self._names(inode) if self._is_listed(inode, name)]
        if request.settings:
            names += [name for name, xattr in _SETTABLE.items() if getattr(inode, xattr.column)]
        shown = [name for name in names if _may_hold(user, inode, name)]
        return [*inode_xattrs(inode.attr), *shown]

    def set(self, request: SetXattr, session: SessionState) -> None:
        user = self._access.user(session, request.caller)
        inode = user.reach(request.ino)
        if inode.flags & PROTECTED and request.name not in SETTABLE_XATTRS:
            check_xattr(inode, request)
        if request.name in INODE_XATTRS:
            self._set_in_inode(user, inode, request)
            return
        _check_settable(user, inode, request.name)
        if request.name in SETTABLE_XATTRS:
            self._quotas.requests.set_xattr(user, inode, request.name, request.value)
            return
        is_own = request.name.startswith(SECTOR_PREFIX)
        if is_own or (inode.is_folder and inode.mode & stat.S_ISVTX):
            user.require_owner(inode)
        if not is_own:
            user.require(inode, os.W_OK)
        if inode.is_folder:
            (user.will_change_below if is_own else user.will_change)(inode.ino)
        with self._quotas.settings.checking(user, inode) if is_own else contextlib.nullcontext():
            self._write(inode, request.name, request.value, request.flags)

    def set_on_new(self, user: EffectiveUser, inode: Inode, name: bytes, value: bytes) -> None:
        """Sets an attribute on a file that the user is creating, whatever its mode."""
        _check_settable(user, inode, name)
        self._write(inode, name, value, 0)

    def has(self, inode: Inode, name: bytes, value: bytes) -> bool:
        return self._value(inode, name) == value

    def discard(self, inode: Inode, name: bytes) -> None:
        if self._value(inode, name) is not None:
            self._write(inode, name, None, 0)

    def copy(self, source: Inode, target: Inode) -> None:
        """Copies the stored attributes, and those of Sector's that `target` does not set."""
        for name in self._names(source):
            self._write(self._tree.get(target.ino), name, self._value(source, name), 0)
        for name, xattr in _SETTABLE.items():
            if (setting := getattr(source, xattr.column)) and not getattr(target, xattr.column):
                self._tree.update(target.ino, **{xattr.column: setting})
                self._store.emit(XattrChanged(target.ino, name, xattr.column))

    def _set_in_inode(self, user: EffectiveUser, inode: Inode, request: SetXattr) -> None:
        name, value = request.name, request.value
        if name == CAPABILITY_XATTR:
            _check_flags(name, inode.capability or None, value, request.flags)
            self._attributes.set_capability(user, inode, value)
            return
        # As on ext4, the flags do not count, and removing an ACL that is not there succeeds.
        if name == ACL_XATTR:
            change = SetAttr(user.caller, inode.ino, acl=value or b"")
        else:
            change = SetAttr(user.caller, inode.ino, default_acl=value or b"")
        self._attributes.change(user, inode, change, through_handle=False)

    def _write(self, inode: Inode, name: bytes, value: bytes | None, flags: int) -> None:
        if name.startswith(SECTOR_PREFIX):
            self._set_sector_xattr(inode, name, value)
            return
        old = self._value(inode, name)
        _check_flags(name, old, value, flags)
        total = self._tree.preserve(inode.ino).xattr_bytes
        if old is not None:
            self._store.write("DELETE FROM xattrs WHERE ino = ? AND name = ?", inode.ino, name)
            total -= len(name) + len(old)
        if value is not None:
            total += len(name) + len(value)
            self._check_room(inode, name, value, total)
            self._store.write("INSERT INTO xattrs VALUES (?, ?, ?)", inode.ino, name, value)
        self._tree.update(inode.ino, xattr_bytes=total, ctime=self._tree.now())
        self._store.emit(XattrChanged(inode.ino, name))

    def _set_sector_xattr(self, inode: Inode, name: bytes, value: bytes | None) -> None:
        xattr = SECTOR_XATTRS.get(name)
        if not xattr or not xattr.parse:
            settable = ", ".join(known.decode() for known in (*_SETTABLE, *SETTABLE_XATTRS))
            raise SectorError(errno.EPERM, f"{quoted(name)} cannot be set: only {settable} can")
        if value is not None and xattr.only_folders and not inode.is_folder:
            raise SectorError(errno.ENOTDIR, f"{quoted(name)} is set on a folder, for all below it")
        if value is None and not getattr(inode, xattr.column):
            raise _absent(name)
        setting = 0 if value is None else xattr.parse(self._replicas, value)
        self._tree.update(inode.ino, ctime=self._tree.now(), **{xattr.column: setting})
        self._store.emit(XattrChanged(inode.ino, name, xattr.column))

    def _check_room(self, inode: Inode, name: bytes, value: bytes, total: int) -> None:
        most, in_all = MAX_VALUE, MAX_TOTAL
        if self._tree.in_work_area(inode.ino):
            most = in_all = MAX_IN_WORK_AREA
        if len(value) > most:
            raise SectorError(errno.E2BIG, f"an attribute's value has at most {most} bytes")
        listed = sum(len(known) + 1 for known in (name, *self._names(inode)))
        if total > in_all or listed > MAX_LIST:
            raise SectorError(
                errno.ENOSPC,
                f"a file's attributes have at most {in_all} bytes, and their names {MAX_LIST}",
            )

    def _is_listed(self, inode: Inode, name: bytes) -> bool:
        if name not in (SPEC_XATTR, INPUTS_XATTR, SKIPPED_XATTR):
            return True
        return len(self._value(inode, name) or b"") <= LONGEST_LISTED_TEXT

    def _names(self, inode: Inode) -> list[bytes]:
        if not inode.xattr_bytes:
            return []
        sql = "SELECT name FROM xattrs WHERE ino = ? ORDER BY name"
        return self._store.column(sql, self._tree.stored(inode.ino))

    def _value(self, inode: Inode, name: bytes) -> bytes | None:
        if not inode.xattr_bytes:
            return None
        sql = "SELECT value FROM xattrs WHERE ino = ? AND name = ?"
        value: bytes | None = self._store.value(sql, self._tree.stored(inode.ino), name)
        return value


def _check_name(name: bytes) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise SectorError(errno.ERANGE, f"an attribute's name has 1 to {MAX_NAME} bytes")
    if not name.startswith(_NAMESPACES) or name in (CAPABILITY_XATTR, SELINUX_XATTR):
        raise SectorError(errno.EOPNOTSUPP, f"the attribute {quoted(name)} is not kept")
    if b"\0" in name or name in _NAMESPACES:
        raise SectorError(errno.EINVAL, f"{quoted(name)} cannot be an attribute's name")


def _check_flags(name: bytes, old: bytes | None, value: bytes | None, flags: int) -> None:
    if flags & ~(os.XATTR_CREATE | os.XATTR_REPLACE):
        raise SectorError(errno.EINVAL, f"setxattr has no flags {flags}")
    if old is None and (value is None or flags & os.XATTR_REPLACE):
        raise _absent(name)
    if old is not None and flags & os.XATTR_CREATE:
        raise SectorError(errno.EEXIST, f"the attribute {quoted(name)} exists")


def _check_settable(user: EffectiveUser, inode: Inode, name: bytes) -> None:
    _check_name(name)
    if name.startswith(_ROOTS_NAMESPACES) and not user.is_root:
        raise SectorError(errno.EPERM, f"only root may set {quoted(name)}")
    if not _may_hold(user, inode, name):
        raise SectorError(errno.EPERM, f"{quoted(name)} cannot be set on this file")


def _may_hold(user: EffectiveUser, inode: Inode, name: bytes) -> bool:
    if name == SPEC_XATTR and not user.owns(inode):  # people put tokens in commands
        return False
    if name.startswith(b"trusted."):
        return user.is_root
    return name.startswith(b"security.") or inode.is_file or inode.is_folder


def _absent(name: bytes) -> SectorError:
    return SectorError(errno.ENODATA, f"there is no attribute {quoted(name)}")
