import errno

import pytest
import trio

from sectorfs.base.backoff import Backoff
from sectorfs.base.reconnect import Reconnector
from sectorfs.errors import SectorError, Unreachable


def test_pauses_grow_to_their_limit_and_start_again_after_a_reset():
    backoff = Backoff(1, 5, 2)
    assert [backoff.next() for _ in range(5)] == [1, 2, 4, 5, 5]
    assert backoff.after(10**9) == 5
    backoff.reset()
    assert backoff.next() == 1


async def test_an_outage_is_reported_once_and_a_good_connection_ends_the_back_off(autojump_clock):
    reconnector, times, reported = Reconnector(Backoff(1, 60, 2)), [], []

    async def connect():
        times.append(trio.current_time())
        if len(times) == 4:
            reconnector.worked()
        raise Unreachable("refused")

    def report(error):
        if reconnector.is_news(error):
            reported.append(trio.current_time())

    await reconnector.run(connect, report, wanted=lambda: len(times) < 6)
    assert times == [0, 1, 3, 7, 8, 10]
    assert reported == [0, 7]
    assert reconnector.failures == 3


async def test_a_failure_that_is_raised_again_ends_the_loop():
    async def connect():
        raise SectorError(errno.EKEYREVOKED, "revoked")

    def give_up(error):
        raise error

    with pytest.raises(SectorError, match="revoked"):
        await Reconnector().run(connect, give_up)
