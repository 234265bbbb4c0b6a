"""Outputs get what the user's own `mkdir -p` and `>` would give, and specs stay private."""

import json
import os
import stat
import sys

import pytest

from tests.support.cluster import Job
from tests.support.jobs import read_files, write_files

ANA, BOB, PROJECT = 2001, 2002, 300
WAYS = {
    "redirection": 'cat "$1" > .jobs/$2.json',
    "copy": 'cp -p "$1" .jobs/$2.json',
    "move": 'mv "$1" .jobs/$2.json',
    "rewriting": '(umask 077; : > .jobs/$2.json); cat "$1" > .jobs/$2.json',
    "run": 'sphere run "$1" --name $2',
}
SCRIPT = """
import sys
from sphered.api import connect

with connect(sys.argv[1]) as job:
    job.publish(job.make(b"x"), path=sys.argv[2])
"""


def rights(*paths):
    return [(stat.filemode(path.stat().st_mode), path.stat().st_gid) for path in paths]


def as_user(jobs, uid, script, groups=(PROJECT,), **options):
    return jobs.cluster.shell(script, user=uid, group=uid, extra_groups=groups, **options)


def run_as(jobs, uid, umask, groups=(PROJECT,), **keys):
    name = f"{jobs.folder.name}-{os.urandom(2).hex()}"
    spec = json.dumps(jobs.spec(command="cat # secret", **keys))
    as_user(jobs, uid, f"cat > .jobs/{name}.json", groups, input=spec, umask=umask)
    job = Job(jobs.cluster.jobs, name)
    assert job.wait(), job.read("failed")
    return job


@pytest.fixture
def project(jobs):
    jobs.given({"sub/a": "1"})
    (path := jobs.folder / "project").mkdir()
    os.chown(path, 0, PROJECT)
    path.chmod(0o2777)
    return path


@pytest.mark.parametrize("way", WAYS)
def test_the_output_follows_the_umask_however_the_spec_arrives(jobs, way):
    jobs.given({"a": "1"})
    (spec := jobs.folder / "spec.json").write_text(
        json.dumps(jobs.spec(output="new/out", command="cat"))
    )
    spec.chmod(0o644)
    name = jobs.folder.name
    jobs.cluster.run("bash", "-c", WAYS[way], "-", spec, name, cwd=jobs.cluster.mount, umask=0o007)
    assert Job(jobs.cluster.jobs, name).wait()
    made = [jobs.folder / path for path in ("new", "new/out", "new/out/a.out")]
    modes = [mode for mode, _ in rights(*made, jobs.cluster.jobs / f"{name}.json")]
    assert modes == ["drwxrwx---", "drwxrwx---", "-rw-rw----", "-rw-------"]


def test_what_a_script_publishes_follows_its_umask(jobs):
    jobs.cluster.run(sys.executable, "-c", SCRIPT, jobs.cluster.mount, jobs.out, umask=0o002)
    modes = [mode for mode, _ in rights(jobs.out, jobs.out / "part-00000")]
    assert modes == ["drwxrwxr-x", "-rw-rw-r--"]


@pytest.mark.needs_root
@pytest.mark.parametrize(("umask", "groups"), [(0o002, [PROJECT]), (0o027, [])])
def test_in_a_setgid_folder_an_output_is_as_the_users_own_files_are(jobs, project, umask, groups):
    own = f"mkdir -p {project}/own && echo > {project}/own/file"
    as_user(jobs, ANA, own, groups, umask=umask)
    folder, file = rights(project / "own", project / "own/file")
    run_as(jobs, ANA, umask, groups, output="project/new/out")
    run_as(jobs, ANA, umask, groups, output="project/merged", merge=True)
    made = ["new", "new/out", "new/out/sub", "new/out/sub/a.out", "merged"]
    assert rights(*(project / path for path in made)) == [folder] * 3 + [file] * 2


