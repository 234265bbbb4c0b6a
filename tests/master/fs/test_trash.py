"""The trash, at the master."""

import errno
import stat

import pytest
import trio

from sectorfs.master.fs.trash.folders import DAY, day_name
from sectorfs.master.fs.trash.versions import MOST_VERSIONS
from sectorfs.protocol import cluster, files, namespace
from sectorfs.protocol.extents import Place
from sectorfs.protocol.namespace import ROOT_INO, TRASH_XATTR
from sectorfs.protocol.security import Account
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, BOB, on_both_stores, refused

NOON = 60_000 * DAY + DAY // 2  # so far ahead that nothing expires by the real clock
TODAY = f".trash/{day_name(NOON).decode()}"
TABLES = (
    "inodes",
    "entries",
    "slices",
    "extents",
    "xattrs",
    "orphans",
    "trashed",
    "unfinished_copies",
    "queued_files",
)
GIB = 1 << 30


class WallClock:
    def __init__(self, master):
        self.time = NOON
        master.term.tree.now = self

    def __call__(self):
        self.time += 1000
        return self.time

    async def pass_by(self, seconds):
        self.time += seconds * 10**9
        await trio.sleep(3)


@pytest.fixture
async def wall(master):
    return WallClock(master)


@pytest.fixture
async def root(root, wall):
    """Every test runs at noon of a fixed day."""
    return root


def rows(master):
    return {table: master.count(table) for table in TABLES}


def totals(master):
    found = master.term.fs.trash.table.totals()
    return found.files, found.size


async def remove_tree(user, path):
    if is_folder := stat.S_ISDIR((await user.stat(path)).mode):
        for name in await user.names(path):
            await remove_tree(user, f"{path}/{name}")
    await user.remove(path, folder=is_folder)


async def described(user, path):
    """All that a restore must bring back."""
    attr = await user.stat(path)
    names = await user.ask(namespace.ListXattrs, attr.ino, settings=True)
    xattrs = {name: await user.ask(namespace.GetXattr, attr.ino, name) for name in names}
    inside = None
    if stat.S_ISDIR(attr.mode):
        inside = {name: await described(user, f"{path}/{name}") for name in await user.names(path)}
    elif stat.S_ISREG(attr.mode):
        (found,) = await user.ask(files.GetLayouts, [attr.ino])
        inside = [(each.position, each.length, each.extent) for each in found.layout.slices]
    elif stat.S_ISLNK(attr.mode):
        inside = await user.ask(namespace.ReadLink, attr.ino)
    return attr.mode, attr.uid, attr.gid, attr.nlink, attr.size, attr.mtime, xattrs, inside


async def make_project(user):
    await user.mkdir("p", 0o750)
    await user.mkdir("p/empty", 0o700)
    await user.mkdir("p/src")
    await user.mkdir("p/src/deep")
    await user.write("p/src/deep/f", 30, 0o600)
    await user.write("p/src/z", 20)
    await user.link("p/src/z", "p/z-again")
    await user.symlink("src/z", "p/link")
    await user.make("p/fifo", stat.S_IFIFO | 0o640)
    await user.change("p/src", gid=2000, mode=0o2775)
    await user.set_xattr("p/src", b"user.note", b"on a folder")
    await user.set_xattr("p/src/z", b"user.note", b"on a file")
    await user.set_xattr("p/src/deep", b"user.sector.replication", b"1")


@on_both_stores
async def test_one_rename_brings_a_removed_tree_back_whole(master, alice, wall):
    await make_project(alice)
    before = await described(alice, "p")
    await remove_tree(alice, "p")
    assert (await alice.names("/"), totals(master)) == ([".jobs"], (4, 50))
    await alice.rename(f"{TODAY}/p", "p")
    assert await described(alice, "p") == before
    await wall.pass_by(30 * 86400)
    assert await described(alice, "p") == before
    assert (await alice.names(".trash"), totals(master), master.count("trashed")) == ([], (0, 0), 0)


