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
    for shelf in list(world.shelves.values())[:3]:
        _, newest = sorted(shelf.snapshots())
        shelf.damage(newest.part_name(0))
    assert await world.restored() == rows
    assert not world.lacks


@pytest.mark.parametrize("harm", ["damage", "remove"])
@pytest.mark.parametrize("victim", ["last part", "older snapshot", "last log"])
async def test_a_scrub_replaces_a_bad_or_missing_blob(world, harm, victim):
    shelf = world.shelves["slave-2"]
    async with world.master():
        rows = await two_generations(world)
        assert await world.backup.scrub() == (["verified the metadata's backup on 3 slaves"], [])
        older, newer = sorted(shelf.snapshots())
        name = {
            "last part": newer.blob_names()[-2],
            "older snapshot": older.name,
            "last log": max(format.whole_items(shelf.blobs)).name,
        }[victim]
        shelf.damage(name) if harm == "damage" else shelf.blobs.pop(name)
        notes, problems = await world.backup.scrub()
    assert (notes[1:], problems) == (["the backup on slave-2 was damaged, and was replaced"], [])
    assert None not in shelf.blobs.values()
    world.shelves = {"slave-2": shelf}
    assert await world.restored() == rows


async def test_a_backup_that_vanished_is_replaced_unasked(world, monkeypatch):
    monkeypatch.setattr(shipping, "LIST_SECONDS", 0.02)
    shelf = world.shelves["slave-1"]
    async with world.master():
        rows = await world.backed_up()
        await world.until(world.backup.is_complete)
        shelf.blobs.clear()
        await world.until(shelf.snapshots)
    world.shelves = {"slave-1": shelf}
    assert await world.restored() == rows


async def test_the_parts_of_a_snapshot_that_never_arrived_whole_are_deleted(world):
    shelf = world.shelves["slave-1"]
    async with world.master():
        await world.backed_up()
        await world.until(world.backup.is_complete)
    (snapshot,) = shelf.snapshots()
    shelf.blobs[left := snapshot._replace(nonce="failedx9").part_name(0)] = b"part"
    async with world.master():
        await world.until(lambda: left not in shelf.blobs)
    assert shelf.snapshots() == [snapshot]
