"""Opening, writing and handing over files whose state the view knows.

In an `fsync` folder, every write goes into the log at once. In a `close` folder, only a new file is
served here. It is *unnamed* at first: it stays out of the log, so that its name, its bytes and its
attributes can all go in the one batch that its `close` waits for.
"""

import errno
import functools
import itertools
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass

import trio

from sectorfs.auth.permissions import SET_IDS
from sectorfs.client.changes.log import ChangeLog, LogBatch
from sectorfs.client.changes.logged_file import LoggedFile
from sectorfs.client.changes.space import BundleSpaces
from sectorfs.client.changes.view import FolderView, LeasedView, NodeView
from sectorfs.client.files.file import File, evicted_while_open
from sectorfs.client.files.files import Files
from sectorfs.client.files.writer import FirstWrite
from sectorfs.errors import SectorError
from sectorfs.protocol.changes import LoggedMake, LoggedOpen, LoggedSetAttr
from sectorfs.protocol.files import Open, Opened
from sectorfs.protocol.sessions import FIRST_LOGGED_HANDLE, MAX_HANDLES

MOST_WRITTEN = 1 << 20  # through one opening; a larger file is worth extents of its own
MOST_KEPT = 24 << 20  # of content that has been logged, and stays here to be read
MOST_OPEN = MAX_HANDLES // 2  # the rest is a margin for the opens that are on their way
MOST_UNNAMED = 1024
UNNAMED_SECONDS = 0.4  # so that, with the log's own delay, its commit starts within half a second


@dataclass(slots=True)
class _UnnamedFile:
    make: LoggedMake
    due: float
    written: int = 0  # the time of its latest write


