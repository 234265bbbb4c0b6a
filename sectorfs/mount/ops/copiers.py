"""Keeps programs that copy trees from taking or dropping snapshots.

When the source holds a `.snapshots`, such a program finds that folder in the target too, and makes
its subfolders there. Only the caller's name tells that `mkdir` from one that asks for a snapshot.
"""

import errno
import logging

from sectorfs.errors import SectorError, quoted
from sectorfs.mount.kernel.callers import program_of
from sectorfs.protocol.snapshots import is_snapshots_folder

log = logging.getLogger(__name__)

COPIERS = frozenset(b"7z 7za 7zz bsdtar cp cpio git gtar mv pax rclone rsync scp tar unzip".split())


def refuse_copier(parent: int, name: bytes, pid: int) -> None:
    """For a `mkdir` or an `rmdir`."""
    if is_snapshots_folder(parent) and (program := program_of(pid)) in COPIERS:
        message = (
            f"{program.decode()} may not take or drop the snapshot {quoted(name)}. "
            "Leave the source's .snapshots out, or copy it under another name"
        )
        log.warning("%s", message)
        raise SectorError(errno.EROFS, message)
