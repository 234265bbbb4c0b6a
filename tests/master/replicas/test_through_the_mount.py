"""What users and admins see of replicas, on real processes."""

import errno
import json
import os
import re
import shutil

import pytest
import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.blocks import BLOCK
from sectorfs.protocol.cluster import AdminTaskKind, StartAdminTask, WatchAdminTask
from tests.support.cluster import Cluster
from tests.support.trash import turn_trash_off
from tests.support.waiting import wait_for

MIB = 1 << 20
QUICK = {"master": {"repair_grace": 0.5, "session_timeout": 5}, "admin": {"deadline": 15}}


@pytest.fixture(scope="module")
def two_sites():
    """slave-1, -3 and -5 are in site-1, with the mount; slave-2 and -4 in site-2."""
    with Cluster(compute=False, slaves=5, sites=2, settings=QUICK) as started:
        turn_trash_off(started.mount)
        yield started


@pytest.fixture
def sites(two_sites):
    two_sites.here = two_sites.mount / os.urandom(4).hex()
    two_sites.here.mkdir()
    yield two_sites
    two_sites.up()
    shutil.rmtree(two_sites.here)


def stored_files(cluster, slave):
    store = cluster.folder / slave
    return sorted([*store.glob("packs/*"), *store.glob("extents/*/*")])


def attribute(path, name):
    return os.getxattr(path, f"user.sector.{name}").decode()


def holders(path):
    return {line.split()[0]: line.split()[1] for line in attribute(path, "replicas").splitlines()}


def status(cluster):
    return json.loads(cluster.sector("status", "--json").stdout)


def written(path, size=2 * MIB):
    path.write_bytes(content := os.urandom(size))
    return content


def settled(path, count=3):
    def is_settled():
        if attribute(path, "health") == "healthy" and len(found := holders(path)) == count:
            return found
        return None

    return wait_for(is_settled, f"{count} well placed copies")


def copies_on_disk(cluster, slave, content):
    return [path for path in stored_files(cluster, slave) if content[:64] in read_or_empty(path)]