@pytest.mark.needs_root
def test_under_a_default_acl_an_output_is_as_the_users_own_files_are(jobs, project):
    def acls(*paths):
        return [jobs.cluster.run("getfacl", "-cn", project / path).stdout for path in paths]

    jobs.cluster.run("setfacl", "-m", f"d:u:{BOB}:rwx,d:o::-", project)
    as_user(jobs, ANA, f"mkdir -p {project}/own && echo > {project}/own/file", umask=0o077)
    folder, file = acls("own", "own/file")
    assert f"user:{BOB}:rwx" in file and "mask::rw-" in file
    run_as(jobs, ANA, 0o077, output="project/new/out")
    run_as(jobs, ANA, 0o077, output="project/merged", merge=True)
    made = ["new", "new/out", "new/out/sub", "new/out/sub/a.out", "merged"]
    assert acls(*made) == [folder] * 3 + [file] * 2
    jobs.cluster.run("setfacl", "-m", f"u:{BOB}:-", project / "merged")
    closed = acls("merged")
    run_as(jobs, ANA, 0, output="project/merged", merge=True, overwrite=True)
    assert acls("merged") == closed


@pytest.mark.needs_root
def test_a_job_reads_what_the_acl_lets_its_user_read(jobs, project):
    [source] = jobs.folder.glob("*/sub/a")
    jobs.cluster.run("setfacl", "-m", f"u:{ANA}:r,u:{BOB}:-,o::-", source)
    run_as(jobs, ANA, 0o022, output="project/out")
    with pytest.raises(AssertionError, match="may not read"):
        run_as(jobs, BOB, 0o022, output="project/denied")


@pytest.mark.needs_root
def test_a_colleagues_overwrite_locks_nobody_out(jobs, project):
    run_as(jobs, ANA, 0o002, output="project/out")
    run_as(jobs, BOB, 0o022, output="project/out", overwrite=True)
    assert rights(project / "out") == [("drwxrwsr-x", PROJECT)]


@pytest.mark.needs_root
def test_nothing_in_the_spool_shows_a_specs_text_to_another_user(jobs, project):
    job = run_as(jobs, ANA, 0, output="project/out")
    spec, copy = job.path("json"), jobs.cluster.jobs / f".{jobs.folder.name}.swp"
    as_user(jobs, ANA, f"cp {spec} {copy}; chmod 666 {spec} {copy}", umask=0)
    for path in (spec, copy, job.path("log"), job.path("status")):
        replicas = jobs.cluster.mount / ".replicas/.jobs" / path.name
        denied = as_user(jobs, BOB, f"cat {path} {replicas}/*", check=False)
        assert (denied.stdout, "Permission denied" in denied.stderr) == ("", True)
    assert "secret" in as_user(jobs, ANA, f"cat {spec}").stdout


@pytest.mark.needs_root
def test_an_empty_folder_is_filled_and_keeps_all_that_was_set_on_it(jobs):
    jobs.given({"a": "1"})
    jobs.folder.chmod(0o755)
    jobs.out.mkdir()
    os.chown(jobs.out, BOB, PROJECT)
    jobs.out.chmod(0o2770)
    settings = {"user.note": b"mine", "user.sector.replication": b"2"}
    for name, value in settings.items():
        os.setxattr(jobs.out, name, value)
    assert "this output is one file" in jobs.failure(command="cat", merge=True)
    run_as(jobs, ANA, 0o022)
    assert rights(jobs.out, jobs.out / "a.out") == [
        ("drwxrws---", PROJECT),
        ("-rw-r--r--", PROJECT),
    ]
    assert jobs.out.stat().st_uid == BOB
    assert {name: os.getxattr(jobs.out, name).strip() for name in settings} == settings


def test_jobs_whose_outputs_share_a_missing_parent_all_succeed(jobs):
    jobs.given({"a": "1"})
    started = [jobs.submit(command="cat", output=f"new/deep/{n}", merge=True) for n in range(16)]
    assert [job.read("failed") for job in started if not job.wait()] == []
    assert len(read_files(jobs.folder / "new")) == 16


def test_parts_are_numbered_if_ones_name_is_anothers_folder(jobs):
    write_files(jobs.folder / "in", {"a": "1", "a.out/deep/b": "2"})
    assert jobs.output(command="cat") == {"part-00000": b"1", "part-00001": b"2"}
