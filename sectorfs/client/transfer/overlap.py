"""Telling when a local folder and one in Sector are the same, because the first is in a mount."""

import errno

from sectorfs.client.transfer.sides import Side


async def is_same_folder(side: Side, path: bytes, other_side: Side, other_path: bytes) -> bool:
    """A mount shows Sector's own inode numbers and change times, and nobody can set those."""
    before = await side.info(path, follow=True)
    other = await other_side.info(other_path, follow=True)
    if other.ino != before.ino:
        return False
    return before.ctime <= other.ctime <= (await side.info(path, follow=True)).ctime


async def lies_within(side: Side, path: bytes, other_side: Side, other_path: bytes) -> bool:
    """Climbs by `..`, since `path` may lead through symlinks."""
    below = None
    try:
        while not await is_same_folder(side, path, other_side, other_path):
            here = await side.info(path, follow=True)
            if below == (below := (here.ino, here.ctime)):  # the root is its own parent
                return False
            path += b"/.."
    except OSError as error:
        if error.errno in (errno.EXDEV, errno.EACCES, errno.ENOTDIR, errno.ENAMETOOLONG):
            return False
        raise
    return True
