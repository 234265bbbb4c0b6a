"""What a job fails for, when, and what it then says."""

import pytest

from tests.support.jobs import Gate, stage_status, write_files
from tests.support.waiting import wait_for

LIBRARY = """
def copy(segment, out):
    out.write(segment.data)

def main(job, level: int = 0):
    pass
"""
KEEPER = """
import os

KEPT = []

def scribble(segment, out):
    mine = out.reserve(4)
    mine[:] = segment.data
    for earlier in KEPT:
        earlier[:] = b"junk"
    KEPT.append(mine)
    out.write(mine)

def remember(segment, out):
    KEPT.append((segment.data, bytes(segment.data)))
    assert all(view == copy for view, copy in KEPT)
    out.write(segment.data)

def tidy(segment, out):
    cycle = [segment.data, out.reserve(4)]
    cycle.append(cycle)
    KEPT.append(None)
    return f"{len(KEPT)}\\n"
"""


def test_standard_error_is_logged_while_a_segment_runs_and_survives_a_cancel(jobs):
    jobs.given({"a": "1"})
    first, second = Gate(jobs.cluster), Gate(jobs.cluster)
    command = f"echo early >&2; {first.command}; printf unfinished >&2; {second.command}"
    job = jobs.submit(command=command, speculate=False)
    wait_for(lambda: job.path("log").exists() and "early" in job.read("log"), "the first line")
    first.open_until(second.held)
    job.path("toml").unlink()
    assert not job.wait()
    assert [job.read("log").count(word) for word in ("early", "unfinished")] == [1, 1]


def test_each_line_of_standard_error_is_logged_once(jobs):
    jobs.given({"a": "1"})
    log = jobs.run(command="for n in $(seq 30); do echo line $n >&2; sleep 0.01; done").read("log")
    lines = [line.strip() for line in log.splitlines() if line.startswith("    line")]
    assert lines == [f"line {number}" for number in range(1, 31)]


@pytest.mark.parametrize("function", ["scribble", "remember"])
def test_a_udf_that_keeps_a_buffer_spoils_no_other_segment(jobs, function):
    data = b"".join(b"%04d" % number for number in range(12))
    write_files(jobs.folder, {"in": data, "keeper.py": KEEPER})
    udf = f"{jobs.folder}/keeper.py:{function}"
    assert jobs.output(udf=udf, records="fixed:4", segment_size=4, merge=True) == data


def test_a_udf_that_keeps_no_buffer_keeps_its_process(jobs):
    write_files(jobs.folder, {"in": b"1234" * 24, "keeper.py": KEEPER})
    udf = f"{jobs.folder}/keeper.py:tidy"
    assert b"2" in jobs.output(udf=udf, records="fixed:4", segment_size=4, merge=True).split()


def test_more_cpus_than_any_node_has_are_refused(jobs):
    jobs.given({"a": "1"})
    assert "cpus = 1000 is more than any node has" in jobs.failure(command="cat", cpus=1000)


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ({"udf": "{}:cpy"}, "did you mean 'copy'"),
        ({"udf": "no_such_module:copy"}, "there is no module"),
        ({"udf": "{}:copy", "params": {"extra": 1}}, "cannot be called"),
        ({"command": "cat", "buckets": 2, "combiner": "{}:cpy"}, "did you mean 'copy'"),
        ({"app": "{}:main", "params": {"level": "high"}}, "level"),
        ({"command": "sort\nawk 'NR > 1"}, "line 2: unexpected EOF"),
        ({"command": "cat", "cpus": 1000}, "cpus = 1000"),
        ({"command": "cat", "memory": "900T"}, "`memory` is over"),
    ],
)
def test_a_later_stages_mistake_is_found_before_the_first_stage_runs(jobs, later, cause):
    write_files(jobs.folder, {"in": "1\n", "mine.py": LIBRARY})
    path = f"{jobs.folder}/mine.py"
    later = {key: v.format(path) if isinstance(v, str) else v for key, v in later.items()}
    job = jobs.submit(stage=[{"command": "cat"}, later])
    assert not job.wait()
    assert cause in job.read("failed") and not stage_status(job)


def test_files_that_an_earlier_stage_leaves_are_not_dropped_in_silence(jobs):
    jobs.given({"a": "1\n"})
    stages = [{"command": 'tee "$SPHERE_OUTDIR/kept"'}, {"command": "cat"}]
    assert "stage 1 left files in $SPHERE_OUTDIR" in jobs.failure(stage=stages)


def test_files_is_suggested_only_for_a_missing_file_that_is_in_sector(jobs):
    write_files(jobs.folder, {"in": "1", "ref": "2"})
    assert "`files`" in jobs.failure(command=f"cat {jobs.folder}/ref")
    assert "`files`" in jobs.failure(command=f"python -c \"open('{jobs.folder}/ref')\"")
    assert "`files`" not in jobs.failure(command="cat > no-folder/result")
