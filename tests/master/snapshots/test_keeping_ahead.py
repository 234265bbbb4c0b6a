"""The old versions that are kept ahead of a run of changes."""

import pytest

from tests.master.snapshots.test_snapshots import copy_of, overwrite
from tests.support.master import on_both_stores

FILES = 120


@pytest.fixture
async def before(root):
    """Every other file lies outside the snapshot."""
    await root.turn_trash_off()
    for folder in ("in", "out"):
        await root.mkdir(folder)
    for number in range(FILES):
        for folder in ("in", "out"):
            await root.write(f"{folder}/{number}", number + 1)
    for position in range(0, 20, 2):
        await overwrite(root, "in/50", position, 1)
    copy = await copy_of(root, "in")
    await root.mkdir("in/.snapshots/s")
    return copy


def kept(master):
    sql = """SELECT n.name FROM old_names n JOIN entries e ON e.ino = n.parent
        WHERE e.name = ? ORDER BY n.kept_as"""
    return [[int(name) for name in master.term.store.column(sql, f)] for f in (b"in", b"out")]


@on_both_stores
async def test_a_run_of_changes_keeps_most_versions_ahead(master, root, before):
    found_kept = 0
    for number in range(FILES):
        inside, outside = kept(master)
        assert len(inside) <= 3 * number and outside == []
        assert number > 50 or 50 not in inside  # its map is long
        found_kept += number in inside
        await root.change(f"in/{number}", mode=0o600)
        await overwrite(root, f"in/{number}", 0, 5)
    assert found_kept > FILES / 2
    assert await copy_of(root, "in/.snapshots/s") == before


async def test_scattered_changes_keep_only_their_own(master, root, before):
    numbers = [(number * 53) % FILES for number in range(40)]
    for number in numbers:
        await root.change(f"in/{number}", mode=0o600)
    assert kept(master) == [numbers, []]


async def test_a_change_that_fails_keeps_nothing(master, root, before):
    tree, count = master.term.tree, master.term.tree.count
    inos = [(await root.stat(f"in/{number}")).ino for number in range(40)]
    top = (await root.stat("in/.snapshots/s")).ino
    with pytest.raises(ZeroDivisionError), master.term.store.transaction():
        for ino in inos:
            tree.update(ino, mode=0o100600)
        rolled_back = tree.stored(tree.child(top, b"0").ino)
        raise ZeroDivisionError
    assert (kept(master), tree.count, tree.find(rolled_back)) == ([[], []], count, None)
    await root.remove("in/1")
    assert await copy_of(root, "in/.snapshots/s") == before
    assert tree.count == master.count("inodes")
