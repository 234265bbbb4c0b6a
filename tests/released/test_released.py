"""What a release stored opens whole. `make.sh` packed each archive with that release."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, Job
from tests.support.waiting import wait_for

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
LARGE = b"large\n" * 102_400

pytestmark = [
    pytest.mark.needs_root,
    pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name),
]


def unpack(archive, **options):
    cluster = Cluster(**options)
    subprocess.run(["tar", "--extract", "--file", archive, "--directory", cluster.home], check=True)
    config = cluster.config_file("master")
    config.write_text(config.read_text().replace("/var/tmp/sector-release", str(cluster.home)))
    return cluster


def lines_up_to(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


def check_files(cluster):
    tree = cluster.mount / "tree"
    small = (tree / "small").stat()
    assert (tree / "small").read_text() == lines_up_to(10)
    assert (small.st_uid, small.st_gid, small.st_nlink) == (2001, 2002, 2)
    assert small.st_mtime_ns == 1_500_000_000_123_456_789
    assert os.getxattr(tree / "deep/link", "user.note") == b"kept"
    assert (tree / "deep").stat().st_mode == stat.S_IFDIR | 0o2750
    assert (tree / "deep/symlink").read_bytes() == LARGE
    assert (tree / "clone").read_bytes() == LARGE[:6] + b"changed" + LARGE[13:]
    assert (tree / "fifo").is_fifo()
    assert (tree / os.fsdecode(b"\xff name")).read_text() == "raw\n"
    assert not (tree / "removed").exists()
    for name in (".trash", "tree/.snapshots"):
        assert (cluster.mount / name).read_text() == "mine\n"
    with (tree / "sparse").open("rb") as sparse:
        assert os.lseek(sparse.fileno(), 0, os.SEEK_DATA) == 1 << 33
        assert os.pread(sparse.fileno(), 9, (1 << 33) - 1) == b"\0end"
    assert (cluster.mount / "one-copy/file").read_text() == lines_up_to(5)
    assert os.getxattr(cluster.mount / "one-copy/file", "user.sector.replication") == b"1"


def check_snapshot(cluster):
    (cluster.mount / ".snapshots/first").mkdir()
    (cluster.mount / "tree/.snapshots").rename(cluster.mount / "tree/renamed")
    (cluster.mount / "tree/large").unlink()
    assert (cluster.mount / "tree/.snapshots/first/large").read_bytes() == LARGE
    assert (cluster.mount / ".snapshots/first/tree/.snapshots").read_text() == "mine\n"


def check_accounts(cluster):
    assert "/home/ana" in cluster.sector("user", "list").stdout
    members = cluster.sector("cert", "list").stdout.splitlines()
    assert any("laptop" in line and "revoked" in line for line in members)


def check_jobs(cluster):
    """Each line of a half-run job's output tells when its segment ran."""
    stopped_at = int((cluster.folder / "stopped-at").read_text())
    for name in ("queued", "half-run", "driven"):
        job = Job(cluster.jobs, name)
        assert job.wait(), job.read("failed")

    def ran_before_the_stop(name):
        lines = (cluster.mount / name).read_text().splitlines()
        return [(word, int(time) <= stopped_at) for word, time in map(str.split, lines)]

    assert (cluster.mount / "queued").read_text() == "100\n"
    assert ran_before_the_stop("half-run") == [("A", True), ("B", True), ("C", False)]
    assert ran_before_the_stop("driven") == [("a", True), ("b", True), ("c", True)]


def test_a_released_cluster_opens_with_its_files_accounts_locks_and_jobs(archive):
    def lock():
        with contextlib.suppress(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True

    master = {"session_timeout": 600}
    with unpack(archive, settings={"master": master}) as cluster:
        with (cluster.mount / "tree/small").open("r+") as file:
            assert not lock()
            master["session_timeout"] = 3
            cluster.stop(["master"])
            cluster.configure()
            cluster.up()
            wait_for(lock, "the session that held the lock to end")
        check_files(cluster)
        check_accounts(cluster)
        check_jobs(cluster)
        (cluster.mount / "one-copy/file").unlink()
        (removed,) = cluster.mount.glob(".trash~/*/one-copy/file")
        assert removed.read_text() == lines_up_to(5)
        check_snapshot(cluster)
        status = json.loads(cluster.sector("status", "--json").stdout)
        assert not status["warnings"]


def test_a_released_backup_restores_them(archive):
    cluster = unpack(archive)
    for store in ("master", "security"):
        shutil.rmtree(cluster.folder / store)
    cluster.sector("restore", "--dir", cluster.folder)
    with cluster:
        check_files(cluster)
        check_accounts(cluster)
        check_jobs(cluster)
