"""One program changes names that nobody else uses. A request that applied twice would fail on its
own first effect, or in the case of an exchange, undo it."""

import pyfuse3

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

PROMISE = "a request applies once"


class Once(Workload):
    def actors(self):
        return [(self._shuffle, 2.0)]

    async def verify(self):
        await self._shuffle()

    async def _shuffle(self):
        program, here = await self.program(), self.folder
        folder, file, link = (b"%d" % self.number() for _ in range(3))
        try:
            await program.mkdir(here, folder)
            ino = await program.create(here, file)
            await program.rename(here, folder, here, file, pyfuse3.RENAME_EXCHANGE)
            folder, file = file, folder
            await program.link(here, file, here, link)
            found = await (await self.program()).stat(here, file)
            if (found.ino, found.nlink) != (ino, 2):
                raise Broken(PROMISE, f"after an exchange and a link, inode {ino} is {found}")
            await program.unlink(here, file)
            await program.rename(here, link, here, file)
            await program.unlink(here, file)
            await program.rmdir(here, folder)
        except (FileExistsError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise Broken(PROMISE, f"{program.name} got {error} for a name of its own") from error
        self.checked("a series of changes")
