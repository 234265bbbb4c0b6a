"""The order of things on one slave's connection, with a slave that answers when it is let."""

import pytest
import trio
from msgspec.structs import replace

from sectorfs.master.replicas.connected_slave import ORDER_SECONDS, ConnectedSlave
from sectorfs.master.replicas.overview import is_drained
from sectorfs.master.replicas.pacing import RateLimiter
from sectorfs.protocol.cluster import CheckResult, DeleteExtents, Inventory, ListExtents


class SlaveEnd:
    def __init__(self, world, slave):
        self.disk = world.disks[slave.name]
        self.closed = trio.Event()
        self.may_answer_checks = trio.Event()
        self.vitals = slave.vitals

    def close(self, why=""):
        self.closed.set()

    async def call(self, request):
        await trio.lowlevel.checkpoint()
        if isinstance(request, ListExtents):
            return Inventory(sorted(self.disk), more=False)
        if isinstance(request, DeleteExtents):
            for extent in request.extents:
                del self.disk[extent]
            return self.vitals
        findings = CheckResult(missing=[id for id in request.extents if id not in self.disk])
        await self.may_answer_checks.wait()
        return findings


@pytest.fixture
async def linked(make_world, nursery):
    world = make_world()
    ino = world.write()
    world.settle()
    slave = world.registry.named("slave-1")
    end = SlaveEnd(world, slave)
    nursery.start_soon(world.store.run)
    nursery.start_soon(ConnectedSlave(slave, end, world.state, RateLimiter(0)).run)
    return world, ino, slave, end


async def test_nothing_is_deleted_until_the_backup_holds_its_release(linked, autojump_clock):
    world, ino, _, end = linked
    end.may_answer_checks.set()
    world.store.on_commit = lambda *_: None
    world.store.backup_position = world.store.committed
    world.remove(ino)
    await trio.sleep(30)
    assert end.disk
    world.store.backup_position = world.store.committed
    await trio.sleep(1)
    assert not end.disk


async def test_a_check_that_crosses_a_trim_does_not_record_the_copy_again(linked, autojump_clock):
    world, ino, slave, end = linked
    await trio.sleep(3)  # the inventory has been told that the copy is there
    world.set_policy(ino, 2)
    extent = world.catalog.find(*world.extents_of(ino))
    world.catalog.drop_holders(extent, [slave.id])
    slave.backlog.queue_deletion(extent.id)
    await trio.sleep(5)
    assert end.disk
    end.may_answer_checks.set()
    await trio.sleep(5)
    assert not end.disk
    assert slave.id not in world.catalog.find(extent.id).cohort.holders


async def test_a_drain_waits_for_a_write_that_is_yet_to_be_committed(linked, autojump_clock):
    world, ino, slave, end = linked
    end.may_answer_checks.set()
    world.remove(ino)
    extent = world.upload(late := world.make(), copies=3)
    world.registry.drain(slave, True)
    end.vitals = replace(slave.vitals, draining=True)
    world.registry.report(slave, end.vitals)
    await trio.sleep(30)
    assert list(end.disk) == [extent.id]
    assert not is_drained(world.state, slave)
    world.commit(late, extent)
    await trio.sleep(30)
    assert not is_drained(world.state, slave)
    world.remove(late)
    await trio.sleep(30)
    assert is_drained(world.state, slave)


async def test_a_slave_whose_disk_hangs_is_dropped(linked, autojump_clock):
    _, _, slave, end = linked
    await trio.sleep(ORDER_SECONDS + 5)
    assert end.closed.is_set() and not slave.up
