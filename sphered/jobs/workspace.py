"""A run's folder in WORK_INO: all that another sphered needs to carry on.

Each file there is made in one transaction, and has a note that says what it holds.
"""

import contextlib
import errno
import itertools
import random
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import trio

from sectorfs.auth.tickets import TICKET_SECONDS
from sectorfs.client.paths import NameInFolder
from sectorfs.client.session.upload import Upload
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import Layout, NewExtent, Place, Placement, Slice
from sectorfs.protocol.files import (
    MAX_FILES_EMPTIED,
    MAX_SLICES,
    Assemble,
    AssembleFiles,
    EmptyFiles,
    FileLayout,
    GetLayouts,
)
from sectorfs.protocol.namespace import (
    ROOT_INO,
    WORK_INO,
    Attr,
    Lookup,
)
from sectorfs.protocol.slices import end_to_end
from sectorfs.wire.framing import pack, unpack
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.matching import JobPaths
from sphered.jobs.streams import Span, WorkFile, size_of, slaves_of, slices_of

NOTE = b"user.sphere.note"
REPLICATION = b"user.sector.replication"
FOLDER_PREFIX = b"run-"
FILES_PER_CALL = 1024
PLACEMENT_SECONDS = 2.0
PIN_TRIES = 5

Note = TypeVar("Note")


class NewFile(NamedTuple):
    """A file of whole extents, end to end, that is yet to be saved."""

    name: str
    note: object
    extents: Sequence[NewExtent]


def folder_name(run: int) -> bytes:
    return FOLDER_PREFIX + b"%d" % run


