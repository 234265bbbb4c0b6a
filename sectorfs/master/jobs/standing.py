"""Standing jobs: noticing that their input has changed, and starting their next round.

Between rounds a standing job is only a row in the table `standing`, and sphered knows nothing of
it. The transaction that changes its input also removes its `.done` or `.failed`. So a job with
neither file and no run is due for a round, which is all that a restarted master needs to know.
"""

import errno
import math
from dataclasses import dataclass, field
from typing import NoReturn

import trio
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.jobs.cycles import describe_cycle
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.watch_index import WatchIndex
from sectorfs.master.meta.changes import (
    ContentChanged,
    EntryAdded,
    EntryRemoved,
    InodeUpdated,
    SnapshotListChanged,
    WriteEnded,
)
from sectorfs.master.meta.history.numbers import split
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.jobs import SpecRun
from sectorfs.protocol.namespace import JOBS_INO
from sectorfs.protocol.pipelines import MAX_WATCHED, WatchedNames, WatchKind
from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.messages import Message

SETTLE_SECONDS = 0.5  # without a change, after which a burst counts as over
LONGEST_SETTLING = 10.0  # so that a steady stream of files does not hold a job back for ever
ENDINGS = (b".done", b".failed")


class _SavedJob(Message, frozen=True):
    first: SpecRun
    inputs: list[WatchedNames] = []
    outputs: list[tuple[int, bytes]] = []
    awaits_files: bool = False


@dataclass(eq=False)
class _StandingJob:
    first: SpecRun  # its first round, which the others copy
    has_looked: bool = True  # the latest round has begun to say what it reads
    is_due: bool = False  # its input has changed since the latest round looked
    open_files: set[int] = field(default_factory=set)  # it is due when one of these is closed
    added: set[int] = field(default_factory=set)  # likewise, or at once if one proves not open
    first_change: float = math.inf
    last_change: float = -math.inf

    @property
    def start_time(self) -> float:
        if not (self.is_due or self.added):
            return math.inf
        return min(self.last_change + SETTLE_SECONDS, self.first_change + LONGEST_SETTLING)

    def forget_changes(self) -> None:
        self.is_due, self.first_change = False, math.inf
        self.added.clear()


