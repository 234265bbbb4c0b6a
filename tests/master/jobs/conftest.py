import pytest

from sectorfs.protocol.jobs import ClaimRun, WatchRuns, WriteResult
from sectorfs.protocol.namespace import JOBS_INO
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, Visitor


class Sphered(Visitor):
    async def runs(self):
        return (await self.call(WatchRuns())).runs

    async def claim(self):
        (run,) = await self.runs()
        return await self.call(ClaimRun(run.id))

    async def report(self, run, suffix):
        await self.call(WriteResult(run.id, await self.file(JOBS_INO, run.name + suffix)))


@pytest.fixture
async def sphered(master):
    visitor = Sphered(master, ALICE, Role.SPHERED, "sphered", caches=False)
    await visitor.connect()
    return visitor
