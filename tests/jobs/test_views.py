"""`environment`, `read` and `[env]`: what a job sees of Sector, and what its nodes fetch."""

import json
import os
import subprocess
import sys

import pytest
import trio

from sectorfs.client.paths import Paths
from sectorfs.protocol.namespace import WORK_INO
from sphered.jobs.view_pinning import LARGE_IMAGE, SPARE_PREFIX, is_expired_spare
from tests.support import metrics
from tests.support.cluster import Job
from tests.support.jobs import Gate, write_files

ANA = 2001


def task(jobs, command="", **keys):
    """The text that one task prints."""
    program = {"command": command} if command else {}
    return jobs.output(input=[], tasks=1, merge=True, **program, **keys).decode()


def refusal(jobs, **keys):
    return jobs.failure(**{"input": [], "tasks": 1, "command": "true", **keys})


def fetched(cluster):
    hosts = [name for name in cluster.services() if name.startswith("spe")]
    name = "spe_read_cache_fetched_bytes_total"
    return {host: metrics.value(cluster, host, name) for host in hosts if host != "sphered"}


def spare_clones(cluster):
    """The inodes of Ana's."""

    async def entries():
        async with cluster.client() as client:
            return [entry async for entry in Paths(client).entries(WORK_INO)]

    spares = [entry for entry in trio.run(entries) if entry.name.startswith(SPARE_PREFIX)]
    assert not any(map(is_expired_spare, spares))
    return {entry.attr.ino for entry in spares if entry.attr.uid == ANA}


def make_venv(top):
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", top], check=True)
    return next(top.glob("lib/*/site-packages"))


def test_a_job_sees_what_read_names_and_nothing_else(jobs):
    top = jobs.folder
    names = ["ref/a", "ref/.hidden", "t/x/1.csv", "t/x/1.txt", "t/y/z/2.csv", "far/b", "far/c"]
    write_files(top, {name: name for name in [*names, "secret"]})
    (top / "ref/empty").mkdir()
    os.mkfifo(top / "ref/pipe")
    (top / "ref/relative").symlink_to("../far/b")
    (top / "ref/absolute").symlink_to(top / "hop")
    (top / "hop").symlink_to("far/c")
    (top / "ref/loop").symlink_to("loop")
    (top / "ref/system").symlink_to("/usr/bin/env")
    os.utime(top / "ref/a", ns=(5, 1_500_000_000_123_456_789))
    command = f"""cd {top}; find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort | xargs
        cat ref/relative ref/absolute; ref/system stat -c ' %.9Y' ref/a
        for path in ref/a ref/new new; do if touch $path 2> /dev/null; then echo $path; fi; done"""
    assert task(jobs, command, read=[f"{top}/ref", f"{top.name}/t/**/*.csv"]).split("\n") == [
        "far far/b far/c hop ref ref/.hidden ref/a ref/absolute ref/empty ref/loop ref/relative "
        "ref/system t t/x t/x/1.csv t/y t/y/z t/y/z/2.csv",
        "far/bfar/c 1500000000.123456789",
        "",
    ]
    assert task(jobs, f"ls {top} 2>&1 || true").endswith("No such file or directory\n")


def test_a_later_stage_sees_the_files_as_they_were_when_the_job_started(jobs, cluster):
    write_files(jobs.folder, {"ref/a": "old ", "ref/b": "kept"})
    gate, ref = Gate(cluster), jobs.folder / "ref"
    stages = [{"command": gate.command}, {"command": f"cat {ref}/*", "read": str(ref)}]
    job = jobs.submit(input=[], tasks=1, merge=True, stage=stages)
    gate.reached()
    write_files(ref, {"a": "new ", "c": "added"})
    (ref / "b").unlink()
    gate.open_for(job)
    assert jobs.out.read_text() == "old kept"


