import os
import random
import stat
import subprocess

import pytest
import trio
from click.testing import CliRunner

from sectorfs.base.config import ClientConfig
from sectorfs.cli.transfer import get, put
from sectorfs.client.files.files import open_files
from sectorfs.client.transfer.contents import CHUNK, partial_name
from sectorfs.client.transfer.sides import LocalSide, SectorSide
from sectorfs.client.transfer.trees import TreeCopy
from tests.support.cluster import Cluster
from tests.support.metrics import requests_taken


def snapshot(top):
    found = {}
    for path in top.rglob("*"):
        info = path.lstat()
        if path.is_symlink():
            found[path.relative_to(top)] = os.readlink(path)
        else:
            content = path.read_bytes() if path.is_file() else None
            found[path.relative_to(top)] = (info.st_mode, info.st_mtime_ns, content)
    return found


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "tree"
    (top / "deep/er/empty").mkdir(parents=True)
    (top / "deep/er/large").write_bytes(random.Random(1).randbytes(2 * CHUNK + 5))
    (top / "nothing").touch()
    (top / os.fsdecode(b"odd \xff\n" + b"x" * 249)).write_text("name")
    (top / "link").symlink_to("deep/missing")
    (top / "deep/script").write_text("#!/bin/sh\n")
    (top / "deep/script").chmod(0o550)
    with (top / "sparse").open("wb") as sparse:
        sparse.write(b"start")
        sparse.truncate(3 * CHUNK)
    return top


def test_a_tree_goes_in_and_comes_out_the_same(cluster, folder, tree, tmp_path):
    cluster.sector("put", tree, f"{folder.name}/new/copy")
    assert snapshot(folder / "new/copy") == snapshot(tree)
    assert (folder / "new/copy/sparse").stat().st_blocks * 512 < 2 * CHUNK
    cluster.sector("get", folder / "new/copy", f"{tmp_path}/out/")
    assert snapshot(tmp_path / "out/copy") == snapshot(tree)


def test_a_second_run_copies_only_what_differs(cluster, folder, tree):
    cluster.sector("put", tree, folder)
    (tree / "nothing").write_text("something")
    summary = cluster.sector("put", tree, folder).stdout
    assert summary == "Copied and verified 1 file (9 B); 5 were there already.\n"

    before = (folder / "nothing").stat()
    (folder / "nothing").write_text("SOMETHING")
    os.utime(folder / "nothing", ns=(before.st_atime_ns, before.st_mtime_ns))
    cluster.sector("put", "--checksum", tree, folder)
    assert snapshot(folder) == snapshot(tree)


def test_what_cannot_be_copied_is_named_and_the_rest_arrives(cluster, folder, tree):
    os.mkfifo(tree / "pipe")
    (folder / "deep").write_text("mine")
    done = cluster.sector("put", tree, folder, check=False)
    assert done.returncode == 1
    assert "pipe" in done.stderr
    assert f"'{tree}/deep' to '/{folder.name}/deep': the target is not a folder" in done.stderr
    assert (folder / "deep").read_text() == "mine"
    assert (folder / "nothing").exists()

    missing = cluster.sector("get", "/no/such", tree, check=False)
    assert missing.returncode == 1
    assert "'/no/such': there is no" in missing.stderr


@pytest.mark.needs_root
def test_no_draft_is_left_where_a_flag_forbids_its_rename(cluster, folder, tmp_path):
    for top in (tmp_path / "tree", folder):
        (top / "log").mkdir(parents=True)
        (top / "fixed").write_text(str(top))
    (tmp_path / "tree/log/file").write_text("new")
    (tmp_path / "tree/log/link").symlink_to("file")
    subprocess.run(["chattr", "+a", folder / "log"], check=True)
    subprocess.run(["chattr", "+i", folder / "fixed"], check=True)
    try:
        whole = cluster.sector("put", tmp_path / "tree", folder, check=False)
        one = cluster.sector("put", tmp_path / "tree/fixed", folder / "log", check=False)
    finally:
        subprocess.run(["chattr", "-ai", folder / "log", folder / "fixed"], check=True)
    assert whole.stderr.count("its folder is append-only") == 2
    assert "the target is immutable" in whole.stderr and "append-only" in one.stderr
    assert sorted(path.name for path in folder.rglob("*")) == ["fixed", "log"]


