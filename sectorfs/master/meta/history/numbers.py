"""The inode numbers of what snapshots show.

A kernel allows a folder only one parent, so a folder needs another number for each path that
shows it. A number therefore has three parts:

| Part  | Meaning                                                                              |
|-------|--------------------------------------------------------------------------------------|
| slot  | Which snapshot. Slots are given out in turn, so one is not soon used again           |
| depth | How far below the snapshot's own folder the `.snapshots` on the path lies            |
| ino   | The number that the inode has, or had, in the live tree                              |

Slot 0 with depth 1 is the `.snapshots` of the live folder `ino`. All of them stay below the numbers
that mounts give out.
"""

from sectorfs.protocol.snapshots import LIVE_INO_BITS
from sectorfs.protocol.snapshots import is_snapshots_folder as is_snapshots_folder

_DEPTH_BITS = 6
FIRST_SNAPSHOT_INO = 1 << LIVE_INO_BITS
DEPTHS = 1 << _DEPTH_BITS
SLOTS = 1 << 13


def number_of(slot: int, depth: int, ino: int) -> int:
    return (slot << _DEPTH_BITS | depth) << LIVE_INO_BITS | ino


def split(number: int) -> tuple[int, int, int]:
    """Its slot, depth and ino."""
    rest, ino = divmod(number, FIRST_SNAPSHOT_INO)
    return rest >> _DEPTH_BITS, rest % DEPTHS, ino


def snapshots_folder_of(folder: int) -> int:
    return number_of(0, 1, folder)
