"""A program reads through a folder of small files, so that its mount opens and reads them ahead.
Meanwhile another, on any mount, changes the file that it is about to open, or has just opened.

Checks close-to-open, and that an open file outlives its name.
"""

import errno
import os

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

FILES = 10
UNDISTURBED = 3  # files at the start of a scan


class Scans(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._contents = {}  # by name. One is left out from the start of a change until its end

    def actors(self):
        return [(self._scan, 3.0)]

    async def verify(self):
        program = await self.program()
        for name in self._contents:
            self._check(program, name, await program.read_file(self.folder, name), "durability")

    async def _scan(self):
        reader, changer = await self.program(), await self.program()
        while len(self._contents) < FILES:
            await self._write(changer, b"%d" % self.number())
        names = [name for name in await reader.listdir(self.folder) if name in self._contents]
        if len(names) != len(self._contents):
            raise Broken("close-to-open", f"{reader.name} listed only {names}")
        for index, name in enumerate(names):
            event = self.chance.random() if index >= UNDISTURBED else 1.0
            if event < 0.15:
                await self._write(changer, name)
            async with reader.opened(self.folder, name) as file:
                if 0.15 <= event < 0.2:
                    await self._read_after_removal(reader, changer, name, file)
                else:
                    self._check(reader, name, await reader.read(file), "close-to-open")

    async def _read_after_removal(self, reader, changer, name, file):
        expected = self._contents.pop(name)
        await changer.unlink(self.folder, name)
        await trio.sleep(2 * self.chance.random())
        try:
            found = await reader.read(file)
        except OSError as error:
            if error.errno == errno.ESTALE:  # the session has ended, and the handle with it
                return
            raise
        if found != expected:
            raise Broken("an open file outlives its name", f"{reader.name} read {found}")

    async def _write(self, program, name):
        self._contents.pop(name, None)
        content = b"%08d" % self.number()  # of one length, so that only the version differs
        async with program.opened(self.folder, name, os.O_WRONLY | os.O_CREAT) as file:
            await program.write(file, content, 0)
        self._contents[name] = content

    def _check(self, program, name, found, promise):
        if found != (expected := self._contents[name]):
            raise Broken(promise, f"{program.name} read {name} as {found}, not {expected}")
        self.checked("a file in a scan")
