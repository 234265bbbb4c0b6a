"""Extended attributes: stored ones, and those under `user.sector.` that show and steer replicas."""

import errno
import os
import stat

from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import REPLICATION, SITES, XATTRS, Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.namespace import MAX_NAME, WORK_INO, GetXattr, ListXattrs, SetXattr

MAX_VALUE = 64 << 10  # Linux's limit
MAX_LIST = 64 << 10  # likewise, of all the names
MAX_TOTAL = 1 << 20
MAX_IN_JOB_STATE = 6 << 20  # of one value, and of them all
OWN_PREFIX = b"user.sector."
VERSION = b"user.sector.version"
_POLICY_COLUMNS = {REPLICATION: "replication", SITES: "sites"}


class XattrRequests:
    def __init__(self, store: Store, tree: Tree, access: Access, replicas: Replicas) -> None:
        self._store = store
        self._tree = tree
        self._access = access
        self._replicas = replicas

    async def get(self, request: GetXattr, session: SessionState) -> bytes:
        user = self._access.user(session, request.caller)
        inode = user.reach(request.ino)
        _check_name(request.name)
        if _may_hold(user, inode, request.name):
            user.require(inode, os.R_OK)
            if request.name == VERSION:
                return b"%d" % inode.version
            if request.name in XATTRS:
                return await self._replicas.xattr(inode.ino, request.name)
            if (value := self._value(inode, request.name)) is not None:
                return value
        raise _absent(request.name)

    def list_names(self, request: ListXattrs, session: SessionState) -> list[bytes]:
        user = self._access.user(session, request.caller)
        inode = user.reach(request.ino)
        return [name for name in self._names(inode) if _may_hold(user, inode, name)]

    def set(self, request: SetXattr, session: SessionState) -> None:
        user = self._access.user(session, request.caller)
        inode = user.reach(request.ino)
        _check_settable(user, inode, request.name)
        is_own = request.name.startswith(OWN_PREFIX)
        if is_own or (inode.is_folder and inode.mode & stat.S_ISVTX):
            user.require_owner(inode)
        if not is_own:
            user.require(inode, os.W_OK)
        self._write(inode, request.name, request.value, request.flags)

    def set_on_new(self, user: EffectiveUser, inode: Inode, name: bytes, value: bytes) -> None:
        """For a file that the user is making, whatever its mode."""
        _check_settable(user, inode, name)
        self._write(inode, name, value, 0)

    def copy(self, source: Inode, target: Inode) -> None:
        """Stored attributes, and whichever of its own policies `target` does not set itself."""
        for name in self._names(source):
            self._write(self._tree.get(target.ino), name, self._value(source, name), 0)
        for column in _POLICY_COLUMNS.values():
            if (setting := getattr(source, column)) and not getattr(target, column):
                self._tree.update(target.ino, **{column: setting})
                self._replicas.policy_changed(target.ino)

    def _write(self, inode: Inode, name: bytes, value: bytes | None, flags: int) -> None:
        if name.startswith(OWN_PREFIX):
            self._set_policy(inode, name, value)
            return
        if flags & ~(os.XATTR_CREATE | os.XATTR_REPLACE):
            raise SectorError(errno.EINVAL, f"setxattr has no flags {flags}")
        old = self._value(inode, name)
        if old is None and (value is None or flags & os.XATTR_REPLACE):
            raise _absent(name)
        if old is not None and flags & os.XATTR_CREATE:
            raise SectorError(errno.EEXIST, f"the attribute {quoted(name)} exists")
        total = inode.xattr_bytes
        if old is not None:
            self._store.write("DELETE FROM xattrs WHERE ino = ? AND name = ?", inode.ino, name)
            total -= len(name) + len(old)
        if value is not None:
            total += len(name) + len(value)
            self._check_room(inode, name, value, total)
            self._store.write("INSERT INTO xattrs VALUES (?, ?, ?)", inode.ino, name, value)
        self._tree.update(inode.ino, xattr_bytes=total, ctime=self._tree.now())

    def _set_policy(self, inode: Inode, name: bytes, value: bytes | None) -> None:
        if name not in _POLICY_COLUMNS:
            settable = " and ".join(known.decode() for known in _POLICY_COLUMNS)
            raise SectorError(errno.EPERM, f"{quoted(name)} cannot be set: only {settable} can")
        column = _POLICY_COLUMNS[name]
        if value is None and not getattr(inode, column):
            raise _absent(name)
        setting = 0 if value is None else self._replicas.setting_from(name, value)
        self._tree.update(inode.ino, ctime=self._tree.now(), **{column: setting})
        self._replicas.policy_changed(inode.ino)

    def _check_room(self, inode: Inode, name: bytes, value: bytes, total: int) -> None:
        most, in_all = MAX_VALUE, MAX_TOTAL
        if self._tree.is_below(inode.ino, WORK_INO):
            most = in_all = MAX_IN_JOB_STATE
        if len(value) > most:
            raise SectorError(errno.E2BIG, f"an attribute's value has at most {most} bytes")
        listed = sum(len(known) + 1 for known in (name, *self._names(inode)))
        if total > in_all or listed > MAX_LIST:
            raise SectorError(
                errno.ENOSPC,
                f"a file's attributes have at most {in_all} bytes, and their names {MAX_LIST}",
            )

    def _names(self, inode: Inode) -> list[bytes]:
        if not inode.xattr_bytes:
            return []
        return self._store.column("SELECT name FROM xattrs WHERE ino = ? ORDER BY name", inode.ino)

    def _value(self, inode: Inode, name: bytes) -> bytes | None:
        sql = "SELECT value FROM xattrs WHERE ino = ? AND name = ?"
        return self._store.value(sql, inode.ino, name) if inode.xattr_bytes else None


def _check_name(name: bytes) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise SectorError(errno.ERANGE, f"an attribute's name has 1 to {MAX_NAME} bytes")
    if not name.startswith((b"user.", b"trusted.")):
        raise SectorError(errno.EOPNOTSUPP, "only user. and trusted. attributes are kept")
    if b"\0" in name or name in (b"user.", b"trusted."):
        raise SectorError(errno.EINVAL, f"{quoted(name)} cannot be an attribute's name")


def _check_settable(user: EffectiveUser, inode: Inode, name: bytes) -> None:
    _check_name(name)
    if not _may_hold(user, inode, name):
        raise SectorError(errno.EPERM, f"{quoted(name)} cannot be set on this file")


def _may_hold(user: EffectiveUser, inode: Inode, name: bytes) -> bool:
    return user.is_root if name.startswith(b"trusted.") else inode.is_file or inode.is_folder


def _absent(name: bytes) -> SectorError:
    return SectorError(errno.ENODATA, f"there is no attribute {quoted(name)}")
