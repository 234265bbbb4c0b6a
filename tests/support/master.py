"""A whole master in the test's process, so that a test can steer its clock and its crashes.

Connections are real ones over memory, with no TLS. The one slave holds no bytes: it is there to
be named in receipts.
"""

import contextlib
import errno
import itertools
import math
import os
import stat
from pathlib import Path
from unittest import mock

import pytest
import trio
import trio.testing
from msgspec.structs import replace

from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.store import store as store_module
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.store.urls import connect_postgres, is_postgres
from sectorfs.master.replicas.fsck import check_metadata
from sectorfs.master.term import Term
from sectorfs.protocol import cluster, files, namespace
from sectorfs.protocol.extents import NewExtent, OpenGrant, Slice
from sectorfs.protocol.security import Policy
from sectorfs.protocol.sessions import Caller, Invalidate, Mutation, OpenSession, Reassert
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection, Routes
from tests.support.waiting import wait_for

ROOT = Caller(0, 0)
ALICE = Caller(1001, 1001, (2000,))
BOB = Caller(1002, 1002, (2000,))
SESSION_TIMEOUT = 5.0
RECALL_TIMEOUT = 3.0
on_both_stores = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
_POLICY = Policy(1, "test", [], [], False, [], [], 0, b"", b"")
_VITALS = cluster.Vitals(1 << 40, 1 << 40)


def open_database(where):
    if not is_postgres(where):
        return Sqlite(Path(where))
    database = connect_postgres(where)
    wait_for(lambda: database.try_lock(depose=False), "the last connection to end")
    return database


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(SectorError, match=match) as caught:
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code], caught.value


@contextlib.asynccontextmanager
async def open_master(database, **settings):
    """Ends with a check of the tables."""
    timeouts = {"session_timeout": SESSION_TIMEOUT, "recall_timeout": RECALL_TIMEOUT}
    config = MasterConfig("", Path(), "", database, **timeouts, **settings)
    # No sync goes to a thread, since a test's clock would jump ahead meanwhile.
    with mock.patch.multiple(store_module, SMALL_COMMIT=math.inf, QUICK_SYNC_SECONDS=math.inf):
        async with open_background() as nursery:
            master = LocalMaster(config, nursery)
            await master.start()
            yield master
            assert list(filter(None, check_metadata(master.term.replicas.state))) == []


class LocalMaster:
    def __init__(self, config, nursery):
        self.nursery = nursery
        self._config = config

    async def start(self):
        self._ended = trio.Event()
        await self.nursery.start(self._run)
        await trio.lowlevel.checkpoint()

        async def answer(request, _):
            return {
                cluster.ListExtents: cluster.Inventory([], False),
                cluster.CheckExtents: cluster.CheckResult(),
                cluster.DeleteExtents: _VITALS,
            }[type(request)]

        routes = Routes()
        for order in (cluster.ListExtents, cluster.CheckExtents, cluster.DeleteExtents):
            routes.add(order, answer)
        slave = self.dial(Role.SLAVE, "slave-1", routes)
        self.slave = (await slave.call(cluster.Register(b"store", 1, _VITALS))).slave

    async def restart(self):
        """What was not committed is lost, as in a crash."""
        self._serving.cancel_scope.cancel()
        await self._ended.wait()
        await self.start()

    def dial(self, role, name, routes=None):
        near, far = trio.testing.memory_stream_pair()
        served = Connection(far, Peer(role, name, host="127.0.0.1"), self.term.routes)
        self._serving.start_soon(self.term.handle_connection, served)
        connection = Connection(near, Peer(Role.MASTER), routes)
        self.nursery.start_soon(connection.run)
        return connection

    async def visit(self, caller=ROOT, role=Role.ADMIN, name="host", caches=False):
        visitor = Visitor(self, caller, role, name, caches)
        await visitor.connect()
        return visitor

    def set_policy(self, **changes):
        self.term.authority.adopt(replace(_POLICY, **changes))

    def count(self, table):
        return self.term.store.value(f"SELECT COUNT(*) FROM {table}")

    async def _run(self, task_status):
        with contextlib.closing(open_database(self._config.database)) as database:
            async with trio.open_nursery() as self._serving:
                self.term = Term(Store(database), self._config, self._serving)
                self.set_policy()
                task_status.started()
        self._ended.set()


