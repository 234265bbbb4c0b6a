"""Whoever gets a lock next sees what the last holder wrote through its mappings."""

import fcntl
import mmap
import os

import pytest

from tests.support.files import opened


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
@pytest.mark.parametrize("lock_name", ["data", "lock"])
def test_a_counter_in_a_mapping_loses_no_update_under_a_lock(a, b, lock, lock_name):
    (a / "data").write_bytes(bytes(9000))
    with (
        opened(a / "data") as here,
        opened(b / "data") as there,
        opened(a / lock_name) as our_lock,
        opened(b / lock_name) as their_lock,
        mmap.mmap(here, 0) as ours,
        mmap.mmap(there, 0) as theirs,
    ):
        for file, mapped in [(our_lock, ours), (their_lock, theirs)] * 3:
            lock(file, fcntl.LOCK_EX)
            mapped[0] += 1
            mapped[8999] += 2
            lock(file, fcntl.LOCK_UN)
        content = os.pread(here, 9000, 0)
        assert (content[0], content[8999]) == (6, 12)
