"""Each guard is tried on files and listeners that the test has set up."""

import os
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from sphered.spe.sandbox.confinement import secrets_of
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

USER = 61234


@pytest.fixture
def listeners():
    """On loopback, and in the abstract namespace, which no file's absence would hide."""
    path = f"\0sphere-test-{os.urandom(4).hex()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(path, family=socket.AF_UNIX),
    ):
        yield tcp.getsockname()[1], path


@pytest.fixture(scope="module")
def strict_cluster():
    with tempfile.TemporaryDirectory() as tools:
        os.chmod(tools, 0o755)
        Path(tools, "hidden").mkdir()
        for name in ("shown", "hidden/secret"):
            Path(tools, name).write_text("x")
        limits = {"processes": 20, "scratch": "20M", "max_memory": "1G", "memory": "100M"}
        grants = {"network": True, "expose": [tools], "hide": [f"{tools}/hidden"]}
        settings = {"slots": 2, "file_cache": "100K", **limits, **grants}
        with Cluster(slaves=1, settings={"spe": settings}) as cluster:
            cluster.tools = tools
            yield cluster


@pytest.fixture
def strict(strict_cluster, jobs_on):
    return jobs_on(strict_cluster)


def sleepers(seconds):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if each.info["cmdline"] == ["sleep", seconds]]


def unique_seconds():
    return f"300.{int.from_bytes(os.urandom(4))}"


def test_a_job_is_never_root_and_has_no_capabilities(jobs):
    uid, *rest = jobs.run("id -u; grep -E 'CapEff|NoNewPrivs' /proc/self/status | cut -f2").split()
    assert int(uid) == (os.geteuid() or 65534)
    assert rest == ["0" * 16, "1"]


@pytest.mark.needs_root
def test_a_job_runs_as_its_submitter(jobs):
    jobs.folder.chmod(0o777)
    seconds = unique_seconds()
    spec = f'input = "{jobs.folder}/in"\noutput = "{jobs.folder}/out"\ncommand = "sleep {seconds}"'
    path = jobs.cluster.jobs / f"{jobs.folder.name}.toml"
    jobs.cluster.run("tee", path, input=spec, user=USER, group=USER + 1, extra_groups=[])
    (sleeper, *_) = wait_for(lambda: sleepers(seconds))
    assert (set(sleeper.uids()), set(sleeper.gids())) == ({USER}, {USER + 1})
    assert "Groups:\t \n" in Path(f"/proc/{sleeper.pid}/status").read_text()
    path.unlink()


def test_a_job_sees_nothing_of_the_cluster_or_of_other_folders(jobs):
    cluster = jobs.cluster
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as stray:
        os.chmod(stray.name, 0o644)
        paths = [cluster.folder / "slave-1", cluster.credentials("spe-1"), cluster.mount]
        paths += [cluster.folder / "spe-1", stray.name, __file__]
        assert all(map(os.path.exists, paths))
        command = "; ".join(f"test -e {path} && echo {path}" for path in paths)
        assert jobs.run(f"{command}; env | sed -n /SECTOR_/p; echo end") == "end\n"


def test_only_scratch_space_is_writable(jobs):
    command = "for d in / /dev /sphere/files /sphere/python/sphered /tmp /dev/shm .; do"
    assert jobs.run(f"{command} test -w $d && echo $d; done") == "/tmp\n/dev/shm\n.\n"


def test_a_job_cannot_make_memory_that_no_limit_counts(jobs):
    command = "unshare --user true 2>&- || echo no; ipcmk -M 4096 2>&- || echo no"
    assert jobs.run(command) == "no\nno\n"


def test_there_is_no_network_unless_the_admin_allows_it(jobs, strict, listeners):
    port, path = listeners
    script = "import socket, sys\nprint([socket.socket(f).connect_ex(a) == 0 for f, a in {!r}])"
    for each, expected in ((jobs, "[False, False]\n"), (strict, "[True, True]\n")):
        (each.folder / "in").write_text(script.format([(2, ("127.0.0.1", port)), (1, path)]))
        assert each.run("python -") == expected


def test_the_admin_may_expose_and_hide_folders(strict):
    assert strict.run(f"find {strict.cluster.tools} -type f -printf %P") == "shown"


def test_a_services_secrets_are_hidden_from_a_user_with_its_ids(tmp_path):
    (tmp_path / "open").mkdir(0o755)
    (tmp_path / "open" / "key").touch(0o640)
    (tmp_path / "plain").touch(0o644)
    assert list(secrets_of(USER, os.getegid(), tmp_path)) == [tmp_path / "open" / "key"]
    assert list(secrets_of(USER, USER, tmp_path)) == []


