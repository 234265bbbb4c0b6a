"""Pinning a stage's view, as one clone for each of its images.

An image's key is the digest of its manifest, which lists every path with its inode and version. The
files are listed anew for each job, so a key is never stale. Cloning them takes far longer than
listing them, so a large image's clone stays in the work area, and a later job of the same user
that finds the same key only makes a hard link to it.
"""

import bisect
import contextlib
import errno
import os
import stat
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec.structs import replace

from sectorfs.client.paths import NameInFolder
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.namespace import WORK_INO, Entry, Link
from sectorfs.protocol.slices import shifted
from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.messages import Message
from sphered.jobs import recovery
from sphered.jobs.digests import digest
from sphered.jobs.streams import Span, StoredPart, WorkFile, fixed
from sphered.jobs.view_search import FoundView, find_view
from sphered.jobs.workspace import NOTE, PIN_TRIES, Workspace
from sphered.model.errors import JobFailure
from sphered.model.spec import Stage
from sphered.model.view import ImageEntry

LARGE_IMAGE = 200  # entries
MOST_IMAGES = 32  # each is a mount in the sandbox
SPARE_PREFIX = b"image-"
SPARE_SECONDS = 24 * 3600  # after its last use
MANIFEST_COPIES = 2


class _ImageNote(Message, frozen=True):
    place: bytes
    key: str
    manifest_size: int
    size: int


class _ViewNote(Message, frozen=True):
    mounts: list[bytes]
    environment: bytes
    images: list[_ImageNote]


class PinnedImage(NamedTuple):
    place: bytes  # from Sector's root
    key: bytes
    manifest_size: int
    part: StoredPart


class PinnedView(NamedTuple):
    mounts: list[bytes]
    environment: bytes
    images: list[PinnedImage]


def view_name(stage: Stage) -> str:
    return digest("view", stage.environment, stage.read)


async def pin_view(workspace: Workspace, stage: Stage, room: int | None) -> PinnedView:
    """The view that was pinned for these keys, or else the one that they name now.

    A job pins one view at a time, since its views may have images in common.
    """
    saved = await workspace.note(view_name(stage), _ViewNote)
    note = saved[0] if saved else await _pin_anew(workspace, stage, room)
    images = []
    for image in note.images:
        file = WorkFile(workspace.entries[_file_name(image.key)].ino, image.size)
        name = image.place or b"the files of `environment` and `read`"
        part = StoredPart(name, image.size, fixed([Span(file, 0, image.size)]))
        images.append(PinnedImage(image.place, image.key.encode(), image.manifest_size, part))
    return PinnedView(note.mounts, note.environment, images)


def is_expired_spare(entry: Entry) -> bool:
    """Whether an entry of the work area is a spare clone that no job has linked to for long."""
    is_old = entry.attr.ctime < (time.time() - SPARE_SECONDS) * 1e9
    return entry.name.startswith(SPARE_PREFIX) and is_old


async def drop_spares(workspace: Workspace) -> None:
    """For a job that could not read something. Nothing repairs what only a spare clone holds."""
    used = {attr.ino for name, attr in workspace.entries.items() if name.startswith(SPARE_PREFIX)}
    if not used:
        return
    with contextlib.suppress(SectorError):
        for entry in [each async for each in workspace.paths.entries(WORK_INO)]:
            if entry.attr.ino in used:
                await workspace.paths.remove(NameInFolder(WORK_INO, entry.name))


async def _pin_anew(workspace: Workspace, stage: Stage, room: int | None) -> _ViewNote:
    for _ in range(PIN_TRIES):
        found = await find_view(workspace.paths, stage, room)
        try:
            images = [
                await _pin_image(workspace, place, entries, place or view_name(stage).encode())
                for place, entries in split_into_images(found).items()
            ]
        except SectorError as error:
            if error.errno != errno.ESTALE:  # a file was replaced after it had been listed
                raise
        else:
            files = (each for each in found.entries.values() if stat.S_ISREG(each.mode))
            await workspace.paths.require_settled((f.path, f.ino, f.version) for f in files)
            note = _ViewNote(found.mounts, found.environment, images)
            await workspace.save(view_name(stage), note)
            return note
    raise JobFailure("the files of `environment` or `read` keep changing: run the job afterwards")


