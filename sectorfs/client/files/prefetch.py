"""Opening and reading small files in bulk, before they are asked for.

A file that is opened ahead has a real handle. So the master has checked the caller's rights, keeps
the file if it is removed, and reports its changes, as for any open file. A handle that nobody takes
goes back when the master's answer runs out.

The bytes are kept apart from the handles, by inode and version. A version's bytes never change, so
they stay good for longer, and serve whoever has opened that version in any way.
"""

import contextlib
import itertools
import logging
from collections.abc import Collection
from dataclasses import dataclass, field

import trio

from sectorfs.client.files.budget import MemoryBudget
from sectorfs.client.session.client import FOREVER, Client
from sectorfs.dataplane.bulk import read_whole_files
from sectorfs.errors import SectorError
from sectorfs.protocol.bulk import BULK_HANDLES, MAX_BULK_FILES, OpenedSmallFile, OpenMany
from sectorfs.protocol.extents import Layout, SlaveInfo, Slice
from sectorfs.protocol.files import Opened
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller
from sectorfs.wire.rpc import Connection

log = logging.getLogger(__name__)

MOST_OPEN_AHEAD = 1 << 13
KEEP_SECONDS = 5.0  # for bytes that nobody reads
FILE_OVERHEAD = 256  # bytes of memory that keeping any file costs

_WantedFiles = dict[tuple[int, int], tuple[int, list[Slice]]]  # inode and version: size and slices


@dataclass(eq=False, slots=True)
class OpenBatch:
    """The files of one request to the master."""

    asked: float
    connection: Connection | None  # on which it was asked
    answered: trio.Event = field(default_factory=trio.Event)
    untaken: dict[int, OpenedSmallFile] = field(default_factory=dict)
    slaves: list[SlaveInfo] = field(default_factory=list)
    folders: list[int] = field(default_factory=list)  # whose modes the caller's rights rest on


@dataclass(eq=False, slots=True)
class _CachedContent:
    arrived: trio.Event
    cost: int  # in the memory budget
    data: bytes | None = None  # stays None if the read fails


class ContentCache:
    """The bytes of small files that were read ahead. Each is kept until it is read to its end."""

    def __init__(self, client: Client, budget: MemoryBudget, nursery: trio.Nursery) -> None:
        self._client = client
        self._budget = budget
        self._nursery = nursery
        self._contents: dict[tuple[int, int], _CachedContent] = {}  # by inode and version
        # A master that was restored from its backup may use a version again.
        client.session.on_lost.append(self._drop_all)

    async def read(self, attr: Attr, start: int, end: int) -> memoryview | None:
        """Returns None unless it has this version of the file."""
        content = self._contents.get((attr.ino, attr.version))
        if content and not content.arrived.is_set():
            await content.arrived.wait()
        return self.read_now(attr, start, end)

    def read_now(self, attr: Attr, start: int, end: int) -> memoryview | None:
        """Like `read`, but also returns None while the bytes are on their way."""
        content = self._contents.get(key := (attr.ino, attr.version))
        if not content or content.data is None:
            return None
        if end >= attr.size:
            self._drop(key, content)
        return memoryview(content.data)[start:end]

    def fetch(self, files: list[OpenedSmallFile], slaves: list[SlaveInfo]) -> None:
        """Starts to read those of the files that it lacks, and has room for."""
        arrived, wanted = trio.Event(), {}
        for file in files:
            key, size = (file.attr.ino, file.attr.version), file.attr.size
            if not size or key in self._contents:
                continue
            # The bytes arrive in one buffer, from which each file's are copied.
            if self._budget.reserve_if_plentiful(2 * size + FILE_OVERHEAD):
                self._contents[key] = _CachedContent(arrived, size + FILE_OVERHEAD)
                wanted[key] = size, file.slices
        if wanted:
            self._nursery.start_soon(self._fetch_and_keep, wanted, slaves, arrived)

    async def _fetch_and_keep(
        self, files: _WantedFiles, slaves: list[SlaveInfo], arrived: trio.Event
    ) -> None:
        try:
            await self._fill(files, slaves, arrived)
        except SectorError as error:
            log.debug("a bulk read failed, so each reader will try by itself: %s", error)
        except Exception:
            log.exception("a bulk read met a bug")
        self._budget.release(sum(size for size, _ in files.values()))
        arrived.set()
        await trio.sleep(KEEP_SECONDS)
        for key in files:
            if (content := self._contents.get(key)) and content.arrived is arrived:
                self._drop(key, content)

    async def _fill(
        self, files: _WantedFiles, slaves: list[SlaveInfo], arrived: trio.Event
    ) -> None:
        found = await read_whole_files(self._client.extents, list(files.values()), slaves)
        for key, data in zip(files, found, strict=True):
            if (content := self._contents.get(key)) and content.arrived is arrived:
                content.data = data

    def _drop(self, key: tuple[int, int], content: _CachedContent) -> None:
        if self._contents.get(key) is content:
            del self._contents[key]
            self._budget.release(content.cost)

    def _drop_all(self) -> None:
        for key, content in list(self._contents.items()):
            self._drop(key, content)


