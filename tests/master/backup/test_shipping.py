import errno
import shutil

import trio

from sectorfs.master.backup import format, journal, shipping
from tests.support.master import refused


async def test_old_logs_give_way_to_a_snapshot_and_the_journal_stays_short(world, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_LOGS", 3)
    monkeypatch.setattr(journal, "PRUNE_EVERY", 4)
    monkeypatch.setattr(journal, "SPARE_COMMITS", 4)
    async with world.master():
        for _ in range(20):
            await world.change(3, size=30_000)
            rows = await world.backed_up()
            # Logs go on while a snapshot is made, so a slow one would let more of them gather.
            keepers = world.backup._keepers.values()
            await world.until(lambda keepers=keepers: not any(k.wants_snapshot for k in keepers))
        shelf = world.shelves["slave-1"]
        await world.until(lambda: len(format.whole_items(shelf.blobs)) <= 16)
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
        await world.until(lambda: not any(map(format.item_of, world.shelves["slave-4"].blobs)))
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
        assert world.core.grants.is_behind and later in world.store.warnings["later backup"]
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
        current = {journal.series_of(world.store).id}
        await world.until(lambda: all(one.series() == current for one in world.shelves.values()))
    assert rows[-1][0] > last[0] + (1 << 20)
    assert await world.restored() == rows


async def test_other_backups_stay_until_a_purge_accepts_the_database(world):
    shelf = world.shelves["slave-1"]
    async with world.master():
        await world.backed_up()
    await world.restored()
    async with world.master("empty.db"):
        await world.backed_up()
    async with world.master(world.restored_as):
        world.core.grants.fall_behind("slave-1")
        await world.backed_up()
        await world.backup.scrub()
        assert len(shelf.series()) == 3
        world.core.grants.accept_database()
        await world.until(lambda: shelf.series() == {journal.series_of(world.store).id})


async def test_a_master_that_stops_sends_its_last_commits(world):
    async with world.master():
        await world.backed_up()
        world.tree.make(0o120777, 0, 0, 1, target=b"last")
        world.store.commit()
        rows = world.store.rows("SELECT * FROM inodes")
    assert await world.restored() != rows
    await world.backup.finish()
    assert await world.restored() == rows


async def test_an_outdated_backup_is_not_restored_in_silence(world):
    async with world.master():
        early = await world.backed_up()
        await world.until(world.backup.is_complete)
        await world.backed_up()
        world.shelves["slave-1"].up = False
        await world.until(lambda: len(world.shelves["slave-4"].snapshots()))
        await world.change()
        await world.backed_up()
        await world.backup.scrub()
    for name, shelf in world.shelves.items():
        shelf.up = name in ("slave-1", "slave-4")
    kept = world.shelves["slave-4"].blobs
    world.shelves["slave-4"].blobs = {name: kept[name] for name in kept if not format.item_of(name)}
    with refused(errno.EBADMSG, "whole only up to .* --allow-gap"):
        await world.restored()
    assert await world.restored(allow_gap=True) == early
    assert "whole only up to" in world.lacks


async def test_on_postgres_the_backup_goes_on_across_takeovers(world, postgres):
    url, shelf = postgres.new_database(), world.shelves["slave-1"]
    async with world.master(url):
        await world.change(5, size=30_000)
        await world.next_snapshot()
        await world.change()
        before = shelf.snapshots()
    for _ in range(2):
        async with world.master(url):
            await world.change()
            rows = await world.backed_up()
    assert shelf.snapshots() == before
    assert await world.restored() == sorted(rows)


async def test_rows_that_postgres_lost_are_not_lost_from_the_backup(world, postgres):
    async with world.master(postgres.new_database()):
        await world.change(3)
        rows = await world.backed_up()
        world.store.database.execute("DELETE FROM entries")  # as a zeroed page shows
        for keeper in world.backup._keepers.values():
            keeper.wants_snapshot = True
        await world.until(lambda: "entries are missing" in world.store.warnings.get("snapshot", ""))
    assert await world.restored() == sorted(rows)
