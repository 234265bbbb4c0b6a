"""Removed files wait in a queue for their copies, and nobody can tell."""

import contextlib
import errno
import os
import random
import stat
from pathlib import PurePath

import pytest
import trio

from sectorfs.errors import SectorError
from sectorfs.master.fs.trash import queue
from sectorfs.master.replicas.fsck import check_metadata
from sectorfs.protocol import files, namespace
from sectorfs.protocol.quotas import ListUsage
from tests.master.fs.test_trash import NOON, TODAY, WallClock, remove_tree, totals
from tests.support.master import on_both_stores, open_master, refused


@pytest.fixture
async def root(master, root):
    WallClock(master)
    return root


async def tree_at(user, path):
    attr = await user.stat(path)
    facts = attr.mode, attr.nlink, attr.size, attr.allocated, attr.has_xattrs
    if not stat.S_ISDIR(attr.mode):
        return *facts, attr.mtime, attr.ctime
    return *facts, {name: await tree_at(user, f"{path}/{name}") for name in await user.names(path)}


async def play(database, seed):
    """Returns all that a user saw, and how many files the queue held at most."""

    def any_path(last):
        return "/".join([*chance.choices("ab", k=chance.randrange(3)), chance.choice(last)])

    async def write(*, is_fresh):
        for above in PurePath(one).parents[-2::-1]:
            with contextlib.suppress(SectorError):
                await user.mkdir(str(above))
        await user.write(one, step + 1)
        if is_fresh:
            await user.change(one, mtime=clock[0])

    async def restart():
        await master.term.store.synced()
        await master.restart()
        master.term.tree.now = lambda: clock[0]
        await user.connect()

    chance, clock, seen, most = random.Random(seed), [NOON], [], 0
    weighted = [
        (8, lambda: write(is_fresh=False)),
        (5, lambda: write(is_fresh=True)),
        (1, lambda: user.set_xattr(one, b"user.note", b"%d" % step)),
        (1, lambda: user.link(one, other)),
        (3, lambda: user.rename(one, other)),
        (1, lambda: user.rename(folder, any_path("ab"))),
        (8, lambda: user.remove(one)),
        (3, lambda: remove_tree(user, folder)),
        (1, lambda: user.change(folder, mode=chance.choice([0o700, 0o755]))),
        (0.3, lambda: user.rename(f"{TODAY}/{folder}", folder)),
        (0.3, lambda: remove_tree(user, f"{TODAY}/{folder}")),
        (0.3, lambda: tree_at(user, TODAY)),
        (0.1, restart),
    ]
    async with open_master(database) as master:
        master.term.tree.now = lambda: clock[0]
        user = await master.visit()
        for step in range(400):
            clock[0] += chance.choice([10**6, 10**6, 3 * 10**9])
            names = ["f", "g", "h", "i.lock", "a", "f.~1~"]
            one, other, folder = any_path(names), any_path(names), any_path("ab")
            (operation,) = chance.choices([op for _, op in weighted], [w for w, _ in weighted])
            try:
                result = await operation()
                seen.append((step, result if type(result) is tuple else None))
            except SectorError as error:
                seen.append((step, error.errno))
            most = max(most, master.count("queued_files"))
        assert not any(check_metadata(master.term.replicas.state))
        await trio.sleep(9)
        return [*seen, await tree_at(user, TODAY), totals(master)], most


@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 2))))
def test_the_trash_is_the_same_as_without_a_queue(tmp_path, monkeypatch, seed):
    def run(name):
        clock = trio.testing.MockClock(autojump_threshold=0)
        return trio.run(play, str(tmp_path / name), seed, clock=clock)

    monkeypatch.setattr(queue, "PAUSE_SECONDS", 2.5)
    queued, most = run("queued.db")
    monkeypatch.setattr(queue, "MOST_QUEUED", 0)
    assert run("direct.db") == (queued, 0)
    assert most > 2


@on_both_stores
async def test_queued_files_outlast_a_crash_and_are_counted_meanwhile(master, root):
    await root.mkdir("d")
    for size in range(1, 41):
        await root.write(f"d/{size}", size)
    await root.set_xattr("d/7", b"user.note", b"kept")
    before = await tree_at(root, "d")
    await remove_tree(root, "d")
    await master.restart()
    assert (master.count("queued_files"), totals(master)) == (40, (40, 820))
    assert not any(check_metadata(master.term.replicas.state))
    await root.connect()
    await root.rename(f"{TODAY}/d", "d")
    after = await tree_at(root, "d")
    assert {n: f[:-1] for n, f in after[-1].items()} == {n: f[:-1] for n, f in before[-1].items()}


async def test_they_are_copied_at_a_pause_or_after_a_while(master, root):
    for number in range(200):
        await root.write(str(number))
    await root.remove("0")
    await trio.sleep(3 * queue.PAUSE_SECONDS)
    assert master.count("queued_files") == 0
    lengths = []
    for number in range(1, 200):
        await root.remove(str(number))
        await trio.sleep(0.1)
        lengths.append(master.count("queued_files"))
    assert 50 < max(lengths) <= 10 * queue.LONGEST_DELAY + 1


