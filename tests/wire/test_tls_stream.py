import os

import trio

from sectorfs.base.addresses import listen, port_of
from sectorfs.wire.control import connect, serve
from sectorfs.wire.identity import Role
from sectorfs.wire.messages import Request
from sectorfs.wire.rpc import Routes
from tests.support.security import Realm


class Echo(Request[bytes], frozen=True):
    data: bytes


async def test_small_and_large_calls_that_overfill_the_socket_arrive_whole(tmp_path, nursery):
    async def echo(request, _):
        return request.data

    async def ask(data):
        answered.append(await connection.call(Echo(data)) == data)

    realm, routes, answered = Realm(tmp_path, nursery), Routes(), []
    routes.add(Echo, echo)
    listener = await listen("127.0.0.1:0")
    address = f"127.0.0.1:{port_of(listener)}"
    nursery.start_soon(serve, listener, realm.issue(Role.MASTER, "master"), routes)
    async with connect(address, realm.admin, Role.MASTER) as connection:
        for sizes in ([15_000] * 1000, [1, 16_384, 70_000, 3 << 20] * 3):
            async with trio.open_nursery() as callers:
                for size in sizes:
                    callers.start_soon(ask, os.urandom(size))
    assert answered == [True] * 1012
