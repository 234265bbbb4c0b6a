"""Runs that wait for other jobs to be done.

Who waits for whom is known only in memory. A waiting run keeps asking, so a new master soon knows.
"""

import errno

import trio

from sectorfs.base.events import WATCH_SECONDS
from sectorfs.errors import SectorError, quoted
from sectorfs.master.jobs.cycles import cycle_through, describe_cycle
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.specs import Specs
from sectorfs.master.jobs.standing import ENDINGS, StandingJobs
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.jobs import SpecRun
from sectorfs.protocol.namespace import JOBS_INO
from sectorfs.protocol.pipelines import MAX_AFTER, AwaitJobs

# The specs of a pipeline are copied in any order, so one that is missing may be about to come.
PATIENCE_SECONDS = 5.0


class Dependencies:
    """Answers AwaitJobs."""

    def __init__(self, tree: Tree, runs: RunTable, specs: Specs, standing: StandingJobs) -> None:
        self._tree = tree
        self._runs = runs
        self._specs = specs
        self._standing = standing
        self._awaited: dict[int, list[bytes]] = {}  # by run
        self._cycles: dict[int, list[bytes]] = {}  # that a run was found to be on

    async def wait(self, run: SpecRun, request: AwaitJobs) -> list[bytes]:
        if len(request.names) > MAX_AFTER:
            raise SectorError(errno.E2BIG, f"a job may wait for {MAX_AFTER:,} others")
        self._note(run, request.names)
        give_up = trio.current_time() + PATIENCE_SECONDS
        with trio.move_on_after(WATCH_SECONDS):
            while True:
                version = self._runs.watched.version
                pending = self._pending(run, request.names)
                if pending != request.pending or not pending:
                    return pending
                missing = next((name for name in pending if not self._specs.exists(name)), None)
                if missing and trio.current_time() >= give_up:
                    self._standing.watch_ending(run, missing)
                    raise SectorError(
                        errno.ENOENT,
                        f"'after' names {quoted(missing)}, and there is no such job: "
                        "see `sphere list`",
                    )
                with trio.move_on_at(give_up) if missing else trio.CancelScope():
                    await self._runs.watched.wait_past(version)
        return request.pending

    def _note(self, run: SpecRun, names: list[bytes]) -> None:
        if run.id in self._awaited:
            return
        for table in (self._awaited, self._cycles):
            for ended in table.keys() - self._runs.by_id.keys():
                del table[ended]
        self._awaited[run.id] = names
        cycle = cycle_through(run.name, self._awaited_by)
        for at, name in enumerate(cycle):
            self._cycles[self._runs.by_name[name].id] = cycle[at:] + cycle[:at]

    def _awaited_by(self, name: bytes) -> list[bytes]:
        run = self._runs.by_name.get(name)
        return self._awaited.get(run.id, []) if run else []

    def _owner_of(self, name: bytes) -> int | None:
        """Of the job's run or its ending, if it has either."""
        if run := self._runs.by_name.get(name):
            return run.owner.uid
        endings = (self._tree.child(JOBS_INO, name + suffix) for suffix in ENDINGS)
        return next((ending.uid for ending in endings if ending), None)

    def _pending(self, run: SpecRun, names: list[bytes]) -> list[bytes]:
        if cycle := self._cycles.get(run.id):
            raise SectorError(
                errno.EDEADLK,
                f"'after' goes round in a cycle: {describe_cycle(cycle)}. Remove one of them",
            )
        pending = []
        for name in names:
            if self._owner_of(name) not in (None, run.owner.uid):
                raise SectorError(
                    errno.EPERM,
                    f"'after' names {quoted(name)}, which is another user's job. "
                    "If yours has got another name, `sphere list` shows it",
                )
            if name in self._runs.by_name:
                pending.append(name)
            elif self._tree.child(JOBS_INO, name + b".failed"):
                self._standing.watch_ending(run, name)
                raise SectorError(
                    errno.ESRCH, f"it was to run after {quoted(name)}, which has failed"
                )
            elif not self._tree.child(JOBS_INO, name + b".done"):
                pending.append(name)
        return pending
