"""Whether FILE.idx is an index of Sphere's, and whether FILE has changed since it was made.

Many programs name their own indexes `.idx`, so ours are told by their content. Those that Sphere
writes also carry a stamp: an extended attribute that says which state of FILE they describe.
"""

import itertools
from array import array
from collections.abc import Iterable

import msgspec

from sectorfs.errors import quoted
from sphered.records.formats import INDEX_SUFFIX
from sphered.records.index import ENTRY

STAMP = b"user.sphere.index"
HEAD = 512 * ENTRY  # bytes of an index that is_ours needs
LARGEST_OFFSET = 1 << 48


class FileState(msgspec.Struct, frozen=True):
    ino: int
    version: int  # grows with each change of the content
    mtime: int


class IndexStamp(msgspec.Struct, frozen=True):
    file: FileState
    index: FileState  # since a stamp outlives a rewrite of the index, and is copied with it

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, value: bytes) -> "IndexStamp | None":
        try:
            return msgspec.json.decode(value, type=cls)
        except msgspec.DecodeError:
            return None


def may_be_ours(index_size: int) -> bool:
    return index_size > 0 and not index_size % ENTRY


def is_ours(head: bytes, last_entry: bytes, file_size: int) -> bool:
    """Whether an index is in Sphere's format, judged by its first entries and its last.

    It may still be damaged, or have been made when its file had another size.
    """
    offsets = array("q", head + last_entry)
    if offsets[0] != 0:
        return False
    if offsets[-1] == file_size or len(head) == ENTRY:
        return True
    return 0 < offsets[-1] < LARGEST_OFFSET and _ascend(offsets)


def _ascend(offsets: Iterable[int]) -> bool:
    return all(one <= other for one, other in itertools.pairwise(offsets))


def staleness(name: bytes, file: FileState, index: FileState, stamp: IndexStamp | None) -> str:
    """Returns why the index of the file `name` is out of date, or "" if it is current."""
    advice = "Make the index again with `sphere index`, or set `records`"
    if stamp and (stamp.index.ino, stamp.index.version) == (index.ino, index.version):
        is_current = (stamp.file.ino, stamp.file.version) == (file.ino, file.version)
    elif stamp and stamp.index.mtime == index.mtime:  # both were copied, as by `cp -a`
        is_current = stamp.file.mtime == file.mtime
    else:
        is_current = file.mtime <= index.mtime
        advice += ". If you know that the index still fits, `touch` it"
    if is_current:
        return ""
    return f"{quoted(name)} has changed since {quoted(name + INDEX_SUFFIX)} was made. {advice}"
