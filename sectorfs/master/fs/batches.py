"""Applying a batch of a client's change log.

Each change goes through the same functions as the single request that it stands for. So it is
checked by the same rules, and emits the same records, with the lease's user as the actor.
"""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sectorfs.errors import Fenced, SectorError, Unreachable
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.attributes import Attributes
from sectorfs.master.fs.contents import FileContents, require_file
from sectorfs.master.fs.folder_leases import HeldFolder
from sectorfs.master.fs.inode_ranges import InodeRanges
from sectorfs.master.fs.names import NameRequests
from sectorfs.master.fs.opening import OpenFiles
from sectorfs.master.fs.quotas.enforcer import QuotaEnforcer
from sectorfs.master.fs.reservations import Reservations
from sectorfs.master.meta.changes import WriteBegan, WriteEnded
from sectorfs.master.meta.inode import LONGEST_BUFFERING, Inode
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.database import StoreFailed, SuppressRefusal
from sectorfs.master.meta.store.sets import SET_SIZE, in_sets
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.changes import (
    MAX_CHANGES,
    ApplyBatch,
    BatchApplied,
    LoggedChange,
    LoggedLink,
    LoggedMake,
    LoggedOpen,
    LoggedRelease,
    LoggedRemove,
    LoggedRename,
    LoggedSetAttr,
    LoggedWrite,
    Reservation,
    SpaceWanted,
)
from sectorfs.protocol.extents import Slice
from sectorfs.protocol.files import MAX_SLICES, Opened
from sectorfs.protocol.namespace import Link, MakeNode, Remove, SetAttr
from sectorfs.protocol.sessions import FIRST_LOGGED_HANDLE
from sectorfs.protocol.slices import clip, end_to_end, shifted


class LeaseHolder(EffectiveUser):
    """The user of a change in a log. It may touch only what its leases cover, and never waits.

    Its path and its privileges were checked when the lease was granted.
    """

    __slots__ = ()

    def lease_on(self, folder: int) -> HeldFolder:
        held = self._access.folders.held.get(folder)
        if not held or held.holder != self.session.id or held.user != self.caller:
            raise _ended(folder)
        return held

    def require_privilege(self, inode: object, want: int) -> None:
        pass

    def reach(self, ino: int) -> Inode:
        inode = self._access.tree.get(ino)
        self.lease_on(ino if inode.is_folder else inode.parent)
        return inode

    def will_change(self, folder: int) -> None:
        self.lease_on(folder)

    def will_change_below(self, folder: int) -> None:
        pass


@dataclass
class Batches:
    """Answers ApplyBatch."""

    access: Access
    maps: FileMaps
    names: NameRequests
    attributes: Attributes
    contents: FileContents
    files: OpenFiles
    ranges: InodeRanges
    reservations: Reservations
    replicas: Replicas
    quotas: QuotaEnforcer

    def apply(self, request: ApplyBatch, session: SessionState) -> BatchApplied:
        if max(len(request.changes), len(request.renewals)) > MAX_CHANGES:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_CHANGES} changes at once")
        if sum(map(len, request.bundles)) > MAX_SLICES:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_SLICES} extents at once")
        self.ranges.use(session, [c.ino for c in request.changes if type(c) is LoggedMake])
        # Before the batch, which may give back the lease that shows the right to write.
        allowed = [self.reservations.may_reserve(each, session) for each in request.renewals]
        # A bundle must outlast its first files, which the same batch may remove again.
        with self.maps.dropping_together():
            opened = _BatchRun(self, request, session).run()
        renewals = zip(request.renewals, allowed, strict=True)
        renewed = [self._renew(each, session) if may else None for each, may in renewals]
        return BatchApplied(opened, renewed, self.quotas.check_batch(session))

    def _renew(self, wanted: SpaceWanted, session: SessionState) -> Reservation | None:
        with SuppressRefusal():
            return self.reservations.reserve(wanted, session)
        return None


@dataclass(slots=True)
class _RemovalRun:
    """Files that are removed from one folder, with no other change between them."""

    time: int  # of the last
    parent: int
    names: list[bytes]


