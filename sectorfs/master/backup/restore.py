"""Rebuilding a master's database from the blobs on its slaves.

Blobs are pooled over all slaves, so one that is damaged or missing is taken from another. Nothing
on a slave is changed. A damaged database gives its last commits, which the slaves may lack.
"""

import contextlib
import errno
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec
import trio

from sectorfs.auth.recovery import RecoveryKey
from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError
from sectorfs.master.backup import format
from sectorfs.master.backup.format import (
    BackupNotice,
    CommitId,
    Content,
    Head,
    Item,
    LoggedCommit,
    Manifest,
)
from sectorfs.master.backup.journal import start_series
from sectorfs.master.backup.salvage import SalvagedDatabase
from sectorfs.master.meta.store.damage import verify
from sectorfs.master.meta.store.database import Row, Sqlite, Statement, remove_database
from sectorfs.master.meta.store.standbys import STANDBYS_SETTING
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.authority import POLICY_SETTING, decode_policy
from sectorfs.protocol.namespace import WORK_INO

ANSWER_SECONDS = 20.0


class BlobSource(Protocol):
    """One slave's blobs, read over the network or from its disk."""

    async def names(self) -> list[str]: ...

    async def get(self, name: str) -> bytes: ...


@dataclass
class BlobPool:
    """The blobs of all slaves that answered. Each is read from any slave that has it intact."""

    key: RecoveryKey
    source_at: Callable[[str], BlobSource]
    silent: dict[str, str] = field(default_factory=dict)  # the others, with the reason
    _holders: dict[str, list[BlobSource]] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)

    async def ask(self, places: Iterable[str], *, spread: bool = True) -> None:
        """With `spread`, also asks the slaves that these know of."""
        async with open_tasks() as nursery:
            for place in set(places) - self._asked:
                self._asked.add(place)
                nursery.start_soon(self._ask, place, spread)

    def items(self, series: str | None = None) -> list[Item]:
        return [item for item in format.whole_items(self._holders) if series in (None, item.series)]

    async def get(self, name: str, expected: type[Content]) -> Content:
        failure: OSError = SectorError(errno.ENOENT, f"no slave has the blob {name}")
        for source in self._holders.get(name, ()):
            try:
                return format.unwrap(self.key.unseal, name, await source.get(name), expected)
            except OSError as error:
                failure = error
        raise SectorError(failure.errno or errno.EIO, str(failure))

    async def content(self, item: Item) -> AsyncIterator[bytes]:
        head = await self.get(item.name, Head)
        for number in range(head.manifest.parts):
            yield await self.get(item.part_name(number), bytes)
        yield head.tail

    async def newest_manifest(self, series: str) -> Manifest:
        *older, newest = sorted(self.items(series), key=lambda item: item.last)
        for item in (newest, *reversed(older)):
            with contextlib.suppress(SectorError):
                return (await self.get(item.name, Head)).manifest
        return (await self.get(newest.name, Head)).manifest  # raises why

    async def notices(self) -> list[BackupNotice]:
        """Reads every slave's notice, since each may have been written at a different time."""
        found = []
        for name, sources in self._holders.items():
            if name == format.notice_name(format.series_in(name) or ""):
                for source in sources:
                    with contextlib.suppress(OSError):
                        blob = await source.get(name)
                        found.append(format.unwrap(self.key.unseal, name, blob, BackupNotice))
        return found

    async def _ask(self, place: str, spread: bool) -> None:
        source = self.source_at(place)
        self.silent[place] = "it did not answer"
        others: list[str] = []
        with trio.move_on_after(ANSWER_SECONDS):
            try:
                for name in await source.names():
                    self._holders.setdefault(name, []).append(source)
                del self.silent[place]
            except OSError as error:
                self.silent[place] = str(error)
                return
            with contextlib.suppress(OSError):
                blob = await source.get(format.DIRECTORY_NAME)
                others = format.unwrap(self.key.unseal, format.DIRECTORY_NAME, blob, list[str])
        if spread:
            await self.ask(others)


@dataclass(frozen=True)
class HostState:
    """What the database holds of the rest of the first host."""

    sealed_state: bytes  # the security server's
    topology: bytes | None


@dataclass(frozen=True)
class Restored:
    time: float  # when its last commit was sent
    inodes: int
    host: HostState
    lacks: str  # what is known to be missing from it, in words


async def choose_series(pool: BlobPool, wanted: str | None, own: str | None = None) -> str:
    """Chooses the series that no other supersedes.

    The series of a master on an empty database does not count. If several are left, it is `own`,
    the series of the damaged database.
    """
    ids = {item.series for item in pool.items()}
    if not ids:
        why = "".join(f"; {place}: {reason}" for place, reason in sorted(pool.silent.items())[:3])
        raise SectorError(errno.ENOENT, f"no backup was found on the slaves{why}")
    if wanted in ids:
        return str(wanted)
    found = [await pool.newest_manifest(series) for series in sorted(ids)]
    superseded = {earlier for manifest in found for earlier in manifest.series.follows}
    current = [manifest for manifest in found if manifest.series.id not in superseded]
    current = [manifest for manifest in current if manifest.inodes > WORK_INO] or current
    if len(current) == 1 and not wanted:
        return current[0].series.id
    if not wanted and any(manifest.series.id == own for manifest in current):
        return str(own)
    listed = "".join(
        f"\n  {one.series.id}  {time.ctime(one.time)}  {one.inodes - WORK_INO} files and folders"
        for one in sorted(found, key=lambda one: one.time)
    )
    raise SectorError(errno.EINVAL, f"choose one of these backups with --backup:{listed}")


