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
            targets = world.backup._targets.values()
            await world.until(lambda targets=targets: not any(k.wants_snapshot for k in targets))
        slave = world.slaves["slave-1"]
        await world.until(lambda: len(format.whole_items(slave.blobs)) <= 16)
        assert world.store.value("SELECT COUNT(*) FROM backup_log") < 40
    assert await world.restored() == rows


async def test_after_a_crash_the_backup_goes_on_with_no_new_snapshot(world):
    async with world.master():
        await world.backed_up()
        before = world.slaves["slave-1"].snapshots()
        await world.change()
    async with world.master():
        rows = await world.backed_up()
    assert world.slaves["slave-1"].snapshots() == before
    assert await world.restored() == rows


async def test_the_position_stands_still_while_no_slave_takes_the_backup(world, monkeypatch):
    monkeypatch.setattr(shipping, "LATE_SECONDS", 0.05)
    async with world.master():
        await world.backed_up()
        for slave in world.slaves.values():
            slave.up = False
        position = world.store.backed_up
        await world.change(3)
        await trio.sleep(0.1)
        await world.until(lambda: world.store.backup_is_late)
        assert world.store.backed_up == position
        world.slaves["slave-4"].up = True
        rows = await world.backed_up()
        await world.until(lambda: not world.store.backup_is_late)
    assert await world.restored() == rows


async def test_another_slave_stands_in_for_a_target_and_is_cleared_later(world):
    async with world.master():
        await world.backed_up()
        world.slaves["slave-1"].up = False
        await world.change()
        await world.until(world.slaves["slave-4"].snapshots)
        world.slaves["slave-1"].up = True
        await world.until(lambda: not any(map(format.item_of, world.slaves["slave-4"].blobs)))
        rows = await world.backed_up()
    world.slaves["slave-2"].up = world.slaves["slave-3"].up = False
    assert await world.restored() == rows


async def test_damage_is_made_good_from_another_slave_or_reported(world):
    def damage(slave):
        log = min(item for item in format.whole_items(slave.blobs) if item.first > position)
        slave.blobs[log.name] = slave.blobs[log.name][:-1]

    targets = list(world.slaves.values())[:3]
    async with world.master():
        early = await world.backed_up()
        position = world.store.committed
        await world.until(lambda: all(slave.last_commit() == position for slave in targets))
        for _ in range(2):
            await world.change()
            rows = await world.backed_up()
    damage(targets[0])
    assert await world.restored() == rows
    damage(targets[1])
    damage(targets[2])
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
        assert world.state.grants.is_behind and later in world.store.warnings["later backup"]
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
        await world.until(lambda: all(one.series() == current for one in world.slaves.values()))
    assert rows[-1][0] > last[0] + (1 << 20)
    assert await world.restored() == rows


async def test_other_backups_stay_until_a_purge_accepts_the_database(world):
    slave = world.slaves["slave-1"]
    async with world.master():
        await world.backed_up()
    await world.restored()
    async with world.master("empty.db"):
        await world.backed_up()
    async with world.master(world.restored_as):
        world.state.grants.fall_behind("slave-1")
        await world.backed_up()
        await world.backup.scrub()
        assert len(slave.series()) == 3
        world.state.grants.accept_database()
        await world.until(lambda: slave.series() == {journal.series_of(world.store).id})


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
        world.slaves["slave-1"].up = False
        await world.until(lambda: len(world.slaves["slave-4"].snapshots()))
        await world.change()
        await world.backed_up()
        await world.backup.scrub()
    for name, slave in world.slaves.items():
        slave.up = name in ("slave-1", "slave-4")
    kept = world.slaves["slave-4"].blobs
    world.slaves["slave-4"].blobs = {name: kept[name] for name in kept if not format.item_of(name)}
    with refused(errno.EBADMSG, "whole only up to .* --allow-gap"):
        await world.restored()
    assert await world.restored(allow_gap=True) == early
    assert "whole only up to" in world.lacks


async def test_on_postgres_the_backup_goes_on_across_takeovers(world, postgres):
    url, slave = postgres.new_database(), world.slaves["slave-1"]
    async with world.master(url):
        await world.change(5, size=30_000)
        await world.next_snapshot()
        await world.change()
        before = slave.snapshots()
    for _ in range(2):
        async with world.master(url):
            await world.change()
            rows = await world.backed_up()
    assert slave.snapshots() == before
    assert await world.restored() == sorted(rows)


async def test_rows_that_postgres_lost_are_not_lost_from_the_backup(world, postgres):
    async with world.master(postgres.new_database()):
        await world.change(3)
        rows = await world.backed_up()
        world.store.database.execute("DELETE FROM entries")  # as a zeroed page shows
        for target in world.backup._targets.values():
            target.wants_snapshot = True
        await world.until(lambda: "entries are missing" in world.store.warnings.get("snapshot", ""))
    assert await world.restored() == sorted(rows)
