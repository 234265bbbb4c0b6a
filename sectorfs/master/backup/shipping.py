"""Keeps the backup current on a few slaves, which are called its targets.

Each target gets the log in its own task, so a slow one holds up no other. Extents are deleted only
once every target that has a backup has the commit that released them. A target holds two snapshots,
and the logs since the older one.
"""

import contextlib
import errno
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import BytesIO
from typing import BinaryIO, NoReturn

import msgspec
import trio

from sectorfs.base.sizes import counted
from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.blobs import Blobs
from sectorfs.errors import SectorError
from sectorfs.master.backup import format, slave_blobs
from sectorfs.master.backup.announcer import Announcer
from sectorfs.master.backup.format import PART_BYTES, CommitId, Head, Item, Manifest
from sectorfs.master.backup.journal import BackupJournal
from sectorfs.master.backup.snapshots import DatabaseSnapshots
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.protocol.extents import SlaveInfo

log = logging.getLogger(__name__)

TARGET_COUNT = 3
ROUND_SECONDS = 0.5
RETRY_SECONDS = 5.0  # before a slave that failed can be chosen again
LATE_SECONDS = 5.0
FINISH_SECONDS = 3.0
LIST_SECONDS = 60.0  # between looks for missing blobs
LISTS_PER_SCRUB = 360
REPLACE_SECONDS = 60.0  # that a scrub waits for a bad copy to be replaced
MOST_LOGS = 2048  # after a snapshot; they bound the time that a restore takes
LEAST_LOG_BYTES = 8 << 20  # that are worth a snapshot, however small the database
BLOB_BYTES = 4096  # what the smallest log takes on a disk


