"""Leases on folders, and the batches of changes that are made under them."""

import errno
import itertools
import stat
import time

import pytest
import trio

from sectorfs.master.fs.folder_leases import CONTENDED_SECONDS, SILENCE_SECONDS
from sectorfs.master.fs.trash.intake import MOST_SLICES
from sectorfs.master.meta.changes import EntryAdded, SlicesDropped, WriteBegan, WriteEnded
from sectorfs.master.meta.store.sets import SET_SIZE
from sectorfs.protocol.changes import (
    ApplyBatch,
    LeaseFolders,
    LoggedLink,
    LoggedMake,
    LoggedOpen,
    LoggedRelease,
    LoggedRemove,
    LoggedRename,
    LoggedSetAttr,
    LoggedWrite,
    ReserveSpace,
    SpaceWanted,
    TakeInodeRange,
)
from sectorfs.protocol.files import CloseMany, GetLayout, GetLayouts, Open, RecallLease
from sectorfs.protocol.namespace import (
    DURABILITY_XATTR,
    JOBS_INO,
    ROOT_INO,
    WORK_INO,
    GetAttr,
    GetXattr,
    Link,
    ListFolder,
    Lookup,
)
from sectorfs.protocol.sessions import FIRST_LOGGED_HANDLE, EndSession
from tests.master.fs.test_trash import described
from tests.support.master import ALICE, RECALL_TIMEOUT, SESSION_TIMEOUT, on_both_stores, refused

FILE, FOLDER = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755


class Holder:
    """Alice with the lease on `up/d`, and a log that is sent only when the test says so."""

    def __init__(self, alice, folder, grant, first_ino):
        self.alice, self.folder, self.grant = alice, folder, grant
        self.inos = itertools.count(first_ino)
        self.log = []

    def make(self, name, mode=FILE, parent=None):
        ino = next(self.inos)
        self.log.append(LoggedMake(time.time_ns(), parent or self.folder, name, ino, mode))
        return ino

    async def send(self, *changes, bundles=()):
        batch, self.log = ApplyBatch([*self.log, *changes], list(bundles)), []
        return await self.alice.call(batch)

    async def answer_recall(self):
        while not any(isinstance(told, RecallLease) for told in self.alice.told):
            await trio.sleep(0.01)
        await self.send(LoggedRelease(self.folder, self.grant.fence))


async def lease(visitor, path, **options):
    options = {"room": 1000, "write_through": True} | options
    return await visitor.ask(LeaseFolders, (await visitor.stat(path)).ino, **options)


@pytest.fixture
def durability():
    return b"fsync"


@pytest.fixture
async def holder(alice, durability):
    await alice.mkdir("up", 0o777)
    folder = (await alice.mkdir("up/d", 0o777)).ino
    await alice.write("up/d/old", mode=0o666)
    await alice.set_xattr("up/d", DURABILITY_XATTR, durability)
    grant = await lease(alice, "up/d")
    assert [each.attr.ino for each in grant.folders] == [folder]
    return Holder(alice, folder, grant, await alice.call(TakeInodeRange()))


def old_file(holder):
    return holder.grant.folders[0].entries[0].attr.ino


async def seconds_for(action):
    began = trio.current_time()
    await action
    return trio.current_time() - began


@on_both_stores
async def test_a_batch_is_one_commit_with_the_records_of_single_requests(master, alice, holder):
    added, now = [], time.time_ns()
    master.term.store.changes.subscribe(EntryAdded, added.append)
    writes = []
    master.term.store.changes.subscribe_after((WriteBegan, WriteEnded), writes.extend)
    inner = holder.make(b"inner", FOLDER)
    one, two = holder.make(b"one"), holder.make(b"two", parent=inner)
    bundle = [await alice.extent(30)]
    await master.term.store.synced()
    before = master.term.store.committed
    await holder.send(
        LoggedWrite(now, one, 0, 10, 0, 0),
        LoggedWrite(now, two, 0, 20, 0, 10),
        LoggedSetAttr(now, one, mode=0o400, mtime=5),
        LoggedLink(now, one, inner, b"link"),
        LoggedRename(now, inner, b"two", holder.folder, b"old", 0),
        LoggedRemove(now, holder.folder, b"one", False),
        bundles=[bundle],
    )
    assert master.term.store.committed == before + 1
    link, moved = await alice.stat("up/d/inner/link"), await alice.stat("up/d/old")
    assert (link.ino, link.size, link.mtime, link.ctime, link.nlink) == (one, 10, 5, now, 1)
    assert (moved.ino, moved.size, moved.uid) == (two, 20, ALICE.uid)
    added = [each for each in added if not master.term.fs.trash.area.contains(each.folder)]
    assert [each.name for each in added] == [b"inner", b"one", b"two", b"link", b"old"]
    assert {each.actor.caller for each in added} == {ALICE}
    assert [type(each) for each in writes] == [WriteBegan, WriteEnded] * 2


