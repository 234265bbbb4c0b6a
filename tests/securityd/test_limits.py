"""Past each stated limit comes a refusal that names it, and the service carries on."""

import contextlib
import errno

import pytest
import trio
import trio.testing

from sectorfs.auth.enrolment import Anonymous
from sectorfs.errors import SectorError
from sectorfs.protocol.security import GetCa, Login, WatchPolicy
from sectorfs.wire import control, rpc
from sectorfs.wire.control import connect
from sectorfs.wire.identity import Role
from tests.support.cluster import Cluster
from tests.support.security import refused


async def test_a_stranger_may_send_only_small_frames(realm):
    with refused("over the limit of 65536", errno.EPROTO):
        await realm.ask(Login("ana", "x" * 65536, b""), Anonymous(realm.ca))
    assert await realm.ask(GetCa(), Anonymous(realm.ca)) == realm.ca


async def test_connections_from_one_host_are_limited(realm, monkeypatch):
    monkeypatch.setattr(control, "MAX_CONNECTIONS_PER_HOST", 3)
    async with contextlib.AsyncExitStack() as held:
        connections = [await held.enter_async_context(realm.at_master(realm.admin)) for _ in "abc"]
        with pytest.raises(SectorError, match="over the limit of 3 connections"):
            await realm.greet_master(realm.admin)
        assert [await each.call(GetCa()) for each in connections] == [b"admin"] * 3


async def test_calls_at_once_on_a_connection_are_limited(realm, monkeypatch):
    monkeypatch.setattr(rpc, "MEMBER_LIMITS", rpc.MEMBER_LIMITS._replace(calls=2))
    standby = realm.issue(Role.MASTER, "standby")
    await realm.add("ana", 2001)  # brings the policy up to date, so that it then stays as it is
    async with (
        connect(realm.address, standby, Role.SECURITY) as connection,
        trio.open_nursery() as nursery,
    ):
        version = (await connection.call(WatchPolicy())).version
        for _ in range(2):
            nursery.start_soon(connection.call, WatchPolicy(version))
        await trio.testing.wait_all_tasks_blocked()
        with refused("over the limit of 2 calls", errno.EBUSY):
            await connection.call(GetCa())
        nursery.cancel_scope.cancel()


def test_specs_and_queued_jobs_are_limited():
    with Cluster(slaves=1, settings={"master": {"max_queued_jobs": 2}}) as cluster:
        (cluster.mount / "input").write_text("text\n")

        def spec(name):
            return f"input = 'input'\noutput = '{name}'\ncommand = 'cat'\n"

        for name, text, words in (
            ("large", spec("large") + "#" * (1 << 20), "over the limit of 1048576"),
            ("deep", spec("deep") + "params = {a = " + "[" * 5000 + "]" * 5000 + "}", "nest"),
        ):
            job = cluster.submit(name, text)
            assert not job.wait()
            assert words in job.read("failed")

        cluster.stop(["sphered"])
        jobs = [cluster.submit(name, spec(name)) for name in ("one", "two", "three")]
        cluster.up()
        assert [job.wait() for job in jobs] == [True, True, False]
        assert "over the limit of 2 queued jobs" in jobs[2].read("failed")
