"""Making one tree like another, many files at once. A failure costs only its own file."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field

from sectorfs.auth.acls import plain_mode
from sectorfs.base.tasks import open_tasks
from sectorfs.client.transfer.archive import AttributeCopy
from sectorfs.client.transfer.contents import PARTIAL_NAME, PERMISSIONS, FileCopy, partial_name
from sectorfs.client.transfer.overlap import is_same_folder, lies_within
from sectorfs.client.transfer.sides import FileInfo, Side, find
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.namespace import IMMUTABLE, PROTECTED
from sectorfs.protocol.snapshots import SNAPSHOTS_NAME

UNFINISHED = 0o1700  # a folder being filled has this mode if new, and gains it if read-only
FILES_PREFETCHED = 64  # at a time
MOST_FAULTS_IN_A_ROW = 16  # then the cluster or a disk is down or full


@dataclass(frozen=True, slots=True)
class PathPair:
    """A source, and the path that it is to be copied to."""

    source: bytes
    target: bytes
    info: FileInfo
    existing: FileInfo | None  # at the target

    def folder_mode(self, *, with_acl: bool) -> int:
        mode = self.info.mode if with_acl else plain_mode(self.info.mode, self.info.acl)
        return mode & (PERMISSIONS | stat.S_ISVTX)

    @property
    def identity(self) -> tuple[int, int]:
        """The same for all the names of one source."""
        return self.info.device, self.info.ino

    def target_has(self, mode: int) -> bool:
        return bool(self.existing and stat.S_IMODE(self.existing.mode) & ~stat.S_ISGID == mode)


@dataclass
class CopySummary:
    copied: int = 0
    copied_bytes: int = 0
    resumed_bytes: int = 0
    unchanged: int = 0
    failures: list[str] = field(default_factory=list)


class TreeCopy:
    """Copies a file or a tree in two steps: `scan` makes the folders, and `run` fills them."""

    def __init__(
        self, source: Side, target: Side, *, parallel: int, by_content: bool, archive: bool = False
    ) -> None:
        self.outcome = CopySummary()
        self._source = source
        self._target = target
        self._parallel = parallel
        self._by_content = by_content
        self._archive = AttributeCopy(source, target) if archive else None
        self._faults = 0
        self._files: list[PathPair] = []
        self._first_names: dict[tuple[int, int], PathPair] = {}  # of files that have several
        self._further_names: list[PathPair] = []
        self._arrived: set[tuple[int, int]] = set()  # those of them that were copied
        self._levels: list[list[PathPair]] = []  # of folders, the top one first
        self._above: list[bytes] = []  # the target's parents, up to the first that was there
        self._top: tuple[bytes, int] | None = None  # the target folder, and its inode
        self._scanned: set[bytes] = set()
        self._unfinished: set[bytes] = set()
        self._flags: dict[bytes, int] = {}  # of the target's folders that were there

    async def scan(self, source: bytes, target: bytes, *, into: bool) -> int:
        """Makes the folders, and returns the size of all that is in them.

        The copy is `target` itself, or with `into`, or for a file bound for a folder, is put in it.
        """
        info = await self._source.info(source, follow=True)
        existing = await find(self._target, target, follow=True)
        is_folder = stat.S_ISDIR(info.mode)
        if into or (existing and stat.S_ISDIR(existing.mode) and not is_folder):
            target = os.path.normpath(os.path.join(target, os.path.basename(source)))
            existing = await find(self._target, target, follow=True)
        self._above = [os.path.dirname(target)]
        while not (above := await find(self._target, self._above[-1], follow=True)):
            self._above.append(os.path.dirname(self._above[-1]))
        self._flags[self._above[-1]] = above.flags
        nearest = target if existing else self._above[-1]
        if is_folder and await lies_within(self._target, nearest, self._source, source):
            raise SectorError(
                errno.EINVAL,
                f"{quoted(source)} cannot be copied into itself, at {quoted(target)}: "
                "choose a target outside it",
            )
        await self._target.make_folders(self._above[0], 0o755)
        self._levels.append([])
        self._note(PathPair(source, target, info, existing))
        while folders := self._levels[-1]:
            self._levels.append([])
            await self._for_each(folders, self._scan_folder)
        return sum(pair.info.size for pair in self._files if stat.S_ISREG(pair.info.mode))

    async def run(self, advance: Callable[[int], object]) -> None:
        await self._for_each(self._prefetched_files(), lambda pair: self._copy(pair, advance))
        await self._for_each(self._further_names, self._copy_hard_link)
        for folders in reversed(self._levels):
            scanned = [folder for folder in folders if folder.target in self._scanned]
            await self._for_each(scanned, self._finish_folder)
        for folder in self._above:
            await self._target.sync_folder(folder)

    def _prefetched_files(self) -> Iterator[PathPair]:
        for first in range(0, len(self._files), FILES_PREFETCHED):
            pairs = self._files[first : first + FILES_PREFETCHED]
            self._source.prefetch([pair.info for pair in pairs if not pair.existing])
            yield from pairs

    def _note(self, pair: PathPair) -> None:
        is_folder = stat.S_ISDIR(pair.info.mode)
        with self._reporting(pair):
            if pair.existing and stat.S_ISDIR(pair.existing.mode) != is_folder:
                problem = "is not a folder" if is_folder else "is a folder"
                raise SectorError(errno.EEXIST, f"the target {problem}")
            if is_folder:
                self._levels[-1].append(pair)
            elif self._archive and pair.info.nlink > 1 and pair.identity in self._first_names:
                self._further_names.append(pair)
            else:
                self._files.append(pair)
                if self._archive and pair.info.nlink > 1:
                    self._first_names[pair.identity] = pair

    async def _scan_folder(self, folder: PathPair) -> None:
        if await self._is_the_copy(folder):
            raise SectorError(errno.EINVAL, "it is the copy itself, seen through a mount")
        children = await self._source.children(folder.source)
        if folder.existing:
            self._flags[folder.target] = folder.existing.flags
            await self._reopen(folder)
            there = await self._target.children(folder.target)
        else:
            there = {}
            is_reserved = os.path.basename(folder.target) == SNAPSHOTS_NAME
            if is_reserved and await find(self._target, folder.target):
                # Each folder that was made in it would take a snapshot.
                raise SectorError(errno.EPERM, "that name is Sector's own: rename the folder")
            await self._target.make_folders(folder.target, UNFINISHED)
            self._unfinished.add(folder.target)
        if self._archive:
            await self._archive.begin_folder(folder.info, folder.source, folder.target)
        if not self._top:
            self._top = folder.target, (await self._target.info(folder.target, follow=True)).ino
        for name, info in sorted(children.items()):
            if PARTIAL_NAME.fullmatch(name):  # its copy would take the place of one of our own
                continue
            paths = os.path.join(folder.source, name), os.path.join(folder.target, name)
            self._note(PathPair(*paths, info, there.get(name)))
        self._scanned.add(folder.target)

    async def _is_the_copy(self, folder: PathPair) -> bool:
        if not self._top or self._top[1] != folder.info.ino:
            return False
        return await is_same_folder(self._target, self._top[0], self._source, folder.source)

    async def _reopen(self, folder: PathPair) -> None:
        """A folder that was there keeps its own mode, unless an earlier copy gave it that."""
        mode = folder.folder_mode(with_acl=bool(self._archive))
        read_only = mode & stat.S_IRWXU != stat.S_IRWXU
        if folder.target_has(UNFINISHED) or (read_only and folder.target_has(mode | UNFINISHED)):
            self._unfinished.add(folder.target)
        elif read_only and folder.target_has(mode):
            try:
                await self._target.set_mode_and_time(
                    folder.target, mode | UNFINISHED, folder.info.mtime
                )
                self._unfinished.add(folder.target)
            except OSError as error:
                if error.errno != errno.EPERM:  # another's, which matters only if it lacks a file
                    raise

    async def _finish_folder(self, folder: PathPair) -> None:
        await self._target.sync_folder(folder.target)
        if self._archive:
            await self._set_attributes(folder, folder.target)
        elif folder.target in self._unfinished:
            await self._target.set_mode_and_time(
                folder.target, folder.folder_mode(with_acl=False), folder.info.mtime
            )

    async def _set_attributes(self, pair: PathPair, path: bytes) -> None:
        info = pair.info
        if self._archive:
            if failure := await self._archive.finish(info, pair.source, path):
                self.outcome.failures.append(_describe(pair, failure))
        elif not stat.S_ISLNK(info.mode):
            mode = plain_mode(info.mode, info.acl) & PERMISSIONS
            await self._target.set_mode_and_time(path, mode, info.mtime)

    async def _copy(self, pair: PathPair, advance: Callable[[int], object]) -> None:
        if stat.S_ISREG(pair.info.mode):
            is_new = await self._copy_file(pair, advance)
        elif stat.S_ISLNK(pair.info.mode):
            is_new = await self._copy_link(pair)
        elif self._archive:
            is_new = await self._copy_special(pair)
        else:
            raise SectorError(
                errno.EINVAL, "only files, folders and symlinks are copied, without --archive"
            )
        if self._archive and not is_new:
            await self._set_attributes(pair, pair.target)
        if pair.identity in self._first_names:
            self._arrived.add(pair.identity)
        self._count(is_new)

    def _count(self, is_new: bool) -> None:
        self.outcome.copied += is_new
        self.outcome.unchanged += not is_new

    async def _copy_file(self, pair: PathPair, advance: Callable[[int], object]) -> bool:
        """Like the other kinds, it returns False if the target was as it should be."""
        finish = functools.partial(self._set_attributes, pair)
        copy = FileCopy(self._source, pair.source, self._target, pair.target, pair.info, finish)
        if await self._is_there(copy, pair.existing):
            advance(pair.info.size)
            return False
        self._check_flags(pair)
        resumed = await copy.run(advance)
        self.outcome.copied_bytes += pair.info.size - resumed
        self.outcome.resumed_bytes += resumed
        return True

    async def _is_there(self, copy: FileCopy, existing: FileInfo | None) -> bool:
        if not existing or not stat.S_ISREG(existing.mode) or existing.size != copy.info.size:
            return False
        if self._archive and existing.nlink > copy.info.nlink:  # it has since been split
            return False
        if self._by_content:
            return await copy.has_equal_content()
        return existing.mtime == copy.info.mtime

    async def _copy_link(self, pair: PathPair) -> bool:
        points_to = await self._source.read_link(pair.source)
        is_link = pair.existing and stat.S_ISLNK(pair.existing.mode)
        if is_link and await self._target.read_link(pair.target) == points_to:
            return False
        partial = await self._free_draft(pair)
        await self._target.make_link(partial, points_to)
        await self._set_attributes(pair, partial)
        await self._target.rename(partial, pair.target)
        return True

    async def _copy_special(self, pair: PathPair) -> bool:
        kind, there = stat.S_IFMT(pair.info.mode), pair.existing
        if there and (stat.S_IFMT(there.mode), there.rdev) == (kind, pair.info.rdev):
            return False
        partial = await self._free_draft(pair)
        await self._target.make_special(partial, kind | 0o600, pair.info.rdev)
        await self._set_attributes(pair, partial)
        await self._target.rename(partial, pair.target)
        return True

    async def _copy_hard_link(self, pair: PathPair) -> None:
        first = self._first_names[pair.identity]
        if pair.identity not in self._arrived:
            raise SectorError(errno.ENOENT, f"it is a hard link of {quoted(first.source)}")
        copy = await self._target.info(first.target)
        if is_new := not pair.existing or pair.existing.ino != copy.ino:
            partial = await self._free_draft(pair)
            await self._target.make_hard_link(partial, first.target)
            await self._target.rename(partial, pair.target)
        self._count(is_new)

    def _check_flags(self, pair: PathPair) -> None:
        """Before a draft is made, since an append-only folder would keep that for good."""
        own = pair.existing.flags if pair.existing else 0
        of_folder = self._flags.get(os.path.dirname(pair.target), 0)
        for what, flags in (("the target", own), ("its folder", of_folder)):
            if flags & PROTECTED:
                state, letter = ("immutable", "i") if flags & IMMUTABLE else ("append-only", "a")
                raise SectorError(
                    errno.EPERM,
                    f"{what} is {state}, so the copy could not be renamed into place: "
                    f"root can lift that with `chattr -{letter}`",
                )

    async def _free_draft(self, pair: PathPair) -> bytes:
        self._check_flags(pair)
        partial = partial_name(pair.target)
        if await find(self._target, partial):
            await self._target.remove(partial)
        return partial

    async def _for_each(
        self, pairs: Iterable[PathPair], work: Callable[[PathPair], Awaitable[None]]
    ) -> None:
        waiting = iter(pairs)

        async def work_through() -> None:
            for pair in waiting:
                with self._reporting(pair):
                    await work(pair)

        async with open_tasks() as nursery:
            for _ in range(self._parallel):
                nursery.start_soon(work_through)

    @contextlib.contextmanager
    def _reporting(self, pair: PathPair) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = _describe(pair, error)
            self.outcome.failures.append(failure)
            is_fault = error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT)
            self._faults = self._faults + 1 if is_fault else 0
            if self._faults >= MOST_FAULTS_IN_A_ROW:
                raise SectorError(
                    errno.EIO, f"giving up, as every file fails: {failure}"
                ) from error
        else:
            self._faults = 0


def _describe(pair: PathPair, error: OSError) -> str:
    return f"{quoted(pair.source)} to {quoted(pair.target)}: {error.strerror}"
