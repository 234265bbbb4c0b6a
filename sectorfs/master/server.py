"""A master's life: it stands by until it holds the store, and serves until the store fails.

A master with a damaged database stays up, tells callers so, and waits for a restore.
"""

import errno
import logging
from collections.abc import Awaitable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, cast

import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import read_identity
from sectorfs.auth.renewal import keep_renewed
from sectorfs.base import metrics
from sectorfs.base.addresses import listen
from sectorfs.base.metrics import Metric
from sectorfs.base.service import notify, notify_blocked, notify_ready
from sectorfs.base.tasks import open_background
from sectorfs.dataplane.blobs import Blobs
from sectorfs.dataplane.extents import open_extent_io
from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.announcement import database_id, keep_announcing
from sectorfs.master.backup.journal import BackupJournal
from sectorfs.master.backup.shipping import Backup
from sectorfs.master.backup.snapshots import DatabaseSnapshots
from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.store.damage import (
    DamageReport,
    is_large,
    keep_verifying,
    verify,
    wait_for_replacement,
)
from sectorfs.master.meta.store.database import (
    Database,
    DatabaseDamaged,
    Sqlite,
    StoreFailed,
    open_or_create,
)
from sectorfs.master.meta.store.move import check_not_moved
from sectorfs.master.meta.store.replication import StandbyMonitor
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.store.urls import connect_postgres, is_postgres
from sectorfs.master.metrics import of_term, serving
from sectorfs.master.recovery_advice import recovery_advice
from sectorfs.master.revocation import stop_when_revoked
from sectorfs.master.roster import RosterService
from sectorfs.master.term import Term
from sectorfs.protocol.addresses import WatchAddresses
from sectorfs.protocol.cluster import ForgetStandbys
from sectorfs.protocol.security import Event
from sectorfs.protocol.services import GetRoster
from sectorfs.wire.control import serve
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import Credentials, require_role

if TYPE_CHECKING:
    from sectorfs.master.meta.store.postgres import Postgres

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


async def run_master(config: MasterConfig, config_file: Path) -> None:
    master = Master(config, config_file, await listen(config.listen))
    async with open_background() as nursery:
        await nursery.start(stop_when_revoked, master.credentials, master.addresses)
        nursery.start_soon(keep_renewed, master.credentials, master.addresses)
        with metrics.reporting(master.metrics):
            await master.run()


