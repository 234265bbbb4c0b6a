"""The real shipping and restoring, between a real store and slaves that are dictionaries."""

import contextlib
import errno
import os
from types import SimpleNamespace

import trio

from sectorfs.auth.recovery import RecoveryKey
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.backup import format, journal, shipping
from sectorfs.master.backup.restore import BlobPool, choose_series, restore
from sectorfs.master.backup.snapshots import DatabaseSnapshots
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.store.urls import is_postgres
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.grants import GrantTable
from sectorfs.master.sessions.authority import Authority
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.protocol.security import Policy
from tests.support.master import open_database

KEY = RecoveryKey.generate()
POLICY = Policy(1, "test", [], [], False, [], [], 0, KEY.public_key, b"state")


class FakeBlobs:
    def __init__(self):
        self.blobs = {}
        self.up = True

    async def reach(self):
        await trio.lowlevel.checkpoint()
        if not self.up:
            raise Unreachable("down")
        return self.blobs

    async def put(self, name, content):
        (await self.reach())[name] = content

    async def get(self, name):
        if name not in await self.reach():
            raise SectorError(errno.ENOENT)
        if self.blobs[name] is None:
            raise SectorError(errno.EBADMSG)
        return self.blobs[name]

    async def names(self):
        return sorted(await self.reach())

    async def delete(self, names):
        for name in names:
            (await self.reach()).pop(name, None)

    def snapshots(self):
        return [item for item in format.whole_items(self.blobs) if not item.first]

    def series(self):
        return set(filter(None, map(format.series_in, self.blobs)))

    def damage(self, name):
        self.blobs[name] = None

    def last_commit(self):
        return max((item.last.position for item in format.whole_items(self.blobs)), default=0)


class World:
    def __init__(self, folder):
        self.folder = folder
        self.slaves = {f"slave-{number}": FakeBlobs() for number in range(1, 5)}

    @contextlib.asynccontextmanager
    async def master(self, name="metadata.db"):
        """`name` may be a PostgreSQL URL."""
        where = name if is_postgres(name) else str(self.folder / name)
        with contextlib.closing(open_database(where)) as database:
            self.store = store = Store(database)
            self.tree, authority = Tree(store), Authority(store)
            self.tree.create_root(0, 0)
            authority.adopt(POLICY)
            self.state = SimpleNamespace(grants=GrantTable(store))
            if is_postgres(name):
                snapshots = DatabaseSnapshots.of_postgres(database, self.folder)
            else:
                snapshots = DatabaseSnapshots.of_sqlite(database.path)
            self.backup = shipping.Backup(
                journal.BackupJournal(store), snapshots, self.tree, authority, self, self.blobs_of
            )
            async with open_background() as nursery:
                nursery.start_soon(store.run)
                nursery.start_soon(self.backup.run)
                yield

    def live_slaves(self):
        return [SlaveInfo(1, name, name, 1, "") for name, one in self.slaves.items() if one.up]

    def blobs_of(self, slave):
        return self.slaves[slave.name]

    async def change(self, count=1, size=8):
        for _ in range(count):
            ino = self.tree.make(0o120777, 0, 0, 1, target=os.urandom(size)).ino
            self.store.write("INSERT INTO entries VALUES (1, ?, ?, ?)", b"%d" % ino, ino, ino)
            await self.store.synced()

    async def until(self, condition):
        with trio.fail_after(60):
            while not condition():
                await trio.sleep(0.005)

    async def backed_up(self):
        await self.store.synced()
        await self.until(lambda: self.store.backed_up == self.store.committed)
        return self.store.rows("SELECT * FROM inodes")

    async def next_snapshot(self):
        """Returns once the keepers have it, and have been pruned."""
        await self.backed_up()
        await self.until(self.backup.is_complete)
        targets = self.backup._targets.values()
        for target in targets:
            target.wants_snapshot = True
        await self.until(lambda: not any(target.wants_snapshot for target in targets))
        async with self.backup._replacing:
            pass

    async def restored(self, wanted=None, allow_gap=False, salvaged=None):
        pool, path = BlobPool(KEY, self.slaves.get), self.folder / f"{os.urandom(4).hex()}.db"
        await pool.ask(self.slaves)
        series = await choose_series(pool, wanted)
        options = {"allow_gap": allow_gap, "progress": lambda _: None, "salvaged": salvaged}
        self.lacks = (await restore(pool, series, path, **options)).lacks
        self.restored_as = path.name
        with contextlib.closing(Sqlite(path)) as database:
            return database.query("SELECT * FROM inodes")
