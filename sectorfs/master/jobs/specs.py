"""Turning files in `.jobs` into runs, by following the change records.

A spec is pending while it is open for writing, or has just been moved in. Its first change ends
the earlier run and drops that run's results. It is submitted once it has changed and has no writer.
A submission that may not run still becomes a run, with a refusal, so that `.failed` says why.

Pending specs are kept in the table `drafts`. Its column `spoiled` says that a write was lost.
"""

import errno

from msgspec.structs import replace

from sectorfs.errors import SectorError, quoted
from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.fs.links import Dentry
from sectorfs.master.jobs.rules import SHARED
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.standing import StandingJobs
from sectorfs.master.meta.changes import (
    Actor,
    ContentChanged,
    EntryAdded,
    EntryRemoved,
    LeaseRevoked,
    WriteBegan,
    WriteEnded,
)
from sectorfs.master.meta.inode import Inode
from sectorfs.protocol.jobs import RESULT_SUFFIXES, SpecRun, is_spec_name, job_name
from sectorfs.protocol.namespace import JOBS_INO, MAX_NAME
from sectorfs.protocol.security import Event
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.framing import MAX_BODY, pack, unpack

MAX_RUNS_BYTES = MAX_BODY // 2  # the list of all users' runs must fit in one message
MAX_JOB_NAME = MAX_NAME - max(map(len, RESULT_SUFFIXES))

Submitter = tuple[Caller, bytes]  # and the mount point


