"""Opening, reading, writing and locking files."""

import enum

from sectorfs.protocol.extents import Layout, NewExtent, Placement, Slice
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller, Handle, Mutation
from sectorfs.wire.messages import Message, Request, Row

MAX_SLICES = 4096  # in one message
MAX_FILES_ASSEMBLED = 64  # likewise, so that the master is not held up for long
MAX_FILES_EMPTIED = 64
MAX_CLOSES = 4096


class Lease(Message, frozen=True):
    """The sole right to buffer writes to a file."""

    fence: int  # the lease's number, which its commits carry, so that late ones are refused
    attr: Attr  # as of the grant: appends start at its size
    placement: Placement | None  # None if there is nowhere to write: Place says why


class Opened(Message, frozen=True):
    handle: Handle
    attr: Attr
    layout: Layout | None = None  # the start of the file, if the handle is readable
    lease: Lease | None = None  # given with a file that this request made or emptied


class Open(Mutation[Opened], frozen=True):
    """Opens a regular file. Truncating it first recalls another session's lease."""

    caller: Caller
    ino: int
    read: bool = True
    write: bool = False
    truncate: bool = False
    execute: bool = False  # reads on the strength of the x bit
    append: bool = False  # writes only at the end, as it must to an append-only file


class Create(Mutation[Opened], frozen=True):
    """Makes and opens a file. If the name exists, raises EEXIST or acts as Open.

    With `unnamed` it makes a file that has no name, as O_TMPFILE does. Unless that is `exclusive`,
    Link can give it one while it is open.
    """

    caller: Caller
    parent: int
    name: bytes
    mode: int
    read: bool = False
    write: bool = True
    truncate: bool = False
    exclusive: bool = False
    umask: int = 0  # as in MakeNode
    unnamed: bool = False


class Close(Mutation[None], frozen=True):
    """Ends a handle. The session's lease ends with its last writable handle on the file."""

    handle: Handle
    lost_writes: bool = False  # a write through it was lost, so a spec is not to be run


class CloseMany(Mutation[None], frozen=True):
    """Ends up to MAX_CLOSES handles, through none of which a write was lost."""

    handles: list[Handle]


class Abandon(Mutation[None], frozen=True):
    """Ends the handle, if any, of an Open or Create whose answer was not waited for."""

    opening: int  # that request's serial


class FileLayout(Message, frozen=True):
    attr: Attr
    layout: Layout


class GetLayout(Request[FileLayout], frozen=True):
    """The layout from `start` on, up to `end`, the file's size or MAX_SLICES slices.

    If all of that is a hole, the layout goes on past `end` to where the hole ends.
    """

    handle: Handle
    start: int = 0
    end: int | None = None


class GetLayouts(Request[list[FileLayout]], frozen=True):
    """Layouts of the first of `inos`, as many as fit in MAX_SLICES slices, with no handle.

    The first starts at `start`, and the last may end short of its file's size.
    """

    caller: Caller
    inos: list[int]
    start: int = 0


class TakeLease(Mutation[Lease], frozen=True):
    """Waits while the lease is recalled from another session, first come first served."""

    handle: Handle


class ReleaseLease(Mutation[None], frozen=True):
    ino: int
    fence: int
    if_closed: bool = False  # keep it if the session has the file open for writing


class RecallLease(Request[None], frozen=True):
    """To a client: commit what is buffered, and release the lease. It may be sent repeatedly."""

    ino: int
    fence: int
    folder: bool = False  # which is released in the change log, and not by ReleaseLease


class Commit(Mutation[Attr], frozen=True):
    """In one transaction: punches `holes`, lays `slices` over the file, and grows it to `size`.

    Each slice is of one of `extents`, or carries a ticket. Raises Fenced if the lease has ended.
    """

    handle: Handle
    fence: int
    extents: list[NewExtent]
    slices: list[Slice]
    size: int  # never shrinks the file
    mtime: int  # when the last of the writes was made, unless it was set after that
    holes: list[tuple[int, int]] = []  # start and end


class Assemble(Mutation[Attr], frozen=True):
    """Makes a whole file from slices in one transaction, with no handle or lease.

    Raises EEXIST if the name exists, unless `replace` is set, or `extend`, which lays further
    slices over a file in WORK_INO's tree.
    """

    caller: Caller
    parent: int
    name: bytes
    mode: int
    size: int
    slices: list[Slice]
    extents: list[NewExtent] = []
    xattrs: dict[bytes, bytes] = {}
    replication: int = 0  # 0 inherits
    scratch: bool = False  # may be unsynced; is never repaired, nor reported as lost
    replace: bool = False
    extend: bool = False
    umask: int = 0  # as in MakeNode


class AssembleFiles(Mutation[list[Attr]], frozen=True):
    """Makes all of the files in one transaction, or none. They have MAX_SLICES slices in all."""

    files: list[Assemble]


class EmptyFiles(Mutation[None], frozen=True):
    """Truncates up to MAX_FILES_EMPTIED files to nothing, and passes over any that are gone."""

    caller: Caller
    inos: list[int]


class LockKind(enum.IntEnum):
    NONE = 0
    SHARED = 1
    EXCLUSIVE = 2


class Lock(Row, frozen=True):
    kind: LockKind
    owner: int  # the kernel's lock owner; unsigned, 64 bits
    start: int
    end: int  # exclusive; LOCK_END for the end of the file and beyond
    pid: int
    flock: bool  # flock and fcntl locks do not see each other


LOCK_END = (1 << 63) - 1


class SetLock(Mutation[Attr], frozen=True):
    """Takes, changes or, with LockKind.NONE, releases a lock. Raises EAGAIN on a conflict.

    With `wait` it first waits up to that many seconds, and raises EDEADLK if the wait could
    never end. CancelLockWait ends the wait with EINTR.
    """

    handle: Handle
    lock: Lock
    wait: float = 0.0


class CancelLockWait(Request[None], frozen=True):
    ino: int
    owner: int


class FindConflict(Request[Lock | None], frozen=True):
    """The first lock in the way. Its pid is 0 if another session holds it."""

    handle: Handle
    lock: Lock
