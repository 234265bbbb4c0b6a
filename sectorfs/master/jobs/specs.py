"""Turning files in `.jobs` into runs.

A spec that is open for writing, or has just been moved in, is a draft. Its first change ends the
earlier run and drops that run's results. It is submitted once it has changed and has no writer.
A submission that may not run still becomes a run, with a refusal, so that `.failed` says why.
"""

import errno

from msgspec.structs import replace

from sectorfs.errors import SectorError, quoted
from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.fs.links import Links, Place
from sectorfs.master.jobs.privacy import SHARED, allowed_mode
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.jobs import RESULT_SUFFIXES, Run, is_spec_name, job_name
from sectorfs.protocol.namespace import JOBS_INO, MAX_NAME
from sectorfs.protocol.security import Event
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.framing import MAX_BODY, pack, unpack

MAX_RUNS_BYTES = MAX_BODY // 2  # the list of all users' runs must fit in one message
MAX_JOB_NAME = MAX_NAME - max(map(len, RESULT_SUFFIXES))

Submitter = tuple[Caller, bytes]  # and the mount point


class Specs:
    def __init__(
        self,
        store: Store,
        tree: Tree,
        links: Links,
        runs: RunTable,
        sessions: Sessions,
        authority: Authority,
        config: MasterConfig,
    ) -> None:
        self._store = store
        self._tree = tree
        self._links = links
        self._runs = runs
        self._handles = sessions.handles
        self._authority = authority
        self._config = config
        sessions.on_end.append(self._session_ended)

    def arrived(self, user: EffectiveUser, place: Place, inode: Inode) -> None:
        """After a name was made, or came to name another inode."""
        if user.owns(inode):
            self._make_private(place[0], inode)
        if _is_spec(place, inode):
            self._check_name_is_free(user, place[1])
            self._clear(job_name(place[1]))
            self._check_room(user)
            self._draft(user, inode, changed=True)
            self.settle(inode.ino)

    def make_all_private(self) -> None:
        """For the files that release 0.1.0 left in the spool, which others may be able to read."""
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
                self._make_private(JOBS_INO, self._tree.get(ino))

    def _make_private(self, folder: int, inode: Inode) -> None:
        if (mode := allowed_mode(folder, inode.mode, inode.nlink)) != inode.mode:
            self._tree.update(inode.ino, mode=mode)

    def left(self, place: Place, inode: Inode) -> None:
        """After a name was removed, or came to name another inode."""
        if _is_spec(place, inode):
            self._store.write("DELETE FROM drafts WHERE ino = ?", inode.ino)
            run = self._runs.by_name.get(job_name(place[1]))
            if run and not run.published:
                self._runs.put(replace(run, cancelled=True))

    def opened(self, user: EffectiveUser, inode: Inode, *, afresh: bool = False) -> None:
        """Before a user writes to a file. With `afresh`, nothing of the old content stays."""
        if self._file_names(inode) and (afresh or not self._draft_of(inode.ino)):
            self._draft(user, inode, changed=False)
            if not self._has_run(inode):
                self._check_room(user)

    def written(self, inode: Inode) -> None:
        if file_names := self._file_names(inode):
            self._store.write("UPDATE drafts SET changed = 1 WHERE ino = ?", inode.ino)
            for file_name in file_names:
                self._clear(job_name(file_name))

    def spoil(self, ino: int) -> None:
        """Something that was written to the file has been lost."""
        self._store.write("UPDATE drafts SET spoiled = 1 WHERE ino = ?", ino)

    def settle(self, ino: int) -> None:
        """Submits the file, if it is a draft that nobody is writing."""
        inode = self._tree.find(ino)
        if not inode or not (file_names := self._file_names(inode)):
            return
        if self._handles.has_writer(ino) or not (draft := self._draft_of(ino)):
            return
        self._store.write("DELETE FROM drafts WHERE ino = ?", ino)
        submitter, changed, spoiled = draft
        if changed and inode.size:
            for file_name in file_names:
                self._submit(unpack(submitter, Submitter), file_name, inode, bool(spoiled))

    def _submit(self, submitter: Submitter, file_name: bytes, spec: Inode, spoiled: bool) -> None:
        name = job_name(file_name)
        self._clear(name)
        owner, mount_point = submitter
        refusal = self._refusal(owner.uid, spec, spoiled)
        run = Run(self._store.next_id("run"), file_name, name, spec.ino, owner, self._tree.now())
        if self._has_room(owner.uid):
            self._runs.put(replace(run, refusal=refusal, mount_point=mount_point))
        else:
            refusal = "dropped, as the queue filled up while the spec was open"
        what = f"run {run.id}, {quoted(file_name)}: {refusal or 'submitted'}"
        self._store.after(lambda: self._authority.audit(Event.JOB, f"uid {owner.uid}", what))

    def _refusal(self, uid: int, spec: Inode, spoiled: bool) -> str:
        most_bytes, most_jobs = self._config.max_spec_bytes, self._config.max_queued_jobs
        if spoiled:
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

    def _check_room(self, user: EffectiveUser) -> None:
        if not self._has_room(user.uid):
            raise SectorError(errno.EDQUOT, "too many jobs are queued: wait for some to end")

    def _check_name_is_free(self, user: EffectiveUser, file_name: bytes) -> None:
        name = job_name(file_name)
        if len(name) > MAX_JOB_NAME:
            raise SectorError(errno.ENAMETOOLONG, f"a job's name has at most {MAX_JOB_NAME} bytes")
        sql = "SELECT name, ino FROM entries WHERE parent = ? AND name >= ? AND name < ?"
        for other, ino in [
            *self._store.rows(sql, JOBS_INO, name, name + b"\0"),
            *self._store.rows(sql, JOBS_INO, name + b".", name + b"/"),
        ]:
            is_rival = other != file_name and job_name(other) == name
            if is_rival and _is_spec((JOBS_INO, other), self._tree.get(ino)):
                raise SectorError(
                    errno.EEXIST, f"{quoted(other)} already has the job's name: remove it first"
                )
        owners = {result.uid for _, result in self._results(name)}
        if run := self._runs.by_name.get(name):
            owners.add(run.owner.uid)
        if owners - {user.uid} and not user.is_root:
            raise SectorError(
                errno.EACCES, f"another user has a job named {quoted(name)}: choose another name"
            )

    def _clear(self, name: bytes) -> None:
        if run := self._runs.by_name.get(name):
            self._runs.end(run)
        for file_name, result in self._results(name):
            self._links.remove((JOBS_INO, file_name), result, None)

    def _results(self, name: bytes) -> list[tuple[bytes, Inode]]:
        file_names = [name + suffix for suffix in RESULT_SUFFIXES]
        return [(one, inode) for one in file_names if (inode := self._tree.child(JOBS_INO, one))]

    def _has_run(self, spec: Inode) -> bool:
        return any(job_name(one) in self._runs.by_name for one in self._file_names(spec))

    def _file_names(self, inode: Inode) -> list[bytes]:
        """The names under which it is a spec."""
        if inode.parent != JOBS_INO and inode.nlink < 2:
            return []
        places = self._tree.names(inode.ino, inode.nlink)
        return [place[1] for place in places if _is_spec(place, inode)]

    def _draft_of(self, ino: int) -> tuple[bytes, int, int] | None:
        return self._store.row("SELECT submitter, changed, spoiled FROM drafts WHERE ino = ?", ino)

    def _draft(self, user: EffectiveUser, inode: Inode, *, changed: bool) -> None:
        self._store.write("DELETE FROM drafts WHERE ino = ?", inode.ino)
        sql = "INSERT INTO drafts VALUES (?, ?, ?, 0)"
        self._store.write(
            sql, inode.ino, pack((user.caller, user.session.mount_point)), int(changed)
        )

    def _session_ended(self, session: SessionState) -> None:
        for ino in {handle.ino for handle in session.handles.values() if handle.writable}:
            self.spoil(ino)
            self.settle(ino)


def _is_spec(place: Place, inode: Inode) -> bool:
    return place[0] == JOBS_INO and inode.is_file and is_spec_name(place[1])