class Specs:
    """Notices specs that are written, moved or removed, and starts or cancels their runs.

    Its handlers run inside the transaction, so they can refuse the call. Each returns at once for
    a file that is not in `.jobs`.
    """

    def __init__(
        self, fs: MasterFileSystem, runs: RunTable, standing: StandingJobs, config: MasterConfig
    ) -> None:
        self._store = fs.store
        self._tree = fs.tree
        self._links = fs.links
        self._handles = fs.access.handles
        self._authority = fs.access.authority
        self._rules = fs.access.rules
        self._runs = runs
        self._standing = standing
        self._config = config
        changes = fs.store.changes
        changes.subscribe(EntryAdded, self._entry_added)
        changes.subscribe(EntryRemoved, self._entry_removed)
        changes.subscribe(WriteBegan, self._write_began)
        changes.subscribe(ContentChanged, self._content_changed)
        changes.subscribe(WriteEnded, self._write_ended)
        changes.subscribe(LeaseRevoked, self._lease_revoked)

    def make_all_private(self) -> None:
        """Hides the files that release 0.1.0 left in the spool from other users."""
        sql = (
            "SELECT ino FROM entries JOIN inodes USING (ino) "
            "WHERE entries.parent = ? AND (mode & ?) > 0"
        )
        with self._store.transaction():
            for run in list(self._runs.by_id.values()):
                spec = self._tree.find(run.spec)
                if run.owner.umask is None and spec and spec.mode & SHARED:
                    # Its output was to be readable by those who could read the spec.
                    readers = spec.mode & 0o044
                    umask = SHARED & ~(readers | readers >> 2)
                    self._runs.put(replace(run, owner=replace(run.owner, umask=umask)))
            for ino in self._store.column(sql, JOBS_INO, SHARED):
                self._make_private(self._tree.get(ino))

    def exists(self, name: bytes) -> bool:
        """Whether there is a job of that name that has not ended, or a spec for one."""
        return name in self._runs.by_name or bool(self._spec_names(name))

    def _entry_added(self, change: EntryAdded) -> None:
        if change.folder != JOBS_INO:
            return
        inode, uid = change.inode, change.actor.caller.uid
        if uid in (0, inode.uid):
            self._make_private(inode)
        if _is_spec((JOBS_INO, change.name), inode):
            self._check_name_is_free(uid, change.name)
            self._clear(job_name(change.name))
            self._check_room(uid)
            self._make_pending(change.actor, inode, changed=True)
            self._submit_if_ready(inode.ino)

    def _entry_removed(self, change: EntryRemoved) -> None:
        if change.folder == JOBS_INO and change.actor and _ends_keeping(change.name):
            self._runs.note_removal()
        if change.folder == JOBS_INO and _is_spec((JOBS_INO, change.name), change.inode):
            self._store.write("DELETE FROM drafts WHERE ino = ?", change.inode.ino)
            run = self._runs.by_name.get(job_name(change.name))
            if run and not run.published:
                self._runs.put(replace(run, cancelled=True))
            self._standing.cancel(job_name(change.name))

    def _write_began(self, change: WriteBegan) -> None:
        inode = change.inode
        if self._file_names(inode) and (change.empties or not self._pending(inode.ino)):
            self._make_pending(change.actor, inode, changed=False)
            if not self._has_run(inode):
                self._check_room(change.actor.caller.uid)

    def _content_changed(self, change: ContentChanged) -> None:
        if file_names := self._file_names(change.inode):
            self._store.write("UPDATE drafts SET changed = 1 WHERE ino = ?", change.inode.ino)
            for file_name in file_names:
                self._clear(job_name(file_name))

    def _write_ended(self, change: WriteEnded) -> None:
        if change.lost_writes:
            self._note_lost_writes(change.ino)
        self._submit_if_ready(change.ino)

    def _lease_revoked(self, change: LeaseRevoked) -> None:
        self._note_lost_writes(change.ino)
        self._submit_if_ready(change.ino)

    def _make_private(self, inode: Inode) -> None:
        if (mode := self._rules.allowed_mode(JOBS_INO, inode.mode, inode.nlink)) != inode.mode:
            self._tree.update(inode.ino, mode=mode)

    def _note_lost_writes(self, ino: int) -> None:
        self._store.write("UPDATE drafts SET spoiled = 1 WHERE ino = ?", ino)

    def _submit_if_ready(self, ino: int) -> None:
        """Submits the file if it is a pending spec that has changed, and nobody is writing it."""
        inode = self._tree.find(ino)
        if not inode or not (file_names := self._file_names(inode)):
            return
        if self._handles.has_writer(ino) or not (pending := self._pending(ino)):
            return
        self._store.write("DELETE FROM drafts WHERE ino = ?", ino)
        submitter, changed, lost_writes = pending
        if changed and inode.size:
            for file_name in file_names:
                self._submit(unpack(submitter, Submitter), file_name, inode, bool(lost_writes))

    def _submit(
        self, submitter: Submitter, file_name: bytes, spec: Inode, lost_writes: bool
    ) -> None:
        name = job_name(file_name)
        self._clear(name)
        owner, mount_point = submitter
        refusal = self._refusal(owner.uid, spec, lost_writes)
        run = SpecRun(
            self._store.next_id("run"), file_name, name, spec.ino, owner, self._tree.now()
        )
        if self._has_room(owner.uid):
            self._runs.put(replace(run, refusal=refusal, mount_point=mount_point))
        else:
            refusal = "dropped, as the queue filled up while the spec was open"
        what = f"run {run.id}, {quoted(file_name)}: {refusal or 'submitted'}"
        self._store.after(lambda: self._authority.audit(Event.JOB, f"uid {owner.uid}", what))

    def _refusal(self, uid: int, spec: Inode, lost_writes: bool) -> str:
        most_bytes, most_jobs = self._config.max_spec_bytes, self._config.max_queued_jobs
        if lost_writes:
            return "the spec was not written to its end: write it again"
        if spec.nlink > 1:
            return "the spec is a hard link: copy it into .jobs instead"
        if spec.uid != uid:
            return (
                f"the spec belongs to uid {spec.uid}, but uid {uid} wrote or moved it here: "
                "submit a copy of your own"
            )
        if spec.author != uid:
            return "someone other than its owner has written to the spec: submit a fresh copy"
        if spec.size > most_bytes:
            return f"the spec has {spec.size} bytes, over the limit of {most_bytes}"
        if self._runs.per_user[uid] >= most_jobs:
            return f"over the limit of {most_jobs} queued jobs for a user: wait for some to end"
        return self._authority.job_refusal(uid)

    def _has_room(self, uid: int) -> bool:
        """Refused runs wait for sphered too, so past a point they are not even recorded."""
        is_modest = self._runs.per_user[uid] <= 2 * self._config.max_queued_jobs
        return is_modest and self._runs.packed_bytes < MAX_RUNS_BYTES

    def _check_room(self, uid: int) -> None:
        if not self._has_room(uid):
            raise SectorError(errno.EDQUOT, "too many jobs are queued: wait for some to end")

    def _check_name_is_free(self, uid: int, file_name: bytes) -> None:
        name = job_name(file_name)
        if len(name) > MAX_JOB_NAME:
            raise SectorError(errno.ENAMETOOLONG, f"a job's name has at most {MAX_JOB_NAME} bytes")
        for other in self._spec_names(name):
            if other != file_name:
                raise SectorError(
                    errno.EEXIST, f"{quoted(other)} already has the job's name: remove it first"
                )
        owners = {result.uid for _, result in self._results(name)}
        if run := self._runs.by_name.get(name):
            owners.add(run.owner.uid)
        if owners - {uid} and uid != 0:
            raise SectorError(
                errno.EACCES, f"another user has a job named {quoted(name)}: choose another name"
            )

    def _spec_names(self, name: bytes) -> list[bytes]:
        """The file names of the specs that have that job name."""
        sql = "SELECT name, ino FROM entries WHERE parent = ? AND name >= ? AND name < ?"
        near = [
            *self._store.rows(sql, JOBS_INO, name, name + b"\0"),
            *self._store.rows(sql, JOBS_INO, name + b".", name + b"/"),
        ]
        return [
            other
            for other, ino in near
            if job_name(other) == name and _is_spec((JOBS_INO, other), self._tree.get(ino))
        ]

    def _clear(self, name: bytes) -> None:
        """Ends the job of that name, and removes its result files."""
        self._standing.drop(name)
        if run := self._runs.by_name.get(name):
            self._runs.end(run)
        for file_name, result in self._results(name):
            self._links.remove(None, (JOBS_INO, file_name), result)

    def _results(self, name: bytes) -> list[tuple[bytes, Inode]]:
        file_names = [name + suffix for suffix in RESULT_SUFFIXES]
        return [(one, inode) for one in file_names if (inode := self._tree.child(JOBS_INO, one))]

    def _has_run(self, spec: Inode) -> bool:
        return any(job_name(one) in self._runs.by_name for one in self._file_names(spec))

    def _file_names(self, inode: Inode) -> list[bytes]:
        """The names under which the inode is a spec. An ordinary file costs no query."""
        if inode.parent != JOBS_INO and inode.nlink < 2:
            return []
        places = self._tree.names(inode.ino, inode.nlink)
        return [place[1] for place in places if _is_spec(place, inode)]

    def _pending(self, ino: int) -> tuple[bytes, int, int] | None:
        return self._store.row("SELECT submitter, changed, spoiled FROM drafts WHERE ino = ?", ino)

    def _make_pending(self, actor: Actor, inode: Inode, *, changed: bool) -> None:
        self._store.write("DELETE FROM drafts WHERE ino = ?", inode.ino)
        sql = "INSERT INTO drafts VALUES (?, ?, ?, 0)"
        self._store.write(sql, inode.ino, pack((actor.caller, actor.mount_point)), int(changed))


def _is_spec(place: Dentry, inode: Inode) -> bool:
    return place[0] == JOBS_INO and inode.is_file and is_spec_name(place[1])


def _ends_keeping(file_name: bytes) -> bool:
    """Whether sphered keeps a job's finished segments only for as long as such a file exists."""
    return is_spec_name(file_name) or file_name.endswith(b".failed")
