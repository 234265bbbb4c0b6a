import errno
import stat

import pytest
import trio

from sectorfs.protocol.jobs import is_spec_name
from sectorfs.protocol.namespace import RENAME_EXCHANGE
from sectorfs.protocol.security import Account
from tests.support.master import ALICE, SESSION_TIMEOUT, on_both_stores, refused

SPEC = ".jobs/job.toml"


@pytest.mark.parametrize(
    "name",
    [
        "job",
        "job.toml",
        "JOB.JSON",
        "v1.2.toml",
        "new.toml",
        "a.toml.json",
        "a.json.TOML",
        "tmp.toml",
        "sed.toml",
    ],
)
def test_ordinary_names_are_specs(name):
    assert is_spec_name(name.encode())


@pytest.mark.parametrize(
    "name",
    [
        *(
            ".job.toml.Xy12Zq",
            ".job.toml.swp",
            "job.toml~",
            "#job.toml#",
            "job.toml.tmp",
            "job.bak",
        ),
        *("job.toml.part", "job.toml.A1B2C3", "sedK8xQ2p", "tmpab_12xyz", "tmp.k3JxP0aLq9"),
        *("job.toml___jb_tmp___", "job.tmp.4711", "job.done", "job.status", "job.toml.orig"),
    ],
)
def test_temporary_and_result_names_are_not(name):
    assert not is_spec_name(name.encode())


async def by_cp(user):
    await user.write(SPEC)


async def by_rsync(user):
    await user.write(".jobs/.job.toml.Xy12Zq", mode=0o600)
    await user.change(".jobs/.job.toml.Xy12Zq", mode=0o644, mtime=5)
    await user.rename(".jobs/.job.toml.Xy12Zq", SPEC)


async def by_mv(user):
    await user.write("job.toml")
    await user.rename("job.toml", SPEC)


async def by_vim(user):
    await user.close(await user.create(".jobs/4913"))
    await user.remove(".jobs/4913")
    await user.rename(SPEC, f"{SPEC}~")
    await user.write(SPEC)
    await user.change(SPEC, mode=0o640)
    await user.remove(f"{SPEC}~")


async def by_appending(user):
    opened = await user.open(SPEC, write=True)
    await user.commit(opened, 10)
    await user.close(opened)


@pytest.mark.parametrize("deliver", [by_cp, by_rsync, by_mv, by_vim, by_appending])
async def test_delivering_a_spec_again_drops_the_results_and_runs_it_once(alice, sphered, deliver):
    await alice.write(SPEC)
    first = await sphered.claim()
    await sphered.report(first, b".log")
    await sphered.report(first, b".done")
    await deliver(alice)
    (run,) = await sphered.runs()
    assert (run.id, run.owner, run.refusal, run.cancelled) == (first.id + 1, ALICE, "", False)
    assert await alice.names(".jobs") == ["job.toml"]


async def test_touching_or_opening_a_spec_does_not_run_it_again(alice, sphered):
    await alice.write(SPEC)
    await sphered.report(await sphered.claim(), b".done")
    await alice.close(await alice.open(SPEC, write=True))
    await alice.change(SPEC, times_are_now=True, mode=0o600)
    assert (await sphered.runs(), await alice.names(".jobs")) == ([], ["job.done", "job.toml"])


@on_both_stores
async def test_a_spec_waits_for_its_last_writer_even_across_a_restart(master, alice, sphered):
    first, second = await alice.create(SPEC), await alice.open(SPEC, write=True)
    await alice.commit(first)
    await alice.close(first)
    await master.restart()
    await alice.connect([second.handle])
    await sphered.connect()
    assert await sphered.runs() == []
    await alice.close(second)
    assert [run.refusal for run in await sphered.runs()] == [""]


async def test_rewriting_fences_the_earlier_run_before_the_new_one_starts(alice, sphered):
    await alice.write(SPEC)
    run = await sphered.claim()
    await sphered.report(run, b".status")
    await alice.open(SPEC, write=True, truncate=True)
    assert (await sphered.runs(), await alice.names(".jobs")) == ([], ["job.toml"])
    with refused(errno.ENOLINK):
        await sphered.report(run, b".done")


async def test_empty_files_symlinks_folders_and_pipes_are_not_specs(alice, sphered):
    await alice.write("real.toml")
    await alice.close(await alice.create(".jobs/empty.toml"))
    await alice.symlink("../real.toml", ".jobs/link.toml")
    await alice.make(".jobs/pipe.toml", stat.S_IFIFO | 0o644)
    await alice.mkdir(".jobs/folder.toml")
    await alice.write(".jobs/folder.toml/inner.toml")
    assert await sphered.runs() == []


async def close_after_a_lost_write(master, alice, bob, root):
    await alice.commit(opened := await alice.create(SPEC))
    await alice.close(opened, lost_writes=True)


async def dead_writer(master, alice, bob, root):
    await alice.commit(await alice.create(SPEC))
    alice.connection.close()
    await trio.sleep(SESSION_TIMEOUT + 1)


