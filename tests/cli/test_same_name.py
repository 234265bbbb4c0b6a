"""Jobs that want one name, through the mount and without it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomli_w

from sectorfs.base.config import ClientConfig
from sphered.api.spool_folder import MountedSpool
from sphered.api.unmounted import UnmountedSpool
from sphered.cli.awaited import REPLACED, AwaitedRun
from sphered.cli.spooled import SpooledJob
from sphered.cli.submitting import submit
from tests.support.cluster import Job
from tests.support.jobs import Gate, Jobs
from tests.support.waiting import wait_for


class Namesakes:
    def __init__(self, cluster, folder, spool):
        self.jobs = Jobs(cluster, folder)
        self.jobs.given({"a": "1\n"})
        self.spool = spool
        self.name = folder.name
        self.path = cluster.jobs / f"{self.name}.toml"

    def text(self, output, command="cat"):
        return tomli_w.dumps(self.jobs.spec(output=output, command=command, merge=True)).encode()

    def submit(self, output, command="cat", replace=False):
        return submit(self.spool, self.path.name, self.text(output, command), b"", replace=replace)


@pytest.fixture(params=["mounted", "unmounted"])
def namesakes(cluster, folder, request):
    if request.param == "mounted":
        return Namesakes(cluster, folder, MountedSpool(cluster.mount))
    return Namesakes(cluster, folder, UnmountedSpool(ClientConfig.load(cluster.client_config)))


def ending(run):
    status = wait_for(run.outcome, "the run to end")
    return status.state, status.error or os.path.basename(status.output)


@pytest.mark.parametrize("was_used", [False, True])
def test_jobs_that_start_at_once_each_get_a_name_and_their_own_result(namesakes, was_used):
    if was_used:
        assert ending(namesakes.submit("earlier")) == ("done", "earlier")
    outputs = [f"out-{number}" for number in range(4)]
    together = threading.Barrier(len(outputs))

    def start(output):
        together.wait()
        return namesakes.submit(output)

    with ThreadPoolExecutor(len(outputs)) as pool:
        runs = list(pool.map(start, outputs))
    assert [ending(run) for run in runs] == [("done", output) for output in outputs]


def test_a_run_that_has_ended_keeps_its_result_when_its_name_is_used_again(cluster, namesakes):
    first = namesakes.submit("first", "exit 3")
    assert not Job(cluster.jobs, namesakes.name).wait()
    second = namesakes.submit("second")
    assert (second.job.name, ending(second)) == (namesakes.name, ("done", "second"))
    state, reason = ending(first)
    assert state == "failed" and "status 3" in reason


@pytest.mark.parametrize("how", ["replace", "rewrite", "rewrite at once"])
def test_a_run_that_is_replaced_does_not_take_the_later_ones_success(cluster, namesakes, how):
    waiting = [namesakes.submit("first", "sleep 600")]
    if how != "rewrite at once":
        wait_for(lambda: waiting[0].job.has("status"), "the first job to run")
        waiting.append(AwaitedRun.current(SpooledJob.all_in(namesakes.spool)[namesakes.name]))
    if how == "replace":
        namesakes.submit("second", replace=True)
    else:
        namesakes.path.write_bytes(namesakes.text("second"))
    assert Job(cluster.jobs, namesakes.name).wait()
    assert {ending(run) for run in waiting} == {("cancelled", REPLACED)}


def test_run_leaves_a_running_job_alone_and_says_which_name_it_took(cluster, folder, tmp_path):
    namesakes, gate = Namesakes(cluster, folder, MountedSpool(cluster.mount)), Gate(cluster)
    first = namesakes.submit("first", f"{gate.command}; cat")
    gate.reached()
    os.utime(namesakes.path)  # this starts no other run
    (spec := tmp_path / namesakes.path.name).write_bytes(namesakes.text("second"))
    assert f"so this one is '{folder.name}-2'" in cluster.sphere("run", spec).stderr
    gate.open_until(first.outcome)
    assert ending(first) == ("done", "first") and (folder / "second").read_text() == "1\n"


@pytest.mark.skipif(os.geteuid(), reason="it needs another user")
def test_run_does_not_take_the_name_of_another_users_ended_job(cluster, folder):
    namesakes = Namesakes(cluster, folder, MountedSpool(cluster.mount))
    cluster.shell(f"echo nonsense > {namesakes.path}", user=2001, group=2001)
    assert not Job(cluster.jobs, namesakes.name).wait()
    run = namesakes.submit("out")
    assert (run.job.name, ending(run)) == (f"{folder.name}-2", ("done", "out"))
    assert namesakes.path.read_text() == "nonsense\n"
    again = namesakes.submit("again")
    assert (again.job.name, ending(again)) == (run.job.name, ("done", "again"))
