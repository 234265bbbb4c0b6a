"""How a mount changes the tree: through its log where it can, and otherwise by request."""

import contextlib
import errno
import functools
import os
import stat
from collections import deque
from collections.abc import Callable
from typing import Any

import trio
from msgspec.structs import replace

from sectorfs.client.changes.leases import HeldLeases, leases_are_live
from sectorfs.client.changes.log import ChangeLog, LogBatch
from sectorfs.client.changes.logged_file import LoggedFile
from sectorfs.client.changes.losses import LossReports
from sectorfs.client.changes.names import LoggedNames, ViewChange
from sectorfs.client.changes.open_files import LoggedOpenFiles
from sectorfs.client.changes.space import BundleSpaces
from sectorfs.client.changes.view import ABSENT, FolderView, LeasedView
from sectorfs.client.files.files import Files
from sectorfs.client.session.client import inode_of
from sectorfs.errors import Fenced, SectorError
from sectorfs.protocol.bulk import OpenMany
from sectorfs.protocol.changes import (
    INODES_IN_A_RANGE,
    LeaseFolders,
    LoggedOpen,
    LoggedRelease,
    TakeInodeRange,
)
from sectorfs.protocol.extents import INDEX_SUFFIX
from sectorfs.protocol.files import Close, Create, Open, RecallLease
from sectorfs.protocol.namespace import (
    DURABILITY_XATTR,
    MAX_NAME,
    Attr,
    Entry,
    Link,
    ListFolder,
    ListFolders,
    Lookup,
    MakeNode,
    Remove,
    Rename,
    SetAttr,
    SetXattr,
    is_hidden_name,
)
from sectorfs.protocol.sessions import Caller, Mutation
from sectorfs.wire.messages import Request
from sectorfs.wire.rpc import Connection


