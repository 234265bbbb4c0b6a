"""Calls that meet a folder which is gone, or which is no entry of its parent, say what is wrong."""

import errno
import os
import time

from sectorfs.protocol.sessions import CACHE_SECONDS
from tests.support.files import fails_with, opened
from tests.support.waiting import wait_for


def is_purged(folder):
    """The master keeps a removed folder while a mount may have it cached, which a call renews."""
    time.sleep(1.5 * CACHE_SECONDS)
    try:
        os.utime(folder)
    except OSError as error:
        return error.errno == errno.ESTALE
    return False


def test_a_folder_that_another_mount_removed_is_empty(a, b):
    """Two `rm -rf` of one tree meet this, and pass over ENOENT only."""
    (a / "d").mkdir()
    (a / "d/f").write_text("x")
    with opened(b / "d", os.O_RDONLY) as folder:
        os.stat("f", dir_fd=folder)
        (a / "d/f").unlink()
        (a / "d").rmdir()
        wait_for(lambda: is_purged(folder))
        for call in (os.unlink, os.rmdir, os.stat):
            with fails_with(errno.ENOENT):
                call("f", dir_fd=folder)
        assert os.listdir(folder) == []


def test_a_rename_onto_the_snapshots_folder_is_refused_for_its_name(a, durability):
    (a / "d").mkdir()
    with fails_with(errno.EPERM):
        (a / "d").rename(a / ".snapshots")
    assert os.listdir(a) == ["d"]
