"""What is too large to enter the trash in one step: a replaced output, and a fragmented file."""

import errno
import stat

import pytest
import trio

from sectorfs.master.fs.trash import backlog, queue, trees
from sectorfs.master.meta.store.sets import SET_SIZE
from sectorfs.protocol import files, namespace
from sectorfs.protocol.extents import Slice
from sectorfs.protocol.namespace import ROOT_INO, TRASH_XATTR
from sectorfs.protocol.quotas import QUOTA_XATTR
from sectorfs.protocol.trees import ListEntries
from tests.master.fs.test_trash import TODAY, WallClock, described, rows, totals
from tests.master.jobs.test_claims import prepare
from tests.support.master import ALICE, on_both_stores, refused

PIECES = 2 * backlog.SLICES_AT_ONCE + 5
STEP_SECONDS = 1.0


@pytest.fixture
async def wall(master, monkeypatch):
    """Each step of the background takes a second, and ends in a commit."""

    async def slowly(steps):
        await trio.sleep(STEP_SECONDS)
        for _ in steps:
            await master.term.store.synced()
            await trio.sleep(STEP_SECONDS)

    monkeypatch.setattr(trees, "run_in_turns", slowly)
    return WallClock(master)


@pytest.fixture
async def root(root, wall):
    return root


async def fragmented(user, parent, name):
    extent = await user.extent(PIECES)
    slices = [Slice(2 * number, 1, extent.id, number) for number in range(PIECES)]
    return await user.ask(files.Assemble, parent, name, 0o644, 2 * PIECES, slices, [extent])


async def publish_a_tree(alice, sphered):
    run, publish = await prepare(alice, sphered)
    top = (await sphered.ask(namespace.Lookup, publish.parent, publish.name)).ino
    sub = (await sphered.ask(namespace.MakeNode, top, b"sub", stat.S_IFDIR | 0o750)).ino
    for number in range(SET_SIZE + 2):
        await sphered.call(await sphered.file(sub, b"%d" % number))
    await fragmented(sphered, sub, b"long")
    await sphered.call(publish)
    await sphered.report(run, b".done")
    await alice.link("out/sub/long", "out/again")
    await alice.set_xattr("out/sub", b"user.note", b"kept")


async def overwrite(alice, sphered):
    _, publish = await prepare(alice, sphered, overwrite=True)
    await sphered.call(publish)


async def restarted(master):
    await master.restart()
    WallClock(master)
    return await master.visit(ALICE)


@on_both_stores
async def test_a_replaced_output_is_whole_when_it_is_looked_at(master, alice, bob, sphered):
    await publish_a_tree(alice, sphered)
    await alice.remove("out/sub/0")
    before = await described(alice, "out")
    await overwrite(alice, sphered)
    await bob.write("others")
    await bob.remove("others")
    assert await bob.names(TODAY) == ["others", "out", "out.~1~"]
    assert master.count("unfinished_copies") == 1
    assert await described(alice, f"{TODAY}/out") == before


async def test_a_link_from_outside_can_be_written_meanwhile(alice, sphered):
    await publish_a_tree(alice, sphered)
    await alice.link("out/sub/1", "mine")
    await overwrite(alice, sphered)
    await alice.commit(await alice.open("mine", write=True), 10)
    assert [(await alice.stat(path)).size for path in ("mine", f"{TODAY}/out/sub/1")] == [20, 10]


async def test_a_job_s_listing_of_it_waits_too(alice, sphered):
    await publish_a_tree(alice, sphered)
    await overwrite(alice, sphered)
    day = await alice.ask(ListEntries, [(await alice.stat(TODAY)).ino])
    listed = await alice.ask(ListEntries, [entry.ino for entry in day.entries])
    assert len(listed.entries) == 3


@pytest.mark.parametrize("seconds", [0, 2.5, 4.5])
async def test_a_restore_waits_for_all_of_it_even_across_a_restart(master, alice, sphered, seconds):
    await publish_a_tree(alice, sphered)
    before = await described(alice, "out")
    await overwrite(alice, sphered)
    await trio.sleep(seconds)
    assert master.count("unfinished_copies")
    alice = await restarted(master)
    await alice.rename(f"{TODAY}/out", "back")
    assert master.count("unfinished_copies") == 0
    assert await described(alice, "back") == before


