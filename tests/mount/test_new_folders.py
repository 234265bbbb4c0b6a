"""A mount puts off the names of files that it makes in a new folder. No program may notice."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.cluster import Cluster
from tests.support.files import fails_with, opened
from tests.support.metrics import requests_taken
from tests.support.waiting import wait_for

EXCLUSIVE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@pytest.fixture
def a(folder, durability):
    return folder


def test_most_files_in_a_new_folder_take_no_request_to_create(cluster, a, b):
    before = requests_taken(cluster, "master")
    for number in range(20):
        (folder := a / str(number)).mkdir()
        for name in "abcde":
            (folder / name).write_text(name)
    taken = requests_taken(cluster, "master") - before
    assert taken["Create"] + taken["Close"] + taken["Commit"] + taken["MakeNode"] < 50
    assert sorted(path.read_text() for path in b.glob("*/*")) == sorted("abcde" * 20)


@pytest.mark.parametrize("look", [os.listdir, lambda folder: os.stat(folder / "file")])
def test_a_file_is_seen_everywhere_once_open_returns(a, b, look):
    for number, seen_through in enumerate([a, b] * 5):
        (a / str(number)).mkdir()
        with opened(a / str(number) / "file"):
            assert look(seen_through / str(number))


def test_one_of_two_mounts_wins_an_exclusive_create(a, b):
    def try_for(path):
        try:
            return os.open(path, EXCLUSIVE)
        except FileExistsError:
            return None

    with ThreadPoolExecutor(2) as pool:
        for name in map(str, range(30)):
            (a / name).mkdir()
            won = [*filter(None, pool.map(try_for, [a / name / "lock", b / name / "lock"]))]
            assert len(won) == 1
            os.close(won[0])


def test_a_folder_with_an_open_file_is_not_empty(a, b):
    for number, remover in enumerate([a, b]):
        (a / str(number)).mkdir()
        with opened(a / str(number) / "file"), fails_with(errno.ENOTEMPTY):
            (remover / str(number)).rmdir()


@pytest.mark.parametrize(
    ("act", "names"),
    [
        (lambda path, _: path.rename(path.with_name("moved")), ["moved"]),
        (lambda path, _: os.link(path, path.with_name("link")), ["file", "link"]),
        (lambda path, _: path.unlink(), []),
        (lambda path, _: os.setxattr(path, "user.note", b"x"), ["file"]),
        (lambda path, _: path.read_bytes(), ["file"]),
        (lambda _, file: os.fchmod(file, 0o400), ["file"]),
        (lambda _, file: os.ftruncate(file, 2), ["file"]),
        (lambda _, file: os.posix_fallocate(file, 0, 2), ["file"]),
        (lambda _, file: fcntl.flock(file, fcntl.LOCK_EX), ["file"]),
        (lambda _, file: os.close(os.dup(file)), ["file"]),
    ],
)
def test_any_call_works_on_a_file_that_has_just_been_made(a, b, act, names):
    with opened(a / "file") as file:
        act(a / "file", file)
        os.write(file, b"text")
        os.fsync(file)
        assert os.pread(file, 10, 0) == b"text"
    assert {path.name: path.read_text() for path in b.iterdir()} == dict.fromkeys(names, "text")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("x", path)])
def test_a_name_made_in_any_way_is_known(a, make):
    make(a / "made")
    (a / "file").touch()
    (a / "file").rename(a / "moved")
    os.link(a / "moved", a / "linked")
    for name in ("made", "moved", "linked"):
        with fails_with(errno.EEXIST):
            os.open(a / name, EXCLUSIVE)
    os.close(os.open(a / "file", EXCLUSIVE))


def test_empty_files_are_what_fstat_showed_whichever_closes_first(a, b):
    def facts(found):
        return found.st_mode, found.st_ino, found.st_nlink, found.st_mtime_ns, found.st_ctime_ns

    with opened(a / "first", mode=0o440) as first, opened(a / "second") as second:
        shown = [facts(os.fstat(file)) for file in (first, second)]
    assert [facts((b / name).stat()) for name in ("first", "second")] == shown
    assert b.stat().st_mtime_ns >= shown[1][-1]


@pytest.mark.needs_root
def test_files_follow_a_change_of_their_folders_group(a, b):
    (a / "before").touch()
    os.chown(a, 0, 4242)
    a.chmod(0o2755)
    (a / "after").touch()
    (a / "below").mkdir()
    (a / "below" / "file").touch()
    os.close(os.open(a / "below" / "program", EXCLUSIVE, 0o4755))
    for mount in (a, b):
        groups = [(mount / name).stat().st_gid for name in ("before", "after", "below/file")]
        assert groups == [0, 4242, 4242]
        assert (mount / "below" / "program").stat().st_mode & stat.S_ISUID


def test_a_spec_that_is_moved_in_from_a_new_folder_runs(cluster, a):
    (a / "input").write_text("text")
    (a / "spec").write_text(f'input = "{a}/input"\noutput = "{a}/out"\ncommand = "cat"')
    (a / "spec").rename(spec := cluster.jobs / f"{a.name}.toml")
    cluster.sphere("wait", spec)
    assert (a / "out" / "input.out").read_text() == "text"


def test_a_name_outlives_the_master_and_a_pause_of_its_mount():
    # Another program holds the files, since starting a process from here would flush this one's.
    with Cluster(compute=False) as cluster:
        second = cluster.add_mount()
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        script = (
            "import os, sys\n"
            "for line in sys.stdin:\n"
            "    try: exec(line); print(0, flush=True)\n"
            "    except OSError as error: print(error.errno, flush=True)"
        )
        with subprocess.Popen(
            [sys.executable, "-c", script], cwd=cluster.mount, **options
        ) as program:

            def run(line):
                print(line, file=program.stdin)
                return int(program.stdout.readline())

            def make_then_signal(folder, service, signal):
                return run(
                    f"os.mkdir('{folder}'); file = os.open('{folder}/file', {EXCLUSIVE}); "
                    f"os.write(file, b'first'); os.kill({cluster.pid(service)}, {signal})"
                )

            assert make_then_signal("one", "master", 9) == 0
            wait_for(lambda: not cluster.is_running("master"), "the master to die")
            cluster.up()
            assert run("os.close(file)") == 0
            assert (second / "one" / "file").read_text() == "first"

            assert make_then_signal("two", "mount", 19) == 0
            with ThreadPoolExecutor() as pool:
                try:
                    rival = pool.submit(os.open, second / "two" / "file", EXCLUSIVE)
                    wait([rival], timeout=4)  # it ends sooner if the name went out in time
                finally:
                    cluster.thaw("mount")
            assert isinstance(rival.exception(), FileExistsError)
            assert (run("os.close(file)"), (second / "two" / "file").read_text()) == (0, "first")
            program.stdin.close()
