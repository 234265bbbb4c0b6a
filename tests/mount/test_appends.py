"""One call's append stays in one piece, though the kernel cuts it into several requests."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import opened
from tests.support.waiting import wait_for


@pytest.mark.parametrize("access", [os.O_WRONLY, os.O_RDWR])
@pytest.mark.parametrize(
    ("buffers", "length"), [(1000, 3), (1, (1 << 20) + 1)], ids=["writev", "long"]
)
def test_no_other_mounts_append_comes_inside_one_call(a, b, access, buffers, length):
    def append():
        with opened(a / "log", access | os.O_APPEND) as log:
            while not other.done():
                os.writev(log, [bytearray(b"a" * length) for _ in range(buffers)])

    def interrupt():
        with opened(b / "log", os.O_WRONLY | os.O_APPEND) as log:
            for _ in range(5):
                size = (a / "log").stat().st_size
                wait_for(lambda size=size: (a / "log").stat().st_size > size, "more appends")
                os.write(log, b"b")
                os.fsync(log)

    (a / "log").touch()
    with ThreadPoolExecutor() as threads:
        other = threads.submit(interrupt)
        append()
        other.result()
    runs = (b / "log").read_bytes().split(b"b")
    assert [len(run) % (buffers * length) for run in runs] == [0] * 6
