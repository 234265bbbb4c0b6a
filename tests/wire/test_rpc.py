import contextlib
import errno

import pytest
import trio
import trio.testing

from sectorfs.base.tasks import open_background
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.wire.framing import MAX_BODY
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.messages import Request
from sectorfs.wire.rpc import ANONYMOUS_LIMITS, Connection, Routes


class Echo(Request[bytes], frozen=True):
    data: bytes
    after: float = 0


class Unknown(Request[None], frozen=True):
    pass


@contextlib.asynccontextmanager
async def serving(handler, role=Role.HOST):
    routes = Routes()
    routes.add(Echo, handler)
    near, far = trio.testing.memory_stream_pair()
    client = Connection(near, Peer(Role.MASTER))
    async with open_background() as nursery:
        nursery.start_soon(client.run)
        nursery.start_soon(Connection(far, Peer(role), routes).run)
        yield client


async def echo(request, _):
    await trio.sleep(request.after)
    return request.data


async def test_a_slow_call_holds_up_no_other(autojump_clock):
    answers = []

    async def ask(request):
        answers.append(await client.call(request))

    async with serving(echo) as client, trio.open_nursery() as nursery:
        nursery.start_soon(ask, Echo(b"slow", after=600))
        await trio.sleep(1)
        nursery.start_soon(ask, Echo(b"quick"))
    assert answers == [b"quick", b"slow"]


async def test_a_refusal_or_a_bug_fails_that_call_alone():
    async def handler(request, _):
        if request.data == b"refuse":
            raise SectorError(errno.ENOENT, "no \udcff here")
        return request.data.decode().encode()

    async with serving(handler) as client:
        for request, code in [
            (Echo(b"refuse"), errno.ENOENT),
            (Echo(b"\xff"), errno.EIO),
            (Echo(bytes(MAX_BODY)), errno.EMSGSIZE),
        ]:
            with pytest.raises(SectorError) as raised:
                await client.call(request)
            assert raised.value.errno == code
        with pytest.raises(ProtocolError, match="Unknown"):
            await client.call(Unknown())
        assert await client.call(Echo(b"fine")) == b"fine"


async def test_cancelling_a_call_cancels_its_handler(autojump_clock):
    ended = trio.Event()

    async def handler(*_):
        try:
            await trio.sleep_forever()
        finally:
            ended.set()

    async with serving(handler) as client:
        with trio.move_on_after(1):
            await client.call(Echo(b""))
        with trio.fail_after(1):
            await ended.wait()


async def test_a_silent_peer_is_dropped(autojump_clock, nursery):
    near, _frozen = trio.testing.memory_stream_pair()
    client = Connection(near, Peer(Role.MASTER))
    nursery.start_soon(client.run)
    with trio.fail_after(10), pytest.raises(Unreachable, match="silent"):
        await client.call(Echo(b""))


async def test_a_stranger_is_held_to_smaller_limits(autojump_clock):
    async with serving(echo, Role.ANONYMOUS) as client:
        async with open_background() as nursery:
            for _ in range(ANONYMOUS_LIMITS.calls):
                nursery.start_soon(client.call, Echo(b"", after=600))
            await trio.sleep(1)
            with pytest.raises(SectorError, match="calls at once"):
                await client.call(Echo(b""))
        with pytest.raises(ProtocolError, match="over the limit"):
            await client.call(Echo(bytes(ANONYMOUS_LIMITS.body)))
