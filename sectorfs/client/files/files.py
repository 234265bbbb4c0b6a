"""A client's open files.

async with open_files(config) as files:
    async with await files.open(Create(caller, folder, b"name", 0o644)) as file:
        await file.write(0, b"content")
"""

import contextlib
import errno
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import trio
from msgspec.structs import replace

from sectorfs.base.config import ClientConfig
from sectorfs.base.tasks import open_background
from sectorfs.client.files.budget import MemoryBudget
from sectorfs.client.files.file import File, SharedFile
from sectorfs.client.files.layout_cache import LayoutCache
from sectorfs.client.files.prefetch import FilePrefetcher
from sectorfs.client.files.readahead import ReadAhead
from sectorfs.client.files.writer import FileWriter
from sectorfs.client.session.client import Client, open_client
from sectorfs.errors import SectorError
from sectorfs.protocol.clients import FileUse
from sectorfs.protocol.files import Create, Open, Opened, RecallLease, ReleaseLease
from sectorfs.protocol.namespace import LINKABLE, Attr, SetAttr
from sectorfs.wire.rpc import Connection, Routes

MEMORY = 192 << 20
_CLOSE_CANCELLED = SectorError(errno.EINTR, "closing the file was cancelled")


class Files:
    """Opens files, and passes the master's recalls and invalidations on to the open ones."""

    def __init__(self, client: Client, nursery: trio.Nursery, memory: int = MEMORY) -> None:
        self.client = client
        self.budget = MemoryBudget(memory)
        self.prefetcher = FilePrefetcher(client, self.budget, nursery)
        # These are for a change log above. The first returns whether it has dealt with the recall.
        self.on_recall: Callable[[RecallLease], bool] = lambda request: False
        self.before_commit_all: Callable[[float | None], Awaitable[None]] | None = None
        # These tell a cache above this one about an inode, by its number.
        self.on_commit: Callable[[int], object] = lambda ino: None  # its attributes have changed
        self.on_stale: Callable[[int], object] = lambda ino: None  # so may have its content
        self._nursery = nursery
        self._shared: dict[int, SharedFile] = {}
        self._invalidations = 0
        client.use.list_open = self._list_open
        client.session.on_lost.append(self._lose_session)
        client.session.on_connected.append(self._invalidate_all)

    async def open(self, request: Open | Create) -> File:
        if isinstance(request, Open) and request.truncate:
            async with self._drained(request.ino):
                return await self._open(request)
        return await self._open(request)

    def adopt(self, request: Open, opened: Opened) -> File:
        """Opens a file with what `prefetcher` or a log got for it, which must still be current."""
        return self._register(request, opened, self._invalidations)

    async def set_attr(self, request: SetAttr) -> Attr:
        """Commits what is buffered first, so that it cannot undo the change later."""
        async with self._drained(request.ino):
            attr = await self.client.call(request)
            return self.current(attr, ours=request.size is not None)

    def is_open(self, ino: int) -> bool:
        return ino in self._shared

    def awaits_name(self, ino: int) -> bool:
        """Whether it was made here without a name, and may be given one."""
        return ino in self._shared and bool(self._shared[ino].cache.attr.flags & LINKABLE)

    def holds_locks(self) -> bool:
        return any(shared.lockers for shared in self._shared.values())

    def with_lost_locks(self) -> set[int]:
        """The inodes that are still open through a file whose locks have ended with a session."""
        shared = self._shared.items()
        return {ino for ino, each in shared if any(file.lost_locks for file in each.files)}

    def is_being_written(self, ino: int) -> bool:
        """Whether a write is held up, perhaps for another client's lease."""
        return ino in self._shared and self._shared[ino].writer.is_writing

    def current(self, attr: Attr, *, ours: bool = False) -> Attr:
        """Attributes from the master, brought up to date with what was written here."""
        shared = self._shared.get(attr.ino)
        if shared is None:
            return attr
        shared.cache.observe(attr, ours=ours)
        return shared.writer.overlay(shared.cache.attr)

    def invalidate(self, inos: Iterable[int]) -> None:
        """Drops the cached layouts of files that another client has changed."""
        self._invalidations += 1
        for ino in inos:
            if shared := self._shared.get(ino):
                shared.cache.invalidate()

    def forget_layouts(self, inos: Iterable[int]) -> None:
        """For files whose bytes have moved, and are the same. What was read of them still holds."""
        for ino in inos:
            self._invalidations += 1
            if shared := self._shared.get(ino):
                shared.cache.forget()

    def recall(self, request: RecallLease) -> None:
        if self.on_recall(request):
            return
        if shared := self._shared.get(request.ino):
            shared.writer.recall(request.fence)
        else:  # its close is on its way, or a master that has restarted never heard of that
            self.client.closes.send_soon()
            self._nursery.start_soon(self._release_if_closed, request)

    async def commit(self, ino: int, *, whole: bool) -> None:
        """Commits a file's writes. With `whole`, it raises any loss that is not yet reported."""
        if shared := self._shared.get(ino):
            await shared.writer.flush()
            for file in list(shared.files) if whole else ():
                await file.flush()

    async def commit_all(self, seconds: float | None = None) -> None:
        """`seconds` takes the place of the configured deadline, for the change log."""
        if self.before_commit_all:
            await self.before_commit_all(seconds)
        async with trio.open_nursery() as nursery:
            for shared in self._shared.values():
                if shared.writer.buffered_end:
                    nursery.start_soon(shared.writer.flush)

    async def settle(self) -> None:
        """Commits all that is buffered, and lets the files that are closing finish."""
        await self.commit_all()
        while any(file.closing for shared in self._shared.values() for file in shared.files):
            await trio.sleep(0.01)
        await self.client.closes.send()

    async def _release_if_closed(self, recall: RecallLease) -> None:
        with contextlib.suppress(SectorError):  # the master will ask again
            await self.client.call(ReleaseLease(recall.ino, recall.fence, if_closed=True))

    async def _open(self, request: Open | Create) -> File:
        invalidations = self._invalidations
        return self._register(request, await self.client.call(request), invalidations)

    def _drained(self, ino: int) -> contextlib.AbstractAsyncContextManager[None]:
        shared = self._shared.get(ino)
        return shared.writer.drained() if shared else contextlib.nullcontext()

    def _register(self, request: Open | Create, opened: Opened, invalidations: int) -> File:
        ino = opened.attr.ino
        shared = self._shared.get(ino) or self._share(opened.attr)
        if opened.lease:
            shared.writer.adopt(opened.lease)
        shared.cache.observe(opened.attr)
        if opened.layout and invalidations == self._invalidations:
            shared.cache.keep(opened.attr, opened.layout)
        if isinstance(request, Open):
            reopen = replace(request, truncate=False) if request.truncate else request
        else:
            reopen = Open(request.caller, ino, request.read, request.write)
        read_ahead = ReadAhead(shared.cache, self.budget, self._nursery)
        file = File(
            self.client, shared, opened.handle, reopen, read_ahead, self._remove, self.commit_all
        )
        shared.files.add(file)
        return file

    def _share(self, attr: Attr) -> SharedFile:
        stale = functools.partial(self.on_stale, attr.ino)
        cache = LayoutCache(self.client, self.prefetcher.contents, attr, stale)
        writer = FileWriter(
            self.client,
            cache,
            self.budget,
            self._nursery,
            on_commit=functools.partial(self.on_commit, attr.ino),
            on_loss=stale,
        )
        shared = self._shared[attr.ino] = SharedFile(cache, writer)
        return shared

    def _remove(self, file: File) -> None:
        shared = self._shared[file.ino]
        shared.files.remove(file)
        if not shared.files:
            shared.writer.discard_writes(_CLOSE_CANCELLED)
            del self._shared[file.ino]

    async def _list_open(self, ino: int) -> list[FileUse]:
        chosen = (shared.files for each, shared in self._shared.items() if ino in (0, each))
        files = [file for files in chosen for file in files if not file.closing]
        return list({FileUse(f.ino, f.writable, f.opener.uid, os.getpid()): 0 for f in files})

    def _lose_session(self) -> None:
        for shared in self._shared.values():
            shared.writer.lose_session()
            for file in shared.files if self.client.session.is_evicted else ():
                file.is_evicted = file.writable
            if shared.lockers:
                shared.lockers.clear()
                shared.exclusive.clear()
                for file in shared.files:
                    file.lost_locks = True

    async def _invalidate_all(self, _: Connection) -> None:
        """Distrusts all layouts and leases after a reconnection, since notices may be missed."""
        self.invalidate(self._shared)
        for shared in self._shared.values():
            shared.writer.recheck_lease()


@contextlib.asynccontextmanager
async def open_files(
    config: ClientConfig, *, routes: Routes | None = None, **options: Any
) -> AsyncIterator[Files]:
    """A client that answers RecallLease, with its open files. The options are `open_client`'s."""
    files: Files | None = None

    async def recall(request: RecallLease, _: Connection) -> None:
        if files:
            files.recall(request)

    routes = routes or Routes()
    routes.add(RecallLease, recall)
    async with (
        open_client(config, routes=routes, **options) as client,
        open_background() as nursery,
    ):
        files = Files(client, nursery)
        yield files
