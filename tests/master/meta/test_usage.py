"""The totals of usage must be what `du` would count, whatever happens to the tree or the master."""

import contextlib
import os
import random
import stat
from collections import Counter

import pytest

from sectorfs.errors import SectorError
from sectorfs.master.meta.usage import recount, totals
from sectorfs.master.replicas.fsck import check_metadata
from sectorfs.protocol import namespace
from sectorfs.protocol.namespace import RENAME_EXCHANGE, ROOT_INO, WORK_INO
from tests.support.master import on_both_stores


def paths_below(tree, top, prefix=""):
    walk = tree.walk(prefix.encode(), tree.get(top))
    found = {path.decode(): inode for path, inode in walk if not path.startswith(b"/.")}
    return dict(sorted(found.items()))


def du(tree, folder):
    """The bytes and the inodes below the folder, by owner."""
    sizes, files = Counter(), Counter()
    inodes = {inode.ino: inode for _, inode in tree.walk(b"", tree.get(folder))}
    trash = {top for top in tree.usage.tops - {ROOT_INO, folder} if top in inodes}
    for inode in inodes.values():
        is_live = not trash or any(
            trash.isdisjoint(each.ino for each in tree.lineage(parent))
            for parent in tree.folders_of(inode)
        )
        if inode.ino != folder and inode.ino not in trash and is_live:
            sizes[inode.uid] += inode.allocated
            files[inode.uid] += 1
    return {uid: (sizes[uid], files[uid]) for uid in files}


def assert_usage_is_du(master):
    tree = master.term.tree
    for folder in master.term.store.column("SELECT ino FROM inodes WHERE mode / 4096 = 4"):
        kept = {uid: each[:2] for uid, each in tree.usage.totals.by_owner(folder).items()}
        assert kept == du(tree, folder), tree.path(folder)


async def change_at_random(master, root, chance):
    tree = master.term.tree
    live = paths_below(tree, ROOT_INO)
    trashed = list(paths_below(tree, master.term.fs.trash.area.top, ".trash"))
    folders = [path for path, inode in live.items() if inode.is_folder]
    files = [path for path, inode in live.items() if inode.is_file] or ["missing"]
    one, other, file = chance.choice(list(live)), chance.choice(list(live)), chance.choice(files)
    new = f"{chance.choice(folders)}/{chance.choice('abcd')}"

    async def write_at():
        opened = await root.open(file, write=True)
        await root.commit(opened, chance.randrange(300), chance.randrange(1, 100))
        await root.close(opened)

    weighted = [
        (4, lambda: root.mkdir(new)),
        (4, lambda: root.write(new, chance.randrange(1, 1000))),
        (2, write_at),
        (1, lambda: root.change(file, size=chance.randrange(200))),
        (1, lambda: root.change(one, uid=chance.choice([0, 5, 6]))),
        (1, lambda: root.set_xattr(one, b"user.sector.replication", b"1")),
        (5, lambda: root.link(file, new)),
        (3, lambda: root.remove(file)),
        (2, lambda: root.remove(chance.choice(folders), folder=True)),
        (3, lambda: root.rename(one, new)),
        (4, lambda: root.rename(chance.choice(folders), new)),
        (2, lambda: root.rename(one, other, RENAME_EXCHANGE)),
        (2, lambda: root.rename(chance.choice(trashed), new)),
        (0.5, lambda: root.remove(chance.choice(trashed))),
        (0.3, lambda: root.mkdir(f"{chance.choice(folders)}/.snapshots/{chance.random()}")),
    ]
    weights, actions = zip(*weighted, strict=True)
    with contextlib.suppress(SectorError):
        await chance.choices(actions, weights)[0]()


def complaints(master):
    return list(filter(None, check_metadata(master.term.replicas.state)))


@on_both_stores
@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 1))))
async def test_usage_is_what_du_counts_after_random_changes_and_crashes(
    master, root, monkeypatch, seed
):
    monkeypatch.setattr(totals, "LONGEST_LOG", 60)
    chance = random.Random(seed)
    for step in range(1, 301):
        await change_at_random(master, root, chance)
        if not step % 75:
            await master.restart()
            await root.connect()
        if not step % 25:
            assert_usage_is_du(master)
    assert master.count("usage_links") > 0 and master.count("folder_usage") > 0
    assert master.count("usage_log") < 60


async def test_fsck_finds_nothing_wrong_while_the_tree_changes(master, root, monkeypatch):
    monkeypatch.setattr(recount, "PAGE", 4)
    chance = random.Random(2)
    for _ in range(200):
        await change_at_random(master, root, chance)
    steps = 0
    for found in recount.Recount(master.term.store, master.term.tree.usage).run():
        assert found is None
        steps += 1
        await change_at_random(master, root, chance)
    assert steps > 30


@pytest.mark.parametrize("damage", ["size = size + 1", "uid = 7"])
async def test_fsck_reports_a_wrong_total_and_corrects_it(master, root, monkeypatch, damage):
    monkeypatch.setattr(totals, "LONGEST_LOG", 1)
    folder = await root.mkdir("d")
    await root.write("d/f", 100)
    master.term.store.write(f"UPDATE folder_usage SET {damage} WHERE folder = ?", folder.ino)
    assert "in '/d' was " in complaints(master)[0]
    assert complaints(master) == []
    assert_usage_is_du(master)


async def test_a_database_from_before_usage_is_counted_when_it_is_opened(master, root):
    chance = random.Random(3)
    for _ in range(100):
        await change_at_random(master, root, chance)
    await root.mkdir("x")
    await root.write("x/f")
    await root.link("x/f", "g")
    links, store = master.count("usage_links"), master.term.store
    store.commit()
    for table in ("folder_usage", "usage_log", "usage_links", "quotas"):
        store.database.execute(f"DROP TABLE {table}")
    store.database.execute("DELETE FROM versions WHERE part = 'usage'")
    await master.restart()
    assert master.count("usage_links") == links > 0
    assert_usage_is_du(master)


async def test_a_removed_tree_in_the_work_area_counts_for_nobody_at_once(master, root):
    run = await root.ask(namespace.MakeNode, WORK_INO, b"run-1", stat.S_IFDIR | 0o700)
    kept = await root.ask(namespace.MakeNode, WORK_INO, b"kept", stat.S_IFDIR | 0o700)
    inner = await root.ask(namespace.MakeNode, run.ino, b"d", stat.S_IFDIR | 0o700)
    await root.call(await root.file(inner.ino, b"only"))
    linked = await root.call(await root.file(inner.ino, b"linked"))
    await root.ask(namespace.Link, linked.ino, kept.ino, b"linked")
    usage = master.term.tree.usage.totals
    assert usage.of(WORK_INO)[:2] == (20, 5)
    await root.ask(namespace.RemoveTree, b"run-1")
    assert usage.of(WORK_INO)[:2] == (10, 2)
    assert complaints(master) == []


async def test_a_commit_adds_one_statement_however_deep_the_file_lies(master, root):
    for depth in range(1, 9):
        await root.mkdir("/".join("d" * depth))
    logged = []
    master.term.store.on_commit = lambda _, log: logged.extend(s for s, _ in log if "usage" in s)
    await root.create("/".join("d" * 9))
    assert len(logged) == 1
