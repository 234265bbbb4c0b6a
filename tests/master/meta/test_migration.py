"""A database from before usage, flags and ACLs opens with its trash and snapshots whole."""

import contextlib
import sqlite3
from pathlib import Path

from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.protocol import namespace
from sectorfs.protocol.quotas import USAGE_XATTR, ListUsage
from tests.master.fs.test_trash import TODAY, WallClock, described, totals
from tests.support.master import ALICE, open_database, open_master

OLD_VERSIONS = {"backup": 1, "history": 1, "jobs": 1, "replicas": 4, "store": 6, "trash": 1}
KEPT = ("d", "d/.snapshots/s", TODAY)


def copy_into_old_schema(source, target):
    """With only the tables and columns that there were then."""
    schemas = installed_schemas()
    old = {
        part: schemas[part].split(f"-- version {n + 1}\n")[0] for part, n in OLD_VERSIONS.items()
    }
    with contextlib.closing(open_database(target)) as database:
        migrate(database, old)
        tables = set(database.tables()) - {"versions"}
    with contextlib.closing(sqlite3.connect(target)) as connection, connection:
        connection.execute("ATTACH ? AS new", [source])
        for table in tables:
            names = ", ".join(c[1] for c in connection.execute(f"PRAGMA main.table_info({table})"))
            connection.execute(f"REPLACE INTO main.{table} SELECT {names} FROM new.{table}")
        assert dict(connection.execute("SELECT * FROM main.versions")) == OLD_VERSIONS


async def test_the_trash_and_snapshots_survive_and_only_live_files_are_counted(database):
    async with open_master(database) as master:
        WallClock(master)
        await (await master.visit()).change("/", mode=0o777)
        alice = await master.visit(ALICE)
        await alice.mkdir("d")
        await alice.mkdir("d/sub", 0o750)
        for name, size in (("linked", 1), ("changed", 20), ("sub/removed", 300)):
            await alice.write(f"d/{name}", size)
        await alice.link("d/linked", "again")
        await alice.set_xattr("d/sub/removed", b"user.note", b"kept")
        await alice.mkdir("d/.snapshots/s")
        await alice.change("d/changed", size=10)
        await alice.remove("d/sub/removed")
        await alice.remove("d/sub", folder=True)
        before, trash = [await described(alice, path) for path in KEPT], totals(master)
        removed = await described(alice, f"{TODAY}/d/sub")
    copy_into_old_schema(database, old := str(Path(database).with_name("old.db")))
    async with open_master(old) as master:
        WallClock(master)
        alice = await master.visit(ALICE)
        assert [await described(alice, path) for path in KEPT] == before
        assert totals(master) == trash
        (usage,) = await alice.ask(ListUsage)
        assert (usage.size, usage.files, usage.trash_size) == (11, 3, 300)
        await alice.rename(f"{TODAY}/d/sub", "d/sub")
        assert await described(alice, "d/sub") == removed
        folder = (await alice.stat("d")).ino
        assert await alice.ask(namespace.GetXattr, folder, USAGE_XATTR) == b"311 4"
        await alice.remove("d/changed")
        assert await described(alice, KEPT[1]) == before[1]
