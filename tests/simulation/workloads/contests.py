"""All mounts race to make one name, and then to rename it. Each race has one winner."""

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import UNKNOWN_OUTCOME, Workload

PROMISE = "one mount wins a name"


class Contests(Workload):
    def actors(self):
        return [(self._contest, 2.0)]

    async def verify(self):
        await self._contest()

    async def _contest(self):
        folder, name = self.folder, b"%d" % self.number()
        make = self.chance.choice(["create", "mkdir"])
        if await self._race(lambda program: getattr(program, make)(folder, name), FileExistsError):
            taken = name + b".taken"
            await self._race(lambda one: one.rename(folder, name, folder, taken), FileNotFoundError)

    async def _race(self, call, defeat):
        """Returns whether all outcomes are known. Any other call may yet take effect."""
        winners, losers, surprises = [], [], []
        spread = self.chance.choice([0.0005, 0.005])

        async def compete(mount):
            program = await self.program(mount)
            await trio.sleep(self.chance.uniform(0, spread))
            try:
                await call(program)
                winners.append(program.name)
            except defeat:
                losers.append(program.name)
            except OSError as error:
                if error.errno not in UNKNOWN_OUTCOME:
                    surprises.append(error)

        async with trio.open_nursery() as nursery:
            for mount in self.mounts:
                nursery.start_soon(compete, mount)
        if surprises:
            raise surprises[0]
        if len(winners) > 1 or len(losers) == len(self.mounts):
            raise Broken(PROMISE, f"{winners} won, and {losers} lost")
        self.checked("a race")
        return len(winners) + len(losers) == len(self.mounts)
