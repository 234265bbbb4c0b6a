"""What the handlers need of the kernel, so that a test can run them against an imitation of it."""

from dataclasses import dataclass, field
from typing import Protocol

import pyfuse3
import trio

from sectorfs.mount.kernel.callers import state_of
from sectorfs.protocol.namespace import Attr

BLOCK_SIZE = 256 << 10  # what programs are advised to read and write at once
NO_NAME = b"/"  # what the kernel creates for O_TMPFILE

# The flags in the detail of a read or a write, as in _hooks.c.
APPENDS, WRITES_BACK, DIRECT = 1, 2, 4


@dataclass(eq=False, slots=True)
class KernelNotice:
    """A message that tells the kernel to drop something from its caches, and may have to wait."""

    message: bytes
    thread: int = 0  # the notifier's thread that sends it, once there is one
    finished: trio.Event = field(default_factory=trio.Event)

    def has_arrived(self) -> bool:
        """Whether the kernel has it, though it may still be waiting for a lock."""
        return self.finished.is_set() or state_of(self.thread) == b"D"


class Kernel(Protocol):
    """One mount's connection to the kernel. `connection.FuseConnection` is the real one."""

    device: str  # the mount's MAJOR:MINOR, once it is mounted

    # What pyfuse3 does not pass on. A handler must ask before its first await.

    def request_detail(self) -> int:
        """The flags above for a read or a write, the lock owner for a flush, the flags for a
        setxattr, for a getattr whether it is a statx, for a statfs the inode, and for a setattr
        whether the caller gave a time other than the present."""

    def request_pid(self) -> int:
        """The thread behind a request that has a detail, or 0 if it is not known."""

    def has_request(self) -> bool:
        """Whether the kernel has sent a request that the mount has not read yet."""

    def watch_probes(self, ino: int, change: int, /) -> None:
        """Adds 1 or -1 to the inode's watchers. While it has any, the request for
        `security.capability` that comes before each write reaches `HookedOps.probe`."""

    # Invalidation.

    def drop_attributes(self, ino: int, /) -> bool:
        """Acts at once, since it needs no lock. Returns whether the kernel has the inode."""

    def drop_pages(self, ino: int, start: int, length: int, /) -> KernelNotice:
        """Also drops the attributes, and writes dirty pages back. A length of 0 means all the
        rest. It waits for each page's lock."""

    def drop_name(self, folder: int, name: bytes, /) -> KernelNotice:
        """It waits for the folder's lock."""

    # Replies that are not a handler's return value.

    def reply_listed(
        self,
        token: pyfuse3.ReaddirToken,
        name: bytes,
        attr: pyfuse3.EntryAttributes,
        next_position: int,
        /,
    ) -> bool:
        """Adds an entry to the reply to a readdir. Returns False if there is no room for it."""

    def reply_error(self, request: int, code: int, /) -> None:
        """The code is an errno, or 0 for success."""

    def reply_lock(self, request: int, kind: int, start: int, length: int, pid: int, /) -> None: ...

    def reply_offset(self, request: int, offset: int, /) -> None: ...

    def reply_count(self, request: int, count: int, /) -> None: ...

    def reply_flags(self, request: int, flags: int, is_wide: int, /) -> None: ...

    def reply_ioctl_done(self, request: int, /) -> None: ...

    def add_birth_time(self, nanoseconds: int, /) -> None:
        """A getattr that is a statx must call it last of all. 0 stands for an unknown time."""


def to_kernel(attr: Attr, attr_seconds: float = 0.0) -> pyfuse3.EntryAttributes:
    entry = pyfuse3.EntryAttributes()
    entry.st_ino = attr.ino
    entry.st_mode = attr.mode
    entry.st_nlink = attr.nlink
    entry.st_uid = attr.uid
    entry.st_gid = attr.gid
    entry.st_rdev = attr.rdev
    entry.st_size = attr.size
    entry.st_blksize = BLOCK_SIZE
    entry.st_blocks = -(-attr.allocated // 512)
    entry.st_atime_ns = attr.atime
    entry.st_mtime_ns = attr.mtime
    entry.st_ctime_ns = attr.ctime
    entry.attr_timeout = attr_seconds
    entry.entry_timeout = 0
    return entry


NO_ENTRY = to_kernel(Attr(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))  # a quicker ENOENT than an error
