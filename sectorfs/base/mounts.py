"""The kernel's table of mounts. Reading it touches no file system, so a dead one cannot hang it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

SUBTYPE = "sector"


class MountEntry(NamedTuple):
    """A line of /proc/self/mountinfo."""

    point: Path
    device: str  # MAJOR:MINOR. Unlike st_dev, it is the same for all subvolumes of a btrfs
    kind: str
    options: frozenset[str]  # its own and its file system's

    @property
    def is_read_only(self) -> bool:
        return "ro" in self.options

    @property
    def is_sector(self) -> bool:
        return self.kind == f"fuse.{SUBTYPE}"


def mount_table() -> list[MountEntry]:
    """In the order of mounting, so an entry hides the earlier ones on the same folder."""
    table = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        kind = os.fsdecode(fields[fields.index(b"-") + 1])
        options = frozenset(os.fsdecode(fields[5] + b"," + fields[-1]).split(","))
        table.append(MountEntry(Path(os.fsdecode(point)), fields[2].decode(), kind, options))
    return table


def mount_of(path: Path, table: list[MountEntry]) -> MountEntry | None:
    """The mount that holds a path without symlinks. In a chroot, the root may not be listed."""
    above = [entry for entry in reversed(table) if path.is_relative_to(entry.point)]
    return max(above, key=lambda entry: len(entry.point.parts), default=None)