def split_into_images(view: FoundView) -> dict[bytes, list[ImageEntry]]:
    """Each image's manifest, by its place. The first has the place b""."""
    paths = sorted(view.entries)
    large: dict[bytes, list[ImageEntry]] = {}
    for top in _outermost(view.tops):
        first, end = (bisect.bisect_left(paths, top + after) for after in (b"/", b"0"))
        if end - first >= LARGE_IMAGE and len(large) < MOST_IMAGES:
            inside = map(view.entries.__getitem__, paths[first:end])
            large[top] = [replace(each, path=each.path[len(top) + 1 :]) for each in inside]
            del paths[first:end]
    return {b"": [view.entries[path] for path in paths]} | large


def _outermost(tops: list[bytes]) -> list[bytes]:
    """In the order in which they were named, so the environment comes first."""
    named = dict.fromkeys(tops)

    def is_inside_another(path: bytes) -> bool:
        while path := os.path.dirname(path):
            if path in named:
                return True
        return False

    return [top for top in named if top and not is_inside_another(top)]


def _file_name(key: str) -> bytes:
    return SPARE_PREFIX + key.encode()


async def _pin_image(
    workspace: Workspace, place: bytes, entries: list[ImageEntry], label: bytes
) -> _ImageNote:
    """A user has one spare clone for each `label`, so a new version replaces the old one."""
    spare = SPARE_PREFIX + digest(workspace.caller.uid, label).encode()
    manifest = pack(entries)
    key, size = digest(manifest), len(manifest) + sum(entry.size for entry in entries)
    is_large = len(entries) >= LARGE_IMAGE
    is_pinned = _file_name(key) in workspace.entries  # for another stage, or before a take-over
    if is_pinned or (is_large and await _link_spare(workspace, spare, key)):
        return _ImageNote(place, key, len(manifest), size)
    note = await _clone(workspace, place, entries)
    if is_large:
        await _keep_spare(workspace, spare, workspace.entries[_file_name(note.key)].ino)
    return note


async def _link_spare(workspace: Workspace, spare: bytes, key: str) -> bool:
    paths = workspace.paths
    try:
        attr = await paths.stat(spare, follow=False, start=WORK_INO)
        if unpack(await paths.get_xattr(attr.ino, NOTE), _ImageNote).key != key:
            return False
        link = Link(workspace.caller, attr.ino, workspace.folder, _file_name(key))
        workspace.entries[link.name] = await workspace.client.call(link)
    except SectorError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
    return True


async def _keep_spare(workspace: Workspace, spare: bytes, ino: int) -> None:
    try:
        with contextlib.suppress(SectorError):
            await workspace.paths.remove(NameInFolder(WORK_INO, spare))
        await workspace.client.call(Link(workspace.caller, ino, WORK_INO, spare))
    except SectorError as error:
        if error.errno != errno.EEXIST:  # another job was quicker
            raise


async def _clone(workspace: Workspace, place: bytes, listed: list[ImageEntry]) -> _ImageNote:
    """A file that has been written to since it was listed is taken as it is now."""
    inos = list({entry.ino: None for entry in listed if stat.S_ISREG(entry.mode)})
    try:
        layouts = dict(zip(inos, await workspace.layouts(inos), strict=True))
    except Fenced:
        raise
    except SectorError as error:
        what = quoted(place) if place else "`environment` or `read`"
        raise JobFailure(f"cannot read a file of {what}: {error}", error.errno) from error
    entries = []
    for entry in listed:
        if now := layouts.get(entry.ino):
            attr = now.attr
            entry = replace(entry, size=attr.size, mtime=attr.mtime, version=attr.version)
        entries.append(entry)
    manifest = pack(entries)
    stored = await _store(workspace, manifest)
    slices, size = list(stored.slices), len(manifest)
    for entry in entries:
        if entry.size:
            slices += shifted(layouts[entry.ino].layout.slices, size)
            size += entry.size
    note = _ImageNote(place, digest(manifest), len(manifest), size)
    # A large file is made in several steps, and gets its real name only once it is whole.
    draft = f"draft-image.{os.urandom(8).hex()}"
    file = await workspace.save(draft, note, size, slices)
    link = Link(workspace.caller, file.ino, workspace.folder, _file_name(note.key))
    if link.name not in workspace.entries:
        workspace.entries[link.name] = await workspace.client.call(link)
    return note


async def _store(workspace: Workspace, manifest: bytes) -> WorkFile:
    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(manifest), recovery.CHUNK):
            yield manifest[start : start + recovery.CHUNK]

    async def write() -> WorkFile:
        placement = await workspace.placement("", MANIFEST_COPIES)
        return await workspace.write(f"manifest.{os.urandom(8).hex()}", chunks(), placement)

    file = await recovery.retry_recovering(workspace, "storing a list of files", list, write)
    await workspace.locate([Span(file, 0, file.size)])
    return file
