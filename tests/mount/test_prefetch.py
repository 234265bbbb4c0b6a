"""A mount opens and reads small files ahead of a program that reads through their folder."""

import errno
import fcntl
import os
import subprocess

import pytest

from tests.support.metrics import requests_taken, value
from tests.support.waiting import wait_for

SIZE = 1000


def content_of(name):
    return str(name).encode().ljust(SIZE, b".")


def fill(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / str(number)).write_bytes(content_of(number))


def bytes_served(cluster):
    slaves = [name for name in cluster.services() if name.startswith("slave")]
    return sum(value(cluster, name, "transferred_bytes_total", direction="out") for name in slaves)


def wait_for_all_copies(folder):
    """Slaves that copy from each other count as served too."""
    wait_for(lambda: os.getxattr(folder, "user.sector.health").strip() == b"healthy")


def start_reading(folder):
    """Returns the names that come next, which the mount has opened ahead."""
    names = os.listdir(folder)
    for name in names[:4]:
        assert (folder / name).read_bytes() == content_of(name)
    return names[4:]


@pytest.mark.parametrize("arrange", [list, sorted, reversed])
def test_reading_through_a_tree_takes_few_requests(cluster, a, b, arrange):
    for path in ("x", "x/deep", "y", "z"):
        fill(a / path, 25)
    before = requests_taken(cluster, "master")
    for folder, folders, names in os.walk(b):
        folders[:] = arrange(folders)
        for name in arrange(names):
            assert (b / folder / name).read_bytes() == content_of(name)
    taken = requests_taken(cluster, "master") - before
    assert taken["Open"] + taken["OpenMany"] + taken["Close"] < 50


def test_a_program_that_wants_one_file_is_served_one_file(cluster, a, b):
    fill(a, 40)
    wait_for_all_copies(a)
    before = bytes_served(cluster)
    subprocess.run(["ls", "-l", b], check=True, capture_output=True)
    for name in "01234":
        assert subprocess.check_output(["cat", b / name]) == content_of(name)
    assert bytes_served(cluster) - before == 5 * SIZE
    for name in os.listdir(b):
        os.close(os.open(b / name, os.O_RDONLY))
    assert bytes_served(cluster) - before == 5 * SIZE


def test_a_program_that_stops_early_is_served_little_more_than_it_read(cluster, a, b):
    fill(a, 100)
    wait_for_all_copies(a)
    before = bytes_served(cluster)
    start_reading(b)
    assert 4 * SIZE < bytes_served(cluster) - before < 25 * SIZE


@pytest.mark.parametrize("changer", ["a", "b"])
def test_a_reader_sees_what_changes_ahead_of_it(a, b, changer, request):
    changer = request.getfixturevalue(changer)
    fill(a, 12)
    overwritten, emptied, removed, replaced, *_ = start_reading(b)
    with (changer / overwritten).open("r+b") as file:
        file.write(b"x" * SIZE)
    os.truncate(changer / emptied, 0)
    (changer / removed).unlink()
    (changer / "new").write_bytes(b"new")
    (changer / "new").rename(changer / replaced)
    found = [(b / name).read_bytes() for name in (overwritten, emptied, replaced)]
    assert found == [b"x" * SIZE, b"", b"new"]
    with pytest.raises(FileNotFoundError):
        (b / removed).read_bytes()


def test_a_file_that_was_opened_ahead_is_open_like_any_other(a, b):
    fill(a, 12)
    names = start_reading(b)[:3]
    with (b / names[0]).open("rb") as removed, (b / names[1]).open("rb") as grown:
        with (b / names[2]).open("rb") as locked, (a / names[2]).open("rb") as rival:
            fcntl.flock(locked, fcntl.LOCK_EX)
            with pytest.raises(OSError) as refusal:
                fcntl.flock(rival, fcntl.LOCK_SH | fcntl.LOCK_NB)
            assert refusal.value.errno == errno.EAGAIN
        for name in names[:2]:
            with (a / name).open("ab") as file:
                file.write(b"more")
        (a / names[0]).unlink()
        assert grown.read() == content_of(names[1]) + b"more"
        assert removed.read() == content_of(names[0]) + b"more"
        assert os.fstat(removed.fileno()).st_nlink == 0


def test_holes_and_shared_bytes_read_ahead_as_they_were_written(a, b):
    expected = {}
    for number in range(12):
        with (a / str(number)).open("wb", buffering=0) as file:
            file.write(b"start" * number)
            file.seek(5000)
            file.write(b"middle")
            os.fsync(file.fileno())
            os.pwrite(file.fileno(), b"!", 5002)
            file.truncate(9000)
        subprocess.run(["cp", a / str(number), a / f"{number}-copy"], check=True)
        content = ((b"start" * number).ljust(5000, b"\0") + b"mi!dle").ljust(9000, b"\0")
        expected[str(number)] = expected[f"{number}-copy"] = content
    assert {name: (b / name).read_bytes() for name in os.listdir(b)} == expected


@pytest.mark.parametrize("changer", ["a", "b"])
def test_a_listing_denies_missing_names_until_the_folder_changes(cluster, a, b, changer, request):
    fill(a, 1)
    os.listdir(b)
    before = requests_taken(cluster, "master")
    assert not any((b / f"missing-{number}").exists() for number in range(50))
    assert (requests_taken(cluster, "master") - before)["Lookup"] < 50
    os.listdir(b)
    (request.getfixturevalue(changer) / "new").touch()
    assert (b / "new").exists()