@on_both_stores
@pytest.mark.parametrize("how", ["expiry", "purge", "restore"])
async def test_all_rows_come_back(master, root, alice, wall, how):
    empty = rows(master)
    await make_project(alice)
    await remove_tree(alice, "p")
    await wall.pass_by(7 * 86400 - 60)
    assert totals(master) == (4, 50)
    if how == "expiry":
        await wall.pass_by(120)
    else:
        if how == "restore":  # and removed for good, before the background has seen the restore
            await root.set_xattr("/", TRASH_XATTR, b"0")
            await alice.rename(f"{TODAY}/p", "p")
            await alice.rename("p/src", "src")
            await remove_tree(alice, "src")
        await remove_tree(alice, "p" if how == "restore" else f"{TODAY}/p")
        await root.remove(TODAY, folder=True)
        await wall.pass_by(0)
    assert (rows(master), totals(master)) == (empty, (0, 0))


async def test_what_is_replaced_or_emptied_is_kept_and_the_newest_has_the_plain_name(alice):
    await alice.write("f", 1)
    await alice.write("f", 2)
    await alice.write("new", 3)
    await alice.rename("new", "f")
    await alice.call(await alice.file(ROOT_INO, b"f", replace=True))
    await alice.change("f", size=0)
    await alice.change("f", size=0)
    sizes = {n: (await alice.stat(f"{TODAY}/{n}")).size for n in await alice.names(TODAY)}
    assert sizes == {"f.~1~": 1, "f.~2~": 2, "f.~3~": 3, "f": 10}
    await alice.write("f", 5)
    await alice.rename(f"{TODAY}/f", "f")
    assert [(await alice.stat(path)).size for path in ("f", f"{TODAY}/f")] == [10, 5]


@pytest.mark.parametrize("name", ["f", "n" * 255])
async def test_the_first_and_the_latest_versions_of_a_day_are_kept(master, alice, name):
    await alice.write("f.~2~", 1000)  # an editor's backup, which is no version of the trash's
    await alice.remove("f.~2~")
    for size in range(1, 32):
        await alice.write(name, size)
    sizes = [(await alice.stat(f"{TODAY}/{each}")).size for each in await alice.names(TODAY)]
    assert sorted(sizes) == [1, *range(32 - MOST_VERSIONS, 31), 1000]
    await trio.sleep(3)
    assert master.count("extents") == MOST_VERSIONS + 2


async def test_a_folder_that_is_made_and_removed_all_day_leaves_few_versions(master, alice, bob):
    await bob.mkdir("build")
    await bob.remove("build", folder=True)
    for _ in range(25):
        await alice.mkdir("build")
        await alice.mkdir("build/sub")
        await alice.write("build/sub/f")
        await remove_tree(alice, "build")
    await trio.sleep(3)
    owners = [(await bob.stat(f"{TODAY}/{name}")).uid for name in await bob.names(TODAY)]
    assert sorted(owners) == [ALICE.uid] * MOST_VERSIONS + [BOB.uid]
    assert totals(master) == (MOST_VERSIONS, 10 * MOST_VERSIONS)


@on_both_stores
async def test_a_removed_folder_comes_back_without_what_it_had_lost_before(master, alice, wall):
    await make_project(alice)
    await alice.write("p/src/deep/f", 31)
    await alice.mkdir("p/moved")
    for path in ("p/moved/f", "p/src/db-journal"):
        await alice.write(path)
        await alice.change(path, mtime=wall())
        await alice.remove(path)
    await alice.rename("p/moved", "moved")
    await wall.pass_by(5)
    before = await described(alice, "p")
    await remove_tree(alice, "p")
    await alice.rename(f"{TODAY}/p", "p")
    after = await described(alice, "p")
    assert after == before
    assert await alice.names(TODAY) == ["p.~earlier~"]
    assert (await alice.stat(f"{TODAY}/p.~earlier~")).mode == before[0]
    for path, size in (("src/deep/f.~1~", 30), ("src/db-journal.~1~", 10), ("moved/f", 10)):
        assert (await alice.stat(f"{TODAY}/p.~earlier~/{path}")).size == size
    await wall.pass_by(8 * 86400)
    assert await described(alice, "p") == before
    assert (await alice.names(".trash"), totals(master), master.count("trashed")) == ([], (0, 0), 0)


