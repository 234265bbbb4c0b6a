"""Keeping a few slaves' copies of the metadata current.

Each keeper gets the log in its own task, so a slow one holds up no other. Extents are deleted only
once every keeper that has a backup has the commit that released them.
"""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import msgspec
import trio

from sectorfs.client.blobs import Blobs
from sectorfs.errors import SectorError
from sectorfs.master.backup import format
from sectorfs.master.backup.format import PART_BYTES, Head, Item, Manifest, Stamp
from sectorfs.master.backup.journal import Journal
from sectorfs.master.store.database import StoreFailed
from sectorfs.master.term import Term
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.wire.control import join_address
from sectorfs.wire.tasks import open_tasks

log = logging.getLogger(__name__)

KEEPERS = 3
ROUND_SECONDS = 0.5
REST_SECONDS = 5.0  # for a slave that failed
LATE_SECONDS = 5.0
DIRECTORY_SECONDS = 60.0
MOST_LOGS = 2048  # after a snapshot; they bound the time that a restore takes
LEAST_LOG_BYTES = 64 << 20  # that are worth a snapshot, however small the database


@dataclass(eq=False)
class Keeper:
    slave: SlaveInfo
    blobs: Blobs
    head: Stamp | None = None  # the last commit that it could restore
    wants_snapshot: bool = False
    logs: int = 0
    log_bytes: int = 0
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Backup:
    def __init__(
        self, journal: Journal, database: Path, term: Term, blobs_of: Callable[[SlaveInfo], Blobs]
    ) -> None:
        self._journal = journal
        self._database = database
        self._term = term
        self._blobs_of = blobs_of
        self._keepers: dict[SlaveInfo, Keeper] = {}
        self._resting: dict[SlaveInfo, float] = {}

    async def run(self) -> NoReturn:
        await self._term.authority.wait_for_policy()
        async with open_tasks() as nursery:
            nursery.start_soon(self._keep_sending_snapshots)
            nursery.start_soon(self._keep_visiting)
            nursery.start_soon(self._keep_watch)
            while True:
                await trio.sleep(ROUND_SECONDS)
                self._choose_keepers(nursery)

    async def _keep_watch(self) -> NoReturn:
        store = self._journal.store
        while True:
            due = store.committed
            await trio.sleep(LATE_SECONDS)
            if store.backed_up < due:
                log.warning("the metadata's backup is behind: deletions wait for it")
                store.backup_is_late = True
                while store.backed_up < due:
                    due = store.committed
                    await trio.sleep(LATE_SECONDS)
                store.backup_is_late = False
                log.info("the metadata's backup has caught up")

    def _choose_keepers(self, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        self._resting = {slave: until for slave, until in self._resting.items() if until > now}
        chosen = [s for s in self._term.replicas.live_slaves() if s not in self._resting][:KEEPERS]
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
        items = format.whole_items(await keeper.blobs.names())
        links = format.chain(item for item in items if item.series == self._journal.series.id)
        if links and self._journal.contradicts(links[-1].last):
            log.warning("%s has a later backup than this database; it is kept", keeper.slave.name)
            self._journal.branch()
            for other in list(self._keepers.values()):
                self._dismiss(other)
        elif links:
            keeper.head, keeper.logs = links[-1].last, len(links) - 1
        else:
            keeper.wants_snapshot = True

    async def _send_log(self, keeper: Keeper, head: Stamp) -> bool:
        """Whether there is more to send at once."""
        commits = self._journal.after(head)
        if len(commits) == 1:
            return False
        item = self._new_item(head.position + 1, Stamp(*commits[-1][:2]))
        content = msgspec.msgpack.encode(commits)
        starts = range(0, len(content), PART_BYTES)
        await self._send([keeper], item, (content[at : at + PART_BYTES] for at in starts))
        keeper.head = item.last
        keeper.logs += 1
        keeper.log_bytes += len(content)
        self._account()
        keeper.wants_snapshot |= self._has_long_logs(keeper)
        return len(content) >= PART_BYTES

    def _has_long_logs(self, keeper: Keeper) -> bool:
        worth = max(LEAST_LOG_BYTES, self._database.stat().st_size)
        return keeper.logs > MOST_LOGS or keeper.log_bytes > worth

    def _account(self) -> None:
        heads = [keeper.head.position for keeper in self._keepers.values() if keeper.head]
        if heads:
            self._term.store.backup_position = min(heads)
        if heads and len(heads) == len(self._keepers):
            self._journal.needed_from = min(heads)

    async def _keep_sending_snapshots(self) -> NoReturn:
        while True:
            await trio.sleep(ROUND_SECONDS / 2)
            if keepers := [keeper for keeper in self._keepers.values() if keeper.wants_snapshot]:
                try:
                    await self._send_snapshot(keepers)
                except StoreFailed:
                    raise
                except (OSError, sqlite3.Error) as error:
                    log.error("cannot make a snapshot beside %s: %s", self._database, error)
                    await trio.sleep(REST_SECONDS)

    async def _send_snapshot(self, keepers: list[Keeper]) -> None:
        await self._term.store.synced()
        covered = {keeper: (keeper.logs, keeper.log_bytes) for keeper in keepers}
        async with _open_snapshot(self._database) as (stamp, parts):
            item = self._new_item(0, stamp)
            await self._send(keepers, item, parts)
        for keeper in _still_chosen(keepers):
            keeper.head = keeper.head or stamp
            keeper.logs -= covered[keeper][0]
            keeper.log_bytes -= covered[keeper][1]
            keeper.wants_snapshot = self._has_long_logs(keeper)
        for keeper in _still_chosen(keepers):
            with self._resting_on_failure(keeper):
                await self._delete(keeper.blobs, lambda old: _is_outdated(old, by=item))

    async def _send(self, keepers: list[Keeper], item: Item, parts: Iterator[bytes]) -> None:
        async def put(keeper: Keeper, name: str, blob: bytes) -> None:
            with self._resting_on_failure(keeper):
                await keeper.blobs.put(name, blob)

        async def put_everywhere(name: str, content: object) -> None:
            blob = await trio.to_thread.run_sync(format.wrap, self._public_key(), name, content)
            async with open_tasks() as nursery:
                for keeper in _still_chosen(keepers):
                    nursery.start_soon(put, keeper, name, blob)

        series, began = self._journal.series, time.time()
        count, tail = 0, next(parts)
        for part in parts:
            await put_everywhere(item.part_name(count), tail)
            count, tail = count + 1, part
        manifest = Manifest(series, began, self._term.tree.count, count)
        await put_everywhere(item.name, Head(manifest, tail))
        await trio.lowlevel.checkpoint()  # a keeper's own task ends here if it has failed

    async def _keep_visiting(self) -> NoReturn:
        """Tells every slave where the others are, and clears those that are keepers no more."""
        visited: tuple[object, ...] = ()
        due = 0.0
        while True:
            await trio.sleep(2 * ROUND_SECONDS)
            live = self._term.replicas.live_slaves()
            current = {slave for slave, keeper in self._keepers.items() if keeper.head}
            if visited == (set(live), current) and trio.current_time() < due:
                continue
            visited, due = (set(live), current), float("inf")
            rows = self._term.store.rows("SELECT host, port FROM slaves WHERE forgotten = 0")
            addresses = [join_address(*row) for row in rows]
            blob = format.wrap(self._public_key(), format.DIRECTORY_NAME, addresses)
            for slave in live:
                try:
                    await self._visit(slave, blob)
                except SectorError as error:
                    log.info("%s did not take the list of slaves: %s", slave.name, error)
                    due = trio.current_time() + DIRECTORY_SECONDS

    async def _visit(self, slave: SlaveInfo, directory: bytes) -> None:
        def is_spare(item: Item) -> bool:
            enough = sum(bool(keeper.head) for keeper in self._keepers.values()) >= KEEPERS
            return enough and slave not in self._keepers and slave not in self._resting

        blobs = self._blobs_of(slave)
        await blobs.put(format.DIRECTORY_NAME, directory)
        if slave not in self._keepers:
            await self._delete(blobs, is_spare)

    async def _delete(self, blobs: Blobs, is_unwanted: Callable[[Item], bool]) -> None:
        items = {name: format.item_of(name) for name in await blobs.names()}
        ours = {
            n: item for n, item in items.items() if item and item.series == self._journal.series.id
        }
        # In this order a head goes before its parts, so what looks whole is whole.
        await blobs.delete(sorted(name for name, item in ours.items() if is_unwanted(item)))

    @contextlib.contextmanager
    def _resting_on_failure(self, keeper: Keeper) -> Iterator[None]:
        try:
            yield
        except StoreFailed:
            raise
        except SectorError as error:
            log.warning("%s cannot keep the metadata's backup: %s", keeper.slave.name, error)
            self._resting[keeper.slave] = trio.current_time() + REST_SECONDS
            self._dismiss(keeper)

    def _dismiss(self, keeper: Keeper) -> None:
        keeper.scope.cancel()
        if self._keepers.get(keeper.slave) is keeper:
            del self._keepers[keeper.slave]

    def _new_item(self, first: int, last: Stamp) -> Item:
        return Item(self._journal.series.id, first, last, os.urandom(4).hex())

    def _public_key(self) -> bytes:
        return self._term.authority.policy.recovery_public_key


def _still_chosen(keepers: list[Keeper]) -> list[Keeper]:
    return [keeper for keeper in keepers if not keeper.scope.cancel_called]


def _is_outdated(item: Item, by: Item) -> bool:
    return item != by and (not item.first or item.last.position <= by.last.position)


@contextlib.asynccontextmanager
async def _open_snapshot(database: Path) -> AsyncIterator[tuple[Stamp, Iterator[bytes]]]:
    """A copy of the database as of one commit, made in a thread while the master goes on."""

    def copy() -> Stamp:
        path.touch(0o600)
        with (
            contextlib.closing(sqlite3.connect(database)) as source,
            contextlib.closing(sqlite3.connect(path, isolation_level=None)) as target,
        ):
            target.execute("PRAGMA synchronous = OFF")
            source.backup(target)
            sql = "SELECT position, term FROM backup_log ORDER BY position DESC LIMIT 1"
            return Stamp(*target.execute(sql).fetchone())

    path = database.with_name(f"{database.name}.snapshot")
    try:
        path.unlink(missing_ok=True)
        stamp = await trio.to_thread.run_sync(copy)
        with path.open("rb") as file:
            yield stamp, iter(lambda: file.read(PART_BYTES), b"")
    finally:
        path.unlink(missing_ok=True)
