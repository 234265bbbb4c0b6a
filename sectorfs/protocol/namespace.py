"""Names and attributes. Names are bytes, times nanoseconds, and inode numbers never reused.

The master checks each request against its caller's rights, as a local file system would. An inode
that is gone gives ESTALE.
"""

from sectorfs.protocol.sessions import Caller, Handle, Mutation
from sectorfs.protocol.snapshots import SNAPSHOTS_NAME
from sectorfs.wire.messages import Message, Request, Row

ROOT_INO = 1
JOBS_INO = 2  # /.jobs
WORK_INO = 3  # a sticky folder in no listing, where sphered keeps the state of running jobs
FIRST_VIRTUAL_INO = 1 << 62  # the master stays below; mounts number their own entries from here
JOBS_NAME = b".jobs"
TRASH_NAME = b".trash"  # in the root
RESERVED_NAMES = (b".replicas", b".cluster")  # in the root
MAX_NAME = 255
MAX_LISTING = 4096
ACL_BYTES_PER_ENTRY = 128  # so many count as one more entry, against the limits of a reply
MAX_FILE_SIZE = 1 << 60
FOLDER_SIZE = 4096  # as `stat` shows it
DURABILITY_XATTR = b"user.sector.durability"
TRASH_XATTR = b"user.sector.trash"
ACL_XATTR = b"system.posix_acl_access"
DEFAULT_ACL_XATTR = b"system.posix_acl_default"
CAPABILITY_XATTR = b"security.capability"
INODE_XATTRS = (ACL_XATTR, DEFAULT_ACL_XATTR, CAPABILITY_XATTR)  # those that `Attr` carries
SELINUX_XATTR = b"security.selinux"  # not kept: SELinux labels a FUSE mount as a whole

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
RENAME_WHITEOUT = 4

# An inode's flags. The first two are chattr's, with Linux's values.
IMMUTABLE = 0x10
APPEND_ONLY = 0x20
PROTECTED = IMMUTABLE | APPEND_ONLY
LINKABLE = 1 << 32  # it was made with no name, and may yet be given one


def is_trash_name(parent: int, name: bytes) -> bool:
    """While a user's own file has the trash's name, the trash has that name with `~` added."""
    return parent == ROOT_INO and name.rstrip(b"~") == TRASH_NAME


def is_hidden_name(parent: int, name: bytes) -> bool:
    """Whether the name may exist though no listing shows it, so that only the master can tell."""
    return name == SNAPSHOTS_NAME or is_trash_name(parent, name)


class Attr(Row, frozen=True):
    """An inode's attributes, as `stat` needs them."""

    ino: int
    mode: int
    nlink: int
    uid: int
    gid: int
    rdev: int
    size: int
    allocated: int  # bytes that are not holes, of one copy
    atime: int
    mtime: int
    ctime: int
    version: int  # 1 at first; grows whenever the content changes, or a folder's entries
    has_xattrs: bool = False  # stored ones
    btime: int = 0  # when it was made; 0 if that was before birth times were kept
    flags: int = 0  # IMMUTABLE, APPEND_ONLY and LINKABLE
    acl: bytes = b""  # the entries that the mode does not hold: see `auth.acls`
    default_acl: bytes = b""  # of a folder
    capability: bytes = b""  # the value of CAPABILITY_XATTR


def acl_bytes(entries: "list[Entry]") -> int:
    """How much their ACLs add to a message."""
    return sum([len(entry.attr.acl) + len(entry.attr.default_acl) for entry in entries])


class Lookup(Request[Attr], frozen=True):
    caller: Caller
    parent: int
    name: bytes  # "." and ".." too


class Resolve(Request[Attr], frozen=True):
    """Walks a whole path in one round trip. An absolute symlink is followed if it leads below
    one of `mount_points`; another one gives EXDEV, and so does ".." in the root."""

    caller: Caller
    path: bytes
    follow: bool = True  # a symlink in the last place
    start: int = ROOT_INO
    mount_points: tuple[bytes, ...] = ()


