"""What a user may do to a file or a folder, by its owner, mode and ACL. The rules are Linux's.

The master checks every request by these rules. The holder of a folder's lease checks its own
changes by them too, so that the master will not refuse a change whose call has returned. No I/O
happens here.
"""

import errno
import os
import stat
from typing import Any, Protocol

from sectorfs.auth import acls
from sectorfs.auth.rules import MAX_ID
from sectorfs.errors import SectorError
from sectorfs.protocol.namespace import IMMUTABLE, PROTECTED, ROOT_INO, SetAttr
from sectorfs.protocol.sessions import Caller

SET_IDS = stat.S_ISUID | stat.S_ISGID
_VERBS = {os.R_OK: "read", os.W_OK: "write", os.X_OK: "search or run"}


class Owned(Protocol):
    """What the rules need to know of an inode. Both `Attr` and the master's `Inode` have it."""

    @property
    def ino(self) -> int: ...

    @property
    def mode(self) -> int: ...

    @property
    def nlink(self) -> int: ...

    @property
    def uid(self) -> int: ...

    @property
    def gid(self) -> int: ...

    @property
    def flags(self) -> int: ...

    @property
    def acl(self) -> bytes: ...

    @property
    def default_acl(self) -> bytes: ...


def without_set_ids(mode: int) -> int:
    """The mode after a write or a change of owner. Setgid stays if the group cannot execute."""
    if stat.S_ISDIR(mode):
        return mode
    return mode & ~(stat.S_ISUID | (stat.S_ISGID if mode & stat.S_IXGRP else 0))


def inherited(folder: Owned, mode: int, umask: int) -> tuple[int, bytes, bytes]:
    """The mode, `acl` and `default_acl` of a new inode. A default ACL takes the umask's place."""
    if folder.default_acl:
        return acls.inherit(folder.default_acl, mode)
    return mode & ~(umask & 0o777), b"", b""


def protected(inode: Owned) -> SectorError:
    """The refusal of a change that one of chattr's flags forbids, even to root."""
    what, flag = ("immutable", "i") if inode.flags & IMMUTABLE else ("append-only", "a")
    advice = f"root can lift that with `chattr -{flag}`"
    return SectorError(errno.EPERM, f"{_describe(inode)} is {what}: {advice}")


def clamp_time(nanoseconds: int) -> int:
    return max(-(1 << 63), min(nanoseconds, (1 << 63) - 1))


