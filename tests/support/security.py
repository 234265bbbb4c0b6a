"""A security server and a master's authority inside the test's own process, over real TLS."""

import contextlib
import errno

import pytest
import trio

from sectorfs.auth import enrolment
from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import read_ca
from sectorfs.base.addresses import listen, port_of
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.authority import Authority
from sectorfs.protocol.security import Account, AddAccount, GetCa, Policy, ReadAudit, WatchRevoked
from sectorfs.securityd import ca
from sectorfs.securityd.audit import AuditLog
from sectorfs.securityd.config import SecurityConfig
from sectorfs.securityd.server import SecurityServer
from sectorfs.wire.control import connect, serve
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Routes
from sectorfs.wire.tls import Credentials

PASSWORD = "correct horse battery"


@contextlib.contextmanager
def refused(words, code=errno.EACCES):
    with pytest.raises(SectorError, match=words) as caught:
        yield
    assert caught.value.errno == code, caught.value


def policy(*accounts, **fields):
    empty = {
        "version": 1,
        "cluster": "test",
        "barred_uids": [],
        "accounts_required": False,
        "slave_ranges": [],
        "revoked": [],
        "key_generation": 0,
        "recovery_public_key": b"",
        "sealed_state": b"",
    }
    return Policy(accounts=list(accounts), **empty | fields)


class Realm:
    def __init__(self, folder, nursery):
        self.folder = folder
        self.data = folder / "data"
        self.recovery_key = ca.create_cluster(self.data)
        self.admin = self.issue(Role.ADMIN, "admin")
        self.ca = read_ca(self.admin.folder)
        self.nursery = nursery

    def issue(self, role, name):
        ca.issue_credentials(self.data, role, name, self.folder / f"{role}-{name}")
        return Credentials(self.folder / f"{role}-{name}")

    async def serve(self, task_status=trio.TASK_STATUS_IGNORED):
        own = self.issue(Role.SECURITY, "security").folder
        listener = await listen("127.0.0.1:0")
        self.address = f"127.0.0.1:{port_of(listener)}"
        with contextlib.closing(AuditLog(self.data)) as audit, trio.CancelScope() as self.serving:
            server = SecurityServer(SecurityConfig("", self.data, own, ["master:1"]), audit)
            task_status.started()
            await server.run(listener)

    async def serve_master(self, task_status=trio.TASK_STATUS_IGNORED):
        """Only the master's door: it answers GetCa, with the peer's name, to those it admits."""

        async def greet(request, connection):
            return connection.peer.name.encode()

        routes = Routes()
        routes.add(GetCa, greet)
        credentials = self.issue(Role.MASTER, "master")
        listener = await listen("127.0.0.1:0")
        self.master_address = f"127.0.0.1:{port_of(listener)}"
        with contextlib.closing(Store(Sqlite(self.folder / "master.db"))) as store:
            self.store, self.authority = store, Authority(store)
            routes.add(WatchRevoked, self.authority.watch_revoked)
            async with open_background() as nursery:
                nursery.start_soon(store.run)
                nursery.start_soon(self.authority.run, credentials, self.book(credentials))
                await self.authority.wait_for_policy()
                task_status.started()
                await serve(listener, credentials, routes, handle=self.authority.handle_connection)

    def book(self, credentials):
        return AddressBook(credentials.folder, security=self.address)

    def at_master(self, credentials):
        return connect(self.master_address, credentials, Role.MASTER)

    async def greet_master(self, credentials):
        async with self.at_master(credentials) as connection:
            return await connection.call(GetCa())

    async def ask(self, request, credentials=None):
        async with connect(self.address, credentials or self.admin, Role.SECURITY) as connection:
            return await connection.call(request)

    async def add(self, name, uid, **fields):
        await self.ask(AddAccount(Account(name, uid, uid, **fields), PASSWORD))

    async def log_in(self, name, password=PASSWORD):
        folder = self.folder / f"login-{name}"
        await enrolment.log_in(self.address, self.ca, name, password, folder)
        return Credentials(folder)

    async def audit(self, event=None):
        page = await self.ask(ReadAudit(500, event))
        return [f"{entry.who}: {entry.what}" for entry in reversed(page.entries)]
