"""Deciding which folders a client may lease.

A lease is granted only if it costs nobody else a wait, as far as the master can foresee, and if the
master could not refuse a change under it for any reason that the holder cannot see.
"""

import operator
import os
import stat
from dataclasses import dataclass

from msgspec.structs import replace

from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.folder_leases import FolderLeaseManager, HeldFolder
from sectorfs.master.fs.lookup import weight_of
from sectorfs.master.fs.quotas.service import Quotas
from sectorfs.master.fs.sector_xattrs import durability_of
from sectorfs.master.meta.inode import POLICY_COLUMNS, Durability, Inode
from sectorfs.master.meta.store.database import SuppressRefusal
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.changes import MAX_LEASED_ENTRIES, FolderGrant, LeasedFolder, LeaseFolders
from sectorfs.protocol.namespace import ACL_BYTES_PER_ENTRY, ROOT_INO, Entry

FOLDER_COST = 8  # entries
MOST_LEFT = 256  # folders that one grant leaves for the next
_FLAGS_OF = operator.attrgetter("attr.flags")
_ENTRY_AT = "SELECT 1 FROM entries WHERE parent = ? LIMIT 1 OFFSET ?"
_WITH_POLICY = (
    "SELECT e.ino FROM entries e JOIN inodes i ON i.ino = e.ino "
    f"WHERE e.parent = ? AND ({' OR '.join(f'{column} <> 0' for column in POLICY_COLUMNS)})"
)