@pytest.mark.parametrize("name", ["HEAD.lock", "db-journal"])
@pytest.mark.parametrize("pause", [0, 5])
async def test_a_lock_that_went_before_the_removals_loses_its_plain_name(alice, wall, name, pause):
    for folder in ("p", "p/slow"):
        await alice.mkdir(folder)
    for path in (name, "newer", *(f"slow/{number}" for number in range(4))):
        await alice.write(f"p/{path}")
    await alice.change(f"p/{name}", mtime=wall())
    await alice.remove(f"p/{name}")
    wall.time += pause * 10**9
    for number in range(4):
        await alice.remove(f"p/slow/{number}")
        wall.time += 10**9
    await alice.remove("p/newer")
    assert await alice.names(f"{TODAY}/p") == [name + ".~1~" * bool(pause), "newer", "slow"]


@pytest.mark.parametrize("order", [("db", "db-wal"), ("db-wal", "db")], ids=" ".join)
@pytest.mark.parametrize("folder_too", [False, True])
async def test_a_journal_that_went_with_its_database_keeps_its_name(alice, wall, order, folder_too):
    await alice.mkdir("p")
    for name in ("notes", "db", "db-wal"):
        await alice.write(f"p/{name}")
    await alice.change("p/db-wal", mtime=wall())
    for name in order:
        await alice.remove(f"p/{name}")
    wall.time += 5 * 10**9
    await alice.remove("p/notes")
    if folder_too:
        await alice.remove("p", folder=True)
    assert await alice.names(f"{TODAY}/p") == ["db", "db-wal", "notes"]


async def test_each_of_many_databases_is_parted_from_its_old_journal(alice, wall):
    names = [f"db{number:02}" for number in range(40)]
    for name in names:
        await alice.write(name)
        await alice.write(f"{name}-journal")
        await alice.change(f"{name}-journal", mtime=wall())
        await alice.remove(f"{name}-journal")
    wall.time += 5 * 10**9
    for name in names:
        await alice.remove(name)
    assert await alice.names(TODAY) == [n + end for n in names for end in ("", "-journal.~1~")]


@pytest.mark.parametrize("other", ["p/link", "elsewhere"])
async def test_a_file_comes_back_though_another_of_its_names_became_a_version(alice, other):
    await alice.mkdir("p")
    await alice.write("p/data")
    for _ in range(2):
        await alice.link("p/data", other)
        await alice.remove(other)
    await alice.remove("p/data")
    await alice.remove("p", folder=True)
    await alice.rename(f"{TODAY}/p", "p")
    assert [name for name in await alice.names("p") if name != "link"] == ["data"]
    assert (await alice.stat("p/data")).size == 10


async def test_a_lock_that_had_long_been_there_keeps_its_name(alice, wall):
    for name in ("Cargo.lock", "other"):
        await alice.write(name)
        await alice.remove(name)
        wall.time += 5 * 10**9
    assert await alice.names(TODAY) == ["Cargo.lock", "other"]


@on_both_stores
async def test_names_of_one_file_stay_linked_across_a_restart(master, alice):
    await alice.write("a")
    await alice.link("a", "b")
    await alice.remove("a")
    await master.restart()
    WallClock(master)
    await alice.connect()
    await alice.remove("b")
    a, b = [await alice.stat(f"{TODAY}/{name}") for name in "ab"]
    assert (a.ino, a.nlink, totals(master)) == (b.ino, 2, (1, 10))


async def test_a_file_that_was_linked_into_place_comes_back_without_its_first_name(alice, wall):
    await alice.mkdir("p")
    await alice.write("p/tmp")
    await alice.change("p/tmp", mtime=wall())
    await alice.link("p/tmp", "p/object")
    await alice.remove("p/tmp")
    wall.time += 5 * 10**9
    await remove_tree(alice, "p")
    found = [await alice.names(f"{TODAY}/{name}") for name in ("p", "p.~earlier~")]
    assert found == [["object"], ["tmp"]]


async def test_a_slow_removal_keeps_a_file_that_was_in_use_with_its_folder(alice, wall):
    await alice.mkdir("p")
    await alice.mkdir("p/large")
    for name in "abcdef":
        await alice.write(f"p/large/{name}")
    await alice.write("p/log")
    await alice.change("p/log", mtime=wall())
    for path in ("p/log", *(f"p/large/{name}" for name in "fedcba")):
        await alice.remove(path)
        wall.time += 10**9
    await remove_tree(alice, "p")
    assert await alice.names(TODAY) == ["p"]


