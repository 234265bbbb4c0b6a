"""What all the parts of one job share."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import trio

from sectorfs.client.session.grants import GrantPool
from sphered.jobs.concurrency import Once
from sphered.jobs.hosts import Pool
from sphered.jobs.journal import Journal
from sphered.jobs.matching import Namespace
from sphered.jobs.streams import Part, Stream
from sphered.jobs.workspace import Workspace


class Engine(NamedTuple):
    """Where a job's segments run, and the grants under which they write."""

    pool: Pool
    grants: GrantPool
    driver_pool: Pool  # the cluster's own hosts, since a driver has all of its submitter's rights


@dataclass(eq=False)
class Context:
    """It lasts for one replay of the job: each replay starts afresh from what is committed."""

    run: int
    name: bytes
    tag: str  # by which SPE hosts know the job
    namespace: Namespace
    workspace: Workspace
    pool: Pool
    grants: GrantPool
    driver_pool: Pool
    journal: Journal
    umask: int  # the submitter's
    slots: int = 1  # when the job began, so that every replay cuts the same segments
    nodes: int = 1
    replay: trio.CancelScope = field(default_factory=trio.CancelScope)
    pins: Once[Stream] = field(default_factory=Once)
    indexes: Once[list[Part | None]] = field(default_factory=Once)

    @property
    def folder_mode(self) -> int:
        return 0o777 & ~self.umask

    @property
    def file_mode(self) -> int:
        return 0o666 & ~self.umask

    async def start_over(self, why: str) -> NoReturn:
        self.journal.say(f"carrying on from committed work: {why}")
        self.replay.cancel()
        await trio.sleep_forever()
