"""A file gets the most that any of its names wants."""

import os

import pytest

from tests.support.trash import turn_trash_off
from tests.support.waiting import wait_for


def want(path, copies):
    os.setxattr(path, "user.sector.replication", b"%d" % copies)


def await_copies(path, copies):
    assert int(os.getxattr(path, "user.sector.replication")) == copies
    wait_for(lambda: os.getxattr(path, "user.sector.replicas").count(b"\n") == copies)


@pytest.fixture
def places(folder):
    """Folders that want one, one and three copies, with a file in the first."""
    turn_trash_off(folder)  # where a removed name would go on wanting its copies
    made = [folder / name for name in ("one", "also-one", "three")]
    for path, copies in zip(made, (1, 1, 3), strict=True):
        path.mkdir()
        want(path, copies)
    (made[0] / "file").write_bytes(b"content")
    return made


def test_a_link_raises_the_count_and_its_removal_lowers_it(places):
    one, also_one, three = places
    os.link(one / "file", three / "link")
    os.link(one / "file", also_one / "link")
    await_copies(one / "file", 3)
    (three / "link").unlink()
    await_copies(one / "file", 1)


def test_renaming_one_name_or_its_folder_leaves_the_others_their_say(places):
    one, also_one, three = places
    (inner := one / "inner").mkdir()
    os.link(one / "file", inner / "link")
    inner = inner.rename(three / "inner")
    await_copies(one / "file", 3)
    file = (one / "file").rename(also_one / "file")
    await_copies(file, 3)
    (inner / "link").rename(one / "link")
    await_copies(file, 1)


def test_a_later_change_to_any_of_its_folders_counts_for_copies_and_sites(places):
    one, also_one, _ = places
    os.link(one / "file", also_one / "link")
    want(also_one, 2)
    os.setxattr(also_one, "user.sector.sites", b"site-1")
    await_copies(one / "file", 2)
    assert os.getxattr(one / "file", "user.sector.sites") == b"site-1"
    (other := also_one / "other").touch()
    other.replace(also_one / "link")
    await_copies(one / "file", 1)
