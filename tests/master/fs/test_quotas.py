"""What the master refuses under a quota, and what it must never refuse."""

import contextlib
import errno
import stat

import pytest
import trio

from sectorfs.master.fs.quotas import enforcer, uncommitted
from sectorfs.protocol import changes, cluster, files, jobs, namespace
from sectorfs.protocol.extents import OpenGrant, RenewGrant
from sectorfs.protocol.namespace import RENAME_EXCHANGE, ROOT_INO, WORK_INO
from sectorfs.protocol.quotas import (
    FILE_QUOTA_XATTR,
    QUOTA_XATTR,
    UNSENT_BYTES,
    UNSENT_FILES,
    USAGE_XATTR,
    GetFolderSpace,
    ListUsage,
    SetUserQuota,
)
from sectorfs.protocol.security import Account
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, BOB, on_both_stores, refused

COPIES = b"user.sector.replication"
FOLDER = stat.S_IFDIR | 0o755


async def get(visitor, path, name):
    return await visitor.ask(namespace.GetXattr, (await visitor.stat(path)).ino, name)


async def limited(root, path="q", size=b"100", count=None):
    folder = await root.mkdir(path, 0o777)
    if size:
        await root.set_xattr(path, QUOTA_XATTR, size)
    if count:
        await root.set_xattr(path, FILE_QUOTA_XATTR, count)
    return folder.ino


@on_both_stores
async def test_a_folder_takes_exactly_its_quota_also_after_a_restart(master, root, alice):
    await limited(root, count=b"4")
    await alice.mkdir("q/d")
    await alice.write("q/d/a", 60)
    await master.restart()
    await alice.connect()
    opened = await alice.create("q/b")
    with refused(errno.EDQUOT, "quota of '/q', which is 100 B"):
        await alice.commit(opened, 0, 41)
    await alice.commit(opened, 1 << 30, 40)  # a hole is free
    await alice.commit(opened, 1 << 30, 40)  # and so is overwriting
    await alice.symlink("a", "q/c")
    with refused(errno.EDQUOT, "which is 4 files"):
        await alice.mkdir("q/e")
    assert await get(alice, "q", USAGE_XATTR) == b"100 4"
    space = await alice.ask(GetFolderSpace, opened.attr.ino)
    assert (space.total, space.free, space.files, space.free_files) == (100, 0, 4, 0)


async def test_past_a_quota_all_that_adds_nothing_still_works(root, alice):
    await root.mkdir("q", 0o777)
    await alice.mkdir("q/d")
    for name in "abc":
        await alice.write(f"q/{name}", 100)
    await root.set_xattr("q", QUOTA_XATTR, b"10")
    await root.set_xattr("q", FILE_QUOTA_XATTR, b"1")
    await alice.rename("q/a", "q/d/a")
    await alice.link("q/d/a", "q/a")
    await alice.change("q/b", size=50)
    await alice.rename("q/b", "q/c")
    await alice.remove("q/c")
    await alice.rename("q/d", "d")
    assert await get(alice, "q", USAGE_XATTR) == b"100 1"


async def test_what_comes_in_by_a_rename_a_link_or_a_clone_counts(root, alice):
    folder = await limited(root)
    await alice.mkdir("d")
    big = await alice.write("d/big", 101)
    await alice.write("q/small", 10)
    (whole,) = await alice.ask(files.GetLayouts, [big.ino])
    for attempt in (
        lambda: alice.rename("d/big", "q/big"),
        lambda: alice.rename("d", "q/d"),
        lambda: alice.rename("d", "q/small", RENAME_EXCHANGE),
        lambda: alice.link("d/big", "q/big"),
        lambda: alice.ask(files.Assemble, folder, b"clone", 0o644, 101, whole.layout.slices),
    ):
        with refused(errno.EDQUOT):
            await attempt()
    await alice.link("q/small", "d/small")
    with refused(errno.EDQUOT):
        await alice.commit(await alice.open("d/small", write=True), 10, 91)
    assert await get(alice, "q", USAGE_XATTR) == b"10 1"


