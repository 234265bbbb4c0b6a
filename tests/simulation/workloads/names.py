"""Programs on all mounts change and look at a few shared names, in a folder and its subfolders.

Every answer goes into a history, for which `linearizability` must find an order. The folder is
swapped for a new one now and then, which keeps that search short and uses a new folder's lease.
"""

import errno
import math
import stat

import pyfuse3

from tests.simulation.linearizability import Change, History, Sight, Tree
from tests.simulation.trace import Broken
from tests.simulation.workloads.base import UNKNOWN_OUTCOME, Workload

PROMISE = "changes of names are linearizable"
NAMES = (b"a", b"b", b"c")
MODES = (0o700, 0o750, 0o755, 0o770, 0o775, 0o777)
CALLS_PER_FOLDER = 60
CALLS = {"make": 5, "remove": 2, "rename": 4, "link": 1, "chmod": 2, "stat": 6, "list": 2}
REFUSALS = {
    *(errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR),
    *(errno.EINVAL, errno.EPERM, errno.ESTALE),
}


class Names(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._histories = []
        self._calls = 0

    def actors(self):
        return [(self._burst, 1.0)] * 3

    async def verify(self):
        program = await self.program()
        for history in self._histories:
            await self._look_at_all(program, history, history.top)
            if not history.is_linearizable():
                raise Broken(PROMISE, f"no order explains these:\n{history}")
            self.checked("a history of names")

    async def _burst(self):
        program = await self.program()
        if self._calls >= CALLS_PER_FOLDER or not self._histories:
            self._calls = 0
            top = await program.mkdir(self.folder, b"%d" % self.number())
            self._histories.append(History(top))
        history = self._histories[-1]
        for call in self.chance.choices(list(CALLS), list(CALLS.values()), k=4):
            self._calls += 1
            if self.chance.random() < 0.5:
                program = await self.program()
            try:
                await getattr(self, f"_{call}")(program, history)
            except OSError as error:
                if error.errno not in REFUSALS:
                    raise

    def _place(self, history):
        is_top = not history.folders or self.chance.random() < 0.7
        folder = history.top if is_top else self.chance.choice(history.folders[-3:])
        return folder, self.chance.choice(NAMES)

    def _saw(self, program, history, began, subject, value):
        history.add(Sight(began, self.moment(), subject, value, program.mount))

    async def _change(self, program, history, call, effect, touched, refusals):
        """`effect` takes a tree and the call's result, which is None if the outcome is unknown.
        `refusals` says what each errno shows: a name, and whether it exists."""
        began = self.moment()
        try:
            result = await call
        except OSError as error:
            if error.errno in UNKNOWN_OUTCOME:
                history.add(
                    Change(began, math.inf, touched, effect, None, program.mount, self.moment())
                )
            elif error.errno in refusals:
                place, exists = refusals[error.errno]
                self._saw(program, history, began, place, Sight.ANY if exists else None)
            raise
        if result is not False:
            history.add(Change(began, self.moment(), touched, effect, result))
        return result

    async def _make(self, program, history):
        place, is_folder = self._place(history), self.chance.random() < 0.5
        mode = self.chance.choice(MODES)
        call = (program.mkdir if is_folder else program.create)(*place, mode)
        effect = Tree.make, place, mode | (stat.S_IFDIR if is_folder else stat.S_IFREG)
        ino = await self._change(
            program, history, call, effect, [place], {errno.EEXIST: (place, True)}
        )
        history.known.add(ino)
        if is_folder:
            history.folders.append(ino)

    async def _remove(self, program, history):
        place, is_folder = self._place(history), self.chance.random() < 0.5
        call = (program.rmdir if is_folder else program.unlink)(*place)
        effect = Tree.remove, place, is_folder
        await self._change(program, history, call, effect, [place], {errno.ENOENT: (place, False)})

    async def _rename(self, program, history):
        old, new = self._place(history), self._place(history)
        flags = self.chance.choice([0, 0, pyfuse3.RENAME_NOREPLACE, pyfuse3.RENAME_EXCHANGE])
        if old == new:
            return
        refusals = {errno.EEXIST: (new, True)}
        if new[0] in (old[0], history.top) and flags != pyfuse3.RENAME_EXCHANGE:
            refusals[errno.ENOENT] = old, False
        call = program.rename(*old, *new, flags)
        await self._change(
            program, history, call, (Tree.rename, old, new, flags), [old, new], refusals
        )

    async def _link(self, program, history):
        found, new = await self._stat(program, history), self._place(history)
        if found.ino in history.known and stat.S_ISREG(found.mode):
            call, effect = program.link_inode(found.ino, *new), (Tree.link, found.ino, new)
            await self._change(program, history, call, effect, [new], {errno.EEXIST: (new, True)})

    async def _chmod(self, program, history):
        found, mode = await self._stat(program, history), self.chance.choice(MODES)
        if found.ino in history.known:
            call, effect = program.chmod_inode(found.ino, mode), (Tree.chmod, found.ino, mode)
            await self._change(program, history, call, effect, [found.ino], {})

    async def _stat(self, program, history, place=None):
        place, began = place or self._place(history), self.moment()
        try:
            found = await program.stat(*place)
        except FileNotFoundError:
            self._saw(program, history, began, place, None)
            raise
        self._saw(program, history, began, place, found.ino)
        self._saw(program, history, began, found.ino, found.mode)
        return found

    async def _list(self, program, history, folder=None):
        folder, began = folder or self._place(history)[0], self.moment()
        listing = await program.listdir(folder)
        for name in sorted({*NAMES, *listing}):
            self._saw(program, history, began, (folder, name), listing.get(name))
        return listing

    async def _look_at_all(self, program, history, folder):
        for name in await self._list(program, history, folder):
            found = await self._stat(program, history, (folder, name))
            if stat.S_ISDIR(found.mode):
                await self._look_at_all(program, history, found.ino)