class Visitor:
    """A session that does only what the test tells it to. Paths start at the root."""

    def __init__(self, master, caller, role, name, caches):
        self.caller = caller
        self.session = b""
        self.told = []  # what the master has sent
        self.answer_after = 0.0  # seconds
        self._master = master
        self._peer = role, name
        self._caches = caches
        self._serials = itertools.count(1)
        self._grant = None

    async def connect(self, handles=()):
        async def listen(request, _):
            self.told.append(request)
            await trio.sleep(self.answer_after)

        routes = Routes()
        routes.add(Invalidate, listen)
        routes.add(files.RecallLease, listen)
        self.connection = self._master.dial(*self._peer, routes)
        resumed = self.session
        self.session = (await self.call(OpenSession(resumed, self._caches))).session
        if resumed:
            await self.call(Reassert(list(handles)))

    def numbered(self, request):
        return replace(request, serial=next(self._serials))

    async def call(self, request):
        if isinstance(request, Mutation) and not request.serial:
            request = self.numbered(request)
        return await self.connection.call(request)

    async def ask(self, kind, *fields, **named):
        return await self.call(kind(self.caller, *fields, **named))

    async def stat(self, path, follow=False):
        return await self.ask(namespace.Resolve, path.encode(), follow)

    async def place(self, path):
        folder, name = os.path.split(path)
        return (await self.stat(f"{folder}/")).ino, name.encode()

    async def names(self, path):
        listing = await self.ask(namespace.ListFolder, (await self.stat(path)).ino)
        return sorted(entry.name.decode() for entry in listing.entries)

    async def make(self, path, mode, **fields):
        return await self.ask(namespace.MakeNode, *await self.place(path), mode, **fields)

    async def mkdir(self, path, mode=0o755):
        return await self.make(path, stat.S_IFDIR | mode)

    async def symlink(self, target, path):
        return await self.make(path, stat.S_IFLNK, target=target.encode())

    async def link(self, path, new):
        return await self.ask(namespace.Link, (await self.stat(path)).ino, *await self.place(new))

    async def remove(self, path, folder=False):
        await self.ask(namespace.Remove, *await self.place(path), folder)

    async def rename(self, path, new, flags=0):
        await self.ask(namespace.Rename, *await self.place(path), *await self.place(new), flags)

    async def change(self, path, **fields):
        return await self.ask(namespace.SetAttr, (await self.stat(path)).ino, **fields)

    async def set_xattr(self, path, name, value, flags=0):
        await self.ask(namespace.SetXattr, (await self.stat(path)).ino, name, value, flags)

    async def turn_trash_off(self, path="/"):
        await self.set_xattr(path, namespace.TRASH_XATTR, b"0")

    async def create(self, path, mode=0o644, **fields):
        return await self.ask(files.Create, *await self.place(path), mode, **fields)

    async def open(self, path, **fields):
        return await self.ask(files.Open, (await self.stat(path)).ino, **fields)

    async def close(self, opened, lost_writes=False):
        await self.call(files.Close(opened.handle, lost_writes))

    async def extent(self, length):
        self._grant = self._grant or await self.call(OpenGrant())
        id = self._grant.id + os.urandom(8)
        receipt = self._master.term.authority.signer.receipt(
            self._master.slave.id, id, length, 0, True
        )
        return NewExtent(id, length, 0, True, [receipt])

    async def commit(self, opened, position=0, length=10, lease=None):
        lease = lease or await self.call(files.TakeLease(opened.handle))
        extent = await self.extent(length)
        slices = [Slice(position, length, extent.id, 0)]
        size = position + length
        return await self.call(files.Commit(opened.handle, lease.fence, [extent], slices, size, 1))

    async def write(self, path, length=10, mode=0o644):
        """As `cp` does."""
        opened = await self.create(path, mode, truncate=True)
        attr = await self.commit(opened, 0, length, opened.lease)
        await self.close(opened)
        return attr

    async def file(self, parent, name, **fields):
        """An Assemble of ten new bytes."""
        extent = await self.extent(10)
        slices = [Slice(0, 10, extent.id, 0)]
        return files.Assemble(self.caller, parent, name, 0o644, 10, slices, [extent], **fields)
