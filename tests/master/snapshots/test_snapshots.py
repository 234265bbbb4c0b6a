"""Snapshots, as the master's requests show them."""

import contextlib
import errno
import os
import random
import stat

import pytest
import trio

from sectorfs.errors import SectorError
from sectorfs.master.fs import snapshots as snapshot_requests
from sectorfs.master.replicas.fsck import check_metadata
from sectorfs.master.snapshots.release import SnapshotRelease
from sectorfs.protocol import changes, files, namespace
from sectorfs.protocol.extents import Slice
from sectorfs.protocol.security import Account
from sectorfs.protocol.sessions import Caller
from sectorfs.protocol.snapshots import SCHEDULE_XATTR, ListSnapshots
from sectorfs.protocol.trees import ListEntries
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, on_both_stores, refused

TABLES = "inodes", "entries", "slices", "extents", "xattrs", "old_versions", "old_names"
HOUR = 3600


async def copy_of(user, path):
    """All that can be seen at and below the path, but for inode numbers."""
    return await _copy(user, await user.stat(path))


async def _copy(user, attr):
    assert await user.ask(namespace.GetAttr, attr.ino) == attr
    facts = {name: getattr(attr, name) for name in attr.__struct_fields__ if name != "ino"}
    for name in await user.ask(namespace.ListXattrs, attr.ino) if attr.has_xattrs else ():
        facts[name] = await user.ask(namespace.GetXattr, attr.ino, name)
    if stat.S_ISREG(attr.mode):
        (found,) = await user.ask(files.GetLayouts, [attr.ino])
        facts["map"] = [(s.position, s.length, s.extent, s.offset) for s in found.layout.slices]
        assert all(piece.slaves for piece in found.layout.slices)
    elif stat.S_ISDIR(attr.mode):
        entries = (await user.ask(namespace.ListFolder, attr.ino)).entries
        facts["names"] = [(entry.name, await _copy(user, entry.attr)) for entry in entries]
        for entry in entries:
            assert await user.ask(namespace.Lookup, attr.ino, entry.name) == entry.attr
    return facts


async def drop(user, path):
    await user.remove(path, folder=True)


async def counts(master):
    await trio.sleep(3)
    return {table: master.count(table) for table in (*TABLES, "snapshots", "orphans")}


async def remove_all(user, path):
    for name in await user.names(path):
        is_folder = stat.S_ISDIR((await user.stat(f"{path}/{name}")).mode)
        if is_folder:
            await remove_all(user, f"{path}/{name}")
        await user.remove(f"{path}/{name}", is_folder)


async def overwrite(user, path, position, length):
    opened = await user.open(path, write=True)
    await user.commit(opened, position, length)
    await user.close(opened)


def policies(master):
    return sorted({c.policy.replication for c in master.term.replicas.state.catalog.counts})


