"""`reuse` and `retries`, what is kept for them, and what an output says of its making."""

import os
import shlex
import shutil
import time

import pytest

from tests.support.jobs import Gate, Rerun, kept_folders, read_files, stage_status, write_files
from tests.support.waiting import wait_for


@pytest.fixture
def job(jobs):
    jobs.given({"b": "one\n", "c": "two\n", "d": "three\n"})
    return Rerun(jobs)


def overwrite_unnoticed(path, content):
    """With the same size and times."""
    before = path.stat()
    with path.open("r+") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_a_new_or_changed_input_is_run(jobs, job):
    keys = {"command": "tr a-z A-Z", "reuse": True}
    assert job.reused(**keys) == [0]
    jobs.given({"a": "first\n"})
    overwrite_unnoticed(jobs.folder / "in/c", "owt\n")
    (jobs.folder / "in/d").unlink()
    assert job.reused(**keys) == [1]
    assert read_files(jobs.out) == {"a.out": b"FIRST\n", "b.out": b"ONE\n", "c.out": b"OWT\n"}
    shutil.rmtree(jobs.out)
    assert job.reused(**keys, timeout=500) == [3]
    assert job.reused(**keys, env={"A": "b"}) == [0]
    assert "Reused" in jobs.cluster.sphere("report", job.name).stdout


def test_a_change_to_a_script_or_a_reference_runs_everything_again(jobs, job):
    write_files(jobs.folder, {"say": "echo 1", "ref/x": "x\n"})
    ref = jobs.folder / "ref"
    keys = {"command": f"sh say; cat {ref}/x", "files": "say", "read": str(ref), "reuse": True}
    job.reused(**keys)
    jobs.given({"a": ""})
    assert job.reused(**keys) == [3]
    for name, content in (("say", "echo 2"), ("ref/x", "y\n")):
        overwrite_unnoticed(jobs.folder / name, content)
        assert job.reused(**keys) == [0]
    assert set(read_files(jobs.out).values()) == {b"2\ny\n"}


@pytest.mark.parametrize("how", ["command", "script", "udf"])
def test_a_segment_that_saw_its_number_runs_again_when_that_changes(jobs, job, how):
    udf = "def f(segment, out):\n    out.write(b'%d\\n' % segment.number)\n"
    write_files(jobs.folder, {"ref/say": "echo $SPHERE_TASK", "u.py": udf})
    keys = {
        "command": {"command": "echo $SPHERE_TASK"},
        "script": {"command": f"sh {jobs.folder}/ref/say", "read": f"{jobs.folder}/ref"},
        "udf": {"udf": f"{jobs.folder}/u.py:f"},
    }[how] | {"reuse": True, "merge": True}
    job.reused(**keys)
    jobs.given({"bb": "x"})
    assert job.reused(**keys) == [1]
    assert jobs.out.read_text() == "0\n1\n2\n3\n"


def test_a_bucket_whose_input_is_the_same_is_reused(jobs, job):
    jobs.given({"b": "".join(f"{n}\n" for n in range(40))})
    stages = [{"command": "cat", "buckets": 4}, {"command": "uniq -c"}]
    job.reused(stage=stages, reuse=True)
    with (jobs.folder / "in/b").open("a") as file:
        file.write("7\n")
    assert job.reused(stage=stages, reuse=True) == [2, 3]
    assert read_files(jobs.out) == jobs.output(stage=stages)


def test_repeats_in_a_sweep_keep_results_of_their_own(jobs, job):
    keys = {"input": [], "command": "od -An -N8 -tx8 /dev/urandom", "reuse": True, "merge": True}
    job.reused(**keys, sweep={"X": [1, 1]})
    first = jobs.out.read_text().split()
    assert job.reused(**keys, sweep={"X": [0, 1, 1]}) == [2]
    assert jobs.out.read_text().split()[1:] == first != first[::-1]


