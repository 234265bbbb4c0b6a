"""The finished segments that a job keeps for its next run.

Each run commits its segments to a folder of their own in WORK_INO, which outlives a run that does
not succeed. A run with `reuse` reads the notes in its job's earlier folders, and refers to those
files where they lie. If it succeeds, the job's lasting folder is left with exactly the files that
the run used. `daemon/leftovers.py` removes these folders in the end.

A folder's name holds a digest of the job's owner and name, and only that owner may read it.
"""

import contextlib
import errno
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from sectorfs.client.paths import NameInFolder, Paths
from sectorfs.errors import SectorError
from sectorfs.protocol.jobs import SpecRun
from sectorfs.protocol.namespace import WORK_INO, Attr, Entry, Link, RemoveTree
from sectorfs.wire.framing import pack, unpack
from sphered.jobs.commits import BATCH_SUFFIX, notes_in
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.digests import digest
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.workspace import NOTE, REPLICATION, Workspace

RESULTS_PREFIX = b"results-"
MOST_NOTED_SIZES = 256  # the note must fit in an attribute, and a driver may run stages without end


def lasting_folder(uid: int, name: bytes) -> bytes:
    return RESULTS_PREFIX + digest(uid, name).encode()


def results_folder(run: SpecRun) -> bytes:
    return b"%s-%d" % (lasting_folder(run.owner.uid, run.name), run.id)


class RunFacts(msgspec.Struct):
    """What a run's successor should know besides its results. It is its folder's note."""

    segment_sizes: dict[str, int] = {}  # by stage, where the spec left the choice open
    inputs: list[int] = []  # the inodes that a standing job has read


class EarlierResult(NamedTuple):
    note: SegmentResult
    file: Attr


class _KeptFile(NamedTuple):
    folder: int
    entry: Entry


class KeptResults:
    """Finds the results of a job's earlier runs by their keys, and keeps those of this run."""

    def __init__(self, run: SpecRun, own: Workspace) -> None:
        self.own = own  # the folder that this run commits to
        self.earlier_facts = RunFacts()
        self.facts = RunFacts()
        self.used: set[int] = set()  # the inodes of the files that this run's results are in
        self._paths: Paths = own.paths
        self._lasting = lasting_folder(run.owner.uid, run.name)
        self._folders: dict[bytes, int] = {}  # of earlier runs
        self._files: dict[int, _KeptFile] = {}  # in those, by inode
        self._by_key: dict[bytes, EarlierResult] = {}

    @property
    def has_earlier(self) -> bool:
        return bool(self._folders)

    async def load(self) -> None:
        """Without this call, nothing is found."""
        folders = [
            entry
            async for entry in self._paths.entries(WORK_INO)
            if entry.name.startswith(self._lasting)
            and entry.attr.ino != self.own.folder
            and entry.attr.uid == self._paths.caller.uid
            and stat.S_ISDIR(entry.attr.mode)
        ]
        # The lasting folder is the oldest, and what is newer takes the place of what is older.
        for folder in sorted(folders, key=lambda each: each.attr.ino):
            with _unless_gone():
                await self._load_folder(folder)
        files = [file for _, file in sorted(self._files.items())]
        for file, notes in zip(files, await map_at_once(self._read, files), strict=True):
            for note in notes:
                self._by_key |= dict.fromkeys(note.keys, EarlierResult(note, file.entry.attr))

    def find(self, keys: Iterable[bytes]) -> EarlierResult | None:
        found = (result for key in keys if (result := self._by_key.get(key)))
        return max(found, key=lambda result: result.file.ino, default=None)

    async def forget(self, ino: int) -> None:
        """Removes an earlier run's file, whose bytes are lost."""
        if file := self._files.pop(ino, None):
            with _unless_gone():
                await self._paths.remove(NameInFolder(file.folder, file.entry.name))

    async def note_segment_size(self, stage: str, size: int) -> None:
        """Lets the next run cut as this one does. Without the note it may reuse less."""
        sizes = self.facts.segment_sizes
        if stage in sizes or len(sizes) < MOST_NOTED_SIZES:
            sizes[stage] = size
            await self._paths.set_xattr(self.own.folder, NOTE, pack(self.facts))

    async def keep(self) -> None:
        """For a run that has succeeded. It may be repeated."""
        paths = self._paths
        lasting = self._folders.get(self._lasting) or await self._make_lasting()
        # An extent gets as many copies as the most demanding of its files wants.
        copies = await paths.get_xattr(self.own.folder, REPLICATION)
        await paths.set_xattr(lasting, REPLICATION, copies.strip())
        await paths.set_xattr(lasting, NOTE, pack(self.facts))
        own = (Entry(name, 0, attr) for name, attr in self.own.entries.items())
        files = [*self._files.values(), *(_KeptFile(self.own.folder, entry) for entry in own)]

        async def settle(file: _KeptFile) -> None:
            name, ino = file.entry.name, file.entry.attr.ino
            with _unless_gone(errno.EEXIST):
                if file.folder == lasting:
                    await paths.remove(NameInFolder(lasting, name))
                else:
                    name = b"%d" % ino + BATCH_SUFFIX.encode() * _is_batch(name)
                    await paths.client.call(Link(paths.caller, ino, lasting, name))

        misplaced = [f for f in files if (f.folder == lasting) != (f.entry.attr.ino in self.used)]
        await map_at_once(settle, misplaced)
        for name in self._folders.keys() - {self._lasting}:
            with _unless_gone():
                await paths.client.call(RemoveTree(paths.caller, name))

    async def _make_lasting(self) -> int:
        return (await self._paths.make_folder(NameInFolder(WORK_INO, self._lasting), 0o700)).ino

    async def _load_folder(self, folder: Entry) -> None:
        ino = self._folders[folder.name] = folder.attr.ino
        async for entry in self._paths.entries(ino):
            if entry.attr.ino not in self._files or folder.name == self._lasting:
                self._files[entry.attr.ino] = _KeptFile(ino, entry)
        facts = unpack(await self._paths.get_xattr(ino, NOTE), RunFacts)
        self.earlier_facts.segment_sizes |= facts.segment_sizes
        self.earlier_facts.inputs += facts.inputs

    async def _read(self, file: _KeptFile) -> list[SegmentResult]:
        with _unless_gone():
            packed = await self._paths.get_xattr(file.entry.attr.ino, NOTE)
            return notes_in(packed, is_batch=_is_batch(file.entry.name))
        return []


def _is_batch(name: bytes) -> bool:
    return name.endswith(BATCH_SUFFIX.encode())


@contextlib.contextmanager
def _unless_gone(*also: int) -> Iterator[None]:
    """Another sphered may remove an old folder at any time, which costs only the work in it."""
    try:
        yield
    except SectorError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENODATA, *also):
            raise
