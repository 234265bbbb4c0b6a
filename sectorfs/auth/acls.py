"""POSIX ACLs: their two forms, what they allow, and how they are inherited. No I/O happens here.

A *value* is what Linux passes as the xattr. An inode's `default_acl` is a value. Its `acl` has only
the entries that the mode cannot hold: those of named users, the owning group and named groups. The
mode's three classes are the owner's entry, the mask and the entry for others. So a change of the
mode is a change of the ACL, and the two can never disagree.
"""

import errno
import functools
import re
import stat
import struct
from collections.abc import Iterable
from typing import NamedTuple

from sectorfs.errors import SectorError
from sectorfs.protocol.namespace import INODE_XATTRS, Attr

MAX_ACL_ENTRIES = 256  # of a value. An inode's attributes carry its ACLs, so they must stay small
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 1, 2, 4, 8, 16, 32
NO_ID = (1 << 32) - 1

_HEADER = struct.pack("<I", 2)
_ENTRY = struct.Struct("<HHI")
_LETTERS = {OWNER: "o", USER: "u", OWNING_GROUP: "G", GROUP: "g", MASK: "m", OTHER: "t"}
_ORDER = re.compile("oGt|ou*Gg*mt")


class AclEntry(NamedTuple):
    tag: int
    rights: int  # as for os.access
    id: int = NO_ID  # of a named user or group


def pack_entries(entries: Iterable[AclEntry]) -> bytes:
    return b"".join(_ENTRY.pack(*entry) for entry in entries)


@functools.lru_cache(maxsize=1024)
def unpack_entries(packed: bytes) -> tuple[AclEntry, ...]:
    return tuple(map(AclEntry._make, _ENTRY.iter_unpack(packed)))


def checked_value(value: bytes) -> bytes:
    """The value as it is stored, which is empty if it has no entries. Raises if it is malformed."""
    if value in (b"", _HEADER):
        return b""
    if len(value) % _ENTRY.size != len(_HEADER):
        raise _malformed("its length is not that of whole entries")
    if not value.startswith(_HEADER):
        raise SectorError(errno.EOPNOTSUPP, "the ACL is not in Linux's format, version 2")
    if len(value) // _ENTRY.size > MAX_ACL_ENTRIES:
        raise SectorError(
            errno.E2BIG, f"an ACL has at most {MAX_ACL_ENTRIES} entries: name a group instead"
        )
    entries = unpack_entries(value[len(_HEADER) :])
    if not _ORDER.fullmatch("".join(_LETTERS.get(entry.tag, "?") for entry in entries)):
        raise _malformed("it must have the owner, users, the group, groups, a mask and others")
    if any(entry.rights > 0o7 for entry in entries):
        raise _malformed("there are no rights but r, w and x")
    named = [(entry.tag, entry.id) for entry in entries if entry.tag in (USER, GROUP)]
    if len(set(named)) < len(named) or any(id == NO_ID for _, id in named):
        raise _malformed("it names a user or group twice, or one that cannot exist")
    return _HEADER + pack_entries(
        entry if entry.tag in (USER, GROUP) else entry._replace(id=NO_ID) for entry in entries
    )


def split_value(value: bytes) -> tuple[int, bytes]:
    """The mode's nine bits and the `acl` that a checked value stands for."""
    owner, *middle, group_class, other = unpack_entries(value[len(_HEADER) :])
    bits = owner.rights << 6 | group_class.rights << 3 | other.rights
    return bits, value[len(_HEADER) + _ENTRY.size : -2 * _ENTRY.size] if middle else b""


def access_value(mode: int, acl: bytes) -> bytes:
    """The reverse of `split_value`. It is empty if the mode says all."""
    if not acl:
        return b""
    last = AclEntry(MASK, mode >> 3 & 0o7), AclEntry(OTHER, mode & 0o7)
    return _HEADER + pack_entries([AclEntry(OWNER, mode >> 6 & 0o7)]) + acl + pack_entries(last)


def inode_xattrs(attr: Attr) -> dict[bytes, bytes]:
    """Those of INODE_XATTRS that the inode has."""
    values = access_value(attr.mode, attr.acl), attr.default_acl, attr.capability
    return {name: value for name, value in zip(INODE_XATTRS, values, strict=True) if value}


def inherit(default_acl: bytes, mode: int) -> tuple[int, bytes, bytes]:
    """The mode, `acl` and `default_acl` of what is made with `mode` under a default ACL."""
    if stat.S_ISLNK(mode):
        return mode, b"", b""
    bits, acl = split_value(default_acl)
    return mode & (bits | ~0o777), acl, default_acl if stat.S_ISDIR(mode) else b""


def plain_mode(mode: int, acl: bytes) -> int:
    """A mode for a copy that has no ACL, which gives nobody a right that the ACL denies."""
    mask = mode >> 3 & 0o7
    group, others = mask, mode & 0o7
    for tag, rights, _ in unpack_entries(acl) if mask else ():
        if tag != GROUP:
            group &= rights
        if tag != OWNING_GROUP:
            others &= rights & mask
    return mode & ~0o077 | group << 3 | others


def searchable_by_readers(acl: bytes) -> bytes:
    """For a folder that stands for a file."""
    entries = unpack_entries(acl)
    return pack_entries(each._replace(rights=0o5 if each.rights & 0o4 else 0) for each in entries)


def _malformed(why: str) -> SectorError:
    return SectorError(errno.EINVAL, f"the ACL is malformed: {why}")