async def test_the_trash_does_not_count_until_it_is_restored(root, alice):
    await root.call(SetUserQuota(ALICE.uid, 100))
    await alice.mkdir("d")
    await alice.write("d/a", 80)
    await alice.remove("d/a")
    await alice.remove("d", folder=True)
    await alice.write("b", 80)
    (day,) = await root.names(".trash")
    with refused(errno.EDQUOT, "uid 1001"):
        await alice.rename(f".trash/{day}/d", "d")
    await alice.remove("b")
    await alice.rename(f".trash/{day}/d", "d")
    (usage,) = await alice.ask(ListUsage)
    assert (usage.size, usage.files, usage.quota, usage.trash_size) == (80, 2, 100, 80)


@on_both_stores
async def test_a_folder_comes_back_from_the_trash_with_its_quota(master, root, alice):
    await alice.mkdir("top")
    await alice.mkdir("top/q")
    await root.set_xattr("top/q", QUOTA_XATTR, b"100")
    for name in "ab":  # the trash gathers more than the quota
        await alice.write(f"top/q/{name}", 80)
        await alice.remove(f"top/q/{name}")
    await alice.remove("top/q", folder=True)
    await alice.remove("top", folder=True)
    await master.restart()
    await alice.connect()
    (day,) = await alice.names(".trash")
    await alice.rename(f".trash/{day}/top", "back")
    assert await get(alice, "back/q", USAGE_XATTR) == b"160 2"
    await alice.remove("back/q/a")
    with refused(errno.EDQUOT, "quota of '/back/q', which is 100 B"):
        await alice.write("back/q/c", 21)


@pytest.mark.parametrize("has_trash", [True, False])
async def test_a_quota_ends_with_the_last_of_its_folder(master, root, has_trash):
    await root.set_xattr("/", namespace.TRASH_XATTR, b"7d" if has_trash else b"0")
    await limited(root)
    await root.remove("q", folder=True)
    assert master.count("quotas") == has_trash
    for day in await root.names(".trash"):
        await root.remove(f".trash/{day}/q", folder=True)
    assert not master.count("quotas")


async def test_a_file_counts_for_its_owner_whoever_writes_it(root, alice, bob):
    await root.call(SetUserQuota(ALICE.uid, 100, 2))
    await alice.write("a", 90, mode=0o666)
    with refused(errno.EDQUOT):
        await bob.commit(await bob.open("a", write=True), 90, 11)
    await bob.write("b", 11)
    with refused(errno.EDQUOT):
        await root.change("b", uid=ALICE.uid)
    await root.change("a", uid=BOB.uid)
    await root.change("b", uid=ALICE.uid)
    assert [(each.uid, each.size) for each in await root.ask(ListUsage)][1:] == [
        (ALICE.uid, 11),
        (BOB.uid, 90),
    ]
    with refused(errno.EACCES):
        await bob.ask(ListUsage, ALICE.uid)
    with refused(errno.EACCES):
        await alice.call(SetUserQuota(ALICE.uid, 0))


async def test_a_removed_file_counts_while_it_is_open_even_without_its_folder(master, root, alice):
    await limited(root)
    await alice.mkdir("q/d")
    opened = await alice.create("q/d/a")
    await alice.commit(opened, 0, 60)
    await alice.remove("q/d/a")
    await alice.remove("q/d", folder=True)
    await master.restart()
    await alice.connect([opened.handle])
    assert await get(alice, "q", USAGE_XATTR) == b"0 0"
    with refused(errno.EDQUOT):
        await alice.commit(opened, 60, 41)
    other = await alice.create("q/b")
    with refused(errno.EDQUOT):
        await alice.commit(other, 0, 41)
    await alice.close(opened)
    await alice.commit(other, 0, 100)


async def test_a_file_without_a_name_counts_once_before_and_after_it_gets_one(root, alice):
    folder = await limited(root, count=b"1")
    opened = await alice.ask(files.Create, folder, b"", 0o600, unnamed=True)
    await alice.commit(opened, 0, 100)
    with refused(errno.EDQUOT):
        await alice.commit(opened, 100, 1)
    with refused(errno.EDQUOT):
        await alice.ask(files.Create, folder, b"", 0o600, unnamed=True)
    await alice.ask(namespace.Link, opened.attr.ino, folder, b"named")
    assert await get(alice, "q", USAGE_XATTR) == b"100 1"


