import errno
import stat

import pytest
import trio
from msgspec.structs import replace

from sectorfs.protocol.extents import Slice
from sectorfs.protocol.files import Commit, Open, PendingName, RecallLease
from sectorfs.protocol.leased_folders import CloseAndRelease, MakeFolder, NameSpare, OpenSpares
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO, Link
from sectorfs.protocol.sessions import EndSession
from tests.support.master import (
    ALICE,
    BOB,
    RECALL_TIMEOUT,
    SESSION_TIMEOUT,
    on_both_stores,
    refused,
)


@pytest.fixture
async def folder(alice):
    """`d`, which is open to all and leased to Alice."""
    return (await alice.ask(MakeFolder, ROOT_INO, b"d", 0o777)).attr.ino


@pytest.fixture
async def spare(alice):
    return (await alice.ask(OpenSpares, ROOT_INO, 1))[0]


def naming(spare, folder, name=b"f", caller=ALICE):
    return NameSpare(spare.handle, PendingName(caller, folder, name, 0o640, 0))


async def first_commit(visitor, spare, named):
    extent = await visitor.extent(10)
    slices = [Slice(0, 10, extent.id, 0)]
    return Commit(spare.handle, spare.lease.fence, [extent], slices, 10, 1, naming=named)


async def seconds_for(action):
    began = trio.current_time()
    await action
    return trio.current_time() - began


@on_both_stores
async def test_one_commit_makes_a_whole_file(master, alice, folder, spare):
    commit = await first_commit(alice, spare, naming(spare, folder).naming)
    before = master.term.store.committed
    attr = await alice.call(commit)
    assert master.term.store.committed == before + 1
    assert (attr.mode, attr.nlink, attr.uid, attr.size) == (stat.S_IFREG | 0o640, 1, ALICE.uid, 10)
    await alice.call(CloseAndRelease([spare.handle], []))
    await trio.sleep(5)
    assert await alice.stat("d/f") == attr


async def test_a_late_naming_does_not_bring_a_removed_file_back(alice, folder, spare):
    await alice.call(naming(spare, folder))
    await alice.remove("d/f")
    await alice.call(await first_commit(alice, spare, naming(spare, folder).naming))
    assert await alice.names("d") == []


async def test_a_spare_is_of_no_use_without_its_name(alice, root, spare):
    with refused(errno.ESTALE, "name"):
        await alice.call(await first_commit(alice, spare, None))
    with refused(errno.ESTALE, "name"):
        await root.ask(Open, spare.attr.ino)
    with refused(errno.ESTALE, "name"):
        await alice.ask(Link, spare.attr.ino, ROOT_INO, b"f")


async def test_a_naming_is_checked_like_any_other_new_name(alice, bob, folder, spare):
    closed = (await bob.mkdir("bobs")).ino
    await alice.write("d/taken")
    for request, code in [
        (naming(spare, closed), errno.EACCES),
        (naming(spare, folder, b"taken"), errno.EEXIST),
        (naming(spare, folder, b"a/b"), errno.EINVAL),
        (naming(spare, JOBS_INO, b"job.toml"), errno.EPERM),
        (naming(spare, folder, caller=BOB), errno.EPERM),
    ]:
        with refused(code):
            await alice.call(request)
    with refused(errno.EBADF):
        await bob.call(naming(spare, folder, caller=BOB))
    request = naming(spare, folder)
    attr = await alice.call(replace(request, naming=replace(request.naming, mode=0o6755)))
    assert stat.S_IMODE(attr.mode) == 0o755


async def test_a_commit_that_fails_leaves_no_name(alice, folder, spare):
    commit = await first_commit(alice, spare, naming(spare, folder).naming)
    with refused(errno.EINVAL):
        await alice.call(replace(commit, size=5))
    assert await alice.names("d") == []
    assert (await alice.call(commit)).size == 10


@pytest.mark.parametrize("with_the_session", [False, True])
async def test_unused_spares_leave_nothing_behind(master, alice, with_the_session):
    before = master.count("inodes")
    spares = await alice.ask(OpenSpares, ROOT_INO, 5)
    await alice.call(
        EndSession() if with_the_session else CloseAndRelease([s.handle for s in spares], [])
    )
    await trio.sleep(2)
    assert [master.count(table) for table in ("inodes", "orphans", "leases")] == [before, 0, 0]


async def test_spares_that_were_never_heard_of_leave_nothing_behind(master, alice):
    await alice.ask(OpenSpares, ROOT_INO, 5)
    await alice.connect()
    await trio.sleep(2)
    assert [master.count(table) for table in ("orphans", "leases")] == [0, 0]


async def test_spares_take_the_right_to_make_a_file(alice, bob):
    with refused(errno.EACCES):
        await alice.ask(OpenSpares, (await bob.mkdir("bobs")).ino, 1)


