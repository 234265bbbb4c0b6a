"""People put tokens in commands, so a file in `.jobs` is its owner's alone, whatever mode is asked.

That covers editors' copies and cancelled specs too. A file with a name elsewhere keeps its mode.
"""

import stat

from sectorfs.protocol.namespace import JOBS_INO

SHARED = stat.S_IRWXG | stat.S_IRWXO


def allowed_mode(folder: int, mode: int, nlink: int = 1) -> int:
    is_private = folder == JOBS_INO and stat.S_ISREG(mode) and nlink <= 1
    return mode & ~SHARED if is_private else mode
