import bz2
import gzip
import lzma
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import zstandard

from sectorfs.errors import SectorError
from sphered.api import BadInput, connect, history, map_reduce, per_record
from tests.support.cluster import Cluster, Job
from tests.support.jobs import Gate


@pytest.fixture(scope="module")
def job(shared_cluster):
    with connect(shared_cluster.mount) as session:
        yield session


def number_it(segment, out):
    out.write(f"{segment.number}\n")
    return np.arange(segment.number)


def test_results_come_as_they_finish_or_in_order(job, cluster):
    def slow_first(segment, out, hold):
        if not segment.number:
            subprocess.run(["bash", "-c", hold], check=True)
        return segment.number * 10

    gate = Gate(cluster)
    run = job.start(slow_first, tasks=3, speculate=False, params={"hold": gate.command})
    assert next(run.as_finished()) in [(1, 10), (2, 20)]
    gate.open_until(lambda: run.progress() == 1)
    assert list(run.in_order()) == [0, 10, 20]
    assert run.progress() == 1


def test_stages_chain_through_functions_commands_and_buckets(job, folder, tmp_path):
    numbers = job.run(number_it, tasks=4)
    assert [each.tolist() for each in numbers.results] == [[], [0], [0, 1], [0, 1, 2]]
    keyed = job.run(
        per_record(lambda line, out: b"%d\t" % (int(line) % 2) + line), numbers, buckets=2
    )
    lines = job.command("cat", keyed)
    assert sorted(lines.read().splitlines()) == [b"0\t0", b"0\t2", b"1\t1", b"1\t3"]

    job.publish(numbers, numbers, path=folder / "parts")
    assert [part.read_text() for part in sorted((folder / "parts").iterdir())] == [
        f"{n % 4}\n" for n in range(8)
    ]
    with pytest.raises(SectorError, match="exists"):
        job.publish(lines, path=folder / "parts")
    numbers.save(tmp_path / "local")
    assert (tmp_path / "local").read_text() == "0\n1\n2\n3\n"


def test_a_segment_gets_its_part_of_each_input_or_all_of_a_whole_one(job):
    left, right = job.make(b"a", b"b", b"c"), job.make(b"1", b"2", b"3")
    inputs = left.kept("letters"), right, right.whole()
    joined = job.run(lambda segment, out: b"".join(segment.inputs), *inputs, only=[0, 2])
    assert joined.results == [b"a1123", b"c3123"]


def test_ranges_of_any_size_are_read(job, folder):
    data = os.urandom(5 << 20)
    (folder / "big").write_bytes(data)
    ranges = [(0, 5, 9), (0, 1, len(data) + 7), (0, len(data), len(data) + 1)]
    assert job.open(folder / "big").read_ranges(ranges) == [data[5:9], data[1:], b""]


def test_a_head_is_decompressed(job, folder):
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstandard}.items():
        members = module.compress(b"ab") + module.compress(b"cdef" * 1000)
        (folder / f"text.{suffix}").write_bytes(members)
    (folder / "z").write_bytes(gzip.compress(b"abcd")[:12])
    stream = job.open(folder)
    assert [stream.head(part, 4) for part in range(4)] == [b"abcd"] * 4
    with pytest.raises(SectorError, match="z' is truncated"):
        stream.head(4)


def test_a_reducer_gets_values_in_the_order_of_the_input(job):
    def initials(segment):
        return ((word[:1].decode(), word.decode()) for line in segment for word in line.split())

    text = job.make(b"bee ant\nbat\n", b"ape cow\n")
    lists = map_reduce(job, text, initials, lambda key, words: "+".join(words), buckets=2)
    assert sorted(lists.read().splitlines()) == [b"a\tant+ape", b"b\tbee+bat", b"c\tcow"]


def test_a_session_outlives_its_mistakes(job, folder):
    with pytest.raises(SectorError, match="ZeroDivisionError"):
        job.run(lambda segment, out: 1 / 0, tasks=1)
    with pytest.raises(SectorError, match="missing"):
        job.open(folder / "missing")
    with pytest.raises(BadInput, match="cannot be sent"):
        job.run(number_it, tasks=1, params={"lock": threading.Lock()})
    with pytest.raises(BadInput, match="over the limit"):
        job.run(number_it, tasks=1, params={"table": bytes(5 << 20)})
    with pytest.raises(BadInput, match="no option 'minimum'"):
        job.run(number_it, tasks=1, minimum=3)
    with pytest.raises(BadInput, match="inputs are streams"):
        job.run(number_it, "/a/path")
    job.start(lambda segment, out: time.sleep(600), tasks=job.slots).cancel()
    assert job.run(number_it, tasks=1).read() == b"0\n"