@dataclass(eq=False)
class BackupTarget:
    """A slave that is chosen to hold the backup, and how much of it the slave has."""

    slave: SlaveInfo
    blobs: Blobs
    head: CommitId | None = None  # the last commit that it could restore
    snapshots: list[Item] = field(default_factory=list)
    wants_snapshot: bool = False
    is_faulty: bool = False  # a blob is bad or missing, so the next snapshot replaces them all
    logs: int = 0
    log_bytes: int = 0
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Backup:
    """Chooses the targets, sends them snapshots and logs, and replaces blobs that go bad."""

    def __init__(
        self,
        journal: BackupJournal,
        snapshots: DatabaseSnapshots,
        tree: Tree,
        authority: Authority,
        replicas: Replicas,
        blobs_of: Callable[[SlaveInfo], Blobs],
    ) -> None:
        self._journal = journal
        self._store = journal.store
        self._snapshots = snapshots
        self._tree = tree
        self._authority = authority
        self._replicas = replicas
        self._blobs_of = blobs_of
        self._announcer = Announcer(journal, authority, replicas, blobs_of, self)
        self._targets: dict[SlaveInfo, BackupTarget] = {}
        self._retry_at: dict[SlaveInfo, float] = {}
        self._full: set[SlaveInfo] = set()  # those that had no room for their latest blob
        self._snapshot_bytes = self._store.database.size()
        self._replacing = trio.Lock()  # a check must not take a deleted blob for a missing one
        self._store.scrub_backup = self.scrub

    async def run(self) -> NoReturn:
        await self._authority.wait_for_policy()
        async with open_tasks() as nursery:
            nursery.start_soon(self._keep_sending_snapshots)
            nursery.start_soon(self._keep_checking)
            nursery.start_soon(self._watch_lag)
            nursery.start_soon(self._announcer.run)
            while True:
                await trio.sleep(ROUND_SECONDS if self.is_complete() else ROUND_SECONDS / 10)
                self._choose_targets(nursery)
                if not self._replicas.state.grants.is_behind:
                    self._store.warnings.pop("later backup", None)

    async def finish(self) -> None:
        """Once `run` has ended, sends what the targets lack. The database may have failed."""

        async def catch_up(target: BackupTarget) -> None:
            with target.scope, contextlib.suppress(SectorError):
                while target.head and await self._send_log(target, target.head):
                    pass

        targets = list(self._targets.values())
        for target in targets:
            target.scope = trio.CancelScope()
        with trio.move_on_after(FINISH_SECONDS, shield=True), contextlib.suppress(OSError):
            if targets and not self.holders():
                await self._send_snapshot(targets)
            async with open_tasks() as nursery:
                for target in targets:
                    nursery.start_soon(catch_up, target)

    async def scrub(self) -> tuple[list[str], list[str]]:
        """Verifies every blob, and waits until the bad ones are replaced."""
        with trio.move_on_after(RETRY_SECONDS):
            await _until(self.is_complete)
        faulty = await self._check_targets(read=True)
        with trio.move_on_after(REPLACE_SECONDS):
            await _until(lambda: not any(target.is_faulty for target in _still_chosen(faulty)))
        await self._announcer.announce()
        notes = [f"verified the metadata's backup on {counted(len(self.holders()), 'slave')}"]
        for target in faulty:
            fate = "is yet to be replaced" if target.is_faulty else "was replaced"
            notes.append(f"the backup on {target.slave.name} was damaged, and {fate}")
        is_sound = any(target.head and not target.is_faulty for target in self._targets.values())
        if is_sound or not self._replicas.live_slaves():
            return notes, []
        return notes, ["no slave holds a sound backup of the metadata: see the master's log"]

    def holders(self) -> set[SlaveInfo]:
        return {slave for slave, target in self._targets.items() if target.head}

    def is_complete(self) -> bool:
        return 0 < len(self.holders()) == len(self._targets)

    def is_spare(self, slave: SlaveInfo) -> bool:
        is_wanted = slave in self._targets or slave in self._retry_at
        return len(self.holders()) >= TARGET_COUNT and not is_wanted

    async def _watch_lag(self) -> NoReturn:
        store = self._store
        while True:
            due = store.committed
            await trio.sleep(LATE_SECONDS)
            if store.backup_position < due:
                log.warning("the metadata's backup is behind: deletions wait for it")
                store.backup_is_late = True
                while store.backup_position < due:
                    due = store.committed
                    await trio.sleep(LATE_SECONDS)
                store.backup_is_late = False
                log.info("the metadata's backup has caught up")

    async def _keep_checking(self) -> NoReturn:
        turn = 0
        while True:
            await trio.sleep(LIST_SECONDS)
            await self._check_targets(read=turn % LISTS_PER_SCRUB == 0)
            turn += 1

    async def _check_targets(self, *, read: bool) -> list[BackupTarget]:
        """Returns the faulty ones."""

        async def check(target: BackupTarget, head: CommitId) -> None:
            with self._dropping_on_failure(target):
                if fault := await slave_blobs.find_fault(
                    target.blobs, target.snapshots, head, read=read
                ):
                    log.warning("replacing the backup on %s: %s", target.slave.name, fault)
                    target.is_faulty = target.wants_snapshot = True

        async with self._replacing, open_tasks() as nursery:
            for target in self._targets.values():
                if target.head:
                    nursery.start_soon(check, target, target.head)
        return [target for target in self._targets.values() if target.is_faulty]

    def _choose_targets(self, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        self._retry_at = {slave: until for slave, until in self._retry_at.items() if until > now}
        live = self._replicas.live_slaves()
        self._full.intersection_update(live)
        self._store.backup_lacks_room = 0 < len(self._full) == len(live)
        chosen = [slave for slave in live if slave not in self._retry_at][:TARGET_COUNT]
        for slave in chosen:
            if slave not in self._targets:
                self._targets[slave] = BackupTarget(slave, self._blobs_of(slave))
                nursery.start_soon(self._ship_to, self._targets[slave])
        # One that is no longer chosen goes on until those that are can stand in for it.
        if all(self._targets[slave].head for slave in chosen):
            for slave in self._targets.keys() - chosen:
                self._drop(self._targets[slave])

    async def _ship_to(self, target: BackupTarget) -> None:
        with target.scope, self._dropping_on_failure(target):
            await self._find_head(target)
            while True:
                if target.head and not self._journal.has(target.head):
                    target.head, target.wants_snapshot = None, True
                self._update_positions()
                if not (target.head and await self._send_log(target, target.head)):
                    await trio.sleep(ROUND_SECONDS if target.head else ROUND_SECONDS / 10)

    async def _find_head(self, target: BackupTarget) -> None:
        series = self._journal.series.id
        items = await slave_blobs.items_on(target.blobs, series)
        # The parts of sendings that failed would otherwise pile up, as on a slave that is full.
        whole = set(items)
        await slave_blobs.delete_items(target.blobs, series, lambda item: item not in whole)
        links = format.chain(items)
        if links and self._journal.contradicts(links[-1].last):
            self._store.warnings["later backup"] = warning = (
                "the slaves' backup has changes that the database lacks. To get them back, stop "
                "the master, and give `sector restore` a new --database and "
                f"--backup {self._journal.series.id}"
            )
            log.warning("%s", warning)
            self._replicas.state.grants.fall_behind(target.slave.name)
            self._journal.branch()
            self._store.backup_position = 0
            for other in list(self._targets.values()):
                self._drop(other)
        elif links:
            target.head, target.logs = links[-1].last, len(links) - 1
            target.snapshots = sorted(item for item in items if not item.first)
        else:
            target.wants_snapshot = True

    async def _send_log(self, target: BackupTarget, head: CommitId) -> bool:
        """Whether there is more to send at once."""
        commits = self._journal.after(head)
        if len(commits) == 1:
            if head.position < self._store.committed:  # the journal is damaged there
                target.head, target.wants_snapshot = None, True
            return False
        content = msgspec.msgpack.encode(commits)
        last = CommitId(*commits[-1][:2])
        await self._send([target], head.position + 1, last, BytesIO(content), len(content))
        target.head = last
        target.logs += 1
        target.log_bytes += max(len(content), BLOB_BYTES)
        self._update_positions()
        target.wants_snapshot |= self._has_long_logs(target)
        return len(content) >= PART_BYTES

    def _has_long_logs(self, target: BackupTarget) -> bool:
        worth = max(LEAST_LOG_BYTES, self._snapshot_bytes)
        return target.logs > MOST_LOGS or target.log_bytes > worth

    def _update_positions(self) -> None:
        heads = [target.head.position for target in self._targets.values() if target.head]
        if heads:
            self._store.backup_position = min(heads)
        if heads and len(heads) == len(self._targets):
            self._journal.needed_from = min(heads)

    async def _keep_sending_snapshots(self) -> NoReturn:
        while True:
            await trio.sleep(ROUND_SECONDS / 2)
            try:
                async with self._replacing:
                    if targets := [one for one in self._targets.values() if one.wants_snapshot]:
                        await self._send_snapshot(targets)
                self._store.warnings.pop("snapshot", None)
            except StoreFailed:
                raise
            except OSError as error:
                complaint = f"the backup gets no new snapshot, as making one fails: {error}"
                if error.errno == errno.EBADMSG:
                    await self._store.verify()
                    complaint += ". If `sector fsck` finds faults too, run `sector restore`"
                self._store.warnings["snapshot"] = complaint
                log.error("%s", complaint)
                await trio.sleep(RETRY_SECONDS)

    async def _send_snapshot(self, targets: list[BackupTarget]) -> None:
        await self._store.synced()
        covered = {target: (target.logs, target.log_bytes) for target in targets}
        sound = {target for target in targets if target.head and not target.is_faulty}
        async with self._snapshots.open() as commit_id:
            await self._store.synced()  # the copy may hold a commit that was still being synced
            self._snapshot_bytes = self._snapshots.path.stat().st_size
            with self._snapshots.path.open("rb") as file:
                item = await self._send(targets, 0, commit_id, file, self._snapshot_bytes)
        for target in _still_chosen(targets):
            target.head = target.head or commit_id
            target.snapshots = [*(target.snapshots[-1:] if target in sound else ()), item]
            target.logs -= covered[target][0]
            target.log_bytes -= covered[target][1]
            target.wants_snapshot = self._has_long_logs(target)
        await self._store.synced()  # a master that was deposed deletes nothing
        for target in _still_chosen(targets):
            with self._dropping_on_failure(target):
                is_outdated = functools.partial(format.is_outdated, kept=target.snapshots)
                await slave_blobs.delete_items(target.blobs, item.series, is_outdated)
                target.is_faulty = False

    async def _send(
        self, targets: list[BackupTarget], first: int, last: CommitId, content: BinaryIO, size: int
    ) -> Item:
        async def put(target: BackupTarget, name: str, blob: bytes) -> None:
            with self._dropping_on_failure(target):
                await target.blobs.put(name, blob)
                self._full.discard(target.slave)

        async def put_everywhere(name: str, content: object) -> None:
            blob = await trio.to_thread.run_sync(format.wrap, self._public_key(), name, content)
            async with open_tasks() as nursery:
                for target in _still_chosen(targets):
                    nursery.start_soon(put, target, name, blob)

        series, began = self._journal.series, time.time()
        parts = (size - 1) // PART_BYTES
        item = Item(series.id, first, last, f"{os.urandom(4).hex()}x{parts}")
        for number in range(parts):
            await put_everywhere(item.part_name(number), content.read(PART_BYTES))
        manifest = Manifest(series, began, self._tree.count, parts)
        await put_everywhere(item.name, Head(manifest, content.read()))
        await trio.lowlevel.checkpoint()  # a target's own task ends here if it has failed
        return item

    @contextlib.contextmanager
    def _dropping_on_failure(self, target: BackupTarget) -> Iterator[None]:
        try:
            yield
        except StoreFailed:
            raise
        except SectorError as error:
            log.warning("%s cannot keep the metadata's backup: %s", target.slave.name, error)
            if error.errno == errno.ENOSPC:
                self._full.add(target.slave)
            self._retry_at[target.slave] = trio.current_time() + RETRY_SECONDS
            self._drop(target)

    def _drop(self, target: BackupTarget) -> None:
        target.scope.cancel()
        if self._targets.get(target.slave) is target:
            del self._targets[target.slave]

    def _public_key(self) -> bytes:
        return self._authority.policy.recovery_public_key


def _still_chosen(targets: list[BackupTarget]) -> list[BackupTarget]:
    return [target for target in targets if not target.scope.cancel_called]


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await trio.sleep(ROUND_SECONDS / 10)