async def test_an_open_file_looks_removed_and_later_writes_stay_out_of_the_trash(master, alice):
    await alice.write("f")
    opened = await alice.open("f", write=True)
    await alice.remove("f")
    assert (await alice.commit(opened, 10, 5)).nlink == 0
    await alice.ask(namespace.SetAttr, opened.attr.ino, opened.handle, size=0)
    await alice.close(opened)
    assert (await alice.names(TODAY), (await alice.stat(f"{TODAY}/f")).allocated) == (["f"], 10)
    assert master.count("extents") == 1


async def test_the_trash_is_as_private_as_the_place_was_at_the_time(alice, bob):
    await alice.mkdir("home", 0o700)
    await alice.mkdir("home/open")
    await alice.write("home/open/secret")
    await alice.write("home/open/public")
    await alice.remove("home/open/secret")
    secret = await alice.stat(f"{TODAY}/home/open/secret")
    await alice.change("home", mode=0o755)
    await alice.remove("home/open/public")
    assert await bob.names(f"{TODAY}/home/open") == ["public"]
    assert await alice.names(f"{TODAY}/home.~1~/open") == ["secret"]
    with refused(errno.EACCES):
        await bob.stat(f"{TODAY}/home.~1~/open")
    with refused(errno.EACCES):
        await bob.ask(files.Open, secret.ino)
    with refused(errno.EACCES):
        await bob.rename(f"{TODAY}/home/open/public", "mine")
    await alice.change("home", mode=0o700)
    with refused(errno.EACCES):
        await bob.stat(f"{TODAY}/home/open")


async def test_whoever_takes_a_name_next_does_not_get_its_trash(root, alice, bob):
    await root.change("/", mode=0o1777)
    for user in (alice, bob):
        await user.mkdir("work", 0o700)
        await user.write(f"work/{user.caller.uid}")
        await remove_tree(user, "work")
    assert await bob.names(f"{TODAY}/work") == [str(BOB.uid)]
    with refused(errno.EACCES):
        await bob.names(f"{TODAY}/work.~1~")
    await alice.write("note")
    await alice.remove("note")
    with refused(errno.EPERM):
        await bob.rename(f"{TODAY}/note", "note")
    with refused(errno.EPERM):
        await bob.remove(f"{TODAY}/note")
    await alice.remove(f"{TODAY}/note")


async def test_an_account_is_kept_to_the_trash_of_its_own_folders(master, alice):
    for folder in ("mine", "other"):
        await alice.mkdir(folder)
        await alice.write(f"{folder}/f")
        await alice.remove(f"{folder}/f")
    account = Account("alice", ALICE.uid, ALICE.gid, read=("/mine",), write=("/mine",))
    master.set_policy(accounts=[account])
    assert len(await alice.names(".trash")) == 1
    with refused(errno.EACCES):
        await alice.stat(f"{TODAY}/other/f")
    await alice.rename(f"{TODAY}/mine/f", "mine/f")


async def test_hard_links_come_back_one_by_one_and_show_no_later_writes(alice, wall):
    for folder in "ab":
        await alice.mkdir(folder)
    await alice.write("live")
    await alice.link("live", "a/f")
    await alice.link("live", "b/f")
    await remove_tree(alice, "a")
    await remove_tree(alice, "b")
    await alice.commit(await alice.open("live", write=True), 10)
    assert (await alice.stat(f"{TODAY}/a/f")).size == 10
    await alice.rename(f"{TODAY}/b", "b")
    await wall.pass_by(0)
    assert (await alice.stat(f"{TODAY}/a/f")).ino == (await alice.stat("b/f")).ino
    await alice.close(await alice.open("b/f", write=True))
    await wall.pass_by(8 * 86400)
    assert (await alice.stat("b/f")).nlink == 1


async def test_nothing_is_made_or_written_in_the_trash(root):
    await root.write("f")
    await root.write("f")
    for change in (
        lambda: root.mkdir(f"{TODAY}/d"),
        lambda: root.create(".trash/new"),
        lambda: root.change(".trash", mode=0o700),
        lambda: root.change(".trash", uid=ALICE.uid),
        lambda: root.rename("f", f"{TODAY}/g"),
        lambda: root.rename(f"{TODAY}/f", "f", namespace.RENAME_EXCHANGE),
        lambda: root.open(f"{TODAY}/f", write=True),
        lambda: root.change(f"{TODAY}/f", size=0),
    ):
        with refused(errno.EROFS):
            await change()
    with refused(errno.EBUSY):
        await root.rename(".trash", "bin")


