"""Keeping a few slaves' copies of the metadata current.

Each keeper gets the log in its own task, so a slow one holds up no other. Extents are deleted only
once every keeper that has a backup has the commit that released them. A keeper holds two
snapshots, and the logs since the older one.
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
from sectorfs.master.backup import format, shelves
from sectorfs.master.backup.format import PART_BYTES, Head, Item, Manifest, Stamp
from sectorfs.master.backup.journal import Journal
from sectorfs.master.backup.snapshots import Snapshots
from sectorfs.master.backup.visits import Visits
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.term import Term
from sectorfs.protocol.extents import SlaveInfo

log = logging.getLogger(__name__)

KEEPERS = 3
ROUND_SECONDS = 0.5
REST_SECONDS = 5.0  # for a slave that failed
LATE_SECONDS = 5.0
FINISH_SECONDS = 3.0
LIST_SECONDS = 60.0  # between looks for missing blobs
LISTS_PER_SCRUB = 360
MEND_SECONDS = 60.0  # that a scrub waits for a bad copy to be replaced
MOST_LOGS = 2048  # after a snapshot; they bound the time that a restore takes
LEAST_LOG_BYTES = 8 << 20  # that are worth a snapshot, however small the database
BLOB_BYTES = 4096  # what the smallest log takes on a disk


@dataclass(eq=False)
class Keeper:
    slave: SlaveInfo
    blobs: Blobs
    head: Stamp | None = None  # the last commit that it could restore
    snapshots: list[Item] = field(default_factory=list)
    wants_snapshot: bool = False
    is_faulty: bool = False  # a blob is bad or missing, so the next snapshot replaces them all
    logs: int = 0
    log_bytes: int = 0
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Backup:
    def __init__(
        self,
        journal: Journal,
        snapshots: Snapshots,
        term: Term,
        blobs_of: Callable[[SlaveInfo], Blobs],
    ) -> None:
        self._journal = journal
        self._store = journal.store
        self._snapshots = snapshots
        self._term = term
        self._blobs_of = blobs_of
        self._visits = Visits(journal, term, blobs_of, self)
        self._keepers: dict[SlaveInfo, Keeper] = {}
        self._resting: dict[SlaveInfo, float] = {}
        self._full: set[SlaveInfo] = set()  # those that had no room for their latest blob
        self._snapshot_bytes = self._store.database.size()
        self._replacing = trio.Lock()  # a check must not take a deleted blob for a missing one
        self._store.scrub_backup = self.scrub

    async def run(self) -> NoReturn:
        await self._term.authority.wait_for_policy()
        async with open_tasks() as nursery:
            nursery.start_soon(self._keep_sending_snapshots)
            nursery.start_soon(self._keep_checking)
            nursery.start_soon(self._keep_watch)
            nursery.start_soon(self._visits.run)
            while True:
                await trio.sleep(ROUND_SECONDS if self.is_complete() else ROUND_SECONDS / 10)
                self._choose_keepers(nursery)
                if not self._term.replicas.core.grants.is_behind:
                    self._store.warnings.pop("later backup", None)

    async def finish(self) -> None:
        """Once `run` has ended, sends what the keepers lack. The database may have failed."""

        async def catch_up(keeper: Keeper) -> None:
            with keeper.scope, contextlib.suppress(SectorError):
                while keeper.head and await self._send_log(keeper, keeper.head):
                    pass

        keepers = list(self._keepers.values())
        for keeper in keepers:
            keeper.scope = trio.CancelScope()
        with trio.move_on_after(FINISH_SECONDS, shield=True), contextlib.suppress(OSError):
            if keepers and not self.holders():
                await self._send_snapshot(keepers)
            async with open_tasks() as nursery:
                for keeper in keepers:
                    nursery.start_soon(catch_up, keeper)

    async def scrub(self) -> tuple[list[str], list[str]]:
        """Verifies every blob, and waits until the bad ones are replaced."""
        with trio.move_on_after(REST_SECONDS):
            await _until(self.is_complete)
        faulty = await self._check_keepers(read=True)
        with trio.move_on_after(MEND_SECONDS):
            await _until(lambda: not any(keeper.is_faulty for keeper in _still_chosen(faulty)))
        await self._visits.visit_all()
        notes = [f"verified the metadata's backup on {counted(len(self.holders()), 'slave')}"]
        for keeper in faulty:
            fate = "is yet to be replaced" if keeper.is_faulty else "was replaced"
            notes.append(f"the backup on {keeper.slave.name} was damaged, and {fate}")
        is_sound = any(keeper.head and not keeper.is_faulty for keeper in self._keepers.values())
        if is_sound or not self._term.replicas.live_slaves():
            return notes, []
        return notes, ["no slave holds a sound backup of the metadata: see the master's log"]

    def holders(self) -> set[SlaveInfo]:
        return {slave for slave, keeper in self._keepers.items() if keeper.head}

    def is_complete(self) -> bool:
        return 0 < len(self.holders()) == len(self._keepers)

    def is_spare(self, slave: SlaveInfo) -> bool:
        is_wanted = slave in self._keepers or slave in self._resting
        return len(self.holders()) >= KEEPERS and not is_wanted

    async def _keep_watch(self) -> NoReturn:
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
            await self._check_keepers(read=turn % LISTS_PER_SCRUB == 0)
            turn += 1

    async def _check_keepers(self, *, read: bool) -> list[Keeper]:
        """Returns the faulty ones."""

        async def check(keeper: Keeper, head: Stamp) -> None:
            with self._resting_on_failure(keeper):
                if fault := await shelves.find_fault(
                    keeper.blobs, keeper.snapshots, head, read=read
                ):
                    log.warning("replacing the backup on %s: %s", keeper.slave.name, fault)
                    keeper.is_faulty = keeper.wants_snapshot = True

        async with self._replacing, open_tasks() as nursery:
            for keeper in self._keepers.values():
                if keeper.head:
                    nursery.start_soon(check, keeper, keeper.head)
        return [keeper for keeper in self._keepers.values() if keeper.is_faulty]

    def _choose_keepers(self, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        self._resting = {slave: until for slave, until in self._resting.items() if until > now}
        live = self._term.replicas.live_slaves()
        self._full.intersection_update(live)
        self._store.backup_lacks_room = 0 < len(self._full) == len(live)
        chosen = [slave for slave in live if slave not in self._resting][:KEEPERS]
        for slave in chosen:
            if slave not in self._keepers:
                self._keepers[slave] = Keeper(slave, self._blobs_of(slave))
                nursery.start_soon(self._feed, self._keepers[slave])
        # One that is no longer chosen goes on until those that are can stand in for it.
        if all(self._keepers[slave].head for slave in chosen):
            for slave in self._keepers.keys() - chosen:
                self._dismiss(self._keepers[slave])

    async def _feed(self, keeper: Keeper) -> None:
        with keeper.scope, self._resting_on_failure(keeper):
            await self._find_head(keeper)
            while True:
                if keeper.head and not self._journal.has(keeper.head):
                    keeper.head, keeper.wants_snapshot = None, True
                self._account()
                if not (keeper.head and await self._send_log(keeper, keeper.head)):
                    await trio.sleep(ROUND_SECONDS if keeper.head else ROUND_SECONDS / 10)

    async def _find_head(self, keeper: Keeper) -> None:
        series = self._journal.series.id
        items = await shelves.items_on(keeper.blobs, series)
        # The parts of sendings that failed would otherwise pile up, as on a slave that is full.
        whole = set(items)
        await shelves.delete_items(keeper.blobs, series, lambda item: item not in whole)
        links = format.chain(items)
        if links and self._journal.contradicts(links[-1].last):
            self._store.warnings["later backup"] = warning = (
                "the slaves' backup has changes that the database lacks. To get them back, stop "
                "the master, and give `sector restore` a new --database and "
                f"--backup {self._journal.series.id}"
            )
            log.warning("%s", warning)
            self._term.replicas.core.grants.fall_behind(keeper.slave.name)
            self._journal.branch()
            self._store.backup_position = 0
            for other in list(self._keepers.values()):
                self._dismiss(other)
        elif links:
            keeper.head, keeper.logs = links[-1].last, len(links) - 1
            keeper.snapshots = sorted(item for item in items if not item.first)
        else:
            keeper.wants_snapshot = True

    async def _send_log(self, keeper: Keeper, head: Stamp) -> bool:
        """Whether there is more to send at once."""
        commits = self._journal.after(head)
        if len(commits) == 1:
            if head.position < self._store.committed:  # the journal is damaged there
                keeper.head, keeper.wants_snapshot = None, True
            return False
        content = msgspec.msgpack.encode(commits)
        last = Stamp(*commits[-1][:2])
        await self._send([keeper], head.position + 1, last, BytesIO(content), len(content))
        keeper.head = last
        keeper.logs += 1
        keeper.log_bytes += max(len(content), BLOB_BYTES)
        self._account()
        keeper.wants_snapshot |= self._has_long_logs(keeper)
        return len(content) >= PART_BYTES

    def _has_long_logs(self, keeper: Keeper) -> bool:
        worth = max(LEAST_LOG_BYTES, self._snapshot_bytes)
        return keeper.logs > MOST_LOGS or keeper.log_bytes > worth

    def _account(self) -> None:
        heads = [keeper.head.position for keeper in self._keepers.values() if keeper.head]
        if heads:
            self._store.backup_position = min(heads)
        if heads and len(heads) == len(self._keepers):
            self._journal.needed_from = min(heads)

    async def _keep_sending_snapshots(self) -> NoReturn:
        while True:
            await trio.sleep(ROUND_SECONDS / 2)
            try:
                async with self._replacing:
                    if keepers := [one for one in self._keepers.values() if one.wants_snapshot]:
                        await self._send_snapshot(keepers)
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
                await trio.sleep(REST_SECONDS)

    async def _send_snapshot(self, keepers: list[Keeper]) -> None:
        await self._store.synced()
        covered = {keeper: (keeper.logs, keeper.log_bytes) for keeper in keepers}
        sound = {keeper for keeper in keepers if keeper.head and not keeper.is_faulty}
        async with self._snapshots.open() as stamp:
            self._snapshot_bytes = self._snapshots.path.stat().st_size
            with self._snapshots.path.open("rb") as file:
                item = await self._send(keepers, 0, stamp, file, self._snapshot_bytes)
        for keeper in _still_chosen(keepers):
            keeper.head = keeper.head or stamp
            keeper.snapshots = [*(keeper.snapshots[-1:] if keeper in sound else ()), item]
            keeper.logs -= covered[keeper][0]
            keeper.log_bytes -= covered[keeper][1]
            keeper.wants_snapshot = self._has_long_logs(keeper)
        await self._store.synced()  # a master that was deposed deletes nothing
        for keeper in _still_chosen(keepers):
            with self._resting_on_failure(keeper):
                is_outdated = functools.partial(format.is_outdated, kept=keeper.snapshots)
                await shelves.delete_items(keeper.blobs, item.series, is_outdated)
                keeper.is_faulty = False

    async def _send(
        self, keepers: list[Keeper], first: int, last: Stamp, content: BinaryIO, size: int
    ) -> Item:
        async def put(keeper: Keeper, name: str, blob: bytes) -> None:
            with self._resting_on_failure(keeper):
                await keeper.blobs.put(name, blob)
                self._full.discard(keeper.slave)

        async def put_everywhere(name: str, content: object) -> None:
            blob = await trio.to_thread.run_sync(format.wrap, self._public_key(), name, content)
            async with open_tasks() as nursery:
                for keeper in _still_chosen(keepers):
                    nursery.start_soon(put, keeper, name, blob)

        series, began = self._journal.series, time.time()
        parts = (size - 1) // PART_BYTES
        item = Item(series.id, first, last, f"{os.urandom(4).hex()}x{parts}")
        for number in range(parts):
            await put_everywhere(item.part_name(number), content.read(PART_BYTES))
        manifest = Manifest(series, began, self._term.tree.count, parts)
        await put_everywhere(item.name, Head(manifest, content.read()))
        await trio.lowlevel.checkpoint()  # a keeper's own task ends here if it has failed
        return item

    @contextlib.contextmanager
    def _resting_on_failure(self, keeper: Keeper) -> Iterator[None]:
        try:
            yield
        except StoreFailed:
            raise
        except SectorError as error:
            log.warning("%s cannot keep the metadata's backup: %s", keeper.slave.name, error)
            if error.errno == errno.ENOSPC:
                self._full.add(keeper.slave)
            self._resting[keeper.slave] = trio.current_time() + REST_SECONDS
            self._dismiss(keeper)

    def _dismiss(self, keeper: Keeper) -> None:
        keeper.scope.cancel()
        if self._keepers.get(keeper.slave) is keeper:
            del self._keepers[keeper.slave]

    def _public_key(self) -> bytes:
        return self._term.authority.policy.recovery_public_key


def _still_chosen(keepers: list[Keeper]) -> list[Keeper]:
    return [keeper for keeper in keepers if not keeper.scope.cancel_called]


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await trio.sleep(ROUND_SECONDS / 10)
