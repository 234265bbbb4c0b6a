"""A mount buffers a write and cannot reach the slaves, so it loses the lease to another writer.

What it had buffered must neither hide the other's bytes from its own programs, nor land on them.
"""

import os

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload, may_fail

PROMISE = "a write under a lost lease is dropped"
EARLIER, LATER = b"earlier", b"the later write"


class Handovers(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._cluster = world.cluster
        self._network = world.network
        self._names = []  # of the files whose later write was closed

    def actors(self):
        return [(self._hand_over, 4.0)]

    async def verify(self):
        for name in self._names:
            await self._read(await self.program(), name)

    async def _hand_over(self):
        loser, winner = self.chance.sample(self.mounts, 2)
        first, second = await self.program(loser), await self.program(winner)
        name = b"%d" % self.number()
        with may_fail():
            async with first.opened(self.folder, name, os.O_WRONLY | os.O_CREAT) as buffered:
                await first.write(buffered, EARLIER, 0)
                seconds = self._cluster.recall_timeout + self.chance.uniform(-0.1, 0.5)
                for slave in self._cluster.slaves:
                    self._network.cut(loser, slave, seconds)
                async with second.opened(self.folder, name, os.O_WRONLY | os.O_CREAT) as file:
                    await second.write(file, LATER, 0)
                self._names.append(name)
                if self.chance.random() < 0.5:  # or else the mount learns of it from its commit
                    await self._read(await self.program(loser), name)
        if name in self._names:
            await self._read(second, name)

    async def _read(self, program, name):
        if (found := await program.read_file(self.folder, name)) != LATER:
            raise Broken(PROMISE, f"{program.name} read {name} as {found}")
        self.checked("a lease's handover")
