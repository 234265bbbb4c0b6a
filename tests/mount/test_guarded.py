"""Whoever gets a lock next sees what the last holder wrote through its mappings."""

import fcntl
import mmap
import os
import subprocess
import sys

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


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
@pytest.mark.parametrize("name", ["data", "counter-shm"])
def test_a_mapping_is_guarded_by_a_lock_that_is_released_by_closing(a, b, lock, name):
    (a / name).write_bytes(bytes(9000))
    with (
        opened(a / name) as here,
        opened(b / name) as there,
        mmap.mmap(here, 0) as ours,
        mmap.mmap(there, 0) as theirs,
    ):
        for mount, mapped in [(a, ours), (b, theirs)] * 3:
            with opened(mount / "lock") as file:
                lock(file, fcntl.LOCK_EX)
                mapped[0] += 1
        with opened(a / "lock") as file:
            lock(file, fcntl.LOCK_EX)
            assert os.pread(here, 1, 0)[0] == 6


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_the_holder_of_a_lock_can_become_another_program(a, b, lock):
    program = f"""
import fcntl, os, sys
file = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT | os.O_CLOEXEC)
fcntl.{lock}(file, fcntl.LOCK_EX)
os.write(file, b"held")
os.execvp("true", ["true"])
"""
    subprocess.run([sys.executable, "-c", program, a / "lock"], check=True, timeout=60)
    with opened(b / "lock") as file:
        getattr(fcntl, lock)(file, fcntl.LOCK_EX)
        assert os.read(file, 10) == b"held"
