"""Files that one program at a time writes, on any mount, while programs on all mounts read them.

Checks close-to-open, durability, that commits are in order, that nobody reads bytes that nobody
wrote, and that nothing deleted returns.
"""

import os
from dataclasses import dataclass, field

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

CELL = 512  # bytes. A write fills whole cells with its own number, and a hole reads as number 0
LARGE_CELLS = 600  # enough for an extent with a file of its own, which is sent from a thread
WRITERS = 2


@dataclass
class File:
    name: bytes
    versions: list = field(default_factory=lambda: [None])  # cells after each call; None is no file
    safe: int = 0  # the latest version that close, fsync or unlink has returned for

    @property
    def cells(self):
        return self.versions[-1] or ()

    def acknowledge(self):
        self.safe = len(self.versions) - 1


class Files(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._files = []
        self._idle = []  # those that may be written next. One is left alone after a failed call

    def actors(self):
        return [(self._change, 0.8)] * WRITERS + [(self._read_any, 0.8)]

    async def verify(self):
        for file in self._files:
            await self._read(await self.program(), file, "durability", settled=True)

    async def _change(self):
        if not self._idle:
            self._files.append(File(b"%d" % self.number()))
            self._idle.append(self._files[-1])
        file, program = self._idle.pop(0), await self.program()
        if file.cells and self.chance.random() < 0.15:
            file.versions.append(None)
            await program.unlink(self.folder, file.name)
        else:
            await self._write(program, file)
        file.acknowledge()
        self._idle.append(file)
        await self._read(await self.program(), file)

    async def _write(self, program, file):
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC * (self.chance.random() < 0.2)
        if flags & os.O_TRUNC or not file.cells:
            file.versions.append(())
        async with program.opened(self.folder, file.name, flags) as opened:
            for _ in range(self.chance.randint(1, 4)):
                await self._write_once(program, opened, file)
                if self.chance.random() < 0.15:
                    await program.fsync(opened)
                    file.acknowledge()
                if self.chance.random() < 0.2:
                    await trio.sleep(self.chance.random())

    async def _write_once(self, program, opened, file):
        start = self.chance.randint(0, min(len(file.cells), 20) + 2)
        padded = file.cells + (0,) * (start - len(file.cells))
        if self.chance.random() < 0.1:
            file.versions.append(padded[:start])
            await program.ftruncate(opened, start * CELL)
            return
        count = LARGE_CELLS if self.chance.random() < 0.01 else self.chance.randint(1, 6)
        cells = (self.number(),) * count
        file.versions.append(padded[:start] + cells + padded[start + count :])
        await program.write(opened, _encode(cells[0]) * count, start * CELL)

    async def _read_any(self):
        if self._files:
            await self._read(await self.program(), self.chance.choice(self._files[-4:]))

    async def _read(self, program, file, promise="close-to-open", settled=False):
        safe = file.safe
        try:
            size = (await program.stat(self.folder, file.name)).size
        except FileNotFoundError:
            size = None
        sizes = [None if cells is None else len(cells) * CELL for cells in file.versions[safe:]]
        if size not in sizes:
            promise = "nothing deleted returns" if sizes == [None] else promise
            raise Broken(
                promise, f"{program.name} found the size of {file.name} {size}, not {sizes}"
            )
        safe = file.safe
        flags = os.O_DIRECT if self.chance.random() < 0.2 else os.O_RDONLY
        content = await program.read_file(self.folder, file.name, flags)
        cells = None if content is None else _decode(content, file)
        allowed = file.versions[safe:]
        self.checked("a file's content")
        if cells in allowed or (cells is not None and not settled and _is_a_mix(cells, allowed)):
            return
        if allowed == [None]:
            promise = "nothing deleted returns"
        elif cells is not None and _is_a_mix(cells, allowed):
            promise = "commits are in order"
        elif cells is not None and not _is_a_mix(cells, [(), *file.versions]):
            promise = "no bytes that nobody wrote"
        raise Broken(promise, f"{program.name} read {file.name} as {cells}, not one of {allowed}")


def _encode(number):
    return number.to_bytes(4) * (CELL // 4)


def _decode(content, file):
    cells = tuple(int.from_bytes(content[at : at + 4]) for at in range(0, len(content), CELL))
    if b"".join(map(_encode, cells)) != content:
        raise Broken("no bytes that nobody wrote", f"{file.name} has a torn cell among {cells}")
    return cells


def _is_a_mix(cells, versions):
    """A read that overlaps a change may mix the versions, and end at the size of any."""
    versions = [version for version in versions if version is not None]
    return any(len(version) <= len(cells) for version in versions) and all(
        any(version[index : index + 1] == (cell,) for version in versions)
        for index, cell in enumerate(cells)
    )
