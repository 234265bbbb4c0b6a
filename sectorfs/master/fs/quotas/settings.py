"""What a user under a quota of bytes may not ask for, since it takes space that is not counted.

That is more copies, a longer trash, a schedule of snapshots, and further snapshots once the earlier
ones keep as much as the quota. Root and admins may ask for any of them.
"""

import contextlib
import errno
from collections.abc import Iterator

from sectorfs.base.sizes import format_size
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.fs.quotas.table import QuotaKind, QuotaTable
from sectorfs.master.fs.trash.area import DEFAULT_SECONDS, trash_setting
from sectorfs.master.meta.changes import EntryAdded
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import DEFAULT_COPIES
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO
from sectorfs.protocol.sessions import Caller

_KEPT = (
    "SELECT COALESCE(SUM(allocated), 0) FROM old_versions v JOIN inodes i ON i.ino = v.kept_as "
    "WHERE keeper = ? AND NOT EXISTS ("  # a version whose bytes the live file still has is free
    "SELECT 1 FROM inodes l WHERE l.ino = v.ino AND l.version = i.version AND l.nlink > 0)"
)


def _is_exempt(session: SessionState, caller: Caller) -> bool:
    return caller.uid == 0 or session.is_admin(caller)


class QuotaSettings:
    """Checks the settings that users give to inodes, and those that come along with a rename."""

    def __init__(self, store: Store, tree: Tree, table: QuotaTable, policies: Policies) -> None:
        self.arrivals: list[EntryAdded] = []  # of the current transaction, yet to be checked
        self._store = store
        self._tree = tree
        self._table = table
        self._policies = policies
        self._path = tree.usage.path

    def copies(self, ino: int) -> int:
        """That the inode asks for. A small cluster keeps fewer, but only until it grows."""
        policy = self._policies.of(ino)
        return max(policy.replication or DEFAULT_COPIES, len(policy.sites))

    @contextlib.contextmanager
    def checking(self, user: EffectiveUser, inode: Inode) -> Iterator[None]:
        """For a block that sets or removes one of Sector's own attributes."""
        copies = self.copies(inode.ino) if self._table else 0
        yield
        if self._table:
            self._check_change(user, inode, copies)

    def _check_change(self, user: EffectiveUser, before: Inode, copies_before: int) -> None:
        after, ino = self._tree.get(before.ino), before.ino
        if _is_exempt(user.session, user.caller):
            quota = self._table.folders.get(ino)
            if quota and self.copies(ino) != copies_before:
                self._table.put((QuotaKind.FOLDER, ino), quota._replace(copies=self.copies(ino)))
            return
        above = self._path(ino if after.is_folder else after.parent)
        if WORK_INO in above:  # a job's output is checked when it is moved into place
            return
        over, below = [f for f in above if self._limits_size(f)], list(self._quotas_below(ino))
        if not (over or below or self._binds(user.uid)):
            return
        if (copies := self.copies(ino)) > copies_before:
            inherited = self.copies(after.parent) if ino != ROOT_INO else 0
            self._check_copies(copies, inherited, ino, over, user.uid)
            self._check_inheritors(below)
        if after.schedule and after.schedule != before.schedule:
            raise _admins_only("set a schedule of snapshots")
        if after.trash != before.trash:
            is_top = ino == ROOT_INO
            inherited = DEFAULT_SECONDS + 1 if is_top else trash_setting(self._tree, after.parent)
            if (after.trash or inherited) > max(before.trash, inherited):
                raise _admins_only("have the trash keep files for longer")

    def note_arrival(self, change: EntryAdded) -> None:
        inode = change.inode
        is_moved_folder = change.moved_from is not None and inode.is_folder
        has_settings = inode.replication or inode.sites or is_moved_folder
        if has_settings and change.moved_from != change.folder:
            self._store.after(self.arrivals.clear)
            self._store.on_rollback(self.arrivals.pop)
            self.arrivals.append(change)

    def check_arrivals(self, session: SessionState) -> None:
        for change in self.arrivals:
            if not _is_exempt(session, change.actor.caller) and self._tree.find(change.inode.ino):
                self._check_arrival(change)

    def check_snapshot(self, user: EffectiveUser, folder: int) -> None:
        """For a snapshot that is about to be taken by hand."""
        if not self._table or _is_exempt(user.session, user.caller):
            return
        by_hand = [each for each in self._tree.history.snapshots if not each.period]
        by_hand = [each for each in by_hand if not each.dropped]
        limited = [f for f in self._path(folder) if self._limits_size(f)]
        limits = [
            (self._table.folders[top].size, [s for s in by_hand if top in self._path(s.folder)])
            for top in limited
        ]
        for top in self._quotas_below(folder):
            limits.append(
                (self._table.folders[top].size, [s for s in by_hand if s.folder == folder])
            )
        if self._binds(user.uid):
            own = [each for each in by_hand if each.uid == user.uid]
            limits.append((self._table.users[user.uid].size, own))
        for limit, snapshots in limits:
            kept = sum(self._store.value(_KEPT, each.generation) for each in snapshots)
            if kept > limit:
                raise SectorError(
                    errno.EDQUOT,
                    f"earlier snapshots keep {format_size(kept)} of changed and removed files, "
                    f"which is more than the quota of {format_size(limit)}: drop one first",
                )

    def _check_arrival(self, change: EntryAdded) -> None:
        inode, source = change.inode, change.moved_from
        if source is None and inode.nlink > 1 and not inode.is_folder:
            source = inode.parent
        old, new = self._path(source) if source else (), self._path(change.folder)
        is_new = not old or old[-1] == WORK_INO
        if new[-1] != ROOT_INO or not (is_new or old[-1] == ROOT_INO):
            return  # what comes back from the trash has the settings that it had before
        entered = [f for f in new if self._limits_size(f) and f not in old]
        if is_new and self._limits_size(inode.ino):  # an output that fills a folder with a quota
            entered.append(inode.ino)
        uid, inherited = change.actor.caller.uid if is_new else -1, self.copies(change.folder)
        if entered or self._binds(uid):
            asking = [inode.ino] if inode.replication or inode.sites else []
            asking += self._tree.usage.with_policy_below(inode.ino) if inode.is_folder else ()
            if asking:
                most = max(map(self.copies, asking))
                self._check_copies(most, inherited, inode.ino, entered, uid)
        if source and inode.is_folder and inherited > self.copies(source):
            self._check_inheritors([inode.ino, *self._quotas_below(inode.ino)])

    def _check_copies(
        self, copies: int, inherited: int, ino: int, folders: list[int], uid: int
    ) -> None:
        allowed = [
            max(self._table.folders[folder].copies, 0 if folder == ino else inherited)
            for folder in folders
        ]
        if self._binds(uid):
            allowed.append(max(DEFAULT_COPIES, inherited))
        if allowed and copies > min(allowed):
            raise _admins_only(f"ask for more copies than {min(allowed)}")

    def _check_inheritors(self, folders: list[int]) -> None:
        for folder in filter(self._limits_size, folders):
            if self.copies(folder) > (most := self._table.folders[folder].copies):
                path = quoted(self._tree.path(folder) or b"?")
                raise _admins_only(f"give {path} more copies than {most}")

    def _quotas_below(self, top: int) -> Iterator[int]:
        limited = filter(self._limits_size, self._table.folders)
        return (folder for folder in limited if top in self._path(folder)[1:])

    def _limits_size(self, folder: int) -> bool:
        return folder in self._table.folders and bool(self._table.folders[folder].size)

    def _binds(self, uid: int) -> bool:
        return uid in self._table.users and bool(self._table.users[uid].size)


def _admins_only(what: str) -> SectorError:
    return SectorError(errno.EDQUOT, f"where a quota applies, only an admin may {what}")
