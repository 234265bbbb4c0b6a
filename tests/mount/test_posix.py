"""What works on a local file system works on one mount."""

import errno
import mmap
import os
import random
import shutil
import stat
import subprocess

import pytest

from sectorfs.base import linux
from sectorfs.protocol.namespace import RENAME_EXCHANGE, RENAME_NOREPLACE
from tests.support.files import (
    KEEP_SIZE,
    PUNCH_HOLE,
    copy_file_range,
    fails_with,
    fallocate,
    opened,
    rename,
)

MIB = 1 << 20


def test_a_file_of_several_extents_reads_back_on_another_mount(a, b):
    data = random.Random(1).randbytes(20 * MIB + 17)
    (a / "file").write_bytes(data)
    assert (b / "file").read_bytes() == data


def test_names_are_any_bytes(a, b):
    names = {b"\xff\xfe", b"new\nline", b" ", "é".encode(), b"x" * 255, b"-rf", b"A", b"a"}
    for name in names:
        (a / os.fsdecode(name)).write_bytes(name)
    assert set(os.listdir(bytes(b))) == names
    assert all((b / os.fsdecode(name)).read_bytes() == name for name in names)
    with fails_with(errno.ENAMETOOLONG):
        (a / ("x" * 256)).touch()


def test_an_unlinked_file_lives_while_it_is_open(a, b):
    with opened(a / "file") as file:
        os.write(file, b"before ")
        (b / "file").unlink()
        os.write(file, b"after")
        os.fsync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file, 100, 0) == b"before after"
        assert os.fstat(file).st_nlink == 0
    assert os.listdir(a) == []


def test_hard_links_share_an_inode_whose_number_is_the_same_everywhere(a, b):
    (a / "one").write_text("text")
    os.link(a / "one", a / "two")
    assert (a / "one").stat().st_nlink == 2
    assert (b / "two").stat().st_ino == (a / "one").stat().st_ino
    (a / "one").unlink()
    assert (a / "two").stat().st_nlink == 1


def test_rename_honours_its_flags(a):
    (a / "one").write_text("1")
    (a / "two").write_text("2")
    with fails_with(errno.EEXIST):
        rename(a / "one", a / "two", RENAME_NOREPLACE)
    rename(a / "one", a / "two", RENAME_EXCHANGE)
    assert ((a / "one").read_text(), (a / "two").read_text()) == ("2", "1")


def test_holes_take_no_space_and_can_be_sought(a, b):
    with opened(a / "file") as file:
        os.pwrite(file, b"x" * 8192, MIB)
        os.pwrite(file, b"end", 1 << 40)
        fallocate(file, PUNCH_HOLE | KEEP_SIZE, MIB, 4096)
    assert (b / "file").stat().st_blocks * 512 < 8192
    with opened(b / "file") as file:
        assert os.lseek(file, 0, linux.SEEK_DATA) == MIB + 4096
        assert os.lseek(file, MIB + 4096, linux.SEEK_HOLE) == MIB + 8192
        assert os.lseek(file, MIB + 8192, linux.SEEK_DATA) == 1 << 40
        assert os.lseek(file, 1 << 40, linux.SEEK_HOLE) == (1 << 40) + 3
        assert os.pread(file, 4, MIB + 4094) == b"\0\0xx"
        with fails_with(errno.ENXIO):
            os.lseek(file, (1 << 40) + 3, linux.SEEK_DATA)


def test_seeking_and_copying_pass_over_a_hole_of_any_length(cluster, a, b):
    with opened(a / "file") as file:
        os.pwrite(file, b"start", 0)
        os.pwrite(file, b"middle", 1 << 58)
        os.ftruncate(file, 1 << 59)
    cluster.sector("get", f"/{a.name}/file", b / "got")
    cluster.sector("put", b / "got", f"/{a.name}/put")
    cluster.sector("put", "--checksum", b / "got", f"/{a.name}/put")
    with opened(a / "put") as file:
        assert os.fstat(file).st_size == 1 << 59
        assert os.lseek(file, 1 << 30, linux.SEEK_DATA) == 1 << 58
        assert os.pread(file, 5, 0) + os.pread(file, 7, 1 << 58) == b"startmiddle\0"
        with fails_with(errno.ENXIO):
            os.lseek(file, (1 << 58) + (1 << 30), linux.SEEK_DATA)


def test_fallocate_grows_a_file_but_not_past_the_clusters_space(a):
    with opened(a / "file") as file:
        fallocate(file, 0, 0, 5000)
        fallocate(file, KEEP_SIZE, 0, 9000)
        with fails_with(errno.ENOSPC):
            fallocate(file, 0, 0, 1 << 55)
    assert (a / "file").read_bytes() == bytes(5000)


def test_copy_file_range_moves_no_data_and_outlives_its_source(cluster, a, b):
    data = random.Random(2).randbytes(8 * MIB)
    (a / "source").write_bytes(data)
    io_counters = f"/proc/{cluster.pid('mount')}/io"

    def bytes_through_the_mount():
        with open(io_counters) as counters:
            return sum(int(line.split()[1]) for line in counters if "char" in line)

    before = bytes_through_the_mount()
    with opened(a / "source") as source, opened(a / "copy") as copy:
        assert copy_file_range(source, copy, 1 << 30, 5, 3) == len(data) - 5
    assert bytes_through_the_mount() - before < MIB
    (a / "source").unlink()
    assert (b / "copy").read_bytes() == bytes(3) + data[5:]