@dataclass
class FolderGrants:
    """Answers LeaseFolders."""

    store: Store
    tree: Tree
    access: Access
    leases: FolderLeaseManager
    sessions: Sessions
    invalidator: Invalidator
    quotas: Quotas

    def lease_folders(self, request: LeaseFolders, session: SessionState) -> FolderGrant:
        user = self.access.user(session, request.caller)
        inode = user.reach(request.ino)
        top = inode if inode.is_folder else user.reach(inode.parent)
        write_back = durability_of(self.tree, top.ino) is Durability.FSYNC
        # Every mount misses names in the root, so it is leased only if its owner asks for that.
        is_wanted = write_back or (request.write_through and top.ino != ROOT_INO)
        if not (is_wanted and self._may_lease_below(session, top, write_back)):
            return FolderGrant(write_back)
        skipped = self.leases.above_others(session) if write_back else set()
        granted: list[LeasedFolder] = []
        others = self._next_to_leases(user, request.ahead) if write_back else []
        ahead = [(each, self._root_of(each)) for each in reversed([top, *others])]
        room, left = min(request.room, MAX_LEASED_ENTRIES), []
        while ahead and room > 0:
            (folder, root), room = ahead.pop(), room - FOLDER_COST
            if folder.ino in skipped or not self._may_lease(user, folder, write_back):
                continue
            skipped.add(folder.ino)  # a request may name it twice
            is_large = self.store.row(_ENTRY_AT, folder.ino, max(room, 0))
            entries = [] if is_large else self.tree.entries(folder.ino, 0, MAX_LEASED_ENTRIES)
            if is_large or (weight := weight_of(entries)) > max(room, 0):
                if folder is top:
                    return FolderGrant(write_back, lacks_room=True)
                left.append(folder.ino)
                continue
            if folder.flags or any(map(_FLAGS_OF, entries)):  # flags.py says why
                continue
            if not self.quotas.enforcer.admit_lease(session, folder.ino, user.uid):
                continue
            uncovered = self._uncovered(user, folder, entries) if write_back else []
            terms = root, write_back, uncovered, bool(self.tree.history.of_folder(folder.ino))
            granted.append(LeasedFolder(folder.attr, folder.parent, entries, *terms))
            room -= weight + len(folder.acl + folder.default_acl) // ACL_BYTES_PER_ENTRY
            if write_back and request.below:
                inner = [e.attr.ino for e in entries[::-1] if stat.S_ISDIR(e.attr.mode)]
                ahead += [
                    (child, child.ino if self._is_root(child) else root)
                    for child in map(self.tree.get, inner)
                    if child.durability != Durability.CLOSE
                ]
        if not granted:
            return FolderGrant(write_back)
        effective = replace(user.caller, umask=None)
        lease = HeldFolder(session.id, self.store.next_id("fence"), effective, write_back)
        for each in granted:
            self.leases.grant(each.attr.ino, lease)
            self.tree.cache_names(each.attr.ino, each.entries)
            if not write_back:  # others may change these files without a recall
                inos = [entry.attr.ino for entry in each.entries]
                self.invalidator.note_listing(session, each.attr.ino, inos)
        limited = sorted(self.quotas.table.users) if user.is_root else []
        left += [folder.ino for folder, _ in reversed(ahead)]
        grant = FolderGrant(write_back, granted, lease.fence, effective, user.path_checked)
        return replace(grant, limited_uids=limited, left=left[:MOST_LEFT])

    def _next_to_leases(self, user: EffectiveUser, inos: list[int]) -> list[Inode]:
        """Those of the folders whose parent the user has under a write-back lease, and which its
        grant could therefore have included."""
        found, own = [], (user.session.id, user.caller, True)
        for folder in filter(None, map(self.tree.find, inos[:MOST_LEFT])):
            held = self.leases.held.get(folder.parent)
            if (
                held
                and (held.holder, held.user, held.write_back) == own
                and folder.is_folder
                and folder.durability != Durability.CLOSE
                and self._may_lease_below(user.session, folder, True)
            ):
                found.append(folder)
        return found

    def _root_of(self, folder: Inode) -> int:
        return next((f.ino for f in self.tree.lineage(folder.ino) if self._is_root(f)), ROOT_INO)

    def _is_root(self, folder: Inode) -> bool:
        """Whether the log must not move anything into the folder's tree, or out of it."""
        return folder.sets_policy or self.quotas.is_boundary(folder.ino)

    def _may_lease_below(self, session: SessionState, top: Inode, write_back: bool) -> bool:
        """The holder of a write-back lease may move what is below it, so no other lease may lie
        there. And after a restart, the master must first learn who has which files open."""
        if (write_back and self.sessions.recovering) or not self.invalidator.knows_all_caches():
            return False
        for folder in self.tree.lineage(top.ino):
            held = self.leases.held.get(folder.ino)
            if held and held.write_back and held.holder != session.id:
                return False
            if self.leases.is_awaited(folder.ino) or not self.access.rules.allows_lease(folder.ino):
                return False
        return True

    def _may_lease(self, user: EffectiveUser, folder: Inode, write_back: bool) -> bool:
        ino = folder.ino
        if not folder.nlink or ino in self.leases.held or self.leases.is_wanted(ino):
            return False
        is_seen = self.invalidator.is_cached if write_back else self.invalidator.is_listed
        if is_seen(ino, besides=user.session):
            return False
        if write_back and self.leases.must_write_through(ino):
            return False
        if not self.access.rules.allows_lease(ino) or not user.may(folder, os.R_OK | os.X_OK):
            return False
        with SuppressRefusal():
            user.require_privilege(folder, os.W_OK)
            return user.owns(folder) or user.may(folder, os.W_OK)
        return False

    def _uncovered(self, user: EffectiveUser, folder: Inode, entries: list[Entry]) -> list[int]:
        handles, found = self.sessions.handles, self.store.column(_WITH_POLICY, folder.ino)
        session, limited = user.session, self.quotas.table.users
        files = [entry.attr for entry in entries if not stat.S_ISDIR(entry.attr.mode)]
        inos = {attr.ino for attr in files}
        found += [
            attr.ino
            for attr in files
            if attr.nlink > 1 or (attr.uid in limited and attr.uid != user.uid)
        ]
        found += [
            ino
            for ino in handles.open_among(inos)
            if any(each is not session for each in handles.holders(ino))
            or handles.writers(session, ino)
        ]
        return sorted({*found, *self.invalidator.cached_among(inos, besides=session)})
