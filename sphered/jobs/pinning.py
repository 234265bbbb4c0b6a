"""Fixing a job's input files as they are, by cloning them into its folder. No bytes move.

Many files share one clone, end to end. The list of the clones is saved last, so a set of files is
either pinned or not.
"""

import errno
import stat
from collections.abc import Awaitable, Callable

from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.files import FileLayout
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.slices import shifted
from sectorfs.wire.messages import Message, Row
from sphered.jobs import recovery
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.digests import digest
from sphered.jobs.input_indexes import with_index_checked
from sphered.jobs.matching import Match
from sphered.jobs.streams import PartIdentity, Span, StoredPart, StoredStream, WorkFile, fixed
from sphered.jobs.workspace import PIN_TRIES, Workspace
from sphered.model.errors import JobFailure
from sphered.records.formats import INDEX_SUFFIX

FILES_PER_CLONE = 256


class _Pinned(Row, frozen=True):
    name: bytes
    relative: bytes
    mode: int
    size: int
    index_size: int | None  # its index follows it in the clone
    index_fault: str = ""
    identities: list[PartIdentity] = []  # of the file, and of its index


class _Clone(Message, frozen=True):
    files: list[_Pinned]
    clones: int  # in the set


async def pin(
    workspace: Workspace, key: str, find: Callable[[], Awaitable[list[Match]]]
) -> StoredStream:
    """The files that were pinned under `key`, or else those that `find` gives now."""
    if first := await workspace.note(f"{key}.0", _Clone):
        names = [f"{key}.{number}" for number in range(1, first[0].clones)]
        others = await map_at_once(lambda name: workspace.note(name, _Clone), names)
        clones = [(note, WorkFile(a.ino, a.size)) for note, a in filter(None, [first, *others])]
    else:
        found = await find()
        batches = [found[at : at + FILES_PER_CLONE] for at in range(0, len(found), FILES_PER_CLONE)]

        async def clone(number: int) -> tuple[_Clone, WorkFile]:
            return await _clone(workspace, f"{key}.{number}", batches[number], len(batches))

        clones = await map_at_once(clone, range(1, len(batches)), 4)
        clones.insert(0, await clone(0))
    parts = [part for note, file in clones for part in _parts(note, file)]
    return StoredStream(digest([file.ino for _, file in clones]), parts)


async def _clone(
    workspace: Workspace, name: str, matches: list[Match], clones: int
) -> tuple[_Clone, WorkFile]:
    found = matches
    for _ in range(PIN_TRIES):
        matches = await _check_indexes(workspace, found)
        layouts = await _layouts(workspace, matches)
        now = {each.attr.ino: each.attr for each in layouts}
        if any(m.idx and _versions_differ(now, m.attr, m.idx) for m in matches):
            found = [
                m._replace(attr=now[m.attr.ino], idx=m.idx and now.get(m.idx.ino, m.idx))
                for m in found
            ]
            continue
        await workspace.paths.require_settled(
            (m.name, attr.ino, now[attr.ino].version)
            for m in matches
            for attr in (m.attr, m.idx)
            if attr
        )
        sizes = iter(each.attr.size for each in layouts)
        identities = map(_identity_of, layouts)
        files = [
            _Pinned(
                m.name,
                m.relative,
                stat.S_IMODE(m.attr.mode),
                next(sizes),
                next(sizes) if m.idx else None,
                m.index_fault,
                [next(identities) for _ in range(2 if m.idx else 1)],
            )
            for m in matches
        ]
        slices, size = [], 0
        for each in layouts:
            slices += shifted(each.layout.slices, size)
            size += each.attr.size
        note = _Clone(files, clones)
        try:
            return note, await workspace.save(name, note, size, slices)
        except SectorError as error:
            if error.errno != errno.ESTALE:  # a file was rewritten after its layout was read
                raise
    raise JobFailure(f"{quoted(matches[0].name)} or a file near it keeps being rewritten")


def _identity_of(file: FileLayout) -> PartIdentity:
    slices = [(s.position, s.length, s.extent, s.offset) for s in file.layout.slices]
    return PartIdentity(
        bytes.fromhex(digest(file.attr.size, slices)), file.attr.ino, file.attr.version
    )


async def _check_indexes(workspace: Workspace, matches: list[Match]) -> list[Match]:
    async def check(file: Match) -> Match:
        if not file.idx:
            return file
        what = f"cannot read {quoted(file.name + INDEX_SUFFIX)}"
        return await recovery.retry_recovering(
            workspace, what, list, lambda: with_index_checked(workspace.paths, file)
        )

    return await map_at_once(check, matches) if any(m.idx for m in matches) else matches


def _versions_differ(now: dict[int, Attr], *checked: Attr) -> bool:
    return any(now[attr.ino].version != attr.version for attr in checked)


async def _layouts(workspace: Workspace, matches: list[Match]) -> list[FileLayout]:
    inos = [attr.ino for each in matches for attr in (each.attr, each.idx) if attr]
    try:
        return await workspace.layouts(inos)
    except Fenced:
        raise
    except SectorError as error:
        if len(matches) == 1 or error.errno == errno.EIO:
            which = " or its index" if matches[0].idx else ""
            raise JobFailure(
                f"cannot read {quoted(matches[0].name)}{which}: {error}", error.errno
            ) from error
    # The master does not say which file it refused.
    return [layout for each in matches for layout in await _layouts(workspace, [each])]


def _parts(note: _Clone, clone: WorkFile) -> list[StoredPart]:
    parts, position = [], 0
    for file in note.files:
        content = fixed([Span(clone, position, file.size)])
        part = StoredPart(file.name, file.size, content, file.relative, file.name, file.mode)
        position += file.size
        index = None
        if file.index_size is not None:
            content = fixed([Span(clone, position, file.index_size)])
            index = StoredPart(file.name + INDEX_SUFFIX, file.index_size, content)
            position += file.index_size
        for each, identity in zip(filter(None, (part, index)), file.identities, strict=False):
            each.identity = identity
        part.set_index(index, file.index_fault)
        parts.append(part)
    return parts