def test_a_job_finds_no_trace_of_the_one_before(strict):
    def leave(segment, out):
        import builtins
        import os

        builtins.trace = bytes(segment.data)
        for folder in ("/tmp", "/dev/shm"):
            os.makedirs(f"{folder}/trace/locked", mode=0)
        out.write(b"trace")

    def look(segment, out):
        import builtins
        import os

        port = segment._content.context.io
        found = [hasattr(builtins, "trace"), "trace" in os.listdir("/tmp"), os.listdir("/dev/shm")]
        found += [any(port.outbox[:9]), b"one" in bytes(port.inbox[: 9 << 20])]
        out.write(repr([bool(each) for each in found]))

    strict.run(leave)
    assert strict.run(look) == repr([False] * 5)


def test_a_job_sees_no_other_and_a_cancel_leaves_no_process(strict):
    seconds = unique_seconds()
    first = strict.submit(
        f"touch /tmp/mine; (setsid sleep {seconds} &); trap '' TERM; sleep {seconds}"
    )
    wait_for(lambda: len(sleepers(seconds)) >= 2)
    seen = strict.run("cat /proc/[0-9]*/comm; ls /tmp")
    assert "sleep" not in seen
    assert "mine" not in seen
    first.path("toml").unlink()
    assert not first.wait()
    wait_for(lambda: not sleepers(seconds), "the job's processes to end")


def hog(segment, out, how):
    import mmap
    import os
    import time

    from sectorfs.base import linux

    if how == "many":
        for _ in range(3):
            os.fork()
        held = b"x" * (40 << 20)
    elif how == "shared":
        held = mmap.mmap(-1, 200 << 20)
        for _ in range(200):
            held.write(b"x" * (1 << 20))
    elif how == "unmapped":
        held = [os.write(linux.memfd_create("x"), bytes(10 << 20)) for _ in range(20)]
    else:
        held = b"x" * (200 << 20)
    time.sleep(60)


@pytest.mark.parametrize("how", ["one", "many", "shared", "unmapped"])
def test_the_memory_limit_holds(strict, how):
    reason = strict.failure(hog, params={"how": how})
    assert "memory limit" in reason
    assert "100.0 MiB: raise `memory`" in reason


def test_a_spec_may_raise_memory_up_to_the_admins_most(strict):
    command = "python -c 'print(len(bytes(200 << 20)))'"
    assert "raise `memory`" in strict.failure(command)
    assert strict.run(command, memory="300M") == "209715200\n"
    assert "over this node's limit of 1.0 GiB" in strict.failure(command, memory="2G")


def test_the_time_limit_holds(strict):
    seconds = unique_seconds()
    assert "time limit of 0.3 s" in strict.failure(f"sleep {seconds}", timeout=0.3)
    wait_for(lambda: not sleepers(seconds), "the job's processes to end")


def test_the_limit_on_processes_holds(strict):
    def spawn(segment, out):
        import subprocess

        out.result(repr([subprocess.Popen(["sleep", "60"]) for _ in range(30)]))

    assert "limit on processes and threads is 20" in strict.failure(spawn)


@pytest.mark.parametrize(
    "fill",
    [
        "head -c 30M /dev/zero > big",
        "for n in 1 2 3; do head -c 10M /dev/zero > /dev/shm/$n; done; sleep 60",
        "for n in 1 2 3; do exec {fd}> $n; rm $n; head -c 10M /dev/zero >&$fd; done; sleep 60",
        "seq 6000 | xargs touch; sleep 60",
    ],
)
def test_the_limit_on_scratch_space_holds(strict, fill):
    reason = strict.failure(fill)
    assert "scratch space" in reason
    assert "20.0 MiB" in reason


def test_the_cache_of_files_stays_within_its_bound(strict):
    cache = strict.cluster.folder / "spe-1" / "attachments"
    for letter in "abc":
        (strict.folder / "ref").write_text(letter * 40_000)
        assert strict.run("head -c 1 ref", files=f"{strict.folder}/ref") == letter
    held = {path: path.read_text()[0] for path in cache.iterdir()}
    assert sorted(held.values()) == ["b", "c"]
    strict.run("true", files=f"{strict.folder}/ref")
    assert set(cache.iterdir()) == set(held)
    (strict.folder / "ref").write_text("d" * 200_000)
    assert "`file_cache` is 100.0 KiB" in strict.failure("true", files=f"{strict.folder}/ref")


def test_nothing_outlives_a_killed_host(strict):
    seconds = unique_seconds()
    job = strict.submit(f"(setsid sleep {seconds} &); sleep {seconds}", speculate=False)
    wait_for(lambda: len(sleepers(seconds)) == 2)
    family = psutil.Process(strict.cluster.pid("spe-1")).children(recursive=True)
    strict.cluster.kill("spe-1")
    assert {*sleepers(seconds)} <= {*family}
    wait_for(lambda: not any(map(is_running, family)), "the sandboxes to end")
    job.path("toml").unlink()
    strict.cluster.up()
    assert strict.run("cat") == "one\ntwo\n"


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
