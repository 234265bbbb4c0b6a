import gzip

import pytest
import tomli_w

from tests.support.one_off_jobs import OneOffJobs


@pytest.fixture
def jobs(cluster, folder):
    return OneOffJobs(cluster, folder)


def attempt(jobs, program, *options, check=True, **keys):
    (spec := jobs.folder / "spec.toml").write_text(tomli_w.dumps(jobs.spec(program, keys)[1]))
    return jobs.cluster.sphere("try", spec, *options, check=check)


def test_try_prints_one_segment_and_publishes_nothing(jobs):
    (jobs.folder / "in").write_text('a,b\n1,"x\ny\nz"\n2,w\n')
    (script := jobs.folder / "shout").write_text("#!/bin/sh\ntr a-z A-Z")
    script.chmod(0o755)
    keys = {"records": "csv", "segment_size": 9, "files": str(script)}
    done = attempt(jobs, "./shout", "--segment", 1, **keys)
    assert done.stdout == "A,B\n2,W\n"
    assert "Segment 1 of 2" in done.stderr
    assert not jobs.output.exists()
    script.write_text("#!/bin/sh\nseq 100000")
    assert jobs.cluster.shell(f"sphere try {jobs.folder}/spec.toml | head -1").stdout == "1\n"


def test_try_shows_a_udfs_prints_and_its_traceback(jobs):
    def broken(segment, out):
        print("seen", next(iter(segment)))
        raise KeyError("mine")

    done = attempt(jobs, broken, check=False, input=f"{jobs.folder}/i*", records="lines")
    assert (done.returncode, done.stdout) == (1, "")
    assert "seen b'one\\n'" in done.stderr
    assert 'File "broken.py", line 3' in done.stderr
    assert "sphered" not in done.stderr


def test_try_refuses_what_a_job_refuses(jobs):
    (jobs.folder / "in").write_bytes(gzip.compress(b"one\n"))
    done = attempt(jobs, "grep -c one", check=False)
    refusal = jobs.failure("grep -c one").strip()
    assert "the command would read it as text" in refusal
    assert (done.returncode, done.stdout, refusal in done.stderr) == (1, "", True)


def test_try_pairs_a_file_with_its_companion(jobs):
    for name in ("a_1", "a_2", "b_1", "b_2"):
        (jobs.folder / name).write_text(f"{name}\n")
    keys = {"input": f"{jobs.folder}/*_1", "with": "*_2"}
    assert attempt(jobs, 'cat - "$SPHERE_WITH"', "--segment", 1, **keys).stdout == "b_1\nb_2\n"


def test_a_file_that_sphere_has_indexed_is_cut_by_its_records(jobs):
    (path := jobs.folder / "in").write_text(">a\nAC\nGT\n>b\n>c\nT")
    assert "3 records" in jobs.cluster.sphere("index", path, "--starts-with", ">").stdout
    assert jobs.run("cat; echo .", segment_size=1) == ">a\nAC\nGT\n.\n>b\n.\n>c\nT.\n"
    with path.open("a") as file:
        file.write("more")
    refusal = jobs.cluster.sphere("index", "--check", path, check=False)
    assert (refusal.returncode, "runs from 0 to 16" in refusal.stderr) == (1, True)
    assert "in' has changed since" in jobs.failure("cat")


def test_try_sees_only_what_a_job_would_unless_it_is_unconfined(jobs):
    (secret := jobs.folder / "undeclared").write_text("seen\n")
    assert "No such file" in attempt(jobs, f"cat {secret}", check=False).stderr
    assert attempt(jobs, f"cat {secret}", "--unconfined").stdout == "seen\n"
    assert "time limit" in attempt(jobs, "sleep 60", check=False, timeout=0.1).stderr
