"""A host with one slot, whose slave is frozen while a task's last output is on its way there."""

from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from sectorfs.base.tasks import open_background
from sectorfs.dataplane import link as extents_link
from sectorfs.protocol.extents import Placement
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes
from sphered.model.protocol import (
    AttemptProgress,
    Command,
    Computed,
    RunTask,
    Targets,
    Task,
    TaskLimits,
)
from sphered.spe.attempt import LEAST_OVERLAPPED
from sphered.spe.config import SpeConfig
from sphered.spe.host import open_host
from tests.support.slaves import open_rig, until


def flood(letter):
    return f"head -c {LEAST_OVERLAPPED} /dev/zero | tr '\\0' {letter}"


class Sphered:
    def __init__(self, rig, host, nursery):
        self.rig, self.host, self.nursery = rig, host, nursery
        self.computed, self.results = [], {}
        routes = Routes()
        routes.add(AttemptProgress, self._ignore)
        routes.add(Computed, self._note)
        near, far = trio.testing.memory_stream_pair()
        self.connection = Connection(near, Peer(Role.SPE), routes)
        nursery.start_soon(host.attend, Connection(far, Peer(Role.SPHERED), host.routes))
        nursery.start_soon(self.connection.run)

    def start(self, attempt, command, job="job", slave=0, timeout=0):
        targets = Targets(self.rig.grant(), [Placement([self.rig.slaves[slave].info], 1)])
        uid = self.host._info.only_uid or 0
        task = Task(Command(command), limits=TaskLimits(timeout=timeout))
        request = RunTask(attempt, job, uid, uid, task, targets=targets)

        async def run():
            self.results[attempt] = await self.connection.call(request)

        self.nursery.start_soon(run)

    async def result(self, attempt):
        return await until(lambda: self.results.get(attempt))

    async def output(self, attempt, slave=0):
        extents = (await self.result(attempt)).extents
        return await self.rig.read(*extents, slaves=[self.rig.slaves[slave]])

    def is_outbox_awaited(self):
        sandboxes = self.host._node.pool._all
        return any(each.buffers.pushing.statistics().tasks_waiting for each in sandboxes)

    async def _ignore(self, request, connection):
        pass

    async def _note(self, request, connection):
        self.computed.append(request.attempt)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(extents_link, "PROBE_SECONDS", 1000)
    monkeypatch.setattr(extents_link, "STALL_SECONDS", 1000)


@asynccontextmanager
async def during_a_last_push(folder):
    config = SpeConfig([], folder / "spe-keys", folder / "spe", "slave-1", slots=1)
    async with (
        open_rig(folder, 2) as rig,
        open_host(config, rig.io) as host,
        open_background() as nursery,
    ):
        sphered = Sphered(rig, host, nursery)
        rig.slaves[0].freeze()
        sphered.start(1, flood("a"))
        await until(lambda: sphered.computed == [1])
        yield sphered
        rig.slaves[0].thaw()
        assert await sphered.output(1) == b"a" * LEAST_OVERLAPPED


async def test_the_next_task_runs_and_waits_to_write(tmp_path):
    async with during_a_last_push(tmp_path) as sphered:
        sphered.start(2, flood("b"))
        await until(sphered.is_outbox_awaited)
        sphered.rig.slaves[0].thaw()
        assert await sphered.output(2) == b"b" * LEAST_OVERLAPPED


async def test_a_failure_of_the_next_task_wipes_nothing_that_is_being_pushed(tmp_path):
    async with during_a_last_push(tmp_path) as sphered:
        sphered.start(2, "exit 3")
        assert "status 3" in (await sphered.result(2)).failure
        await until(sphered.is_outbox_awaited)


async def test_another_job_does_not_wait_for_the_push(tmp_path):
    async with during_a_last_push(tmp_path) as sphered:
        sphered.start(2, "echo ran >&2", job="other")
        assert (await sphered.result(2)).log == "ran\n"
        assert 1 not in sphered.results


async def test_another_jobs_own_last_push_does_not_wait_for_it_either(tmp_path):
    async with during_a_last_push(tmp_path) as sphered:
        sphered.start(2, flood("b"), job="other", slave=1)
        assert await sphered.output(2, slave=1) == b"b" * LEAST_OVERLAPPED
        assert 1 not in sphered.results


async def test_a_last_push_is_held_to_the_time_limit(tmp_path):
    async with during_a_last_push(tmp_path) as sphered:
        sphered.start(2, flood("b"), job="other", timeout=1.5)
        assert "time limit" in (await sphered.result(2)).failure
