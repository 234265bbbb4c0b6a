"""A program removes a small tree, and another finds it in the trash and brings it back."""

import os

from sectorfs.protocol.namespace import ROOT_INO
from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

PROMISE = "what was removed is in the trash"


class Undoing(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._removed = {}  # the folders whose removal has returned, with their files

    def actors(self):
        return [(self._remove, 2.0), (self._restore, 3.0)]

    async def verify(self):
        await self._remove()
        while self._removed:
            await self._restore()

    async def _remove(self):
        program, name = await self.program(), b"%d" % self.number()
        folder = await program.mkdir(self.folder, name)
        files = {
            each: self.chance.randbytes(self.chance.randrange(1, 3000)) for each in (b"a", b"b")
        }
        for each, content in files.items():
            async with program.opened(folder, each, os.O_WRONLY | os.O_CREAT) as file:
                await program.write(file, content, 0)
        for each in files:
            await program.unlink(folder, each)
        await program.rmdir(self.folder, name)
        self._removed[name] = files

    async def _restore(self):
        if not self._removed:
            return
        program, (name, files) = await self.program(), self._removed.popitem()
        try:
            trash = (await program.stat(ROOT_INO, b".trash")).ino
            (day,) = (await program.listdir(trash)).values()
            await program.rename((await program.stat(day, b"undoing")).ino, name, self.folder, name)
            reader = await self.program()
            folder = (await reader.stat(self.folder, name)).ino
            found = {
                each: await reader.read_file(folder, each) for each in await reader.listdir(folder)
            }
        except FileNotFoundError as error:
            raise Broken(PROMISE, f"{program.name} cannot find {name}") from error
        if found != files:
            raise Broken(PROMISE, f"{name} came back with {sorted(found)}, or with other bytes")
        self.checked("a restore from the trash")
