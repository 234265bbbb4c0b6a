from unittest import mock

import trio

from sectorfs.client.session.closes import GATHER_SECONDS, CloseQueue


async def test_a_steady_stream_of_closes_goes_in_few_batches(nursery, autojump_clock):
    batches = []

    async def call(request, seconds):
        batches.append(request.handles)
        await trio.sleep(GATHER_SECONDS / 10)

    queue = CloseQueue(call, mock.Mock(), nursery)
    for handle in range(500):
        queue.add([handle])
        await trio.sleep(GATHER_SECONDS / 100)
    await trio.sleep(2 * GATHER_SECONDS)
    assert [handle for batch in batches for handle in batch] == list(range(500))
    assert len(batches) <= 6
