"""Damage to the backup's own blobs."""

import pytest

from sectorfs.master.backup import format, shipping


async def two_generations(world):
    for _ in range(3):
        await world.change(3, size=30_000)
        await world.next_snapshot()
    await world.change()
    return await world.backed_up()


async def test_a_restore_falls_back_on_the_snapshot_before(world):
    async with world.master():
        rows = await two_generations(world)
    for slave in list(world.slaves.values())[:3]:
        _, newest = sorted(slave.snapshots())
        slave.damage(newest.part_name(0))
    assert await world.restored() == rows
    assert not world.lacks


@pytest.mark.parametrize("harm", ["damage", "remove"])
@pytest.mark.parametrize("victim", ["last part", "older snapshot", "last log"])
async def test_a_scrub_replaces_a_bad_or_missing_blob(world, harm, victim):
    slave = world.slaves["slave-2"]
    async with world.master():
        rows = await two_generations(world)
        assert await world.backup.scrub() == (["verified the metadata's backup on 3 slaves"], [])
        older, newer = sorted(slave.snapshots())
        name = {
            "last part": newer.blob_names()[-2],
            "older snapshot": older.name,
            "last log": max(format.whole_items(slave.blobs)).name,
        }[victim]
        slave.damage(name) if harm == "damage" else slave.blobs.pop(name)
        notes, problems = await world.backup.scrub()
    assert (notes[1:], problems) == (["the backup on slave-2 was damaged, and was replaced"], [])
    assert None not in slave.blobs.values()
    world.slaves = {"slave-2": slave}
    assert await world.restored() == rows


async def test_a_backup_that_vanished_is_replaced_unasked(world, monkeypatch):
    monkeypatch.setattr(shipping, "LIST_SECONDS", 0.02)
    slave = world.slaves["slave-1"]
    async with world.master():
        rows = await world.backed_up()
        await world.until(world.backup.is_complete)
        slave.blobs.clear()
        await world.until(slave.snapshots)
    world.slaves = {"slave-1": slave}
    assert await world.restored() == rows


async def test_the_parts_of_a_snapshot_that_never_arrived_whole_are_deleted(world):
    slave = world.slaves["slave-1"]
    async with world.master():
        await world.backed_up()
        await world.until(world.backup.is_complete)
    (snapshot,) = slave.snapshots()
    slave.blobs[left := snapshot._replace(nonce="failedx9").part_name(0)] = b"part"
    async with world.master():
        await world.until(lambda: left not in slave.blobs)
    assert slave.snapshots() == [snapshot]
