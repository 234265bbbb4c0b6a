"""A master's life: it stands by until it holds the store, and serves until the store fails."""

import errno
import logging
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import trio

from sectorfs import metrics
from sectorfs.client.blobs import Blobs
from sectorfs.client.extents import open_extent_io
from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.backup.journal import Journal
from sectorfs.master.backup.shipping import Backup
from sectorfs.master.config import MasterConfig
from sectorfs.master.metrics import of_term, serving
from sectorfs.master.store.database import Database, Sqlite, StoreFailed
from sectorfs.master.store.move import check_not_moved
from sectorfs.master.store.store import Store
from sectorfs.master.store.urls import connect_postgres, is_postgres
from sectorfs.master.term import Term
from sectorfs.metrics import Metric
from sectorfs.security.credentials import read_identity
from sectorfs.security.renewal import keep_renewed
from sectorfs.service import notify_ready
from sectorfs.wire.control import listen, serve
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tasks import open_background
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


async def run_master(config: MasterConfig) -> None:
    master = Master(config, await listen(config.listen))
    async with open_background() as nursery:
        nursery.start_soon(keep_renewed, master.credentials, config.security)
        with metrics.reporting(master.metrics):
            await master.run()


class Master:
    def __init__(self, config: MasterConfig, listener: trio.SocketListener) -> None:
        self.credentials = Credentials(config.credentials)
        self._config = config
        self._listener = listener
        self._cluster = read_identity(config.credentials).cluster
        self._why_idle = "it is starting"

    async def metrics(self) -> list[Metric]:
        return serving(not self._why_idle)

    async def run(self) -> NoReturn:
        while True:
            with closing(await self._stand_by()) as database:
                try:
                    await self._serve(Store(database))
                except StoreFailed as failure:
                    self._idle(str(failure))
            await trio.sleep(4 * RETRY_SECONDS)  # a standby gets its chance first

    async def _stand_by(self) -> Database:
        if not is_postgres(self._config.database):
            return Sqlite(Path(self._config.database))
        async with open_background() as nursery:
            nursery.start_soon(self._refuse_all)
            return await self._lock_postgres()

    async def _lock_postgres(self) -> Database:
        while True:
            try:
                database = await trio.to_thread.run_sync(connect_postgres, self._config.database)
                try:
                    while not database.try_lock(depose=True):
                        if self._idle("it is a standby"):
                            notify_ready()
                        await trio.sleep(RETRY_SECONDS)
                except BaseException:
                    database.close()
                    raise
                log.info("taking over")
                return database
            except StoreFailed as failure:
                self._idle(str(failure))
            await trio.sleep(RETRY_SECONDS)

    async def _refuse_all(self) -> None:
        async def refuse(connection: Connection) -> None:
            raise Unreachable(
                f"the master at {self._config.listen} is not serving: {self._why_idle}"
            )

        await serve(self._share_listener(), self.credentials, Routes(), attend=refuse)

    async def _serve(self, store: Store) -> None:
        self._check(store)
        async with open_extent_io(self.credentials) as io, open_background() as nursery:
            term = Term(store, self._config, nursery)
            nursery.start_soon(term.authority.run, self.credentials, self._config.security)
            nursery.start_soon(self._tell_when_ready, term)
            if isinstance(store.database, Sqlite):
                backup = Backup(
                    Journal(store),
                    store.database.path,
                    term,
                    lambda slave: Blobs(io, slave.host, slave.port),
                )
                nursery.start_soon(backup.run)
            with metrics.reporting(lambda: of_term(term)):
                await serve(
                    self._share_listener(), self.credentials, term.routes, attend=term.attend
                )

    async def _tell_when_ready(self, term: Term) -> None:
        await term.authority.wait_for_policy()
        await term.store.synced()
        self._why_idle = ""
        notify_ready()

    def _idle(self, why: str) -> bool:
        """Whether the reason is a new one."""
        if is_new := why != self._why_idle:
            log.warning("not serving: %s", why)
        self._why_idle = why
        return is_new

    def _share_listener(self) -> trio.SocketListener:
        """Serving closes its listener, and the port must stay ours."""
        return trio.SocketListener(self._listener.socket.dup())

    def _check(self, store: Store) -> None:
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
