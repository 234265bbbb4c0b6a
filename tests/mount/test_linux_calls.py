"""Linux's calls beyond POSIX, through real mounts."""

import ctypes
import errno
import fcntl
import os
import re
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from sectorfs.protocol.namespace import RENAME_NOREPLACE, RENAME_WHITEOUT
from tests.support.cluster import PROGRAMS
from tests.support.files import KEEP_SIZE, PUNCH_HOLE, fails_with, fallocate, opened, rename

UNNAMED = 0o20000000 | os.O_DIRECTORY | os.O_RDWR  # O_TMPFILE
F_OFD_GETLK, F_OFD_SETLK = 36, 37
AT_FDCWD = -100
libc = ctypes.CDLL(None, use_errno=True)


def needs_linux(*version):
    running = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return pytest.mark.skipif(running < version, reason="the kernel does not pass the call on")


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def give_name(descriptor, path):
    with opened("/proc/self/fd", os.O_RDONLY) as folder:
        os.link(str(descriptor), path, src_dir_fd=folder, follow_symlinks=True)


def handle_of(path):
    handle = ctypes.create_string_buffer((128).to_bytes(4, sys.byteorder), 136)
    assert not libc.name_to_handle_at(
        AT_FDCWD, bytes(path), handle, ctypes.pointer(ctypes.c_int()), 0
    )
    return handle


def open_by_handle(point, handle):
    with opened(point, os.O_RDONLY) as top:
        if (descriptor := libc.open_by_handle_at(top, handle, os.O_RDONLY)) < 0:
            raise OSError(ctypes.get_errno(), "open_by_handle_at")
    return descriptor


@needs_linux(6, 1)
def test_a_file_made_with_no_name_appears_whole_when_it_is_linked(a, b, durability):
    (a / "other").mkdir()
    with opened(a, UNNAMED, 0o600) as file:
        os.write(file, b"whole")
        assert (os.fstat(file).st_nlink, os.listdir(b)) == (0, ["other"])
        give_name(file, a / "other/file")
        assert (os.fstat(file).st_nlink, (b / "other/file").read_bytes()) == (1, b"whole")
        os.write(file, b", and more")
    assert (b / "other/file").read_bytes() == b"whole, and more"
    with opened(a, UNNAMED | os.O_EXCL) as file, fails_with(errno.ENOENT):
        give_name(file, a / "never")


@needs_linux(6, 6)
def test_every_mount_shows_a_files_birth_time(a, b, durability):
    (a / "file").touch()
    born = run("stat", "--format=%.9W", a / "file")
    assert float(born) == pytest.approx((a / "file").stat().st_mtime, abs=5)
    (a / "file").write_text("text")
    os.utime(a / "file", ns=(-1, 2))
    os.mkfifo(a / "pipe")
    for path in (a / "file", b / "file"):
        assert run("stat", "--format=%.9W", path) == born
    for path in (b / "file", b / "pipe"):
        fields = "--format=%f %h %u %g %i %s %b %o %t %T %.9X %.9Y %.9Z"
        by_statx = run("stat", "--cached=never", f"{fields}|%W", path).partition("|")[0]
        assert by_statx == run("stat", "--cached=never", fields, path).strip()


def test_a_rename_can_leave_a_whiteout(a, b, durability):
    (a / "old").write_text("text")
    rename(a / "old", a / "new", RENAME_WHITEOUT | RENAME_NOREPLACE)
    for top in (a, b):
        left = (top / "old").stat()
        assert (left.st_mode, left.st_rdev, (top / "new").read_text()) == (stat.S_IFCHR, 0, "text")