async def hard_link(master, alice, bob, root):
    await alice.write("f")
    await alice.link("f", SPEC)


async def moved_in_by_another(master, alice, bob, root):
    await alice.write("f")
    await bob.rename("f", SPEC)


async def given_away(master, alice, bob, root):
    await root.write("f")
    await root.change("f", uid=ALICE.uid)
    await alice.rename("f", SPEC)


async def edited_by_another(master, alice, bob, root):
    await alice.write("f", mode=0o666)
    await bob.commit(opened := await bob.open("f", write=True), 5, 1)
    await bob.close(opened)
    await alice.rename("f", SPEC)


async def cut_short_by_another(master, alice, bob, root):
    await alice.write("f", mode=0o666)
    await bob.change("f", size=5)
    await alice.rename("f", SPEC)


async def buffered_with_anothers_writes(master, alice, bob, root):
    own, caller = await alice.create("f", 0o666), alice.caller
    alice.caller = bob.caller
    other = await alice.open("f", write=True)
    alice.caller = caller
    await alice.rename("f", SPEC)
    await alice.commit(own)
    await alice.close(other)
    await alice.close(own)


async def too_large(master, alice, bob, root):
    await alice.write(SPEC, 1001)


async def without_the_right(master, alice, bob, root):
    master.set_policy(accounts=[Account("alice", ALICE.uid, ALICE.gid, jobs=False)])
    await alice.write(SPEC)


async def right_withdrawn(master, alice, bob, root):
    await alice.write(SPEC)
    master.set_policy(accounts=[Account("alice", ALICE.uid, ALICE.gid, jobs=False)])


@pytest.mark.parametrize(
    ("deliver", "why"),
    [
        (close_after_a_lost_write, "not written to its end"),
        (dead_writer, "not written to its end"),
        (hard_link, "hard link"),
        (moved_in_by_another, "uid 1002 wrote or moved it"),
        (given_away, "other than its owner"),
        (edited_by_another, "other than its owner"),
        (cut_short_by_another, "other than its owner"),
        (buffered_with_anothers_writes, "other than its owner"),
        (too_large, "over the limit of 1000"),
        (without_the_right, "may not run jobs"),
        (right_withdrawn, "may not run jobs"),
    ],
)
async def test_a_spec_that_may_not_run_can_only_fail(
    master, alice, bob, root, sphered, deliver, why
):
    await deliver(master, alice, bob, root)
    run = await sphered.claim()
    assert why in run.refusal
    with refused(errno.ECANCELED):
        await sphered.report(run, b".done")
    await sphered.report(run, b".failed")


async def test_two_specs_cannot_share_a_name(alice, sphered):
    await alice.write(SPEC)
    await alice.write(".jobs/job.v2.toml")
    await alice.write("other")
    for rival in (".jobs/job.json", ".jobs/job"):
        with refused(errno.EEXIST, r"job\.toml"):
            await alice.create(rival)
        with refused(errno.EEXIST):
            await alice.rename("other", rival)
    await alice.rename(SPEC, ".jobs/job.json")
    assert [run.file_name for run in await sphered.runs()] == [b"job.v2.toml", b"job.json"]


async def test_users_cannot_make_results_or_drop_anothers(alice, bob, sphered):
    await alice.write(SPEC)
    await sphered.report(await sphered.claim(), b".done")
    await alice.write("fake")
    for forge in (
        alice.create(".jobs/job.failed"),
        alice.symlink("/x", ".jobs/job.log"),
        alice.link("fake", ".jobs/job.status"),
        alice.rename("fake", ".jobs/job.done"),
        alice.rename(".jobs/job.done", "fake", RENAME_EXCHANGE),
        bob.remove(".jobs/job.done"),
    ):
        with refused(errno.EPERM):
            await forge
    done = await bob.stat(".jobs/job.done")
    assert (done.uid, stat.S_IMODE(done.mode)) == (ALICE.uid, 0o600)
    await alice.remove(SPEC)
    with refused(errno.EACCES, "another user has a job"):
        await bob.create(SPEC)
    await alice.remove(".jobs/job.done")
    await bob.create(SPEC)


async def test_too_many_jobs_are_refused_and_at_last_not_even_taken(alice, bob, sphered):
    with refused(errno.EDQUOT):
        for number in range(10):
            await alice.write(f".jobs/{number}.toml")
    await bob.write(SPEC)
    refusals = ["queued jobs" in run.refusal for run in await sphered.runs()]
    assert refusals == [False] * 3 + [True] * 4 + [False]


@on_both_stores
async def test_a_spec_from_an_older_release_becomes_private_and_its_run_keeps_its_readers(
    master, alice, sphered
):
    await alice.write(SPEC)
    with master.term.store.transaction():
        master.term.tree.update((await alice.stat(SPEC)).ino, mode=stat.S_IFREG | 0o640)
    await alice.mkdir("committed")
    await master.restart()
    await alice.connect()
    await sphered.connect()
    (run,) = await sphered.runs()
    assert (stat.S_IMODE((await alice.stat(SPEC)).mode), run.owner.umask) == (0o600, 0o027)