def read_or_empty(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def test_replicas_are_shown_read_and_steered_by_attributes(sites):
    content = written(path := sites.here / "file")
    times = path.stat().st_mtime_ns, path.stat().st_ctime_ns
    names = settled(path)
    assert {place.split("/")[1] for place in names.values()} == {"site-1", "site-2"}
    assert attribute(path, "replicas").count(" 100%\n") == 3
    copies = sites.mount / ".replicas" / sites.here.name / "file"
    assert {copy.name: copy.read_bytes() for copy in copies.iterdir()} == dict.fromkeys(
        names, content
    )

    os.setxattr(sites.here, "user.sector.replication", b"1")
    os.setxattr(sites.here, "user.sector.sites", b"site-2")
    assert (attribute(path, "replication"), attribute(path, "sites")) == ("1", "site-2")
    assert set(settled(path, 1)) <= {"slave-2", "slave-4"}
    assert (path.stat().st_mtime_ns, path.stat().st_ctime_ns) == times

    for name, value in (("replication", b"0"), ("sites", b"mars")):
        with pytest.raises(OSError) as refusal:
            os.setxattr(path, f"user.sector.{name}", value)
        assert refusal.value.errno == errno.EINVAL

    outside = path.rename(sites.mount / "moved-out")
    settled(outside)
    outside.unlink()


def test_the_first_copy_is_at_the_writers_site(sites):
    os.setxattr(sites.here, "user.sector.replication", b"1")
    used = set()
    for number in range(2000):  # small files that follow closely share their slaves
        written(path := sites.here / str(number), 100)
        used |= set(holders(path))
        if number >= 40 and len(used) >= 3:
            break
    assert used == {"slave-1", "slave-3", "slave-5"}


def test_an_index_that_is_renamed_in_joins_its_file(sites):
    os.setxattr(sites.here, "user.sector.replication", b"1")
    for number in range(8):
        written(sites.here / f"{number}.dat", 1000)
        written(draft := sites.here / f".{number}.draft", 16)
        draft.rename(sites.here / f"{number}.dat.idx")
    for data in sites.here.glob("*.dat"):
        wait_for(lambda data=data: holders(f"{data}.idx") == holders(data), "the index to move")


def test_a_returning_slave_is_trimmed_and_drops_what_was_deleted_meanwhile(sites):
    os.setxattr(sites.here, "user.sector.replication", b"4")
    kept, removed = sites.here / "kept", sites.here / "removed"
    content, removed_content = written(kept), written(removed)
    absent = min(settled(kept, 4).keys() & settled(removed, 4).keys())
    sites.kill(absent)
    removed.unlink()
    wait_for(lambda: absent not in holders(kept), "the master to notice")
    settled(kept, 4)
    assert copies_on_disk(sites, absent, removed_content)

    sites.up()
    slaves = [f"slave-{number}" for number in range(1, 6)]
    wait_for(lambda: not copies_on_disk(sites, absent, removed_content), "the space to return")
    wait_for(lambda: sum(len(copies_on_disk(sites, s, content)) for s in slaves) == 4, "the trim")
    assert os.listdir(sites.here) == ["kept"]
    assert len(settled(kept, 4)) == 4


def test_a_copy_moves_to_a_site_that_was_down_during_the_write(sites):
    sites.kill("slave-2", "slave-4")
    written(path := sites.here / "file")
    assert set(settled(path)) == {"slave-1", "slave-3", "slave-5"}
    sites.up()
    assert set(settled(path)) & {"slave-2", "slave-4"}


def test_lost_and_under_replicated_files_are_listed_and_foreseen(sites):
    for name, copies in (("fragile", b"1"), ("everywhere", b"5")):
        (sites.here / name).touch()
        os.setxattr(sites.here / name, "user.sector.replication", copies)
        written(sites.here / name)
    settled(sites.here / "everywhere", 5)
    ((holder, rack),) = settled(sites.here / "fragile", 1).items()
    assert "Safe" in sites.sector("status", "--without", "/site-2").stdout
    foreseen = sites.sector("status", "--without", rack, check=False)
    assert foreseen.returncode == 1
    assert "would be lost" in foreseen.stdout and "/fragile'" in foreseen.stdout

    sites.kill(holder)
    wait_for(lambda: attribute(sites.here, "health") == "lost", "the master to notice")
    for folder, name in (("lost", "fragile"), ("under-replicated", "everywhere")):
        links = (sites.mount / ".cluster" / folder).iterdir()
        assert [link.resolve() for link in links] == [sites.here / name]
    assert "state: down" in (sites.mount / ".cluster/slaves" / holder).read_text()
    assert status(sites)["health"] == "lost"
    assert "/fragile'" in sites.sector("fsck", check=False).stdout
    assert "--force" in sites.sector("forget", holder, check=False).stderr


@pytest.mark.parametrize(
    ("command", "harm", "finding", "exit_status"),
    [
        (["scrub", "--wait"], lambda copy: os.truncate(copy, MIB), "found 1 copy bad", 0),
        (["fsck"], os.unlink, "lacks 1 copy", 1),
    ],
    ids=["scrub", "fsck"],
)
def test_a_check_finds_a_damaged_copy_which_is_replaced(sites, command, harm, finding, exit_status):
    for attempt in range(5):  # the slave's own scrub may find it first
        content = written(path := sites.here / str(attempt))
        (copy,) = copies_on_disk(sites, min(settled(path)), content)
        harm(copy)
        done = sites.sector(*command, check=False)
        if finding in done.stdout:
            break
    assert (finding in done.stdout, done.returncode) == (True, exit_status)
    for name in settled(path):
        copy = sites.mount / ".replicas" / path.relative_to(sites.mount) / name
        assert copy.read_bytes() == content
    sites.sector("fsck")


def flip(copy, position):
    with copy.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, position)[0] ^ 1]), position)


