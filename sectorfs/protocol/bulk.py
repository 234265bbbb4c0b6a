"""Opening many small files for reading in one request."""

from sectorfs.protocol.extents import SlaveInfo, Slice
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller, Handle
from sectorfs.wire.messages import Message, Request, Row

MAX_BULK_FILES = 256  # in one request
MAX_BULK_SIZE = 256 << 10  # of each file
MAX_BULK_SLICES = 16  # of each file
BULK_HANDLES = range(1 << 61, 1 << 62)


class OpenedSmallFile(Row, frozen=True):
    handle: Handle
    attr: Attr
    slices: list[Slice]  # all of them


class OpenedMany(Message, frozen=True):
    """The files that OpenMany has opened, in the order in which they were asked for."""

    files: list[OpenedSmallFile]
    slaves: list[SlaveInfo]
    folders: list[int]  # those above the files, if the master had to check the right to search them


class OpenMany(Request[OpenedMany], frozen=True):
    """Opens each of `inos` as Open would for reading, and numbers the handles from `first_handle`.

    The request is the client's guess, so it refuses nothing and recalls no lease. It leaves out a
    file that is too large or fragmented, that the caller may not read, or that another session may
    be changing. A repeat gives the same handles again.
    """

    caller: Caller
    inos: list[int]
    first_handle: int  # in BULK_HANDLES