async def test_a_write_waits_for_a_close_that_is_on_its_way(master, root, alice):
    async def close_late():
        await trio.sleep(enforcer.CLOSING_SECONDS / 2)
        await alice.close(opened)

    await limited(root)
    await alice.commit(opened := await alice.create("q/a"), 0, 100)
    await alice.remove("q/a")
    master.nursery.start_soon(close_late)
    await alice.write("q/b", 100)


@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        (QUOTA_XATTR, b"10T", b"10T"),
        (QUOTA_XATTR, b"\xef\xbb\xbf1.5 gib\r\n", b"1536M"),
        (QUOTA_XATTR, b"1000001", b"1000001"),
        (FILE_QUOTA_XATTR, b"1,000,000\n", b"1000000"),
        (FILE_QUOTA_XATTR, b"50k", b"50000"),
        (FILE_QUOTA_XATTR, b"1.5 M", b"1500000"),
    ],
)
async def test_only_an_admin_sets_a_quota_as_people_write_it(root, alice, name, given, shown):
    await alice.mkdir("d")
    await alice.mkdir("d/e")
    await root.set_xattr("d", name, given)
    assert await get(alice, "d", name) == await get(alice, "d/e", name) == shown
    for value in (b"1", None):
        with refused(errno.EPERM, "only an admin"):
            await alice.set_xattr("d", name, value)
    for bad in (b"", b"-1", b"lots", b"0.1", b"9" * 19, b"\xff"):
        with refused(errno.EINVAL, "give"):
            await root.set_xattr("d", name, bad)
    await root.set_xattr("d", name, None)
    with refused(errno.ENODATA):
        await get(alice, "d", name)


async def test_a_user_under_a_quota_cannot_ask_for_more_copies(root, alice, bob):
    await alice.mkdir("home", 0o777)
    await alice.mkdir("home/q")
    await root.set_xattr("home/q", QUOTA_XATTR, b"100")
    await root.call(SetUserQuota(BOB.uid, 100))
    await alice.write("home/q/a")
    await bob.write("b")
    await alice.mkdir("many")
    await alice.set_xattr("many", COPIES, b"8")
    await alice.mkdir("d")
    await alice.write("d/f")
    await alice.set_xattr("d/f", COPIES, b"8")
    folder = (await alice.stat("home/q")).ino
    for attempt in (
        lambda: alice.set_xattr("home/q/a", COPIES, b"4"),
        lambda: alice.set_xattr("home/q", COPIES, b"4"),
        lambda: alice.set_xattr("home", COPIES, b"4"),
        lambda: alice.rename("d", "home/q/d"),
        lambda: alice.link("d/f", "home/q/f"),
        lambda: alice.rename("home", "many/home"),
        lambda: bob.set_xattr("b", COPIES, b"4"),
        lambda: alice.ask(files.Assemble, folder, b"new", 0o644, 0, [], replication=4),
        lambda: bob.ask(files.Assemble, ROOT_INO, b"new", 0o644, 0, [], xattrs={COPIES: b"4"}),
    ):
        with refused(errno.EDQUOT, "only an admin"):
            await attempt()
    await alice.set_xattr("home/q", COPIES, b"1")
    await alice.set_xattr("home/q", COPIES, None)
    await root.set_xattr("home/q", COPIES, b"1")
    with refused(errno.EDQUOT):
        await alice.set_xattr("home/q", COPIES, None)
    await root.set_xattr("home/q", COPIES, b"8")
    await alice.rename("d", "home/q/d")


async def test_snapshots_and_the_trash_are_no_way_round(root, alice):
    await alice.mkdir("q")
    await root.set_xattr("q", QUOTA_XATTR, b"100")
    for name, value in ((b"user.sector.trash", b"8d"), (b"user.sector.snapshots", b"hourly=9")):
        with refused(errno.EDQUOT, "only an admin"):
            await alice.set_xattr("q", name, value)
    await alice.set_xattr("q", b"user.sector.trash", b"1d")
    for name in "ab":
        await alice.write(f"q/{name}", 100)
        await alice.mkdir(f"q/.snapshots/{name}")
        await alice.change(f"q/{name}", mode=0o600)
        await alice.mkdir(f"q/.snapshots/{name}2")
        await alice.remove(f"q/{name}")
        if name == "a":
            await alice.remove("q/.snapshots/a", folder=True)
    with refused(errno.EDQUOT, "drop one first"):
        await alice.mkdir("q/.snapshots/c")
    await root.mkdir("q/.snapshots/c")


