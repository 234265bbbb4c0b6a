"""Each test holds a job at a gate, harms a service, and compares the output with the right one."""

import contextlib
import os
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from sectorfs.base.config import ClientConfig
from sectorfs.cli.processes import Launch, wait_until_ready
from sphered.api.unmounted import UnmountedSpool
from sphered.cli.awaited import AwaitedRun
from sphered.cli.spooled import SpooledJob
from sphered.model.record import Record
from tests.support.cluster import Cluster
from tests.support.jobs import (
    Gate,
    Jobs,
    has_committed_a_batch,
    stage_status,
    work_folders,
    write_files,
)
from tests.support.metrics import wait_until_whole
from tests.support.waiting import wait_for

FILES = {
    f"{n}": "".join(f"{zlib.crc32(b'%d %d' % (n, k)) % 97}\t{n}.{k}\n" for k in range(300))
    for n in range(6)
}
DEAL = """
def deal(segment, out):
    for line in segment:
        out.write(line, bucket=int(line) % out.buckets)
"""
DRIVER = """
def main(job, gate):
    stamped = job.command("date +%N; cat", job.input)
    job.publish(stamped, path="{folder}/side")
    job.publish(job.command(gate + "; cat", stamped))
"""


@pytest.fixture(scope="module")
def harmable():
    with Cluster(settings={"master": {"session_timeout": 2}, "spe": {"slots": 2}}) as cluster:
        yield cluster


@pytest.fixture
def jobs(harmable, request):
    folder = harmable.mount / f"t{zlib.crc32(request.node.name.encode())}"
    jobs = Jobs(harmable, folder)
    wait_until_whole(harmable)
    jobs.given(FILES)
    yield jobs
    for service in harmable.services():
        if harmable.is_running(service):
            harmable.thaw(service)
    harmable.up()
    wait_for(lambda: not work_folders(harmable), "the job's folder to go")


@contextlib.contextmanager
def second_sphered(cluster):
    log = cluster.log_file("sphered-2")
    launch = Launch("sphered-2", ["sphered", str(cluster.config_file("sphered"))], log)
    try:
        wait_until_ready([launch])
        yield log
    finally:
        launch.process.terminate()
        launch.process.wait()


def shuffle(gate, program="cat"):
    """Two stages, of which the first is held at its last file."""
    first = f"case $SPHERE_NAME in */5) {gate.command};; esac; {program}"
    return {
        "stage": [{"command": first, "buckets": 6}, {"command": "cat"}],
        "merge": True,
        "speculate": False,
    }


def hold_in_mid_shuffle(jobs, gate, **options):
    job = jobs.submit(**shuffle(gate, **options))
    wait_for(lambda: stage_status(job).get("done") == 5, "five segments")
    return job, gate.reached()[0][0]


@pytest.fixture(scope="module")
def unharmed(harmable):
    jobs, gate = Jobs(harmable, harmable.mount / "unharmed"), Gate(harmable)
    jobs.given(FILES)
    gate.open_for(jobs.submit(**shuffle(gate)))
    output = jobs.out.read_text()
    assert sorted(output.splitlines()) == sorted("".join(FILES.values()).splitlines())
    return output


@pytest.mark.parametrize("harm", ["kill", "freeze"])
@pytest.mark.parametrize("victim", ["spe", "slave", "sphered"])
def test_the_output_is_identical_after_a_service_is_harmed_in_mid_shuffle(
    jobs, unharmed, victim, harm
):
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    job, host = hold_in_mid_shuffle(jobs, gate)
    stuck = [process for _, process in gate.held()] if victim == "spe" else []
    getattr(cluster, harm)({"spe": host, "slave": "slave-2"}.get(victim, victim))
    if victim == "sphered":
        with second_sphered(cluster):
            wait_for(lambda: stage_status(job).get("resumed") == 5, "the take-over")
            if harm == "freeze":
                cluster.thaw("sphered")
            gate.open_for(job)
        assert stage_status(job)["attempts"] == 1
    else:
        gate.open_for(job, but=stuck)
    assert jobs.out.read_text() == unharmed
    assert (stage_status(job)["recomputed"] > 0) == (victim == "slave")


@pytest.mark.parametrize("victim", ["slave-2", "sphered"])
def test_batches_and_regrouped_buckets_are_resumed_or_computed_again(jobs, victim):
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    write_files(jobs.folder, {"deal.py": DEAL})
    lines = [f"{n:05}\n" for n in range(48 * 48)]
    jobs.given({"all": "".join(lines)})
    deal = {"udf": f"{jobs.folder}/deal.py:deal", "records": "lines", "segment_size": 48 * 6}
    stages = [deal | {"buckets": 48}, {"command": f"{gate.command}; cat", "records": "all"}]

    def hold_after_a_batch():
        """Only segments that prove quick are batched, and on a busy machine none may."""
        job = jobs.submit(input="in/all", stage=stages, merge=True, replication=1)
        gate.reached()
        if has_committed_a_batch(cluster, job):
            return job
        job.path("toml").unlink()
        wait_for(lambda: not (work_folders(cluster) or gate.held()), "the job to be cancelled")
        return None

    job = wait_for(hold_after_a_batch, "a run that batches its segments")
    host = gate.reached()[0][0]
    cluster.kill(victim)
    if victim == "sphered":
        cluster.up()
    else:
        cluster.kill(host)  # so that the buckets are read again
    gate.open_for(job)
    assert jobs.out.read_text() == "".join(line for n in range(48) for line in lines[n::48])
    counter = "resumed" if victim == "sphered" else "recomputed"
    assert stage_status(job)[counter] == 48 and "differently" not in job.read("log")
    log = job.path("log")
    record = Record.from_xattrs({n.encode(): os.getxattr(log, n) for n in os.listxattr(log)})
    if victim != "sphered":  # which takes the latest of the record with it
        assert "stage 1 (regrouping)" in [stage.name for stage in record.stages]
        assert any(bar.count > 1 for bar in record.bars)


