"""An inode as the master stores it."""

import enum
import operator
import stat
from typing import Any

import msgspec

from sectorfs.protocol.namespace import Attr

NOBODY_YET = -1  # the author of an empty file
SEVERAL = -2  # the author of a file that more than one user has written to
OLD_VERSION = -1  # the parent of an inode that is kept only for snapshots
BORROWED = 2  # as `scratch`: it only shares other files' bytes, so they count for nobody
LONGEST_BUFFERING = 10 * 10**9


class Durability(enum.IntEnum):
    """The values of `user.sector.durability`, as they are stored."""

    CLOSE = 1
    FSYNC = 2


class Inode(msgspec.Struct, frozen=True, gc=False):
    """One row of the table of inodes. The fields that `Attr` has too are explained there."""

    ino: int
    mode: int
    nlink: int
    uid: int
    gid: int
    rdev: int
    size: int
    allocated: int
    atime: int
    mtime: int
    ctime: int
    version: int  # 0 once an orphan has begun to be erased
    xattr_bytes: int  # of its stored attributes' names and values
    parent: int  # a folder that names it, whose policy it inherits; the last one, for an orphan
    replication: int = 0  # wanted copies; 0 inherits
    sites: int = 0  # likewise
    scratch: int = 0  # 1 for a job's intermediate data, or BORROWED
    from_job: int = 0  # 1 if it was made in the work area, and not written to since it left
    author: int = NOBODY_YET  # the uid that wrote all of its content, or SEVERAL
    target: bytes = b""  # of a symlink
    durability: int = 0  # of a folder; 0 inherits
    generation: int = 0  # that of the newest snapshot when it last changed
    schedule: int = 0  # of a folder's snapshots, as fs/schedules.py packs it
    trash: int = 0  # one more than the seconds for which a folder keeps trash; 0 inherits
    btime: int = 0
    flags: int = 0
    acl: bytes = b""
    default_acl: bytes = b""
    capability: bytes = b""

    @property
    def attr(self) -> Attr:
        return attr_from(_attr_columns_of(self))

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def sets_policy(self) -> bool:
        """Whether it has a setting of its own, which what is below it inherits."""
        return any(_policy_columns_of(self))

    def next_ctime(self, claimed: int, now: int) -> int:
        """The ctime for a change that a client buffered, and says that it made at `claimed`.

        A program on that client may have seen `claimed`, so it is kept if it is plausible.
        """
        return min(now, max(claimed, self.ctime + 1, now - LONGEST_BUFFERING))


POLICY_COLUMNS = ("replication", "sites", "durability", "scratch")
_policy_columns_of = operator.attrgetter(*POLICY_COLUMNS)
# The column behind each field of `Attr`.
ATTR_COLUMNS = [name.replace("has_xattrs", "xattr_bytes") for name in Attr.__struct_fields__]
_XATTRS = ATTR_COLUMNS.index("xattr_bytes")
_attr_columns_of = operator.attrgetter(*ATTR_COLUMNS)


def attr_from(columns: tuple[Any, ...]) -> Attr:
    """From an inode's ATTR_COLUMNS."""
    return Attr(*(*columns[:_XATTRS], columns[_XATTRS] > 0, *columns[_XATTRS + 1 :]))
