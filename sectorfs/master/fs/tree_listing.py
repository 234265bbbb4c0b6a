"""Listing many folders with one query, for a client that needs to know a whole tree."""

import errno
import functools
import os
import stat
from dataclasses import dataclass

from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access
from sectorfs.master.fs.trash.rules import TrashLooks
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO, snapshots_folder_of
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import Row
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.snapshots import SNAPSHOTS_NAME
from sectorfs.protocol.trees import MAX_LISTED_FOLDERS, ListEntries, TreeEntries, TreeEntry

MAX_ENTRIES = 4096  # in one reply
MAX_TEXT = 4 << 20  # of their names and targets
_SELECT = (
    "SELECT e.parent, e.name, i.ino, i.mode, i.size, i.mtime, i.version, i.target, i.uid, i.gid, "
    "i.acl FROM entries e JOIN inodes i ON i.ino = e.ino WHERE e.parent IN ({}) AND {} "
    "ORDER BY e.parent, e.name LIMIT ?"
)


@dataclass
class TreeListing:
    """Answers ListEntries."""

    store: Store
    access: Access
    trash: TrashLooks

    def list_entries(self, request: ListEntries, session: SessionState) -> TreeEntries:
        if not 1 <= len(request.folders) <= MAX_LISTED_FOLDERS:
            raise SectorError(errno.EINVAL, f"a request lists 1 to {MAX_LISTED_FOLDERS} folders")
        user = self.access.user(session, request.caller)
        if not request.name:  # all at once, or each would cost a round trip to its holder
            self.access.folders.require_current_names(session, *request.folders)
        for ino in request.folders:
            folder = user.searchable(ino)
            if not request.name:
                user.require(folder, os.R_OK)
            self.trash.require_complete(ino)
        places = ", ".join("?" * len(request.folders))
        values: tuple[int | bytes, ...]
        if request.name:
            which, values = "e.name = ?", (request.name,)
        else:
            last = request.after[0] if request.after[0] in request.folders else 0
            which, values = "e.cookie > 0 AND (e.parent, e.name) > (?, ?)", (last, request.after[1])
        sql = _SELECT.format(places, which)
        rows = self.store.rows(sql, *request.folders, *values, MAX_ENTRIES + 1)
        if request.name == SNAPSHOTS_NAME:
            rows = sorted(rows + self._hidden_rows({*request.folders} - {row[0] for row in rows}))
        for ino in sorted({ino for ino in request.folders if ino >= FIRST_SNAPSHOT_INO}):
            if len(rows) <= MAX_ENTRIES:
                rows += self._rows_in_snapshot(request, ino, MAX_ENTRIES + 1 - len(rows))
        if len(rows) < len(request.folders):  # a name may be missing only because it is unsent
            self.access.folders.require_current_names(session, *request.folders)

        @functools.cache
        def is_readable(mode: int, uid: int, gid: int, acl: bytes) -> bool:
            alike = Inode(0, mode, 1, uid, gid, 0, 0, 0, 0, 0, 0, 0, 0, 0, acl=acl)
            return user.may(alike, os.R_OK | os.X_OK if stat.S_ISDIR(mode) else os.R_OK)

        entries, room = [], MAX_TEXT
        for parent, name, ino, mode, size, mtime, version, target, *rights in rows[:MAX_ENTRIES]:
            if (room := room - len(name) - len(target)) < 0:
                break
            readable = is_readable(mode, *rights)
            entries.append(
                TreeEntry(parent, name, ino, mode, size, mtime, version, target, readable)
            )
        return TreeEntries(entries, more=len(entries) < len(rows))

    def _rows_in_snapshot(self, request: ListEntries, folder: int, limit: int) -> list[Row]:
        view = self.access.tree.snapshots
        last, name = request.after if request.after[0] in request.folders else (0, b"")
        if request.name:
            child = view.child(folder, request.name)
            found = [(request.name, child)] if child else []
        elif folder >= last:
            shown = view.entries_by_name(folder, name if folder == last else b"", limit)
            found = [(entry.name, entry.inode) for entry in shown]
        else:
            found = []
        return [_row_of(folder, name, inode) for name, inode in found]

    def _hidden_rows(self, folders: set[int]) -> list[Row]:
        live = (ino for ino in folders if ino < FIRST_SNAPSHOT_INO)
        found = (self.access.tree.find(snapshots_folder_of(ino)) for ino in live)
        return [_row_of(inode.parent, SNAPSHOTS_NAME, inode) for inode in found if inode]


def _row_of(folder: int, name: bytes, inode: Inode) -> Row:
    facts = inode.ino, inode.mode, inode.size, inode.mtime, inode.version, inode.target
    return folder, name, *facts, inode.uid, inode.gid, inode.acl
