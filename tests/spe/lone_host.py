"""A host with no cluster: python lone_host.py FOLDER UID COMMAND prints what comes of COMMAND."""

import sys
from pathlib import Path

import trio
import trio.testing

from sectorfs.base.tasks import open_background
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes
from sphered.model.protocol import AttemptProgress, Command, RunTask, Task
from sphered.spe.config import SpeConfig
from sphered.spe.host import open_host


async def main(folder, uid, command):
    async def note(request, connection):
        beats.append(request)

    beats, routes = [], Routes()
    routes.add(AttemptProgress, note)
    near, far = trio.testing.memory_stream_pair()
    sphered = Connection(near, Peer(Role.SPE), routes)
    config = SpeConfig([], folder / "keys", folder / "data", "slave")
    async with open_host(config, None) as host, open_background() as nursery:
        nursery.start_soon(host.attend, Connection(far, Peer(Role.SPHERED), host.routes))
        nursery.start_soon(sphered.run)
        result = await sphered.call(RunTask(7, "job", uid, uid, Task(Command(f"({command}) >&2"))))
    print(
        result.failure or result.log, f"heard of {sorted({n for b in beats for n in b.attempts})}"
    )


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
