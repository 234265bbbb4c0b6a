"""`after` and `watch`, through a real mount."""

import os

import pytest

from tests.support.jobs import Gate, Rerun, read_files, stage_status, write_files
from tests.support.trash import in_trash, stay_within_a_day
from tests.support.waiting import wait_for


@pytest.fixture
def named(jobs):
    """Makes jobs that keep their names, and removes their specs afterwards."""
    made = []

    def make(name):
        made.append(Rerun(jobs, name))
        return made[-1]

    jobs.given({"a": "one\n"})
    yield make
    for job in made:
        job.remove()


def test_a_pipeline_of_standing_jobs_follows_its_input(jobs, named):
    second = named("count").submit(
        input="out", output="total", records="all", command="wc -l", merge=True, watch=True
    )
    assert not second.wait()
    first = named("upper").submit(command="tr a-z A-Z", watch=True)
    total = jobs.folder / "total"
    wait_for(lambda: total.exists() and first.wait() and second.wait(), "both jobs")
    jobs.given({"deep/er/b": "two\n"})
    assert not first.path("done").exists()
    assert jobs.cluster.sphere("wait", first.name).returncode == 0
    assert read_files(jobs.out) == {"a.out": b"ONE\n", "deep/er/b.out": b"TWO\n"}
    assert stage_status(first)["reused"] == 1
    wait_for(lambda: total.read_text() == "2\n", "the second job to follow")


@pytest.mark.parametrize("durability", [b"close", b"fsync"])
def test_a_file_is_not_read_while_it_is_open(jobs, named, durability):
    os.setxattr(jobs.folder, "user.sector.durability", durability)
    job = named("open").submit(command="cat", merge=True, watch=True)
    assert job.wait()
    with (jobs.folder / "in/b").open("w") as new:
        new.write("half")
        new.flush()
        jobs.given({"c": "three\n"})
        wait_for(lambda: jobs.out.read_text() != "one\n", "another round")
        assert jobs.out.read_text() == "one\nthree\n"
        with (jobs.folder / "in/a").open("w") as old:
            old.write("u")
            old.flush()
            os.fsync(old.fileno())
            jobs.given({"d": "four\n"})
            wait_for(lambda: "is being written" in job.read("log"), "the job to wait")
            assert jobs.out.read_text() == "one\nthree\n"
            old.write("no\n")
        new.write(" and half\n")
    wait_for(lambda: "half" in jobs.out.read_text(), "the last round")
    assert jobs.out.read_text() == "uno\nhalf and half\nthree\nfour\n"


def test_a_standing_job_carries_on_after_a_failure_until_it_is_cancelled(jobs, named):
    write_files(jobs.folder, {"v1/run.sh": "exit 3", "v2/run.sh": "cat"})
    (link := jobs.folder / "lib").symlink_to("v1")
    keys = {"command": f"sh {link}/run.sh", "read": f"{link}/*.sh", "merge": True, "watch": True}
    job = named("mend").submit(**keys)
    assert not job.wait()
    write_files(jobs.folder, {"v1/notes": "", "elsewhere": ""})
    assert job.path("failed").exists()
    link.unlink()
    link.symlink_to("v2")
    assert job.wait()
    assert jobs.out.read_text() == "one\n"
    assert jobs.cluster.sphere("clean", job.name, check=False).returncode == 1
    assert "is cancelled" in jobs.cluster.sphere("cancel", job.name).stderr
    assert not job.path("done").exists()


def test_a_later_round_puts_only_another_jobs_output_in_the_trash(jobs, named):
    stay_within_a_day()
    assert named("other").submit(command="cat", merge=True).wait()
    job = named("late").submit(input="new", command="cat", merge=True, overwrite=True, watch=True)
    assert not job.wait()
    for text in ("two\n", "three\n"):
        write_files(jobs.folder, {"new": text})
        assert job.wait() and jobs.out.read_text() == text
    kept = in_trash(jobs.cluster.mount, jobs.folder).glob("out*")
    assert [path.read_text() for path in kept] == ["one\n"]


def test_a_cycle_of_standing_jobs_is_refused(jobs, named):
    first = named("there").submit(command="cat", watch=True)
    assert first.wait()
    back = named("back").submit(input="out", output="in/again", command="cat", watch=True)
    assert not back.wait()
    reason = back.read("failed")
    assert "cycle" in reason
    assert first.name in reason
    assert first.path("done").exists()
    assert not back.status()["standing"]


def test_a_job_waits_for_those_it_names_and_fails_with_them(jobs, named):
    gate, first, failing = Gate(jobs.cluster), named("first"), named("failing")
    second = named("second").submit(input="out", output="next", command="cat", after=first.name)
    third = named("third").submit(output="never", command="cat", after=[first.name, failing.name])
    started = first.submit(command=f"{gate.command}; cat")
    failing.failure(command="false", output="neither")
    assert not third.wait()
    assert f"after '{failing.name}', which has failed" in third.read("failed")
    wait_for(lambda: second.path("status").exists(), "a status")
    assert (second.status()["state"], second.status()["waiting_for"]) == ("queued", [first.name])
    gate.open_for(started)
    assert second.wait()
    assert read_files(jobs.folder / "next") == {"a.out.out": b"one\n"}


def test_a_cycle_of_after_is_refused(named):
    one, other = named("one"), named("other")
    both = [
        one.submit(command="cat", after=other.name),
        other.submit(command="cat", after=one.name),
    ]
    for job in both:
        assert not job.wait()
        assert "cycle" in job.read("failed")
