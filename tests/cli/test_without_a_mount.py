import json
import sys

import pytest

from tests.support.cluster import Cluster

SCRIPT = """
from sphered.api import connect

with connect() as job:
    doubled = job.run(lambda segment, out: out.write(bytes(segment.data) * 2), job.make(b"ab"))
    job.publish(doubled, path="doubled", merge=True)
    print(job.open("doubled").read())
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(slaves=1, mounted=False) as started:
        yield started


def states(cluster):
    jobs = json.loads(cluster.sphere("list", "--json").stdout)
    return {job["name"]: job["state"] for job in jobs}


def test_the_first_job_that_up_prints_runs_and_has_a_log_and_a_report(cluster, tmp_path):
    welcome = cluster.sector("up", "--dir", cluster.folder, "--no-mount", "--detach").stdout
    first_job = "\n".join(line for line in welcome.splitlines() if line.startswith("  "))
    assert "8233" in cluster.shell(first_job, cwd=tmp_path).stdout
    assert "published 'sevens'" in cluster.sphere("log", "sevens").stdout
    assert cluster.sphere("report", "sevens").stdout.count("<rect class=") >= 4
    again = cluster.sphere("run", tmp_path / "sevens.toml", check=False)
    assert again.returncode == 1 and "exists" in again.stderr


def test_a_job_is_listed_and_cancelled(cluster, tmp_path):
    spec = tmp_path / "long.toml"
    spec.write_text('input = "long.toml"\noutput = "never"\ncommand = "sleep 600"\n')
    cluster.sector("put", spec, "/")
    cluster.sphere("run", "--detach", spec)
    assert states(cluster)["long"] in ("queued", "running")
    assert "is cancelled" in cluster.sphere("cancel", "long").stderr
    assert states(cluster)["long"] == "cancelled"


def test_a_script_runs_stages_and_leaves_nothing_in_the_spool(cluster, tmp_path):
    assert cluster.run(sys.executable, "-c", SCRIPT).stdout == "b'abab'\n"
    cluster.sector("get", "/.jobs", tmp_path / "spool", check=False)
    assert not [path for path in (tmp_path / "spool").iterdir() if "script-" in path.name]


def test_the_output_follows_the_umask(cluster, tmp_path):
    spec = tmp_path / "shared.toml"
    spec.write_text('input = "shared.toml"\noutput = "shared"\ncommand = "cat"\nmerge = true\n')
    cluster.sector("put", spec, "/")
    cluster.sphere("run", spec, umask=0o007)
    cluster.sector("get", "/shared", tmp_path / "copy", umask=0)
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o660