class FilePrefetcher:
    """Opens the files that its user expects to read soon, and has their bytes fetched."""

    def __init__(self, client: Client, budget: MemoryBudget, nursery: trio.Nursery) -> None:
        self.contents = ContentCache(client, budget, nursery)
        self._client = client
        self._nursery = nursery
        self._batches: dict[tuple[Caller, int], OpenBatch] = {}  # by whom and which inode
        self._first_handles = itertools.count(BULK_HANDLES.start, MAX_BULK_FILES)

    def has(self, caller: Caller, ino: int) -> bool:
        """Whether the file has lately been asked for on the caller's behalf, and not yet taken."""
        return (caller, ino) in self._batches

    def start(self, caller: Caller, inos: list[int], to_read: Collection[int]) -> None:
        """Opens the files in the background, and reads those of them that are in `to_read`."""
        connection = self._client.session.connection
        if connection is None or len(self._batches) + len(inos) > MOST_OPEN_AHEAD:
            return
        for first in range(0, len(inos), MAX_BULK_FILES):
            request = OpenMany(
                caller, inos[first : first + MAX_BULK_FILES], next(self._first_handles)
            )
            batch = OpenBatch(trio.current_time(), connection)
            self._batches |= {(caller, ino): batch for ino in request.inos}
            self._nursery.start_soon(self._run, request, batch, to_read)

    async def take(self, caller: Caller, ino: int) -> tuple[Opened, OpenBatch] | None:
        """Returns the file as it was opened ahead, if it was. Its handle is then the taker's to
        close. The taker must see whether anything has changed since the batch was asked for."""
        if not (batch := self._batches.pop((caller, ino), None)):
            return None
        if not batch.answered.is_set():
            with trio.move_on_at(batch.asked + CACHE_SECONDS):
                await batch.answered.wait()
        # The master closes the connection of a client that it no longer admits.
        if batch.connection is not self._client.session.connection:
            return None
        if not (file := batch.untaken.pop(ino, None)):
            return None
        layout = Layout(0, file.attr.size, file.slices, batch.slaves)
        return Opened(file.handle, file.attr, layout), batch

    async def _run(self, request: OpenMany, batch: OpenBatch, to_read: Collection[int]) -> None:
        # It is never given up, since the master would then keep handles that nobody knows of.
        with contextlib.suppress(SectorError):
            reply = await self._client.call(request, seconds=FOREVER)
            self._client.session.handles |= {f.handle.number: f.handle for f in reply.files}
            batch.untaken = {file.attr.ino: file for file in reply.files}
            batch.slaves, batch.folders = reply.slaves, reply.folders
            files = [file for file in reply.files if file.attr.ino in to_read]
            self.contents.fetch(files, reply.slaves)
        batch.answered.set()
        await trio.sleep_until(batch.asked + CACHE_SECONDS)
        for ino in request.inos:
            if self._batches.get((request.caller, ino)) is batch:
                del self._batches[request.caller, ino]
        self._client.closes.add([file.handle for file in batch.untaken.values()])
        batch.untaken.clear()
