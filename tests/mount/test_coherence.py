"""Two mounts never disagree about a closed file. Nothing here waits for a cache to run out."""

import contextlib
import ctypes
import mmap
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import opened
from tests.support.waiting import wait_for

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def test_lines_appended_in_turn_stay_in_order(cluster, a, b):
    cluster.shell(f"for i in $(seq 500); do echo a$i >> {a}/log; echo b$i >> {b}/log; done")
    expected = [f"{mount}{number}" for number in range(1, 501) for mount in "ab"]
    assert (a / "log").read_text().split() == (b / "log").read_text().split() == expected


@pytest.mark.parametrize("access", [os.O_WRONLY, os.O_RDWR])
def test_lines_appended_at_once_through_open_files_are_neither_lost_nor_torn(a, b, access):
    def lines(letter):
        return [b"%d:%s\n" % (number, letter * (37 * number % 9000)) for number in range(150)]

    def append(folder, letter):
        with opened(folder / "log", access | os.O_APPEND | os.O_CREAT) as log:
            for line in lines(letter + b"."):
                os.write(log, letter + line)

    with ThreadPoolExecutor() as threads:
        list(threads.map(append, [a, b, a], [b"x", b"y", b"z"]))
    content = (a / "log").read_bytes()
    assert content == (b / "log").read_bytes()
    for letter in (b"x", b"y", b"z"):
        own = [line[1:] for line in content.splitlines(True) if line.startswith(letter)]
        assert own == lines(letter + b".")


def test_an_append_is_seen_at_once(a, b):
    for length in range(1, 20):
        with (a / "file").open("ab") as file:
            file.write(b"x")
        assert (b / "file").stat().st_size == length
        assert (b / "file").read_bytes() == b"x" * length


def test_a_rewrite_that_keeps_size_and_time_is_seen_at_once(a, b):
    for number in range(10):
        with opened(a / "file") as file:
            os.write(file, b"%d" % number)
            os.utime(file, (1, 1))
        assert (b / "file").read_bytes() == b"%d" % number


def test_a_name_made_elsewhere_in_a_folder_that_is_being_filled_is_seen_at_once(a, b):
    for number in range(5):
        home, away = a / str(number), b / str(number)
        home.mkdir()
        (home / "ours").touch()
        assert not (home / "theirs").exists()
        (away / "theirs").touch()
        (home / "more").touch()
        assert (home / "theirs").exists()


@pytest.mark.parametrize("mode", [0o664, 0o400, 0o4755])
def test_attributes_set_before_a_close_are_the_same_on_both_mounts_after_it(a, b, mode):
    def facts(status):
        return status.st_mode, status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns

    with opened(a / "file", mode=0o600) as file:
        os.write(file, b"content")
        os.utime(file, ns=(1, 2))
        os.fchown(file, os.getuid(), os.getgid())
        os.fchmod(file, mode)
        before = facts(os.fstat(file))
    assert before[:3] == (0o100000 | mode, 1, 2)
    assert before == facts((a / "file").stat()) == facts((b / "file").stat())


def test_a_change_by_another_process_than_the_writer_is_seen_at_once(a, b):
    with opened(a / "file", mode=0o600) as file, ThreadPoolExecutor() as other:
        os.write(file, b"content")
        other.submit(os.chmod, a / "file", 0o644).result()
        assert (b / "file").stat().st_mode & 0o777 == 0o644


def test_a_buffered_change_of_attributes_undoes_no_later_change(a, b):
    with opened(a / "file", mode=0o600) as file:
        os.write(file, b"content")
        os.utime(file, ns=(1, 2))
        os.fchmod(file, 0o644)
        os.write(file, b"more")
        (b / "file").chmod(0o600)
    for status in ((a / "file").stat(), (b / "file").stat()):
        assert (status.st_mode & 0o777, status.st_atime_ns) == (0o600, 1)
        assert status.st_mtime_ns > 2


def test_a_name_that_is_replaced_removed_and_made_again_is_followed_at_once(a, b):
    for number in range(8):
        home, away = a / str(number), b / str(number)
        home.mkdir()
        (home / "file").write_text("first")
        with (away / "file").open() as still_open:
            (home / "draft").write_text("the second")
            (home / "draft").rename(home / "file")
            assert (away / "file").stat().st_size == len("the second")
            assert (away / "file").read_text() == "the second"
            assert os.fstat(still_open.fileno()).st_size == len("first")
            assert still_open.read() == "first"
        (home / "file").unlink()
        assert not (away / "file").exists()
        (home / "file").mkdir()
        assert (away / "file").is_dir()
        home.rename(a / f"moved-{number}")
        assert not (away / "file").exists()


