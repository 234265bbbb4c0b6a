"""An admin finds who holds a lock, and evicts that mount, which has a write in its buffer.

The evictions strike whatever the other workloads are doing on that mount, too.
"""

import contextlib
import errno
import fcntl
import os

import trio

from sectorfs.protocol.clients import HOLDERS_XATTR
from sectorfs.protocol.namespace import ROOT_INO
from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload, may_fail

PROMISE = "an evicted mount's writes neither show nor land"
EARLIER, LATER = b"earlier", b"the later write"


class Evictions(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._names = []  # of the files whose later write was synced

    def actors(self):
        return [(self._evict_a_holder, 5.0)]

    async def verify(self):
        for name in self._names:
            await self._read(await self.program(), name)

    async def _evict_a_holder(self):
        mounts = self.chance.sample(self.mounts, 2)
        holder, admin = [await self.program(mount) for mount in mounts]
        name = b"%d" % self.number()
        with may_fail():
            async with holder.opened(self.folder, name, os.O_RDWR | os.O_CREAT) as held:
                await holder.lock(held, fcntl.F_WRLCK, True, False)
                await holder.write(held, EARLIER, 0)
                await self._take_over(admin, name)
                await trio.sleep(self.chance.choice([0, 0.01, 0.6]))
                await holder.write(held, EARLIER, 0)
                await holder.fsync(held)
                raise Broken(PROMISE, f"{holder.name} synced a write to {name}")
        if name in self._names:
            await self._read(await self.program(holder.mount), name)

    async def _take_over(self, admin, name):
        ino = (await admin.stat(self.folder, name)).ino
        clients = await admin.stat((await admin.stat(ROOT_INO, b".cluster")).ino, b"clients")
        for line in (await admin.getxattr(ino, HOLDERS_XATTR)).splitlines():
            with contextlib.suppress(FileNotFoundError):  # its session has ended by itself
                await admin.unlink(clients.ino, line.split()[0])
        async with admin.opened(self.folder, name, os.O_RDWR) as file:
            try:
                await admin.lock(file, fcntl.F_WRLCK, True, False)
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    raise
                raise Broken("an eviction frees the locks at once", f"{name} is locked") from None
            await admin.write(file, LATER, 0)
            await admin.fsync(file)
            self._names.append(name)

    async def _read(self, program, name):
        if (found := await program.read_file(self.folder, name)) != LATER:
            raise Broken(PROMISE, f"{program.name} read {name} as {found}")
        self.checked("an eviction")