@pytest.mark.parametrize(
    ("database", "seed"),
    [
        *[("sqlite", seed) for seed in range(int(os.environ.get("SECTOR_SEEDS", 2)))],
        ("postgres", 9),
    ],
    indirect=["database"],
)
async def test_each_equals_a_copy_made_at_that_moment_and_all_comes_back(master, root, seed):
    def any_path(last):
        above = chance.choices(
            "ab", k=chance.choice([0, 1, 1, 2] if last == "fg" else [0, 0, 1, 2])
        )
        return "/".join(["top", *above, chance.choice(last)])

    async def take(folder):
        path = f"{folder}/.snapshots/{step}"
        copy = await copy_of(root, f"{folder}/")
        await root.mkdir(path)
        taken[(await root.stat(folder)).ino, b"%d" % step] = copy

    async def drop_one():
        if taken:
            folder, name = chance.choice(list(taken))
            hidden = await root.ask(namespace.Lookup, folder, b".snapshots")
            await root.ask(namespace.Remove, hidden.ino, name, True)
            del taken[folder, name]

    async def compare():
        for (folder, name), copy in taken.items():
            attr = await root.ask(namespace.Resolve, b".snapshots/" + name, False, folder)
            assert await _copy(root, attr) == copy, (step, name)
        assert not any(check_metadata(master.term.replicas.state))
        compared.extend(taken)

    async def restart():
        await master.restart()
        await root.connect()

    chance, taken, compared = random.Random(seed), {}, []
    empty = await counts(master)
    await root.mkdir("top")
    weighted = [
        (6, lambda: root.mkdir(folder)),
        (6, lambda: root.write(one, chance.randint(1, 99))),
        (4, lambda: overwrite(root, one, chance.randrange(99), chance.randint(1, 30))),
        (2, lambda: root.change(one, size=chance.randrange(99))),
        (2, lambda: root.change(one, mode=chance.randrange(0o777))),
        (2, lambda: root.set_xattr(one, b"user.a", chance.choice([None, b"%d" % step]))),
        (5, lambda: root.link(one, other)),
        (5, lambda: root.rename(one, other, chance.choice([0, 0, 2]))),
        (4, lambda: root.rename(folder, any_path("ab"), chance.choice([0, 2]))),
        (4, lambda: root.remove(one)),
        (2, lambda: root.remove(folder, folder=True)),
        (3, lambda: take(chance.choice(["top", folder, folder, folder]))),
        (1, drop_one),
        (1, lambda: trio.sleep(1)),
        (0.1, restart),
    ]
    for step in range(300):
        one, other, folder = any_path("fg"), any_path("fg"), any_path("ab")
        (operation,) = chance.choices([op for _, op in weighted], [w for w, _ in weighted])
        with contextlib.suppress(SectorError):
            await operation()
        if step % 100 == 99:
            await compare()
    assert len(compared) > 2
    while taken:
        await drop_one()
        await trio.sleep(1)
        if len(taken) % 4 == 2:
            await compare()
    assert (await counts(master))["old_versions"] == 0
    await remove_all(root, "top")
    await drop(root, "top")
    for day in await root.names(".trash"):
        await remove_all(root, f".trash/{day}")
        await drop(root, f".trash/{day}")
    assert await counts(master) == empty


@on_both_stores
async def test_it_pins_only_what_lay_in_its_folder(master, root):
    await root.turn_trash_off()
    await root.mkdir("kept")
    await root.mkdir("kept/leaves")
    await root.mkdir("comes")
    for path in ("kept/leaves/f", "comes/f", "outside", "linked"):
        await root.write(path)
    await root.link("linked", "kept/link")
    before, copy = await counts(master), await copy_of(root, "kept")
    await root.mkdir("kept/.snapshots/s")
    assert await counts(master) == before | {"snapshots": 1}

    await root.rename("kept/leaves", "left")
    await root.rename("comes", "kept/came")
    await root.write("kept/new")
    await root.write("linked", 20)
    for path in ("left/f", "kept/came/f", "outside", "kept/new", "linked", "kept/link"):
        await root.remove(path)
    assert (await counts(master))["extents"] == 2
    assert await copy_of(root, "kept/.snapshots/s") == copy
    await drop(root, "kept/.snapshots/s")
    assert (await counts(master))["extents"] == 0


async def test_a_folder_below_shows_its_own_part(root):
    await root.mkdir("a")
    await root.mkdir("a/b")
    await root.mkdir("a/b/c")
    await root.write("a/b/c/f")
    copy = await copy_of(root, "a/b")
    await root.mkdir("a/.snapshots/s")
    await root.remove("a/b/c/f")
    await root.mkdir("a/new")
    assert await root.names("a") == ["b", "new"]
    assert await root.names("a/b/.snapshots") == ["s"]
    assert await root.names("a/new/.snapshots") == await root.names(".snapshots") == []
    assert await copy_of(root, "a/b/.snapshots/s") == copy
    assert await root.stat("a/b/.snapshots/s/c/../../..") == await root.stat("a/b")
    assert (await root.stat("a/b/.snapshots/s/c")).ino != (
        await root.stat("a/.snapshots/s/b/c")
    ).ino
    listed = await root.ask(ListEntries, [(await root.stat("a/b/.snapshots/s/c")).ino])
    assert [entry.name for entry in listed.entries] == [b"f"]
    with refused(errno.EROFS, "drop it there"):
        await drop(root, "a/b/.snapshots/s")
    with refused(errno.EEXIST):
        await root.mkdir("a/b/.snapshots/s")


