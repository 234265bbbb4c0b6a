"""A reader sees only bytes that were written, however the file grows and shrinks under it."""

import ctypes
import fcntl
import itertools
import mmap
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import copy_file_range, opened

APPEND = os.O_WRONLY | os.O_APPEND
READ_AND_APPEND = os.O_RDWR | os.O_APPEND


def by_read(file, start, size):
    return os.pread(file, size, start)


def by_sendfile(file, start, size):
    with opened("/tmp", os.O_TMPFILE | os.O_RDWR) as copy:
        return os.pread(copy, os.sendfile(copy, file, start, size), 0)


def by_mapping(file, start, size):
    with mmap.mmap(file, start + size, prot=mmap.PROT_READ) as mapped:
        return mapped[start:]


WAYS = [by_read, by_sendfile, by_mapping]


def line(letter, number):
    return b"%s %d %s\n" % (letter, number, letter * (37 * number % 700))


def follow(path, way, writers):
    seen = b""
    with opened(path, os.O_RDONLY) as file:
        while True:
            finished = all(writer.done() for writer in writers)
            size = 1 << 20 if way is by_read else os.fstat(file).st_size - len(seen)
            seen += way(file, len(seen), size) if size else b""
            if finished:
                return seen
            time.sleep(0.0005)


def difference(seen, content):
    """None if there is none. pytest would show only the two ends, which tend to be alike."""
    if seen == content:
        return None
    at = next(at for at in itertools.count() if seen[at : at + 1] != content[at : at + 1])
    return (
        f"read {len(seen)} of {len(content)} bytes, with {seen.count(0)} zeros; "
        f"at {at} came {seen[at : at + 40]!r} for {content[at : at + 40]!r}"
    )


@pytest.mark.parametrize("flags", [APPEND, READ_AND_APPEND])
@pytest.mark.parametrize("way", WAYS)
def test_an_append_shows_in_a_page_that_was_read_before_it(a, way, flags):
    (a / "log").write_bytes(content := b"first\n")
    with opened(a / "log", os.O_RDONLY) as reader, opened(a / "log", flags) as writer:
        for more in (b"second\n", b"x" * 5000, b"last\n"):
            assert way(reader, 0, len(content)) == content
            os.write(writer, more)
            content += more
        assert way(reader, 0, len(content)) == content


@pytest.mark.parametrize("flags", [APPEND, READ_AND_APPEND])
@pytest.mark.parametrize("theirs", [b"theirs\n", b"t" * 9000], ids=len)
@pytest.mark.parametrize("ours", [b"ours\n", b"o" * 9000], ids=len)
def test_an_append_behind_another_mounts_shows_both_in_their_places(a, b, flags, theirs, ours):
    (a / "log").write_bytes(b"first\n")
    with opened(a / "log", os.O_RDONLY) as reader, opened(a / "log", flags) as writer:
        assert by_read(reader, 0, 100) == b"first\n"
        with opened(b / "log", APPEND) as other:
            os.write(other, theirs)
            os.write(writer, ours)
            content = b"first\n" + theirs + ours
            sent = by_sendfile(reader, 0, 1 << 20)  # recent kernels do not ask for the size first
            assert len(sent) >= 6 + len(ours) and content.startswith(sent)
            assert by_read(reader, 0, 1 << 20) == content


def test_a_read_right_after_an_append_behind_another_mounts_reaches_the_end(a, b):
    for name in map(str, range(15)):
        (a / name).write_bytes(b"first\n")
        with opened(a / name, READ_AND_APPEND) as here, opened(b / name, APPEND) as there:
            assert by_read(here, 0, 100) == b"first\n"
            os.write(there, b"theirs\n")
            os.write(here, b"ours\n")
            assert by_read(here, 0, 100) == b"first\ntheirs\nours\n"


@pytest.mark.parametrize(
    "extend",
    [
        lambda file: os.pwrite(file, b"!", 12),
        lambda file: os.pwrite(file, b"!", 9000),
        lambda file: os.ftruncate(file, 9000),
        lambda file: os.posix_fallocate(file, 0, 9000),
        lambda file: copy_file_range(file, file, 3, 0, 9000),
    ],
    ids=["near write", "far write", "truncate", "fallocate", "copy"],
)
def test_extending_a_file_makes_no_hole_of_what_another_mount_has_added(a, b, extend):
    (a / "file").write_bytes(b"first\n")
    with opened(a / "file") as here, opened(b / "file") as there:
        assert by_read(here, 0, 100) == b"first\n"
        os.pwrite(there, b"added\n", 6)
        extend(here)
        assert by_sendfile(here, 0, 12) == b"first\nadded\n"


def test_a_descriptor_that_has_stopped_appending_overwrites_what_is_cached(a):
    (a / "file").write_bytes(b"old text")
    with opened(a / "file", os.O_RDONLY) as reader, opened(a / "file", APPEND) as writer:
        assert by_mapping(reader, 0, 8) == b"old text"
        fcntl.fcntl(writer, fcntl.F_SETFL, 0)
        os.pwrite(writer, b"new", 0)
        assert by_sendfile(reader, 0, 8) == b"new text"


