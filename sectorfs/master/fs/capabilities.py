"""`security.capability`: what a program gains when it is run. Any change of the file removes it."""

import errno
import os
import struct

from sectorfs.errors import SectorError
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.meta.inode import Inode

_EFFECTIVE = 1  # the only flag beside the revision
_LENGTHS = {2 << 24: 20, 3 << 24: 24}  # by revision
_FOR_A_NAMESPACE = struct.Struct("<20xI")  # revision 3, which ends in the uid of its root


def require_may_set_capability(user: EffectiveUser, inode: Inode, value: bytes) -> None:
    if _LENGTHS.get(int.from_bytes(value[:4], "little") & ~_EFFECTIVE) != len(value):
        raise SectorError(errno.EINVAL, "that is not a file's capability: set one with setcap")
    # One for the user's own namespace, as a rootless container sets, gives nothing outside it.
    is_own = len(value) == _FOR_A_NAMESPACE.size and _FOR_A_NAMESPACE.unpack(value) == (user.uid,)
    if not (user.is_root or is_own):
        raise SectorError(errno.EPERM, "only root may give a file capabilities")
    user.require_owner(inode)


def require_may_drop_capability(user: EffectiveUser, inode: Inode, is_writer: bool) -> None:
    """The kernel removes it before a write or a chown, in the name of whoever makes that."""
    if is_writer or user.may(inode, os.W_OK):
        user.require_privilege(inode, os.W_OK)
    else:
        user.require_owner(inode)
