"""Drafts and unfinished folders, between two local folders."""

import os
import random
import stat
import tempfile
from pathlib import Path

import pytest

from sectorfs.client.transfer.contents import CHUNK, partial_name
from sectorfs.client.transfer.sides import LocalSide
from sectorfs.client.transfer.trees import TreeCopy


class Interrupted(Exception):
    pass


@pytest.fixture(autouse=True)
def own_journals(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def home():
    """A folder of an ordinary user, as whom the test runs: modes do not hold root back."""
    own = os.geteuid()
    os.seteuid(own or 4242)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(own)


async def copy(source, target, advance=lambda _: None):
    tree = TreeCopy(LocalSide(), LocalSide(), parallel=2, by_content=False)
    await tree.scan(os.fsencode(source), os.fsencode(target), into=False)
    await tree.run(advance)
    return tree.outcome


async def interrupt(source, target, after):
    steps = []

    def advance(size):
        steps.append(size)
        if sum(steps) >= after:
            raise Interrupted

    with pytest.raises(Interrupted):
        await copy(source, target, advance)


async def test_a_draft_left_in_the_source_is_not_copied_over_the_new_one(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    content = random.Random(1).randbytes(3 * CHUNK)
    (source / "file").write_bytes(content)
    with open(partial_name(os.fsencode(source / "file")), "wb") as draft:
        draft.write(b"unfinished")

    assert not (await copy(source, target)).failures
    assert os.listdir(target) == ["file"]
    assert (target / "file").read_bytes() == content


async def test_a_draft_that_another_copy_has_replaced_does_not_take_the_name(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(b"new")
    target.write_bytes(b"earlier")

    def begin_another_copy(size):
        if size:
            draft = partial_name(os.fsencode(target))
            os.unlink(draft)
            with open(draft, "wb") as file:
                file.write(b"n")

    outcome = await copy(source, target, begin_another_copy)
    assert target.read_bytes() == b"earlier"
    assert "another copy" in outcome.failures[0]


async def test_the_draft_of_a_longer_file_is_not_resumed(tmp_path):
    short, long, target = tmp_path / "short", tmp_path / "long", tmp_path / "target"
    content = random.Random(2).randbytes(4 * CHUNK)
    short.write_bytes(content[: 2 * CHUNK])
    long.write_bytes(content)
    await interrupt(short, target, after=CHUNK)
    await interrupt(long, target, after=3 * CHUNK)

    assert not (await copy(short, target)).failures
    assert target.stat().st_size == 2 * CHUNK
    assert target.read_bytes() == content[: 2 * CHUNK]


async def test_a_copy_with_holes_resumes_after_its_last_whole_chunk(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    with source.open("wb") as file:
        for chunk in (1, 5, 7):
            os.pwrite(file.fileno(), b"%d" % chunk * 10, chunk * CHUNK + 100)
        file.truncate(9 * CHUNK + 1)
    await interrupt(source, target, after=6 * CHUNK)

    steps = []
    assert not (await copy(source, target, steps.append)).failures
    assert [step for step in steps if step] == [6 * CHUNK, 2 * CHUNK, CHUNK + 1]
    assert target.read_bytes() == source.read_bytes()


async def test_a_resumed_folder_gets_its_mode_under_a_set_group_id_parent(tmp_path):
    source, parent = tmp_path / "source", tmp_path / "parent"
    for folder, mode in ((source, 0o750), (parent, 0o2775)):
        folder.mkdir()
        folder.chmod(mode)
    (source / "file").write_text("content")
    await interrupt(source, parent / "target", after=1)

    await copy(source, parent / "target")
    assert stat.S_IMODE((parent / "target").stat().st_mode) == 0o750


@pytest.mark.parametrize("interrupted", [False, True])
async def test_a_second_run_adds_to_a_read_only_folder_and_leaves_it_so(home, interrupted):
    source, target = home / "source", home / "target"
    source.mkdir(0o555)
    await copy(source, target)
    source.chmod(0o755)
    (source / "new").write_text("content")
    source.chmod(0o555)
    if interrupted:
        await interrupt(source, target, after=1)

    assert not (await copy(source, target)).failures
    assert (target / "new").read_text() == "content"
    assert target.stat().st_mode == source.stat().st_mode


async def test_a_folder_that_its_owner_made_read_only_is_not_written(home):
    source, target = home / "source", home / "target"
    source.mkdir()
    (source / "new").touch()
    target.mkdir(0o555)
    outcome = await copy(source, target)
    assert outcome.failures == [f"'{source}/new' to '{target}/new': Permission denied"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o555


async def test_a_draft_that_had_become_read_only_is_replaced(home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    source, target = home / "source", home / "target"
    source.write_bytes(random.Random(3).randbytes(3 * CHUNK))
    await interrupt(source, target, after=2 * CHUNK)
    os.chmod(partial_name(os.fsencode(target)), 0o444)

    assert not (await copy(source, target)).failures
    assert target.read_bytes() == source.read_bytes()


async def test_every_folder_is_synced_with_its_new_names_in_it(tmp_path, monkeypatch):
    synced, fsync = {}, os.fsync

    def note(descriptor):
        if (path := Path(f"/proc/self/fd/{descriptor}").readlink()).is_dir():
            synced[str(path.relative_to(tmp_path))] = sorted(os.listdir(path))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    (tmp_path / "source/deep").mkdir(parents=True)
    (tmp_path / "source/deep/file").touch()
    await copy(tmp_path / "source", tmp_path / "new/target")
    assert synced == {
        ".": ["new", "source"],
        "new": ["target"],
        "new/target": ["deep"],
        "new/target/deep": ["file"],
    }
