"""The blobs of a backup: their names, their content, and the chains that they form.

A series is the history of one database. It has snapshots, each of parts and a manifest that is
written last, and logs of commits. A new, restored or rolled-back database starts a new series,
and a master deletes the blobs of another series only once its own supersedes that one.
"""

import errno
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import msgspec
import zstandard

from sectorfs.auth.recovery import seal
from sectorfs.errors import SectorError

VERSION = 1
PART_BYTES = 3 << 20
DIRECTORY_NAME = "slaves"  # on every slave: where the others are
SERIES_SETTING = "backup_series"

Content = TypeVar("Content")


class CommitId(NamedTuple):
    """Identifies a commit. Two copies of a database can reach one position, but not in one term."""

    position: int
    term: str


class Series(msgspec.Struct, frozen=True):
    """The history of one database, from when it was made or restored."""

    id: str
    schema: list[tuple[str, int]]  # statements replay only on the tables that they were made for
    follows: list[str]  # earlier series that this one supersedes
    postgres: bool = False  # where the master keeps it; a snapshot is always a SQLite file


class BackupNotice(msgspec.Struct, frozen=True):
    """On every slave, so that a restore can tell if it has found only an outdated backup."""

    series: Series
    position: int  # a commit that the backup has reached


class Manifest(msgspec.Struct, frozen=True):
    """Describes a snapshot or a log. It is written last, so it shows that the item is complete."""

    series: Series
    time: float
    inodes: int
    parts: int


class LoggedCommit(NamedTuple):
    """A commit with its encoded SQL statements."""

    position: int
    term: str
    statements: bytes


class Item(NamedTuple):
    """A snapshot, with `first` 0, or the log of the commits from `first` on."""

    series: str
    first: int
    last: CommitId
    # Random, as two snapshots at one commit need not have the same bytes. Then "x" and the number
    # of parts, which the master cannot read in the sealed head.
    nonce: str

    @property
    def name(self) -> str:
        return f"{self.series}.{self.first}.{self.last.position}.{self.last.term}.{self.nonce}"

    def part_name(self, number: int) -> str:
        return f"{self.name}.{number}"

    def blob_names(self) -> list[str]:
        """Only the head's, if the nonce does not count the parts."""
        parts = int(self.nonce.partition("x")[2] or 0)
        return [*map(self.part_name, range(parts)), self.name]


class Head(msgspec.Struct, frozen=True):
    """The blob under an item's own name. The item's bytes are its parts', and then `tail`."""

    manifest: Manifest
    tail: bytes


def item_of(name: str) -> Item | None:
    """The item that a head or a part belongs to, or None for any other blob."""
    if not (match := re.fullmatch(r"(\w+)\.(\d+)\.(\d+)\.(\w+)\.(\w+)(\.\d+)?", name)):
        return None
    return Item(match[1], int(match[2]), CommitId(int(match[3]), match[4]), match[5])


def notice_name(series: str) -> str:
    return f"{series}.notice"


def series_in(name: str) -> str | None:
    """The series that a blob belongs to."""
    series = name.partition(".")[0]
    return series if item_of(name) or name == notice_name(series) else None


def whole_items(names: Iterable[str]) -> list[Item]:
    return [item for name in names if (item := item_of(name)) and item.name == name]


def chain(items: Iterable[Item], *, oldest: bool = False) -> list[Item]:
    """Of one series: the newest or oldest snapshot, and the logs that follow it without a gap."""
    ordered = sorted(items)
    snapshots = [item for item in ordered if not item.first]
    links = snapshots[:1] if oldest else snapshots[-1:]
    for item in ordered[len(snapshots) :] if links else ():
        if item.first <= links[-1].last.position + 1 <= item.last.position:
            links.append(item)
    return links


def is_outdated(item: Item, kept: list[Item]) -> bool:
    """Whether a restore from any of the snapshots in `kept` can do without it."""
    positions = [snapshot.last.position for snapshot in kept]
    if item.first:
        return item.last.position <= min(positions)
    return item not in kept and item.last.position <= max(positions)


def wrap(public_key: bytes, name: str, content: object) -> bytes:
    # The name is sealed in, so that a slave cannot pass one blob off as another.
    plain = msgspec.msgpack.encode((VERSION, name, content))
    return seal(public_key, zstandard.compress(plain, level=1))


def unwrap(
    unseal: Callable[[bytes], bytes], name: str, blob: bytes, expected: type[Content]
) -> Content:
    plain = zstandard.decompress(unseal(blob))
    version, sealed_as, content = msgspec.msgpack.decode(plain, type=tuple[int, str, msgspec.Raw])
    if version > VERSION:
        raise SectorError(errno.EINVAL, "the backup is from a newer release: upgrade Sector here")
    if sealed_as != name:
        raise SectorError(errno.EBADMSG, f"the blob {name} was made as {sealed_as}")
    return msgspec.msgpack.decode(content, type=expected)
