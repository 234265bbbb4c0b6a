"""The master's side of standing jobs and of `after`, on a clock that jumps."""

import errno

import pytest
import trio

from sectorfs.master.jobs.standing import LONGEST_SETTLING, SETTLE_SECONDS
from sectorfs.protocol.changes import LeaseFolders
from sectorfs.protocol.jobs import INPUTS_XATTR, SPEC_XATTR
from sectorfs.protocol.namespace import DURABILITY_XATTR, GetXattr, ListXattrs
from sectorfs.protocol.pipelines import (
    AwaitJobs,
    FindUnsettled,
    MakeStanding,
    WatchedNames,
    WatchKind,
    WatchNames,
)
from tests.support.master import on_both_stores, refused

SPEC = ".jobs/job.toml"


async def begin_round(sphered, folder):
    run = await sphered.claim()
    await sphered.call(MakeStanding(run.id))
    await sphered.call(WatchNames(run.id, [WatchedNames(folder, WatchKind.GLOB, b"*.log")]))
    return run


@pytest.fixture
async def folder(alice, sphered):
    """Watched for *.log by a job whose first round is done."""
    await alice.mkdir("in")
    await alice.write(SPEC)
    ino = (await alice.stat("in")).ino
    await sphered.report(await begin_round(sphered, ino), b".done")
    return ino


async def is_done(alice):
    return "job.done" in await alice.names(".jobs")


async def test_a_burst_gives_one_round_once_it_has_settled(alice, sphered, folder):
    await alice.write("in/other.txt")
    await alice.write("in/.hidden.log")
    await trio.sleep(2 * SETTLE_SECONDS)
    assert await is_done(alice)
    for number in range(5):
        await alice.write(f"in/{number}.log")
        await trio.sleep(SETTLE_SECONDS / 2)
        assert not await is_done(alice)
        assert not await sphered.runs()
    await trio.sleep(SETTLE_SECONDS)
    await sphered.report(await begin_round(sphered, folder), b".done")
    await trio.sleep(2 * SETTLE_SECONDS)
    assert await is_done(alice)
    assert not await sphered.runs()


async def test_a_steady_stream_does_not_hold_a_round_back(alice, sphered, folder):
    began = trio.current_time()
    while not await sphered.runs():
        await alice.write(f"in/{trio.current_time()}.log")
        await trio.sleep(SETTLE_SECONDS / 2)
        assert trio.current_time() - began < LONGEST_SETTLING + 1


async def test_a_change_during_a_round_withholds_done_and_gives_another(alice, sphered, folder):
    await alice.write("in/a.log")
    await trio.sleep(2 * SETTLE_SECONDS)
    run = await begin_round(sphered, folder)
    read = await alice.stat("in/a.log")
    await alice.change("in/a.log", size=3)
    assert await sphered.call(FindUnsettled(run.id, [(read.ino, read.version)])) == [read.ino]
    await sphered.report(run, b".done")
    assert not await is_done(alice)
    await trio.sleep(2 * SETTLE_SECONDS)
    assert (await sphered.claim()).first_round == run.first_round != 0


async def test_no_round_starts_for_a_file_until_it_is_closed(alice, sphered, folder):
    opened = await alice.create("in/a.log")
    await alice.commit(opened)
    await trio.sleep(4 * SETTLE_SECONDS)
    assert not await sphered.runs()
    await alice.close(opened)
    await trio.sleep(2 * SETTLE_SECONDS)
    assert await sphered.runs()


@on_both_stores
@pytest.mark.parametrize("changed", ["before", "after"])
async def test_a_job_still_stands_after_a_restart(master, alice, sphered, folder, changed):
    if changed == "before":
        await alice.write("in/a.log")
    await master.restart()
    for visitor in (alice, sphered):
        await visitor.connect()
    if changed == "after":
        assert await is_done(alice)
        await alice.write("in/a.log")
    with trio.fail_after(60):
        while not await sphered.runs():
            await trio.sleep(SETTLE_SECONDS)


async def test_a_job_stands_no_longer_once_its_spec_is_written_or_removed(
    master, alice, sphered, folder
):
    await alice.remove(SPEC)
    run = await sphered.claim()
    assert run.cancelled
    await sphered.report(run, b".failed")
    await alice.write(SPEC)
    await sphered.report(await begin_round(sphered, folder), b".done")
    await alice.change(SPEC, size=5)
    await sphered.report(await sphered.claim(), b".done")
    await alice.write("in/a.log")
    await trio.sleep(2 * SETTLE_SECONDS)
    assert (await sphered.runs(), master.count("standing")) == ([], 0)


