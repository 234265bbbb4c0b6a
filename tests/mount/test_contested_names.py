"""Two mounts go for one name at once, and the outcome is that of one call after the other."""

import contextlib
import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sectorfs.protocol.namespace import RENAME_EXCHANGE, RENAME_NOREPLACE
from tests.support.files import opened, rename

ROUNDS = 12


def contest(first, second, rounds=ROUNDS, prepare=str):
    """Each round's two results. The second starts ever later, to meet the first at each step."""
    start = threading.Barrier(2, timeout=60)

    def play(act, lag):
        try:
            results = []
            for number in range(rounds):
                prepare(str(number))
                start.wait()
                time.sleep(lag * (number % 10))
                results.append(act(str(number)))
            return results
        except BaseException:
            start.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        plays = [pool.submit(play, first, 0), pool.submit(play, second, 0.0007)]
    for each in plays:
        if not isinstance(each.exception(), threading.BrokenBarrierError):
            each.result()
    return list(zip(*(each.result() for each in plays), strict=True))


def succeeds(action, *arguments, losing=(errno.ENOENT,)):
    try:
        action(*arguments)
    except OSError as error:
        assert error.errno in losing, error
        return False
    return True


def linked_twice(path):
    path.touch()
    os.link(path, path.with_suffix(".link"))


@pytest.mark.parametrize(
    ("make", "target", "flags"),
    [
        (Path.touch, "cur/{}", 0),
        (Path.touch, "new/{}.taken", 0),
        (Path.touch, "cur/last", 0),
        (Path.touch, "cur/{}", RENAME_NOREPLACE),
        (Path.mkdir, "cur/{}", 0),
        (Path.mkdir, "new/{}.taken", 0),
        (linked_twice, "cur/{}", 0),
    ],
)
def test_one_of_two_mounts_wins_a_rename(a, b, make, target, flags):
    def claim(mount):
        losing = (errno.ENOENT, errno.EEXIST) if flags else (errno.ENOENT,)
        return lambda name: succeeds(
            rename, mount / "new" / name, mount / target.format(name), flags, losing=losing
        )

    (a / "new").mkdir()
    (a / "cur").mkdir()
    for number in range(ROUNDS):
        make(a / "new" / str(number))
    os.listdir(b / "new")
    assert [sum(won) for won in contest(claim(a), claim(b))] == [1] * ROUNDS


def test_two_exchanges_at_once_both_take_effect(a, b):
    def exchange(mount):
        return lambda name: rename(mount / name, mount / f"{name}.other", RENAME_EXCHANGE)

    names = [f"{number}{suffix}" for number in range(ROUNDS) for suffix in ("", ".other")]
    for name in names:
        (a / name).write_text(name)
    contest(exchange(a), exchange(b))
    for mount in (a, b):
        assert [(mount / name).read_text() for name in names] == names


@pytest.mark.parametrize(
    "act",
    [
        lambda mount, name: (mount / name).unlink(),
        lambda mount, name: (mount / f"{name}.new").mkdir(),
        lambda mount, name: (mount / f"{name}.new").touch(exist_ok=False),
        lambda mount, name: os.link(mount / name, mount / f"{name}.new"),
        lambda mount, name: (mount / name).rename(mount / f"{name}.{mount.parent.name}"),
    ],
    ids=["unlink", "mkdir", "create", "link", "rename"],
)
def test_one_of_two_mounts_wins_any_other_change_of_a_name(a, b, act):
    def attempt(mount):
        return lambda name: succeeds(act, mount, name, losing=(errno.ENOENT, errno.EEXIST))

    for number in range(ROUNDS):
        (a / str(number)).touch()
    os.listdir(b)
    assert [sum(won) for won in contest(attempt(a), attempt(b))] == [1] * ROUNDS


def test_a_name_that_was_refilled_elsewhere_takes_its_new_file_along(a, b):
    def refill(name):
        succeeds(rename, a / name / "next", a / name / "job", RENAME_EXCHANGE)

    def take(name):
        (b / name / "job").rename(b / name / "mine")
        return (b / name / "mine").read_text()

    for name in map(str, range(6)):
        (a / name).mkdir()
        (a / name / "job").write_text("old")
        (a / name / "next").write_text("new")
    results = contest(refill, take, rounds=6, prepare=lambda name: (b / name / "job").stat())
    assert [seen for _, seen in results] == [(a / f"{n}/mine").read_text() for n in range(6)]


def test_a_folder_that_is_moved_away_just_before_a_rename_over_it_stays_usable(a, b):
    def move_away(name):
        (a / name / "live").rename(a / name / "kept")

    def publish(name):
        (b / name / "next").rename(b / name / "live")

    names = [str(number) for number in range(6)]
    for name in names:
        (a / name / "live").mkdir(parents=True)
        (a / name / "next").mkdir()
    with contextlib.ExitStack() as in_use:
        contest(
            move_away,
            publish,
            rounds=len(names),
            prepare=lambda name: in_use.enter_context(opened(b / name / "live", os.O_RDONLY)),
        )
        for name in names:
            (b / name / "kept" / "file").touch()
            assert os.listdir(b / name / "kept") == ["file"]


def test_a_link_that_meets_a_rename_over_its_source_gets_one_of_the_two_files(a, b):
    def publish(name):
        (a / name / "next").rename(a / name / "live")

    def keep(name):
        os.link(b / name / "live", b / name / "kept")
        return (b / name / "kept").read_text()

    for name in map(str, range(6)):
        (a / name).mkdir()
        (a / name / "live").write_text("old")
        (a / name / "next").write_text("new")
    results = contest(publish, keep, rounds=6, prepare=lambda name: (b / name / "live").stat())
    assert {kept for _, kept in results} <= {"old", "new"}


def stat_of_opened(flags):
    def look(path):
        with opened(path, flags) as descriptor:
            return os.fstat(descriptor)

    return look


@pytest.mark.parametrize(
    ("make", "look"),
    [
        (Path.touch, os.stat),
        (Path.touch, stat_of_opened(os.O_RDONLY)),
        (Path.mkdir, lambda path: os.stat(f"{path}/.")),
        pytest.param(Path.mkdir, stat_of_opened(os.O_PATH), marks=pytest.mark.needs_root),
    ],
    ids=["stat", "open", "walk", "O_PATH"],
)
def test_a_file_that_is_being_renamed_elsewhere_is_itself_under_its_new_name(a, b, make, look):
    def follow(name):
        while True:
            was_there = (b / name).exists()
            with contextlib.suppress(FileNotFoundError):
                return look(b / f"{name}.new").st_ino
            assert was_there

    for number in range(ROUNDS):
        make(a / str(number))
    results = contest(lambda name: (a / name).rename(a / f"{name}.new").stat().st_ino, follow)
    assert all(moved == found for moved, found in results)


def test_a_rename_between_two_links_of_a_file_keeps_both(a, b):
    linked_twice(a / "file")
    for mount in (a, b):
        (mount / "file").rename(mount / "file.link")
        assert (mount / "file").samefile(mount / "file.link")


def test_a_create_that_meets_a_new_symlink_follows_it(a, b):
    def link(name):
        return succeeds(os.symlink, "target", a / name, losing=(errno.EEXIST,))

    for linked, _ in contest(link, lambda name: (b / name).write_text(name)):
        assert not linked or (a / "target").exists()