class GetAttr(Request[Attr], frozen=True):
    caller: Caller
    ino: int


class SetAttr(Mutation[Attr], frozen=True):
    """First recalls another session's lease, under which changes may be buffered."""

    caller: Caller
    ino: int
    handle: Handle | None = None  # ftruncate goes by the handle's rights
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    size: int | None = None
    atime: int | None = None
    mtime: int | None = None
    times_are_now: bool = False  # as `touch` does, which needs only the right to write
    flags: int | None = None  # the PROTECTED ones. Nothing else changes along with them
    acl: bytes | None = None  # a value of ACL_XATTR, which sets the mode too; empty removes it
    default_acl: bytes | None = None  # likewise, of DEFAULT_ACL_XATTR


class MakeNode(Mutation[Attr], frozen=True):
    """Makes a folder, symlink, special file or empty file, as the type in `mode` says."""

    caller: Caller
    parent: int
    name: bytes
    mode: int
    rdev: int = 0
    target: bytes = b""
    umask: int = 0  # is taken from `mode`, unless the folder has a default ACL


class ReadLink(Request[bytes], frozen=True):
    caller: Caller
    ino: int


class Link(Mutation[Attr], frozen=True):
    caller: Caller
    ino: int
    parent: int
    name: bytes


class Remove(Mutation[None], frozen=True):
    caller: Caller
    parent: int
    name: bytes
    folder: bool = False  # rmdir, not unlink
    cached: int = 0  # what the client takes it for: ESTALE if that folder has moved elsewhere


class RemoveTree(Mutation[None], frozen=True):
    """Only for a job's folder in WORK_INO. The name goes at once, the space in the background."""

    caller: Caller
    name: bytes


class Rename(Mutation[None], frozen=True):
    caller: Caller
    parent: int
    name: bytes
    new_parent: int
    new_name: bytes
    flags: int = 0
    cached: tuple[int, int] = (0, 0)  # what the client takes each name for: ESTALE if it is another
    replaced: int = 0  # what it takes the new name for: ESTALE if that folder has moved elsewhere


class Entry(Row, frozen=True):
    """One name in a folder."""

    name: bytes
    cookie: int  # positive, below 2**62 and stable while the entry exists
    attr: Attr


class Listing(Message, frozen=True):
    """One page of a folder's entries."""

    parent: int
    entries: list[Entry]  # in the order of their cookies, without "." and ".."
    more: bool


class ListFolder(Request[Listing], frozen=True):
    caller: Caller
    ino: int
    after: int = 0  # a cookie
    limit: int = MAX_LISTING
    unasked: bool = False  # the client's idea and not the user's, so a refusal is not audited


class ListFolders(Request[dict[int, Listing]], frozen=True):
    """Lists `ino`, and goes on depth first through the folders below it and then those `ahead`,
    for about `room` entries. Of those others, any that cannot be listed at once is left out. So is
    one under the client's own write-back lease, which spares it sending its log first."""

    caller: Caller
    ino: int
    ahead: list[int]
    room: int
    unasked: bool = False  # as in ListFolder


class GetXattr(Request[bytes], frozen=True):
    """Stored attributes, and the computed `user.sector.*` ones but `checksum` and `info`."""

    caller: Caller
    ino: int
    name: bytes


class ListXattrs(Request[list[bytes]], frozen=True):
    caller: Caller
    ino: int
    settings: bool = False  # also those under `user.sector.` that the inode itself sets


class SetXattr(Mutation[None], frozen=True):
    caller: Caller
    ino: int
    name: bytes
    value: bytes | None  # None removes it
    flags: int = 0  # os.XATTR_CREATE or os.XATTR_REPLACE


class Space(Message, frozen=True):
    """Bytes on the live slaves' disks, every copy counted."""

    total: int
    free: int
    inodes: int


class GetSpace(Request[Space], frozen=True):
    pass