async def test_each_folder_says_how_long_and_jobs_are_left_out(master, root, wall):
    for folder, value in (("none", b"0"), ("short", b"\xef\xbb\xbf90 M\r\n"), ("long", b"30d")):
        await root.mkdir(folder)
        await root.mkdir(f"{folder}/sub")
        await root.set_xattr(folder, TRASH_XATTR, value)
    for path in ("none/sub/f", "short/sub/f", "long/sub/f", ".jobs/f"):
        await root.write(path)
        await root.remove(path)
    await root.call(await root.file(namespace.WORK_INO, b"state"))
    await root.ask(namespace.Remove, namespace.WORK_INO, b"state")
    inos = [(await root.stat(path)).ino for path in ("/", "none/sub", "short/sub")]
    assert [await root.ask(namespace.GetXattr, i, TRASH_XATTR) for i in inos] == [
        b"7d",
        b"0",
        b"90m",
    ]
    assert await root.names(TODAY) == ["long", "short"]
    await wall.pass_by(8 * 86400)
    assert await root.names(TODAY) == ["long"]
    for value in (b"", b"7", b"-1d", b"1.5h", b"99999d", b"a week"):
        with refused(errno.EINVAL, "such as 7d"):
            await root.set_xattr("long", TRASH_XATTR, value)


async def test_the_oldest_goes_first_and_a_writer_waits_while_any_is_left(master, alice):
    registry = master.term.replicas.state.registry

    def report(room):
        free = room + cluster.reserve(100 * GIB)
        registry.report(registry.slaves[master.slave.id], cluster.Vitals(100 * GIB, free))

    for name in "abc":
        await alice.write(name, 1000)
        await alice.remove(name)
    report(4 * GIB - 1500)
    await trio.sleep(0.3)
    assert await alice.names(TODAY) == ["c"]
    await trio.sleep(3)  # the slave deletes, and reports that it has room
    report(0)
    with refused(errno.EHOSTUNREACH, "waiting for deleted data"):
        await alice.ask(Place, ROOT_INO)
    await trio.sleep(0.3)
    assert await alice.names(".trash") == []


async def test_it_outlasts_a_restart_and_status_shows_its_size(master, alice):
    await alice.write("f", 123)
    await alice.remove("f")
    await master.restart()
    WallClock(master)
    admin = await master.visit()
    assert (await admin.call(cluster.GetStatus())).trash == cluster.TrashSize(1, 123)
    await admin.write("g")
    await admin.remove("g")
    assert await admin.names(TODAY) == ["f", "g"]


async def test_a_stored_file_keeps_the_name_until_it_is_moved(master, root):
    await root.write("mine", 77)
    store, top = master.term.store, master.term.fs.trash.area.top
    store.write("DELETE FROM entries WHERE ino = ?", top)
    master.term.tree.erase(master.term.tree.get(top))
    master.term.tree.rename_entry(ROOT_INO, b"mine", b".trash")
    await store.synced()
    await master.restart()
    admin = await master.visit(role=Role.ADMIN)
    assert (await admin.names("/"), (await admin.stat(".trash")).size) == ([".jobs", ".trash"], 77)
    assert await admin.names(".trash~") == []
    await admin.remove(".trash")
    (day,) = await admin.names(".trash")
    assert (await admin.stat(f".trash/{day}/.trash")).size == 77


async def test_snapshots_and_the_trash_keep_out_of_each_other(master, root, wall):
    empty = rows(master)
    await root.write("old")
    await root.remove("old")
    await make_project(root)
    await root.mkdir(".snapshots/s")
    before = await described(root, "p")
    await remove_tree(root, "p")
    with refused(errno.EPERM):
        await root.mkdir(f"{TODAY}/p/.snapshots/s")
    with refused(errno.ENOENT):
        await root.stat(".snapshots/s/.trash")
    assert await described(root, f"{TODAY}/p") == before
    await wall.pass_by(8 * 86400)
    assert await described(root, ".snapshots/s/p") == before
    assert master.count("extents") == 2
    await root.remove(".snapshots/s", folder=True)
    await wall.pass_by(0)
    assert rows(master) == empty