class Workspace:
    """Makes, finds and reads the files in one of a run's hidden folders."""

    def __init__(self, paths: JobPaths, folder: int, entries: dict[bytes, Attr] | None) -> None:
        self.paths = paths
        self.client = paths.client
        self.caller = paths.caller
        self.folder = folder
        self.resumed = entries is not None
        self.entries = entries or {}
        self.output_policy = (ROOT_INO, 0)  # the folder and replication that durable files go by
        self._locating = trio.Lock()
        self._placements: dict[Place, tuple[float, Placement]] = {}

    @classmethod
    async def open(cls, paths: JobPaths, name: bytes) -> "Workspace":
        client, caller = paths.client, paths.caller
        try:
            made = await paths.make_folder(NameInFolder(WORK_INO, name), 0o700)
            return cls(paths, made.ino, None)
        except SectorError as error:
            if error.errno != errno.EEXIST:
                raise
        folder = (await client.call(Lookup(caller, WORK_INO, name))).ino
        return cls(paths, folder, {entry.name: entry.attr async for entry in paths.entries(folder)})

    def has(self, name: str, ino: int | None = None) -> bool:
        attr = self.entries.get(name.encode())
        return attr is not None and ino in (None, attr.ino)

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix.encode()) for name in self.entries)

    async def note(self, name: str, expected: type[Note]) -> tuple[Note, Attr] | None:
        if not (attr := self.entries.get(name.encode())):
            return None
        with _unless_replaced():
            return unpack(await self.paths.get_xattr(attr.ino, NOTE), expected), attr
        return None

    async def save(
        self,
        name: str,
        note: object,
        size: int = 0,
        slices: Iterable[Slice] = (),
        extents: Sequence[NewExtent] = (),
        *,
        durable: bool = False,
    ) -> WorkFile:
        """Replaces a file of that name. Its note comes with its last slices."""
        file = self._request_for(name, size, extents, durable)
        return self._saved(file, await self.assemble(file, slices, {NOTE: pack(note)}))

    async def save_together(self, new: Sequence[NewFile], *, durable: bool) -> list[WorkFile]:
        """Saves all of the files in one transaction, or none. They must fit in AssembleFiles."""
        files = []
        for name, note, extents in new:
            file = self._request_for(name, sum(each.length for each in extents), extents, durable)
            files.append(_with_slices(file, end_to_end(extents), {NOTE: pack(note)}))
        return list(map(self._saved, files, await self.client.call(AssembleFiles(files))))

    def _request_for(
        self, name: str, size: int, extents: Sequence[NewExtent], durable: bool
    ) -> Assemble:
        file = Assemble(self.caller, self.folder, name.encode(), 0o600, size, [], list(extents))
        return msgspec.structs.replace(file, scratch=not durable, replace=True)

    def _saved(self, file: Assemble, attr: Attr) -> WorkFile:
        self.entries[file.name] = attr
        return WorkFile(attr.ino, file.size, durable=not file.scratch)

    async def assemble(
        self, file: Assemble, slices: Iterable[Slice], xattrs: dict[bytes, bytes] | None = None
    ) -> Attr:
        """Makes a file of any number of slices."""
        slices = iter(slices)
        page = list(itertools.islice(slices, MAX_SLICES))
        while following := list(itertools.islice(slices, MAX_SLICES)):
            await self.client.call(_with_slices(file, page, {}))
            file, page = msgspec.structs.replace(file, extend=True, replace=False), following
        return await self.client.call(_with_slices(file, page, xattrs or {}))

    async def write(self, name: str, chunks: AsyncIterator[bytes], to: Placement) -> WorkFile:
        """A file of bytes that pass through this process. It is synced."""
        with Upload(self.client) as upload:
            async for chunk in chunks:
                if chunk:
                    await upload.add(chunk, to)
            file = await self.save_extents(name, None, upload.extents)
        file.durable = True
        return file

    async def save_extents(
        self, name: str, note: object, extents: Sequence[NewExtent], *, durable: bool = False
    ) -> WorkFile:
        """A file of whole extents, end to end."""
        size = sum(extent.length for extent in extents)
        return await self.save(name, note, size, end_to_end(extents), extents, durable=durable)

    async def empty(self, files: Iterable[WorkFile]) -> None:
        """Frees the files' space, and keeps their notes."""

        async def empty_from(first: int) -> None:
            await self.client.call(EmptyFiles(self.caller, inos[first : first + MAX_FILES_EMPTIED]))

        inos = []
        for file in files:
            if file.size and not file.lost:
                file.lost = True
                inos.append(file.ino)
        await map_at_once(empty_from, range(0, len(inos), MAX_FILES_EMPTIED), 4)

    async def remove(self, name: str) -> None:
        if self.entries.pop(name.encode(), None):
            await self.paths.remove(NameInFolder(self.folder, name.encode()))

    async def placement(self, near: str, copies: int = 0, *, fresh: bool = False) -> Placement:
        """Where to write that many copies, or by default as many as the job's output needs."""
        folder, replication = (self.folder, copies) if copies else self.output_policy
        request = Place(self.caller, folder, near, replication)
        known = self._placements.get(request)
        if fresh or not known or trio.current_time() - known[0] > PLACEMENT_SECONDS:
            known = self._placements[request] = trio.current_time(), await self.client.call(request)
        return on_any_disk(known[1])

    async def locate(self, spans: Iterable[Span], *, since: float = 0.0) -> None:
        """Sees that the files' slices are known, with live tickets, and fetched after `since`."""
        since = max(since, trio.current_time() - TICKET_SECONDS / 2)
        files = {span.file for span in spans}

        def stale() -> list[WorkFile]:
            return [file for file in files if file.located < since and not file.lost]

        while stale():
            async with self._locating:
                await self._fetch_slices(stale())

    async def _fetch_slices(self, files: list[WorkFile]) -> None:
        asked = trio.current_time()
        try:
            found = await self.layouts([file.ino for file in files])
        except SectorError as error:
            if error.errno == errno.ESTALE and await self._find_removed(files):
                return
            raise
        for file, each in zip(files, found, strict=True):
            file.lost |= each.attr.size != file.size
            file.slices, file.located = each.layout.slices, asked
            file.slaves = {slave.id: slave for slave in each.layout.slaves}

    async def _find_removed(self, files: list[WorkFile]) -> bool:
        """Says whether any were computed again meanwhile, or were an earlier run's and expired."""

        async def check(file: WorkFile) -> None:
            try:
                await self.client.call(GetLayouts(self.caller, [file.ino], file.size))
            except SectorError as error:
                if error.errno != errno.ESTALE:
                    raise
                file.lost = True

        if not any(file.lost for file in files):
            await map_at_once(check, [file for file in files if file.remake])
        return any(file.lost for file in files)

    async def layouts(self, inos: list[int]) -> list[FileLayout]:
        """The whole layout of one version of each file."""

        async def fetch(batch: list[int]) -> list[FileLayout]:
            found: list[FileLayout] = []
            while len(found) < len(batch):
                page = await self.client.call(GetLayouts(self.caller, batch[len(found) :]))
                found += [await self._complete(each) for each in page]
            return found

        batches = [inos[at : at + FILES_PER_CALL] for at in range(0, len(inos), FILES_PER_CALL)]
        return [each for found in await map_at_once(fetch, batches, 4) for each in found]

    async def _complete(self, first: FileLayout) -> FileLayout:
        ino = first.attr.ino
        for _ in range(PIN_TRIES):
            attr, end = first.attr, first.layout.end
            if end >= attr.size:
                return first
            slices, slaves = list(first.layout.slices), set(first.layout.slaves)
            while end < attr.size:
                (page,) = await self.client.call(GetLayouts(self.caller, [ino], end))
                if page.attr.version != attr.version:
                    break
                slices += page.layout.slices
                slaves.update(page.layout.slaves)
                end = page.layout.end
            else:
                return FileLayout(attr, Layout(0, end, slices, list(slaves)))
            (first,) = await self.client.call(GetLayouts(self.caller, [ino]))
        raise SectorError(errno.EBUSY, "it keeps changing: run the job once it is written")

    async def read(self, spans: list[Span]) -> bytes:
        await self.locate(spans)
        require_present(spans)
        size = size_of(spans)
        layout = Layout(0, size, list(slices_of(spans)), list(slaves_of(spans).values()))
        return bytes(await self.client.extents.read(layout, 0, size)) if size else b""


def require_present(spans: Iterable[Span]) -> None:
    """A lost file has no slices, and must not be taken for a hole."""
    if any(span.file.lost for span in spans):
        raise SectorError(errno.ENODATA, "the output of an earlier stage is lost")


@contextlib.contextmanager
def _unless_replaced() -> Iterator[None]:
    try:
        yield
    except SectorError as error:
        if error.errno != errno.ESTALE:
            raise


def _with_slices(file: Assemble, slices: list[Slice], xattrs: dict[bytes, bytes]) -> Assemble:
    named = {each.extent for each in slices}
    extents = [extent for extent in file.extents if extent.id in named]
    return msgspec.structs.replace(file, slices=slices, extents=extents, xattrs=xattrs)


def on_any_disk(placement: Placement) -> Placement:
    """Draws the first slave by room, so that a host's attempts write to all its disks at once."""
    if not placement.near_disks:
        return placement
    disks, rooms = zip(*placement.near_disks, strict=True)
    (first,) = random.choices(disks, rooms)
    usual, *others = placement.slaves
    others = [usual if slave == first else slave for slave in others]
    return Placement([first, *others], placement.copies)