async def test_nothing_in_it_can_be_changed(root):
    await root.mkdir("a")
    await root.write("a/f")
    await root.write("other")
    await root.mkdir("a/.snapshots/s")
    folder, file = "a/.snapshots/s", "a/.snapshots/s/f"
    for change in (
        lambda: root.mkdir(f"{folder}/d"),
        lambda: root.create(f"{folder}/g"),
        lambda: root.create("a/.snapshots/g"),
        lambda: root.symlink("x", "a/.snapshots/g"),
        lambda: root.open(file, write=True),
        lambda: root.open(file, truncate=True),
        lambda: root.change(file, size=0),
        lambda: root.change(file, times_are_now=True),
        lambda: root.change("a/.snapshots", mode=0o777),
        lambda: root.set_xattr(file, b"user.a", b"1"),
        lambda: root.set_xattr(folder, b"user.sector.replication", b"1"),
        lambda: root.remove(file),
        lambda: root.rename(file, "a/g"),
        lambda: root.rename("other", file),
        lambda: root.rename(folder, "a/.snapshots/t"),
        lambda: root.link("other", f"{folder}/g"),
    ):
        with refused(errno.EROFS):
            await change()
    with refused(errno.EXDEV):
        await root.link(file, "a/g")
    with refused(errno.EPERM):
        await root.rename("other", "a/.snapshots")
    with refused(errno.EPERM):
        await root.mkdir(".jobs/.snapshots/s")
    await root.remove("a/f")
    with refused(errno.ENOTEMPTY, "has snapshots"):
        await drop(root, "a")


async def test_it_keeps_its_permissions_and_only_the_owner_takes_or_drops_it(alice, bob):
    await alice.mkdir("a", 0o777)
    await alice.mkdir("a/closed", 0o700)
    await alice.mkdir("a/closed/inner")
    await alice.write("a/closed/inner/secret")
    await alice.write("a/private", mode=0o600)
    await alice.mkdir("a/.snapshots/s")
    secret = await alice.stat("a/closed/inner/.snapshots/s/secret")
    await alice.remove("a/closed/inner/secret")
    await alice.change("a/closed", mode=0o755)
    await alice.change("a/private", mode=0o644)
    assert await bob.names("a/.snapshots/s") == ["closed", "private"]
    assert await bob.names("a/closed/inner/.snapshots") == []
    for forbidden in (
        lambda: bob.open("a/.snapshots/s/private"),
        lambda: bob.stat("a/.snapshots/s/closed/inner"),
        lambda: bob.ask(files.Open, secret.ino),
    ):
        with refused(errno.EACCES):
            await forbidden()
    for not_his in (lambda: bob.mkdir("a/.snapshots/t"), lambda: drop(bob, "a/.snapshots/s")):
        with refused(errno.EPERM):
            await not_his()
    with refused(errno.EACCES):
        await bob.call(ListSnapshots())


async def test_an_accounts_privileges_go_by_the_path_that_is_shown(master, root):
    await root.mkdir("home")
    for name in ("ana", "bob"):
        await root.mkdir(f"home/{name}")
        await root.write(f"home/{name}/f")
    await root.mkdir("home/.snapshots/s")
    master.set_policy(accounts=[Account("ana", 2001, 2001, read=("/home/ana",), write=())])
    ana = await master.visit(Caller(2001, 2001), Role.HOST)
    for hers in ("home/.snapshots/s/ana/f", "home/ana/.snapshots/s/f"):
        await ana.open(hers)
    for his in ("home/.snapshots/s/bob/f", "home/bob/.snapshots/s/f"):
        with refused(errno.EACCES):
            await ana.ask(files.Open, (await root.stat(his)).ino)


async def test_one_of_the_root_keeps_nothing_of_the_trash(master, root):
    await root.write("f")
    await root.remove("f")
    await root.mkdir(".snapshots/s")
    with refused(errno.ENOENT):
        await root.stat(".snapshots/s/.trash")
    (day,) = await root.names(".trash")
    await root.remove(f".trash/{day}/f")
    assert (await counts(master))["extents"] == 0


