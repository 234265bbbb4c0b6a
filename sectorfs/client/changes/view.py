"""What a client knows of the folders that it has leased, its own unsent changes included.

No I/O happens here.
"""

import stat
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from sectorfs.auth.permissions import UserRights
from sectorfs.client.changes.space import BundleSpace
from sectorfs.protocol.changes import LeasedFolder
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller

ABSENT: Final = Attr(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)  # stands for a name that is missing


@dataclass(frozen=True, slots=True)
class LeaseTerms:
    """What the leases of one grant share, and pass on to the folders that are made under them."""

    caller: Caller
    rights: UserRights
    fence: int
    write_back: bool
    path_checked: bool
    limited_uids: frozenset[int] = frozenset()  # only the master may give these users a file


@dataclass(eq=False, slots=True)
class FolderView:
    """A leased folder."""

    attr: Attr
    parent: int
    terms: LeaseTerms
    space: BundleSpace
    used: float  # when it was last changed
    names: dict[bytes, "NodeView"] = field(default_factory=dict)  # all of them, oldest first
    has_snapshots: bool = False


@dataclass(eq=False, slots=True)
class NodeView:
    """What a name in a leased folder leads to. A subfolder's state is in its own `FolderView`."""

    attr: Attr  # unless it `is_known`, only the number and the type hold
    is_known: bool = False  # only this client can change it, and only through the log
    is_covered: bool = False  # no other client can see it without a recall
    folders: tuple[FolderView, ...] = ()  # of each of its names, while it is known
    content: bytes | bytearray | None = None  # all of a file, or a symlink's target, if known


class LeasedView:
    """The leased folders, and the files in them whose state is known here."""

    def __init__(self) -> None:
        self.folders: dict[int, FolderView] = {}
        self.nodes: dict[int, NodeView] = {}  # those that are known
        self.unknown: set[int] = set()  # the other files in leased folders
        self.entries = 0
        self.on_change: Callable[[int], object] = lambda ino: None  # an inode's state has changed
        self._clock = 0

    def now(self) -> int:
        """The time for a change. It is later than every change of the inodes in view."""
        self._clock = max(time.time_ns(), self._clock + 1)
        return self._clock

    def attr(self, ino: int) -> Attr | None:
        found = self.nodes.get(ino) or self.folders.get(ino)
        return found.attr if found else None

    def covers(self, ino: int) -> bool:
        """Whether it is a leased folder, or a file in one."""
        return ino in self.folders or ino in self.nodes or ino in self.unknown

    def add_granted(
        self, granted: LeasedFolder, folder: FolderView, in_use: Container[int]
    ) -> None:
        """`in_use` are the files that this client has open or is changing outside the log."""
        self.folders[folder.attr.ino] = folder
        folder.has_snapshots = granted.has_snapshots
        self.entries += len(granted.entries)
        uncovered, folders = set(granted.uncovered), (folder,)
        newest = folder.attr.ctime
        for entry in reversed(granted.entries):
            attr = entry.attr
            node = folder.names[entry.name] = NodeView(attr)
            if granted.write_back and not stat.S_ISDIR(attr.mode) and attr.ino not in uncovered:
                node.is_covered = True
                if attr.ino not in in_use:
                    node.is_known, node.folders = True, folders
                    node.content = None if attr.size else b""
                    self.nodes[attr.ino] = node
                    newest = max(newest, attr.ctime)
            if not (node.is_known or stat.S_ISDIR(attr.mode)):
                self.unknown.add(attr.ino)
        self._clock = max(self._clock, newest)

    def drop_folder(self, folder: FolderView) -> None:
        """Takes a folder out of the view. Call `forget` for its known files first."""
        del self.folders[folder.attr.ino]
        self.entries -= len(folder.names)
        self.unknown.difference_update(node.attr.ino for node in folder.names.values())

    def forget(self, node: NodeView) -> None:
        """From now on the master knows the inode's state, and this view only its name."""
        node.is_covered &= len(node.folders) < 2  # the other name's lease may end first
        node.is_known, node.folders = False, ()
        del self.nodes[node.attr.ino]
        self.unknown.add(node.attr.ino)

    def update(self, inode: NodeView | FolderView, **fields: int | bytes) -> None:
        inode.attr = replace(inode.attr, **fields)
        self.on_change(inode.attr.ino)

    def add_name(self, folder: FolderView, name: bytes, node: NodeView, now: int) -> None:
        folder.names[name] = node
        self.entries += 1
        if node.is_known:
            node.folders += (folder,)
        elif not stat.S_ISDIR(node.attr.mode):
            self.unknown.add(node.attr.ino)
        self._touch(folder, now, stat.S_ISDIR(node.attr.mode))

    def remove_name(self, folder: FolderView, name: bytes, now: int, *, touch: bool = True) -> None:
        """Without `touch`, another name takes its place at once, and counts as the one change."""
        node = folder.names.pop(name)
        self.entries -= 1
        self.unknown.discard(node.attr.ino)
        if node.is_known:
            at = node.folders.index(folder)
            node.folders = node.folders[:at] + node.folders[at + 1 :]
        self._touch(folder, now, -stat.S_ISDIR(node.attr.mode), touch)

    def _touch(self, folder: FolderView, now: int, more_folders: int, changes: int = 1) -> None:
        attr = folder.attr
        nlink, version = attr.nlink + more_folders, attr.version + changes
        folder.attr = replace(attr, nlink=nlink, mtime=now, ctime=now, version=version)
        self.on_change(attr.ino)