async def lease(visitor, folder):
    grant = await visitor.ask(changes.LeaseFolders, folder, 1000)
    return grant.fence if grant.folders else None


async def log_write(visitor, ino, position, length):
    write = changes.LoggedWrite(0, ino, position, length, 0, 0)
    return await visitor.call(changes.ApplyBatch([write], [[await visitor.extent(length)]]))


async def write_back_folder(root, alice, size):
    folder = await limited(root, size=b"%d" % size)
    await root.set_xattr("q", namespace.DURABILITY_XATTR, b"fsync")
    await root.mkdir("q/other", 0o777)
    return folder, (await alice.write("q/a", 1)).ino


async def test_a_log_keeps_its_margin_across_a_restart_and_no_more(master, root, alice, bob):
    half = UNSENT_BYTES // 2
    folder, ino = await write_back_folder(root, alice, UNSENT_BYTES + 101)
    assert await lease(alice, folder)
    assert not (await log_write(alice, ino, 1, 100)).near_quota
    await master.restart()
    await alice.connect()
    assert (await log_write(alice, ino, 101, half)).near_quota
    assert (await log_write(alice, ino, 101 + half, half)).near_quota
    with refused(errno.EDQUOT):
        await log_write(alice, ino, 101 + 2 * half, 1)


async def test_a_request_that_would_eat_into_a_margin_recalls_the_lease(master, root, alice, bob):
    async def bob_writes():
        with refused(errno.EDQUOT):
            await bob.commit(opened, 0, 60 << 20)
        done.set()

    folder, ino = await write_back_folder(root, alice, UNSENT_BYTES + 1)
    await root.mkdir("q/bobs", 0o777)
    await alice.rename("q/a", "q/other/a")
    opened, done = await bob.create("q/bobs/b"), trio.Event()
    other, bobs = [(await root.stat(path)).ino for path in ("q/other", "q/bobs")]
    fence = await lease(alice, other)
    assert fence and not await lease(bob, bobs)
    master.nursery.start_soon(bob_writes)
    await trio.sleep(1)
    assert not done.is_set() and files.RecallLease(other, fence, folder=True) in alice.told
    await log_write(alice, ino, 1, 60 << 20)
    await alice.call(changes.ApplyBatch([changes.LoggedRelease(other, fence)]))
    await done.wait()
    assert not await lease(alice, folder)


async def test_a_log_is_told_where_it_could_add_to_another_quota(root, alice):
    await root.set_xattr("/", namespace.DURABILITY_XATTR, b"fsync")
    await root.call(SetUserQuota(ALICE.uid, 100))
    folder = await limited(root, size=None, count=b"%d" % (2 * UNSENT_FILES))
    hers = await alice.write("hers")
    grant = await root.ask(changes.LeaseFolders, ROOT_INO, 1000, below=True)
    leased = {each.attr.ino: each for each in grant.folders}
    assert leased[folder].policy_root == folder
    assert (leased[ROOT_INO].uncovered, grant.limited_uids) == ([hers.ino], [ALICE.uid])
    with refused(errno.EDQUOT):
        await log_write(root, hers.ino, 10, 91)


async def test_only_a_user_who_may_write_reserves_space(root, alice):
    folder = await root.mkdir("d")
    inner = await root.mkdir("d/open", 0o777)
    await root.set_xattr("d", namespace.DURABILITY_XATTR, b"fsync")
    wanted = changes.SpaceWanted(ALICE, folder.ino, 1000)
    with refused(errno.EACCES):
        await alice.call(changes.ReserveSpace(wanted))
    assert (await alice.call(changes.ApplyBatch([], [], [wanted]))).reservations == [None]
    assert await lease(alice, inner.ino)
    assert (await alice.call(changes.ReserveSpace(wanted))).size == 1000