@pytest.mark.parametrize("change", ["write", "remove"])
async def test_what_is_done_to_a_replaced_output_stays_out_of_the_trash(
    root, alice, sphered, change
):
    await publish_a_tree(alice, sphered)
    before, sub = await described(alice, "out"), await alice.stat("out/sub")
    opened = await alice.open("out/sub/1", write=True)
    lease = await alice.call(files.TakeLease(opened.handle))
    await overwrite(alice, sphered)
    if change == "write":
        assert (await alice.commit(opened, 5, 10, lease)).size == 15
    else:
        with refused(errno.ENOENT):
            await root.ask(namespace.Remove, sub.ino, b"1")
    assert await described(alice, f"{TODAY}/out") == before


@pytest.mark.parametrize(("top", "sub", "kept"), [(b"0", b"1d", "sub"), (b"1d", b"0", "again")])
async def test_each_folder_of_an_output_says_whether_it_is_kept(alice, sphered, top, sub, kept):
    await publish_a_tree(alice, sphered)
    await alice.set_xattr("out", TRASH_XATTR, top)
    await alice.set_xattr("out/sub", TRASH_XATTR, sub)
    await overwrite(alice, sphered)
    await trio.sleep(20)
    assert [name for name in await alice.names(f"{TODAY}/out") if "part" not in name] == [kept]


@on_both_stores
async def test_a_fragmented_file_is_copied_in_steps_and_all_its_rows_come_back(
    master, alice, bob, wall
):
    empty = rows(master)
    await alice.mkdir("d")
    await fragmented(alice, (await alice.stat("d")).ino, b"long")
    before, opened = await described(alice, "d/long"), await alice.open("d/long", write=True)
    await alice.remove("d/long")
    await trio.sleep(1.5 * STEP_SECONDS)
    assert master.count("slices") == PIECES + backlog.SLICES_AT_ONCE
    assert totals(master) == (1, PIECES)
    with refused(errno.ESTALE):
        await alice.ask(files.GetLayouts, list(master.term.fs.trash.backlog.copies))
    assert (await alice.commit(opened, 2 * PIECES - 100, 100)).nlink == 0
    assert await described(alice, f"{TODAY}/d/long") == before
    await alice.close(opened)
    await alice.remove("d", folder=True)
    await wall.pass_by(8 * 86400)
    assert rows(master) == empty


async def test_a_copy_may_expire_before_it_is_complete(master, alice, wall):
    empty = rows(master)
    await fragmented(alice, ROOT_INO, b"long")
    await alice.remove("long")
    await trio.sleep(1.5 * STEP_SECONDS)
    await wall.pass_by(8 * 86400)
    assert rows(master) == empty


async def test_a_removal_waits_while_the_backlog_is_full(master, alice, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_UNFINISHED", 1)
    monkeypatch.setattr(queue, "MOST_QUEUED", 0)
    for name in "ab":
        await fragmented(alice, ROOT_INO, name.encode())
        await alice.remove(name)
    assert (master.count("unfinished_copies"), totals(master)) == (1, (2, 2 * PIECES))


async def test_a_replaced_output_comes_back_with_its_quotas(root, alice, sphered):
    await publish_a_tree(alice, sphered)
    await root.set_xattr("out", QUOTA_XATTR, b"2G")
    await root.set_xattr("out/sub", QUOTA_XATTR, b"1G")
    await overwrite(alice, sphered)
    await alice.rename(f"{TODAY}/out", "old")
    for path, quota in (("out", b"2G"), ("old", b"2G"), ("old/sub", b"1G")):
        ino = (await alice.stat(path)).ino
        assert await alice.ask(namespace.GetXattr, ino, QUOTA_XATTR) == quota


async def test_a_trash_without_the_table_of_unfinished_copies_is_upgraded(master, alice):
    await alice.write("small")
    await alice.remove("small")
    assert await alice.names(TODAY) == ["small"]
    store = master.term.store
    for added in ("TABLE unfinished_copies", "TABLE queued_files", "INDEX trashed_by_original"):
        store.write_unlogged(f"DROP {added}")
    store.write_unlogged("ALTER TABLE trashed DROP COLUMN original")
    assert store.write("UPDATE versions SET version = 1 WHERE part LIKE '%trash'")
    await store.synced()
    alice = await restarted(master)
    await fragmented(alice, ROOT_INO, b"long")
    await alice.remove("long")
    assert await alice.names(TODAY) == ["long", "small"]