async def test_a_full_queue_takes_no_more_and_loses_nothing(master, root, monkeypatch):
    monkeypatch.setattr(queue, "MOST_QUEUED", 2)
    for name in "abcd":
        await root.write(name)
        await root.remove(name)
    assert master.count("queued_files") == 2
    assert await root.names(TODAY) == [*"abcd"]


async def test_a_queued_file_cannot_be_reached_by_its_number(master, root):
    for kind, fields in ((files.Open, {"write": True}), (namespace.SetAttr, {"mode": 0o777})):
        ino = (await root.write(kind.__name__)).ino
        await root.remove(kind.__name__)
        assert master.count("queued_files") == 1
        with refused(errno.ESTALE):
            await root.ask(kind, ino, **fields)


async def test_a_folder_that_was_found_earlier_shows_them_and_is_not_empty(master, root):
    await root.mkdir("d")
    for name in "abc":
        await root.write(f"d/{name}")
    await root.remove("d/a")
    day, folder = (await root.stat(TODAY)).ino, (await root.stat(f"{TODAY}/d")).ino
    await root.remove(f"{TODAY}/d/a")
    await root.remove("d/b")
    with refused(errno.ENOTEMPTY):
        await root.ask(namespace.Remove, day, b"d", True)
    await root.remove("d/c")
    assert (await root.ask(namespace.Lookup, folder, b"c")).size == 10


async def test_requests_about_live_files_do_not_wait_for_them(master, root):
    await root.mkdir("d")
    for name, size in (("d/linked", 20), ("f", 103)):
        await root.write(name, size)
    await root.remove("d/linked")
    await root.link(f"{TODAY}/d/linked", "back")
    await root.remove("f")
    await root.ask(namespace.GetAttr, (await root.stat("back")).ino)
    await root.set_xattr("d", b"user.sector.replication", b"2")
    assert [usage.trash_size for usage in await root.ask(ListUsage)] == [123]
    assert master.count("queued_files") == 1


async def test_a_close_that_is_sent_again_does_not_erase_one(root):
    await root.write("f")
    opened = await root.open("f")
    await root.close(opened)  # whose reply is lost with the connection
    await root.remove("f")
    await root.connect(handles=[opened.handle])
    await root.close(opened)
    assert (await root.stat(f"{TODAY}/f")).allocated == 10


async def test_a_create_that_is_sent_again_cannot_write_to_one(master, root, bob):
    create = root.numbered(files.Create(root.caller, namespace.ROOT_INO, b"f", 0o666))
    await root.call(create)  # whose reply is lost with the connection
    await root.connect()
    await bob.remove("f")
    assert master.count("queued_files") == 1
    opened = await root.call(create)
    with refused(errno.ESTALE):
        await root.commit(opened)
    await root.close(opened)
    assert (await root.stat(f"{TODAY}/f")).size == 0


@pytest.mark.parametrize("order", ["removed first", "and a crash", "policy first"])
async def test_they_get_the_copies_that_their_folder_has_just_asked_for(master, root, order):
    await root.mkdir("d")
    await root.write("d/f")
    for number in range(30):
        await root.make(str(number), stat.S_IFIFO)
    if order != "policy first":
        await root.remove("d/f")
    await root.set_xattr("d", b"user.sector.replication", b"5")
    if order == "policy first":
        await root.remove("d/f")
    for number in range(30):  # so that the walk ends before the removals pause
        await root.remove(str(number))
        await trio.sleep(0.1)
    if order == "and a crash":
        await master.restart()
    await trio.sleep(30)
    counts = master.term.replicas.state.catalog.counts
    assert {cohort.policy.replication for cohort, count in counts.items() if count} == {5}


async def test_a_change_that_fails_leaves_the_queue_as_it_was(master, root):
    for name in "ab":
        await root.write(name)
    await root.remove("a")
    fs, top = master.term.fs, namespace.ROOT_INO
    with pytest.raises(ZeroDivisionError), fs.store.transaction():
        fs.links.remove(None, (top, b"b"), fs.tree.child(top, b"b"))
        list(fs.trash.queue.complete_all())
        raise ZeroDivisionError
    assert (master.count("queued_files"), totals(master)) == (1, (1, 10))
    assert (await root.names(TODAY), await root.names("/")) == (["a"], [".jobs", "b"])


async def test_a_temporary_file_is_set_aside_while_it_is_still_queued(master, root):
    wall = master.term.tree.now
    await root.mkdir("p")
    for name in ("db", "scratch"):
        await root.write(f"p/{name}")
    await root.change("p/scratch", mtime=wall())
    await root.remove("p/scratch")
    wall.time += 5 * 10**9
    await root.remove("p/db")
    assert master.count("queued_files") == 2
    await root.remove("p", folder=True)
    found = [await root.names(f"{TODAY}/{name}") for name in ("p", "p.~earlier~")]
    assert found == [["db"], ["scratch"]]