def test_a_folder_in_the_mount_is_not_copied_into_itself(cluster, folder):
    (folder / "data/deep").mkdir(parents=True)
    (folder / "link").symlink_to(folder / "data/deep")
    before = snapshot(folder)
    for command in ("put", "get"):
        for target in ("data", "data/new/copy", "link/copy"):
            done = cluster.sector(command, folder / "data", folder / target, check=False)
            assert done.returncode == 1
            assert "cannot be copied into itself" in done.stderr
    assert snapshot(folder) == before
    cluster.sector("put", folder / "data", folder / "data-2")
    assert (folder / "data-2/deep").is_dir()


def test_a_tree_with_a_mount_in_it_is_copied_but_for_the_copy_itself():
    cluster = Cluster(slaves=1, compute=False)
    (tree := cluster.home / "tree").mkdir()
    cluster.mount = tree / "sector"
    with cluster:
        (cluster.mount / "file").write_text("text")
        done = cluster.sector("put", tree, "/backup", check=False)
        assert "it is the copy itself" in done.stderr
        assert (cluster.mount / "backup/sector/file").read_text() == "text"
        assert not (cluster.mount / "backup/sector/backup").exists()


@pytest.mark.parametrize("command", [put, get])
@pytest.mark.parametrize("paths", [["", "there"], ["here", ""]])
def test_an_empty_path_is_refused(command, paths):
    done = CliRunner().invoke(command, paths)
    assert done.exit_code == 2
    assert "must not be empty" in done.output


class Interrupted(Exception):
    pass


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize("damaged", [False, True])
async def test_an_interrupted_copy_resumes_unless_its_draft_is_damaged(
    cluster, folder, tmp_path, monkeypatch, upload, damaged
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    content = random.Random(2).randbytes(4 * CHUNK)
    ends = [(tmp_path / "file",) * 2, (folder / "file", f"/{folder.name}/file")]
    (original, source), (copy, target) = ends if upload else ends[::-1]
    original.write_bytes(content)

    async def run(advance):
        async with open_files(ClientConfig.load(cluster.client_config)) as files:
            sides = [LocalSide(), SectorSide(files)]
            tree = TreeCopy(*(sides if upload else sides[::-1]), parallel=1, by_content=False)
            await tree.scan(os.fsencode(source), os.fsencode(target), into=False)
            await tree.run(advance)
            return tree.outcome

    steps = []

    def stop_half_way(size):
        steps.append(size)
        if sum(steps) == 2 * CHUNK:
            raise Interrupted

    with pytest.raises(Interrupted):
        await run(stop_half_way)
    assert not copy.exists()
    draft = partial_name(os.fsencode(copy))
    assert stat.S_IMODE(os.stat(draft).st_mode) == 0o600
    if damaged:
        with open(draft, "r+b") as file:
            file.write(b"damage")

    outcome = await run(lambda _: None)
    assert outcome.resumed_bytes == (0 if damaged else 2 * CHUNK)
    assert copy.read_bytes() == content
    assert not os.path.exists(draft)
    assert not list((tmp_path / "cache").rglob("copies/*"))


def test_small_files_come_out_in_bulk(cluster, folder, tmp_path):
    for number in range(20):
        (folder / str(number)).write_text(str(number))
    before = requests_taken(cluster, "master")
    cluster.sector("get", folder, tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(folder)
    assert (requests_taken(cluster, "master") - before)["Open"] < 10


async def test_a_file_that_changes_after_its_prefetch_is_read_as_it_is_now(cluster, folder):
    path = os.fsencode(f"/{folder.name}/file")
    async with open_files(ClientConfig.load(cluster.client_config)) as files:
        side = SectorSide(files)
        async with side.open(path, write=True) as file:
            await file.write(0, b"old")
        side.prefetch([await side.info(path)])
        with trio.fail_after(30):
            while not files.budget.used:
                await trio.sleep(0.01)
        await trio.to_thread.run_sync((folder / "file").write_bytes, b"new")
        async with side.open(path) as file:
            assert await file.read(0, 3) == b"new"
