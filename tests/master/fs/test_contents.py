import errno

import pytest
import trio
from msgspec.structs import replace

from sectorfs.protocol.extents import Slice
from sectorfs.protocol.files import (
    MAX_FILES_ASSEMBLED,
    MAX_FILES_EMPTIED,
    MAX_SLICES,
    Assemble,
    AssembleFiles,
    Commit,
    EmptyFiles,
    GetLayout,
    GetLayouts,
)
from sectorfs.protocol.namespace import MAX_FILE_SIZE, ROOT_INO, GetAttr
from sectorfs.protocol.sessions import CACHE_SECONDS, Invalidate
from tests.support.master import SESSION_TIMEOUT, on_both_stores, refused


async def fragmented(user, path, count):
    opened = await user.create(path, read=True)
    for first in range(0, count, MAX_SLICES):
        extent = await user.extent(1)
        slices = [Slice(2 * at, 1, extent.id, 0) for at in range(first, count)[:MAX_SLICES]]
        await user.call(Commit(opened.handle, opened.lease.fence, [extent], slices, 2 * count, 1))
    return opened


@on_both_stores
async def test_truncating_gives_space_back_and_growing_leaves_a_hole(master, alice):
    opened = await alice.create("f", read=True)
    await alice.commit(opened, 0, 100)
    await alice.commit(opened, 100, 100)
    await alice.change("f", size=40)
    attr = await alice.change("f", size=MAX_FILE_SIZE)
    layout = (await alice.call(GetLayout(opened.handle))).layout
    assert [(piece.position, piece.length) for piece in layout.slices] == [(0, 40)]
    assert (attr.allocated, layout.end, master.count("extents")) == (40, MAX_FILE_SIZE, 1)
    with refused(errno.EFBIG):
        await alice.change("f", size=MAX_FILE_SIZE + 1)


async def test_long_layouts_come_in_pages_and_long_orphans_go_in_steps(master, root, alice):
    await root.turn_trash_off()
    opened = await fragmented(alice, "f", MAX_SLICES + 10)
    small = await alice.write("g")
    inos = [small.ino, opened.attr.ino, small.ino]
    first = await alice.ask(GetLayouts, inos)
    rest = await alice.ask(GetLayouts, inos[1:], first[-1].layout.end)
    assert [len(one.layout.slices) for one in first + rest] == [1, MAX_SLICES - 1, 11, 1]
    await alice.close(opened)
    await alice.remove("f")
    assert master.count("slices") > MAX_SLICES / 2
    await trio.sleep(2)
    assert (master.count("slices"), master.count("orphans")) == (1, 0)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"size": 5}, errno.EINVAL),
        ({"size": -1}, errno.EINVAL),
        ({"holes": [(5, 1)]}, errno.EINVAL),
        ({"extents": []}, errno.ESTALE),
        ({"fence": 0}, errno.ENOLINK),
    ],
)
async def test_a_bad_commit_changes_nothing(master, alice, change, code):
    opened, extent = await alice.create("f"), await alice.extent(10)
    good = Commit(opened.handle, opened.lease.fence, [extent], [Slice(0, 10, extent.id, 0)], 10, 1)
    with refused(code):
        await alice.call(replace(good, **change))
    assert (await alice.stat("f"), master.count("extents")) == (opened.attr, 0)


async def test_a_copy_shares_extents_and_needs_a_ticket(master, alice, bob):
    await alice.write("secret", mode=0o600)
    slices = (await alice.open("secret")).layout.slices
    with refused(errno.EACCES):
        await bob.ask(Assemble, ROOT_INO, b"copy", 0o644, 10, [replace(slices[0], ticket=None)])
    await alice.ask(Assemble, ROOT_INO, b"copy", 0o644, 10, slices)
    assert (master.count("slices"), master.count("extents")) == (2, 1)


async def test_a_write_drops_set_ids_unless_root_makes_it(root, bob):
    await root.write("f", mode=0o6777)
    opened = await root.open("f", write=True)
    assert (await root.commit(opened)).mode & 0o7777 == 0o6777
    await root.close(opened)
    assert (await bob.commit(await bob.open("f", write=True))).mode & 0o7777 == 0o777


async def test_swapping_slices_outdates_only_the_layout_and_yields_to_a_write(master, alice):
    watcher = await master.visit(caches=True)
    opened = await fragmented(alice, "f", 1)
    ino, term = opened.attr.ino, master.term
    before = (await watcher.open("f")).attr
    await trio.sleep(2 * CACHE_SECONDS)
    old, extent = term.fs.maps.read(ino, 0, 2), await alice.extent(1)
    assert term.fs.contents.swap_slices(ino, old, [Slice(0, 1, extent.id, 0)], [extent])
    assert not term.fs.contents.swap_slices(ino, old, [Slice(0, 1, extent.id, 0)], [extent])
    await trio.sleep(0.1)
    assert watcher.told == [Invalidate([], moved=[ino])]
    assert await alice.stat("f") == before


@on_both_stores
async def test_an_open_file_outlives_its_name_and_a_restart(master, root, alice, bob):
    await root.turn_trash_off()
    await alice.write("f")
    opened = await bob.open("f")
    await master.restart()
    await alice.connect()
    await alice.remove("f")
    await trio.sleep(SESSION_TIMEOUT / 2)
    await bob.connect([opened.handle])
    await trio.sleep(SESSION_TIMEOUT)
    found = await bob.call(GetLayout(opened.handle))
    assert (found.attr.nlink, len(found.layout.slices)) == (0, 1)
    await bob.close(opened)
    with refused(errno.ESTALE):
        await bob.ask(GetAttr, opened.attr.ino)
    assert master.count("extents") == 0


async def test_a_dead_sessions_open_files_give_their_space_back(master, root, alice):
    await root.turn_trash_off()
    await alice.commit(await alice.create("f"))
    await alice.remove("f")
    alice.connection.close()
    await trio.sleep(SESSION_TIMEOUT + 2)
    assert [master.count(table) for table in ("extents", "orphans", "leases")] == [0, 0, 0]


@on_both_stores
async def test_files_that_are_assembled_together_appear_all_or_none(master, alice):
    first, second = [await alice.file(ROOT_INO, name) for name in (b"a", b"b")]
    with refused(errno.EEXIST):
        await alice.call(AssembleFiles([first, second, first]))
    with refused(errno.E2BIG):
        await alice.call(AssembleFiles([first] * (MAX_FILES_ASSEMBLED + 1)))
    made = await alice.call(AssembleFiles([first, second]))
    found = await alice.call(GetLayouts(alice.caller, [attr.ino for attr in made]))
    extents = [each.layout.slices[0].extent for each in found]
    assert extents == [first.extents[0].id, second.extents[0].id]


async def test_files_are_emptied_together_by_one_who_may_write_them_all(master, alice, root):
    files = [await alice.file(ROOT_INO, name) for name in (b"a", b"b")]
    inos = [attr.ino for attr in await alice.call(AssembleFiles(files))]
    foreign = await root.call(await root.file(ROOT_INO, b"c"))

    async def sizes():
        return [each.attr.size for each in await alice.call(GetLayouts(alice.caller, inos))]

    with refused(errno.EACCES):
        await alice.call(EmptyFiles(alice.caller, [*inos, foreign.ino]))
    with refused(errno.E2BIG):
        await alice.call(EmptyFiles(alice.caller, inos[:1] * (MAX_FILES_EMPTIED + 1)))
    assert all(await sizes())
    await alice.call(EmptyFiles(alice.caller, [inos[0], foreign.ino + 1000, inos[1]]))
    assert await sizes() == [0, 0]
