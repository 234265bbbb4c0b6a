import errno
import gc
import weakref

import pytest
import trio

from sectorfs.base.backoff import Backoff
from sectorfs.dataplane.layouts import read_by_layout
from sectorfs.dataplane.read import AllDamaged
from sectorfs.dataplane.retry import RetryPolicy, is_transient, retrying
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import Layout, Slice

EACH_SECOND = Backoff(1, 1)


def policy(**rules):
    return RetryPolicy(backoff=EACH_SECOND, **rules)


def window(start, end, slaves=(1,)):
    return Layout(start, end, [Slice(start, end - start, b"extent", 0, slaves)], [])


@pytest.mark.parametrize(
    ("rules", "code", "expected"),
    [
        ({}, errno.EIO, [0]),
        ({"seconds": 2.5}, errno.EIO, [0, 1, 2, 3]),
        ({"least_tries": 3, "immediate_first_retry": True}, errno.EIO, [0, 0, 1]),
        ({"seconds": 60, "most_tries": 2}, errno.EIO, [0, 1]),
        ({"seconds": 60, "seconds_when_full": 0.5}, errno.ENOSPC, [0, 1]),
        ({"seconds": 60, "applies_to": is_transient}, errno.EACCES, [0]),
    ],
)
async def test_a_policy_decides_when_to_try(autojump_clock, rules, code, expected):
    began, times = trio.current_time(), []

    async def fail():
        times.append(trio.current_time() - began)
        raise SectorError(code)

    with pytest.raises(SectorError) as caught:
        await retrying(policy(**rules), fail)
    assert (times, caught.value.errno) == (expected, code)


async def test_giving_up_leaves_nothing_that_holds_the_callers_buffer():
    views = []

    async def fail():
        view = memoryview(bytearray(1))
        views.append(weakref.ref(view))
        raise SectorError(errno.EIO)

    gc.disable()
    try:
        try:
            await retrying(policy(), fail)
        except SectorError:
            assert views[0]() is not None
        assert views[0]() is None
    finally:
        gc.enable()


async def test_a_read_repeats_only_the_window_that_failed_and_with_a_fresh_layout(autojump_clock):
    located, failures = [], [SectorError(errno.EKEYEXPIRED)]

    async def locate(position, failure):
        located.append((position, failure and failure.errno))
        return window(position, position + 10) if position < 20 else None

    async def fetch(layout, start, end):
        if start == 10 and failures:
            raise failures.pop()
        return start, end

    assert await read_by_layout(0, 99, locate, fetch, policy(seconds=5)) == [(0, 10), (10, 20)]
    assert located == [(0, None), (10, None), (10, errno.EKEYEXPIRED), (20, None)]


@pytest.mark.parametrize(("slaves", "error_type"), [((), SectorError), ((1,), AllDamaged)])
@pytest.mark.parametrize(("waits", "tries"), [(False, 2), (True, 6)])
async def test_lost_data_is_waited_for_only_if_asked(
    autojump_clock, slaves, error_type, waits, tries
):
    async def locate(position, failure):
        return window(0, 10, slaves)

    async def fetch(layout, start, end):
        raise error_type(errno.EIO, "it is lost")

    def explain(what, count, error):
        return SectorError(error.errno, f"{what} failed {count} times")

    rules = policy(seconds=4.5, least_tries=2, waits_for_lost_data=waits, explain=explain)
    with pytest.raises(SectorError, match=f"reading failed {tries} times"):
        await read_by_layout(0, 10, locate, fetch, rules, "reading")
