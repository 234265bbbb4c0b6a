import contextlib
import json
import os
import pty
import subprocess
import termios

import pytest
import tomli_w

from tests.support.cluster import PROGRAMS, Job
from tests.support.jobs import Gate, Jobs


@pytest.fixture
def spec_for(cluster, folder, tmp_path):
    jobs = Jobs(cluster, folder)
    jobs.given({"a": "1\n"})

    def write(command):
        path = tmp_path / f"{folder.name}.toml"
        path.write_text(tomli_w.dumps(jobs.spec(command=command, merge=True)))
        return path

    return write


def test_run_submits_a_spec_and_a_job_is_then_found_by_name_or_by_path(cluster, folder, spec_for):
    assert "is done" in cluster.sphere("run", spec_for("cat; echo hello >&2")).stderr
    assert (folder / "out").read_text() == "1\n"
    assert "hello" in cluster.sphere("log", "--follow", folder.name).stdout
    unconfigured = {"env": {"HOME": "/nonexistent"}}
    cluster.sphere("wait", cluster.jobs / f"{folder.name}.toml", **unconfigured)
    rows = cluster.sphere("list", cwd=folder, **unconfigured).stdout.splitlines()
    assert next(row.split()[2:4] for row in rows if folder.name in row) == ["done", "100%"]


def test_run_keeps_the_spec_private_and_gives_the_output_the_umask(cluster, folder, spec_for):
    spec = spec_for("cat")
    spec.chmod(0o644)
    cluster.sphere("run", spec, umask=0o027)
    made = (cluster.jobs / spec.name, folder / "out")
    assert [path.stat().st_mode & 0o777 for path in made] == [0o600, 0o640]


def test_run_exits_1_with_the_reason_if_the_job_fails(cluster, spec_for):
    failed = cluster.sphere("run", spec_for("echo broken >&2; exit 3"), check=False)
    assert failed.returncode == 1 and "broken" in failed.stderr


def test_cancel_stops_a_job_and_keeps_its_spec(cluster, folder, spec_for):
    spec = spec_for("sleep 100")
    assert cluster.sphere("run", "--detach", spec).stdout == f"{folder.name}\n"
    assert "has not ended" in cluster.sphere("wait", "--timeout=0.1", spec.name, check=False).stderr
    assert "is cancelled" in cluster.sphere("cancel", folder.name).stderr
    assert (cluster.jobs / f".{spec.name}.cancelled").read_text() == spec.read_text()
    assert cluster.sphere("wait", folder.name, check=False).returncode == 1
    listed = json.loads(cluster.sphere("list", "--json").stdout)
    assert next(job["state"] for job in listed if job["name"] == folder.name) == "cancelled"


def test_a_terminal_gets_a_progress_bar(cluster, folder, spec_for):
    gate, (screen, terminal) = Gate(cluster), pty.openpty()
    termios.tcsetwinsize(terminal, (24, 160))
    command = [PROGRAMS / "sphere", "run", spec_for(gate.command)]
    shown = b""
    with subprocess.Popen(command, env=cluster.environment, stderr=terminal) as running:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while b"0/1 segments" not in shown:
                shown += os.read(screen, 4096)
        gate.open_for(Job(cluster.jobs, folder.name))
    os.close(screen)
    assert b"%|" in shown and running.returncode == 0


def test_a_mistake_gives_one_line(cluster, tmp_path):
    (tmp_path / "empty.toml").touch()
    (tmp_path / "job.tmp").write_text("x")
    for arguments, cause in [
        (["wait", "nothing"], "there is no job 'nothing'"),
        (["run", tmp_path / "empty.toml"], "is empty"),
        (["run", tmp_path / "job.tmp"], "use --name"),
    ]:
        refused = cluster.sphere(*arguments, check=False)
        assert refused.returncode == 1 and cause in refused.stderr
        assert refused.stderr.count("\n") == 1