def test_a_drivers_stages_are_reused_with_their_values(jobs, job):
    (jobs.folder / "app.py").write_text(
        "def size(segment, out):\n    return segment.size\n"
        "def main(job):\n"
        "    sizes = job.run(size, job.input).results\n"
        "    job.publish(job.make(repr(sizes).encode()), merge=True)\n"
    )
    keys = {"app": f"{jobs.folder}/app.py:main", "reuse": True}
    job.reused(**keys)
    jobs.given({"a": "x"})
    assert job.reused(**keys) == [3]
    assert jobs.out.read_text().strip() == "[1, 4, 4, 6]"


def test_adding_reuse_resumes_a_cancelled_run_and_clean_drops_what_is_kept(jobs, job):
    gate = Gate(jobs.cluster)
    command = f'read word; [ "$word" != three ] || {gate.command}; echo $word'
    first = job.submit(command=command, speculate=False)
    wait_for(lambda: stage_status(first).get("done") == 2, "two segments")
    jobs.cluster.sphere("cancel", job.name)
    jobs.given({"d": "four\n"})
    assert job.reused(command=command, reuse=True) == [2]
    wait_for(lambda: len(kept_folders(jobs.cluster, job.name)) == 1, "only the lasting folder")
    assert jobs.cluster.sphere("clean", job.name).stdout == f"{job.name}\n"
    assert not [name for name in os.listdir(first.path("done").parent) if job.name in name]
    wait_for(lambda: not kept_folders(jobs.cluster, job.name), "the results to go")
    assert len(read_files(jobs.out)) == 3


def test_reuse_replaces_only_its_own_output(jobs, job):
    jobs.run(command="cat")
    assert "set overwrite = true" in job.failure(command="cat", reuse=True)


def test_a_failed_program_is_tried_again_as_often_as_retries_says(jobs, job):
    udf = "def f(segment, out):\n    raise ValueError('never')\n"
    write_files(jobs.folder, {"u.py": udf})
    failed = job.submit(udf=f"{jobs.folder}/u.py:f", input="in/b", retries=2)
    assert not failed.wait()
    assert (stage_status(failed)["attempts"], stage_status(failed)["retries"]) == (3, 2)
    # The clock lets it pass once the first try, which is soon after the submission, is over.
    command = 'read due; [ "$(date +%s%N)" -gt "$due" ] && echo passed'
    jobs.given({"b": f"{time.time_ns() + 700_000_000}\n"})
    job.reused(command=command, input="in/b", retries=20, merge=True)
    assert jobs.out.read_text() == "passed\n"


def test_an_output_says_how_it_was_made_and_the_status_what_it_cost(jobs, job):
    burn = (
        "python -c \"import time; x = b'x' * (300 << 20); sum(range(5_000_000)); time.sleep(.3)\""
    )
    ran = job.submit(command=f"grep -q one && {burn}", max_failures=2)
    assert ran.wait()
    spec, inputs, skipped = (
        os.getxattr(jobs.out, f"user.sphere.{name}").decode()
        for name in ("spec", "inputs", "skipped")
    )
    assert spec == ran.read("toml")
    assert inputs.split() == [f"{jobs.folder}/in/{name}" for name in "bcd"]
    assert skipped == ran.read("skipped")
    stage = stage_status(ran)
    assert stage["cpu_seconds"] > 0.02
    assert 300 << 20 < stage["peak_memory"] < 500 << 20


def test_a_failure_prints_the_command_that_repeats_its_segment(jobs, job):
    stages = [{"command": "cat", "buckets": 3}, {"command": "tee /dev/stderr | { ! grep two; }"}]
    reason = job.failure(stage=stages)
    program, *words = shlex.split(reason.rpartition("To repeat it: ")[2])
    tried = jobs.cluster.sphere(*words, check=False)
    assert (program, tried.returncode) == ("sphere", 1)
    assert reason.partition("stage 2: ")[2].partition("\n")[0] in tried.stderr
    assert "two" in tried.stderr