def _with_runs(changes: list[LoggedChange]) -> list[LoggedChange | _RemovalRun]:
    steps: list[LoggedChange | _RemovalRun] = []
    run = None
    for change in changes:
        if type(change) is not LoggedRemove or change.folder:
            steps.append(change)
            run = None
        elif run and run.parent == change.parent and len(run.names) < SET_SIZE:
            run.time = change.time
            run.names.append(change.name)
        else:
            steps.append(run := _RemovalRun(change.time, change.parent, [change.name]))
    return steps


class _BatchRun:
    """The state of one batch while it is applied."""

    def __init__(self, parts: Batches, request: ApplyBatch, session: SessionState) -> None:
        self._parts = parts
        self._tree = parts.access.tree
        self._leases = parts.access.folders
        self._request = request
        self._session = session
        self._bundles = [end_to_end(extents) for extents in request.bundles]
        self._users: dict[int, LeaseHolder] = {}  # by fence
        self._adopted: set[tuple[bytes, int]] = set()  # an extent, and a folder whose files use it
        self._opened: list[Opened] = []
        self._time = 0

    def run(self) -> list[Opened]:
        """Meanwhile the tree's clock shows the time of each change, which programs have seen."""
        clock = self._tree.now
        now = self._time = clock()
        self._tree.now = lambda: self._time
        try:
            changes = self._request.changes
            if self._tree.history.latest and len(changes) > 1:
                self._preserve_together()
            for change in _with_runs(changes):
                self._time = min(now, max(getattr(change, "time", now), now - LONGEST_BUFFERING))
                _APPLY[type(change)](self, change)
        finally:
            self._tree.now = clock
        return self._opened

    def make(self, change: LoggedMake) -> None:
        user, before = self._user_in(change.parent), self._tree.get(change.parent)
        node = MakeNode(user.caller, change.parent, change.name, change.mode, 0, change.target)
        self._parts.names.make(user, node, change.ino)
        if before.ctime >= self._time:  # a new file that stayed open is logged after later changes
            self._tree.update(before.ino, mtime=before.ctime + 1, ctime=before.ctime + 1)
        if stat.S_ISDIR(change.mode):
            self._leases.grant(change.ino, user.lease_on(change.parent))

    def write(self, change: LoggedWrite) -> None:
        user, inode = self._opener(change.ino, os.W_OK)
        self._parts.files.leases.require_turn(self._session, inode.ino)
        slices = self._slices_of(change)
        has_folders_policy = inode.nlink == 1 and not inode.sets_policy
        uses = {
            (piece.extent, inode.parent if has_folders_policy else inode.ino) for piece in slices
        }
        if not uses <= self._adopted:
            self._adopt(inode, change.bundle, slices)
            self._adopted |= uses
        size, store = change.position + change.length, self._parts.files.store
        store.emit(WriteBegan(inode, user.actor))
        self._parts.contents.lay(inode, {user.uid}, size=size, mtime=change.time, slices=slices)
        store.emit(WriteEnded(inode.ino))

    def set_attr(self, change: LoggedSetAttr) -> None:
        inode = self._tree.get(change.ino)
        user = self._user_in(inode.ino if inode.is_folder else inode.parent)
        fields = change.mode, change.uid, change.gid, change.size, change.atime, change.mtime
        request = SetAttr(
            user.caller, inode.ino, None, *fields, acl=change.acl, default_acl=change.default_acl
        )
        # Its owner could have opened the file for writing, whatever its mode is by now.
        self._parts.attributes.change(user, inode, request, through_handle=user.owns(inode))

    def link(self, change: LoggedLink) -> None:
        user = self._user_in(change.parent)
        self._parts.names.link_as(user, Link(user.caller, change.ino, change.parent, change.name))

    def remove(self, change: LoggedRemove) -> None:
        user = self._user_in(change.parent)
        request = Remove(user.caller, change.parent, change.name, change.folder)
        self._parts.names.remove_as(user, request)

    def remove_files(self, run: _RemovalRun) -> None:
        self._parts.names.remove_files(self._user_in(run.parent), run.parent, run.names)

    def rename(self, change: LoggedRename) -> None:
        source, target = (change.parent, change.name), (change.new_parent, change.new_name)
        self._parts.names.move(self._user_in(change.parent), source, target, change.flags)

    def open(self, change: LoggedOpen) -> None:
        if not FIRST_LOGGED_HANDLE <= change.number < 1 << 63:
            raise SectorError(errno.EINVAL, "the handle's number is out of range")
        user, inode = self._opener(change.ino, os.R_OK * change.read | os.W_OK * change.write)
        self._opened.append(self._parts.files.open_logged(user, inode, change))

    def release(self, change: LoggedRelease) -> None:
        self._leases.release(self._session, change.ino, change.fence)

    def _preserve_together(self) -> None:
        """Keeps the old versions of what the batch is to change, in a few statements for them all.

        No snapshot can be taken in the midst of a batch, so it does not matter when that is done.
        """
        held, inos = self._leases.held, dict[int, None]()
        unnamed = defaultdict[int, list[bytes]](list)
        for change in self._request.changes:
            if type(change) is LoggedSetAttr or type(change) is LoggedWrite:
                inos[change.ino] = None
            elif type(change) is LoggedRename or type(change) is LoggedRemove:
                unnamed[change.parent].append(change.name)
        for change in self._request.changes if inos else ():
            if type(change) is LoggedMake:
                inos.pop(change.ino, None)
        found = [each for each in map(self._tree.find, inos) if each and each.parent in held]
        for folder in map(self._tree.find, filter(held.__contains__, unnamed)):
            if folder and self._tree.history.reach(folder.ino):
                found.append(folder)
                for some in in_sets(unnamed[folder.ino]):
                    found += self._tree.children(folder.ino, some).values()
        self._tree.preserve_all(found)

    def _user_in(self, folder: int) -> LeaseHolder:
        held = self._leases.held.get(folder)
        if not held or held.holder != self._session.id:
            raise _ended(folder)
        if not (user := self._users.get(held.fence)):
            user = LeaseHolder(self._parts.access, self._session, held.user, path_checked=True)
            self._users[held.fence] = user
        return user

    def _opener(self, ino: int, want: int) -> tuple[LeaseHolder, Inode]:
        """An open file stays open when its owner takes its rights away, so an owner needs none."""
        inode = self._tree.get(ino)
        require_file(inode)
        user = self._user_in(inode.parent)
        if not user.owns(inode):
            user.require(inode, want)
        return user, inode

    def _slices_of(self, change: LoggedWrite) -> list[Slice]:
        start, end = change.offset, change.offset + change.length
        bundle = self._bundles[change.bundle] if 0 <= change.bundle < len(self._bundles) else []
        if not (bundle and 0 <= start < end <= bundle[-1].end):
            raise SectorError(errno.EINVAL, "a write reaches outside its bundle")
        return shifted(clip(bundle, start, end), change.position - start)

    def _adopt(self, inode: Inode, bundle: int, slices: list[Slice]) -> None:
        extents = self._request.bundles[bundle]
        try:
            self._parts.replicas.adopt(self._session.id, inode.ino, extents, slices)
        except StoreFailed:
            raise
        except SectorError as error:
            if isinstance(error, Unreachable | Fenced) or error.errno == errno.EIO:
                raise SectorError(errno.EAGAIN, f"the data must be stored again: {error}") from None
            raise


_APPLY: dict[type, Callable[[_BatchRun, Any], None]] = {
    LoggedMake: _BatchRun.make,
    LoggedWrite: _BatchRun.write,
    LoggedSetAttr: _BatchRun.set_attr,
    LoggedLink: _BatchRun.link,
    LoggedRemove: _BatchRun.remove,
    _RemovalRun: _BatchRun.remove_files,
    LoggedRename: _BatchRun.rename,
    LoggedOpen: _BatchRun.open,
    LoggedRelease: _BatchRun.release,
}


def _ended(folder: int) -> Fenced:
    return Fenced(f"the lease on folder {folder} has ended, so the changes under it are lost")
