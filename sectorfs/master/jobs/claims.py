"""What sphered may do with a run. It acts as the run's owner, and only while it holds the claim."""

import errno
from dataclasses import dataclass

from msgspec.structs import replace

from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.assembly import Assembly
from sectorfs.master.fs.links import Links
from sectorfs.master.fs.lookup import existing
from sectorfs.master.jobs.outputs import Outputs
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.standing import ENDINGS, StandingJobs
from sectorfs.master.meta.changes import SecurityPolicyChanged
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.jobs import (
    RESULT_SUFFIXES,
    CheckOutput,
    ClaimRun,
    InheritGroup,
    PublishOutput,
    Runs,
    SpecRun,
    WatchRuns,
    WriteResult,
)
from sectorfs.protocol.namespace import JOBS_INO
from sectorfs.protocol.security import Event
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import require_role


@dataclass
class Claims:
    """Answers sphered's requests: it watches the runs, claims one, and reports on it."""

    tree: Tree
    access: Access
    runs: RunTable
    outputs: Outputs
    links: Links
    assembly: Assembly
    standing: StandingJobs

    async def watch(self, request: WatchRuns, session: SessionState) -> Runs:
        require_role(session.peer, Role.SPHERED)
        await self.runs.watched.wait_past(request.version)
        runs = [run for _, run in sorted(self.runs.by_id.items())]
        return Runs(self.runs.watched.version, runs, self.runs.removals)

    def claim(self, request: ClaimRun, session: SessionState) -> SpecRun:
        run = self._live(request.run, session)
        if self.runs.claims[run.id] == session.id:
            return run
        if run.claimed:
            raise SectorError(errno.EBUSY, f"another sphered has claimed {quoted(run.name)}")
        return self.runs.put(run, session.id)

    def write_result(self, request: WriteResult, session: SessionState) -> None:
        run = self.claimed(request.run, session)
        file = replace(request.file, mode=0o600, scratch=False)
        suffix = file.name[len(run.name) :]
        if (file.parent, file.name) != (
            JOBS_INO,
            run.name + suffix,
        ) or suffix not in RESULT_SUFFIXES:
            raise SectorError(errno.EINVAL, f"{quoted(file.name)} is not a result of this run")
        if suffix == b".done":
            check_may_succeed(run)
        # Even a user who has lost every right is told why the job failed.
        owner = EffectiveUser(self.access, session, run.owner)
        result = self.assembly.build(owner, self.tree.get(JOBS_INO), file)
        old = self.tree.child(JOBS_INO, file.name)
        self.links.add(owner, (JOBS_INO, file.name), result, old)
        if suffix in ENDINGS:
            if not self.standing.end_round(run):
                self.links.remove(None, (JOBS_INO, file.name), self.tree.get(result.ino))
            self.runs.end(run)
            what = f"run {run.id}, {quoted(run.file_name)}: {suffix[1:].decode()}"
            self.access.authority.audit(Event.JOB, f"uid {run.owner.uid}", what)

    def check_output(self, request: CheckOutput, session: SessionState) -> None:
        owner = self.access.user(session, self._live(request.run, session).owner)
        target = (request.parent, request.name)
        self.outputs.check(owner, target, overwrite=request.overwrite, is_folder=not request.merged)

    def inherit_group(self, request: InheritGroup, session: SessionState) -> None:
        owner = self.access.user(session, self.claimed(request.run, session).owner)
        if not self.tree.in_work_area(request.output):
            raise SectorError(errno.EINVAL, "an output comes from its job's folder")
        output, folder = owner.reach(request.output), owner.searchable(request.folder)
        self.outputs.inherit_group(owner, output, folder)

    def publish(self, request: PublishOutput, session: SessionState) -> None:
        run = self.claimed(request.run, session)
        check_may_succeed(run)
        source = (request.parent, request.name)
        if run.published and not self.tree.child(*source):
            return  # by the sphered that had the run before
        if not self.tree.in_work_area(request.parent):
            raise SectorError(errno.EINVAL, "an output comes from its job's folder")
        output = existing(self.tree, self.tree.get(request.parent), request.name)
        if any(inode.scratch for _, inode in self.tree.walk(request.name, output, sampled=True)):
            raise SectorError(errno.EINVAL, "scratch files are not durable, and cannot be output")
        owner = self.access.user(session, run.owner)
        target = (request.new_parent, request.new_name)
        old = self.outputs.check(
            owner, target, overwrite=request.overwrite, is_folder=output.is_folder
        )
        if request.final:
            self.runs.put(replace(run, published=True))
        # A standing job would otherwise fill the trash with its own outputs, one in each round.
        is_refresh = run.first_round and old and self.outputs.is_made_by(run.name, old)
        self.outputs.move_in(owner, source, output, target, old, to_trash=not is_refresh)

    def review(self, _: SecurityPolicyChanged) -> None:
        """Refuses the runs of users who have lost the right to run jobs."""
        for run in list(self.runs.by_id.values()):
            refusal = self.access.authority.job_refusal(run.owner.uid)
            if refusal and not run.refusal and not run.published:
                self.runs.put(replace(run, refusal=refusal))

    def _live(self, run_id: int, session: SessionState) -> SpecRun:
        require_role(session.peer, Role.SPHERED)
        if run := self.runs.by_id.get(run_id):
            return run
        raise Fenced(f"run {run_id} has ended")

    def claimed(self, run_id: int, session: SessionState) -> SpecRun:
        run = self._live(run_id, session)
        if self.runs.claims[run_id] != session.id:
            raise Fenced(f"this session does not hold the claim on run {run_id}")
        return run


def check_may_succeed(run: SpecRun) -> None:
    if run.cancelled or run.refusal:
        raise SectorError(errno.ECANCELED, run.refusal or "cancelled: the spec was removed")