class LoggedTree:
    """Answers from the leased folders, and logs the changes to them.

    Before any other request goes to the master, it sends the part of the log that the request
    could notice. So the rest of the client need not know about the log.
    """

    def __init__(self, files: Files, nursery: trio.Nursery, *, sync: bool = False) -> None:
        """With `sync` it takes no leases, so every change is durable when its call returns."""
        self._files = files
        self._client = client = files.client
        self._nursery = nursery
        self._view = view = LeasedView()
        self._spaces = spaces = BundleSpaces(client)
        self._log = log = ChangeLog(client, spaces, files.budget, nursery)
        self._is_live = functools.partial(leases_are_live, client, log)
        self._open_files = open_files = LoggedOpenFiles(files, view, log, spaces, self._is_live)
        self._leases = HeldLeases(client, view, log, spaces, open_files, nursery)
        self._leases.is_stopped = sync
        self._names = LoggedNames(view, log, self._leases, open_files)
        self._inos: deque[int] = deque()  # numbers for new inodes
        self._taking_inos: trio.Event | None = None
        self._losses = LossReports()
        self._on_lost: Callable[[int], object] = lambda ino: None
        log.on_applied, log.on_lost = self._applied, self._lost
        client.before_request = self._before_request
        client.session.on_connected.append(self._end_leases)
        client.session.on_lost.append(self._lose_session)
        files.on_recall = self._recall
        files.before_commit_all = self._send_all

    def watch(
        self,
        on_change: Callable[[int], object],
        on_lost: Callable[[int], object],
        on_listed: Callable[[list[Entry], float], object],
    ) -> None:
        """Tells a cache above of each inode that the log changes, of each lost change, and of
        attributes that came with a lease which does not cover them."""
        self._view.on_change, self._on_lost, self._leases.on_listed = on_change, on_lost, on_listed

    def attr(self, ino: int) -> Attr | None:
        """The inode's attributes, if they are known here."""
        attr = self._view.attr(ino)
        return attr if attr and (self._is_live() or ino in self._open_files.unnamed) else None

    def current(self, attr: Attr) -> Attr:
        """Attributes from the master, brought up to date with this client's unsent changes.

        A lookup in a folder's parent does not wait for the folder's own changes. The master has
        yet to end the lease that they were made under, so nobody else has changed the folder.
        """
        ino = attr.ino
        if known := self.attr(ino):
            return known
        if not stat.S_ISDIR(attr.mode):
            return self._files.current(attr)
        folder = self._view.folders.get(ino) or self._log.released_folder(ino)
        return folder.attr if folder and self._log.last_touching([ino]) else attr

    def lookup(self, caller: Caller, parent: int, name: bytes) -> Attr | None:
        """What the name leads to, or ABSENT. None if only the master can say."""
        if len(name) > MAX_NAME or not (folder := self._searchable(caller, parent)):
            return None
        node = folder.names.get(name)
        if node:
            return self._view.attr(node.attr.ino)
        return None if is_hidden_name(parent, name) else ABSENT

    def ino_of(self, caller: Caller, parent: int, name: bytes) -> int:
        """The inode that a name in a leased folder leads to, or else 0."""
        folder = self._searchable(caller, parent)
        return node.attr.ino if folder and (node := folder.names.get(name)) else 0

    def listing(self, caller: Caller, ino: int) -> tuple[int, list[bytes]] | None:
        """The folder's parent and its names, if their attributes are mostly known here too."""
        folder = self._leases.usable(ino, caller)
        if not (folder and folder.terms.write_back):
            return None
        if not folder.terms.rights.may(folder.attr, os.R_OK | os.X_OK):
            return None
        folder.used = trio.current_time()
        return folder.parent, list(reversed(folder.names))

    def known_entries(
        self, caller: Caller, ino: int, names: list[bytes], first_cookie: int
    ) -> list[Entry]:
        """Looks the names up in turn, and stops at the first that is gone or not known here."""
        entries: list[Entry] = []
        if folder := self._searchable(caller, ino):
            for cookie, name in enumerate(names, first_cookie):
                node = folder.names.get(name)
                if not (attr := node and self._view.attr(node.attr.ino)):
                    break
                entries.append(Entry(name, cookie, attr))
        return entries

    def target(self, ino: int) -> bytes | None:
        """A symlink's target, if it is known here."""
        node = self._view.nodes.get(ino)
        return bytes(node.content) if node and node.content else None

    async def create(self, request: Create) -> LoggedFile | None:
        """Returns None if the file must be made by the master."""
        caller, name = request.caller, request.name
        folder = await self._folder_for_new(caller, request.parent, name)
        if not folder or self._open_files.is_crowded():
            self._leases.end_for_request(request.parent)
            return None
        mode = stat.S_IFREG | request.mode & 0o7777
        node, change = self._names.add_node(folder, name, self._take_ino(), mode, request.umask)
        reopen = Open(folder.terms.caller, change.ino, request.read, request.write)
        if folder.terms.write_back:
            self._log.add(change, True, request.parent, change.ino)
            file = self._open_files.attach(node, reopen)
        else:
            file = self._open_files.attach_unnamed(node, reopen, change)
        # A file and its index go to the same slaves, so the master must place them.
        partner = name[: -len(INDEX_SUFFIX)] if name.endswith(INDEX_SUFFIX) else name + INDEX_SUFFIX
        if partner in folder.names or name.endswith(INDEX_SUFFIX):
            self._open_files.hand_over(node)
        return file

    async def open(self, request: Open) -> LoggedFile | None:
        """Returns None if the file must be opened by the master."""
        ino = request.ino
        if request.write or request.truncate:
            await self._prepare(request.caller, ino, names=False, below=False)
        node = self._view.nodes.get(ino)
        is_usable = node and self._leases.usable(node.folders[0].attr.ino, request.caller)
        if node and is_usable and self._open_files.may_open(node, request):
            truncation = SetAttr(request.caller, ino, size=0)
            if not request.truncate or self._names.set_attr(truncation, is_writer=True):
                return self._open_files.attach(node, replace(request, truncate=False))
        await self._await_handles(ino)
        return None

    async def make_node(self, request: MakeNode) -> Attr:
        name = request.name
        if folder := await self._folder_for_new(request.caller, request.parent, name):
            mode = request.mode if stat.S_IFMT(request.mode) else stat.S_IFREG | request.mode
            ino = self._take_ino()
            if logged := self._names.make(folder, name, ino, mode, request.umask, request.target):
                return await self._finish(logged)
        self._leases.end_for_request(request.parent)
        attr = await self._client.call(request)
        if stat.S_ISDIR(attr.mode):
            self._leases.expect_names(attr.ino)
        return attr

    async def link(self, request: Link) -> Attr:
        if self._files.awaits_name(request.ino):  # so that the name never shows a part of it
            await self._files.commit(request.ino, whole=True)
        await self._prepare(request.caller, request.parent, names=False, below=False)
        if logged := self._names.link(request):
            return await self._finish(logged)
        self._leases.end_for_request(request.parent)
        return await self._client.call(request)

    async def remove(self, request: Remove) -> None:
        # A removal needs no lookup of a missing name, so a write-through lease would save nothing.
        await self._prepare(request.caller, request.parent, names=False, below=True)
        if request.folder:
            await self._lease_subfolder(request.caller, request.parent, request.name)
        if logged := self._names.remove(request):
            await self._finish(logged)
        else:
            self._leases.end_for_request(request.parent)
            await self._client.call(request)

    async def rename(self, request: Rename) -> None:
        await self._prepare(request.caller, request.parent, names=True, below=True)
        if self._losses.may_refuse:
            self._losses.check_change(request.new_parent)
        if request.new_parent != request.parent and request.parent in self._view.folders:
            self._leases.expect_names(request.new_parent)
            await self._prepare(request.caller, request.new_parent, names=True, below=False)
        if logged := self._names.rename(request):
            await self._finish(logged)
        else:
            self._leases.end_for_request(request.parent)
            self._leases.end_for_request(request.new_parent)
            await self._client.call(request)

    async def set_attr(self, request: SetAttr, *, is_writer: bool) -> Attr | None:
        """Returns None if the change must be made by the master. `is_writer` says that the calling
        process has the file open for writing."""
        if not self._files.is_open(request.ino):
            await self._prepare(request.caller, request.ino, names=False, below=True)
        if logged := self._names.set_attr(request, is_writer):
            return await self._finish(logged)
        self._leases.end_for_request(request.ino)
        await self._await_handles(request.ino)
        return None

    async def commit(self, ino: int, *, whole: bool) -> None:
        """Commits a file's buffered writes. With `whole`, it raises if any were lost."""
        if ino in self._open_files.unnamed:
            self._open_files.hand_over(self._view.nodes[ino], with_content=True)
        if ino in self._open_files.awaiting_handles and (batch := self._log.last_touching([ino])):
            await (self._log.commit if whole else self._log.wait)(batch)
        await self._files.commit(ino, whole=whole)

    async def sync(self, ino: int) -> None:
        """For an `fsync` of any file or folder. Returns when every change whose call has returned
        is durable. It raises once for a loss, and once more for each inode that was part of it."""
        if ino in self._open_files.unnamed:
            self._open_files.hand_over(self._view.nodes[ino], with_content=True)
        self._open_files.name_files(ino)
        if batch := self._log.last_touching([ino], write_back=True):
            await self._log.wait(batch)
        self._losses.check_sync(ino)

    async def close(self) -> None:
        """Sends everything, and gives the leases back. Later changes go as single requests."""
        self._leases.is_stopped = True
        self._leases.end_all()
        with contextlib.suppress(SectorError):
            await self._log.wait(self._log.last())
        if self._log.last():
            self._log.lose(SectorError(errno.EIO, "the mount has stopped"))

    def _searchable(self, caller: Caller, ino: int) -> FolderView | None:
        folder = self._leases.usable(ino, caller)
        if folder and (folder.terms.path_checked or folder.terms.rights.may(folder.attr, os.X_OK)):
            return folder
        return None

    async def _prepare(self, caller: Caller, ino: int, *, names: bool, below: bool) -> None:
        if not self._view.covers(ino):
            await self._leases.ask(caller, ino, names=names, below=below)
        await self._log.wait_for_room()
        if self._losses.may_refuse:
            self._losses.check_change(ino)

    async def _folder_for_new(self, caller: Caller, parent: int, name: bytes) -> FolderView | None:
        """If it returns a folder, there is an inode number to take."""
        await self._prepare(caller, parent, names=True, below=False)
        while not self._inos and parent in self._view.folders:
            await self._start_taking_inos().wait()
            if not self._inos:
                return None
        return self._names.folder_for_new(caller, parent, name)

    async def _lease_subfolder(self, caller: Caller, parent: int, name: bytes) -> None:
        """Only its own lease shows whether a folder is empty."""
        folder = self._view.folders.get(parent)
        if folder and (node := folder.names.get(name)) and stat.S_ISDIR(node.attr.mode):
            self._leases.expect_names(node.attr.ino)
            await self._leases.ask(caller, node.attr.ino, names=True, below=False)

    async def _await_handles(self, ino: int) -> None:
        """Hands the file's openings over, so that `Files` knows of all that they have written."""
        if self._open_files.is_open(ino):
            self._open_files.hand_over(self._view.nodes[ino])
        if ino in self._open_files.awaiting_handles:
            await self._log.wait(self._log.last_touching([ino]))

    async def _finish(self, logged: ViewChange) -> Attr:
        if logged.awaited:
            await self._log.commit(logged.awaited)
        return logged.attr

    def _take_ino(self) -> int:
        if len(self._inos) == INODES_IN_A_RANGE // 4:
            self._start_taking_inos()
        return self._inos.popleft()

    def _start_taking_inos(self) -> trio.Event:
        async def take(taken: trio.Event) -> None:
            session = self._client.session.welcome
            with contextlib.suppress(SectorError):  # the single request will report it
                first = await self._client.call(TakeInodeRange())
                if session is self._client.session.welcome:
                    self._inos.extend(range(first, first + INODES_IN_A_RANGE))
            self._taking_inos = None
            taken.set()

        if self._taking_inos is None:
            self._taking_inos = trio.Event()
            self._nursery.start_soon(take, self._taking_inos)
        return self._taking_inos

    async def _before_request(self, request: Request[Any]) -> None:
        """A single change waits for all the calls that have returned, which keeps their order."""
        if isinstance(request, SetXattr) and request.name == DURABILITY_XATTR:
            self._leases.expect_write_back()
        is_about_files = hasattr(request, "caller") or hasattr(request, "handle")
        if not is_about_files or isinstance(request, Close):
            return
        if isinstance(request, Open | Create | OpenMany) and self._open_files.is_crowded():
            self._open_files.hand_over_all()  # while the master still has handles for them
        ino = inode_of(request)
        is_change = isinstance(request, Mutation) and not isinstance(request, LeaseFolders)
        if isinstance(request, Open) and not (request.write or request.truncate):
            is_change = False
        leaves_view = is_change or isinstance(request, Open)
        while True:
            if (node := self._view.nodes.get(ino)) and leaves_view:
                self._open_files.hand_over(node)
            await self._log.wait_without_deadline(self._noticed_by(request, ino, is_change))
            if not (leaves_view and ino in self._view.nodes):  # a grant may have come meanwhile
                break
        if self._losses.may_refuse and is_change and not self._goes_on_with_file(request):
            self._losses.check_change(*_inodes_of(request))  # it may have waited through the loss
        if leaves_view:
            self._leases.note_request(ino)

    def _goes_on_with_file(self, request: Request[Any]) -> bool:
        """Whether it serves a file that is already open, which reports a loss by itself."""
        is_reopening = isinstance(request, Open) and self._files.is_open(request.ino)
        return is_reopening or not hasattr(request, "caller")

    def _noticed_by(self, request: Request[Any], ino: int, is_change: bool) -> LogBatch | None:
        """The newest batch that the request must wait for. It logs the unnamed files that the
        request could miss."""
        inos = _inodes_of(request)
        match request:
            case Lookup():
                folder = self._view.folders.get(request.parent)
                if folder and (node := folder.names.get(request.name)):
                    inos.append(node.attr.ino)
            case OpenMany():
                inos = request.inos
            case ListFolder() | ListFolders():
                self._open_files.name_files(ino)
                if ino in self._view.folders:
                    return self._log.last()
        for each in inos:
            if each in self._open_files.unnamed:
                self._open_files.hand_over(self._view.nodes[each])
        return self._log.last_touching(set(inos) - {0}, write_back=is_change)

    async def _send_all(self, seconds: float | None = None) -> None:
        self._open_files.name_files()
        await self._log.wait(self._log.last(), seconds)

    def _recall(self, request: RecallLease) -> bool:
        """Returns whether the recall has been dealt with. The master repeats one that comes before
        the file's handle."""
        if request.folder:
            self._leases.recall(request.ino, request.fence)
        return request.folder or request.ino in self._open_files.awaiting_handles

    def _applied(self, batch: LogBatch) -> None:
        """What the master said of these inodes before it had the batch is out of date."""
        for ino in batch.touched:
            self._view.on_change(ino)
        if batch.is_near_quota:
            self._leases.end_all()

    def _lost(self, batches: list[LogBatch], error: SectorError) -> None:
        """The view rests on the lost changes, so all of it goes."""
        changes = [change for batch in batches for change in batch.changes]
        has_changes = not all(isinstance(each, LoggedRelease | LoggedOpen) for each in changes)
        changed = {ino for batch in batches for ino in batch.touched if ino and has_changes}
        for unnamed in self._open_files.unnamed.values():
            changed |= {unnamed.make.ino, unnamed.make.parent}
        self._open_files.lose(changed, error)
        if any(batch.write_back for batch in batches):
            released = [folder for batch in batches for folder in batch.released.values()]
            folders = [*self._view.folders.values(), *released]
            affected = [folder for folder in folders if folder.attr.ino in changed]
            beside = [node.attr.ino for folder in affected for node in folder.names.values()]
            self._losses.note_returned([*changed, *beside], error)
        if has_changes or self._view.folders:
            for change in changes:
                if isinstance(change, LoggedRelease):
                    self._leases.release(change.ino, change.fence)
        self._leases.end_all()
        for ino in changed:
            self._losses.note_changed(ino, error)
            self._on_lost(ino)

    async def _end_leases(self, _: Connection) -> None:
        """No recall arrives while there is no connection."""
        self._leases.end_all()
        self._spaces.forget()
        if batch := self._log.last():
            self._log.hurry(batch)

    def _lose_session(self) -> None:
        self._inos.clear()
        self._log.lose(Fenced("the session with the master ended"))


def _inodes_of(request: Request[Any]) -> list[int]:
    """The inode and the folders that the request names. Those that it lacks are 0."""
    return [inode_of(request), getattr(request, "parent", 0), getattr(request, "new_parent", 0)]
