"""Seeing what clients hold, and evicting one.

The master knows each client's locks and leases. Only a mount knows which files its programs have
open: it opens some under a lease, without a handle, and it holds handles of files that it has only
opened ahead. So the master asks it, and falls back on the handles if it does not answer.
"""

import enum

from sectorfs.protocol.files import Lock
from sectorfs.protocol.sessions import Caller, ClientProcess
from sectorfs.wire.messages import Message, Request, Row

HOLDERS_XATTR = b"user.sector.holders"
MAX_HOLDINGS = 4096  # of each kind, in the description of one client


class FileUse(Row, frozen=True):
    """A file that one process has open."""

    ino: int
    writable: bool
    uid: int
    pid: int = 0  # 0 if it is not known
    is_certain: bool = True  # or else it may only have been opened ahead


class Traffic(Message, frozen=True):
    """What a client has done since its process started."""

    requests: int  # to the master
    bytes_read: int  # from slaves
    bytes_written: int  # to slaves, counting one copy


class UseReport(Message, frozen=True):
    traffic: Traffic
    files: list[FileUse]
    more: int = 0  # left out of `files`, which has at most MAX_HOLDINGS


class ReportUse(Request[UseReport], frozen=True):
    """To a client: its traffic, and which files are open. With `ino`, only that file matters."""

    ino: int = 0


class ClientState(enum.StrEnum):
    CONNECTED = "connected"
    SILENT = "not answering"  # the connection stands, but a ReportUse got no answer
    AWAY = "away"  # it has no connection, and its session will end unless it comes back


class ClientSummary(Message, frozen=True):
    """Who a client is."""

    id: str
    state: ClientState
    certificate: str  # its role and name
    address: str
    process: ClientProcess
    mount_point: bytes  # empty if it is no mount, or if the caller may not know
    started: float  # when its session did, or 0 if that is not known
    seconds_left: float = 0.0  # of the session, while it is away


class HeldLock(Message, frozen=True):
    path: bytes
    lock: Lock


class LeaseKind(enum.StrEnum):
    FILE = "file"  # the right to buffer writes
    NAMES = "names"  # write-through, on a folder
    FOLDER = "folder"  # write-back, on a folder and its files


class LeasedPath(Message, frozen=True):
    path: bytes
    kind: LeaseKind


class OpenPath(Message, frozen=True):
    path: bytes
    use: FileUse


class ClientDetails(Message, frozen=True):
    """What a client holds. A path starts with "/", and any other text stands for a file without."""

    summary: ClientSummary
    traffic: Traffic | None  # None unless it has answered
    locks: list[HeldLock]
    leases: list[LeasedPath]
    files: list[OpenPath]
    not_shown: int  # holdings that the caller may not see, or that are over MAX_HOLDINGS


class ListClients(Request[list[ClientSummary]], frozen=True):
    """The clients, oldest first. Like the next two, it waits for no lease."""

    caller: Caller
    probe: bool = False  # ask each one, and so find those that are connected but do not answer


class DescribeClient(Request[ClientDetails], frozen=True):
    """Leaves out the files that the caller could not find and read. A wrong id gives ENOENT."""

    caller: Caller
    id: str


class EvictClient(Request[None], frozen=True):
    """For admins: ends the client's session at once. One that has ended already is no error, so
    the request may be repeated."""

    caller: Caller
    id: str