def test_a_job_waits_if_sphered_comes_up_before_the_slaves(jobs):
    cluster, slaves = jobs.cluster, ["slave-1", "slave-2", "slave-3"]
    cluster.kill("sphered")
    job = jobs.submit(command="cat", merge=True)
    cluster.kill(*slaves)
    cluster.start(["sphered"])
    wait_for(lambda: job.name in cluster.log_file("sphered").read_text(), "the job to be claimed")
    cluster.up()
    assert job.wait(), job.read("failed")
    assert jobs.out.read_text() == "".join(FILES.values())


def test_a_job_that_fails_while_the_slaves_are_down_says_why_once_they_are_back(jobs):
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    job = jobs.submit(input="in/0", command=f"{gate.command}; exit 3", speculate=False)
    gate.reached()
    spool = UnmountedSpool(ClientConfig.load(cluster.client_config))
    spooled = SpooledJob.all_in(spool)[job.name]
    wait_for(lambda: spooled.has("status"), "its status")
    cluster.kill("slave-1", "slave-2", "slave-3")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(AwaitedRun.current, spooled)
        gate.open_until(lambda: not gate.held())
        cluster.up()
        assert "status 3" in wait_for(waiter.result().outcome, "the run to end").error


def test_a_job_outlasts_a_restart_of_the_master(jobs, unharmed):
    gate = Gate(jobs.cluster)
    job, _ = hold_in_mid_shuffle(jobs, gate)
    jobs.cluster.kill("master")
    jobs.cluster.up()
    gate.open_for(job)
    assert jobs.out.read_text() == unharmed


def test_a_loss_late_in_a_chain_is_made_good_from_stages_that_were_already_freed(jobs):
    gate = Gate(jobs.cluster)
    stages = [{"command": "cat", "buckets": 6}] * 4 + [{"command": f"{gate.command}; cat"}]
    job = jobs.submit(stage=stages, merge=True, replication=1, cpus=2)
    gate.reached()
    jobs.cluster.kill("slave-3")
    gate.open_for(job)
    assert sorted(jobs.out.read_text().split("\n")) == sorted("".join(FILES.values()).split("\n"))
    assert stage_status(job)["recomputed"] == 6


def test_consumers_are_computed_again_if_lost_data_comes_out_differently(jobs):
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    # Every attempt tags its lines anew, so a mix of two attempts at one file would show.
    tag = "awk -v tag=$(date +%N) '{print $0 \"\\t\" tag}'"
    held = f"case $SPHERE_NAME in *[345]) {gate.command};; esac; cat"
    stages = [{"command": tag, "buckets": 18}, {"command": held}]
    job = jobs.submit(stage=stages, merge=True, speculate=False, replication=1)
    wait_for(lambda: stage_status(job, 1).get("done", 0) >= 4 and len(gate.held()) >= 3)
    cluster.kill("slave-1")
    gate.open_for(job)
    lines = [line.split("\t") for line in jobs.out.read_text().splitlines()]
    tags = Counter((record.partition(".")[0], tag) for _, record, tag in lines)
    assert sorted(file for file, _ in tags) == list(FILES) and set(tags.values()) == {300}
    assert "came out differently" in job.read("log")


@pytest.mark.parametrize("victim", ["sphered", "driver"])
def test_a_restarted_driver_meets_its_finished_stages_and_publishes_once(jobs, victim):
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    write_files(jobs.folder, {"driver.py": DRIVER.format(folder=jobs.folder)})
    job = jobs.submit(app=f"{jobs.folder}/driver.py:main", params={"gate": gate.command})
    wait_for(lambda: stage_status(job, 1) and job.path("log").exists())
    wait_for(lambda: "runs on" in job.read("log"))
    cluster.kill(job.read("log").split("runs on ")[1].split()[0] if victim == "driver" else victim)
    cluster.up()
    wait_for(lambda: stage_status(job).get("resumed") == 6, "the replay")
    gate.open_for(job)
    published = [
        sorted(path.read_text() for path in (jobs.folder / name).iterdir())
        for name in ("side", "out")
    ]
    assert published[0] == published[1] and len(published[0]) == 6


def test_what_happened_to_specs_while_sphered_was_down_is_acted_on(jobs):
    cluster, gate = jobs.cluster, Gate(jobs.cluster)
    removed, _ = hold_in_mid_shuffle(jobs, gate)
    rewritten = jobs.submit(command=gate.command, input="in/0", output="counts")
    wait_for(lambda: stage_status(rewritten))
    cluster.kill("sphered")
    removed.path("toml").unlink()
    cluster.submit(rewritten.name, jobs.spec(command="wc -l", output="counts"))
    cluster.up()
    assert rewritten.wait() and not removed.wait()
    assert removed.status()["state"] == "cancelled" and not jobs.out.exists()


def test_two_sphereds_never_both_run_a_job(jobs):
    with second_sphered(jobs.cluster) as second_log:
        submitted = [jobs.submit(input="in/0", output=f"out-{n}", command="cat") for n in range(8)]
        assert all(job.wait() for job in submitted)
    logs = second_log.read_text() + jobs.cluster.log_file("sphered").read_text()
    assert [logs.count(f"'{job.name}.toml'") for job in submitted] == [1] * 8
