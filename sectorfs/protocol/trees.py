"""Listing a large tree in few requests."""

from sectorfs.protocol.sessions import Caller
from sectorfs.wire.messages import Message, Request, Row

MAX_LISTED_FOLDERS = 256  # in one request


class TreeEntry(Row, frozen=True, gc=False):
    """A name, with all that tells whether a reader would find something else there than before."""

    folder: int
    name: bytes
    ino: int
    mode: int
    size: int
    mtime: int
    version: int
    target: bytes  # of a symlink
    is_readable: bool  # by the caller, as mode and ACL have it; a folder must be searchable too


class TreeEntries(Message, frozen=True):
    entries: list[TreeEntry]  # in the order of their folders' numbers, and then of their names
    more: bool = False


class ListEntries(Request[TreeEntries], frozen=True):
    """The entries of all of `folders`. The caller must be able to list and search each of them.

    With `name`, it gives only the entries of that name, and the right to search is enough.
    """

    caller: Caller
    folders: list[int]
    name: bytes = b""
    after: tuple[int, bytes] = (0, b"")  # the folder and name of the last entry that was given