class UserRights:
    """One user's rights. The `require` methods raise if a right is missing."""

    __slots__ = ("caller", "is_root", "uid")

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.uid = caller.uid
        self.is_root = caller.uid == 0

    def in_group(self, gid: int) -> bool:
        return gid == self.caller.gid or gid in self.caller.groups

    def owns(self, inode: Owned) -> bool:
        return self.is_root or inode.uid == self.uid

    def may(self, inode: Owned, want: int) -> bool:
        """Whether the mode and the ACL allow `want`, which is a mask as for os.access."""
        if self.is_root:
            return not want & os.X_OK or stat.S_ISDIR(inode.mode) or bool(inode.mode & 0o111)
        if inode.uid == self.uid:
            return (inode.mode >> 6) & want == want
        if inode.acl and inode.mode & stat.S_IRWXG:  # Linux ignores an ACL whose mask is empty
            return self._acl_allows(inode, want)
        return (inode.mode >> (3 if self.in_group(inode.gid) else 0)) & want == want

    def _acl_allows(self, inode: Owned, want: int) -> bool:
        """One entry must give all of `want`. A user whom any entry matches is not among others."""
        mask, is_other = inode.mode >> 3, True
        for tag, rights, id in acls.unpack_entries(inode.acl):
            if tag == acls.USER:
                if id == self.uid:
                    return rights & mask & want == want
            elif self.in_group(id if tag == acls.GROUP else inode.gid):
                if rights & mask & want == want:
                    return True
                is_other = False
        return is_other and inode.mode & want == want

    def require(self, inode: Owned, want: int) -> None:
        if not self.may(inode, want) and not self.is_let_in(inode):
            wanted = [bit for bit in _VERBS if want & bit]
            # Two groups' entries may each give a part of what is wanted.
            verb = _VERBS[next((bit for bit in wanted if not self.may(inode, bit)), wanted[0])]
            raise SectorError(errno.EACCES, f"uid {self.uid} may not {verb} {_describe(inode)}")
        self.require_privilege(inode, want)

    def is_let_in(self, inode: Owned) -> bool:
        """Whether the user may do what the mode forbids. Only the master makes an exception."""
        return False

    def require_privilege(self, inode: Owned, want: int) -> None:
        """Makes the checks that apply whatever the mode bits say. Only the master has any, and it
        makes them once for a whole folder when it grants a lease."""

    def require_owner(self, inode: Owned) -> None:
        if not self.owns(inode):
            raise SectorError(errno.EPERM, f"uid {self.uid} does not own {_describe(inode)}")
        self.require_privilege(inode, os.W_OK)

    def require_may_add(self, folder: Owned) -> None:
        if folder.flags & IMMUTABLE:
            raise protected(folder)
        self.require(folder, os.W_OK | os.X_OK)
        if not folder.nlink:
            raise SectorError(errno.ENOENT, "the folder has been removed")

    def removes_only_own(self, folder: Owned) -> bool:
        """Whether the sticky bit keeps the user from other users' files in the folder."""
        return bool(folder.mode & stat.S_ISVTX) and not self.owns(folder)

    def require_may_remove(self, folder: Owned, inode: Owned) -> None:
        self.require_may_add(folder)
        if folder.flags or inode.flags:
            raise protected(folder if folder.flags else inode)
        if self.removes_only_own(folder) and not self.owns(inode):
            raise SectorError(
                errno.EPERM,
                f"the folder is sticky, and uid {self.uid} does not own {_describe(inode)}",
            )
        if stat.S_ISDIR(inode.mode):
            self.require_privilege(inode, os.W_OK)

    def require_may_link(self, inode: Owned) -> None:
        if stat.S_ISDIR(inode.mode):
            raise SectorError(errno.EPERM, "a folder cannot have a second name")
        if inode.flags & PROTECTED:
            raise protected(inode)
        # As Linux's protected_hardlinks has it.
        harmless = stat.S_ISREG(inode.mode) and inode.mode == without_set_ids(inode.mode)
        if not self.owns(inode) and not (harmless and self.may(inode, os.R_OK | os.W_OK)):
            raise SectorError(errno.EPERM, "only its owner or a user of it may link a file")
        self.require_privilege(inode, os.W_OK)

    def gid_in(self, folder: Owned) -> int:
        """The group of what the user creates in the folder."""
        return folder.gid if folder.mode & stat.S_ISGID else self.caller.gid

    def mode_in(self, folder: Owned, asked: int) -> int:
        """The mode of what the user creates in the folder."""
        if stat.S_ISDIR(asked):
            return asked & ~SET_IDS | folder.mode & stat.S_ISGID
        if asked & stat.S_IXGRP and not self.is_root and not self.in_group(self.gid_in(folder)):
            return asked & ~stat.S_ISGID
        return asked

    def changed_attributes(
        self, inode: Owned, request: SetAttr, now: int, is_writer: bool
    ) -> dict[str, Any]:
        """The owner, mode, ACLs and times that the request gives the inode, by their field names.

        `is_writer` says whether the user has the file open for writing.
        """
        fields = self._new_owner(inode, request) | self._new_times(inode, request, now)
        if request.acl is not None or request.default_acl is not None:
            mode, gid = fields.get("mode", inode.mode), fields.get("gid", inode.gid)
            fields |= self._new_acls(inode, request, mode, gid)
        if request.mode is not None:
            gid = fields.get("gid", inode.gid)
            fields["mode"] = self._new_mode(inode, request.mode, gid, is_writer)
        return fields

    def _new_acls(self, inode: Owned, request: SetAttr, mode: int, gid: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if stat.S_ISLNK(mode):
            raise SectorError(errno.EOPNOTSUPP, "a symlink cannot have an ACL")
        if request.default_acl is not None:
            value = acls.checked_value(request.default_acl)
            if stat.S_ISDIR(mode):
                fields["default_acl"] = value
            elif value:
                raise SectorError(errno.EACCES, "only a folder can have a default ACL")
        if request.acl is not None:
            fields |= {"mode": mode, "acl": b""}
            if value := acls.checked_value(request.acl):
                bits, acl = acls.split_value(value)
                lost = 0 if self.is_root or self.in_group(gid) else stat.S_ISGID
                fields |= {"mode": mode & ~(0o777 | lost) | bits, "acl": acl}
        if fields:
            self.require_owner(inode)
        return fields

    def _new_owner(self, inode: Owned, request: SetAttr) -> dict[str, Any]:
        if request.uid is None and request.gid is None:
            return {}
        uid = inode.uid if request.uid is None else request.uid
        gid = inode.gid if request.gid is None else request.gid
        if not (0 <= uid <= MAX_ID and 0 <= gid <= MAX_ID):
            raise SectorError(errno.EINVAL, f"{uid}:{gid} is not a user and a group")
        self.require_owner(inode)
        if not self.is_root and uid != inode.uid:
            raise SectorError(errno.EPERM, "only root may give a file to another user")
        if not self.is_root and gid != inode.gid and not self.in_group(gid):
            raise SectorError(errno.EPERM, f"uid {self.uid} is not in the group {gid}")
        return {"uid": uid, "gid": gid, "mode": without_set_ids(inode.mode)}

    def _new_mode(self, inode: Owned, asked: int, gid: int, is_writer: bool) -> int:
        if stat.S_ISLNK(inode.mode):
            raise SectorError(errno.EOPNOTSUPP, "a symlink's mode cannot be changed")
        mode = stat.S_IFMT(inode.mode) | asked & 0o7777
        # The kernel drops setuid and setgid before a write by a chmod, in the name of the writer.
        only_drops_set_ids = mode < inode.mode and mode | inode.mode & SET_IDS == inode.mode
        if only_drops_set_ids and stat.S_ISREG(mode) and (is_writer or self.may(inode, os.W_OK)):
            self.require_privilege(inode, os.W_OK)
        else:
            self.require_owner(inode)
        return mode if self.is_root or self.in_group(gid) else mode & ~stat.S_ISGID

    def _new_times(self, inode: Owned, request: SetAttr, now: int) -> dict[str, int]:
        asked = {"atime": request.atime, "mtime": request.mtime}
        times = {field: clamp_time(time) for field, time in asked.items() if time is not None}
        if request.times_are_now and not times:
            times = dict.fromkeys(asked, now)
        if not times:
            return times
        if not self.owns(inode) and request.size is not None:
            return {}  # truncating sets the times by itself, and needs no ownership
        if not self.owns(inode) and request.times_are_now:
            self.require(inode, os.W_OK)
            return dict.fromkeys(times, now)
        self.require_owner(inode)
        return times


def _describe(inode: Owned) -> str:
    """Describes an inode without its name, which the user may have no right to list."""
    rights = f"{stat.filemode(inode.mode)}{'+' if inode.acl else ''} {inode.uid}:{inode.gid}"
    if inode.ino == ROOT_INO:
        return f"the root folder ({rights})"
    return f"the {'folder' if stat.S_ISDIR(inode.mode) else 'file'} ({rights}, inode {inode.ino})"