def test_a_script_brings_its_own_modules_and_leaves_nothing_behind(cluster, tmp_path):
    (tmp_path / "helpers.py").write_text("def double(number):\n    return 2 * number\n")
    (tmp_path / "script.py").write_text(
        "import helpers\n"
        "from sphered.api import connect\n"
        "print(connect().run(lambda segment, out: helpers.double(21), tasks=1).results)\n"
    )
    before = {name for name in os.listdir(cluster.jobs) if "script-" in name}
    assert cluster.run(sys.executable, tmp_path / "script.py").stdout == "[42]\n"
    assert {name for name in os.listdir(cluster.jobs) if "script-" in name} <= before


def test_the_job_of_a_killed_script_ends(cluster):
    before = set(cluster.jobs.glob("script-*.json"))
    code = "import os, sphered.api as api; api.connect(patience=1); os.kill(os.getpid(), 9)"
    done = subprocess.run([sys.executable, "-c", code], env=cluster.environment, timeout=120)
    assert done.returncode == -signal.SIGKILL
    (spec,) = set(cluster.jobs.glob("script-*.json")) - before
    left = Job(cluster.jobs, spec.stem)
    assert not left.wait()
    assert "gone silent" in left.read("failed")


@pytest.mark.needs_root
def test_a_script_has_its_users_rights_and_a_private_mailbox(cluster, folder):
    (folder / "open").write_text("shared")
    (folder / "private").write_text("secret")
    (folder / "private").chmod(0o600)
    code = f"""
import os, stat, sphered.api as api
os.setgroups([]); os.setgid(4242); os.setuid(4242)
with api.connect({str(cluster.mount)!r}) as job:
    print(job.run(lambda segment, out: bytes(segment.data), job.open("{folder}/open")).results)
    for attempt in lambda: job.open("{folder}/private"), lambda: job.publish(path="{folder}/new"):
        try:
            attempt()
        except OSError as error:
            print(error)
    own = [each.stat() for each in (job.mount / ".jobs").glob(".script-*")]
    print([stat.filemode(each.st_mode) for each in own if each.st_uid == 4242])
"""
    results, reading, writing, modes = cluster.run(sys.executable, "-c", code).stdout.splitlines()
    assert (results, modes) == ("[b'shared']", "['drwx------']")
    assert "uid 4242 may not read" in reading and "uid 4242 may not" in writing


def test_a_folder_that_is_no_mount_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no cluster is mounted"):
        connect(tmp_path)


def test_a_session_carries_on_when_sphered_is_restarted(monkeypatch):
    monkeypatch.setattr(history, "MAX_STEPS", 4)
    settings = {"master": {"session_timeout": 4}}
    with Cluster(slaves=1, settings=settings) as cluster, connect(cluster.mount) as job:
        with pytest.raises(SectorError):
            job.open("late")
        (cluster.mount / "late").write_text("0\n1\n")
        forgotten = job.make(b"text")
        job.publish(forgotten, path="published", merge=True)
        digits = job.command("cat", job.open("late"))
        letters = job.command("tr 01 ab", digits)
        job.release(digits)
        job.start(lambda segment, out: time.sleep(600), tasks=1).cancel()
        unread = job.start(lambda segment, out: segment.number, tasks=5)
        next(unread.as_finished())
        cluster.kill("sphered")
        cluster.up()
        assert list(unread.in_order()) == [0, 1, 2, 3, 4]
        assert job.command("tr ab AB", letters).read() == b"A\nB\n"
        with pytest.raises(SectorError, match="make this one again"):
            forgotten.read()
        with pytest.raises(SectorError, match="exists"):
            job.publish(job.make(b"text"), path="published", merge=True)


def test_a_table_is_described_and_shuffled_by_a_stages_options(job, folder):
    (folder / "t").write_bytes('n,m;town\n1,5;"Ås\n2,5;Moss\n3,5;"Ås\n'.encode("latin-1"))
    saved = {"separator": ";", "quoting": "none", "encoding": "latin-1"}
    stream = job.open(folder / "t")
    assert stream.table(0, **saved).names == ["n,m", "town"]
    shuffled = job.command("cat", stream, records="csv", buckets=1, key="town", **saved)
    (towns,) = job.run(lambda segment, out: [row[1] for row in segment.cells()], shuffled).results
    assert towns == ['"Ås', '"Ås', "Moss"]
