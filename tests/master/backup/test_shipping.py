"""The real shipping and restoring, between a real store and slaves that are dictionaries."""

import contextlib
import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import trio

from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.authority import Authority
from sectorfs.master.backup import format, journal, shipping
from sectorfs.master.backup.restore import Pool, choose_series, restore
from sectorfs.master.store.database import Sqlite
from sectorfs.master.store.store import Store
from sectorfs.master.tree import Tree
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.protocol.security import Policy
from sectorfs.security.recovery import RecoveryKey
from sectorfs.wire.tasks import open_background
from tests.support.master import refused

KEY = RecoveryKey.generate()
POLICY = Policy(1, "test", [], [], False, [], [], 0, KEY.public_key, b"state")


class Shelf:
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
        return self.blobs[name]

    async def names(self):
        return sorted(await self.reach())

    async def delete(self, names):
        for name in names:
            (await self.reach()).pop(name, None)

    def snapshots(self):
        return [item for item in format.whole_items(self.blobs) if not item.first]

    def last_commit(self):
        return max((item.last.position for item in format.whole_items(self.blobs)), default=0)


class World:
    def __init__(self, folder):
        self.folder = folder
        self.shelves = {f"slave-{number}": Shelf() for number in range(1, 5)}

    @contextlib.asynccontextmanager
    async def master(self, name="metadata.db"):
        with contextlib.closing(Sqlite(self.folder / name)) as database:
            self.store = store = Store(database)
            self.tree, authority = Tree(store), Authority(store)
            self.tree.plant(0, 0)
            authority.adopt(POLICY)
            term = SimpleNamespace(store=store, tree=self.tree, authority=authority, replicas=self)
            backup = shipping.Backup(journal.Journal(store), database.path, term, self.blobs_of)
            async with open_background() as nursery:
                nursery.start_soon(store.run)
                nursery.start_soon(backup.run)
                yield

    def live_slaves(self):
        return [SlaveInfo(1, name, name, 1, "") for name, one in self.shelves.items() if one.up]

    def blobs_of(self, slave):
        return self.shelves[slave.name]

    async def change(self, count=1, size=8):
        for _ in range(count):
            self.tree.make(0o120777, 0, 0, 1, target=os.urandom(size))
            await self.store.synced()

    async def until(self, condition):
        with trio.fail_after(60):
            while not condition():
                await trio.sleep(0.005)

    async def backed_up(self):
        await self.store.synced()
        await self.until(lambda: self.store.backed_up == self.store.committed)
        return self.store.rows("SELECT * FROM inodes")

    async def restored(self, wanted=None, allow_gap=False):
        pool, path = Pool(KEY, self.shelves.get), self.folder / f"{os.urandom(4).hex()}.db"
        await pool.ask(self.shelves)
        series = await choose_series(pool, wanted)
        await restore(pool, series, path, allow_gap=allow_gap, progress=lambda _: None)
        self.restored_as = path.name
        with contextlib.closing(Sqlite(path)) as database:
            return database.query("SELECT * FROM inodes")


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "ROUND_SECONDS", 0.01)
    monkeypatch.setattr(shipping, "REST_SECONDS", 0.05)
    monkeypatch.setattr(shipping, "PART_BYTES", 50_000)
    return World(tmp_path)


async def test_old_logs_give_way_to_a_snapshot_and_the_journal_stays_short(world, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_LOGS", 3)
    monkeypatch.setattr(journal, "PRUNE_EVERY", 4)
    monkeypatch.setattr(journal, "SPARE_COMMITS", 4)
    async with world.master():
        for _ in range(20):
            await world.change(3, size=30_000)
            rows = await world.backed_up()
        shelf = world.shelves["slave-1"]
        await world.until(lambda: len(format.whole_items(shelf.blobs)) <= 10)
        assert world.store.value("SELECT COUNT(*) FROM backup_log") < 40
    assert await world.restored() == rows


async def test_after_a_crash_the_backup_goes_on_with_no_new_snapshot(world):
    async with world.master():
        await world.backed_up()
        before = world.shelves["slave-1"].snapshots()
        await world.change()
    async with world.master():
        rows = await world.backed_up()
    assert world.shelves["slave-1"].snapshots() == before
    assert await world.restored() == rows


async def test_the_position_stands_still_while_no_slave_takes_the_backup(world, monkeypatch):
    monkeypatch.setattr(shipping, "LATE_SECONDS", 0.05)
    async with world.master():
        await world.backed_up()
        for shelf in world.shelves.values():
            shelf.up = False
        position = world.store.backed_up
        await world.change(3)
        await trio.sleep(0.1)
        await world.until(lambda: world.store.backup_is_late)
        assert world.store.backed_up == position
        world.shelves["slave-4"].up = True
        rows = await world.backed_up()
        await world.until(lambda: not world.store.backup_is_late)
    assert await world.restored() == rows


async def test_another_slave_stands_in_for_a_keeper_and_is_cleared_later(world):
    async with world.master():
        await world.backed_up()
        world.shelves["slave-1"].up = False
        await world.change()
        await world.until(world.shelves["slave-4"].snapshots)
        world.shelves["slave-1"].up = True
        await world.until(lambda: list(world.shelves["slave-4"].blobs) == [format.DIRECTORY_NAME])
        rows = await world.backed_up()
    world.shelves["slave-2"].up = world.shelves["slave-3"].up = False
    assert await world.restored() == rows


async def test_damage_is_made_good_from_another_slave_or_reported(world):
    def damage(shelf):
        log = min(item for item in format.whole_items(shelf.blobs) if item.first > position)
        shelf.blobs[log.name] = shelf.blobs[log.name][:-1]

    keepers = list(world.shelves.values())[:3]
    async with world.master():
        early = await world.backed_up()
        position = world.store.committed
        await world.until(lambda: all(shelf.last_commit() == position for shelf in keepers))
        for _ in range(2):
            await world.change()
            rows = await world.backed_up()
    damage(keepers[0])
    assert await world.restored() == rows
    damage(keepers[1])
    damage(keepers[2])
    with refused(errno.EBADMSG, "--allow-gap"):
        await world.restored()
    assert await world.restored(allow_gap=True) == early


async def test_an_empty_master_neither_harms_nor_hides_the_backup(world):
    async with world.master():
        await world.change()
        rows = await world.backed_up()
    async with world.master("empty.db"):
        await world.backed_up()
    assert await world.restored() == rows


async def test_an_old_copy_of_the_database_leaves_the_later_backup_to_choose(world):
    async with world.master():
        await world.change()
        await world.backed_up()
    shutil.copy(world.folder / "metadata.db", world.folder / "old.db")
    async with world.master():
        await world.change(5)
        rows = await world.backed_up()
        later = journal.series_of(world.store).id
    async with world.master("old.db"):
        await world.backed_up()
    with refused(errno.EINVAL, f"(?s)--backup.*{later}"):
        await world.restored()
    assert await world.restored(later) == rows


async def test_a_restored_master_supersedes_the_backup_that_it_came_from(world):
    async with world.master():
        await world.change()
        (*_, last) = await world.backed_up()
    await world.restored()
    async with world.master(world.restored_as):
        await world.change()
        rows = await world.backed_up()
    assert rows[-1][0] > last[0] + (1 << 20)
    assert await world.restored() == rows
