"""Open files. Permission is checked at the open, and the handle keeps it until the close."""

import errno
import os
import stat
from dataclasses import dataclass

from msgspec.structs import replace

from sectorfs.auth.permissions import protected, without_set_ids
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.contents import FileContents, require_file
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.links import Links
from sectorfs.master.fs.locks import LockManager
from sectorfs.master.fs.lookup import check_name
from sectorfs.master.fs.names import NameRequests
from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.meta.changes import WriteBegan, WriteEnded
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import SuppressRefusal
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState, check_handle
from sectorfs.protocol.changes import LoggedOpen
from sectorfs.protocol.files import (
    MAX_CLOSES,
    MAX_SLICES,
    Abandon,
    Close,
    CloseMany,
    Commit,
    Create,
    FileLayout,
    GetLayout,
    GetLayouts,
    Lease,
    Open,
    Opened,
    TakeLease,
)
from sectorfs.protocol.namespace import IMMUTABLE, LINKABLE, PROTECTED, Attr
from sectorfs.protocol.sessions import Handle

FIRST_SLICES = 256  # that come with an open
MAX_LAYOUTS = 1024


@dataclass
class OpenFiles:
    """Answers the requests that open a file or go through its handle."""

    store: Store
    tree: Tree
    access: Access
    names: NameRequests
    contents: FileContents
    leases: LeaseManager
    locks: LockManager
    orphans: Orphans
    links: Links
    replicas: Replicas

    def open(self, request: Open, session: SessionState) -> Opened:
        user = self.access.user(session, request.caller)
        return self._open_existing(user, user.reach(request.ino), request, request.execute)

    def create(self, request: Create, session: SessionState) -> Opened:
        user = self.access.user(session, request.caller)
        if request.unnamed:
            return self._create_unnamed(user, request)
        folder = user.folder(request.parent)
        check_name(request.name)
        if inode := self.tree.child(folder.ino, request.name):
            if request.exclusive:
                raise SectorError(errno.EEXIST, f"{quoted(request.name)} exists")
            if session.caches and not inode.is_file:
                # It came after the kernel's lookup, and only the kernel can follow or open it.
                raise SectorError(errno.ESTALE, f"{quoted(request.name)} has just been made")
            return self._open_existing(user, inode, request, execute=False)
        self.names.check_may_add(user, folder, request.name)
        inode = self.names.new_inode(
            user, folder, stat.S_IFREG | request.mode & 0o7777, umask=request.umask
        )
        self.links.add(user, (folder.ino, request.name), inode)
        handle = self.new_handle(user, inode, request.serial, request.read, request.write)
        return self._opened(session, handle, inode, with_lease=True)

    def open_logged(self, user: EffectiveUser, inode: Inode, change: LoggedOpen) -> Opened:
        """Opens a file whose rights the holder of its folder's lease has checked."""
        handle = self.new_handle(user, inode, change.number, change.read, change.write)
        if not change.write or (change.is_complete and inode.size):
            return Opened(handle, inode.attr)
        return Opened(handle, inode.attr, None, self._lease(user.session, inode))

    def close(self, request: Close, session: SessionState) -> None:
        handle, handles = request.handle, self.access.handles
        if session.handles.get(handle.number) != handle:
            return
        handles.remove(session, handle)
        if handle.writable:
            if not handles.writers(session, handle.ino):
                self.leases.give_up(session, handle.ino)
            self.store.emit(WriteEnded(handle.ino, request.lost_writes))
        if not handles.held(session, handle.ino):
            self.locks.release_all(session.id, handle.ino)
            self.orphans.closed(handle.ino, session)

    def close_many(self, request: CloseMany, session: SessionState) -> None:
        if len(request.handles) > MAX_CLOSES:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_CLOSES} handles at once")
        for handle in request.handles:
            self.close(Close(handle), session)

    def abandon(self, request: Abandon, session: SessionState) -> None:
        if handle := session.handles.get(request.opening):
            self.close(Close(handle, lost_writes=True), session)

    def get_layout(self, request: GetLayout, session: SessionState) -> FileLayout:
        inode = self._inode_of(request.handle, session, os.R_OK)
        layout = self.contents.layout(session, inode, request.start, request.end)
        if not layout.slices:
            hole = self.contents.layout(session, inode, layout.end, None, limit=0)
            layout = replace(layout, end=hole.end)
        return FileLayout(inode.attr, layout)

    def get_layouts(self, request: GetLayouts, session: SessionState) -> list[FileLayout]:
        user = self.access.user(session, request.caller)
        layouts: list[FileLayout] = []
        start, room = request.start, MAX_SLICES
        for ino in request.inos[:MAX_LAYOUTS]:
            inode = user.reach(ino)
            require_file(inode)
            user.require(inode, os.R_OK)
            layout = self.contents.layout(session, inode, start, None, room)
            layouts.append(FileLayout(inode.attr, layout))
            start, room = 0, room - len(layout.slices)
            if not room:
                break
        return layouts

    def take_lease(self, request: TakeLease, session: SessionState) -> Lease:
        inode = self._inode_of(request.handle, session, os.W_OK)
        if inode.flags & IMMUTABLE:
            raise protected(inode)
        mode = without_set_ids(inode.mode) if request.handle.uid else inode.mode
        if mode != inode.mode or inode.capability:
            inode = self.tree.update(inode.ino, mode=mode, capability=b"", ctime=self.tree.now())
        return self._lease(session, inode)

    def commit(self, request: Commit, session: SessionState) -> Attr:
        inode = self._inode_of(request.handle, session, os.W_OK)
        self.leases.use(session, inode.ino, request.fence)
        written = self.contents.write(
            session,
            inode,
            # A mount keeps one buffer for a file, whichever of its users write to it.
            self.access.handles.writers(session, inode.ino),
            size=request.size,
            mtime=request.mtime,
            extents=request.extents,
            slices=request.slices,
            holes=request.holes,
        )
        return written.attr

    def _create_unnamed(self, user: EffectiveUser, request: Create) -> Opened:
        """The file is an orphan from the start. Its folder does not change, so it stays leased."""
        folder = user.searchable(request.parent)
        self.names.check_may_add(user, folder, b"")
        mode, flags = stat.S_IFREG | request.mode & 0o7777, 0 if request.exclusive else LINKABLE
        inode = self.names.new_inode(user, folder, mode, umask=request.umask, nlink=0, flags=flags)
        self.orphans.keep(inode.ino)
        handle = self.new_handle(user, inode, request.serial, request.read, request.write)
        return self._opened(user.session, handle, inode, with_lease=True)

    def _inode_of(self, handle: Handle, session: SessionState, want: int) -> Inode:
        check_handle(session, handle, read=want == os.R_OK, write=want == os.W_OK)
        inode = self.tree.get(handle.ino)
        if inode.nlink:  # privileges go by path, and an orphan has none
            self.access.authority.check_privilege(handle.uid, handle.ino, want)
        return inode

    def _open_existing(
        self, user: EffectiveUser, inode: Inode, request: Open | Create, execute: bool
    ) -> Opened:
        if stat.S_ISLNK(inode.mode):
            raise SectorError(errno.ELOOP, "it is a symlink")
        require_file(inode)
        if execute:
            user.require(inode, os.X_OK)
        if execute and user.path_checked:  # only a trusted kernel runs what it may not show
            user.require_privilege(inode, os.R_OK)
        elif execute or request.read:
            user.require(inode, os.R_OK)
        if request.write or request.truncate:
            appends = isinstance(request, Open) and request.append
            if inode.flags & (IMMUTABLE if appends else PROTECTED):
                raise protected(inode)
            user.require(inode, os.W_OK)
        if request.truncate:
            self.leases.require_turn(user.session, inode.ino)
            inode = self.contents.truncate(user, inode, 0)
        readable = request.read or execute
        handle = self.new_handle(user, inode, request.serial, readable, request.write)
        return self._opened(user.session, handle, inode, with_lease=request.truncate)

    def new_handle(
        self, user: EffectiveUser, inode: Inode, serial: int, read: bool, write: bool
    ) -> Handle:
        # Numbered by its request, so that a retry of an open that stored nothing gives the same.
        session, handles = user.session, self.access.handles
        signer = self.access.authority.signer
        handle = signer.handle(session.id, serial, inode.ino, read, write, user.uid)
        handles.add(session, handle)
        self.store.on_rollback(lambda: handles.remove(session, handle))
        if write:
            self.store.emit(WriteBegan(inode, user.actor))
        return handle

    def _opened(
        self, session: SessionState, handle: Handle, inode: Inode, with_lease: bool
    ) -> Opened:
        layout = lease = None
        if handle.readable:
            layout = self.contents.layout(session, inode, 0, None, FIRST_SLICES)
        if handle.writable and with_lease:
            lease = self._lease(session, inode)
        return Opened(handle, inode.attr, layout, lease)

    def _lease(self, session: SessionState, inode: Inode) -> Lease:
        fence, placement = self.leases.take(session, inode.ino), None
        with SuppressRefusal():
            placement = self.replicas.place(inode.ino, session.peer.host)
        return Lease(fence, inode.attr, placement)
