"""Quotas as users meet them: through mounts, `put`, fsspec, jobs and the `sector` command."""

import contextlib
import errno
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from sectorfs.protocol.quotas import UNSENT_BYTES
from tests.support.files import copy_file_range, du, fails_with, opened, usage
from tests.support.jobs import Jobs

MIB = 1 << 20
QUOTA, FILE_QUOTA = "user.sector.quota", "user.sector.file_quota"


def test_eight_writers_on_two_mounts_never_pass_a_quota(a, b, durability):
    """They start with leases, and clones then take most of the room from under them."""

    def write(folder):
        written = {}
        while True:
            number = len(written)
            path, content = folder / str(number), os.urandom(32 << 10)
            try:
                path.write_bytes(content)
            except OSError as error:
                assert error.errno == errno.EDQUOT
                return written
            written[path] = content
            if number == 6:
                started.wait(60)

    quota, started = 2 * UNSENT_BYTES + 5 * MIB, threading.Barrier(9)
    (a / "seed").write_bytes(bytes(4 * MIB))
    folders = [mount / f"{number}-{mount is a}" for number in range(4) for mount in (a, b)]
    for folder in folders:
        folder.mkdir()
    os.setxattr(a, QUOTA, b"%d" % quota)
    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(write, folder) for folder in folders]
        started.wait(60)
        with opened(a / "seed") as seed, opened(a / "clones") as clones, fails_with(errno.EDQUOT):
            for at in range(0, quota, 4 * MIB):
                copy_file_range(seed, clones, 4 * MIB, 0, at)
        written = {path: data for each in writers for path, data in each.result().items()}
    size, files = usage(b)
    assert quota - (32 << 10) < size <= quota
    assert (size, files + 1) == (du(b, "--block-size=1"), du(b, "--inodes"))
    for path, content in written.items():
        other = b if path.is_relative_to(a) else a
        assert (other / path.parent.name / path.name).read_bytes() == content


def test_the_call_itself_reports_a_quota_of_files_which_df_shows(a, b, durability):
    os.setxattr(a, FILE_QUOTA, b"12")
    os.setxattr(a, QUOTA, b"8M")
    (a / "d").mkdir()
    for number in range(11):
        (a / f"d/{number}").write_bytes(bytes(4096))
    for make in (os.mkdir, os.mkfifo, lambda path: open(path, "x")):  # noqa: SIM115
        with fails_with(errno.EDQUOT):
            make(a / "d/more")
    with opened(a / "d/0") as file, fails_with(errno.EDQUOT):
        os.posix_fallocate(file, 0, 9 * MIB)
    shown = os.statvfs(b / "d")
    assert (shown.f_files, shown.f_ffree) == (12, 0)
    assert (shown.f_blocks * shown.f_frsize, shown.f_blocks - shown.f_bavail) == (8 * MIB, 11)
    assert os.statvfs(b.parent).f_blocks > shown.f_blocks
    (a / "d/0").unlink()
    (b / "d/more").mkdir()


def test_put_fsspec_and_jobs_obey_a_quota(cluster, folder, tmp_path):
    (folder / "q").mkdir()
    os.setxattr(folder / "q", QUOTA, b"1K")
    (tmp_path / "big").write_bytes(os.urandom(2000))
    put = cluster.sector("put", tmp_path / "big", f"/{folder.name}/q/", check=False)
    assert put.returncode and "quota of" in put.stderr
    assert os.listdir(folder / "q") == []
    fs = fsspec.filesystem("sector", config=str(cluster.client_config))
    with fails_with(errno.EDQUOT):
        fs.pipe_file(f"/{folder.name}/q/big", bytes(2000))
    with fails_with(errno.EDQUOT), fs.open(f"/{folder.name}/q/big", "wb") as file:
        file.write(bytes(2000))
    jobs = Jobs(cluster, folder)
    jobs.given({"a": b"x\n" * 1000})
    assert "quota of" in jobs.failure(command="cat", output=f"/{folder.name}/q/out")
    assert usage(folder / "q")[0] == 0


def test_put_names_the_draft_that_a_quota_leaves_and_resumes_from_it(cluster, folder, tmp_path):
    os.setxattr(folder, QUOTA, b"20M")
    (tmp_path / "big").write_bytes(content := os.urandom(MIB) * 32)
    put = cluster.sector("put", tmp_path / "big", f"/{folder.name}/", check=False)
    (draft,) = os.listdir(folder)
    assert put.returncode and f"{draft}' stays" in put.stderr
    os.removexattr(folder, QUOTA)
    assert "earlier try" in cluster.sector("put", tmp_path / "big", f"/{folder.name}/").stdout
    assert (folder / "big").read_bytes() == content


@pytest.mark.needs_root
def test_a_uid_without_an_account_has_a_quota(cluster, folder, durability):
    def as_user(script):
        return cluster.shell(script, user=uid, group=uid, cwd=folder, check=False)

    uid = 58_310 + (durability == "fsync")  # no other test on the shared cluster uses these
    folder.chmod(0o777)
    told = cluster.sector("user", "set", str(uid), "--quota", "10k", "--file-quota", "50").stdout
    assert f"uid {uid} may own 10.0 KiB in 50 files" in told
    with contextlib.ExitStack() as stack:
        lifted = "--quota", "none", "--file-quota", "0"
        stack.callback(cluster.sector, "user", "set", str(uid), *lifted)
        assert not as_user("head -c 6000 /dev/zero >a").returncode
        assert "quota exceeded" in as_user("cp a b").stderr
        for number in range(8):  # so that root has the folder's lease
            (folder / str(number)).write_bytes(bytes(6000))
        with fails_with(errno.EDQUOT):
            os.chown(folder / "7", uid, uid)
        users = cluster.mount / ".cluster/users"
        assert as_user(f"ls {users}").stdout.split() == [str(uid)]
        assert "denied" in as_user(f"cat {users}/0").stderr
        assert "bytes: 6000\nfiles: 2\nquota: 10240\n" in as_user(f"cat {users}/{uid}").stdout
        assert {"0", str(uid)} <= set(os.listdir(users))
        listed = json.loads(cluster.sector("user", "usage", "--json").stdout)
        assert [each["size"] for each in listed if each["uid"] == uid] == [6000]
