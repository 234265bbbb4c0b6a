"""A program changes a small tree, and now and then has some mount take or drop a snapshot of it.

Checks that a snapshot has every file as it was when it was taken, whatever has happened since, and
that a dropped one does not return. It leaves none, so that all space must come back.
"""

import os
from dataclasses import dataclass, field

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

REWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
NAMES = b"a", b"b", b"c"


@dataclass
class Project:
    """A folder that one program works in, until its first failure."""

    ino: int
    outside: int  # a folder that files are moved to, and that is in no snapshot
    files: dict = field(default_factory=dict)  # each name's content
    copies: dict = field(default_factory=dict)  # of `files`, by snapshot
    unsure: set = field(default_factory=set)  # snapshots whose take or drop may have failed


class Snapshots(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._projects = []

    def actors(self):
        return [(self._work, 2.0)]

    async def verify(self):
        for project in self._projects:
            program = await self.program()
            hidden, names = await self._compare(program, project)
            for name in names:
                await program.rmdir(hidden, name)

    async def _work(self):
        program = await self.program()
        folders = [await program.mkdir(self.folder, b"%d" % self.number()) for _ in range(2)]
        self._projects.append(project := Project(*folders))
        steps = {self._write: 5, self._remove: 1, self._move_out: 1, self._take: 3, self._drop: 1}
        for _ in range(self.chance.randint(4, 12)):
            (step,) = self.chance.choices(list(steps), list(steps.values()))
            await step(program, project, self.chance.choice(NAMES))
        await self._compare(await self.program(), project)

    async def _write(self, program, project, name):
        project.files[name] = await self._rewrite(program, project.ino, name)

    async def _rewrite(self, program, folder, name):
        content = b"version %d" % self.number()
        async with program.opened(folder, name, REWRITE) as file:
            await program.write(file, content, 0)
        return content

    async def _remove(self, program, project, name):
        if project.files.pop(name, None):
            await program.unlink(project.ino, name)

    async def _move_out(self, program, project, name):
        if project.files.pop(name, None):
            await program.rename(project.ino, name, project.outside, name)
            await self._rewrite(program, project.outside, name)

    async def _take(self, _, project, __):
        program, name = await self.program(), b"s%d" % self.number()
        project.copies[name] = dict(project.files)
        project.unsure.add(name)
        await program.mkdir(await _hidden(program, project), name)
        project.unsure.remove(name)

    async def _drop(self, _, project, __):
        if project.copies:
            program, name = await self.program(), self.chance.choice(list(project.copies))
            project.unsure.add(name)
            await program.rmdir(await _hidden(program, project), name)
            project.unsure.remove(name)
            del project.copies[name]

    async def _compare(self, program, project):
        hidden = await _hidden(program, project)
        listed = await program.listdir(hidden)
        if (listed.keys() ^ project.copies.keys()) - project.unsure:
            raise Broken("a snapshot lasts until it is dropped", f"{listed} in {project}")
        for name, top in listed.items():
            found = {
                file: await program.read_file(top, file) for file in await program.listdir(top)
            }
            if found != project.copies[name]:
                raise Broken("a snapshot never changes", f"{name} has {found} in {project}")
            self.checked("a snapshot")
        return hidden, listed


async def _hidden(program, project):
    return (await program.stat(project.ino, b".snapshots")).ino
