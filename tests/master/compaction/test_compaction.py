import json
import os
import random

import pytest

from tests.support.cluster import Cluster
from tests.support.files import copy_file_range
from tests.support.trash import turn_trash_off
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def cluster():
    with Cluster(compute=False, settings={"master": {"repair_grace": 3600}}) as started:
        turn_trash_off(started.mount)
        yield started


def held(cluster):
    """The most extents, and the most bytes, that a slave has."""
    slaves = json.loads(cluster.sector("status", "--json").stdout)["slaves"]
    return max(slave["extents"] for slave in slaves), max(slave["stored"] for slave in slaves)


def append_lines(path, count):
    lines = [b"line %d\n" % number for number in range(count)]
    for line in lines:
        with path.open("ab") as log:
            log.write(line)
    return b"".join(lines)


def test_a_bundle_is_emptied_once_most_of_its_files_have_gone(cluster):
    (folder := cluster.mount / "bundled").mkdir()
    os.setxattr(folder, "user.sector.durability", b"fsync")
    contents = {folder / str(number): os.urandom(20_000) for number in range(100)}
    for path, content in contents.items():
        path.write_bytes(content)
    wait_for(lambda: held(cluster)[1] >= 2_000_000, "the bundles")
    assert held(cluster)[0] < 50
    kept = list(contents)[::10]
    for path in contents.keys() - kept:
        path.unlink()
    wait_for(lambda: held(cluster)[1] < 400_000, "compaction")
    for path in kept:
        wait_for(lambda path=path: os.getxattr(path, "user.sector.health") == b"healthy")
        with open(cluster.mount / ".replicas" / "bundled" / path.name / "slave-1", "rb") as copy:
            assert copy.read() == contents[path]
        path.unlink()


def test_logs_databases_and_remnants_shrink_with_no_change_that_a_user_could_see(cluster):
    chance, other = random.Random(1), cluster.add_mount()
    expected = {"log": append_lines(cluster.mount / "log", 200)}

    pages = bytearray(chance.randbytes(1 << 20))
    (cluster.mount / "database").write_bytes(pages)
    with open(cluster.mount / "database", "r+b", buffering=0) as database:
        for _ in range(300):
            at = 4096 * chance.randrange(256)
            pages[at : at + 4096] = page = chance.randbytes(4096)
            os.pwrite(database.fileno(), page, at)
            os.fsync(database.fileno())
    expected["database"] = pages

    large = chance.randbytes(4 << 20)
    for name in ("truncated", "original"):
        (cluster.mount / name).write_bytes(large)
    os.truncate(cluster.mount / "truncated", 1000)
    with (
        open(cluster.mount / "original", "rb") as whole,
        open(cluster.mount / "clone", "wb") as part,
    ):
        copy_file_range(whole.fileno(), part.fileno(), 100_000)
    (cluster.mount / "original").unlink()
    expected |= {"truncated": large[:1000], "clone": large[:100_000]}

    def times():
        stats = [(other / name).stat() for name in expected]
        return [(stat.st_mtime_ns, stat.st_ctime_ns, stat.st_blocks) for stat in stats]

    before = times()
    with open(other / "database", "rb") as opened_before:
        wait_for(lambda: (now := held(cluster))[0] < 25 and now[1] < 1.7 * (1 << 20), "compaction")
        assert opened_before.read() == pages
    assert times() == before
    for name, content in expected.items():
        assert (other / name).read_bytes() == content
        wait_for(lambda name=name: os.getxattr(other / name, "user.sector.health") == b"healthy")
        (other / name).unlink()
    wait_for(lambda: held(cluster) == (0, 0), "the space to come back")


def test_compaction_waits_for_a_slave_that_is_away_and_goes_on_after_a_restart(cluster):
    path = cluster.mount / "patient"
    content = append_lines(path, 7)
    wait_for(lambda: os.getxattr(path, "user.sector.health") == b"healthy")
    cluster.kill("slave-3")
    content += append_lines(path, 20)
    wait_for(lambda: "would be fewer" in cluster.log_file("master").read_text(), "the refusal")
    assert held(cluster)[0] == 27

    cluster.kill("master")
    cluster.up()
    wait_for(lambda: held(cluster)[0] == 1, "compaction")
    assert os.getxattr(path, "user.sector.replicas").count(b"100%") == 3
    assert path.read_bytes() == content
