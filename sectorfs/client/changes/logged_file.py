"""A file that a client has opened by itself, under the lease of its folder."""

import errno
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from sectorfs.client.changes.log import LogBatch
from sectorfs.client.changes.view import NodeView
from sectorfs.client.files.file import File
from sectorfs.client.files.layout_cache import Data
from sectorfs.client.files.writer import AppendContinues
from sectorfs.errors import SectorError
from sectorfs.protocol.files import Open
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller


class LoggedFileOwner(Protocol):
    """What a `LoggedFile` needs of `open_files.LoggedOpenFiles`."""

    def can_read(self, file: "LoggedFile") -> bool: ...

    async def write(self, file: "LoggedFile", position: int | None, data: bytes) -> bool: ...

    def hand_over(self, node: NodeView, *, with_content: bool = False) -> None: ...

    async def open_at_master(self, file: "LoggedFile", *, with_content: bool) -> File: ...

    def detach(self, file: "LoggedFile") -> None: ...


class LoggedFile:
    """One opening of a file, with the methods of `File` that the log can serve.

    The master knows nothing of it at first. When it needs more than the log can do, or the lease
    ends, it is *handed over*: the log has the master give it a handle, and from then on it passes
    every call on to an ordinary `File`.
    """

    is_evicted = False  # it was open for writing then, so it is not opened again

    def __init__(self, owner: LoggedFileOwner, node: NodeView, request: Open) -> None:
        self.ino = node.attr.ino
        self.writable = request.write
        self.node = node
        self.request = request
        self.written = 0  # bytes
        self.goes_on: AppendContinues | None = None  # given with the latest write
        self.is_unnamed = False  # a new file in a `close` folder, which is not yet in the log
        self.handover: LogBatch | None = None  # the batch that brings its handle
        self.file: File | None = None
        self.loss: SectorError | None = None  # until a write or a sync has reported it
        self.reopening = trio.Lock()
        self._owner = owner
        self._before_change: Callable[[], Awaitable[None]] | None = None

    @property
    def attr(self) -> Attr:
        return self.file.attr if self.file else self.node.attr

    @property
    def size(self) -> int:
        return self.file.size if self.file else self.node.attr.size

    @property
    def opener(self) -> Caller:
        return self.request.caller

    @property
    def writes_back(self) -> bool:
        """Whether its writes go into the log, and its `close` waits for nothing."""
        return self.node.is_known and not self.is_unnamed

    @property
    def before_change(self) -> Callable[[], Awaitable[None]] | None:
        return self._before_change

    @before_change.setter
    def before_change(self, check: Callable[[], Awaitable[None]] | None) -> None:
        self._before_change = check
        if self.file:
            self.file.before_change = check

    async def at_master(self) -> File:
        """Hands the file over, if that has yet to happen."""
        return self.file or await self._owner.open_at_master(self, with_content=False)

    async def read(self, position: int, size: int) -> Data:
        if self._owner.can_read(self) and self.node.content is not None:
            return self.node.content[position : position + size]
        return await (await self.at_master()).read(position, size)

    async def write(
        self, position: int | None, data: bytes, *, goes_on: AppendContinues | None = None
    ) -> None:
        if not self.writable:
            raise SectorError(errno.EBADF, "the file is not open for writing")
        if self.node.is_known:
            if self._before_change:
                await self._before_change()
            if await self._owner.write(self, position, data):
                self.goes_on = goes_on
                return
        self._report_loss()
        await (await self.at_master()).write(position, data, goes_on=goes_on)

    async def flush(self) -> None:
        """Returns when what was written is as safe as the folder's durability promises."""
        if self.is_unnamed and not self.file and not self.loss:
            await self._owner.open_at_master(self, with_content=True)
        if self.loss and (self.writable or self.is_unnamed):
            raise self.loss.with_traceback(None)
        if self.file:
            await self.file.flush()

    async def sync(self) -> None:
        """The caller has committed the log, and so has handed an unnamed file over."""
        self._report_loss()
        if self.file:
            await self.file.sync()

    async def unlock(self, owner: int) -> None:
        if self.file:
            await self.file.unlock(owner)

    def close_at_once(self) -> bool:
        """Closes the file, unless that takes `close`."""
        if self.writes_back:
            self._owner.detach(self)
            return True
        if self.file:
            self.file.closing = True
            return self.file.close_at_once()
        return False

    async def close(self, *, patient: bool = False) -> None:
        if self.close_at_once():
            return
        if self.node.is_known:
            self._owner.hand_over(self.node, with_content=True)
        if self.handover:  # with no deadline, or the handle that it brings would never be closed
            await self.handover.ended.wait()
        if self.file:
            await self.file.close(patient=patient)

    def _report_loss(self) -> None:
        if loss := self.loss:
            self.loss, self.is_unnamed = None, False
            raise loss.with_traceback(None)