@pytest.mark.needs_root
def test_an_overlay_keeps_its_upper_layer_in_the_mount(a, b, tmp_path, durability):
    for folder in (a / "upper", a / "work", tmp_path / "lower/old", tmp_path / "merged"):
        folder.mkdir(parents=True)
    for name in ("changed", "moved", "removed", "old/file"):
        (tmp_path / "lower" / name).write_text("lower\n")
    script = f"""
        cd {tmp_path}
        options=lowerdir=lower,upperdir={a}/upper,workdir={a}/work,userxattr
        mount -t overlay overlay -o $options merged
        (cd merged; echo upper >>changed; mv moved new; rm -r removed old; mkdir old)
        umount merged
        mount -t overlay overlay -o $options merged
        cd merged; find . -mindepth 1 | sort; cat changed
    """
    shown = run("unshare", "--mount", "sh", "-ec", script).split()
    assert shown == ["./changed", "./new", "./old", "lower", "upper"]
    assert (b / "upper/moved").is_char_device()


@pytest.mark.needs_root
def test_chattr_binds_every_mount_and_files_that_are_already_open(a, b, durability):
    with opened(a / "log") as earlier:
        os.write(earlier, b"one\n")
        run("chattr", "+a", a / "log")
        try:
            assert run("lsattr", "-l", b / "log").split()[1:] == ["Append_Only"]
            for top in (a, b):
                with opened(top / "log", os.O_WRONLY | os.O_APPEND) as file:
                    os.write(file, b"more\n")
                for change in (Path.unlink, lambda path: path.write_text("")):
                    with fails_with(errno.EPERM):
                        change(top / "log")
            with fails_with(errno.EPERM):
                os.pwrite(earlier, b"x", 0)
            with fails_with(errno.EPERM):
                fallocate(earlier, PUNCH_HOLE | KEEP_SIZE, 0, 1)
            run("chattr", "=i", b / "log", b)
            with fails_with(errno.EPERM):
                os.pwrite(earlier, b"x", 100)
            with fails_with(errno.EPERM):
                (a / "new").touch()
        finally:
            run("chattr", "-ai", b / "log", b)
        os.pwrite(earlier, b"O", 0)
    assert (b / "log").read_text() == "One\nmore\nmore\n"


def test_the_lock_of_an_open_file_description_ends_with_its_close(a):
    wanted = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0)
    with opened(a / "file") as other:
        for _ in range(10):
            with opened(a / "file") as holder:
                fcntl.fcntl(holder, F_OFD_SETLK, wanted)
            assert (
                struct.unpack_from("h", fcntl.fcntl(other, F_OFD_GETLK, wanted))[0] == fcntl.F_UNLCK
            )


@pytest.mark.needs_root
def test_a_file_handle_holds_on_another_mount_until_the_file_is_removed(a, b, durability):
    (a / "up/down").mkdir(parents=True)
    for name in ("kept", "removed"):
        (a / "up" / name).write_text(name)
    kept, removed, folder = (handle_of(a / "up" / name) for name in ("kept", "removed", "down"))
    (a / "up/removed").unlink()
    (a / "up").rename(a / "moved")
    with open(open_by_handle(b.parent, kept)) as file:
        assert file.read() == "kept"
    descriptor = open_by_handle(b.parent, folder)
    try:
        assert os.readlink(f"/proc/self/fd/{descriptor}") == str(b / "moved/down")
    finally:
        os.close(descriptor)
    for point in (a.parent, b.parent):
        with fails_with(errno.ESTALE):
            open_by_handle(point, removed)


@pytest.mark.needs_root
def test_a_mount_has_the_name_that_it_is_given_and_can_be_made_read_only(cluster, a):
    point = cluster.add_mount("-o", r"fsname=café\,1,dev")

    def remount(options):
        command = [PROGRAMS / "mount.sector", "sector", point, "-o", f"remount,{options}"]
        return cluster.run(*command, check=False)

    try:
        assert run("findmnt", "-no", "SOURCE", point).strip() in ("café,1", r"caf\xc3\xa9,1")
        with opened(point / a.name / "file"):
            assert "open for writing" in remount("ro").stderr
        assert "unmount it first" in remount("sync").stderr
        assert remount("ro,user_id=0,allow_other").returncode == 0
        with fails_with(errno.EROFS):
            (point / a.name / "file").unlink()
        assert os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV) == os.ST_NOSUID
        assert remount("rw").returncode == 0
        (point / a.name / "file").unlink()
    finally:
        cluster.run("fusermount3", "-uz", point)
