"""A master's life: it stands by until it holds the store, and serves until the store fails."""

import errno
import logging
from pathlib import Path
from typing import NoReturn

import trio

from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.store.database import Database, Sqlite, StoreFailed
from sectorfs.master.store.store import Store
from sectorfs.master.term import Term
from sectorfs.security.credentials import read_identity
from sectorfs.security.renewal import keep_renewed
from sectorfs.service import notify_ready
from sectorfs.wire.control import listen, serve
from sectorfs.wire.tasks import open_background
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


class Master:
    def __init__(self, config: MasterConfig, listener: trio.SocketListener) -> None:
        self._config = config
        self._listener = listener
        self._credentials = Credentials(config.credentials)
        self._cluster = read_identity(config.credentials).cluster

    async def run(self) -> NoReturn:
        async with open_background() as nursery:
            nursery.start_soon(keep_renewed, self._credentials, self._config.security)
            while True:
                database = await self._stand_by()
                try:
                    await self._serve(Store(database))
                except StoreFailed as failure:
                    log.error("no longer serving: %s", failure)
                finally:
                    database.close()
                await trio.sleep(RETRY_SECONDS)
        raise AssertionError

    async def _stand_by(self) -> Database:
        return Sqlite(Path(self._config.database))

    async def _serve(self, store: Store) -> None:
        self._check_cluster(store)
        async with open_background() as nursery:
            term = Term(store, self._config, nursery)
            nursery.start_soon(term.authority.run, self._credentials, self._config.security)
            nursery.start_soon(self._tell_when_ready, term)
            await serve(self._share_listener(), self._credentials, term.routes, attend=term.attend)

    async def _tell_when_ready(self, term: Term) -> None:
        await term.authority.wait_for_policy()
        notify_ready()

    def _share_listener(self) -> trio.SocketListener:
        """Serving closes its listener, and the port must stay ours between terms."""
        return trio.SocketListener(self._listener.socket.dup())

    def _check_cluster(self, store: Store) -> None:
        stored = store.setting("cluster")
        if stored is None:
            store.set_setting("cluster", self._cluster.encode())
        elif stored.decode() != self._cluster:
            raise SectorError(
                errno.EINVAL,
                f"the database is of the cluster {stored.decode()}, and this master of "
                f"{self._cluster}: give it its own database",
            )


async def run_master(config: MasterConfig) -> None:
    await Master(config, await listen(config.listen)).run()