async def test_a_folder_that_is_shut_above_costs_no_open_file_its_name(alice, root, spare):
    above = await root.mkdir("above", 0o777)
    leased = (await alice.ask(MakeFolder, above.ino, b"d", 0o755)).attr.ino
    await root.change("above", mode=0o700)
    assert (await alice.call(naming(spare, leased))).nlink == 1
    await alice.call(CloseAndRelease([], [leased]))
    [late] = await alice.ask(OpenSpares, ROOT_INO, 1)
    with refused(errno.EACCES):
        await alice.call(naming(late, leased, b"late"))


async def test_letting_go_keeps_the_lease_of_a_file_that_was_opened_again(alice, folder, spare):
    await alice.call(naming(spare, folder))
    again = await alice.open("d/f", write=True, truncate=True)
    await alice.call(CloseAndRelease([spare.handle], [spare.attr.ino]))
    assert (await alice.commit(again, lease=again.lease)).size == 10


async def test_a_chmod_of_the_folder_recalls_it(alice, root, folder):
    assert await seconds_for(root.change("d", mode=0o700)) <= RECALL_TIMEOUT + 1
    assert {told.ino for told in alice.told} == {folder}


async def test_the_maker_is_told_what_its_files_there_will_be(alice, root):
    await root.mkdir("shared", 0o777)
    shared = await root.change("shared", gid=2000, mode=0o2777)
    single = await alice.mkdir("single")
    await alice.set_xattr("single", b"user.sector.replication", b"1")
    made = [
        await alice.ask(MakeFolder, parent, b"new", mode)
        for parent, mode in [(ROOT_INO, 0o755), (shared.ino, 0o755), (single.ino, 0o755)]
    ]
    assert [(one.leased, one.spare_gid) for one in made] == [
        (True, 1001),
        (True, 2000),
        (True, None),
    ]
    assert not (await alice.ask(MakeFolder, ROOT_INO, b"closed", 0o555)).leased


@pytest.mark.parametrize("restart", [False, True])
async def test_another_session_finds_the_names_that_were_put_off(
    master, alice, bob, folder, spare, nursery, restart
):
    async def answer_the_recall():
        while not any(isinstance(told, RecallLease) for told in alice.told):
            await trio.sleep(0.01)
        await alice.call(naming(spare, folder))
        await alice.call(CloseAndRelease([], [folder]))

    if restart:
        await master.restart()
        await alice.connect([spare.handle])
        await bob.connect()
    nursery.start_soon(answer_the_recall)
    with refused(errno.EEXIST):
        await bob.create("d/f", exclusive=True)


@pytest.mark.parametrize("action", ["names", "remove", "rename"])
async def test_whatever_depends_on_the_folders_names_recalls_it(alice, root, folder, action):
    await root.mkdir("other")
    arguments = {"names": ["d"], "remove": ["d", True], "rename": ["other", "d"]}[action]
    assert await seconds_for(getattr(root, action)(*arguments)) >= RECALL_TIMEOUT
    assert {told.ino for told in alice.told} == {folder}


@pytest.mark.parametrize("restart", [False, True])
async def test_a_holder_that_is_away_keeps_its_names_as_long_as_its_session(
    master, alice, bob, folder, spare, nursery, restart
):
    async def come_back():
        await trio.sleep(SESSION_TIMEOUT - 0.5)
        await alice.connect([spare.handle])
        await alice.call(naming(spare, folder))
        await alice.call(CloseAndRelease([], [folder]))

    async def look():
        assert await bob.names("d") == ["f"]

    alice.connection.close()
    if restart:
        await master.restart()
        await bob.connect()
    nursery.start_soon(come_back)
    async with trio.open_nursery() as both:
        both.start_soon(look)
        with refused(errno.EEXIST):
            await bob.create("d/f", exclusive=True)


async def test_a_folders_lease_ends_with_its_holders_session(alice, bob, folder):
    alice.connection.close()
    assert await seconds_for(bob.write("d/f")) == pytest.approx(SESSION_TIMEOUT, abs=0.5)
    with refused(errno.ENOLINK, "session has ended"):
        await alice.connect()


async def test_a_holder_that_ignores_recalls_loses_the_lease_and_overwrites_nothing(
    alice, bob, folder, spare
):
    assert RECALL_TIMEOUT <= await seconds_for(bob.write("d/f")) <= RECALL_TIMEOUT + 1
    assert await seconds_for(bob.write("d/g")) == 0
    with refused(errno.EEXIST):
        await alice.call(await first_commit(alice, spare, naming(spare, folder).naming))
    assert (await bob.stat("d/f")).uid == BOB.uid
