import shutil

import pytest
import tomli_w

from tests.support.cluster import Job
from tests.support.jobs import Gate, read_files, stage_status, work_folders
from tests.support.waiting import wait_for

ALICE, BOB = 61001, 61002


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input = [", "not valid TOML"),
        ('comand = "cat"', "did you mean 'command'?"),
        ('app = "terrasort"', "did you mean 'terasort'?"),
        ("#" * (2 << 20), "limit"),
    ],
    ids=["malformed", "unknown key", "unknown app", "too large"],
)
def test_a_bad_spec_fails_with_its_cause(cluster, folder, text, cause):
    job = cluster.submit(folder.name, text)
    assert not job.wait()
    assert cause in job.read("failed") and job.status()["state"] == "failed"


@pytest.mark.parametrize(
    "deliver",
    [
        'rsync "$1" "$2"',
        'mv "$1" "$2"',
        'cp "$1" staged && mv staged "$2"',
        'vim -u NONE -es "$2" -c "read $1" -c wq',
        '{ head -1 "$1"; sync "$2"; tail -n +2 "$1"; } > "$2"',
    ],
    ids=["rsync", "mv", "rename", "vim", "slowly"],
)
def test_a_spec_runs_once_however_it_is_delivered(jobs, tmp_path, deliver):
    jobs.given({"a": "1"})
    (tmp_path / "spec").write_text(tomli_w.dumps(jobs.spec(command="cat")))
    job = Job(jobs.cluster.jobs, jobs.folder.name)
    jobs.cluster.run(
        "bash", "-ec", deliver, "-", tmp_path / "spec", job.path("toml"), cwd=jobs.folder
    )
    assert job.wait(), job.read("failed")
    jobs.output(command="cat")  # a second run would have begun by now, and found its output there
    assert job.path("done").exists() and read_files(jobs.out) == {"a.out": b"1"}


def test_removing_a_spec_cancels_its_job_and_leaves_nothing(jobs):
    jobs.given({"a": "1", "b": "2"})
    gate = Gate(jobs.cluster)
    job = jobs.submit(command=f"case $SPHERE_NAME in */b) {gate.command};; esac; cat")
    wait_for(lambda: stage_status(job).get("done") == 1)
    status = job.status()
    assert status["state"] == "running" and 0.5 <= status["progress"] < 1
    job.path("toml").unlink()
    assert not job.wait()
    assert job.status()["state"] == "cancelled" and "cancelled" in job.read("failed")
    wait_for(lambda: not gate.held() and not work_folders(jobs.cluster), "the job to be cleared")
    assert not jobs.out.exists()


def test_writing_a_spec_again_drops_the_old_result_and_stops_the_old_run(jobs):
    jobs.given({"a": "1"})
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    job = cluster.run_job(jobs.folder.name, jobs.spec(command="echo first", merge=True))
    cluster.submit(job.name, jobs.spec(command=gate.command, overwrite=True))
    assert not job.path("done").exists()
    gate.reached()
    cluster.run_job(job.name, jobs.spec(command="echo third", merge=True, overwrite=True))
    assert jobs.out.read_text() == "third\n"
    wait_for(lambda: not gate.held(), "the second run to be killed")


def test_a_short_job_is_not_held_up_behind_a_long_one(jobs):
    jobs.given({str(number): "" for number in range(200)})
    long = jobs.submit(command="sleep 1")
    wait_for(lambda: stage_status(long).get("running"))
    assert jobs.output(input="in/0", command="echo short", merge=True) == b"short\n"
    assert long.status()["state"] == "running"
    long.path("toml").unlink()
    long.wait()


def as_user(cluster, uid, *command, **options):
    return cluster.run(*command, user=uid, group=uid, extra_groups=[], cwd="/", **options)


@pytest.mark.needs_root
def test_a_job_has_its_submitters_rights_and_its_results_are_private(jobs):
    cluster, folder = jobs.cluster, jobs.folder
    jobs.given({"public": "1", "secret": "2"})
    (folder / "in/secret").chmod(0o600)
    (folder / "alice").mkdir()
    shutil.chown(folder / "alice", ALICE, ALICE)

    def submit(**keys):
        job = Job(cluster.jobs, folder.name)
        spec = tomli_w.dumps(jobs.spec(command="cat; id -u", **keys))
        as_user(cluster, ALICE, "tee", job.path("toml"), input=spec)
        return job, job.wait()

    job, done = submit(output="alice/out")
    assert not done and "in/secret" in job.read("failed")
    job, done = submit(input="in/public")
    assert not done and "may not write" in job.read("failed")
    job, done = submit(input="in/public", output="alice/out")
    assert read_files(folder / "alice/out") == {"public.out": b"1%d\n" % ALICE}
    assert {path.stat().st_uid for path in [*folder.glob("alice/**/*"), job.path("log")]} == {ALICE}
    assert as_user(cluster, BOB, "cat", job.path("status"), check=False).returncode
