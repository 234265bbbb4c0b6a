"""Putting an output together from committed slices, and publishing it in one rename.

It is built in the workspace. A note that names the finished draft is saved before the rename,
so a replay that finds the note and not the draft knows that the output is in place.
"""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

import trio

from sectorfs.client.paths import NameInFolder
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.extents import Place
from sectorfs.protocol.files import MAX_FILES_ASSEMBLED, MAX_SLICES, Assemble, AssembleFiles
from sectorfs.protocol.jobs import InheritGroup, PublishOutput
from sectorfs.protocol.namespace import Attr, SetAttr
from sectorfs.wire.messages import Message
from sphered.jobs import recovery
from sphered.jobs.concurrency import Once, map_at_once
from sphered.jobs.context import Context
from sphered.jobs.destination import Destination
from sphered.jobs.digests import digest
from sphered.jobs.indexes import indexes_of
from sphered.jobs.input_indexes import state_of
from sphered.jobs.merging import merge
from sphered.jobs.naming import default_paths, paths_from
from sphered.jobs.streams import (
    Content,
    Span,
    StoredPart,
    StoredStream,
    fixed,
    joined,
    size_of,
    slices_of,
    window,
)
from sphered.jobs.workspace import REPLICATION, require_present
from sphered.model.errors import JobFailure
from sphered.records.formats import INDEX_SUFFIX, FormatKind
from sphered.records.index_checks import STAMP, IndexStamp

SIDE_SUFFIX = b".d/"
COPIES_AT_ONCE = 4
BATCHES_AT_ONCE = 4
NAMING_ERRORS = (errno.EEXIST, errno.ENAMETOOLONG)


class _OutputFile(NamedTuple):
    path: bytes  # below the output, or what a file beside a merged output adds to its name
    content: Content
    executable: bool = False
    is_index: bool = False  # of the file before it in the list


class _Drafts(Message, frozen=True):
    drafts: list[tuple[bytes, int, bytes]]  # name in the workspace, inode, and suffix


async def is_published(job: Context, key: str) -> bool:
    """Whether the output itself is in place. Its index may have yet to follow."""
    saved = await job.workspace.note(key, _Drafts)
    return saved is not None and not _is_there(job, *saved[0].drafts[0][:2])


@contextlib.contextmanager
def _naming(file: _OutputFile) -> Iterator[None]:
    try:
        yield
    except SectorError as error:
        if error.errno == errno.EEXIST:
            clash = f"{quoted(file.path)} clashes with another file of the output"
            raise JobFailure(f"{clash}: check `part_name` and `keep`") from error
        if error.errno == errno.ENAMETOOLONG:
            raise JobFailure(f"cannot name a part {quoted(file.path)}: {error}") from error
        raise


def _is_there(job: Context, name: bytes, ino: int) -> bool:
    return name in job.workspace.entries and job.workspace.entries[name].ino == ino


