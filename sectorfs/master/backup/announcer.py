"""Tells every slave about the backup, whether or not it is a target.

Each gets the list of all slaves, and a notice of how far the backup has come. So a restore can
start from any slave, and can tell if what it finds is outdated.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol

import trio

from sectorfs.base.addresses import join_address
from sectorfs.dataplane.blobs import Blobs
from sectorfs.errors import SectorError
from sectorfs.master.backup import format, slave_blobs
from sectorfs.master.backup.journal import BackupJournal
from sectorfs.master.backup.salvage import SLAVES_QUERY, SlaveList
from sectorfs.master.meta.store.database import Sqlite, StoreFailed
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.protocol.extents import SlaveInfo

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
AGAIN_SECONDS = 60.0


class BackupTargets(Protocol):
    """What the announcer needs to know of `shipping.Backup`."""

    def holders(self) -> set[SlaveInfo]:
        """The slaves that hold a current backup."""

    def is_complete(self) -> bool:
        """Whether all that should hold one do."""

    def is_spare(self, slave: SlaveInfo) -> bool:
        """Whether enough others hold one, and this slave is not chosen to."""


class Announcer:
    """Keeps each slave's list and notice current, and deletes the blobs that it no longer needs."""

    def __init__(
        self,
        journal: BackupJournal,
        authority: Authority,
        replicas: Replicas,
        blobs_of: Callable[[SlaveInfo], Blobs],
        targets: BackupTargets,
    ) -> None:
        self._journal = journal
        self._authority = authority
        self._replicas = replicas
        self._grants = replicas.state.grants
        self._blobs_of = blobs_of
        self._targets = targets
        self._was_behind = self._grants.is_behind
        self._announcing = trio.Lock()

    async def run(self) -> NoReturn:
        store = self._journal.store
        announced_to: tuple[object, ...] = ()
        due, told = 0.0, -1
        while True:
            await trio.sleep(ROUND_SECONDS)
            live = set(self._replicas.live_slaves())
            state = (live, self._targets.holders(), self._grants.is_behind)
            position = store.backup_position
            if state != announced_to or (position != told and trio.current_time() > due):
                announced_to, due = state, trio.current_time() + AGAIN_SECONDS
                told = position if await self.announce() else -1

    async def announce(self) -> bool:
        """Returns whether every live slave answered."""
        async with self._announcing:
            is_behind = self._grants.is_behind
            was_accepted, self._was_behind = self._was_behind and not is_behind, is_behind
            if was_accepted:  # by a purge, which deletes the data that the other backups name
                await self._for_each_slave(self._supersede_others)
            return await self._for_each_slave(self._announce_to)

    async def _for_each_slave(self, work: Callable[[SlaveInfo], Awaitable[None]]) -> bool:
        all_answered = True
        for slave in self._replicas.live_slaves():
            try:
                await work(slave)
            except StoreFailed:
                raise
            except SectorError as error:
                log.info("%s took no news of the metadata's backup: %s", slave.name, error)
                all_answered = False
        return all_answered

    async def _supersede_others(self, slave: SlaveInfo) -> None:
        found = await slave_blobs.series_on(self._blobs_of(slave))
        self._journal.supersede(found - {self._journal.series.id})

    async def _announce_to(self, slave: SlaveInfo) -> None:
        store, series, blobs = self._journal.store, self._journal.series, self._blobs_of(slave)
        await store.synced()  # a master that was deposed deletes nothing
        if self._targets.is_spare(slave):
            await slave_blobs.delete_items(
                blobs, series.id, lambda _: self._targets.is_spare(slave)
            )
        if self._targets.is_complete() and not self._grants.is_behind:
            await slave_blobs.delete_series(blobs, series.follows)
        addresses = [join_address(*row) for row in store.rows(SLAVES_QUERY)]
        if isinstance(store.database, Sqlite):
            SlaveList(store.database.path).write(addresses)
        news = {
            format.notice_name(series.id): format.BackupNotice(series, store.backup_position),
            format.DIRECTORY_NAME: addresses,
        }
        key = self._authority.policy.recovery_public_key
        for name, content in news.items():
            await blobs.put(name, format.wrap(key, name, content))
