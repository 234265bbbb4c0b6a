"""An inode as the master stores it."""

import stat

import msgspec

from sectorfs.protocol.namespace import Attr

NOBODY_YET = -1
SEVERAL = -2


class Inode(msgspec.Struct, frozen=True, gc=False):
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
    version: int
    parent: int  # a folder that names it, whose policy it inherits; the last one, for an orphan
    replication: int = 0  # wanted copies; 0 inherits
    sites: int = 0  # likewise
    scratch: int = 0  # 1 for a job's intermediate data
    published: int = 0  # 1 if a job put it here as its output, which `overwrite` may replace
    author: int = NOBODY_YET  # the uid that wrote all of its content, or SEVERAL
    target: bytes = b""  # of a symlink

    @property
    def attr(self) -> Attr:
        return Attr(*msgspec.structs.astuple(self)[:ATTR_COLUMNS])

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


ATTR_COLUMNS = len(Attr.__struct_fields__)
