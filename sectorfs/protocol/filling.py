"""Filling a new folder with one request for each file.

Whoever makes a folder gets its lease: the sole right to change the names in it. The holder knows
them all, so it can make a file there without asking. It takes a spare, which is an empty open file
that has never had a name, and sends the name with the first commit.

Another session's request about the folder's names recalls the lease for good, and waits for it. A
holder that is frozen or cut off keeps it until its session ends, as it keeps a lock. The holder
uses it only while the master has answered lately, and so stops before its session can end.
"""

from sectorfs.protocol.files import Naming, Opened
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller, Handle, Mutation
from sectorfs.wire.messages import Message

MAX_SPARES = 32  # in one request
MAX_LET_GO = 4096  # handles, and leases, in one request


class NewFolder(Message, frozen=True):
    attr: Attr
    leased: bool = False  # not if its maker may add nothing to it
    spare_gid: int | None = None  # of its maker's files there; None if spares do not suit it


class MakeFolder(Mutation[NewFolder], frozen=True):
    caller: Caller
    parent: int
    name: bytes
    mode: int


class OpenSpares(Mutation[list[Opened]], frozen=True):
    """Each comes with its lease, and is erased if it is closed without a name."""

    caller: Caller
    folder: int  # one in which the caller may make files
    count: int


class NameSpare(Mutation[Attr], frozen=True):
    """For a spare that needs its name before it has a commit."""

    handle: Handle
    naming: Naming


class LetGo(Mutation[None], frozen=True):
    """Closes handles. Then gives back leases, but not on a file that the session has open for
    writing."""

    handles: list[Handle]
    leases: list[int]  # inodes
