"""A program changes the small files of an `fsync` folder, and seldom waits for anything.

Checks that another mount sees every call that has returned, that what an fsync has covered is
durable, and that a crash or a lost session loses only the latest changes, in order.
"""

import contextlib
import errno
import os
from dataclasses import dataclass, field

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@dataclass
class Build:
    """A folder that one program works in, until its first failure."""

    ino: int
    states: list = field(default_factory=lambda: [{}])  # each name's content, after each call
    safe: int = 0  # the latest state that an fsync has covered

    @property
    def now(self):
        return self.states[-1]

    def becomes(self, changed, gone=None):
        self.states.append({name: its for name, its in self.now.items() if name != gone} | changed)


class Builds(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._builds = []

    def actors(self):
        return [(self._build, 1.0)] * 2

    async def verify(self):
        for build in self._builds:
            found = await _contents(await self.program(), build.ino)
            if found in build.states[: build.safe] and found not in build.states[build.safe :]:
                raise Broken("fsync makes all earlier changes durable", f"{found} in {build}")
            if found not in build.states:
                raise Broken("only the latest changes are lost", f"{found} in {build}")
            self.checked("an fsync folder" if found == build.now else "a lost tail of a log")

    async def _build(self):
        program = await self.program()
        build = Build(await program.mkdir(self.folder, b"%d" % self.number()))
        await program.setxattr(build.ino, b"user.sector.durability", b"fsync")
        self._builds.append(build)
        steps = {self._create: 6, self._append: 3, self._rename: 3, self._remove: 2}
        steps |= {self._read_back: 3, self._sync: 1, self._look_from_elsewhere: 0.4}
        for _ in range(self.chance.randint(5, 25)):
            (step,) = self.chance.choices(list(steps), list(steps.values()))
            await (step if build.now else self._create)(program, build)
            await trio.sleep(self.chance.choice([0, 0, 0, 0.02, 0.3]))

    async def _create(self, program, build):
        name = b"%d" % self.number()
        build.becomes({name: b""})
        async with program.opened(build.ino, name, NEW) as file:
            await trio.sleep(self.chance.choice([0, 0, 0, 0.3]))
            build.becomes({name: b"file %s" % name})
            await program.write(file, build.now[name], 0)

    async def _append(self, program, build):
        name, more = self.chance.choice(list(build.now)), b", more %d" % self.number()
        with _unless_lost():
            async with program.opened(build.ino, name, os.O_WRONLY | os.O_APPEND) as file:
                build.becomes({name: build.now[name] + more})
                await program.write(file, more)
                return
        await self._must_be_reported(program, build, f"{program.name} did not find {name}")

    async def _rename(self, program, build):
        name = self.chance.choice(list(build.now))
        new = self.chance.choice([b"%d" % self.number(), *sorted(build.now.keys() - {name})[:1]])
        build.becomes({new: build.now[name]}, gone=name)
        with _unless_lost():
            await program.rename(build.ino, name, build.ino, new)
            return
        await self._must_be_reported(program, build, f"{program.name} did not find {name}")

    async def _remove(self, program, build):
        build.becomes({}, gone=(name := self.chance.choice(list(build.now))))
        with _unless_lost():
            await program.unlink(build.ino, name)
            return
        await self._must_be_reported(program, build, f"{program.name} did not find {name}")

    async def _sync(self, program, build):
        await program.fsync_folder(build.ino)
        build.safe = len(build.states) - 1

    async def _read_back(self, program, build):
        await self._look(program, program, build)

    async def _look_from_elsewhere(self, program, build):
        other = self.chance.choice([mount for mount in self.mounts if mount is not program.mount])
        await self._look(await self.program(other), program, build)

    async def _look(self, reader, writer, build):
        found = None
        with _unless_lost():
            found = await _contents(reader, build.ino)
        if found != build.now:
            await self._must_be_reported(writer, build, f"{reader.name} found {found} in {build}")
        self.checked("unsent changes")

    async def _must_be_reported(self, program, build, evidence):
        """Changes may be missing only if they were lost, and then the next fsync fails."""
        await program.fsync_folder(build.ino)
        raise Broken("every call that has returned is seen", evidence)


@contextlib.contextmanager
def _unless_lost():
    """Passes over the errors by which a program finds a file gone, whose making was lost."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


async def _contents(program, folder):
    return {name: await program.read_file(folder, name) for name in await program.listdir(folder)}