class Master:
    """The master's process. It alternates between standing by and serving a `Term`."""

    def __init__(
        self, config: MasterConfig, config_file: Path, listener: trio.SocketListener
    ) -> None:
        self.credentials = Credentials(config.credentials)
        self.addresses = AddressBook(config.credentials, security=config.security)
        self._config = config
        self._listener = listener
        self._cluster = read_identity(config.credentials).cluster
        self._recovery_advice = recovery_advice(config, config_file)
        self._idle_reason = "it is starting"
        self._is_blocked = False  # by damage, so that callers need not wait for it
        self._is_standby = trio.Event()  # it has found another master holding its database

    async def metrics(self) -> list[Metric]:
        return serving(not self._idle_reason)

    async def run(self) -> NoReturn:
        failure: StoreFailed | None = None
        while True:
            async with open_background() as nursery:
                nursery.start_soon(self._refuse_all)
                nursery.start_soon(self._announce_standby)
                database = await self._stand_by(failure)
            with closing(database):
                try:
                    await self._serve(Store(database))
                except StoreFailed as error:
                    self._report(failure := error)

    async def _stand_by(self, failure: StoreFailed | None) -> Database:
        """Waits until this master holds a sound database."""
        if failure:
            await trio.sleep(4 * RETRY_SECONDS)  # a standby gets its chance first
        if not is_postgres(self._config.database):
            return await self._open_sqlite(Path(self._config.database), failure)
        if isinstance(failure, DatabaseDamaged):
            await self._stay_blocked(trio.sleep_forever())
        return await self._lock_postgres()

    async def _open_sqlite(self, path: Path, failure: StoreFailed | None) -> Database:
        report = DamageReport(path)
        while True:
            try:
                with ExitStack() as on_failure:
                    database = on_failure.enter_context(closing(open_or_create(path)))
                    if (
                        isinstance(failure, DatabaseDamaged)
                        or report.read()
                        or not is_large(database)
                    ):
                        await verify(path)
                    report.clear()
                    on_failure.pop_all()
                    return database
            except StoreFailed as error:
                self._report(failure := error)
            if isinstance(failure, DatabaseDamaged):
                await self._stay_blocked(wait_for_replacement(path))
            else:
                await trio.sleep(4 * RETRY_SECONDS)

    async def _stay_blocked(self, until: Awaitable[None]) -> None:
        notify_blocked(self._idle_reason)
        self._is_blocked = True
        await until
        notify("ERRNO=0\nSTATUS=")
        self._is_blocked, self._idle_reason = False, "it is starting"

    def _report(self, failure: StoreFailed) -> None:
        if not isinstance(failure, DatabaseDamaged):
            self._set_idle_reason(str(failure))
            return
        self._set_idle_reason(f"{failure}. {self._recovery_advice}")
        if not is_postgres(self._config.database):
            DamageReport(Path(self._config.database)).write(self._idle_reason)

    async def _lock_postgres(self) -> Database:
        while True:
            try:
                database = await trio.to_thread.run_sync(connect_postgres, self._config.database)
                try:
                    while not await trio.to_thread.run_sync(
                        partial(database.try_lock, depose=True)
                    ):
                        if self._set_idle_reason(
                            await trio.to_thread.run_sync(database.why_locked)
                        ):
                            notify_ready()
                        self._is_standby.set()
                        await trio.sleep(RETRY_SECONDS)
                except BaseException:
                    database.close()
                    raise
                log.info("taking over")
                return database
            except StoreFailed as failure:
                self._set_idle_reason(str(failure))
            await trio.sleep(RETRY_SECONDS)

    async def _announce_standby(self) -> None:
        await self._is_standby.wait()
        await self._announce()

    async def _announce(self, database: str = "") -> None:
        await keep_announcing(self.credentials, self.addresses, self._listener, database)

    async def _refuse_all(self) -> None:
        async def refuse(connection: Connection) -> None:
            why = f"the master at {self._config.listen} is not serving: {self._idle_reason}"
            raise SectorError(errno.EIO, why) if self._is_blocked else Unreachable(why)

        await serve(self._share_listener(), self.credentials, Routes(), handle=refuse)

    async def _serve(self, store: Store) -> None:
        self._check_cluster(store)
        async with open_extent_io(self.credentials) as io:
            backup = None
            try:
                async with open_background() as nursery:
                    term, snapshots = self._begin_term(store, nursery)
                    backup = Backup(
                        BackupJournal(store),
                        snapshots,
                        term.tree,
                        term.authority,
                        term.replicas,
                        lambda at: Blobs(io, at.host, at.port),
                    )
                    nursery.start_soon(backup.run)
                    nursery.start_soon(term.authority.run, self.credentials, self.addresses)
                    nursery.start_soon(self._announce, database_id(store))
                    nursery.start_soon(self._notify_when_ready, term)
                    nursery.start_soon(keep_verifying, store.database)
                    name = read_identity(self._config.credentials).name
                    roster = RosterService(term.authority, name, self._config.listen)
                    term.routes.add(GetRoster, roster.answer)
                    with metrics.reporting(lambda: of_term(term, roster)):
                        listener = self._share_listener()
                        await serve(
                            listener, self.credentials, term.routes, handle=term.handle_connection
                        )
            finally:
                if backup:
                    await backup.finish()

    def _begin_term(self, store: Store, nursery: trio.Nursery) -> tuple[Term, DatabaseSnapshots]:
        config, replication = self._config, None
        if isinstance(store.database, Sqlite):
            snapshots = DatabaseSnapshots.of_sqlite(store.database.path)
        else:
            database = cast("Postgres", store.database)
            # The credentials' folder is the only private one that such a master has.
            snapshots = DatabaseSnapshots.of_postgres(database, config.credentials)
            replication = StandbyMonitor(store, database, config.accept_asynchronous_standbys)
            nursery.start_soon(replication.run)
        term = Term(store, config, nursery)

        async def forget_standbys(_: ForgetStandbys, connection: Connection) -> list[str]:
            require_role(connection.peer, Role.ADMIN)
            names = replication.forget_absent() if replication else []
            term.authority.audit(Event.CHANGE, connection.peer, f"forgot the standbys {names}")
            await store.synced()
            return names

        term.routes.add(ForgetStandbys, forget_standbys)
        term.routes.add(WatchAddresses, self.addresses.watch)
        return term, snapshots

    async def _notify_when_ready(self, term: Term) -> None:
        await term.authority.wait_for_policy()
        await term.store.synced()
        self._idle_reason = ""
        notify_ready()

    def _set_idle_reason(self, why: str) -> bool:
        """Records why the master is not serving, and returns whether that reason is new."""
        if is_new := why != self._idle_reason:
            log.warning("not serving: %s", why)
        self._idle_reason = why
        return is_new

    def _share_listener(self) -> trio.SocketListener:
        """A copy of the listener, because `serve` closes it and the port must stay open."""
        return trio.SocketListener(self._listener.socket.dup())

    def _check_cluster(self, store: Store) -> None:
        check_not_moved(store)
        stored = store.setting("cluster")
        if stored is None:
            store.set_setting("cluster", self._cluster.encode())
        elif stored.decode() != self._cluster:
            raise SectorError(
                errno.EINVAL,
                f"the database is of the cluster {stored.decode()}, and this master of "
                f"{self._cluster}: give it its own database",
            )