@on_both_stores
async def test_files_that_are_changed_together_reach_the_trash_and_stay_in_a_snapshot(
    master, alice, holder
):
    names, now = [b"f%d" % number for number in range(2 * SET_SIZE + 3)], time.time_ns()
    names[:2] = b"old.~1~", b"linked"  # the first is what the trash would call the earlier `old`
    inos = [holder.make(name) for name in names]
    writes = [LoggedWrite(now, ino, 0, size, 0, size) for size, ino in enumerate(inos, 1)]
    await holder.send(
        *writes,
        LoggedLink(now, inos[1], holder.folder, b"again"),
        LoggedRemove(now, holder.folder, b"old", False),
        LoggedMake(now, holder.folder, b"old", next(holder.inos), FILE),
        LoggedRelease(holder.folder, holder.grant.fence),
        bundles=[[await alice.extent(200)]],
    )
    await alice.set_xattr("up/d/f9", b"user.note", b"kept")
    await alice.mkdir("up/.snapshots/s")
    before = await described(alice, "up/d")
    version = (await alice.stat("up/d")).version
    await trio.sleep(3)
    grant = await lease(alice, "up/d")
    removed = [*names[:1:-1], b"again", b"linked", b"old", names[0]]
    await holder.send(
        *(LoggedSetAttr(now, ino, mode=mode) for ino in inos[5:50] for mode in (0o600, 0o644)),
        LoggedRename(now, holder.folder, b"f60", holder.folder, b"f", 0),
        LoggedRename(now, holder.folder, b"f", holder.folder, b"f60", 0),
        *(LoggedRemove(now, holder.folder, name, False) for name in removed),
        LoggedRelease(holder.folder, grant.fence),
    )
    assert await alice.names("up/d") == []
    assert (await alice.stat("up/d")).version == version + 2 + len(removed)
    assert await described(alice, "up/.snapshots/s/d") == before
    (day,) = await alice.names(".trash")
    kept = (await described(alice, f".trash/{day}/up/d"))[-1]
    assert (kept.pop("old.~1~.~1~")[4], kept) == (10, before[-1])


async def test_a_name_cannot_be_removed_twice_in_a_row(alice, holder):
    holder.make(b"new")
    removals = [LoggedRemove(0, holder.folder, name, False) for name in (b"old", b"new", b"old")]
    with refused(errno.ENOENT):
        await holder.send(*removals)
    assert (await alice.names("up/d"), await alice.names(".trash")) == (["old"], [])


async def test_a_batch_may_write_to_a_long_file_that_it_has_just_removed(master, alice, holder):
    ino, now, count = holder.make(b"long"), time.time_ns(), 2 * MOST_SLICES
    await holder.send(
        *(LoggedWrite(now, ino, 2 * number, 1, 0, number) for number in range(count)),
        LoggedOpen(ino, FIRST_LOGGED_HANDLE, True, True),
        LoggedRemove(now, holder.folder, b"long", False),
        LoggedWrite(now, ino, 0, 100, 0, 0),
        LoggedRelease(holder.folder, holder.grant.fence),
        bundles=[[await alice.extent(100)]],
    )
    (day,) = await alice.names(".trash")
    assert (await alice.stat(f".trash/{day}/up/d/long")).allocated == count


async def test_a_batch_that_fails_changes_nothing(alice, holder):
    holder.make(b"new")
    holder.make(b"old")
    with refused(errno.EEXIST):
        await holder.send()
    assert await alice.names("up/d") == ["old"]


async def test_a_batch_that_is_sent_again_applies_once_and_keeps_its_handles(master, alice, holder):
    ino = holder.make(b"new")
    batch = alice.numbered(
        ApplyBatch([*holder.log, LoggedOpen(ino, FIRST_LOGGED_HANDLE, True, True)])
    )
    applied = await alice.call(batch)
    await master.restart()
    await alice.connect()
    assert await alice.call(batch) == applied
    assert (await alice.call(GetLayout(applied.opened[0].handle))).attr.ino == ino
    await alice.call(CloseMany([applied.opened[0].handle]))


