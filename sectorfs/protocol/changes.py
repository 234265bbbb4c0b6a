"""A mount's change log: leases on folders, and the batches of changes that are made under them.

A lease on a folder is the sole right to change its names. The holder is given all of those names,
so it can check a change by itself, add it to its log, and send many changes in one batch. A lease
is for one user, and the master applies every change under it as that user.

What a lease covers depends on the folder's `user.sector.durability`:

| Durability | The lease       | Another session recalls it to                                     |
|------------|-----------------|-------------------------------------------------------------------|
| `close`    | write-through   | list the folder, miss a name in it, or change it                  |
| `fsync`    | write-back      | do any of those, or see the folder or a file in it in any way     |

Under a write-through lease, a call returns only when its batch is durable, so nothing but the
names of new files that are still open can be missing at the master. Under a write-back lease, a
call returns at once. A request outside the log that would change a leased folder recalls the lease
whoever sends it, the holder included.

A holder that is frozen or cut off keeps its leases until its session ends, as it would keep a lock.
It uses them only if the master has answered recently, so it stops before its session can end.
"""

import msgspec

from sectorfs.protocol.extents import NewExtent, Placement
from sectorfs.protocol.files import Opened
from sectorfs.protocol.namespace import Attr, Entry
from sectorfs.protocol.sessions import Caller, Mutation
from sectorfs.wire.messages import Message, Request, Row

MAX_CHANGES = 1024  # in one batch
MAX_LEASED_ENTRIES = 16384  # in one grant
INODES_IN_A_RANGE = 4096
RESERVATION_SECONDS = 10.0  # after which a reservation that is not renewed ends


class LeasedFolder(Message, frozen=True):
    """A folder whose lease has just been granted, with all of its entries."""

    attr: Attr
    parent: int
    entries: list[Entry]  # in the order of a listing
    # The nearest folder at or above it that has a policy or a quota. Files under one such folder
    # may share an extent and a reservation, and may be moved about in the log.
    policy_root: int
    write_back: bool
    # Files that other sessions can see without a recall, or that have a policy of their own. The
    # holder must not go by their attributes, and a change of their names waits for its batch.
    uncovered: list[int] = []
    has_snapshots: bool = False  # of its own, so the master will not remove it


class FolderGrant(Message, frozen=True):
    write_back: bool  # whether the folder's durability allows that, even if it was not leased
    folders: list[LeasedFolder] = []
    fence: int = 0  # a folder that is made in the log is leased under the fence of its parent
    user: Caller | None = None  # whose rights the caller has
    path_checked: bool = False  # the master leaves it to the caller's kernel to check paths
    lacks_room: bool = False  # which is why nothing was granted
    limited_uids: list[int] = []  # that have a quota, so root's log must not give them a file
    left: list[int] = []  # some of the folders below for which there was no room, the next first


class LeaseFolders(Mutation[FolderGrant], frozen=True):
    """Asks for the lease on the folder `ino`, or on the folder of the file `ino`.

    It grants nothing if other sessions are using the folder, or it has more than `room` entries.
    """

    caller: Caller
    ino: int
    room: int
    write_through: bool = False  # take that kind too
    below: bool = False  # spend the rest of `room` on write-back leases below it, depth first
    ahead: list[int] = []  # and then on these folders' trees, which an earlier grant left


class TakeInodeRange(Mutation[int], frozen=True):
    """Returns the first of INODES_IN_A_RANGE numbers, which only this session's log may use."""


class SpaceWanted(Row, frozen=True):
    caller: Caller
    policy_root: int
    size: int


class Reservation(Row, frozen=True):
    """Room for `size` bytes that are not yet stored, and where to store them."""

    size: int  # less than was wanted, or 0, if the cluster is nearly full
    placement: Placement


class ReserveSpace(Request[Reservation], frozen=True):
    """Replaces the session's reservation for that user and folder.

    Raises as Place does, and EACCES unless the user may write there or has a lease below it.
    """

    wanted: SpaceWanted


class _Logged(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One change in a log. Those with a `time` were made then, by the client's clock."""


class LoggedMake(_Logged, frozen=True, tag=1):
    time: int
    parent: int
    name: bytes
    ino: int
    mode: int
    target: bytes = b""


class LoggedWrite(_Logged, frozen=True, tag=2):
    """Lays `length` bytes, at `offset` in one of the batch's bundles, over the file."""

    time: int
    ino: int
    position: int
    length: int
    bundle: int
    offset: int


class LoggedSetAttr(_Logged, frozen=True, tag=3):
    time: int
    ino: int
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    size: int | None = None
    atime: int | None = None
    mtime: int | None = None
    acl: bytes | None = None  # as in SetAttr. `mode` is applied after it
    default_acl: bytes | None = None


class LoggedLink(_Logged, frozen=True, tag=4):
    time: int
    ino: int
    parent: int
    name: bytes


class LoggedRemove(_Logged, frozen=True, tag=5):
    time: int
    parent: int
    name: bytes
    folder: bool


class LoggedRename(_Logged, frozen=True, tag=6):
    time: int
    parent: int
    name: bytes
    new_parent: int
    new_name: bytes
    flags: int


class LoggedOpen(_Logged, frozen=True, tag=7):
    """Gives a handle to a file that the holder has opened by itself, and a lease if it writes."""

    ino: int
    number: int  # of the handle, from FIRST_LOGGED_HANDLE on
    read: bool
    write: bool
    is_complete: bool = False  # no more writes are expected, so a file with bytes gets no lease


class LoggedRelease(_Logged, frozen=True, tag=8):
    """Ends a folder's lease. It does nothing unless the session holds it under that fence."""

    ino: int
    fence: int


LoggedChange = (
    LoggedMake
    | LoggedWrite
    | LoggedSetAttr
    | LoggedLink
    | LoggedRemove
    | LoggedRename
    | LoggedOpen
    | LoggedRelease
)


class BatchApplied(Message, frozen=True):
    opened: list[Opened] = []  # for each LoggedOpen
    reservations: list[Reservation | None] = []  # for each renewal; None if it was refused
    near_quota: bool = False  # the holder must give its leases back, and log no more under them


class ApplyBatch(Mutation[BatchApplied], frozen=True):
    """Applies all the changes, in order and in one transaction, or else none.

    Raises Fenced if a lease has ended, and EAGAIN if the bundles must be stored again.
    """

    changes: list[LoggedChange]
    bundles: list[list[NewExtent]] = []  # each is its extents end to end, and as a rule only one
    renewals: list[SpaceWanted] = []