def test_copies_that_are_all_damaged_in_different_blocks_are_pieced_together(sites):
    os.setxattr(sites.here, "user.sector.replication", b"2")
    content = written(path := sites.here / "file")
    for number, slave in enumerate(settled(path, 2)):
        flip(*copies_on_disk(sites, slave, content), MIB + number * BLOCK)
    sites.sector("scrub", "--wait")
    for name in settled(path, 2):
        copy = sites.mount / ".replicas" / path.relative_to(sites.mount) / name
        assert copy.read_bytes() == content


def test_a_damaged_last_copy_loses_only_the_bad_block_and_returns_if_that_mends(sites):
    os.setxattr(sites.here, "user.sector.replication", b"1")
    content = written(path := sites.here / "file")
    (copy,) = copies_on_disk(sites, *settled(path, 1), content)
    flip(copy, MIB)
    assert "/file'" in sites.sector("scrub", "--wait", check=False).stdout
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with pytest.raises(OSError) as failure:
            os.pread(file.fileno(), 1, MIB)
        assert failure.value.errno == errno.EIO
        assert os.pread(file.fileno(), MIB, 0) == content[:MIB]
        assert os.pread(file.fileno(), MIB, MIB + 4 * BLOCK) == content[MIB + 4 * BLOCK :]
    flip(copy, MIB)
    sites.sector("scrub", "--wait")
    assert path.read_bytes() == content


def test_the_topology_is_reloaded_and_a_bad_one_is_reported(sites):
    topology = sites.folder / "topology"
    original = topology.read_text()
    written(path := sites.here / "file")
    outsider = min({"slave-1", "slave-3", "slave-5"} - set(settled(path)))
    topology.write_text(f"{original}slave-9 nowhere\n")
    wait_for(lambda: "line 7" in "".join(status(sites)["warnings"]), "the warning")
    lines = [line for line in original.splitlines() if not line.startswith(outsider)]
    topology.write_text("\n".join([*lines, f"{outsider} /site-3/rack-1"]))
    wait_for(lambda: holders(path).get(outsider) == "/site-3/rack-1", "a copy in the new site")
    topology.write_text(original)
    wait_for(lambda: "/site-3" not in sites.sector("status").stdout, "the topology as it was")


def test_a_slave_is_added_rebalanced_to_drained_and_replaced():
    with Cluster(compute=False, settings=QUICK) as cluster:
        paths = [cluster.mount / str(number) for number in range(24)]
        contents = [written(path, 50_000) for path in paths]
        refused = cluster.sector("drain", "slave-1", "--wait", check=False)
        assert refused.returncode == 1 and "Add a slave" in refused.stderr
        cluster.sector("drain", "slave-1", "--cancel")
        assert "did you mean slave-1" in cluster.sector("drain", "slave1", check=False).stderr
        wait_for(lambda: attribute(cluster.mount, "health") == "healthy", "the third copies")

        cluster.configure(slaves=4)
        cluster.up()
        wait_for(
            lambda: status(cluster)["slaves"][3]["location"] == "/site-1/rack-4",
            "the master to read the new topology",
        )
        cluster.sector("rebalance")
        assert [slave["extents"] for slave in status(cluster)["slaves"]] == [18] * 4

        assert "sector drain" in cluster.sector("forget", "slave-2", check=False).stderr
        cluster.sector("drain", "slave-2", "--wait")
        assert status(cluster)["slaves"][1]["state"] == "drained"
        assert all(set(holders(path)) == {"slave-1", "slave-3", "slave-4"} for path in paths)
        cluster.sector("forget", "slave-2")
        wait_for(lambda: not cluster.is_running("slave-2"), "the forgotten slave to stop")

        cluster.kill("slave-3")
        shutil.rmtree(cluster.folder / "slave-3")
        with pytest.raises(SectorError, match="sector forget"):
            cluster.start(["slave-3"])
        cluster.sector("forget", "slave-3")
        cluster.start(["slave-3"])
        assert all(set(settled(path)) == {"slave-1", "slave-3", "slave-4"} for path in paths)
        copies = [cluster.mount / ".replicas" / path.name / "slave-3" for path in paths]
        assert [copy.read_bytes() for copy in copies] == contents
        cluster.sector("fsck")


