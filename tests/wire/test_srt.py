import random
import socket

import pytest
import trio

from sectorfs.wire.srt import Endpoint
from sectorfs.wire.srt.library import call
from sectorfs.wire.srt.stream import CHUNK, PAYLOAD, REPORT, REPORT_MARK

LOOPBACK = "127.0.0.1"
REAPED = 8  # SRTS_CLOSED, and then SRTS_NONEXIST


async def receive_all(stream):
    return b"".join([piece async for piece in stream])


async def meet():
    left, right = Endpoint(LOOPBACK), Endpoint(LOOPBACK)
    streams = []

    async def dial(endpoint, other):
        streams.append(await endpoint.connect(LOOPBACK, other.port, seconds=30))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(dial, left, right)
        nursery.start_soon(dial, right, left)
    return streams


async def test_more_than_a_window_arrives_whole_and_then_the_stream_ends(nursery):
    data = random.Random(1).randbytes(40 << 20)
    left, right = await meet()

    async def send():
        async with left:
            await left.send_all(data)

    nursery.start_soon(send)
    async with right:
        assert await receive_all(right) == data


async def test_two_endpoints_that_meet_can_both_send():
    left, right = await meet()
    async with left, right:
        await left.send_all(b"?")
        assert await right.receive_some() == b"?"
        await right.send_all(b"!")
        assert await left.receive_some() == b"!"


@pytest.mark.parametrize("filler", [b"\0", REPORT_MARK])
async def test_data_that_looks_like_a_mark_or_a_report_arrives_as_it_is(filler):
    edges = (2, REPORT.size, PAYLOAD, 2 * PAYLOAD, CHUNK, CHUNK + PAYLOAD)
    left, right = await meet()
    async with left, right:
        for size in (edge + step for edge in edges for step in (-2, -1, 0, 1)):
            sent, arrived = filler * size + b"end", b""
            await left.send_all(sent[:size])
            await left.send_all(sent[size:])
            while not arrived.endswith(b"end"):
                arrived += await right.receive_some()
            assert arrived == sent


async def test_closing_a_stream_wakes_its_reader(nursery):
    left, right = await meet()
    async with right:
        nursery.start_soon(left.aclose)
        with pytest.raises(trio.ClosedResourceError):
            await left.receive_some()


async def test_a_reader_that_comes_after_libsrt_has_reaped_the_socket_sees_the_end():
    left, right = await meet()
    async with right:
        await left.send_all(b"last")
        assert await right.receive_some() == b"last"
        await left.aclose()
        with trio.fail_after(60):
            while call("getsockstate", right._socket.handle) < REAPED:
                await trio.sleep(0.02)
        assert await right.receive_some() == b""


async def test_a_port_that_never_answers_is_given_up():
    with socket.socket(type=socket.SOCK_DGRAM) as deaf:
        deaf.bind((LOOPBACK, 0))
        with pytest.raises(OSError, match=LOOPBACK):
            await Endpoint(LOOPBACK).connect(*deaf.getsockname(), seconds=0.3)


async def test_taken_ports_of_a_range_are_passed_over():
    first = Endpoint(LOOPBACK)
    second = Endpoint(LOOPBACK, [first.port, 0])
    assert second.port != first.port
    with pytest.raises(OSError, match="taken"):
        Endpoint(LOOPBACK, [first.port, second.port])
    first.close()
    second.close()