@pytest.mark.parametrize("flags", [APPEND, READ_AND_APPEND])
@pytest.mark.parametrize("mounts", ["a", "b", "ab", "aa"])
def test_followers_read_exactly_what_is_appended(a, b, mounts, flags):
    def append(mount, letter):
        with opened({"a": a, "b": b}[mount] / "log", flags) as log:
            for number in range(60):
                os.write(log, line(letter, number))
                if number % 4 == 0:
                    os.fsync(log)

    letters = [b"x", b"y"][: len(mounts)]
    (a / "log").touch()
    with ThreadPoolExecutor(8) as threads:
        writers = [threads.submit(append, *each) for each in zip(mounts, letters, strict=True)]
        ways = [by_read, by_read, by_sendfile]
        followers = [threads.submit(follow, a / "log", way, writers) for way in ways]
        for writer in writers:
            writer.result()
        content = (b / "log").read_bytes()
        written = [line(letter, number) for letter in letters for number in range(60)]
        assert sorted(content.splitlines(keepends=True)) == sorted(written)
        for way, follower in zip(ways, followers, strict=True):
            wrong = difference(follower.result(), content)
            assert not wrong, f"{way.__name__} {wrong}"


def test_every_follower_reaches_the_end_once_another_mounts_fsync_has_returned(a, b):
    def append():
        nonlocal synced
        with opened(b / "log", APPEND) as log:
            for number in range(1, 101):
                os.write(log, b"x")
                os.fsync(log)
                synced = number
                checked.wait()

    def watch():
        ends = []
        with opened(a / "log", os.O_RDONLY) as file:
            while len(ends) < 100:
                is_due = synced > len(ends)
                end = len(by_read(file, 0, 200))
                if is_due:
                    ends.append(end)
                    checked.wait()
                time.sleep(0.0005)
                assert not checked.broken and (len(ends) == 100 or not writer.done())
        return ends

    synced, checked = 0, threading.Barrier(7, timeout=60)
    (a / "log").touch()
    with ThreadPoolExecutor(7) as threads:
        writer = threads.submit(append)
        watchers = [threads.submit(watch) for _ in range(6)]
        writer.result()
        assert [watcher.result() for watcher in watchers] == [list(range(1, 101))] * 6


def test_a_mapping_as_long_as_a_growing_file_holds_all_of_it(a, b):
    # In a process of its own, which a page beyond the kernel's size would kill.
    program = """
import mmap, os, sys, time
file, size = os.open(sys.argv[1], os.O_RDONLY), 0
print(flush=True)
while size < 41 * 3000:
    size = os.fstat(file).st_size
    with mmap.mmap(file, size, prot=mmap.PROT_READ) as mapped:
        assert mapped[:] == b"x" * size
    time.sleep(0.0005)
"""
    (b / "log").write_bytes(b"x" * 3000)
    command = [sys.executable, "-c", program, a / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        for _ in range(40):
            with opened(b / "log", APPEND) as log:
                os.write(log, b"x" * 3000)
        assert reader.wait(60) == 0


@pytest.mark.parametrize("mount", ["a", "b"])
@pytest.mark.parametrize("how", ["open", "ftruncate"])
def test_readers_of_a_file_that_is_emptied_and_filled_again_see_no_zeros(a, b, mount, how):
    path = {"a": a, "b": b}[mount] / "file"

    def refill():
        for number in range(1, 20):
            with opened(path, APPEND | (os.O_TRUNC if how == "open" else 0)) as file:
                if how == "ftruncate":
                    os.ftruncate(file, 0)
                os.write(file, bytes([number]) * (number * 77_777 % 200_000))

    def watch():
        with opened(a / "file", os.O_RDONLY) as file:
            while not writer.done():
                assert 0 not in by_read(file, 0, 1 << 20)
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            return by_read(file, 0, 1 << 20)

    path.touch()
    with ThreadPoolExecutor() as threads:
        writer = threads.submit(refill)
        watchers = [threads.submit(watch) for _ in range(2)]
        writer.result()
        assert [watcher.result() for watcher in watchers] == [path.read_bytes()] * 2


def test_a_read_that_meets_another_mounts_truncation_ends_there(a, b):
    (b / "file").write_bytes(b"x" * 100_000)
    with opened(a / "file", os.O_RDONLY) as file:
        assert os.fstat(file).st_size == 100_000
        os.truncate(b / "file", 5000)
        with opened("/tmp", os.O_TMPFILE | os.O_RDWR) as copy:
            libc, size = ctypes.CDLL(None), ctypes.c_size_t(100_000)  # Python would hide an EINTR
            assert libc.sendfile(copy, file, None, size) == 5000
            assert os.pread(copy, 100_000, 0) == b"x" * 5000
