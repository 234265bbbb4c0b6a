"""Real slave processes, with the test itself in the master's place."""

import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import trio

from sectorfs.auth.tickets import MasterSigner
from sectorfs.base.addresses import listen, port_of
from sectorfs.base.tasks import open_background
from sectorfs.dataplane.extents import open_extent_io
from sectorfs.errors import Unreachable
from sectorfs.protocol import cluster
from sectorfs.protocol.extents import Layout, Placement, SlaveInfo, Slice
from sectorfs.securityd.ca import create_cluster, issue_credentials
from sectorfs.slave.config import SlaveConfig
from sectorfs.wire.control import serve
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Routes
from sectorfs.wire.tls import Credentials


async def until(condition):
    with trio.fail_after(60):
        while not (value := condition()):
            await trio.sleep(0.02)
    return value


class Slave:
    def __init__(self, rig, number, settings):
        self.id = number
        self.name = f"slave-{number}"
        self.data = rig.folder / self.name
        self.log = rig.folder / f"{self.name}.log"
        self.config = rig.folder / f"{self.name}.toml"
        self.process = self.connection = self.info = self.vitals = self.registration = None
        self.registered_on = None
        self.draining = False
        self.new, self.lost = set(), set()
        credentials = rig.credentials(Role.SLAVE, self.name).folder
        config = SlaveConfig(
            [rig.address], credentials, self.data, listen="127.0.0.1:0", **settings
        )
        config.save(self.config)

    def launch(self):
        self.connection = self.registered_on = None
        with self.log.open("ab") as log:
            command = [sys.executable, "-m", "sectorfs.slave", self.config]
            self.process = subprocess.Popen(command, stderr=log)

    async def start(self):
        self.launch()
        await self.registered()

    async def registered(self):
        await until(lambda: self.connection or self.process.poll() is not None)
        assert self.connection, self.log.read_text()

    async def refusal(self):
        """Starts it, and returns its last words."""
        self.launch()
        await until(lambda: self.process.poll() is not None)
        assert self.process.returncode == 1
        return self.log.read_text().splitlines()[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)  # until every thread has stopped

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def order(self, request):
        return await self.connection.call(request)

    async def extents(self):
        return (await self.order(cluster.ListExtents())).extents

    def file_with(self, content):
        files = [*self.data.glob("extents/*/*"), *self.data.glob("packs/*")]
        (path,) = [path for path in files if content in path.read_bytes()]
        return path

    def flip(self, content):
        """Damages the stored byte at which `content` starts."""
        with self.file_with(content).open("r+b") as file:
            file.seek(file.read().index(content))
            file.write(bytes([content[0] ^ 1]))


class Rig:
    def __init__(self, folder, address):
        self.folder = folder
        self.address = address
        self.signer = MasterSigner(os.urandom(32))
        self.slaves = []
        self.listed = []  # the answer to ListSlaves
        self.io = None
        self.serving = True
        self.routes = Routes()
        self.routes.add(cluster.Register, self._register)
        self.routes.add(cluster.Heartbeat, self._heartbeat)
        self.routes.add(cluster.ListSlaves, self._list_slaves)
        create_cluster(folder / "security")

    def credentials(self, role, name):
        issue_credentials(self.folder / "security", role, name, self.folder / "keys" / name)
        return Credentials(self.folder / "keys" / name)

    def grant(self):
        return self.signer.grant(os.urandom(8), time.time())

    def ticket(self, extent, start=0, end=None):
        return self.signer.ticket(extent.id, start, end or extent.length, time.time())

    async def write(self, data, slaves=None, copies=None, **options):
        slaves = slaves or self.slaves
        placement = Placement([slave.info for slave in slaves], copies or len(slaves))
        return await self.io.write(data, placement, self.grant(), **options)

    def layout(self, extents, slaves=None):
        """The extents, end to end."""
        slaves = slaves or self.slaves
        ids, slices, end = tuple(slave.id for slave in slaves), [], 0
        for extent in extents:
            slices.append(Slice(end, extent.length, extent.id, 0, ids, self.ticket(extent)))
            end += extent.length
        return Layout(0, end, slices, [slave.info for slave in slaves])

    async def read(self, *extents, slaves=None):
        layout = self.layout(extents, slaves)
        return bytes(await self.io.read(layout, 0, layout.end))

    def _slave(self, connection):
        return self.slaves[int(connection.peer.name.partition("-")[2]) - 1]

    async def _register(self, request, connection):
        slave = self._slave(connection)
        slave.registration, slave.registered_on = request, connection
        if not self.serving:
            raise Unreachable("this master is not serving")
        socket = request.socket if self.local else ""
        slave.info = SlaveInfo(slave.id, slave.name, "127.0.0.1", request.port, "/a/b", socket)
        return cluster.Registered(slave.info, self.signer.slave_key)

    async def _heartbeat(self, request, connection):
        slave = self._slave(connection)
        if connection is slave.registered_on:  # and not a killed process's last heartbeat
            slave.connection, slave.vitals = connection, request.vitals
        slave.new.update(request.new)
        slave.lost.update(request.lost)
        return cluster.HeartbeatReply(slave.info, b"mark", draining=slave.draining)

    async def _list_slaves(self, request, connection):
        return [cluster.SlaveStatus(s.info, "down", s.vitals, 0, 0, 0) for s in self.listed]


@asynccontextmanager
async def open_rig(folder, count=1, *, local=True, **settings):
    """With `local=False` the slaves are reached over TLS, as if on other hosts."""
    listener = await listen("127.0.0.1:0")
    rig = Rig(folder, f"127.0.0.1:{port_of(listener)}")
    rig.local = local
    rig.slaves = [Slave(rig, number, settings) for number in range(1, count + 1)]
    try:
        async with (
            open_background() as nursery,
            open_extent_io(rig.credentials(Role.HOST, "host")) as rig.io,
        ):
            nursery.start_soon(serve, listener, rig.credentials(Role.MASTER, "master"), rig.routes)
            for slave in rig.slaves:
                slave.launch()
            for slave in rig.slaves:
                await slave.registered()
            yield rig
    finally:
        for slave in rig.slaves:
            if slave.process:
                slave.kill()
                print(slave.log.read_text(), file=sys.stderr)
    for slave in rig.slaves:
        assert "Traceback" not in slave.log.read_text()
