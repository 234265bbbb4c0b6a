"""A node's cache of the images that jobs' views are made of. Users share nothing."""

import contextlib
import errno
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import trio

from sectorfs.base.sizes import format_size
from sectorfs.dataplane.extents import new_buffer
from sectorfs.errors import quoted
from sectorfs.wire.framing import unpack
from sphered.model.protocol import TaskView, ViewImage
from sphered.model.view import ImageEntry
from sphered.runner.task_io import WINDOW, Failed
from sphered.spe.attachments import is_plain_path
from sphered.spe.fetching import Fetcher
from sphered.spe.image_files import ImageFiles, MissingFile
from sphered.spe.sandbox.confinement import Bind

COST_OF_ENTRY = 2048  # about what a disk loses to each file, on top of its bytes
LEAST_COST = 16 << 20  # bounds the number of images


@dataclass(eq=False)
class _CachedImage:
    cost: int = 0
    files: ImageFiles | None = None  # set once it is whole
    users: int = 0  # attempts
    fetching: trio.Lock = field(default_factory=trio.Lock)


class ImageCache:
    """Fetches each image once. It drops the least lately used for room, but never one in use."""

    def __init__(self, folder: Path, budget: int, nursery: trio.Nursery) -> None:
        self.bytes_fetched = 0
        self._folder = folder
        self._budget = budget
        self._nursery = nursery
        self._images: dict[tuple[int, bytes], _CachedImage] = {}  # by uid and key; the oldest first

    @contextlib.asynccontextmanager
    async def hold(
        self, uid: int, view: TaskView | None, fetcher: Fetcher
    ) -> AsyncIterator[tuple[Bind, ...]]:
        """Keeps a view's images on this node for a block, and gives the mounts that show them."""
        if not view:
            yield ()
            return
        self._check(view)
        with contextlib.ExitStack() as held:
            cached = [held.enter_context(self._use(uid, image)) for image in view.images]
            tops = []
            for image, copy in zip(view.images, cached, strict=True):
                async with copy.fetching:
                    copy.files = copy.files or await self._fetch(uid, image, copy, fetcher)
                tops.append((copy.files.top, os.fsdecode(image.place)))
            mounts = [Path(os.fsdecode(mount)) for mount in view.mounts]
            yield tuple(Bind(top, mount / place) for mount in mounts for top, place in tops)

    def _check(self, view: TaskView) -> None:
        sizes = {
            image.source.name: image.source.size - image.manifest_size for image in view.images
        }
        if sum(sizes.values()) > self._budget:
            raise Failed(
                f"its `environment` and `read` come to {format_size(sum(sizes.values()))}, and "
                f"this node's `read_cache` is {format_size(self._budget)}. "
                f"The largest part is {quoted(max(sizes, key=sizes.__getitem__))}"
            )
        for path in (*view.mounts, *(b"/" + image.place for image in view.images[1:])):
            if path[:1] != b"/" or not is_plain_path(path[1:]):
                raise Failed(f"a job cannot be shown Sector's files at {quoted(path)}")

    @contextlib.contextmanager
    def _use(self, uid: int, image: ViewImage) -> Iterator[_CachedImage]:
        key = uid, image.source.key
        cached = self._images[key] = self._images.pop(key, _CachedImage())
        cached.users += 1
        try:
            yield cached
        finally:
            cached.users -= 1
            if not (cached.users or cached.files):
                del self._images[key]

    async def _fetch(
        self, uid: int, image: ViewImage, cached: _CachedImage, fetcher: Fetcher
    ) -> ImageFiles:
        source, manifest = image.source.id, memoryview(bytearray(image.manifest_size))
        await fetcher.read(source, 0, manifest, counted=False)
        entries = await trio.to_thread.run_sync(unpack, bytes(manifest), list[ImageEntry])
        # A name of its own, so that no sandbox is reused with the mount of a copy that has gone.
        files = ImageFiles(self._folder / os.urandom(8).hex(), self._folder / f"user-{uid}")
        try:
            missing = await trio.to_thread.run_sync(files.lay_out, entries, len(manifest))
            # Only now, so that what an older version has in common with this one stays.
            cached.cost = max(image.source.size + COST_OF_ENTRY * len(entries), LEAST_COST)
            await self._make_room()
            buffer = new_buffer(min(image.source.size, WINDOW))
            for start, end, some in _windows(missing):
                await fetcher.read(source, start, buffer[: end - start], counted=False)
                await trio.to_thread.run_sync(files.fill, some, start, buffer[: end - start])
                self.bytes_fetched += end - start
        except BaseException as error:
            cached.cost = 0
            self._nursery.start_soon(trio.to_thread.run_sync, files.remove)
            if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
                raise Failed(f"a path in {quoted(image.source.name)} is too long") from None
            raise
        return files

    async def _make_room(self) -> None:
        while sum(cached.cost for cached in self._images.values()) > self._budget:
            idle = (key for key, cached in self._images.items() if not cached.users)
            if not (oldest := next(idle, None)):
                return
            if files := self._images.pop(oldest).files:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(files.remove)


def _windows(missing: list[MissingFile]) -> Iterator[tuple[int, int, list[MissingFile]]]:
    """Ranges of the image that hold only missing bytes, each with the files that it touches."""
    start = end = 0
    files: list[MissingFile] = []
    for file in missing:
        if files and file.start != end:
            yield start, end, files
            files = []
        if not files:
            start = file.start
        files.append(file)
        end = file.start + file.entry.size
        while end - start > WINDOW:
            yield start, start + WINDOW, files
            start, files = start + WINDOW, [file]
    if files:
        yield start, end, files
