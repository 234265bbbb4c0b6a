"""A mount outlives dead masters, dead slaves, full disks and its own death."""

import errno
import fcntl
import mmap
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.clients import client_file, holders
from tests.support.cluster import Cluster
from tests.support.files import fails_with, opened
from tests.support.waiting import wait_for

MIB = 1 << 20
SLAVES = ["slave-1", "slave-2", "slave-3"]
TRY = fcntl.LOCK_EX | fcntl.LOCK_NB


@pytest.fixture(scope="module")
def own_cluster():
    settings = {"master": {"session_timeout": 4}}
    with Cluster(compute=False, slave_capacity=50 * MIB, settings=settings) as started:
        started.second = started.add_mount()
        yield started


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    own_cluster.up()


@pytest.fixture
def second_mount(cluster):
    return cluster.second


def can_lock(cluster, path):
    return cluster.run("flock", "-n", path, "true", check=False).returncode == 0


def is_mounted(path):
    return str(path) in [mount.mountpoint for mount in psutil.disk_partitions(all=True)]


def test_open_files_buffered_writes_and_locks_outlive_a_restart_of_the_master(cluster, a, b):
    # Another process writes, since starting the master from here would flush this one's files.
    command = ["flock", a / "file", "tee", a / "file"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer,
        opened(a / "unlinked") as unlinked,
    ):

        def write(word):
            os.write(writer.stdin.fileno(), word)
            assert writer.stdout.read(len(word)) == word

        os.write(unlinked, b"nameless")
        os.fsync(unlinked)
        (a / "unlinked").unlink()
        write(b"before ")
        wait_for(lambda: (b / "file").read_bytes() == b"before ", "the commit")
        cluster.kill("master")
        write(b"during ")
        cluster.up()
        write(b"after")
        assert not can_lock(cluster, b / "file")
        writer.stdin.close()
        assert writer.wait(60) == 0
        assert (b / "file").read_bytes() == b"before during after"
        os.posix_fadvise(unlinked, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(unlinked, 100, 0) == b"nameless"


def test_a_killed_mount_loses_its_lock_and_is_cleared_by_the_next(cluster, a, b):
    file = os.open(a / "file", os.O_RDWR | os.O_CREAT)
    os.write(file, b"synced")
    os.fsync(file)
    fcntl.flock(file, TRY)
    assert not can_lock(cluster, b / "file")
    cluster.kill("mount")
    cluster.up()
    with fails_with(errno.ENOTCONN):
        os.close(file)
    assert (a / "file").read_bytes() == b"synced"
    wait_for(lambda: can_lock(cluster, b / "file"), "the lock")


def test_a_dead_mount_stays_in_the_way_until_a_master_answers(cluster, a):
    cluster.kill("mount", "master")
    assert cluster.sector("mount", cluster.mount, "--wait", "1", check=False).returncode
    with fails_with(errno.ENOTCONN):
        (cluster.mount / "misplaced").touch()


def test_a_mount_that_is_killed_inside_a_notice_to_the_kernel_blocks_nobody(cluster, a, b):
    def is_waiting(pid):
        threads = Path(f"/proc/{pid}/task").glob("*/wchan")
        return any(re.search("folio|page", thread.read_text()) for thread in threads)

    (b / "file").write_text("text")
    [notifier] = psutil.Process(cluster.pid("mount")).children()
    for slave in SLAVES:
        cluster.freeze(slave)
    with subprocess.Popen(["cat", a / "file"], stderr=subprocess.DEVNULL) as reader:
        try:
            wait_for(lambda: is_waiting(reader.pid), "the read to hold a page")
            (b / "file").chmod(0o600)
            wait_for(lambda: is_waiting(notifier.pid), "the notice to wait for that page")
            cluster.kill("mount")
        finally:
            for slave in SLAVES:
                cluster.thaw(slave)
        assert reader.wait(60) == 1
    with fails_with(errno.ENOTCONN, errno.ECONNABORTED):
        os.listdir(a)
    wait_for(lambda: not notifier.is_running() or notifier.status() == "zombie", "its exit")
    cluster.up()
    assert (a / "file").read_text() == "text"


def test_a_mount_replaces_a_notifier_that_was_killed(cluster, a, b):
    (b / "file").write_text("old")
    with opened(a / "file", os.O_RDONLY) as file, mmap.mmap(file, 3, prot=mmap.PROT_READ) as mapped:
        assert mapped[:] == b"old"
        [notifier] = psutil.Process(cluster.pid("mount")).children()
        notifier.kill()
        with opened(b / "file") as other:
            os.write(other, b"new")
        wait_for(lambda: mapped[:] == b"new", "the page to be dropped")


def test_a_mount_that_was_cut_off_commits_nothing_and_carries_on(cluster, a, b):
    (a / "untouched").write_text("still readable")
    locked, written = (os.open(a / name, os.O_RDWR | os.O_CREAT) for name in ("locked", "written"))
    with opened(a / "untouched") as untouched:
        fcntl.flock(locked, TRY)
        os.write(written, b"first")
        os.fsync(written)
        for slave in SLAVES:  # so that no commit slips in before the mount is frozen
            cluster.freeze(slave)
        os.write(written, b" and stale")
        cluster.freeze("mount")
        try:
            for slave in SLAVES:
                cluster.thaw(slave)
            with opened(b / "locked") as waiter:
                fcntl.flock(waiter, fcntl.LOCK_EX)
            (b / "written").write_text("the other mount's")
        finally:
            cluster.thaw("mount")
        with fails_with(errno.EIO):
            os.fsync(written)
        for use in (lambda: os.write(locked, b"unprotected"), lambda: os.close(locked)):
            with fails_with(errno.EIO):
                use()
        assert os.read(untouched, 100) == b"still readable"
    assert (a / "written").read_text() == (b / "written").read_text() == "the other mount's"
    os.pwrite(written, b"THE", 0)
    os.close(written)
    assert (b / "written").read_text() == "THE other mount's"


def test_a_program_that_has_lost_a_lock_changes_nothing_until_it_closes_the_file(cluster, a, b):
    script = """
        exec 8>>log 9>>lock; flock 9; echo locked; read
        echo 'may be buffered, and is then lost' >&8
        for change in 'echo x >new' 'echo x >&8' ': >data' 'mv data moved' 'rm data' \
            'mkdir folder' 'chmod 0 data' 'truncate -s 1 data' 'fallocate -l 99 data' \
            '"$0" -c "$1"' 'ln data link'
        do (exec 9>&-; eval "$change") 2>&- && echo "$change"; done
        echo refused; read
        exec 9>&-; echo after >>data
    """
    (a / "data").write_text("before\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    set_xattr = [sys.executable, "import os; os.setxattr('data', 'user.x', b'')"]
    with subprocess.Popen(["bash", "-c", script, *set_xattr], cwd=a, bufsize=0, **pipes) as holder:
        assert holder.stdout.readline() == b"locked\n"
        cluster.freeze("mount")
        try:
            holder.stdin.write(b"\n")
            wait_for(lambda: can_lock(cluster, b / "lock"), "the session to end")
        finally:
            cluster.thaw("mount")
        assert holder.stdout.readline() == b"refused\n"
        (a / "bystander").write_text("carries on")
        holder.stdin.close()
        assert holder.wait(60) == 0
    assert sorted(os.listdir(b)) == ["bystander", "data", "lock", "log"]
    assert ((b / "data").read_text(), (b / "log").read_text()) == ("before\nafter\n", "")


def test_a_full_cluster_says_so_and_recovers(cluster, a):
    def space_is_sane():
        space = os.statvfs(a)
        return 0 <= space.f_bavail <= space.f_bfree <= space.f_blocks > 0

    free = os.statvfs(a).f_bfree
    block = os.urandom(MIB)
    with fails_with(errno.ENOSPC), opened(a / "huge") as file:
        for _ in range(500):
            os.write(file, block)
    assert os.listdir(a) == ["huge"]
    assert space_is_sane() and os.statvfs(a).f_bfree < free
    kept = (a / "huge").read_bytes()
    assert kept == block * (len(kept) // MIB)
    (a / "huge").unlink()
    (a / "new").write_bytes(block * 20)
    cluster.kill("slave-1")
    assert space_is_sane()
    assert (a / "new").read_bytes() == block * 20
    (a / "new").unlink()


def test_troubled_files_are_linked_and_a_dead_slaves_copy_is_not_faked(cluster, a):
    def links(health):
        folder = cluster.mount / ".cluster" / health
        return {link.resolve() for link in folder.iterdir()}

    short, long, single = a / "50% done", a / ("long" * 63), a / "single"
    single.touch()
    os.setxattr(single, "user.sector.replication", b"1")
    for path in (short, long, single):
        path.write_text("text")
    for path in (short, long):
        wait_for(lambda path=path: os.getxattr(path, "user.sector.health") == b"healthy")
    holder = os.getxattr(single, "user.sector.replicas").split()[0].decode()
    with opened(cluster.mount / ".replicas" / a.name / short.name / holder, os.O_RDONLY) as copy:
        cluster.kill(holder)
        with fails_with(errno.EIO):
            os.read(copy, 10)
    wait_for(lambda: {short, long} <= links("under-replicated"), "the links")
    wait_for(lambda: links("lost") == {single}, "the lost file's link")


def test_a_call_gives_up_at_its_deadline(cluster, a):
    config = cluster.folder / "impatient.toml"
    config.write_text("deadline = 2\n" + cluster.client_config.read_text())
    impatient = cluster.add_mount(config=config)
    cluster.freeze("master")
    try:
        with fails_with(errno.EIO):
            (impatient / a.name / "new").mkdir()
    finally:
        cluster.thaw("master")
    wait_for(lambda: os.path.isdir(impatient / a.name), "the mount to work again")
    lonely = impatient / a.name / "lonely"
    lonely.touch()
    os.setxattr(lonely, "user.sector.replication", b"1")
    lonely.write_text("text")
    cluster.kill(os.getxattr(lonely, "user.sector.replicas").split()[0].decode())
    with fails_with(errno.EIO):
        lonely.read_text()
    cluster.up()
    assert lonely.read_text() == "text"
    cluster.run("fusermount3", "-u", impatient)
    wait_for(lambda: not cluster.is_running(impatient.name), "the mount to exit")


def test_sigterm_commits_what_is_buffered_and_unmounts(cluster, a, b):
    file = os.open(a / "file", os.O_WRONLY | os.O_CREAT)
    os.write(file, b"buffered")
    os.kill(cluster.pid("mount"), signal.SIGTERM)
    wait_for(lambda: not cluster.is_running("mount"), "the mount to exit")
    with fails_with(errno.ENOTCONN):
        os.close(file)
    assert not is_mounted(cluster.mount)
    assert (b / "file").read_bytes() == b"buffered"


def test_a_file_closed_just_before_the_master_died_can_be_written_elsewhere(cluster, a, b):
    (a / "file").write_text("first")
    cluster.kill("master")
    cluster.up()
    with (b / "file").open("a") as file:
        file.write(" second")
    assert (a / "file").read_text() == "first second"
    assert "did not give back its lease" not in cluster.log_file("master").read_text()


def test_an_evicted_mount_loses_its_locks_and_late_writes_and_carries_on(cluster, a, b, durability):
    for name in ("locked", "plain", "read"):
        (a / name).write_text("old")
    victim = client_file(cluster.mount, cluster.second)
    with (
        opened(b / "locked") as locked,
        opened(b / "read", os.O_RDONLY) as read,
        opened(b / "plain") as plain,
    ):
        fcntl.flock(locked, TRY)
        assert holders(a / "locked")[victim.name].startswith("exclusive flock")
        assert os.write(locked, b"unsaved") == 7
        cluster.freeze("mount-2")
        try:
            victim.unlink()
            with opened(a / "locked", os.O_WRONLY | os.O_TRUNC) as taken:
                fcntl.flock(taken, TRY)
                os.write(taken, b"new")
        finally:
            cluster.thaw("mount-2")
        assert wait_for(lambda: client_file(cluster.mount, cluster.second)) != victim
        assert (b / "locked").read_text() == "new"
        replacement = os.open(os.devnull, os.O_RDONLY)
        with fails_with(errno.EIO):
            os.write(locked, b"late")
        os.dup2(replacement, locked)  # closes it, and so lifts the guard on this process
        os.close(replacement)
        with fails_with(errno.EIO):
            os.write(plain, b"late")
        assert os.read(read, 10) == b"old"
        assert holders(a / "plain") == {}
    (b / "read").write_text("recovered")
    found = [(a / name).read_text() for name in ("locked", "plain", "read")]
    assert found == ["new", "old", "recovered"]
    assert "an admin has evicted this client" in cluster.log_file("mount-2").read_text()
    wait_for(lambda: f"evicted the client {victim.name}" in cluster.sector("audit").stdout)


def test_a_mount_that_evicts_itself_refuses_the_writes_of_a_file_under_a_lease(cluster, a, b):
    os.setxattr(a, "user.sector.durability", b"fsync")
    victim = client_file(cluster.mount, cluster.mount)
    with opened(a / "file") as file:
        os.write(file, b"synced")
        os.fsync(file)
        victim.unlink()
        with fails_with(errno.EIO):
            os.write(file, b", late")
    assert not victim.exists()
    assert (b / "file").read_text() == "synced"
