"""Programs on all mounts raise a counter under an exclusive lock, of `flock` or of `fcntl`.

A lock may end with its session, unknown to its holder. But then the holder's next calls fail, so
each turn whose `fsync` or `close` succeeds had the lock from its grant until that call.
"""

import errno
import fcntl
import itertools
import os

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

PROMISE = "locks are exclusive"


class Locks(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._flock = self.chance.random() < 0.5  # the two kinds do not exclude each other
        self._turns = []  # each one's first and last moment, and the count that it wrote

    def actors(self):
        return [(self._take_a_turn, 1.2)] * 3

    async def verify(self):
        if not await self._take_a_turn(wait=False):
            raise Broken("a lock ends with its file or its session", "the counter is still locked")
        for earlier, later in itertools.pairwise(sorted(self._turns)):
            if later[0] < earlier[1]:
                raise Broken(PROMISE, f"the turns that wrote {earlier[2]} and {later[2]} overlap")
            if later[2] <= earlier[2]:
                raise Broken(PROMISE, f"{later[2]} was written after {earlier[2]}")
            self.checked("a lock's turn")

    async def _take_a_turn(self, wait=None):
        """Returns whether it got the lock."""
        program = await self.program()
        wait = self.chance.random() < 0.7 if wait is None else wait
        async with program.opened(self.folder, b"counter", os.O_RDWR | os.O_CREAT) as file:
            try:
                await program.lock(file, fcntl.F_WRLCK, self._flock, wait)
            except OSError as error:
                if error.errno != errno.EAGAIN or wait:
                    raise
                return False
            granted = self.moment()
            count = int(await program.read(file) or 0) + 1
            await trio.sleep(self.chance.choice([0, 0.01, 0.4]))
            await program.write(file, b"%08d" % count, 0)
            ended = self.moment()
            if self.chance.random() < 0.5:
                await program.fsync(file)
                self._turns.append((granted, ended, count))
                await program.lock(file, fcntl.F_UNLCK, self._flock, False)
                return True
        self._turns.append((granted, ended, count))
        return True