async def check_not_of_postgres(pool: BlobPool, series: str) -> None:
    """If that database has survived, a second one would split the cluster's history."""
    later = [notice.series for notice in await pool.notices() if series in notice.series.follows]
    if any(one.postgres for one in [(await pool.newest_manifest(series)).series, *later]):
        raise SectorError(
            errno.EINVAL,
            "this cluster keeps its metadata in PostgreSQL: name that database with --database "
            "URL. If it is lost too, name an empty one, or a new SQLite file",
        )


async def restore(
    pool: BlobPool,
    series: str,
    path: Path,
    *,
    allow_gap: bool,
    progress: Callable[[int], object],
    salvaged: SalvagedDatabase | None = None,
) -> Restored:
    """Builds the database at `path`, which must be a temporary name.

    `progress` is called with the size of each piece that is fetched.
    """
    last = await _fetch_snapshot(pool, series, path, progress)
    with contextlib.closing(Sqlite(path)) as database:
        last = await _replay_logs(pool, last, database, progress)
        commit_id, when = last.last, (await pool.get(last.name, Head)).manifest.time
        for commit in salvaged.commits_after(commit_id) if salvaged else ():
            _replay(database, commit)
            commit_id = CommitId(*commit[:2])
        database.commit()
        lacks = await _find_gap(pool, series, commit_id.position, allow_gap)
        if salvaged and not lacks:
            lacks = salvaged.compare(commit_id)
        return _start_epoch(Store(database), when, lacks)


async def _find_gap(pool: BlobPool, series: str, position: int, allow_gap: bool) -> str:
    """Compares how far a restore has come with all that the slaves have heard of."""
    notices = await pool.notices()
    later = [notice for notice in notices if series in notice.series.follows]
    newest = max(
        *(item.last.position for item in pool.items(series)),
        *(notice.position for notice in notices if notice.series.id == series),
        position,
    )
    if newest > position:
        gap = f"the backup is whole only up to commit {position} of {newest}"
    elif any(notice.position for notice in later):
        gap = f"the backup {series} was followed by a later one, {later[0].series.id}"
    else:
        return "a master has served since, and its changes never reached the slaves" * bool(later)
    if not allow_gap:
        raise SectorError(
            errno.EBADMSG,
            f"{gap}: name more slaves, or pass --allow-gap. Then files that were deleted since "
            "will show as lost, and hosts and users that were revoked since are let in again",
        )
    return gap


async def _fetch_snapshot(
    pool: BlobPool, series: str, path: Path, progress: Callable[[int], object]
) -> Item:
    """The newest that is whole and sound."""
    why = ""
    for item in sorted((item for item in pool.items(series) if not item.first), reverse=True):
        remove_database(path)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                async for part in pool.content(item):
                    progress(file.write(part))
                file.flush()
                os.fsync(file.fileno())
            await verify(path)
            return item
        except SectorError as error:
            why = why or f" ({error})"
    raise SectorError(errno.EBADMSG, f"no slave has a sound snapshot{why}: name more slaves")


async def _replay_logs(
    pool: BlobPool, last: Item, database: Sqlite, progress: Callable[[int], object]
) -> Item:
    """Returns the last item that it could apply, and leaves the transaction open."""
    database.execute("BEGIN")
    for item in sorted(pool.items(last.series)):
        if not 0 < item.first <= last.last.position + 1 <= item.last.position:
            continue
        try:
            content = b"".join([part async for part in pool.content(item)])
        except SectorError:
            continue  # another slave's log may cover the same commits
        progress(len(content))
        commits = msgspec.msgpack.decode(content, type=list[LoggedCommit])
        known, *fresh = commits[last.last.position - commits[0].position :]
        if CommitId(*known[:2]) == last.last:
            for commit in fresh:
                _replay(database, commit)
            last = item
    return last


def _replay(database: Sqlite, commit: LoggedCommit) -> None:
    for statement in msgspec.msgpack.decode(commit.statements, type=list[Statement]):
        database.execute(*statement)


def _start_epoch(store: Store, when: float, lacks: str) -> Restored:
    """Ends every session, so that no lease, grant or claim from before can be used."""
    with store.transaction():
        of_sessions = "sessions", "replies", "leases", "folder_leases", "inode_ranges", "locks"
        for table in (*of_sessions, "drafts", "backup_log"):
            store.write(f"DELETE FROM {table}")
        store.write("UPDATE runs SET claim = ?", b"")
        store.skip_ids()
        store.set_setting(STANDBYS_SETTING, b"")
        store.set_setting("restored", os.urandom(16))
        start_series(store)
    store.commit()
    # Sector's own folders, orphans and old versions have no name that a listing shows.
    sql = "SELECT COUNT(DISTINCT ino) FROM entries WHERE cookie > 0 AND ino > ?"
    inodes = store.value(sql, WORK_INO)
    return Restored(when, inodes, host_state_in(store.database.query), lacks)


def host_state_in(query: Callable[[str, list[str]], list[Row]]) -> HostState:
    sql = "SELECT name, value FROM settings WHERE name IN (?, 'topology')"
    settings: dict[str, bytes] = dict(query(sql, [POLICY_SETTING]))
    if POLICY_SETTING not in settings:
        raise SectorError(errno.ENOENT, "the database holds no copy of the security server's state")
    return HostState(decode_policy(settings[POLICY_SETTING]).sealed_state, settings.get("topology"))
