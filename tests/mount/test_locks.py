import errno
import fcntl
import os
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.files import fails_with, opened
from tests.support.waiting import wait_for

TRY = fcntl.LOCK_EX | fcntl.LOCK_NB
FLOCK = "hhqqi4x"
both_kinds = pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])


def is_free(lock, file, *where):
    try:
        lock(file, TRY, *where)
    except BlockingIOError:
        return False
    return True


@both_kinds
def test_a_lock_holds_on_the_other_mount_until_its_file_is_closed(a, b, lock):
    with opened(b / "file") as there:
        with opened(a / "file") as here:
            lock(here, TRY)
            assert not is_free(lock, there)
        wait_for(lambda: is_free(lock, there), "the lock")


@both_kinds
def test_shared_locks_admit_readers_only(a, b, lock):
    with opened(a / "file") as here, opened(b / "file") as there:
        lock(here, fcntl.LOCK_SH)
        lock(there, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert not is_free(lock, there)
        lock(here, fcntl.LOCK_UN)
        assert is_free(lock, there)


def test_ranges_conflict_only_where_they_overlap_and_can_be_asked_about(a, b):
    with opened(a / "file") as here, opened(b / "file") as there:
        fcntl.lockf(here, TRY, 10, 5)
        assert is_free(fcntl.lockf, there, 5, 0)
        assert not is_free(fcntl.lockf, there, 1, 14)
        question = struct.pack(FLOCK, fcntl.F_RDLCK, 0, 0, 0, 0)
        answer = struct.unpack(FLOCK, fcntl.fcntl(there, fcntl.F_GETLK, question))
        assert answer[:4] == (fcntl.F_WRLCK, 0, 5, 10)


def test_closing_any_descriptor_ends_a_processs_fcntl_locks_but_not_its_flock(a, b):
    with opened(a / "file") as here, opened(b / "file") as there:
        fcntl.lockf(here, TRY)
        fcntl.flock(here, TRY)
        os.close(os.open(a / "file", os.O_RDONLY))
        assert is_free(fcntl.lockf, there)
        assert not is_free(fcntl.flock, there)


def test_a_lock_of_an_open_file_description_ends_with_it(a, b):
    with opened(b / "file") as there:
        with opened(a / "file") as here:
            fcntl.fcntl(here, fcntl.F_OFD_SETLK, struct.pack(FLOCK, fcntl.F_WRLCK, 0, 0, 0, 0))
            os.close(os.dup(here))
            assert not is_free(fcntl.lockf, there)
        wait_for(lambda: is_free(fcntl.lockf, there), "the lock")


@both_kinds
def test_a_counter_kept_under_a_lock_loses_no_update(a, b, lock):
    def count(folder):
        with opened(folder / "counter") as file:
            for _ in range(40):
                lock(file, fcntl.LOCK_EX)
                os.pwrite(file, b"%05d" % (int(os.pread(file, 5, 0)) + 1), 0)
                lock(file, fcntl.LOCK_UN)

    (a / "counter").write_text("00000")
    with ThreadPoolExecutor() as threads:
        list(threads.map(count, [a, b]))
    assert (a / "counter").read_text() == "00080"


@pytest.mark.parametrize("lock", ["flock", "lockf"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_a_wait_and_leaves_no_lock(a, b, lock, number):
    script = f"""
import fcntl, signal, sys
signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
file = open(sys.argv[1], "w")
print(flush=True)
fcntl.{lock}(file, fcntl.LOCK_EX)
"""
    with opened(a / "file") as here:
        getattr(fcntl, lock)(here, TRY)
        with subprocess.Popen([sys.executable, "-Sc", script, b / "file"], stdout=-1) as waiter:
            waiter.stdout.readline()
            state = Path(f"/proc/{waiter.pid}/stat")
            wait_for(lambda: state.read_text().split()[2] == "S", "it to block")
            waiter.send_signal(number)
            assert waiter.wait(60) == (7 if number == signal.SIGINT else -number)
        getattr(fcntl, lock)(here, fcntl.LOCK_UN)
        assert is_free(getattr(fcntl, lock), here)


def test_more_waiters_than_handlers_do_not_block_the_close_that_they_wait_for(a):
    count = 300
    ready = []

    def pass_through(_):
        with opened(a / "file") as file:
            ready.append(file)
            fcntl.flock(file, fcntl.LOCK_SH)
        return True

    with ThreadPoolExecutor(count) as threads:
        with opened(a / "file") as holder:
            fcntl.flock(holder, TRY)
            results = threads.map(pass_through, range(count))
            wait_for(lambda: len(ready) == count, "the waiters")
        assert sum(results) == count


def test_a_deadlock_between_mounts_is_refused(a, b):
    def take(file, byte):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX, 1, byte)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN)

    with opened(a / "file") as here, opened(b / "file") as there:
        fcntl.lockf(here, TRY, 1, 0)
        fcntl.lockf(there, TRY, 1, 1)
        with ThreadPoolExecutor() as threads, fails_with(errno.EDEADLK):
            list(threads.map(take, [here, there], [1, 0]))


@both_kinds
def test_a_lock_on_one_file_guards_writes_to_another(a, b, lock):
    def count(folder):
        with opened(folder / "lock") as guard, opened(folder / "counter") as file:
            for _ in range(15):
                lock(guard, fcntl.LOCK_EX)
                os.pwrite(file, b"%05d" % (int(os.pread(file, 5, 0)) + 1), 0)
                lock(guard, fcntl.LOCK_UN)

    (a / "counter").write_text("00000")
    with ThreadPoolExecutor() as threads:
        list(threads.map(count, [a, b]))
    assert (a / "counter").read_text() == "00030"


def test_a_closed_descriptions_lock_neither_blocks_nor_undoes_the_next(a, b):
    exclusive = struct.pack(FLOCK, fcntl.F_WRLCK, 0, 0, 0, 0)
    with opened(a / "busy") as busy, opened(b / "file") as there:
        for _ in range(8):
            with opened(a / "file") as here:
                fcntl.fcntl(here, fcntl.F_OFD_SETLK, exclusive)
                assert not is_free(fcntl.lockf, there)
                os.write(busy, b"holds up the release")
