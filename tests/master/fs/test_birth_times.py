"""An inode's birth time never changes, and its copies in snapshots and the trash keep it."""

import contextlib
import stat

import trio

from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import ListFolder
from tests.support.master import on_both_stores, open_database


async def test_the_birth_time_outlasts_changes_snapshots_and_the_trash(master, alice):
    folder = await alice.mkdir("d")
    made = await alice.make("d/f", stat.S_IFREG | 0o644)
    assert (folder.btime, made.btime) == (folder.ctime, made.ctime)
    await alice.mkdir("d/.snapshots/s")
    await alice.write("d/f")
    await alice.change("d/f", atime=1, mtime=2)
    await alice.rename("d/f", "d/g")
    await master.restart()
    await alice.connect()
    (listed,) = (await alice.ask(ListFolder, folder.ino)).entries
    assert listed.attr.btime == made.btime < listed.attr.ctime
    assert (await alice.stat("d/.snapshots/s/f")).btime == made.btime
    await alice.remove("d/g")
    await trio.sleep(2)
    (day,) = await alice.names(".trash")
    assert (await alice.stat(f".trash/{day}/d")).btime == folder.btime
    assert (await alice.stat(f".trash/{day}/d/g")).btime == made.btime


@on_both_stores
async def test_an_inode_of_the_first_schema_has_no_birth_time(database):
    first = {part: text.split("-- version 2")[0] for part, text in installed_schemas().items()}
    with contextlib.closing(open_database(database)) as old:
        migrate(old, first)
        old.execute("BEGIN")
        row = 1000, stat.S_IFREG, 0, 0, 0, 0, 0, 0, 7, 8, 9, 1, 0, 1, 0, 0, 0, 0, -1, b""
        old.execute(f"INSERT INTO inodes VALUES ({', '.join('?' * len(row))})", row)
        old.commit()
    with contextlib.closing(open_database(database)) as upgraded:
        attr = Tree(Store(upgraded)).get(1000).attr
        assert (attr.ctime, attr.btime, attr.flags) == (9, 0, 0)