async def test_an_open_file_outlasts_the_drop(master, root):
    await root.turn_trash_off()
    await root.mkdir("a")
    await root.write("a/f")
    await root.write("a/g")
    await root.mkdir("a/.snapshots/s")
    opened, other = await root.open("a/.snapshots/s/f"), await root.stat("a/.snapshots/s/g")
    await drop(root, "a/.snapshots/s")
    await remove_all(root, "a")
    await trio.sleep(3)
    found = await root.call(files.GetLayout(opened.handle))
    assert [piece.extent for piece in found.layout.slices] == [opened.layout.slices[0].extent]
    with refused(errno.ESTALE):
        await root.ask(files.Open, other.ino)
    await root.close(opened)
    assert (await counts(master))["extents"] == 0


async def test_a_restarted_master_finishes_a_release(master, root):
    await root.turn_trash_off()
    await root.mkdir("a")
    for number in range(40):
        await root.write(f"a/{number}")
    await root.mkdir("a/.snapshots/s")
    await remove_all(root, "a")
    await drop(root, "a/.snapshots/s")
    term = master.term
    release = SnapshotRelease(
        term.store, term.tree, term.sessions, term.fs.orphans, term.replicas.state.policies
    )
    next(release.release_dropped())
    term.store.commit()
    assert 0 < master.count("old_versions") < 40
    await master.restart()
    assert master.term.tree.history.snapshots == []
    await root.connect()
    left = await counts(master)
    assert left["extents"] == left["old_versions"] == left["snapshots"] == 0


async def test_it_keeps_its_copies_until_it_is_dropped(master, root):
    await root.mkdir("a")
    await root.set_xattr("a", b"user.sector.replication", b"5")
    for path in ("a/unchanged", "a/removed"):
        await root.write(path)
    await root.mkdir("a/.snapshots/s")
    await root.set_xattr("a", b"user.sector.replication", b"1")
    await root.remove("a/removed")
    await trio.sleep(3)
    assert policies(master) == [5]
    await drop(root, "a/.snapshots/s")
    await trio.sleep(3)
    assert policies(master) == [1]


async def test_compaction_moves_its_bytes_and_keeps_no_old_extent(master, root):
    await root.turn_trash_off()
    await root.mkdir("a")
    attr = await root.write("a/f")
    await root.mkdir("a/.snapshots/s")
    fs, replicas = master.term.fs, master.term.replicas
    new = await root.extent(10)
    assert fs.contents.swap_slices(
        attr.ino, fs.maps.read(attr.ino, 0, 10), [Slice(0, 10, new.id, 0)], [new]
    )
    copy = await copy_of(root, "a/.snapshots/s/f")
    assert (copy["map"], copy["version"]) == ([(0, 10, new.id, 0)], attr.version)
    assert master.count("extents") == 1
    await root.remove("a/f")
    (kept,) = replicas.state.catalog.files_of(new.id)
    assert master.term.tree.path(kept) == b"/a/.snapshots/s/f"


async def test_the_list_shows_what_each_alone_holds(root):
    await root.turn_trash_off()
    await root.mkdir("a")
    for name, size in {"live": 1, "shared": 10, "first": 100, "patched": 9000}.items():
        await root.write(f"a/{name}", size)
    await root.mkdir("a/.snapshots/one")
    await root.remove("a/first")
    await overwrite(root, "a/patched", 50, 1000)
    await root.mkdir("a/.snapshots/two")
    await root.remove("a/shared")
    listed = await root.call(ListSnapshots())
    assert [(each.path, each.held_alone) for each in listed] == [
        (b"/a/.snapshots/one", 1100),
        (b"/a/.snapshots/two", 0),
    ]


async def test_other_clients_are_told_of_a_take_and_a_drop(master, root):
    await root.mkdir("a")
    await root.mkdir("a/b")
    mount = await master.visit(caches=True)
    hidden = (await mount.stat("a/b/.snapshots")).ino
    for change in (root.mkdir, lambda path: drop(root, path)):
        await mount.names("a/b/.snapshots")
        mount.told.clear()
        await change("a/.snapshots/s")
        assert any((hidden, b"s") in told.entries for told in mount.told)


