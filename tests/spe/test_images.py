"""A node's cache of images, and where a sandbox may show them."""

import stat
from pathlib import Path

import pytest
import trio

from sectorfs.wire.framing import pack
from sphered.jobs.digests import digest
from sphered.model.protocol import InputSource, TaskView, ViewImage
from sphered.model.view import FOLDER, ImageEntry
from sphered.runner.task_io import Failed
from sphered.spe import images
from sphered.spe.config import SpeConfig
from sphered.spe.sandbox.confinement import Bind, require_free
from tests.support.jobs import read_files

FILE, LINK = stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


class Pinned:
    """An image of files that are given by inode, as its own fetcher."""

    def __init__(self, files, others=()):
        entries = [ImageEntry(b"%d" % ino, FILE, len(data), 1, ino) for ino, data in files.items()]
        manifest = pack([*entries, *others])
        self.data = manifest + b"".join(files.values())
        source = InputSource(-1, b"envs/big", len(self.data), key=digest(manifest).encode())
        self.view = TaskView([b"/sector"], [ViewImage(b"", len(manifest), source)])
        self.expected = {str(ino): data for ino, data in files.items()}

    async def read(self, source, start, into, counted):
        await trio.lowlevel.checkpoint()
        into[:] = self.data[start : start + len(into)]


@pytest.fixture
async def cache(tmp_path, nursery, monkeypatch):
    monkeypatch.setattr(images, "WINDOW", 7)
    return images.ImageCache(tmp_path, 2 * images.LEAST_COST, nursery)


async def fetched_for(cache, image, uid=1):
    before = cache.bytes_fetched
    async with cache.hold(uid, image.view, image) as (bind,):
        assert read_files(bind.source) == image.expected
    return cache.bytes_fetched - before


async def test_files_are_shared_among_a_users_images_until_the_last_is_dropped(cache, tmp_path):
    common = {1: b"", 2: b"0123456789abcdefghijk", 3: b"", 4: b"x"}
    old, new, other, last = (
        Pinned(f) for f in (common, {**common, 5: b"new"}, {6: b"6"}, {7: b"7"})
    )
    assert [await fetched_for(cache, each) for each in (old, old, new)] == [22, 0, 3]
    assert [await fetched_for(cache, each) for each in (other, old)] == [1, 0]
    assert await fetched_for(cache, old, uid=2) == 22
    await fetched_for(cache, other)
    await fetched_for(cache, last)
    assert sorted(read_files(tmp_path).values()) == [b"6", b"6", b"7", b"7"]


async def test_an_image_in_use_stays_and_is_fetched_once(cache):
    first = Pinned({1: b"first"})
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(fetched_for, cache, first)
    assert cache.bytes_fetched == 5
    async with cache.hold(1, first.view, first) as (bind,):
        for ino in range(2, 6):
            await fetched_for(cache, Pinned({ino: b"other"}))
        assert read_files(bind.source) == first.expected


async def test_too_large_an_image_is_refused_by_name(tmp_path, nursery):
    with pytest.raises(Failed, match=r"`read_cache` is 4 B.*envs/big"):
        await fetched_for(images.ImageCache(tmp_path, 4, nursery), Pinned({1: b"12345"}))


@pytest.mark.parametrize("path", [b"link/x", b"../x", b"/x", b".."])
async def test_a_manifest_cannot_lead_out_of_its_image(cache, tmp_path, path):
    others = [ImageEntry(b"link", LINK, target=bytes(tmp_path)), ImageEntry(path, FOLDER)]
    with pytest.raises(Failed, match="cannot stand"):
        await fetched_for(cache, Pinned({}, others))
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("mount", ["/usr", "/etc/sector", "/sphere", "/tmp", "/proc/1"])
def test_a_view_cannot_cover_the_sandboxs_own_files(tmp_path, mount):
    config = SpeConfig(masters=[], credentials=tmp_path, data=tmp_path, slave="")
    require_free(config, [Bind(tmp_path, Path("/sector")), Bind(tmp_path, Path("/tmp/mine/m"))])
    with pytest.raises(Failed, match="overlaps"):
        require_free(config, [Bind(tmp_path, Path(mount))])