class LoggedOpenFiles:
    """Keeps the `LoggedFile`s, and the content of the files that were written through them."""

    def __init__(
        self,
        files: Files,
        view: LeasedView,
        log: ChangeLog,
        spaces: BundleSpaces,
        is_live: Callable[[], bool],
    ) -> None:
        """`is_live` says whether the leases may be used."""
        self.unnamed: dict[int, _UnnamedFile] = {}  # oldest first
        self.awaiting_handles: dict[int, int] = {}  # how many openings of each inode do
        self._files = files
        self._budget = files.budget
        self._view = view
        self._log = log
        self._spaces = spaces
        self._is_live = is_live
        self._openings: dict[int, list[LoggedFile]] = {}  # of known nodes
        self._without_handles = 0  # those openings, and the ones that await their handles
        self._kept: dict[int, int] = {}  # the size of each node's content, oldest first
        self._kept_bytes = 0
        self._numbers = itertools.count(FIRST_LOGGED_HANDLE)

    def is_open(self, ino: int) -> bool:
        return ino in self._openings

    def is_in_use(self, ino: int) -> bool:
        """Whether the file is open at the master, or about to be."""
        return ino in self.awaiting_handles or self._files.is_open(ino)

    def is_crowded(self) -> bool:
        """Whether the session nears the master's limit on handles. A batch that asked for one too
        many would be refused, and lost whole. Too many unnamed files would not fit in a quota's
        margin."""
        if len(self.unnamed) >= MOST_UNNAMED:
            return True
        return len(self._files.client.session.handles) + self._without_handles >= MOST_OPEN

    def attach(self, node: NodeView, request: Open) -> LoggedFile:
        file = LoggedFile(self, node, request)
        self._without_handles += 1
        self._openings.setdefault(file.ino, []).append(file)
        return file

    def attach_unnamed(self, node: NodeView, request: Open, make: LoggedMake) -> LoggedFile:
        self.unnamed[make.ino] = _UnnamedFile(make, trio.current_time() + UNNAMED_SECONDS)
        file = self.attach(node, request)
        file.is_unnamed = True
        return file

    def detach(self, file: LoggedFile) -> None:
        self._openings[file.ino].remove(file)
        self._without_handles -= 1
        if not self._openings[file.ino]:
            del self._openings[file.ino]

    def may_open(self, node: NodeView, request: Open) -> bool:
        attr, writes = node.attr, request.write or request.truncate
        if not stat.S_ISREG(attr.mode) or request.execute or attr.ino in self.unnamed:
            return False
        if self.is_in_use(attr.ino) or (node.content is None and not writes) or self.is_crowded():
            return False
        want = os.R_OK * request.read | os.W_OK * writes
        loses_privileges = writes and (attr.mode & SET_IDS or attr.capability)
        return node.folders[0].terms.rights.may(attr, want) and not loses_privileges

    def can_read(self, file: LoggedFile) -> bool:
        return file.node.is_known and (file.is_unnamed or self._is_live())

    async def write(self, file: LoggedFile, position: int | None, data: bytes) -> bool:
        """Returns False, and does nothing, if the write must go the ordinary way."""
        node, size = file.node, len(data)
        if not node.is_known or not size or file.written + size > MOST_WRITTEN:
            return False
        folder = node.folders[0]
        if not file.is_unnamed and not await self._make_room(folder, size):
            return False
        attr = node.attr
        position = attr.size if position is None else position
        # A file with holes is left to the master, which alone can say what a write allocates.
        is_plain = position <= attr.size == attr.allocated and not attr.mode & SET_IDS
        if file.is_unnamed:
            if not (is_plain and node.is_known and self._overwrite(node, position, data)):
                return False
            now = self.unnamed[attr.ino].written = self._view.now()
            version = attr.version
        elif is_plain and node.is_known and self._is_live() and not self.is_in_use(attr.ino):
            if not self._overwrite(node, position, data):
                self.drop_content(node)
            now, batch = self._view.now(), self._log.batch()
            batch.write_back, folder.used = True, trio.current_time()
            batch.touched.add(folder.attr.ino)  # so that its fsync hears of a loss
            is_new = self._log.add_write(batch, folder.space, now, attr.ino, position, data)
            version = attr.version + is_new
        else:
            self._budget.release(size)
            return False
        file.written += size
        end = max(attr.size, position + size)
        self._view.update(node, size=end, allocated=end, mtime=now, ctime=now, version=version)
        return True

    def truncated(self, node: NodeView, size: int) -> None:
        """Cuts the content, for a truncation that the caller logs."""
        content = node.content
        self.drop_content(node)
        if content is not None or not size:
            node.content = b""
            if content and size and not self._overwrite(node, 0, bytes(content[:size])):
                node.content = None

    def drop_content(self, node: NodeView) -> None:
        node.content = None
        if size := self._kept.pop(node.attr.ino, 0):
            self._kept_bytes -= size
            self._budget.release(size)

    def hand_over(self, node: NodeView, *, with_content: bool = False) -> None:
        """Leaves the inode's state to the master from now on, and gets its openings their handles.

        An unnamed file's bytes go to its ordinary writer, so that its name need not wait for the
        slaves. `with_content` is for a call that waits for both, and puts them in the bundle.
        """
        if not node.is_known:
            return
        ino, first = node.attr.ino, None
        for file in self._openings.pop(ino, ()):
            batch = file.handover = self._log.batch()
            if unnamed := self.unnamed.get(ino):
                content = bytes(node.content or b"")
                first = FirstWrite(content, node.attr.mtime, unnamed.due) if content else None
                self._log_unnamed(batch, node, content if with_content else b"")
            self.awaiting_handles[ino] = self.awaiting_handles.get(ino, 0) + 1
            # The lease keeps others out of an append that the kernel has cut into several writes.
            is_complete = with_content and file.goes_on is None
            rights = file.request.read, file.writable
            change = LoggedOpen(ino, next(self._numbers), *rights, is_complete)
            taker = functools.partial(self._take_handle, file, first, with_content)
            self._log.add_open(batch, change, taker)
            self._log.hurry(batch)
        self.drop_content(node)
        self._view.forget(node)

    def hand_over_all(self) -> None:
        for ino in list(self._openings):
            self.hand_over(self._view.nodes[ino])

    def name_files(self, folder: int | None = None) -> None:
        """Logs the unnamed files in one folder, or in all."""
        for ino, unnamed in list(self.unnamed.items()):
            if folder in (None, unnamed.make.parent):
                self.hand_over(self._view.nodes[ino])

    def name_due_files(self) -> None:
        now = trio.current_time()
        for ino in [ino for ino, unnamed in self.unnamed.items() if unnamed.due <= now]:
            self.hand_over(self._view.nodes[ino])

    async def open_at_master(self, file: LoggedFile, *, with_content: bool) -> File:
        self.hand_over(file.node, with_content=with_content)
        await self._log.wait(file.handover)
        if file.file:
            return file.file
        if file.loss and file.is_unnamed:
            raise file.loss.with_traceback(None)
        if file.is_evicted:
            raise evicted_while_open()
        # The log was lost. If the file is older than that, it can be opened again.
        async with file.reopening:
            try:
                file.file = file.file or await self._files.open(file.request)
            except SectorError as error:
                raise SectorError(errno.EIO, f"an open file was lost: {error}") from error
        file.file.before_change = file.before_change
        return file.file

    def lose(self, changed: set[int], error: SectorError) -> None:
        """Forgets every node, since the log is lost with its changes to these inodes."""
        for node in list(self._view.nodes.values()):
            ino = node.attr.ino
            for file in self._openings.pop(ino, ()):
                self._without_handles -= 1
                file.loss = error if ino in changed or file.is_unnamed else None
                self._note_eviction(file)
                self._files.on_stale(ino)
            self.drop_content(node)
            self._view.forget(node)
        self.unnamed.clear()

    def _note_eviction(self, file: LoggedFile) -> None:
        file.is_evicted = file.writable and self._files.client.session.is_evicted

    async def _make_room(self, folder: FolderView, size: int) -> bool:
        """Finds room in the log, in the cluster and in the memory budget, which it charges."""
        await self._log.wait_for_room()
        if not folder.space.has_room(size):
            if folder.space.unstored:
                await self._log.wait(self._log.last())
            if not folder.space.has_room(size):
                await self._spaces.reserve(folder.space)
        await self._budget.reserve(size)
        if not folder.space.has_room(size):
            self._budget.release(size)
            return False
        return True

    def _overwrite(self, node: NodeView, position: int, data: bytes) -> bool:
        """Changes the kept content. Returns False if there is none, or no memory for it."""
        if (content := node.content) is None:
            return False
        ino, more = node.attr.ino, max(0, position + len(data) - len(content))
        while self._kept_bytes + more > MOST_KEPT:
            oldest = next((i for i in self._kept if i != ino and i not in self.unnamed), None)
            if oldest is None:
                return False
            self.drop_content(self._view.nodes[oldest])
        if not self._budget.reserve_if_plentiful(more):
            return False
        self._kept[ino] = self._kept.get(ino, 0) + more
        self._kept_bytes += more
        if not content:
            node.content = data
        else:
            node.content = content if isinstance(content, bytearray) else bytearray(content)
            node.content[position : position + len(data)] = data
        return True

    def _log_unnamed(self, batch: LogBatch, node: NodeView, data: bytes) -> None:
        attr, folder, unnamed = node.attr, node.folders[0], self.unnamed.pop(node.attr.ino)
        batch.changes.append(unnamed.make)
        batch.touched.add(folder.attr.ino)
        if data:
            self._budget.charge(len(data))
            self._log.add_write(batch, folder.space, unnamed.written, attr.ino, 0, data)
        written = unnamed.written or unnamed.make.time
        if (attr.mode, attr.atime, attr.mtime, attr.ctime) != (
            unnamed.make.mode,
            unnamed.make.time,
            written,
            written,
        ):
            mode = stat.S_IMODE(attr.mode)
            change = LoggedSetAttr(attr.ctime, attr.ino, mode, atime=attr.atime, mtime=attr.mtime)
            batch.changes.append(change)

    def _take_handle(
        self, file: LoggedFile, first: FirstWrite | None, was_bundled: bool, opened: Opened | None
    ) -> None:
        assert file.handover
        self._without_handles -= 1
        self.awaiting_handles[file.ino] -= 1
        if not self.awaiting_handles[file.ino]:
            del self.awaiting_handles[file.ino]
        if opened is None:
            file.loss = file.handover.error if file.written or file.is_unnamed else None
            self._note_eviction(file)
            return
        file.file = self._files.adopt(file.request, opened)
        file.file.before_change = file.before_change
        is_stored = was_bundled and not file.handover.writes_left_out
        if file.writable:
            file.file.take_over(None if is_stored else first, file.goes_on)
