import errno
import stat

import pytest
import trio
from msgspec.structs import replace

from sectorfs.protocol.jobs import CheckOutput, ClaimRun, PublishOutput, WatchRuns, WriteResult
from sectorfs.protocol.namespace import (
    APPEND_ONLY,
    JOBS_INO,
    ROOT_INO,
    WORK_INO,
    Lookup,
    MakeNode,
    RemoveTree,
)
from sectorfs.wire.identity import Role
from tests.support.master import SESSION_TIMEOUT, on_both_stores, refused

SPEC = ".jobs/job.toml"


async def prepare(user, sphered, **options):
    """Runs a job up to its publishing."""
    await user.write(SPEC)
    run = await sphered.claim()
    work = await sphered.ask(MakeNode, WORK_INO, b"run-%d" % run.id, stat.S_IFDIR | 0o700)
    output = await sphered.ask(MakeNode, work.ino, b"output", stat.S_IFDIR | 0o755)
    await sphered.call(await sphered.file(output.ino, b"part-%d" % run.id))
    return run, PublishOutput(run.id, work.ino, b"output", ROOT_INO, b"out", **options)


@on_both_stores
async def test_one_sphered_holds_a_run_until_its_session_ends(master, alice, sphered):
    await alice.write(SPEC)
    run = await sphered.claim()
    await master.restart()
    second = await master.visit(role=Role.SPHERED, name="second")
    with refused(errno.EBUSY):
        await second.call(ClaimRun(run.id))
    with refused(errno.ENOLINK):
        await second.call(WriteResult(run.id, await second.file(JOBS_INO, b"job.done")))
    await trio.sleep(SESSION_TIMEOUT + 1)
    assert (await second.call(ClaimRun(run.id))).id == run.id


async def test_only_sphered_sees_runs_and_writes_only_their_own_results(alice, root, sphered):
    await alice.write(SPEC)
    with refused(errno.EACCES):
        await root.call(WatchRuns())
    run = await sphered.claim()
    for parent, name in ((JOBS_INO, b"bob.done"), (JOBS_INO, b"job.toml"), (ROOT_INO, b"job.log")):
        with refused(errno.EINVAL):
            await sphered.call(WriteResult(run.id, await sphered.file(parent, name)))


async def test_a_run_whose_spec_is_removed_publishes_nothing_and_ends_in_failed(alice, sphered):
    run, publish = await prepare(alice, sphered)
    await alice.remove(SPEC)
    assert (await sphered.claim()).cancelled
    for late in (sphered.call(publish), sphered.report(run, b".done")):
        with refused(errno.ECANCELED):
            await late
    await sphered.report(run, b".failed")
    assert (await sphered.runs(), await alice.names(".jobs")) == ([], ["job.failed"])


async def test_a_run_that_has_published_is_past_cancelling(alice, sphered):
    run, publish = await prepare(alice, sphered)
    await sphered.call(publish)
    await alice.remove(SPEC)
    await sphered.report(run, b".done")
    assert await alice.names(".jobs") == ["job.done"]


async def test_an_output_cannot_fill_the_empty_trash(alice, sphered):
    run, _ = await prepare(alice, sphered)
    with refused(errno.EROFS):
        await sphered.call(CheckOutput(run.id, ROOT_INO, b".trash"))


async def test_an_output_replaces_nothing_that_chattr_protects(root, alice, sphered):
    await sphered.call((await prepare(alice, sphered))[1])
    await alice.mkdir("empty")
    await root.change("empty", flags=APPEND_ONLY)
    await root.change("out/part-1", flags=APPEND_ONLY)
    _, publish = await prepare(alice, sphered, overwrite=True)
    for request in (publish, replace(publish, new_name=b"empty")):
        with refused(errno.EPERM, "append-only"):
            await sphered.call(request)


async def test_overwrite_replaces_a_jobs_output_once_and_frees_it(master, root, alice, sphered):
    await root.turn_trash_off()
    await sphered.call((await prepare(alice, sphered))[1])
    run, publish = await prepare(alice, sphered, overwrite=True)
    with refused(errno.EEXIST, "set overwrite = true"):
        await sphered.call(CheckOutput(run.id, ROOT_INO, b"out"))
    await sphered.call(publish)
    await sphered.call(publish)
    assert await alice.names("out") == ["part-2"]
    await sphered.ask(RemoveTree, b"run-1")
    await trio.sleep(2)
    assert master.count("extents") == 2  # the spec and the new part


async def someones_folder(user):
    await user.rename("out", "elsewhere")
    await user.mkdir("out")
    await user.mkdir("out/plots")


async def added_notes(user):
    await user.write("out/notes")


async def edited_part(user):
    await user.write("out/part-1")


@pytest.mark.parametrize("meddle", [someones_folder, added_notes, edited_part])
async def test_overwrite_never_takes_what_a_person_made(alice, sphered, meddle):
    await sphered.call((await prepare(alice, sphered))[1])
    _, publish = await prepare(alice, sphered, overwrite=True)
    await meddle(alice)
    before = await alice.names("out")
    with refused(errno.EEXIST, "not an earlier job's output"):
        await sphered.call(publish)
    assert await alice.names("out") == before


async def test_overwrite_needs_the_right_to_remove_the_output(root, alice, sphered):
    await sphered.call((await prepare(alice, sphered))[1])
    await root.change("out", uid=0)
    with refused(errno.EACCES):
        await sphered.call((await prepare(alice, sphered, overwrite=True))[1])


async def test_scratch_files_are_never_published(alice, sphered):
    _, publish = await prepare(alice, sphered)
    output = await sphered.ask(Lookup, publish.parent, publish.name)
    await sphered.call(await sphered.file(output.ino, b"unsynced", scratch=True))
    with refused(errno.EINVAL, "scratch"):
        await sphered.call(publish)
