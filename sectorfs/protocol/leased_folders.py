"""Leases on new folders, with which a client makes each file in one request.

The client that makes a folder gets its lease: the sole right to change the names in it. It knows
all those names, so it can make a file there without asking. It takes a spare, which is an empty
open file that has never had a name, and sends the name with the first commit.

When another session uses the folder's names, the master recalls the lease for good, and that
request waits. A holder that is frozen or cut off keeps the lease until its session ends, as it
would keep a lock. The holder uses the lease only if the master has answered recently, so it stops
before its session can end.
"""

from sectorfs.protocol.files import Opened, PendingName
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller, Handle, Mutation
from sectorfs.wire.messages import Message

MAX_SPARES = 32  # in one request
MAX_RELEASES = 4096  # handles, and leases, in one request


class NewFolder(Message, frozen=True):
    attr: Attr
    leased: bool = False  # not if its maker may add nothing to it
    spare_gid: int | None = None  # of its maker's files there; None if spares do not suit it


class MakeFolder(Mutation[NewFolder], frozen=True):
    """Makes a folder, and asks for its lease."""

    caller: Caller
    parent: int
    name: bytes
    mode: int


class OpenSpares(Mutation[list[Opened]], frozen=True):
    """Opens spares. Each comes with its lease, and is erased if it is closed without a name."""

    caller: Caller
    folder: int  # one in which the caller may make files
    count: int


class NameSpare(Mutation[Attr], frozen=True):
    """Names a spare that needs its name before its first commit."""

    handle: Handle
    naming: PendingName


class CloseAndRelease(Mutation[None], frozen=True):
    """Closes many handles, and then releases leases.

    A lease is kept if the session still has its file open for writing.
    """

    WIRE_NAME = "LetGo"

    handles: list[Handle]
    leases: list[int]  # inodes
