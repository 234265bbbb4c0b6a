"""The hosts on Dask's workers, from when a job wants them until shortly after the last has ended.

Whatever a worker or the scheduler says is a typed message, and no more to be trusted than a job.
"""

import errno
import hmac
import logging
import secrets
from collections import Counter
from typing import NoReturn

import trio

from sectorfs.auth.credentials import read_identity
from sectorfs.base.addresses import join_address, listen, port_of, split_address
from sectorfs.base.locations import CA_FILE, IDENTITY_FILE
from sectorfs.base.tasks import open_background
from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.cluster import ListSlaves
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.wire.control import serve
from sectorfs.wire.framing import unpack
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import Credentials, require_role
from sphered.dask.messages import Introduce, WorkerInvitation, WorkerList
from sphered.dask.scheduler_client import SchedulerClient
from sphered.dask.tasks import MAX_COMPLAINT, recruit
from sphered.jobs.hosts import HostPool
from sphered.jobs.reporter import printable
from sphered.model.config import SpheredConfig

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
LATECOMER_SECONDS = 5.0  # for which a job's plan waits for further workers, once one has joined
GREETING_SECONDS = 10.0
FAILURES_TOLERATED = 2  # in a row, so that a scheduler can restart
MAX_NAME = 100


class DaskPool(HostPool):
    """The SPE hosts that Dask's workers start, each of which dials sphered."""

    article, noun = "a", "Dask worker"

    def __init__(self, config: SpheredConfig, client: Client, nursery: trio.Nursery) -> None:
        super().__init__(nursery)
        self._config = config
        self._client = client
        self._scheduler_client = SchedulerClient(config)
        self._secret = secrets.token_hex(16)
        self._slaves: dict[str, SlaveInfo] = {}
        self._workers: set[str] | None = None  # None until the scheduler has answered
        self._complaints: dict[str, str] = {}
        self._trouble = ""  # with the cluster as a whole
        self._proven: set[str] = set()  # whose host has worked, and may well again
        self._first_joined = 0.0
        nursery.start_soon(self._keep_recruiting)

    def _is_settled(self, waited: float) -> bool:
        if self._workers is None:
            return bool(self._trouble)
        heard = (
            {node.name for node in self._hosts} | self._refusals.keys() | self._complaints.keys()
        )
        overdue = bool(self._hosts) and trio.current_time() > self._first_joined + LATECOMER_SECONDS
        return self._workers <= heard or overdue or bool(self._trouble)

    def _refusal(self) -> str:
        reasons = self._complaints | self._refusals
        named = (
            f"{quoted(name)}: {reasons[name]}" for name in self._workers or () if name in reasons
        )
        return self._trouble or next(named, "")

    async def _keep_recruiting(self) -> NoReturn:
        while True:
            try:
                await self._recruit()
            except SectorError as error:
                self._note_trouble(error)
            except Exception:  # it fails the jobs on Dask, and no others
                log.exception("the use of Dask met a bug")
                self._note_trouble(SectorError(errno.EIO, "internal error: see sphered's log"))
            await trio.sleep(POLL_SECONDS)

    def _note_trouble(self, error: SectorError) -> None:
        trouble = printable(f"the cluster at {self._config.dask_scheduler}: {error}")
        if trouble != self._trouble:
            log.warning("no use of Dask: %s", trouble)
        self._trouble = trouble

    async def _recruit(self) -> NoReturn:
        address = self._config.dask_listen or join_address(
            await self._scheduler_client.own_address(), 0
        )
        async with await listen(address) as listener, open_background() as nursery:
            nursery.start_soon(self._serve, listener)
            address = join_address(split_address(address)[0], port_of(listener))
            name, failures = secrets.token_hex(4), 0
            while True:
                try:
                    await self._list_workers(name, address)
                    self._trouble, failures = "", 0
                except SectorError as error:
                    if (failures := failures + 1) > FAILURES_TOLERATED:
                        self._note_trouble(error)
                await trio.sleep(POLL_SECONDS if self._hosts else POLL_SECONDS / 2)

    async def _list_workers(self, name: str, address: str) -> None:
        listed = await self._client.call(ListSlaves())
        self._slaves = {each.info.name: each.info for each in listed if each.state != "revoked"}
        hosts = {slave.name: slave.host for slave in self._slaves.values()}
        invitation = WorkerInvitation(name, self._secret, address, *self._keys(), hosts)
        listed_workers = unpack(await self._scheduler_client.call(recruit, invitation), WorkerList)
        self._workers = set(map(_plain, listed_workers.workers))
        self._proven &= self._workers
        self._complaints = {
            _plain(worker): printable(text[:MAX_COMPLAINT])
            for worker, text in listed_workers.complaints.items()
            if text and _plain(worker) not in self._proven
        }

    def _keys(self) -> tuple[bytes, bytes]:
        folder = self._config.dask_credentials
        assert folder
        try:
            role = read_identity(folder).role
            keys = (folder / CA_FILE).read_bytes(), (folder / IDENTITY_FILE).read_bytes()
        except OSError as error:
            raise SectorError(errno.EACCES, f"cannot read `dask_credentials`: {error}") from error
        if role is not Role.DASK:
            raise SectorError(
                errno.EPERM,
                f"`dask_credentials` has the role {role}, which Dask must not be given: "
                "make others with `sector cert issue dask NAME FOLDER`",
            )
        return keys

    async def _serve(self, listener: trio.SocketListener) -> None:
        credentials = Credentials(self._config.credentials)
        await serve(listener, credentials, self._routes, handle=self._attend)

    async def _attend(self, connection: Connection) -> None:
        require_role(connection.peer, Role.DASK)
        async with open_background() as nursery:
            nursery.start_soon(connection.run)
            try:
                await self._use_connection(connection)
            except (SectorError, trio.TooSlowError) as error:
                log.info("no use of %s: %s", connection.peer, printable(str(error)[:MAX_COMPLAINT]))

    async def _use_connection(self, connection: Connection) -> None:
        with trio.fail_after(GREETING_SECONDS):
            worker = await connection.call(Introduce())
        if not hmac.compare_digest(worker.secret.encode(), self._secret.encode()):
            raise SectorError(errno.EACCES, "it was not invited")
        if not self._hosts:
            self._first_joined = trio.current_time()
        beside = self._slaves.get(worker.slave)
        location = beside.location if beside else self._config.dask_location
        name, slave = _plain(worker.name), beside.name if beside else ""
        async with self._using_host(connection, name, slave, location) as host:
            self._proven.add(name)
            if beside:
                host.node.failure_domain = beside.failure_domain
            else:
                host.node.store = self._least_used_slave(location)
            while True:
                await self._ping_if_quiet(host)

    def _least_used_slave(self, location: str) -> str:
        used = Counter(node.output_slave for node in self._hosts)
        site = location.split("/")[:2]

        def burden(slave: SlaveInfo) -> tuple[bool, int]:
            return slave.location.split("/")[:2] != site, used[slave.name]

        return min(self._slaves.values(), key=burden).name if self._slaves else ""


def _plain(name: str) -> str:
    return printable(name[:MAX_NAME]).replace("\n", " ")
