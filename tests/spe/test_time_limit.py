"""A host whose slave is frozen while a task's output is on its way there."""

import trio.testing

from sectorfs.base.tasks import open_background
from sectorfs.dataplane import link
from sectorfs.protocol.extents import Placement
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes
from sphered.model.protocol import AttemptProgress, Command, RunTask, Targets, Task, TaskLimits
from sphered.spe.config import SpeConfig
from sphered.spe.host import open_host
from tests.support.slaves import open_rig


async def ignore(request, connection):
    pass


async def test_storing_the_output_is_held_to_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "PROBE_SECONDS", 1000)
    monkeypatch.setattr(link, "STALL_SECONDS", 1000)
    config = SpeConfig([], tmp_path / "spe-keys", tmp_path / "spe", "slave-1", slots=1)
    async with (
        open_rig(tmp_path, 1) as rig,
        open_host(config, rig.io) as host,
        open_background() as nursery,
    ):
        routes = Routes()
        routes.add(AttemptProgress, ignore)
        near, far = trio.testing.memory_stream_pair()
        connection = Connection(near, Peer(Role.SPE), routes)
        nursery.start_soon(host.attend, Connection(far, Peer(Role.SPHERED), host.routes))
        nursery.start_soon(connection.run)
        rig.slaves[0].freeze()
        uid = host._info.only_uid or 0
        task = Task(Command("head -c 8M /dev/zero"), limits=TaskLimits(timeout=1.5))
        targets = Targets(rig.grant(), [Placement([rig.slaves[0].info], 1)])
        result = await connection.call(RunTask(1, "job", uid, uid, task, targets=targets))
        rig.slaves[0].thaw()
        assert "time limit" in result.failure