async def test_a_bundle_outlasts_a_file_that_the_same_batch_removes(master, alice, holder):
    master.term.tree.update(holder.folder, trash=1)  # none. A request would recall the lease
    dropped, now = [], time.time_ns()
    master.term.store.changes.subscribe(SlicesDropped, dropped.append)
    for number in range(4):
        ino = holder.make(b"%d" % number)
        holder.log.append(LoggedWrite(now, ino, 0, 10, 0, 10 * number))
        holder.log += [LoggedRemove(now, holder.folder, b"%d" % number, False)] * (number < 3)
    await holder.send(bundles=[[extent := await alice.extent(40)]])
    assert dropped == [SlicesDropped((extent.id,))]
    [file] = await alice.ask(GetLayouts, [ino])
    assert file.layout.slices[0].slaves


async def test_a_ticket_covers_only_its_own_files_part_of_a_bundle(alice, bob, holder):
    now = time.time_ns()
    inos = [holder.make(name, stat.S_IFREG | mode) for name, mode in ((b"a", 0o600), (b"b", 0o644))]
    writes = [LoggedWrite(now, ino, 0, 10, 0, 10 * at) for at, ino in enumerate(inos)]
    release = LoggedRelease(holder.folder, holder.grant.fence)
    await holder.send(*writes, release, bundles=[[await alice.extent(20)]])
    [piece] = (await bob.open("up/d/b")).layout.slices
    assert (piece.ticket.start, piece.ticket.end) == (10, 20)


async def test_a_log_reaches_only_what_its_leases_cover(alice, bob, holder):
    outside, now = await alice.write("outside"), time.time_ns()
    for change in [
        LoggedMake(now, ROOT_INO, b"f", next(holder.inos), FILE),
        LoggedSetAttr(now, outside.ino, mode=0o600),
        LoggedOpen(outside.ino, FIRST_LOGGED_HANDLE, True, False),
        LoggedLink(now, outside.ino, holder.folder, b"link"),
        LoggedRename(now, holder.folder, b"old", ROOT_INO, b"moved", 0),
        LoggedMake(now, holder.folder, b"f", await bob.call(TakeInodeRange()), FILE),
    ]:
        with refused(errno.ENOLINK):
            await holder.send(change)
    with refused(errno.ENOLINK):
        await bob.call(ApplyBatch([LoggedRemove(now, holder.folder, b"old", False)]))
    with refused(errno.EPERM):
        await holder.send(LoggedSetAttr(now, old_file(holder), uid=0))


async def test_an_inode_number_is_not_used_twice(master, alice, holder):
    ino = holder.make(b"new")
    await holder.send(LoggedRemove(0, holder.folder, b"new", False))
    with refused(errno.EINVAL, "has been used"):
        await holder.send(LoggedMake(0, holder.folder, b"again", ino, FILE))


USES = {
    "a listing": lambda user, held, _: user.ask(ListFolder, held.folder),
    "a missing name": lambda user, held, _: user.ask(Lookup, held.folder, b"new"),
    "a change of names": lambda user, *_: user.mkdir("up/d/other"),
    "a chmod": lambda user, *_: user.change("up/d", mode=0o755),
    "a chmod above": lambda user, *_: user.change("up", mode=0o755),
    "a rename above": lambda user, *_: user.rename("up", "moved"),
    "a policy above": lambda user, *_: user.set_xattr("", b"user.sector.replication", b"1"),
}
SIGHTS = {
    "a path": lambda user, *_: user.stat("up/d/old"),
    "the listing above": lambda user, *_: user.names("up"),
    "a stat by number": lambda user, held, _: user.ask(GetAttr, old_file(held)),
    "an open by number": lambda user, held, _: user.ask(Open, old_file(held)),
    "a job's pin": lambda user, held, _: user.ask(GetLayouts, [old_file(held)]),
    "an xattr": lambda user, held, _: user.ask(GetXattr, old_file(held), DURABILITY_XATTR),
    "a link from elsewhere": lambda user, held, _: user.ask(Link, old_file(held), ROOT_INO, b"l"),
}
UNSENT = {"an unsent inode": lambda user, _, ino: user.ask(GetAttr, ino)}


