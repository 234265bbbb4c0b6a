"""Rebuilding a master's database from the blobs on its slaves.

Blobs are pooled over all slaves, so one that is damaged or missing is taken from another. Nothing
on a slave is changed, and the database appears whole or not at all.
"""

import contextlib
import errno
import functools
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec
import trio

from sectorfs.config import sync_folder
from sectorfs.errors import SectorError
from sectorfs.master.authority import POLICY_SETTING, decode_policy
from sectorfs.master.backup import format
from sectorfs.master.backup.format import Commit, Content, Head, Item, Manifest, Stamp
from sectorfs.master.backup.journal import start_series
from sectorfs.master.store.database import Database, Sqlite, Statement
from sectorfs.master.store.store import Store
from sectorfs.protocol.namespace import WORK_INO
from sectorfs.security.recovery import RecoveryKey
from sectorfs.slave.blobs import BlobShelf
from sectorfs.wire.tasks import open_tasks

ANSWER_SECONDS = 20.0
IDS_SKIPPED = 1 << 28  # more than the commits that were lost can have used


class Source(Protocol):
    async def names(self) -> list[str]: ...

    async def get(self, name: str) -> bytes: ...


class SlaveFolder:
    """The blobs of a slave on this host, which need not be running."""

    def __init__(self, data: Path) -> None:
        self._folder = data / "blobs"

    async def names(self) -> list[str]:
        return os.listdir(self._folder)

    async def get(self, name: str) -> bytes:
        return self._shelf.get(name)

    @functools.cached_property
    def _shelf(self) -> BlobShelf:
        return BlobShelf(self._folder)


@dataclass
class Pool:
    """What the slaves that answered hold."""

    key: RecoveryKey
    source_at: Callable[[str], Source]
    silent: dict[str, str] = field(default_factory=dict)  # the others, with the reason
    _holders: dict[str, list[Source]] = field(default_factory=dict)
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
class Restored:
    time: float  # when its last commit was sent
    inodes: int
    sealed_state: bytes  # the security server's


async def choose_series(pool: Pool, wanted: str | None) -> str:
    """The one that no other supersedes. That of a master on an empty database does not count."""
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
    listed = "".join(
        f"\n  {one.series.id}  {time.ctime(one.time)}  {one.inodes - WORK_INO} files and folders"
        for one in sorted(found, key=lambda one: one.time)
    )
    raise SectorError(errno.EINVAL, f"choose one of these backups with --backup:{listed}")


async def restore(
    pool: Pool, series: str, path: Path, *, allow_gap: bool, progress: Callable[[int], object]
) -> Restored:
    """`progress` hears of each number of bytes that has been fetched."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.restoring")
    try:
        last = await _fetch_snapshot(pool, series, draft, progress)
        with contextlib.closing(Sqlite(draft)) as database:
            last = await _replay_logs(pool, last, database, progress)
            newest = max(item.last.position for item in pool.items(series))
            if last.last.position < newest and not allow_gap:
                raise SectorError(
                    errno.EBADMSG,
                    f"the backup is whole only up to commit {last.last.position} of {newest}: name "
                    "more slaves, or pass --allow-gap, and files deleted since will show as lost",
                )
            restored = _start_epoch(Store(database), (await pool.get(last.name, Head)).manifest)
        if os.geteuid() == 0:  # the master may run as the folder's owner
            os.chown(draft, path.parent.stat().st_uid, path.parent.stat().st_gid)
        os.link(draft, path)
        sync_folder(path.parent)
        return restored
    finally:
        _remove(draft)


async def _fetch_snapshot(
    pool: Pool, series: str, path: Path, progress: Callable[[int], object]
) -> Item:
    failure = SectorError(errno.ENOENT, "no slave has a whole snapshot: name more slaves")
    for item in sorted((item for item in pool.items(series) if not item.first), reverse=True):
        _remove(path)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                async for part in pool.content(item):
                    progress(file.write(part))
                file.flush()
                os.fsync(file.fileno())
            return item
        except SectorError as error:
            failure = error
    raise failure


async def _replay_logs(
    pool: Pool, last: Item, database: Sqlite, progress: Callable[[int], object]
) -> Item:
    """Returns the last item that it could apply."""
    database.execute("BEGIN")
    for item in sorted(pool.items(last.series)):
        if not 0 < item.first <= last.last.position + 1 <= item.last.position:
            continue
        try:
            content = b"".join([part async for part in pool.content(item)])
        except SectorError:
            continue  # another slave's log may cover the same commits
        progress(len(content))
        commits = msgspec.msgpack.decode(content, type=list[Commit])
        known, *fresh = commits[last.last.position - commits[0].position :]
        if Stamp(*known[:2]) == last.last:
            for commit in fresh:
                for statement in msgspec.msgpack.decode(commit.statements, type=list[Statement]):
                    database.execute(*statement)
            last = item
    database.commit()
    return last


def _start_epoch(store: Store, manifest: Manifest) -> Restored:
    """Ends every session, so that no lease, grant or claim from before can be used."""
    with store.transaction():
        for table in ("sessions", "replies", "leases", "locks", "drafts", "backup_log"):
            store.write(f"DELETE FROM {table}")
        store.write("UPDATE runs SET claim = ?", b"")
        store.write("UPDATE counters SET value = value + ? WHERE name <> 'position'", IDS_SKIPPED)
        store.set_setting("restored", os.urandom(16))
        start_series(store)
    store.commit()
    inodes = store.value("SELECT COUNT(*) FROM inodes") - WORK_INO
    return Restored(manifest.time, inodes, sealed_state_in(store.database))


def sealed_state_in(database: Database) -> bytes:
    sql = "SELECT value FROM settings WHERE name = ?"
    if "settings" not in database.tables() or not (rows := database.query(sql, [POLICY_SETTING])):
        raise SectorError(errno.ENOENT, "the database holds no copy of the security server's state")
    return decode_policy(rows[0][0]).sealed_state


def _remove(database: Path) -> None:
    for suffix in ("", "-wal", "-shm", ".lock"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)