def test_a_write_is_committed_without_a_close(a, b):
    with opened(a / "file") as writer, opened(b / "file") as reader:
        assert os.pread(reader, 10, 0) == b""
        os.write(writer, b"unclosed")
        wait_for(lambda: os.pread(reader, 10, 0) == b"unclosed", "the commit")


def test_a_flushed_mapping_reaches_readers_and_mappings_elsewhere(a, b):
    (a / "file").write_bytes(bytes(10_000))
    with (
        opened(a / "file") as here,
        opened(b / "file") as there,
        mmap.mmap(here, 0) as written,
        mmap.mmap(there, 0, prot=mmap.PROT_READ) as watched,
    ):
        assert watched[5000:5003] == bytes(3)
        written[5000:5003] = b"new"
        written.flush()
        wait_for(lambda: watched[5000:5003] == b"new", "the other mapping")
        assert (b / "file").read_bytes()[5000:5003] == b"new"


def test_a_reader_always_finds_a_whole_version_while_the_file_is_replaced(a, b):
    def replace():
        for number in range(60):
            (b / "draft").write_bytes(bytes([number]) * (1000 + number))
            (b / "draft").rename(b / "file")

    (a / "file").write_bytes(bytes(1000))
    with ThreadPoolExecutor() as threads:
        writer = threads.submit(replace)
        while not writer.done():
            content = (a / "file").read_bytes()
            assert content == content[:1] * (1000 + content[0])
        writer.result()


def test_rewriting_and_removing_under_a_reader_neither_deadlocks_nor_shows_zeros(a, b):
    def rewrite():
        for number in range(1, 30):
            (b / "file").write_bytes(bytes([number]) * 300_000)
            if number % 3 == 0:
                (b / "file").unlink()

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(rewrite)
        while not writer.done():
            with contextlib.suppress(FileNotFoundError):
                assert not (a / "file").read_bytes().count(0)
        writer.result()
    assert (a / "file").read_bytes() == bytes([29]) * 300_000


def test_both_mounts_make_and_remove_the_same_names_at_once(a, b):
    def churn(folder):
        for number in range(80):
            (folder / str(number % 3)).write_text("x")
            (folder / str((number + 1) % 3)).unlink(missing_ok=True)

    with ThreadPoolExecutor() as threads:
        list(threads.map(churn, [a, b]))
    assert sorted(os.listdir(a)) == sorted(os.listdir(b))


def test_warm_reads_do_not_reach_the_mount(cluster, a):
    def bytes_sent_by_the_mount():
        with open(f"/proc/{cluster.pid('mount')}/io") as counters:
            return next(int(line.split()[1]) for line in counters if line.startswith("wchar"))

    data = os.urandom(4 << 20)
    (a / "file").write_bytes(data)
    assert (a / "file").read_bytes() == data
    before = bytes_sent_by_the_mount()
    assert (a / "file").read_bytes() == data
    assert bytes_sent_by_the_mount() - before < len(data) / 2


def test_a_file_that_is_renamed_while_open_takes_its_content_along(a, b):
    (a / "file").write_text("old")
    with opened(a / "draft") as draft:
        os.write(draft, b"new")
        (a / "draft").rename(a / "file")
        assert (b / "file").read_text() == "new"


@pytest.mark.skipif(KERNEL < (6, 16), reason="older kernels do not wait for the pages' write")
def test_a_mapping_that_outlives_its_descriptor_is_committed_when_it_is_unmapped(a, b):
    libc = ctypes.CDLL(None)  # Python's own mappings keep a descriptor
    libc.mmap.restype = ctypes.c_void_p
    size, shared = ctypes.c_size_t(4), (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
    (a / "file").write_bytes(b"....")
    with opened(a / "file") as file:
        address = ctypes.c_void_p(libc.mmap(None, size, *shared, file, ctypes.c_long(0)))
    ctypes.memmove(address, b"new!", 4)
    libc.munmap(address, size)
    assert (b / "file").read_bytes() == b"new!"