async def test_a_schedule_rotates_across_a_restart_and_spares_those_made_by_hand(master, root):
    async def at_hour(hour):
        master.term.tree.now = lambda: (10**9 + hour * HOUR) * 10**9
        await trio.sleep(11)

    await root.mkdir("a")
    await at_hour(0)
    await root.mkdir("a/.snapshots/hourly-2001-09-09-0100")
    await root.set_xattr("a", SCHEDULE_XATTR, b"\xef\xbb\xbfDaily = 1, hourly=2\r\n")
    ino = (await root.stat("a")).ino
    assert await root.ask(namespace.GetXattr, ino, SCHEDULE_XATTR) == b"hourly=2,daily=1"
    for hour in range(3):
        await at_hour(hour)
    await master.restart()
    await root.connect()
    await at_hour(24)
    names = await root.names("a/.snapshots")
    assert {"hourly-2001-09-09-0100", "hourly-2001-09-10-0100", "daily-2001-09-10"} < {*names}
    assert len(names) == 4


async def test_a_scheduled_one_waits_for_the_changes_in_a_log(master, root):
    await root.mkdir("a")
    folder = (await root.mkdir("a/b")).ino
    await root.set_xattr("a", namespace.DURABILITY_XATTR, b"fsync")
    await root.set_xattr("a", SCHEDULE_XATTR, b"hourly=1")
    await trio.sleep(2)
    mount = await master.visit()
    fence = (await mount.ask(changes.LeaseFolders, folder, 100)).fence
    ino = await mount.call(changes.TakeInodeRange())
    later = master.term.tree.now() + HOUR * 10**9
    master.term.tree.now = lambda: later
    await trio.sleep(11)
    assert files.RecallLease(folder, fence, folder=True) in mount.told
    made = changes.LoggedMake(later, folder, b"f", ino, stat.S_IFREG)
    await mount.call(changes.ApplyBatch([made, changes.LoggedRelease(folder, fence)]))
    await trio.sleep(1)
    (name,) = await root.names("a/.snapshots")
    assert await root.names(f"a/.snapshots/{name}/b") == ["f"]


@pytest.mark.parametrize("value", [b"", b"24", b"often=2", b"daily=1,daily=2", b"daily=9999"])
async def test_a_bad_schedule_is_refused(master, root, value):
    await root.mkdir("a")
    with refused(errno.EINVAL, "schedule"):
        await root.set_xattr("a", SCHEDULE_XATTR, value)


async def test_past_the_limit_it_is_refused_and_a_schedule_warns(master, root, monkeypatch):
    monkeypatch.setattr(snapshot_requests, "MAX_SNAPSHOTS_OF_USER", 1)
    alice = await master.visit(ALICE, Role.HOST)
    await alice.mkdir("a")
    await alice.mkdir("a/.snapshots/one")
    with refused(errno.EMLINK, "at most 1 snapshots"):
        await alice.mkdir("a/.snapshots/two")
    await alice.set_xattr("a", SCHEDULE_XATTR, b"yearly=1")
    await trio.sleep(1)
    assert "no yearly snapshot of" in master.term.store.warnings["snapshots"]
    assert "/a" not in master.term.store.warnings["snapshots"]  # every user may read it
    await drop(alice, "a/.snapshots/one")
    await trio.sleep(11)
    assert len(await alice.names("a/.snapshots")) == 1
    assert "snapshots" not in master.term.store.warnings


@pytest.mark.parametrize("table", ["old_versions", "old_names", "snapshots"])
async def test_fsck_finds_lost_rows(master, root, table):
    await root.mkdir("a")
    await root.write("a/f")
    await root.mkdir("a/.snapshots/s")
    await root.remove("a/f")
    store = master.term.store
    with contextlib.suppress(ZeroDivisionError), store.transaction():
        store.write(f"DELETE FROM {table}")
        assert any(check_metadata(master.term.replicas.state))
        raise ZeroDivisionError


async def test_a_lookup_does_not_read_the_folders_other_old_names(master, root):
    async def steps_to_find(path):
        steps, connection = [], master.term.store.database._connection
        await root.stat(path)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        await root.stat(path)
        connection.set_progress_handler(None, 1)
        return len(steps)

    for folder, count in {"few": 2, "many": 100}.items():
        await root.mkdir(folder)
        for number in range(count):
            await root.make(f"{folder}/{number}", stat.S_IFREG)
        await root.mkdir(f"{folder}/.snapshots/s")
        await remove_all(root, folder)
    few, many = [await steps_to_find(f"{folder}/.snapshots/s/0") for folder in ("few", "many")]
    assert many < 1.5 * few
