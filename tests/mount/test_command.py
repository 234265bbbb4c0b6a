import errno
import os
import sys

import psutil
import pyfuse3
import pytest

from sectorfs.errors import Fenced, SectorError
from sectorfs.mount.ops.handlers import handler
from sectorfs.mount.options import kernel_options, parse_options
from tests.support.files import fails_with, opened
from tests.support.metrics import requests_taken
from tests.support.waiting import wait_for


def test_a_detached_mount_works_at_once_and_ends_with_its_unmounting(cluster, a):
    point = cluster.home / "read only"
    (a / "file").write_text("text")
    cluster.sector("mount", point, "--detach", "-o", "ro", "--log", cluster.home / "detached.log")
    try:
        (daemon,) = [
            each
            for each in psutil.process_iter(["cmdline"])
            if str(point) in (each.info["cmdline"] or [])
        ]
        assert (point / a.name / "file").read_text() == "text"
        with fails_with(errno.EROFS):
            (point / a.name / "file").unlink()
    finally:
        cluster.run("fusermount3", "-uz", point)
    wait_for(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)


def test_on_a_synchronous_mount_each_change_is_committed_when_it_returns(cluster, a):
    point = cluster.add_mount("-o", "sync")
    for flags in (os.O_WRONLY, os.O_WRONLY | os.O_APPEND):
        with opened(point / a.name / "file", flags | os.O_CREAT | os.O_TRUNC) as file:
            os.write(file, b"text")
            assert (a / "file").read_bytes() == b"text"
    (top := point / a.name / "top").mkdir()
    os.setxattr(top, "user.sector.durability", b"fsync")
    before = requests_taken(cluster, "master")
    for number in range(10):
        (top / str(number)).mkdir()
    assert (requests_taken(cluster, "master") - before)["MakeNode"] >= 10
    cluster.run("fusermount3", "-uz", point)


def test_mistakes_are_refused_in_one_line(cluster):
    for arguments, reason in [
        ([cluster.mount], "already mounted"),
        ([cluster.client_config], "not a folder"),
        ([cluster.home / "new", "-o", "max_write=1"], "unknown mount option"),
    ]:
        done = cluster.sector("mount", *arguments, check=False)
        assert done.returncode == 1
        assert reason in done.stderr and done.stderr.count("\n") == 1


def test_the_mount_refuses_to_start_without_its_locks(cluster):
    too_early = "import pyfuse3; from sectorfs.cli.main import main; main()"
    point = cluster.home / "unhooked"
    done = cluster.run(sys.executable, "-c", too_early, "mount", point, check=False)
    assert done.returncode == 1
    assert "could not attach" in done.stderr
    assert not point.is_mount()


def test_only_a_trusted_hosts_root_shares_its_mount_unasked():
    shared = {"allow_other", "default_permissions", "nosuid", "nodev"}
    assert shared <= kernel_options([], root=True, account=False)
    assert "allow_other" not in kernel_options([], root=True, account=True)
    assert "allow_other" not in kernel_options([], root=False, account=False)
    asked = kernel_options(parse_options(["suid,dev", "noallow_other"]), root=True, account=False)
    assert asked & (shared | {"suid", "dev"}) == {"suid", "dev", "default_permissions"}


@pytest.mark.parametrize(
    ("error", "code"),
    [(KeyError(), errno.EIO), (Fenced("gone"), errno.EIO), (SectorError(errno.EPERM), errno.EPERM)],
)
async def test_any_failure_of_a_handler_becomes_the_errno_of_that_call(error, code):
    @handler
    async def lookup():
        raise error

    with pytest.raises(pyfuse3.FUSEError) as failure:
        await lookup()
    assert failure.value.errno == code
