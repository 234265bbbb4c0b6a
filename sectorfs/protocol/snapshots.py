"""Snapshots. They are taken, read and dropped by the ordinary requests, through a hidden name.

Every folder has a `.snapshots` that no listing shows, unless a stored entry has that name. MakeNode
of a folder in it takes a snapshot, and Remove drops one. Any change below it gives EROFS.
"""

from sectorfs.wire.messages import Message, Request

SNAPSHOTS_NAME = b".snapshots"
SCHEDULE_XATTR = b"user.sector.snapshots"
MAX_SNAPSHOTS = 4096  # in the cluster
MAX_SNAPSHOTS_OF_USER = 512  # of one owner's folders, unless that is root
LIVE_INO_BITS = 42  # the bits above these number what snapshots show


def is_snapshots_folder(ino: int) -> bool:
    return ino >> LIVE_INO_BITS == 1


class SnapshotStatus(Message, frozen=True):
    """One snapshot, as an admin sees it."""

    path: bytes  # from the root
    uid: int  # who owned the folder
    taken: int
    period: str  # of the schedule that took it; empty if it was taken by hand
    held_alone: int  # bytes of one copy that no file and no other snapshot has


class ListSnapshots(Request[list[SnapshotStatus]], frozen=True):
    """Only for admins. It reads all that the snapshots keep, so it may take a while."""