def test_a_node_fetches_only_what_has_changed_even_with_the_same_size_and_time(jobs, cluster):
    ref = jobs.folder / "ref"
    write_files(ref, {"large": os.urandom(9 << 20), "small": "one", "empty": ""})
    command = f"cd {ref}; cat small; cksum large; ls | wc -l"
    total = (9 << 20) + 3

    def run_everywhere():
        before = fetched(cluster)
        parts = jobs.output(input=[], tasks=12, command=command, read=str(ref))
        assert set(parts.values()) == {cluster.shell(command).stdout.encode()}
        return {host: count - before[host] for host, count in fetched(cluster).items()}

    first = run_everywhere()
    warm = [host for host, count in first.items() if count]
    assert {first[host] for host in warm} == {total}
    again = run_everywhere()
    assert {again[host] for host in warm} == {0}
    before = (ref / "small").stat()
    with (ref / "small").open("r+") as file:
        file.write("two")
    os.utime(ref / "small", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = run_everywhere()
    assert {changed[host] for host in warm} - {0} == {3}


def test_what_cannot_be_shown_is_refused_by_name(jobs):
    top = jobs.folder
    write_files(top, {"ref/a": ""})
    (top / "broken").symlink_to("nowhere")
    with (top / "ref/huge").open("wb") as file:
        file.truncate(1 << 40)
    reason = refusal(jobs, read=f"{top}/ref")
    assert "ref/huge" in reason and "read_cache" in reason
    assert "matches no file" in refusal(jobs, read=f"{top}/ref/*.fa")
    assert "leads to nothing" in refusal(jobs, read=f"{top}/broken")
    assert "no bin/" in refusal(jobs, environment=f"{top}/ref")
    (top / "venv/bin").mkdir(parents=True)
    (top / "venv/bin/python").symlink_to("/opt/none/bin/python3")
    assert "'/opt/none/bin/python3', is not on this node" in refusal(
        jobs, environment=f"{top}/venv"
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs another user")
def test_a_large_view_is_cloned_once_but_has_its_submitters_rights_of_the_moment(jobs, cluster):
    top = jobs.folder
    top.chmod(0o777)
    os.setxattr(top, "user.sector.durability", b"fsync")
    write_files(top, {"ref/a": "a", "private/key": "key"})
    write_files(top, {f"ref/{number}": "" for number in range(LARGE_IMAGE)})
    (top / "private").chmod(0o700)
    (top / "ref/link").symlink_to("../private/key")
    os.chown(top / "ref/a", 0, ANA)
    (top / "ref/a").chmod(0o640)

    def run(name, read):
        command = f"cat {top}/ref/* 2> /dev/null || true"
        spec = jobs.spec(input=[], tasks=1, merge=True, output=name, command=command, read=read)
        script = f"cat > .jobs/{top.name}-{name}.json"
        cluster.shell(script, user=ANA, group=ANA, extra_groups=[], input=json.dumps(spec))
        job = Job(cluster.jobs, f"{top.name}-{name}")
        return (top / name).read_text() if job.wait() else job.read("failed")

    assert run("allowed", f"{top}/ref") == "a"
    clones = spare_clones(cluster)
    assert run("again", f"{top}/ref") == "a"
    assert spare_clones(cluster) == clones != set()
    (top / "ref/a").write_text("b")
    assert run("changed", f"{top}/ref") == "b"
    assert len(spare_clones(cluster)) == len(clones) == 1 + len(spare_clones(cluster) & clones)
    assert "may not search" in run("closed", f"{top}/private/key")
    os.chown(top / "ref/a", 0, 0)
    assert f"may not read '{top.name}/ref/a'" in run("withdrawn", f"{top}/ref")


def test_a_conda_environment_is_activated(jobs):
    top = jobs.folder / "conda"
    files = {
        "bin/tool": '#!/bin/sh\necho "$CONDA_PREFIX $JAVA_HOME $OWN $A $(nproc) $SPHERE_MEMORY"',
        "etc/conda/activate.d/jdk.sh": "echo noise; export JAVA_HOME=$CONDA_PREFIX/jvm A=script",
        "conda-meta/state": json.dumps({"env_vars": {"OWN": "state"}}),
    }
    write_files(top, files)
    (top / "bin/tool").chmod(0o755)
    command = "tool; cat /sys/fs/cgroup/{memory,cpu}.max; echo $PATH | cut -d: -f1,2"
    env = {"A": "$(spec)", "PATH": "/mine:$PATH"}
    assert task(jobs, command, environment=str(top), env=env, memory="1G").splitlines() == [
        f"{top} {top}/jvm state $(spec) 1 1073741824",
        "1073741824",
        "100000 100000",
        f"/mine:{top}/bin",
    ]


def test_a_driver_and_its_stages_run_in_the_environment(jobs):
    write_files(make_venv(jobs.folder / "venv"), {"mine.py": "WORD = 'mine'"})
    driver = """
import os, sys, mine

def say(segment, out):
    out.write(f"{mine.WORD} {sys.prefix} {os.environ['N']} {os.environ['E']}")

def main(job):
    said = job.run(say, sweep={"N": range(2)}, env={"E": 5})
    kept = job.command("echo $SPHERE_TASK > $SPHERE_TASK.n", tasks=1, keep="*.n")
    job.publish(said, part_name="n={N}")
    job.publish(kept, path=os.environ["KEPT"])
"""
    write_files(jobs.folder, {"driver.py": driver})
    venv, kept = jobs.folder / "venv", jobs.folder / "kept"
    keys = {"app": f"{jobs.folder}/driver.py:main", "env": {"KEPT": str(kept)}}
    assert jobs.output(input=[], environment=str(venv), **keys) == {
        f"n={n}": f"mine {venv} {n} 5".encode() for n in range(2)
    }
    assert os.listdir(kept) == ["0.n"]


def test_sphere_try_runs_a_task_of_a_sweep_in_the_environment(jobs, cluster):
    write_files(make_venv(jobs.folder / "venv"), {"mine.py": "print('mine', end=' ')"})
    spec = jobs.folder / "spec.toml"
    spec.write_text(
        'output = "out"\nenvironment = "./venv"\n'
        'command = "python -m mine; echo $SPHERE_TASK $V $E"\n'
        "[env]\nE = 1\n[sweep]\nV = [3.9, 3.10]"
    )
    assert cluster.sphere("try", spec, "--segment", "1").stdout == "mine 1 3.10 1\n"


def test_sphere_try_gives_a_udf_the_environments_packages_unconfined_too(jobs, cluster):
    write_files(make_venv(jobs.folder / "venv"), {"mine.py": "def f(segment, out): return 'mine'"})
    spec = jobs.folder / "spec.toml"
    spec.write_text('tasks = 1\noutput = "out"\nenvironment = "./venv"\nudf = "mine:f"')
    assert cluster.sphere("try", spec).stdout == "mine"
    if os.path.samefile(sys.executable, "/usr/bin/python3"):
        assert cluster.sphere("try", "--unconfined", spec).stdout == "mine"