async def test_a_job_has_an_allowance_and_its_output_obeys_the_quotas(master, root, alice):
    await root.call(SetUserQuota(ALICE.uid, 30))
    folder = await limited(root, size=b"15")
    public = await root.write("public", 1000)
    await alice.write(".jobs/job")
    sphered = await master.visit(ALICE, Role.SPHERED)
    await sphered.call(jobs.ClaimRun(1))
    run = (await sphered.ask(namespace.MakeNode, WORK_INO, b"run-1", FOLDER)).ino
    (whole,) = await sphered.ask(files.GetLayouts, [public.ino])
    await sphered.ask(files.Assemble, run, b"pin", 0o600, 1000, whole.layout.slices, scratch=True)
    draft = (await sphered.ask(namespace.MakeNode, run, b"draft", FOLDER)).ino
    for name in (b"a", b"b"):
        await sphered.call(await sphered.file(draft, name))
    for number in range(10):
        await sphered.call(await sphered.file(run, b"%d" % number, scratch=True))
    with refused(errno.EDQUOT, "working files"):
        await sphered.call(await sphered.file(run, b"more", scratch=True))
    for target in ((folder, b"out"), (ROOT_INO, b"q")):
        with refused(errno.EDQUOT, "'/q'"):
            await sphered.call(jobs.PublishOutput(1, run, b"draft", *target, False, False))
    await sphered.ask(namespace.Remove, draft, b"b", False)
    await sphered.call(jobs.PublishOutput(1, run, b"draft", ROOT_INO, b"q", False, True))
    assert (await get(root, "q", QUOTA_XATTR), await get(root, "q", USAGE_XATTR)) == (
        b"15",
        b"10 1",
    )
    await root.call(SetUserQuota(ALICE.uid, 1, 1))
    await sphered.call(jobs.WriteResult(1, await sphered.file(namespace.JOBS_INO, b"job.done")))


async def hold_on_the_slave(master, monkeypatch):
    """Returns the lengths, by extent, that the slave will say that it holds."""

    class Slave:
        async def call(self, order):
            ids = sorted(id for id in held if id.startswith(order.prefix))
            return cluster.Inventory(ids, False, [held[id] for id in ids])

    held = {}
    monkeypatch.setattr(master.term.replicas, "slave_connection", lambda id: Slave())
    monkeypatch.setattr(uncommitted, "ROUND_SECONDS", 0.1)
    await trio.sleep(10)
    return held


@pytest.mark.parametrize("limit", ["user", "folder", None])
async def test_extents_that_are_never_committed_go(master, root, monkeypatch, limit):
    await limited(root, size=b"100" if limit == "folder" else None)
    await root.call(SetUserQuota(ALICE.uid if limit == "user" else BOB.uid, 100))
    master.set_policy(accounts=[Account("alice", ALICE.uid, ALICE.gid, write=("/q",))])
    held = await hold_on_the_slave(master, monkeypatch)
    alice = await master.visit(ALICE, Role.ACCOUNT, "alice")
    grant = await alice.call(OpenGrant())
    held[grant.new_extent_id()] = 2 * uncommitted.IN_FLIGHT
    await trio.sleep(1)
    await alice.call(RenewGrant(grant.id))
    held[grant.new_extent_id()] = 1000
    await trio.sleep(1)
    with refused(errno.ENOLINK) if limit else contextlib.nullcontext():
        await alice.call(RenewGrant(grant.id))


async def test_a_job_fails_if_it_writes_on_and_never_commits(master, root, alice, monkeypatch):
    await root.call(SetUserQuota(ALICE.uid, 100))
    held = await hold_on_the_slave(master, monkeypatch)
    await alice.write(".jobs/job")
    sphered = await master.visit(role=Role.SPHERED)
    await sphered.call(jobs.ClaimRun(1))
    grant = await sphered.call(OpenGrant(ALICE.uid))
    for length, is_refused in ((2 * uncommitted.IN_FLIGHT + 800, False), (2, True)):
        held[grant.new_extent_id()] = length
        await trio.sleep(1)
        (run,) = (await sphered.call(jobs.WatchRuns())).runs
        assert ("working files" in run.refusal) == is_refused


async def test_trash_beyond_a_users_quota_is_the_first_to_make_room(master, root, alice, bob):
    await root.call(SetUserQuota(BOB.uid, 100))
    for user, name in ((alice, "a"), (bob, "b"), (bob, "c"), (bob, "d")):
        await user.write(name, 100)
        await user.remove(name)
    (day,) = await root.names(".trash")
    for short, left in ((150, ["a", "d"]), (1, ["d"])):
        shortages = iter([short])
        master.term.fs.trash_expiry._bytes_short = lambda s=shortages: next(s, 0)
        await trio.sleep(1)
        assert await root.names(f".trash/{day}") == left