class Publication:
    """Builds one output in the workspace, and then renames it into place."""

    def __init__(
        self, destination: Destination, key: str, replication: int, *, final: bool
    ) -> None:
        self._job = destination.job
        self._workspace = destination.job.workspace
        self._caller = self._workspace.caller
        self._call = self._workspace.client.call
        self._destination = destination
        self._key = key
        self._replication = replication
        self._final = final
        self._mask = 0o777
        self._place = Place(self._caller, destination.home.ino, replication=replication)
        self._literals: Once[Content] = Once()
        self._folders: Once[int] = Once()
        self._copying = trio.Semaphore(COPIES_AT_ONCE)

    async def publish(self, stream: StoredStream, *, merged: bool, part_name: str = "") -> None:
        if saved := await self._workspace.note(self._key, _Drafts):
            drafts = [each for each in saved[0].drafts if _is_there(self._job, *each[:2])]
        else:
            folder = self._destination.group_source(merged=merged)
            group = folder.gid if folder.mode & stat.S_ISGID else self._caller.gid
            self._mask = await self._destination.allowed_modes(group)
            if not folder.default_acl:
                self._mask &= ~self._job.umask
            files = await (
                self._one_file(stream) if merged else self._many_files(stream, part_name)
            )
            drafts = await recovery.retry_recovering(
                self._workspace,
                f"output {self._destination.written!r}",
                joined([file.content for file in files]),
                lambda: self._draft(files, merged=merged),
            )
            await self._describe(drafts[0][1])
            await self._workspace.save(self._key, _Drafts(drafts))
        for name, _, suffix in drafts:
            await self._rename(name, suffix)
        if len(drafts) == 1 and not saved and self._destination.overwrite:
            await self._remove_stale_index()

    async def _describe(self, draft: int) -> None:
        xattrs = self._job.provenance.xattrs(self._job.reporter.skipped_text())
        paths = self._workspace.paths
        await map_at_once(lambda name: paths.set_xattr(draft, name, xattrs[name]), list(xattrs))

    async def _one_file(self, stream: StoredStream) -> list[_OutputFile]:
        parts = [part for part in stream.parts if not part.absent]
        if any(part.side_files for part in parts):
            raise JobFailure(
                "a merged output has no place for $SPHERE_OUTDIR's files or `keep`'s: drop `merge`"
            )
        content = joined([await self._stored(piece) for piece in merge(parts)])
        files = [_OutputFile(b"", content)]
        if stream.merged_format.kind is FormatKind.INDEX:
            await self._destination.check(INDEX_SUFFIX)
            lengths = joined([part.lengths for part in parts if part.lengths])
            whole = StoredPart(self._destination.name, size_of(content()), content, lengths=lengths)
            as_one = StoredStream(digest(stream.fingerprint, "merged"), [whole])
            indexes = await indexes_of(self._job, as_one, durable=True)
            files += [
                _OutputFile(INDEX_SUFFIX, each.content, is_index=True) for each in indexes if each
            ]
        return files

    async def _many_files(self, stream: StoredStream, part_name: str) -> list[_OutputFile]:
        indexes: Sequence[StoredPart | None] = [None] * len(stream.parts)
        if any(part.format.kind is FormatKind.INDEX for part in stream.parts):
            indexes = await indexes_of(self._job, stream, durable=True)
        present = {n: part for n, part in enumerate(stream.parts) if not part.absent}
        if part_name:
            labels = [(number, part.labels) for number, part in present.items()]
            paths = await paths_from(part_name, labels, len(stream.parts))
        else:
            paths = default_paths(list(present.values()), self._job.reporter.say)
        files = []
        for path, (number, part) in zip(paths, present.items(), strict=True):
            content, has_header = part.content, part.is_bucket and part.header
            if has_header:
                content = joined([await self._stored(part.header), content])
            # Programs that read a folder as one dataset refuse an empty file in it.
            if part.size or has_header or not (part_name or part.is_optional):
                files.append(_OutputFile(path, content))
                if (index := indexes[number]) and part.format.kind is FormatKind.INDEX:
                    files.append(_OutputFile(path + INDEX_SUFFIX, index.content, is_index=True))
            for side in part.side_files:
                place = side.name if side.is_kept else path + SIDE_SUFFIX + side.name
                files.append(_OutputFile(place, side.content, bool(side.mode & 0o100)))
        return files

    async def _stored(self, piece: Content | bytes) -> Content:
        if not isinstance(piece, bytes):
            return piece

        async def text() -> AsyncIterator[bytes]:
            yield piece

        async def store() -> Content:
            stored = recovery.retry_recovering(
                self._workspace, "output", list, lambda: self._write(text())
            )
            return fixed([await stored])

        return await self._literals.get(digest(piece), store)

    async def _write(self, chunks: AsyncIterator[bytes]) -> Span:
        name = f"copy.{os.urandom(8).hex()}"
        file = await self._workspace.write(name, chunks, await self._call(self._place))
        return Span(file, 0, file.size)

    async def _draft(
        self, files: list[_OutputFile], *, merged: bool
    ) -> list[tuple[bytes, int, bytes]]:
        spans = [span for file in files for span in file.content()]
        await recovery.find_losses(self._workspace, spans)
        require_present(spans)
        copies = (await self._call(self._place)).copies
        name = b"draft." + os.urandom(8).hex().encode()
        if merged:
            folder = self._workspace.folder
            made = [await self._make_file(folder, name + f.path, f, copies) for f in files]
            inos = [attr.ino for attr in made]
            await self._stamp_indexes(files, made)
            for ino in inos:
                await self._inherit_group(ino, merged=True)
            return [(name + f.path, ino, f.path) for f, ino in zip(files, inos, strict=True)]
        top = await self._make_top(name)

        batches = [
            files[at : at + MAX_FILES_ASSEMBLED] for at in range(0, len(files), MAX_FILES_ASSEMBLED)
        ]
        added = await map_at_once(
            lambda each: self._add(top, each, copies), batches, BATCHES_AT_ONCE
        )
        await self._stamp_indexes(files, [attr for batch in added for attr in batch])
        return [(name, top, b"")]

    async def _add(self, top: int, files: list[_OutputFile], copies: int) -> list[Attr]:
        """Makes files below the draft's top, in one transaction unless they have many slices."""

        async def plan(file: _OutputFile) -> Assemble:
            above, last = os.path.split(file.path)
            with _naming(file):
                return await self._plan_file(await self._folder(top, above), last, file, copies)

        async def make(at: int) -> Attr:
            with _naming(files[at]):
                return await self._workspace.assemble(planned[at], planned[at].slices)

        await self._workspace.locate(span for file in files for span in file.content())
        planned = await map_at_once(plan, files, COPIES_AT_ONCE)
        if sum(len(each.slices) for each in planned) <= MAX_SLICES:
            try:
                return await self._call(AssembleFiles(planned))
            except SectorError as error:
                if error.errno not in NAMING_ERRORS:  # for those, the file must be found and named
                    raise
        return await map_at_once(make, range(len(files)))

    async def _stamp_indexes(self, files: list[_OutputFile], made: list[Attr]) -> None:
        async def stamp(at: int) -> None:
            # A copy that keeps only the times must not find the index older than its file.
            file = made[at - 1]
            index = await self._call(SetAttr(self._caller, made[at].ino, mtime=file.mtime))
            value = IndexStamp(state_of(file), state_of(index)).encode()
            await self._workspace.paths.set_xattr(index.ino, STAMP, value)

        await map_at_once(stamp, [at for at, file in enumerate(files) if file.is_index])

    async def _inherit_group(self, draft: int, *, merged: bool) -> None:
        folder = self._destination.group_source(merged=merged)
        if folder.mode & stat.S_ISGID or folder.default_acl:
            await self._call(InheritGroup(self._job.run, draft, folder.ino))

    async def _make_top(self, name: bytes) -> int:
        top = await self._make_folder(self._workspace.folder, name)
        await self._inherit_group(top, merged=False)
        if self._replication:
            await self._workspace.paths.set_xattr(top, REPLICATION, b"%d" % self._replication)
        return top

    async def _make_folder(self, parent: int, name: bytes) -> int:
        return (await self._workspace.paths.make_folder(NameInFolder(parent, name), self._mask)).ino

    async def _folder(self, top: int, path: bytes) -> int:
        if not path:
            return top

        async def make() -> int:
            above, name = os.path.split(path)
            return await self._make_folder(await self._folder(top, above), name)

        return await self._folders.get(digest(top, path), make)

    async def _make_file(self, parent: int, name: bytes, file: _OutputFile, copies: int) -> Attr:
        planned = await self._plan_file(parent, name, file, copies)
        return await self._workspace.assemble(planned, planned.slices)

    async def _plan_file(
        self, parent: int, name: bytes, file: _OutputFile, copies: int
    ) -> Assemble:
        """The request for a file, with all of its slices, which may be too many for one message."""
        spans = file.content()
        await self._workspace.locate(spans)
        durable = all(span.file.durable for span in spans)
        if not durable or any(len(each.slaves) < copies for each in slices_of(spans)):
            spans = await self._copy(spans)
        require_present(spans)
        mode = (0o777 if file.executable else 0o666) & self._mask
        own = self._replication if parent == self._workspace.folder else 0
        slices = list(slices_of(spans))
        return Assemble(self._caller, parent, name, mode, size_of(spans), slices, replication=own)

    async def _copy(self, spans: list[Span]) -> list[Span]:
        """Copies bytes that were not written as output, to be as durable as a closed file."""

        async def chunks() -> AsyncIterator[bytes]:
            for at in range(0, size_of(spans), recovery.CHUNK):
                yield await self._workspace.read(window(spans.copy, at, at + recovery.CHUNK)())

        async with self._copying:
            copy = [await self._write(chunks())]
        await self._workspace.locate(copy)
        return copy

    async def _rename(self, draft: bytes, suffix: bytes) -> None:
        job, to = self._job, self._destination
        try:
            parent = await job.namespace.unwatched.make_folders(to.parent, 0o777, job.umask)
            if parent.ino != to.folder.ino:
                await job.namespace.will_write(parent.ino, to.name)
            folder, name = self._workspace.folder, to.name + suffix
            await self._call(
                PublishOutput(job.run, folder, draft, parent.ino, name, to.overwrite, self._final)
            )
        except SectorError as error:
            raise to.refusal(error, suffix) from error

    async def _remove_stale_index(self) -> None:
        """The index of the file that has just been replaced would misdescribe the new one."""
        to = self._destination
        name = to.name + INDEX_SUFFIX
        if not await self._job.namespace.unwatched.find(name, follow=False, start=to.folder.ino):
            return
        try:
            await to.check(INDEX_SUFFIX)
            await self._workspace.paths.remove(NameInFolder(to.folder.ino, name))
        except SectorError as error:
            self._job.reporter.say(f"{quoted(name)} is left as it was, and is out of date: {error}")
