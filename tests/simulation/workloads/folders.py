"""A program fills a new folder with small files, under that folder's lease, while others list it.

Checks that a closed file is visible and durable, that a rename never puts an unfinished file in the
place of a whole one, that a removed file does not return, and that it can be read while it is open.
"""

import errno
import os
from dataclasses import dataclass, field

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@dataclass
class Folder:
    ino: int
    # For each name, the contents that it may have now. None is no file.
    allowed: dict = field(default_factory=dict)


class Folders(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._folders = []

    def actors(self):
        return [(self._fill, 2.0), (self._look_at_latest, 3.0)]

    async def verify(self):
        for folder in self._folders:
            await self._look(folder, "durability")

    async def _fill(self):
        program = await self.program()
        folder = Folder(await program.mkdir(self.folder, b"%d" % self.number()))
        self._folders.append(folder)
        names = [await self._add(program, folder) for _ in range(self.chance.randint(2, 5))]
        await self._add(program, folder, replacing=names[0])
        await self._remove_while_open(program, folder, names[1])

    async def _add(self, program, folder, replacing=None):
        name = b"%d" % self.number()
        content = b"file %s" % name
        folder.allowed[name] = [None, b"", content]
        async with program.opened(folder.ino, name, NEW) as file:
            await program.write(file, content, 0)
            await trio.sleep(self.chance.choice([0, 0, 0, 0.3]))
            if replacing:  # before the close, as a careless editor would
                folder.allowed[replacing].append(content)
                try:
                    await program.rename(folder.ino, name, folder.ino, replacing)
                except FileNotFoundError:
                    await program.fsync(file)  # it fails if the new file was lost with a session
                    raise
                folder.allowed[name] = [None]
        folder.allowed[replacing or name] = [content]
        return name

    async def _remove_while_open(self, program, folder, name):
        reader, (content,) = await self.program(), folder.allowed[name]
        async with reader.opened(folder.ino, name) as file:
            folder.allowed[name].append(None)
            await program.unlink(folder.ino, name)
            folder.allowed[name] = [None]
            await trio.sleep(self.chance.random())
            try:
                found = await reader.read(file)
            except OSError as error:
                if error.errno == errno.ESTALE:  # the reader's session has ended
                    return
                raise
        if found != content:
            raise Broken("an open file outlives its name", f"{reader.name} read {name} as {found}")
        self.checked("a removed file that is open")

    async def _look_at_latest(self):
        if self._folders:
            await self._look(self._folders[-1], "close-to-open")

    async def _look(self, folder, promise):
        """Passes over a name whose change ends meanwhile, which replaces its list."""
        program, before = await self.program(), dict(folder.allowed)
        listing = await program.listdir(folder.ino)
        if strangers := listing.keys() - folder.allowed.keys():
            raise Broken("no names that nobody made", f"{program.name} listed {strangers}")
        for name, allowed in before.items():
            try:
                found = await program.read_file(folder.ino, name) if name in listing else None
            except OSError as error:
                has_changed = len(allowed) > 1 or allowed is not folder.allowed[name]
                if error.errno == errno.ESTALE and has_changed:
                    continue  # it lost its name while open, and the reader's session then ended
                raise
            if found not in allowed and allowed is folder.allowed[name]:
                promise = "nothing deleted returns" if allowed == [None] else promise
                raise Broken(
                    promise, f"{program.name} read {name} as {found}, not one of {allowed}"
                )
        self.checked("a new folder")
