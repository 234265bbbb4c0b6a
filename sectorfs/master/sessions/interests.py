"""What each client may have in its cache, and until when. No I/O happens here.

A subject is something that a client can cache: an inode's number, or a folder and a name in it.
"""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from sectorfs.protocol import bulk, changes, files, namespace
from sectorfs.protocol.extents import Place
from sectorfs.protocol.sessions import CACHE_SECONDS
from sectorfs.wire.messages import Request

EVERY_NAME = b""  # stands for all the names in a folder, which a listing shows

Reader = TypeVar("Reader")


def subjects_of(request: Request[Any], reply: object) -> list[Hashable]:
    """What a client may cache once it has this reply, which is None after an error.

    A new request that shows a name or an inode needs a case here, or clients will not be told
    when that changes.
    """
    subjects: list[Hashable] = []
    match reply:
        case namespace.Attr():
            subjects.append(reply.ino)
        case files.Opened() | files.Lease() | files.FileLayout():
            subjects.append(reply.attr.ino)
        case bulk.OpenedMany():
            subjects += [file.attr.ino for file in reply.files] + reply.folders
    match request:
        case (
            namespace.Lookup()
            | files.Create()
            | namespace.Remove()
            | namespace.MakeNode()
            | files.Assemble()
        ):
            subjects += request.parent, (request.parent, request.name)
        case changes.ApplyBatch():  # the names follow when their folder's lease is released
            subjects += [each.ino for each in request.changes if type(each) is changes.LoggedMake]
        case (
            namespace.GetAttr()
            | files.Open()
            | namespace.SetAttr()
            | namespace.GetXattr()
            | namespace.ListXattrs()
            | namespace.SetXattr()
            | namespace.ReadLink()
            | files.ReleaseLease()
            | files.CancelLockWait()
            | Place()
        ):
            subjects.append(request.ino)
        case files.AssembleFiles() if isinstance(reply, list):
            for file, attr in zip(request.files, reply, strict=True):
                subjects += subjects_of(file, attr)
        case namespace.Link():
            subjects += request.ino, request.parent, (request.parent, request.name)
        case namespace.Rename():
            subjects += request.parent, (request.parent, request.name)
            subjects += request.new_parent, (request.new_parent, request.new_name)
        case namespace.ListFolder():
            subjects.append(request.ino)
            if isinstance(reply, namespace.Listing):
                subjects += _listed(request.ino, reply)
        case namespace.ListFolders():
            subjects.append(request.ino)
            if isinstance(reply, dict):
                for folder, listing in reply.items():
                    subjects += _listed(folder, listing)
    return subjects


def _listed(folder: int, listing: namespace.Listing) -> list[Hashable]:
    return [folder, (folder, EVERY_NAME), *[entry.attr.ino for entry in listing.entries]]


class Interests(Generic[Reader]):
    """Remembers which readers were told about which subjects in the last CACHE_SECONDS.

    It keeps two generations and drops the older one whole, so forgetting costs nothing.
    """

    def __init__(self) -> None:
        self._young: dict[Hashable, dict[Reader, float]] = {}
        self._old: dict[Hashable, dict[Reader, float]] = {}
        self._young_since = 0.0
        self._last: Reader | None = None  # the latest to be told of anything
        self._last_until = self._others_until = 0.0  # for it, and for all the others

    def note(self, reader: Reader, subjects: Iterable[Hashable], now: float) -> None:
        if now - self._young_since >= CACHE_SECONDS:
            self._old, self._young, self._young_since = self._young, {}, now
        until = now + CACHE_SECONDS
        if reader is not self._last:
            self._last, self._others_until = reader, self._last_until
        self._last_until = until
        for subject in subjects:
            self._young.setdefault(subject, {})[reader] = until

    def is_alone(self, reader: Reader | None, now: float) -> bool:
        """Whether it is certain that nobody else has anything cached."""
        return now >= (self._others_until if reader is self._last else self._last_until)

    def noted_among(self, inos: set[int]) -> set[int]:
        """Those of the inodes that may have a reader."""
        return (inos & self._young.keys()) | (inos & self._old.keys())

    def readers(self, subject: Hashable, now: float, besides: Reader | None) -> dict[Reader, float]:
        """The others who may still have the subject cached, and until when."""
        found = {}
        for generation in (self._old, self._young):
            if subject in generation:
                for reader, until in generation[subject].items():
                    if reader is not besides and until > now:
                        found[reader] = until
        return found