def test_opening_with_truncation_discards_what_another_handle_had_buffered(a, b):
    with opened(a / "file") as first:
        os.write(first, b"a long first version")
        (a / "file").write_text("short")
    assert (b / "file").read_text() == "short"


def test_a_late_flush_keeps_the_time_that_was_set(a, b):
    with opened(a / "file") as file:
        os.write(file, b"text")
        os.utime(file, ns=(-123_456_789, 1_234_567_890_123_456_789))
    status = (b / "file").stat()
    assert (status.st_atime_ns, status.st_mtime_ns) == (-123_456_789, 1_234_567_890_123_456_789)


def test_closing_changes_nothing_that_fstat_has_shown(a, b):
    with opened(a / "file") as file:
        os.write(file, b"text")
        before = os.fstat(file)
    for after in ((a / "file").stat(), (b / "file").stat()):
        assert (after.st_mtime_ns, after.st_ctime_ns) == (before.st_mtime_ns, before.st_ctime_ns)


def test_a_mapping_is_not_appended_through_a_handle_that_appends(a, b):
    (a / "file").write_bytes(b"....")
    with opened(a / "file", os.O_RDWR | os.O_APPEND) as file:
        with mmap.mmap(file, 4) as mapping:
            mapping[:2] = b"ab"
            mapping.flush()
        os.write(file, b"!")
    assert (b / "file").read_bytes() == b"ab..!"


def test_programs_run_from_the_mount(a, b):
    shutil.copy(shutil.which("echo"), a / "echo")
    assert subprocess.check_output([b / "echo", "hello"]) == b"hello\n"


def test_special_files_work(a):
    os.mkfifo(a / "pipe")
    with opened(a / "pipe") as pipe:
        os.write(pipe, b"through")
        assert os.read(pipe, 10) == b"through"
    assert stat.S_ISFIFO((a / "pipe").stat().st_mode)


def test_a_listing_gives_each_lasting_entry_once_while_others_come_and_go(a, b):
    lasting = {f"lasting-{number}" for number in range(300)}
    for name in lasting:
        os.mknod(a / name)
    seen = []
    for entry in os.scandir(b):
        seen.append(entry.name)
        if entry.name in lasting and len(seen) % 3 == 0:
            os.unlink(entry.path)
            os.mknod(a / f"new-{entry.name}")
    assert len(seen) == len(set(seen))
    assert lasting <= set(seen)


def test_user_xattrs_are_stored_and_others_are_not_supported(a, b):
    (a / "file").touch()
    assert os.listxattr(a / "file") == os.listxattr(b / "file") == []
    os.setxattr(a / "file", "user.colour", b"\0red")
    assert os.listxattr(a / "file") == os.listxattr(b / "file") == ["user.colour"]
    assert os.getxattr(b / "file", "user.colour") == b"\0red"
    with fails_with(errno.EEXIST):
        os.setxattr(b / "file", "user.colour", b"", os.XATTR_CREATE)
    os.removexattr(b / "file", "user.colour")
    with fails_with(errno.ENODATA):
        os.getxattr(a / "file", "user.colour")
    with fails_with(errno.EOPNOTSUPP):
        os.getxattr(a / "file", "system.nfs4_acl")


@pytest.mark.needs_root
def test_supplementary_groups_count(cluster, a):
    os.chown(a, 0, 4321)
    a.chmod(0o2770)
    as_user = {"user": 1234, "group": 1234, "check": False}
    assert cluster.run("touch", a / "file", extra_groups=[], **as_user).returncode
    assert not cluster.run("touch", a / "file", extra_groups=[4321], **as_user).returncode
    assert ((a / "file").stat().st_uid, (a / "file").stat().st_gid) == (1234, 4321)


@pytest.mark.needs_root
@pytest.mark.parametrize("change", ["echo x >> file", "echo x > file", "echo x 1<> file"])
def test_another_users_write_clears_setuid(cluster, a, change):
    (a / "file").write_text("program")
    (a / "file").chmod(0o6777)
    cluster.shell(change, cwd=a, user=1234, group=1234)
    assert stat.S_IMODE((a / "file").stat().st_mode) == 0o777


def test_a_removed_pipe_or_folder_can_be_looked_at_while_it_is_open(a):
    os.mkfifo(a / "pipe")
    (a / "folder").mkdir()
    with opened(a / "pipe") as pipe, opened(a / "folder", os.O_RDONLY) as folder:
        (a / "pipe").unlink()
        (a / "folder").rmdir()
        assert stat.S_ISFIFO(os.fstat(pipe).st_mode)
        assert os.fstat(pipe).st_nlink == os.fstat(folder).st_nlink == 0
        assert os.listdir(folder) == []


def test_direct_reads_and_writes_agree_with_cached_ones(a, b):
    data = random.Random(3).randbytes(2 * MIB)
    with mmap.mmap(-1, len(data)) as aligned:
        aligned[:] = data
        with opened(a / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT) as file:
            os.write(file, aligned)
        assert (b / "file").read_bytes() == data
        with opened(b / "file", os.O_RDONLY | os.O_DIRECT) as file:
            os.fstat(file)
            os.truncate(a / "file", 5000)
            assert os.preadv(file, [aligned], 4096) == 5000 - 4096
        assert aligned[: 5000 - 4096] == data[4096:5000]
