"""sphered's requests for jobs that stand, or that wait for others."""

import os
from dataclasses import dataclass

from sectorfs.master.jobs.claims import Claims, check_may_succeed
from sectorfs.master.jobs.dependencies import Dependencies
from sectorfs.master.jobs.standing import StandingJobs
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.pipelines import (
    AwaitJobs,
    FindUnsettled,
    MakeStanding,
    PostponeRound,
    WatchKind,
    WatchNames,
)


@dataclass
class PipelineRequests:
    """Checks each request's claim and rights, and hands it to the part that it is for."""

    tree: Tree
    claims: Claims
    standing: StandingJobs
    dependencies: Dependencies

    def make_standing(self, request: MakeStanding, session: SessionState) -> None:
        self.standing.add(self.claims.claimed(request.run, session))

    def watch_names(self, request: WatchNames, session: SessionState) -> None:
        run = self.claims.claimed(request.run, session)
        owner = self.claims.access.user(session, run.owner)
        # The times of a job's rounds must not tell of changes in a folder that is closed to it.
        inputs = [
            each
            for each in request.inputs
            if (folder := self.tree.find(each.folder))
            and owner.may(folder, os.X_OK if each.kind is WatchKind.NAME else os.X_OK | os.R_OK)
        ]
        self.standing.watch(run, inputs, request.outputs)

    def find_unsettled(self, request: FindUnsettled, session: SessionState) -> list[int]:
        run = self.claims.claimed(request.run, session)
        check_may_succeed(run)
        return self.standing.find_unsettled(run, request.files)

    def postpone(self, request: PostponeRound, session: SessionState) -> None:
        run = self.claims.claimed(request.run, session)
        check_may_succeed(run)
        self.standing.end_round(run)
        self.claims.runs.end(run)

    async def await_jobs(self, request: AwaitJobs, session: SessionState) -> list[bytes]:
        return await self.dependencies.wait(self.claims.claimed(request.run, session), request)