async def run_task(cluster, request):
    async with cluster.client() as client:
        started = await client.call(request)
        while not (progress := await client.call(WatchAdminTask(started))).finished:
            pass
        return progress


def test_a_master_on_an_old_database_quarantines_what_came_later():
    with Cluster(compute=False, slaves=2, settings=QUICK) as cluster:
        written(cluster.mount / "early")
        turn_trash_off(cluster.mount)
        wanted_later = written(cluster.mount / "removed")
        database = cluster.folder / "master"
        cluster.kill("master")
        shutil.copytree(database, cluster.home / "old")
        cluster.up()
        content = written(cluster.mount / "late")

        cluster.kill("mount", "master")
        shutil.rmtree(database)
        shutil.copytree(cluster.home / "old", database)
        cluster.up()
        assert "2 copies are in quarantine" in cluster.sector("fsck").stdout
        assert not (cluster.mount / "late").exists()
        assert copies_on_disk(cluster, "slave-1", content)
        (cluster.mount / "removed").unlink()
        wait_for(lambda: status(cluster)["slaves"][0]["quarantined"] == 2, "the deletion's turn")
        assert "behind the slaves" in cluster.sector("status").stdout
        assert "wrong one" in cluster.sector("fsck", "--purge", check=False).stdout
        assert copies_on_disk(cluster, "slave-1", wanted_later)

        for answer in ("", "n\n"):
            asked = cluster.sector("fsck", "--purge", "--force", input=answer, check=False)
            assert asked.returncode == 1 and "--yes" in asked.stderr
            assert re.search(r"^slave-2 +2 +4.0 MiB +[0-9a-f]{32} ", asked.stdout, re.MULTILINE)
        assert len(stored_files(cluster, "slave-1")) == 3

        cluster.kill("slave-2")
        wait_for(lambda: status(cluster)["slaves"][1]["state"] == "down", "the master to notice")
        listed = trio.run(run_task, cluster, StartAdminTask(AdminTaskKind.FORCED_PURGE)).quarantine
        cluster.up()
        assert trio.run(
            run_task, cluster, StartAdminTask(AdminTaskKind.FORCED_PURGE, listed)
        ).needs_consent

        cluster.kill("slave-2")
        cluster.sector("fsck", "--purge", "--force", input="y\n", check=False)
        assert len(stored_files(cluster, "slave-2")) == 3
        cluster.up()
        wait_for(lambda: len(stored_files(cluster, "slave-1")) == 1, "the purge")
        cluster.sector("fsck", "--purge", "--yes", "--force", input="")
        wait_for(lambda: len(stored_files(cluster, "slave-2")) == 1, "the purge")
        assert not status(cluster)["warnings"]
        assert len((cluster.mount / "early").read_bytes()) == 2 * MIB


def test_a_writer_at_work_leaves_a_slave_that_is_drained(sites):
    os.setxattr(sites.here, "user.sector.replication", b"1")
    with open(path := sites.here / "log", "wb", buffering=0) as log:
        log.write(b"before")
        os.fsync(log.fileno())
        (holder,) = holders(path)
        sites.sector("drain", holder, "--wait")
        log.write(later := os.urandom(2 * MIB))
        os.fsync(log.fileno())
        assert not copies_on_disk(sites, holder, later)
    sites.sector("drain", holder, "--cancel")
    assert path.read_bytes() == b"before" + later