async def test_a_job_hears_nothing_of_a_folder_that_is_closed_to_it(alice, bob, sphered):
    await bob.mkdir("private", 0o711)
    await alice.write(SPEC)
    await sphered.report(await begin_round(sphered, (await bob.stat("private")).ino), b".done")
    await bob.write("private/a.log")
    assert await is_done(alice)


@pytest.mark.parametrize("top", ["up", "up/in"])
async def test_taking_or_dropping_a_snapshot_is_a_change(alice, sphered, top):
    for path in ("up", "up/in", "beside"):
        await alice.mkdir(path)
    await alice.write(SPEC)
    watched = (await alice.stat("up/in/.snapshots")).ino
    await sphered.report(await begin_round(sphered, watched), b".done")
    await alice.mkdir("beside/.snapshots/a.log")
    await alice.mkdir(f"{top}/.snapshots/unmatched")
    assert await is_done(alice)
    await alice.mkdir(f"{top}/.snapshots/a.log")
    assert not await is_done(alice)
    await trio.sleep(2 * SETTLE_SECONDS)
    await sphered.report(await begin_round(sphered, watched), b".done")
    assert await is_done(alice)
    await alice.remove(f"{top}/.snapshots/a.log", folder=True)
    assert not await is_done(alice)


async def test_an_output_that_is_removed_is_made_again_but_not_one_that_is_replaced(alice, sphered):
    folder = (await alice.mkdir("reports")).ino
    await alice.write(SPEC)
    run = await sphered.claim()
    await sphered.call(MakeStanding(run.id))
    await sphered.call(WatchNames(run.id, outputs=[(folder, b"out")]))
    await sphered.report(run, b".done")
    for name in ("out", "new", "other"):
        await alice.write(f"reports/{name}")
    await alice.rename("reports/new", "reports/out")
    await alice.remove("reports/other")
    assert await is_done(alice)
    await alice.remove("reports/out")
    assert not await is_done(alice)
    await trio.sleep(2 * SETTLE_SECONDS)
    assert await sphered.runs()


async def test_no_mount_may_hold_changes_back_while_the_output_counts_as_current(alice, folder):
    await alice.set_xattr("in", DURABILITY_XATTR, b"fsync")
    assert not (await alice.ask(LeaseFolders, folder, room=1000)).folders
    await alice.write("in/a.log")
    assert (await alice.ask(LeaseFolders, folder, room=1000)).folders


async def test_after_is_not_met_by_another_users_job_of_that_name(alice, bob, sphered):
    await bob.write(".jobs/prepare.toml")
    await sphered.report(await sphered.claim(), b".done")
    await alice.write(SPEC)
    with refused(errno.EPERM, "another user's job"):
        await sphered.call(AwaitJobs((await sphered.claim()).id, [b"prepare"]))


async def test_waiting_for_a_job_that_never_comes_fails(alice, sphered):
    await alice.write(SPEC)
    run = await sphered.claim()
    assert await sphered.call(AwaitJobs(run.id, [b"typo"])) == [b"typo"]
    with refused(errno.ENOENT, "no such job"):
        await sphered.call(AwaitJobs(run.id, [b"typo"], [b"typo"]))


async def test_only_an_outputs_owner_sees_its_spec(alice, bob):
    await alice.write("out")
    await alice.set_xattr("out", SPEC_XATTR, b"a token")
    ino = (await alice.stat("out")).ino
    assert await alice.ask(GetXattr, ino, SPEC_XATTR) == b"a token"
    assert await bob.ask(ListXattrs, ino) == []
    with refused(errno.ENODATA):
        await bob.ask(GetXattr, ino, SPEC_XATTR)


async def test_a_long_list_of_inputs_is_read_by_name_and_not_listed(alice):
    await alice.write("out")
    await alice.set_xattr("out", INPUTS_XATTR, listed := b"a path\n" * 1000)
    ino = (await alice.stat("out")).ino
    assert await alice.ask(ListXattrs, ino) == []
    assert await alice.ask(GetXattr, ino, INPUTS_XATTR) == listed
