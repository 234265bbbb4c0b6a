"""The simulated hosts, each of which runs one real daemon."""

import itertools
import math
import shutil
import traceback

import trio

from sectorfs.base.config import ClientConfig
from sectorfs.client.session.client import open_client
from sectorfs.master.config import MasterConfig
from sectorfs.master.server import run_master
from sectorfs.mount.daemon import run_mount
from sectorfs.securityd.ca import create_cluster, issue_credentials
from sectorfs.securityd.config import SecurityConfig
from sectorfs.securityd.server import run_server
from sectorfs.slave.__main__ import main as run_slave
from sectorfs.slave.config import SlaveConfig
from sectorfs.wire.identity import Role
from tests.simulation.disk import Disk
from tests.simulation.kernel import Kernel
from tests.simulation.programs import Program
from tests.simulation.scheduler import Process
from tests.simulation.trace import Broken

MOUNTS = 3
SECURITY, MASTER = "10.0.0.1:7500", "10.0.0.2:7501"
FIRST_PID = 5_000_000  # more than Linux gives out, so the mount finds nothing in /proc


class Host:
    def __init__(self, world, name, number, role, daemon):
        self.name = name
        self.address = f"10.0.0.{number}"
        self.process = None
        self.stays_down = False
        self._world = world
        self._daemon = daemon
        self._folders = (world.folder / f"{name}.{count}" for count in itertools.count())
        folder = next(self._folders)
        issue_credentials(world.folder / "security", role, name, folder / "credentials")
        self.disk = Disk(folder, world.seed)

    def __hash__(self):
        return hash(self.name)

    @property
    def is_up(self):
        return bool(self.process and self.process.alive)

    def start(self):
        if not (self.is_up or self.stays_down):
            self._world.trace.note(self.name, "starts")
            process = self.process = Process(self, self.disk)
            process.kernel = Kernel(process)
            process.spawn(self._run, self.disk.folder)

    def crash(self, *, power_lost):
        """The daemon stops at once, wherever it is."""
        if not self.is_up:
            return
        process, after = self.process, self._world.scheduler.after
        process.alive = False
        self._world.network.close_all(process, silently=power_lost)
        self.disk = self.disk.after_crash(next(self._folders), power_lost=power_lost)
        # This may run in the midst of one of the process's steps, which has yet to end.
        after(0, process.kernel.fail_requests)
        after(0, lambda: shutil.rmtree(process.disk.folder))

    async def _run(self, folder):
        try:
            await self._daemon(self, folder)
            why = "it returned"
        except Exception:
            why = traceback.format_exc()
        self._world.fail(Broken("no daemon stops by itself", f"{self.name}: {why}"))


class Cluster:
    """Its time-outs are short, so that faults of a few seconds end sessions and leases."""

    def __init__(self, world):
        chance = world.chance
        self._world = world
        self._pids = itertools.count(FIRST_PID)
        self.session_timeout = chance.choice([2.0, 4.0])
        self.recall_timeout = chance.choice([0.7, 2.0])
        self.deadline = chance.choice([3.0, 8.0])
        create_cluster(world.folder / "security")
        numbers = itertools.count(1)

        def host(name, role, daemon):
            return Host(world, name, next(numbers), role, daemon)

        self.security = host("securityd", Role.SECURITY, self._run_security)
        self.master = host("master", Role.MASTER, self._run_master)
        slaves = range(1, 1 + chance.choice([3, 3, 4]))
        self.slaves = [host(f"slave-{n}", Role.SLAVE, self._run_slave) for n in slaves]
        mounts = range(1, 1 + MOUNTS)
        self.mounts = [host(f"mount-{n}", Role.ADMIN, self._run_mount) for n in mounts]
        self.hosts = [self.master, *self.slaves, *self.mounts]  # those that faults strike

    def start(self):
        for host in (self.security, *self.hosts):
            host.start()

    async def program(self, mount=None):
        """A new program on that mount, or on any. It waits for one that is mounted."""
        while True:
            host = mount or self._world.chance.choice(self.mounts)
            if host.is_up and host.process.kernel.operations:
                return Program(host.process.kernel, next(self._pids), self._world.trace)
            await trio.sleep(0.1)

    async def administer(self, work):
        """Runs `work` with a client, in a process on the first mount's host."""
        host, results, done = self.mounts[0], [], trio.Event()

        async def run():
            async with open_client(self._client_config(host.disk.folder)) as client:
                results.append(await work(client))
            done.set()

        Process(host, host.disk).spawn(run)
        await done.wait()
        return results[0]

    async def _run_security(self, host, folder):
        data = self._world.folder / "security"
        await run_server(SecurityConfig(SECURITY, data, folder / "credentials", [MASTER]))

    async def _run_master(self, host, folder):
        config = MasterConfig(
            MASTER,
            folder / "credentials",
            SECURITY,
            str(folder / "master.db"),
            repair_grace=2.0,
            session_timeout=self.session_timeout,
            recall_timeout=self.recall_timeout,
        )
        await run_master(config, folder / "master.toml")

    async def _run_slave(self, host, folder):
        listen = f"{host.address}:7502"
        await run_slave(
            SlaveConfig([MASTER], folder / "credentials", folder / "data", listen=listen)
        )

    async def _run_mount(self, host, folder):
        await run_mount(self._client_config(folder), folder / "mount", [], math.inf)

    def _client_config(self, folder):
        return ClientConfig([MASTER], folder / "credentials", deadline=self.deadline)
