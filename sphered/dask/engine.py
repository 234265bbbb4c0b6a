"""Who may use the Dask cluster, and for how long its workers are held."""

import contextlib
import errno
import pwd
from collections.abc import AsyncIterator

import trio

from sectorfs.auth.renewal import keep_renewed
from sectorfs.base.tasks import open_background
from sectorfs.client.session.client import Client
from sectorfs.client.session.grants import GrantPool
from sectorfs.wire.tls import Credentials
from sphered.dask.pool import DaskPool
from sphered.jobs.context import Engine
from sphered.jobs.hosts import HostPool
from sphered.model.config import SpheredConfig
from sphered.model.errors import JobFailure

LINGER_SECONDS = 10.0  # so that the next job of a script finds the hosts warm


class DaskEngine:
    """Admits jobs to the Dask cluster, and keeps one pool of its workers while any needs it."""

    def __init__(
        self, config: SpheredConfig, client: Client, spe_hosts: HostPool, nursery: trio.Nursery
    ) -> None:
        self._config = config
        self._client = client
        self._spe_hosts = spe_hosts
        self._nursery = nursery
        self._pool: DaskPool | None = None
        self._holding = trio.CancelScope()  # the pool lasts until this is cancelled
        self._starting = trio.Lock()
        self._jobs = 0
        if config.dask_credentials:
            addresses = client.session.masters.addresses
            nursery.start_soon(keep_renewed, Credentials(config.dask_credentials), addresses)

    @contextlib.asynccontextmanager
    async def open(self, uid: int) -> AsyncIterator[Engine]:
        await self._check_allowed(uid)
        self._jobs += 1
        # The job has its own, so that what Dask's workers hold is shared with no other writer.
        grants = GrantPool(self._client.call, self._client.session, self._nursery, uid)
        try:
            async with self._starting:
                if not self._pool or self._holding.cancel_called:
                    self._pool = await self._nursery.start(self._hold)
            self._holding.deadline = float("inf")
            assert self._pool
            yield Engine(self._pool, grants, driver_pool=self._spe_hosts)
        finally:
            grants.close()
            self._jobs -= 1
            if not self._jobs:
                # Without hosts there is nothing to keep warm, and no old complaint should stay.
                warm = self._pool and self._pool.has_hosts
                self._holding.deadline = trio.current_time() + (LINGER_SECONDS if warm else 0)

    async def _hold(self, task_status: trio.TaskStatus[DaskPool]) -> None:
        with trio.CancelScope() as self._holding:
            async with open_background() as nursery:
                task_status.started(DaskPool(self._config, self._client, nursery))
                await trio.sleep_forever()

    async def _check_allowed(self, uid: int) -> None:
        if not self._config.dask_scheduler:
            raise JobFailure(
                "engine = 'dask' is not set up here: leave `engine` out, or ask the admin to set "
                "`dask_scheduler` in sphered's config"
            )
        if self._config.would_expose_dask_key:
            raise JobFailure(
                "engine = 'dask' would send its workers' key over the network in the clear: ask "
                "the admin for a `dask_scheduler` that starts with tls://, or to set "
                "`dask_trust_network` in sphered's config"
            )
        if uid not in await trio.to_thread.run_sync(_uids_of, self._config.dask_users):
            raise JobFailure(
                f"uid {uid} may not use engine = 'dask': ask the admin to add it to `dask_users` "
                "in sphered's config",
                errno.EACCES,
            )


def _uids_of(users: list[int | str]) -> set[int]:
    uids = set()
    for user in users:
        with contextlib.suppress(KeyError, ValueError):  # a name that this host does not know
            uids.add(int(user) if str(user).isdecimal() else pwd.getpwnam(str(user)).pw_uid)
    return uids
