"""What all the parts of one job share."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import trio

from sectorfs.client.session.grants import GrantPool
from sphered.jobs.concurrency import Once
from sphered.jobs.hosts import HostPool
from sphered.jobs.kept_results import KeptResults
from sphered.jobs.matching import JobPaths
from sphered.jobs.provenance import Provenance
from sphered.jobs.reporter import JobReporter
from sphered.jobs.streams import StoredPart, StoredStream
from sphered.jobs.view_pinning import PinnedView
from sphered.jobs.workspace import Workspace


class Engine(NamedTuple):
    """Where a job's segments run, and the grants under which they write."""

    pool: HostPool
    grants: GrantPool
    driver_pool: (
        HostPool  # the cluster's own hosts, since a driver has all of its submitter's rights
    )


@dataclass(eq=False)
class Context:
    """What the parts of a job share for one replay. Each replay starts from committed work."""

    run: int
    name: bytes
    tag: str  # by which SPE hosts know the job
    namespace: JobPaths
    workspace: Workspace
    results: KeptResults
    pool: HostPool
    grants: GrantPool
    driver_pool: HostPool
    reporter: JobReporter
    umask: int  # the submitter's
    provenance: Provenance
    reuses: bool  # it takes earlier runs' results, and keeps its own for the next
    slots: int = 1  # when the job began, so that every replay cuts the same segments
    nodes: int = 1
    replay: trio.CancelScope = field(default_factory=trio.CancelScope)
    pins: Once[StoredStream] = field(default_factory=Once)
    views: Once[PinnedView] = field(default_factory=Once)
    pinning_view: trio.Lock = field(default_factory=trio.Lock)
    indexes: Once[list[StoredPart | None]] = field(default_factory=Once)

    async def start_over(self, why: str) -> NoReturn:
        self.reporter.say(f"carrying on from committed work: {why}")
        self.replay.cancel()
        await trio.sleep_forever()
