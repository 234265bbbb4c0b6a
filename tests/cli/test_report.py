import os
import re

import pytest

from sectorfs.errors import SectorError
from sphered.api.spool_folder import MountedSpool
from sphered.cli.report.cli import read_record
from sphered.cli.spooled import SpooledJob
from sphered.model.record import Ending
from tests.support.cluster import Cluster
from tests.support.jobs import Gate, Jobs
from tests.support.waiting import wait_for


@pytest.fixture
def jobs(cluster, folder):
    return Jobs(cluster, folder)


def record_of(job):
    return read_record(SpooledJob(MountedSpool(job.spool.parent), job.name, None))


def test_a_done_job_has_a_bar_for_each_attempt_and_no_further_file(jobs, cluster, tmp_path):
    jobs.given(dict.fromkeys("abc", "text\n"))
    job = jobs.run(command="cat", speculate=False, name="<b>copy</b>")
    page = cluster.sphere("report", job.name).stdout
    assert len(re.findall(r'<rect class="\w+"', page)) == job.status()["stages"][0]["attempts"] >= 3
    assert "&lt;b&gt;copy&lt;/b&gt;" in page and "of 15 B" in page
    suffixes = {path.suffix for path in cluster.jobs.iterdir() if f"{job.name}." in path.name}
    assert suffixes == {".toml", ".status", ".log", ".done"}
    cluster.sphere("report", job.name, "-o", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text() == page
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600
    refused = cluster.sphere("report", job.name, "-o", cluster.jobs / "page.html", check=False)
    assert "taken for a spec" in refused.stderr and not (cluster.jobs / "page.html").exists()


def test_a_failed_job_shows_its_reason_with_or_without_attempts(jobs, cluster):
    jobs.given({"a": "text\n"})
    job = jobs.submit(command="echo '<oops>' >&2; exit 3")
    assert not job.wait()
    page = cluster.sphere("report", job.name).stdout
    assert "&lt;oops&gt;" in page and re.search('<rect class="failed', page)
    job = jobs.submit(comand="cat")
    assert not job.wait()
    page = cluster.sphere("report", job.name).stdout
    assert "comand" in page and "No attempt" in page


@pytest.mark.needs_root
def test_only_the_submitter_reads_the_record(jobs, cluster):
    jobs.given({"a": "text\n"})
    job = jobs.run(command="cat")
    log = job.path("log")
    (name,) = os.listxattr(log)
    assert os.getxattr(log, name)
    os.seteuid(2001)
    try:
        with pytest.raises(PermissionError):
            os.getxattr(log, name)
        with pytest.raises(SectorError, match="is not yours"):
            record_of(job)
    finally:
        os.seteuid(0)


def test_a_take_over_keeps_the_record_with_its_bytes_between_sites():
    with Cluster(slaves=2, sites=2, settings={"master": {"session_timeout": 2.0}}) as cluster:
        jobs, gate = Jobs(cluster, cluster.mount), Gate(cluster)
        os.setxattr(cluster.mount, "user.sector.replication", b"2")
        jobs.given({"a": "text\n" * 200})
        stages = [{"command": "cat"}, {"command": f"{gate.command}; cat", "speculate": False}]
        job = cluster.submit("long", jobs.spec(stage=stages))
        wait_for(
            lambda: any(b.stage and b.ending is Ending.RUNNING for b in record_of(job).bars),
            "a bar",
        )
        assert '<rect class="running' in cluster.sphere("report", "long").stdout
        cluster.kill("sphered")
        cluster.up()
        gate.open_for(job)
        record = record_of(job)
        kept = [(bar.stage, bar.ending) for bar in record.bars if bar.ending is not Ending.STOPPED]
        assert kept == [(0, Ending.DONE), (1, Ending.LOST), (1, Ending.DONE)]
        assert len(record.take_overs) == 1
        assert sum(flow.written for flow in record.flows if flow.source != flow.target) >= 1000
