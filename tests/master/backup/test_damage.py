"""Damage to the master's database: it stays out of the backup, is named, and costs nothing."""

import errno
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
import trio

from sectorfs.cli.processes import Blocked
from sectorfs.master.backup.salvage import SalvagedDatabase
from sectorfs.master.backup.snapshots import DatabaseSnapshots
from sectorfs.master.meta.store.damage import verify
from sectorfs.master.meta.store.database import DatabaseDamaged
from tests.support.cluster import Cluster
from tests.support.damage import PAGE_BYTES, middle_leaf, pages_of, zero_page
from tests.support.master import refused
from tests.support.waiting import wait_for


async def test_a_damaged_page_never_reaches_the_backup(world):
    path, slave = world.folder / "metadata.db", world.slaves["slave-1"]
    with pytest.raises(DatabaseDamaged):
        async with world.master():
            await world.change(40, size=1000)
            rows = await world.backed_up()
            await world.until(world.backup.is_complete)
            before = slave.snapshots()
            zero_page(path, middle_leaf(path, "inodes"))
            await world.next_snapshot()
            await trio.sleep(60)
    assert slave.snapshots() == before
    assert await world.restored() == rows


async def test_a_snapshot_that_was_sent_damaged_is_passed_over(world, monkeypatch):
    async def damage_instead(path):
        zero_page(path, middle_leaf(path, "inodes"))

    async with world.master():
        await world.change(40, size=1000)
        rows = await world.backed_up()
        monkeypatch.setattr("sectorfs.master.backup.snapshots.verify", damage_instead)
        await world.next_snapshot()
    assert await world.restored() == rows


async def killed_with_unsent_commits(world):
    async with world.master():
        await world.change(5, size=1000)
        sent = await world.backed_up()
        for size in (100, 100, 6000):
            world.tree.make(0o120777, 0, 0, 1, target=b"x" * size)
            world.store.commit()
        return sent, world.store.rows("SELECT * FROM inodes")


