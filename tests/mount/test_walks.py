"""A mount lists ahead of a program that walks a tree, or looks at many files of a folder."""

import os

import pytest

from tests.support.metrics import requests_taken


def paths_below(top):
    return sorted(
        os.path.relpath(os.path.join(folder, name), top)
        for folder, folders, files in os.walk(top)
        for name in folders + files
    )


def test_a_walk_takes_fewer_requests_than_it_has_folders(cluster, a):
    made = [f"{first}/{second}" for first in range(10) for second in range(10)]
    for path in made:
        (a / path).mkdir(parents=True)
    before = requests_taken(cluster, "master")
    assert paths_below(a) == sorted([*made, *map(str, range(10))])
    taken = requests_taken(cluster, "master") - before
    assert taken["ListFolder"] + taken["ListFolders"] < 50


@pytest.mark.parametrize("changer", ["a", "b"])
def test_a_walk_sees_what_changes_ahead_of_it(a, changer, request):
    changer = request.getfixturevalue(changer)
    for name in "12345":
        (a / name).mkdir()
        (a / name / "old").write_text("text")
    first, added, removed, renamed, grown = os.listdir(a)
    assert os.listdir(a / first) == ["old"]
    (changer / added / "new").touch()
    (changer / removed / "old").unlink()
    (changer / renamed / "old").rename(changer / renamed / "new")
    (changer / grown / "old").write_text("longer text")
    listings = [sorted(os.listdir(a / name)) for name in (added, removed, renamed)]
    assert listings == [["new", "old"], [], ["new"]]
    assert [entry.stat().st_size for entry in os.scandir(a / grown)] == [11]


def test_a_folder_that_is_read_again_is_read_afresh(a, b):
    (a / "old").touch()
    folder = os.open(a, os.O_RDONLY)
    assert os.listdir(folder) == ["old"]
    (b / "new").touch()
    assert sorted(os.listdir(folder)) == ["new", "old"]
    os.close(folder)


def test_looking_at_a_folders_files_one_by_one_takes_few_requests(cluster, a, b):
    names = [str(number) for number in range(200)]
    for name in names:
        (a / name).write_text(name)
    before = requests_taken(cluster, "master")
    assert [(b / name).stat().st_size for name in names] == [*map(len, names)]
    assert (requests_taken(cluster, "master") - before)["Lookup"] < 100


@pytest.mark.parametrize("changer", ["a", "b"])
def test_lookups_see_what_has_changed_since_their_folder_was_listed(a, b, changer, request):
    changer = request.getfixturevalue(changer)
    for name in [*"0123456789", "grown", "removed", "replaced"]:
        (a / name).write_text("text")
    assert all((b / name).exists() for name in "0123456789")
    (changer / "grown").write_text("longer text")
    (changer / "removed").unlink()
    (changer / "draft").write_text("x")
    (changer / "draft").rename(changer / "replaced")
    assert [(b / name).stat().st_size for name in ("grown", "replaced")] == [11, 1]
    assert not (b / "removed").exists()