@pytest.mark.parametrize(
    ("durability", "use"),
    [*((b"close", use) for use in USES), *((b"fsync", use) for use in USES | SIGHTS | UNSENT)],
)
async def test_whoever_needs_what_a_lease_covers_has_the_log_sent_first(root, holder, nursery, use):
    ino = holder.make(b"new")
    nursery.start_soon(holder.answer_recall)
    await (USES | SIGHTS | UNSENT)[use](root, holder, ino)
    assert not holder.log


@pytest.mark.parametrize("durability", [b"close"])
async def test_files_in_a_close_folder_are_used_without_a_recall(alice, root, holder):
    for use in SIGHTS.values():
        await use(root, holder, 0)
    await root.change("up/d/old", mode=0o600)
    assert not alice.told


async def test_the_holders_own_request_recalls_the_lease_too(alice, holder, nursery):
    holder.make(b"new")
    nursery.start_soon(holder.answer_recall)
    with refused(errno.EEXIST):
        await alice.mkdir("up/d/new")


async def test_a_contended_folder_is_left_unleased_for_a_while(alice, bob, holder, nursery):
    nursery.start_soon(holder.answer_recall)
    await bob.names("up/d")
    await trio.sleep(CONTENDED_SECONDS / 2)
    assert not (await lease(alice, "up/d")).folders
    await trio.sleep(CONTENDED_SECONDS)
    assert (await lease(alice, "up/d")).folders


async def test_what_other_sessions_can_see_is_not_covered(master, alice):
    await alice.mkdir("d")
    await alice.set_xattr("d", DURABILITY_XATTR, b"fsync")
    inos = {name: (await alice.write(f"d/{name}")).ino for name in ("own", "open", "link", "one")}
    await alice.link("d/link", "elsewhere")
    await alice.set_xattr("d/one", b"user.sector.replication", b"1")
    mount = await master.visit(caches=True)
    await mount.open("d/open")
    await mount.names("d")
    assert not (await lease(alice, "d")).folders
    await trio.sleep(2)
    [folder] = (await lease(alice, "d")).folders
    assert set(inos.values()) - set(folder.uncovered) == {inos["own"]}


async def test_a_mount_that_has_just_ended_is_not_in_the_way_of_a_lease(master, alice):
    await alice.mkdir("d")
    await alice.set_xattr("d", DURABILITY_XATTR, b"fsync")
    mount = await master.visit(caches=True)
    await mount.names("d")
    assert not (await lease(alice, "d")).folders
    await mount.call(EndSession())
    assert (await lease(alice, "d")).folders


async def test_what_the_holder_has_cached_is_invalidated_after_its_lease(master, root):
    await root.mkdir("d")
    await root.set_xattr("d", DURABILITY_XATTR, b"fsync")
    file, mount = await root.write("d/f"), await master.visit(caches=True)
    grant = await lease(mount, "d")
    await trio.sleep(5)
    await mount.call(ApplyBatch([LoggedRelease(grant.folders[0].attr.ino, grant.fence)]))
    await root.change("d/f", mode=0o600)
    assert [told.inos for told in mount.told] == [[file.ino]]


async def test_a_tree_is_leased_as_far_as_its_durability_and_the_room_go(alice, bob):
    for path in ("t", "t/a", "t/a/deep", "t/safe", "t/safe/inner"):
        await alice.mkdir(path, 0o777)
    await alice.set_xattr("t", DURABILITY_XATTR, b"fsync")
    await alice.set_xattr("t/safe", DURABILITY_XATTR, b"close")
    assert not (await lease(alice, "t", room=1)).folders
    expected = [(await alice.stat(path)).ino for path in ("t", "t/a", "t/a/deep")]
    assert [each.attr.ino for each in (await lease(alice, "t", below=True)).folders] == expected


async def test_a_grant_goes_on_with_the_folders_that_the_last_one_left(alice, bob):
    paths = ("t", "t/a", "t/b", "t/c", "other", "other/d")
    ino = {path: (await alice.mkdir(path, 0o777)).ino for path in paths}
    for path in ("t", "other"):
        await alice.set_xattr(path, DURABILITY_XATTR, b"fsync")
    first = await lease(alice, "t", below=True, room=11)
    assert [each.attr.ino for each in first.folders] == [ino["t"]]
    assert first.left == [ino["t/c"], ino["t/b"], ino["t/a"]]
    second = await lease(alice, "t/b", below=True, ahead=[*first.left, ino["other/d"]])
    assert [each.attr.ino for each in second.folders] == [ino["t/b"], ino["t/c"], ino["t/a"]]


