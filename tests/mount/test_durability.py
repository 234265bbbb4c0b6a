"""What a mount's change log promises in an `fsync` folder, and what it saves."""

import contextlib
import errno
import os
import shutil
import subprocess

import pytest

from tests.support.cluster import Cluster
from tests.support.files import fails_with, opened
from tests.support.metrics import requests_taken
from tests.support.waiting import wait_for

DURABILITY = "user.sector.durability"
SINGLE = ["Create", "Commit", "MakeNode", "Remove", "Rename", "SetAttr", "Link", "Open"]


@pytest.fixture
def a(folder):
    os.setxattr(folder, DURABILITY, b"fsync")
    return folder


@contextlib.contextmanager
def at_most(cluster, count, kinds):
    before = requests_taken(cluster, "master")
    yield
    taken = requests_taken(cluster, "master") - before
    assert sum(taken[kind] for kind in kinds) <= count, taken


def contents(top):
    paths = [path for path in top.rglob("*") if not path.is_dir()]
    return {str(path.relative_to(top)): (path.read_bytes(), path.stat().st_mode) for path in paths}


def work_in(top):
    for number in range(10):
        (folder := top / f"new-{number}").mkdir()
        for name in "abcde":
            (folder / name).write_text(name)
            with (folder / name).open("a") as file:
                file.write((folder / "a").read_text())
        (folder / "b").chmod(0o600)
        (folder / "c").rename(folder / "d")
        os.link(folder / "e", folder / "linked")
        (folder / "e").unlink()
        (folder / "to-a").symlink_to("a")
        shutil.copyfile(folder / "to-a", folder / "copy")
        assert sorted(os.listdir(folder)) == ["a", "b", "copy", "d", "linked", "to-a"]
        folder.rename(top / str(number))


def test_a_tree_is_built_and_read_back_with_no_request_for_each_file(cluster, a, b, tmp_path):
    with at_most(cluster, 30, [*SINGLE, "ApplyBatch", "Lookup", "GetAttr"]):
        work_in(a)
    work_in(tmp_path)
    assert contents(b) == contents(tmp_path)


def test_an_old_tree_is_changed_and_removed_in_batches(cluster, folder, b):
    work_in(folder)
    os.setxattr(folder, DURABILITY, b"fsync")
    with at_most(cluster, 10, SINGLE):
        subprocess.run(["chmod", "-R", "go-rwx", folder], check=True)
        assert not any(mode & 0o077 for mode in (p.stat().st_mode for p in folder.glob("*/*")))
        for number in range(9):
            shutil.rmtree(folder / str(number))
    assert os.listdir(b) == ["9"]


def test_a_refused_name_is_reported_by_its_own_call(a):
    (a / "folder").mkdir()
    (a / "folder" / "file").touch()
    with fails_with(errno.EEXIST):
        (a / "folder").mkdir()
    with fails_with(errno.ENOTEMPTY):
        (a / "folder").rmdir()
    with fails_with(errno.ENAMETOOLONG):
        (a / ("x" * 256)).touch()
    with fails_with(errno.EINVAL):
        os.setxattr(a, DURABILITY, b"sometimes")


def test_an_open_file_outlives_its_name_and_its_lease(a, b):
    with opened(a / "removed") as removed, opened(a / "kept", mode=0o400) as kept:
        for file in (removed, kept):
            os.write(file, b"before ")
        (a / "removed").unlink()
        assert (b / "kept").read_text() == "before "
        for file in (removed, kept):
            os.write(file, b"after")
            assert os.pread(file, 100, 0) == b"before after"
    assert contents(b).keys() == {"kept"} and (b / "kept").read_text() == "before after"


def test_a_file_may_outgrow_the_log(a, b):
    content = os.urandom(3 << 20)
    with open(a / "large", "wb", buffering=0) as file:
        for start in range(0, len(content), 100_000):
            file.write(content[start : start + 100_000])
    assert (a / "large").read_bytes() == (b / "large").read_bytes() == content


def test_a_listing_goes_on_when_its_lease_is_recalled(a, b):
    names = {f"{number:0200}" for number in range(400)}
    for name in names:
        (a / name).touch()
    with os.scandir(a) as entries:
        found = [next(entries).name]
        (b / "late").touch()
        found += [entry.name for entry in entries]
    assert len(found) == len(set(found)) and set(found) - {"late"} == names


def test_two_mounts_that_share_a_folder_do_not_pass_its_lease_to_and_fro(cluster, a, b):
    with at_most(cluster, 8, ["ApplyBatch"]):
        for number in range(40):
            ((a, b)[number % 2] / str(number)).touch()
    assert len(os.listdir(a)) == len(os.listdir(b)) == 40


def test_a_job_reads_what_has_not_been_sent(cluster, a):
    (a / "input").write_text("text")
    cluster.run_job(a.name, {"input": f"{a}/input", "output": f"{a}/out", "command": "cat"})
    assert (a / "out" / "input.out").read_text() == "text"


def test_what_survives_an_unmount_a_crash_and_a_full_cluster():
    settings = {"master": {"session_timeout": 2}}
    with Cluster(compute=False, slave_capacity=40 << 20, settings=settings) as cluster:
        (top := cluster.mount / "top").mkdir()
        os.setxattr(top, DURABILITY, b"fsync")

        def fill(name):
            (top / name).mkdir()
            for number in range(30):
                (top / name / str(number)).write_text(name)

        def count_left(name):
            paths = sorted((top / name).glob("*"), key=lambda path: int(path.name))
            assert [path.name for path in paths] == [str(number) for number in range(len(paths))]
            assert all(path.read_text() == name for path in paths[:-1])
            return len(paths)

        fill("unmounted")
        subprocess.run(["fusermount3", "-u", cluster.mount], check=True)
        wait_for(lambda: not cluster.is_running("mount"), "the mount to end")
        cluster.up()
        assert count_left("unmounted") == 30

        fill("synced")
        with opened(cluster.mount, os.O_DIRECTORY) as root:
            os.fsync(root)
        fill("crashed")
        cluster.kill("mount")
        cluster.up()
        assert count_left("synced") == 30
        count_left("crashed")

        closed, content = [], os.urandom(500_000)
        with fails_with(errno.ENOSPC):
            for number in range(1000):
                (top / str(number)).write_bytes(content)
                closed.append(top / str(number))
        with opened(top, os.O_DIRECTORY) as folder:
            os.fsync(folder)
        assert len(closed) > 20 and all(path.read_bytes() == content for path in closed)
