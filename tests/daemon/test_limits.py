import shutil

import pytest

from tests.support.cluster import Cluster
from tests.support.jobs import Gate, Jobs, work_folders
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def small():
    settings = {"sphered": {"max_jobs_per_user": 1}}
    with Cluster(slaves=1, slave_capacity=20 << 20, settings=settings) as cluster:
        jobs = Jobs(cluster, cluster.mount / "small")
        jobs.given({"a": "1"})
        yield jobs


def test_jobs_past_the_limit_are_queued_and_can_be_cancelled_there(small):
    gate = Gate(small.cluster)
    first = small.submit(command=gate.command, output="first")
    gate.reached()
    second, third = (small.submit(command="cat", output=name) for name in ("second", "third"))
    wait_for(third.path("status").exists)
    assert third.status()["state"] == "queued"
    third.path("toml").unlink()
    assert not third.wait() and not second.path("done").exists()
    gate.open_for(first)
    assert second.wait()


def test_a_job_that_fills_the_cluster_fails_and_gives_the_space_back(small):
    stages = [{"command": "head -c 12M /dev/zero"}, {"command": "cat"}]
    reason = small.failure(stage=stages)
    assert "stage 2" in reason and "no space left" in reason
    wait_for(lambda: not work_folders(small.cluster), "the job's folder to go")
    wait_for(lambda: shutil.disk_usage(small.folder).used < 1 << 20, "the space to come back")


def test_a_job_waits_for_an_spe_host_and_says_so(small):
    small.cluster.stop(["spe-1"])
    job = small.submit(command="cat", output="waited")
    wait_for(lambda: job.path("log").exists() and "waiting for an SPE host" in job.read("log"))
    small.cluster.up()
    assert job.wait()