async def test_whichever_page_is_zeroed_a_restore_lacks_nothing_or_says_so(world):
    sent, rows = await killed_with_unsent_commits(world)
    sound, path = world.folder / "metadata.db", world.folder / "damaged.db"
    journal = {
        1,
        *(p for k in ("leaf", "internal", "overflow") for p in pages_of(sound, "backup_log", k)),
    }
    journal |= {*pages_of(sound, "sqlite_schema"), *pages_of(sound, "sqlite_master")}
    for page in range(1, sound.stat().st_size // PAGE_BYTES + 1):
        zero_page(shutil.copy(sound, path), page)
        restored = await world.restored(salvaged=SalvagedDatabase(path))
        assert restored == rows or (page in journal and world.lacks), page
        assert restored == rows[: max(len(restored), len(sent))]


async def test_a_damaged_commit_in_the_journal_is_not_sent_but_a_snapshot_is(world):
    _, rows = await killed_with_unsent_commits(world)
    path = world.folder / "metadata.db"
    with closing(sqlite3.connect(path)) as database, database:
        sql = "SELECT position, statements FROM backup_log ORDER BY position DESC"
        position, stored = database.execute(sql).fetchone()
        flipped = stored.replace(b"xxx", b"xyx", 1)
        database.execute(
            "UPDATE backup_log SET statements = ? WHERE position = ?", (flipped, position)
        )
    assert await world.restored(salvaged=SalvagedDatabase(path)) == rows[:-1]
    assert "last 1 commit" in world.lacks
    async with world.master():
        await world.backed_up()
    assert await world.restored() == rows


async def test_a_damaged_index_is_found(world):
    await killed_with_unsent_commits(world)
    await verify(path := world.folder / "metadata.db")
    zero_page(path, middle_leaf(path, "entries_by_ino"))
    with pytest.raises(DatabaseDamaged):
        await verify(path)


async def test_the_zeroed_end_of_a_long_value_is_found_and_kept_from_the_backup(world):
    path = world.folder / "metadata.db"
    async with world.master():
        for name, value in ((b"zeros", bytes(9000)), (b"text", b"x" * 9000)):
            world.store.write("INSERT INTO xattrs VALUES (1, ?, ?)", name, value)
        await world.backed_up()
    await verify(path)
    zero_page(path, pages_of(path, "xattrs", "overflow")[1])
    with pytest.raises(DatabaseDamaged, match="xattrs_repeated"):
        await verify(path)
    with refused(errno.EBADMSG):
        async with DatabaseSnapshots.of_sqlite(path).open():
            pass


@pytest.mark.parametrize("table", ["inodes", "slices", "extents"])
async def test_a_flipped_bit_in_what_decides_a_files_bytes_is_found(world, table):
    path, numbers = (
        world.folder / "metadata.db",
        {"inodes": 71_111, "slices": 72_222, "extents": 73_333},
    )
    async with world.master():
        world.store.write("UPDATE inodes SET size = ? WHERE ino = 1", numbers["inodes"])
        world.store.write("INSERT INTO slices VALUES (1, 0, 1, x'01', ?)", numbers["slices"])
        world.store.write("INSERT INTO extents VALUES (x'01', 1, ?, 1, '')", numbers["extents"])
        world.store.commit()
    start = (middle_leaf(path, table) - 1) * PAGE_BYTES
    content = bytearray(path.read_bytes())
    content[content.index(numbers[table].to_bytes(3), start, start + PAGE_BYTES) + 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DatabaseDamaged):
        await verify(path)


@pytest.mark.parametrize(
    ("table", "sql", "value"),
    [
        ("inodes", "UPDATE inodes SET mtime = ? WHERE ino = 1", 1_500_000_000_123_456_789),
        ("inodes", "UPDATE inodes SET target = ? WHERE ino = 1", b"../some/target"),
        ("xattrs", "INSERT INTO xattrs VALUES (1, x'61', ?)", b"some value"),
    ],
)
async def test_a_flipped_bit_in_a_time_a_target_or_an_xattr_is_found(world, table, sql, value):
    path, stored = world.folder / "metadata.db", value.to_bytes(8) if "mtime" in sql else value
    async with world.master():
        world.store.write(sql, value)
        world.store.commit()
    start = (middle_leaf(path, table) - 1) * PAGE_BYTES
    await verify(path)
    content = bytearray(path.read_bytes())
    content[content.index(stored, start, start + PAGE_BYTES) + 5] ^= 1
    path.write_bytes(content)
    with pytest.raises(DatabaseDamaged):
        await verify(path)


def test_up_status_and_fsck_name_the_damage_and_a_way_out_that_works():
    def way_out(command):
        done = cluster.sector(command, check=False)
        assert done.returncode and "is damaged" in done.stderr
        return re.search("`(.*)`", done.stderr)[1]

    with Cluster(compute=False, mounted=False, slaves=1) as cluster:
        database, note = cluster.folder / "master" / "metadata.db", cluster.home / "note"
        note.write_text("acknowledged")
        cluster.sector("put", note, "/note")
        cluster.stop()
        zero_page(database, middle_leaf(database, "backup_log"))
        for _ in range(2):
            with pytest.raises(Blocked, match=r"is damaged .* `sector restore --dir"):
                cluster.up()
        restore, up = way_out("status").split(" && ")
        assert up == f"sector up --dir {cluster.folder}"
        assert cluster.log_file("master").read_text().count("not serving") == 1
        cluster.shell(restore, cwd=cluster.home)
        cluster.up()
        cluster.sector("scrub", "--wait")  # for the restored database's first backup

        # This time it happens under a running master, which has the page in its cache.
        cluster.sector("put", note, "/other")
        zero_page(database, middle_leaf(database, "slices"))
        assert way_out("fsck").startswith(restore)
        key = ["--key-file", cluster.recovery_key]
        done = cluster.sector("restore", "--master", cluster.config_file("master"), *key)
        assert "Restored 2 files" in done.stdout and not done.stderr
        wait_for(lambda: not cluster.sector("status", check=False).returncode, "the master")
        for name in ("note", "other"):
            cluster.sector("get", f"/{name}", copy := cluster.home / f"{name}.copy")
            assert copy.read_text() == "acknowledged"


def test_an_emptied_database_and_damaged_accounts_are_each_restored_as_advised():
    with Cluster(compute=False, mounted=False, slaves=1) as cluster:
        (note := cluster.home / "note").write_text("acknowledged")
        cluster.sector("put", note, "/note")
        cluster.sector("user", "add", "ana", "--uid", "2001", input="a long password\n")

        state = cluster.folder / "security" / "state.json"
        state.write_bytes(state.read_bytes().replace(b":2001", b":2003"))
        assert "`sector restore --dir" in cluster.sector("user", "list", check=False).stderr
        done = cluster.sector("restore", "--dir", cluster.folder)
        assert "is sound" in done.stdout and "Restored the accounts" in done.stdout
        assert "2001" in cluster.sector("user", "list").stdout

        wait_for((cluster.folder / "master" / "metadata.db.slaves").exists)
        cluster.stop(["master"])
        (cluster.folder / "master" / "metadata.db").write_bytes(b"")
        with pytest.raises(Blocked, match=r"is damaged \(the file is empty"):
            cluster.up()
        key = ["--key-file", cluster.recovery_key]
        cluster.sector("restore", "--master", cluster.config_file("master"), *key)
        cluster.up()
        cluster.sector("get", "/note", copy := cluster.home / "copy")
        assert copy.read_text() == "acknowledged"