class StandingJobs:
    """Follows the change records for all standing jobs. Its handlers run inside the transaction."""

    def __init__(
        self, fs: MasterFileSystem, sessions: Sessions, runs: RunTable, config: MasterConfig
    ) -> None:
        self._store = fs.store
        self._tree = fs.tree
        self._links = fs.links
        self._authority = fs.access.authority
        self._sessions = sessions
        self._runs = runs
        self._config = config
        self._jobs: dict[bytes, _StandingJob] = {}
        self._index = WatchIndex()
        self._awaiting: set[_StandingJob] = set()  # those that may have open files
        self._woken = trio.Event()
        for packed in self._store.column("SELECT job FROM standing"):
            self._load(unpack(packed, _SavedJob))
        changes = fs.store.changes
        changes.subscribe(EntryAdded, self._entry_changed)
        changes.subscribe(EntryRemoved, self._entry_changed)
        changes.subscribe(ContentChanged, self._content_changed)
        changes.subscribe(InodeUpdated, self._inode_updated)
        changes.subscribe(WriteEnded, self._write_ended)
        changes.subscribe(SnapshotListChanged, self._snapshots_changed)
        fs.folder_leases.must_write_through = self._must_hear_at_once

    def add(self, run: SpecRun) -> None:
        if run.name in self._jobs or run.cancelled or run.refusal:
            return
        most = self._config.max_queued_jobs
        if sum(job.first.owner.uid == run.owner.uid for job in self._jobs.values()) >= most:
            raise SectorError(errno.EDQUOT, f"over the limit of {most} standing jobs for a user")
        self._jobs[run.name] = job = _StandingJob(replace(run, claimed=False), has_looked=False)
        self._store.on_rollback(lambda: self._jobs.pop(run.name))
        self._save(job)

    def drop(self, name: bytes) -> None:
        """Has the job of that name stand no longer, if there is one."""
        if job := self._jobs.pop(name, None):
            self._store.write("DELETE FROM standing WHERE id = ?", job.first.id)
            self._store.on_rollback(lambda: self._jobs.setdefault(name, job))
            self._store.after(lambda: self._forget(job))

    def cancel(self, name: bytes) -> None:
        """For a job whose spec is gone. A last round, which is cancelled, says so in `.failed`."""
        if (job := self._jobs.get(name)) and name not in self._runs.by_name:
            self._runs.put(replace(self._next_round(job), cancelled=True))
        self.drop(name)

    def watch(
        self, run: SpecRun, inputs: list[WatchedNames], outputs: list[tuple[int, bytes]]
    ) -> None:
        if not (job := self._jobs.get(run.name)):
            return
        if not job.has_looked:
            job.has_looked = True
            job.forget_changes()
            job.open_files.clear()
            self._index.remove(run.name)
        self._index.add(run.name, inputs, outputs)
        if len(self._index.inputs[run.name]) > MAX_WATCHED:
            self._refuse(run, f"a standing job may watch {MAX_WATCHED:,} folders and names")
        elif cycle := self._index.cycle(run.name):
            self._refuse(
                run,
                f"'watch' would go round in a cycle, as each of these jobs writes what the next "
                f"one reads: {describe_cycle(cycle)}. Move one output out of the input",
            )

    def watch_ending(self, run: SpecRun, other: bytes) -> None:
        """Has a job that stands run again once the other job is done."""
        if run.name in self._jobs:
            self._index.add(
                run.name, [WatchedNames(JOBS_INO, WatchKind.NAME, other + b".done")], []
            )

    def find_unsettled(self, run: SpecRun, files: list[tuple[int, int]]) -> list[int]:
        if not (job := self._jobs.get(run.name)):
            return []
        if self._sessions.recovering:  # nobody knows yet which files are open
            self._note(job)
            return [ino for ino, _ in files]
        unsettled = []
        for ino, version in files:
            if self._sessions.handles.has_writer(ino):
                self._await(job, ino)
            elif (inode := self._tree.find(ino)) and inode.version == version:
                continue
            else:
                self._note(job)
            unsettled.append(ino)
        return unsettled

    def end_round(self, run: SpecRun) -> bool:
        """Says whether the run's result is still current, as any ordinary job's is."""
        if run.cancelled or run.refusal:
            self.drop(run.name)
        if not (job := self._jobs.get(run.name)):
            return True
        self._settle_added(job)
        self._save(job)
        self._woken.set()
        return not job.is_due

    async def run(self) -> NoReturn:
        while True:
            self._woken = trio.Event()
            idle = [job for name, job in self._jobs.items() if name not in self._runs.by_name]
            for job in idle:
                if job.start_time <= trio.current_time():
                    self._start_if_due(job)
            with trio.move_on_at(min((job.start_time for job in idle), default=math.inf)):
                await self._woken.wait()

    def _start_if_due(self, job: _StandingJob) -> None:
        if self._sessions.recovering or self._store.refusal:
            job.first_change = job.last_change = trio.current_time()
            return
        self._settle_added(job)
        if not job.is_due:
            return
        try:
            with self._store.transaction():
                self._runs.put(self._next_round(job))
        except StoreFailed:
            job.first_change = job.last_change = trio.current_time()
            return
        job.has_looked = False
        job.forget_changes()

    def _next_round(self, job: _StandingJob) -> SpecRun:
        self._remove_results(job, (*ENDINGS, b".status", b".skipped"))
        return replace(
            job.first,
            id=self._store.next_id("run"),
            submitted=self._tree.now(),
            refusal=self._authority.job_refusal(job.first.owner.uid),
            first_round=job.first.id,
        )

    def _settle_added(self, job: _StandingJob) -> None:
        """A new file gets its name before its handle, so only now is it known to be open."""
        for ino in job.added:
            if self._sessions.handles.has_writer(ino):
                self._await(job, ino)
            else:
                job.is_due = True
        job.added.clear()
        if not job.is_due:
            job.forget_changes()

    def _entry_changed(self, change: EntryAdded | EntryRemoved) -> None:
        if not self._index.is_watched(change.folder):
            return
        inode = change.inode
        is_new = isinstance(change, EntryAdded) and change.moved_from is None and inode.is_file
        for job in self._watchers([(change.folder, change.name)], inode):
            self._outdate(job)
            self._note(job, added=inode.ino if is_new else 0)
        # An output that was replaced does not count, or two jobs with one output would never rest.
        writers = self._index.writers(change.folder, change.name)
        if writers and not self._tree.child(change.folder, change.name):
            self._make_due(writers)

    def _content_changed(self, change: ContentChanged) -> None:
        for job in self._watchers_of(change.inode):
            self._outdate(job)
            if self._sessions.handles.has_writer(change.inode.ino):
                self._await(job, change.inode.ino)
            else:
                self._note(job)

    def _inode_updated(self, change: InodeUpdated) -> None:
        before, after = change.before, change.after
        if (before.mode, before.uid, before.gid) != (after.mode, after.uid, after.gid):
            for job in self._watchers_of(after):
                self._outdate(job)
                self._note(job)

    def _write_ended(self, change: WriteEnded) -> None:
        for job in [job for job in self._awaiting if change.ino in job.open_files]:
            if not self._sessions.handles.has_writer(change.ino):
                job.open_files.remove(change.ino)
                self._outdate(job)
                self._note(job)
            if not job.open_files:
                self._awaiting.remove(job)

    def _snapshots_changed(self, change: SnapshotListChanged) -> None:
        """A snapshot also shows in the `.snapshots` of each folder below its own."""
        top = split(change.folder)[2]
        for folder in sorted(self._index.snapshots_folders):
            if self._tree.is_below(split(folder)[2], top):
                self._make_due(self._index.watchers(folder, change.name, is_file=False))

    def _make_due(self, names: list[bytes]) -> None:
        for job in filter(None, map(self._jobs.get, names)):
            self._outdate(job)
            self._note(job)

    def _must_hear_at_once(self, folder: int) -> bool:
        """A change that waited in a mount's log would leave `.done` standing after its call.

        A job that is due has no `.done`, and its next round recalls the lease when it looks.
        """
        jobs = map(self._jobs.get, self._index.jobs_in(folder))
        return any(job and not job.is_due for job in jobs)

    def _watchers_of(self, inode: Inode) -> list[_StandingJob]:
        """A file in a folder that nobody watches costs no query."""
        has_other_names = inode.nlink > 1 and not inode.is_folder
        if not (self._jobs and (has_other_names or self._index.is_watched(inode.parent))):
            return []
        return self._watchers(self._tree.names(inode.ino, inode.nlink), inode)

    def _watchers(self, places: list[tuple[int, bytes]], inode: Inode) -> list[_StandingJob]:
        names = {n for place in places for n in self._index.watchers(*place, is_file=inode.is_file)}
        return [self._jobs[name] for name in sorted(names) if name in self._jobs]

    def _outdate(self, job: _StandingJob) -> None:
        if job.first.name not in self._runs.by_name:
            self._remove_results(job, ENDINGS)

    def _note(self, job: _StandingJob, added: int = 0) -> None:
        if job.start_time == math.inf:
            self._woken.set()
        job.last_change = trio.current_time()
        job.first_change = min(job.first_change, job.last_change)
        if added and not job.is_due:
            job.added.add(added)
        else:
            job.is_due = True

    def _await(self, job: _StandingJob, ino: int) -> None:
        job.open_files.add(ino)
        self._awaiting.add(job)

    def _refuse(self, run: SpecRun, why: str) -> None:
        self.drop(run.name)
        self._runs.put(replace(run, refusal=why))

    def _remove_results(self, job: _StandingJob, suffixes: tuple[bytes, ...]) -> None:
        for name in (job.first.name + suffix for suffix in suffixes):
            if result := self._tree.child(JOBS_INO, name):
                self._links.remove(None, (JOBS_INO, name), result)

    def _forget(self, job: _StandingJob) -> None:
        self._index.remove(job.first.name)
        self._awaiting.discard(job)

    def _save(self, job: _StandingJob) -> None:
        name = job.first.name
        inputs, outputs = self._index.inputs.get(name, ()), self._index.outputs.get(name, ())
        stored = _SavedJob(job.first, list(inputs), list(outputs), bool(job.open_files))
        self._store.write("DELETE FROM standing WHERE id = ?", job.first.id)
        self._store.write("INSERT INTO standing VALUES (?, ?)", job.first.id, pack(stored))

    def _load(self, stored: _SavedJob) -> None:
        """A round that was under way may have looked at names that were not saved."""
        name = stored.first.name
        job = self._jobs[name] = _StandingJob(stored.first)
        self._index.add(name, stored.inputs, stored.outputs)
        if stored.awaits_files or not any(self._tree.child(JOBS_INO, name + e) for e in ENDINGS):
            self._note(job)
