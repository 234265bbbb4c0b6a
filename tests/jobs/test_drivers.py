import os
from collections import Counter

import pytest

from sphered.jobs.kept_results import MOST_NOTED_SIZES
from tests.support.jobs import read_files, write_files
from tests.support.metrics import requests_taken
from tests.support.waiting import wait_for

DRIVERS = """
def spread(segment, out):
    for bucket in range(out.buckets):
        out.write(b"%d.%d\\n" % (segment.number, bucket), bucket=bucket)

def copy(segment, out):
    out.write(segment.data)

def placed(job):
    shuffled = job.run(spread, tasks=2, buckets=4, like=job.input, final=True)
    job.publish(shuffled)

def released(job):
    first = job.run(spread, tasks=2, buckets=2)
    job.publish(job.run(copy, first), merge=True)
    job.release(first)

def revisited(job):
    kept = job.input.kept("table")
    job.run(copy, kept)
    for part in range(3):
        job.run(copy, kept, only=[part])
    job.publish(job.make(b""))

def idle(segment, out):
    pass

def iterating(job, stages, records):
    for _ in range(stages):
        job.run(idle, job.input, records=records, only=[])
    job.publish(job.make(b""))

def forgetful(job):
    job.run(copy, job.input)

def together(job):
    runs = [job.start(spread, tasks=1, buckets=count) for count in (1, 2)]
    job.publish(*[run.wait() for run in runs])
"""


def driver(jobs, name):
    write_files(jobs.folder, {"drivers.py": DRIVERS})
    return f"{jobs.folder}/drivers.py:{name}"


def holders(folder):
    paths = sorted(folder.iterdir())
    return [os.getxattr(path, "user.sector.replicas").split()[::3] for path in paths]


def test_buckets_go_to_the_slaves_that_hold_another_streams_parts(jobs):
    (jobs.folder / "in").mkdir()
    os.setxattr(jobs.folder / "in", "user.sector.replication", b"1")
    jobs.given({name: name * 100 for name in "abcd"})
    jobs.run(app=driver(jobs, "placed"), replication=1)
    assert holders(jobs.out) == holders(jobs.folder / "in")


def test_a_stream_that_was_not_final_is_made_durable_when_it_is_published(jobs):
    jobs.given({"a": ""})
    jobs.run(app=driver(jobs, "together"))
    assert list(read_files(jobs.out).values()) == [b"0.0\n", b"0.0\n", b"0.1\n"]
    assert all(len(slaves) >= 2 for slaves in holders(jobs.out))


def test_a_driver_may_be_one_stage_among_others(jobs):
    jobs.given({"a": ""})
    stages = [{"command": "cat"}, {"app": driver(jobs, "released")}, {"command": "tac"}]
    assert jobs.output(stage=stages, merge=True) == b"1.0\n0.0\n1.1\n0.1\n"


def test_a_driver_that_publishes_nothing_fails_a_job_that_has_an_output(jobs):
    jobs.given({"a": "text"})
    assert "call `job.publish`" in jobs.failure(app=driver(jobs, "forgetful"))


def test_a_part_that_is_kept_in_memory_draws_later_tasks_to_its_node(jobs):
    jobs.given({name: name for name in "abc"})
    wait_for(lambda: all(len(slaves) == 3 for slaves in holders(jobs.folder / "in")))
    first, *later = jobs.run(app=driver(jobs, "revisited"), speculate=False).status()["stages"]
    assert len(first["nodes"]) > 1
    assert sum((Counter(stage["nodes"]) for stage in later), Counter()) == first["nodes"]


@pytest.mark.parametrize(("records", "noted"), [("file", 0), ("fixed:8", MOST_NOTED_SIZES)])
def test_segment_sizes_are_noted_only_for_stages_that_cut_and_not_without_end(jobs, records, noted):
    jobs.given({"a": ""})
    os.truncate(jobs.folder / "in" / "a", 100 << 20)
    before = requests_taken(jobs.cluster, "master")
    jobs.run(app=driver(jobs, "iterating"), params={"stages": noted + 40, "records": records})
    assert noted <= (requests_taken(jobs.cluster, "master") - before)["SetXattr"] < noted + 20