async def test_leases_of_two_sessions_do_not_nest_under_write_back(alice, bob, holder):
    await alice.set_xattr("up", b"user.note", b"")
    assert not (await lease(bob, "up", write_through=False)).folders
    assert (await lease(bob, "up")).folders


async def test_some_folders_are_never_leased(root, alice):
    await root.set_xattr("", DURABILITY_XATTR, b"fsync")
    await root.mkdir("private", 0o733)
    for ino in (JOBS_INO, WORK_INO, (await root.stat("private")).ino):
        assert not (await alice.ask(LeaseFolders, ino, 1000, True)).folders
    grant = await root.ask(LeaseFolders, ROOT_INO, 1000, below=True)
    assert JOBS_INO not in [each.attr.ino for each in grant.folders]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_holder_that_is_away_keeps_its_lease_as_long_as_its_session(
    master, alice, bob, holder, nursery, restart
):
    async def come_back():
        await trio.sleep(SESSION_TIMEOUT - 0.5)
        await alice.connect()
        await holder.answer_recall()

    holder.make(b"new")
    alice.connection.close()
    if restart:
        await master.restart()
        await bob.connect()
    nursery.start_soon(come_back)
    assert await bob.names("up/d") == ["new", "old"]


async def test_a_lease_ends_with_its_holders_session(master, alice, bob, holder):
    alice.connection.close()
    assert await seconds_for(bob.write("up/d/f")) == pytest.approx(SESSION_TIMEOUT, abs=0.5)
    assert [master.count(table) for table in ("folder_leases", "inode_ranges")] == [0, 0]


@pytest.mark.parametrize("durability", [b"close"])
async def test_a_holder_that_ignores_recalls_loses_the_lease_and_overwrites_nothing(bob, holder):
    waited = await seconds_for(bob.write("up/d/new"))
    assert waited == pytest.approx(RECALL_TIMEOUT + SILENCE_SECONDS, abs=1.5)
    holder.make(b"new")
    with refused(errno.ENOLINK, "lease"):
        await holder.send()


async def test_a_new_security_policy_recalls_every_lease(master, holder):
    master.set_policy(version=2)
    with trio.fail_after(1):
        await holder.answer_recall()


async def test_a_new_security_policy_waits_a_while_for_its_recalls(master, holder):
    master.set_policy(version=2)
    assert await seconds_for(master.term.authority.wait_for_clients()) == pytest.approx(1)
    await holder.answer_recall()
    assert await seconds_for(master.term.authority.wait_for_clients()) == 0


async def test_reservations_together_stay_within_the_slaves_reserve(master):
    sizes = []
    for _ in range(30):
        visitor = await master.visit()
        wanted = SpaceWanted(visitor.caller, ROOT_INO, 16 << 20)
        sizes.append((await visitor.call(ReserveSpace(wanted))).size)
    assert sizes[0] == 16 << 20 and sizes[-1] < 1 << 10 and sum(sizes) <= 128 << 20
    await trio.sleep(11)
    assert (await visitor.call(ReserveSpace(wanted))).size == 16 << 20


@pytest.mark.parametrize("value", [b"fsync", b"FSYNC\r\n", b"\xef\xbb\xbf fsync\0"])
async def test_durability_is_inherited(alice, value):
    async def durability_of(path):
        return await alice.ask(GetXattr, (await alice.stat(path)).ino, DURABILITY_XATTR)

    await alice.mkdir("d")
    await alice.write("d/f")
    assert await durability_of("d/f") == b"close"
    await alice.set_xattr("d", DURABILITY_XATTR, value)
    assert await durability_of("d/f") == b"fsync"
    await alice.set_xattr("d", DURABILITY_XATTR, None)
    assert await durability_of("d/f") == b"close"


async def test_a_bad_durability_is_refused(alice, bob):
    await alice.mkdir("d", 0o777)
    await alice.write("f")
    for value in (b"", b"never", b"1"):
        with refused(errno.EINVAL, "give close or fsync"):
            await alice.set_xattr("d", DURABILITY_XATTR, value)
    with refused(errno.ENOTDIR, "on a folder"):
        await alice.set_xattr("f", DURABILITY_XATTR, b"fsync")
    with refused(errno.EPERM):
        await bob.set_xattr("d", DURABILITY_XATTR, b"fsync")
