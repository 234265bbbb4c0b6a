import gzip
import json
import os
import random

import pytest
import trio
from msgspec.structs import replace

from sectorfs.base.config import ClientConfig
from sectorfs.client.paths import Paths
from sectorfs.dataplane.extents import open_extent_io
from sectorfs.errors import SectorError
from sectorfs.protocol.files import GetLayouts
from sectorfs.protocol.security import WatchRevoked
from sectorfs.wire.control import connect
from sectorfs.wire.framing import pack
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import Credentials
from sphered.dask.scheduler_client import SchedulerClient
from sphered.jobs.callbacks import NO_ATTACHMENTS, TaskCallbacks
from sphered.model.config import SpheredConfig
from sphered.model.protocol import DriverCall, Locate
from sphered.model.requests import ReadFile
from tests.support.dask import cluster_with_dask
from tests.support.jobs import Gate, Jobs, read_files, stage_status, write_files
from tests.support.waiting import wait_for

WORKERS = {"slave-1", "slave-2"}
TEXT = {f"{n}.txt": "".join(f"w{n * i % 17} w{i % 5}\n" for i in range(200)) for n in range(3)}
UDF = """
def shout(segment, out, mark):
    for record in segment:
        out.write(mark.encode() + record.upper())
"""
DRIVER = """
import subprocess

def main(job, first, then):
    subprocess.run(["bash", "-c", first], check=True)
    job.publish(job.command(then, job.input))
"""


@pytest.fixture(scope="module")
def shared_cluster():
    with cluster_with_dask() as started:
        yield started


@pytest.fixture
def jobs(cluster, folder):
    return Jobs(cluster, folder)


def same_on_both(jobs, **keys):
    job = jobs.run(engine="dask", **keys)
    assert {node for stage in job.status()["stages"] for node in stage["nodes"]} <= WORKERS
    output = read_files(jobs.out) if jobs.out.is_dir() else jobs.out.read_bytes()
    assert output == jobs.output(**keys)
    return output


def test_a_standing_job_runs_only_its_new_segments(jobs):
    jobs.given({"a": "one\n"})
    job = jobs.run(engine="dask", command="cat", merge=True, watch=True)
    jobs.given({"b": "two\n"})
    assert job.wait()
    assert (jobs.out.read_text(), stage_status(job)["reused"]) == ("one\ntwo\n", 1)
    job.path("toml").unlink()


def test_a_shuffle_of_commands_udfs_and_files_gives_what_sphere_gives(jobs, folder):
    jobs.given(TEXT)
    write_files(folder, {"mine.py": UDF, "split.sh": "tr ' ' '\\n'"})
    stages = [
        {"command": "bash split.sh", "records": "lines", "segment_size": 700, "buckets": 3},
        {"command": "uniq -c"},
        {"udf": f"{folder}/mine.py:shout", "records": "lines", "params": {"mark": ">"}},
    ]
    output = same_on_both(jobs, stage=stages, files="split.sh")
    counted = [line.split() for part in output.values() for line in part.splitlines()]
    assert (len(counted), sum(int(count) for _, count, _ in counted)) == (17, 1200)


def test_a_sweep_in_an_environment_gives_what_sphere_gives(jobs, folder):
    write_files(folder, {"env/bin/tool": f"cat {folder}/ref; echo $A $n", "ref": "ref "})
    (folder / "env/bin/tool").chmod(0o755)
    keys = {"environment": f"{folder}/env", "read": f"{folder}/ref", "env": {"A": "a"}}
    output = same_on_both(
        jobs, input=[], sweep={"n": [1, 2]}, command="tool > $n.txt", keep="*.txt", **keys
    )
    assert output == {"1.txt": b"ref a 1\n", "2.txt": b"ref a 2\n"}


def test_bfs_gives_what_sphere_gives(jobs):
    jobs.given({"edges": "1 2\n2 3\n3 4\n"})
    output = same_on_both(jobs, app="bfs", params={"pairs": [[1, 3]]})
    assert output == b"1\t3\t2\t1\t2\t3\n"


def test_terasort_gives_what_sphere_gives(jobs):
    records = [random.Random(number).randbytes(100) for number in range(300)]
    jobs.given({"records": b"".join(records)})
    output = same_on_both(jobs, app="terasort", segment_size=10_000, params={"buckets": 3})
    assert b"".join(output.values()) == b"".join(sorted(records))


def test_a_join_with_a_table_that_only_its_driver_opens_gives_what_sphere_gives(jobs, folder):
    write_files(folder, {"in/left": "1,a\n2,b\n", "right": "2,x\n3,y\n"})
    output = same_on_both(jobs, app="join", params={"key": 1, "right": f"{folder}/right"})
    assert output == b"2,b,x\n"


def test_a_driver_runs_on_an_spe_host_and_its_stages_on_dask(jobs, cluster, folder):
    for_driver, for_stage = Gate(cluster), Gate(cluster.dask)
    write_files(folder, {"in/a": "text\n", "driver.py": DRIVER})
    params = {"first": for_driver.command, "then": f"{for_stage.command}; cat"}
    job = jobs.submit(engine="dask", app=f"{folder}/driver.py:main", params=params)
    ((service, _),) = for_driver.reached()
    assert service.startswith("spe-")
    for_driver.open_until(for_stage.held)
    for_stage.open_for(job)
    assert read_files(jobs.out) == {"a.out": b"text\n"}


def test_segments_go_to_the_worker_beside_their_only_copy(jobs, folder):
    os.setxattr(folder, "user.sector.replication", b"1")
    for number in range(3):
        write_files(folder, {f"in-{number}": "text\n" * 1000})
        holder = os.getxattr(folder / f"in-{number}", "user.sector.replicas").split()[0].decode()
        paths = {"input": f"in-{number}", "output": f"out-{number}"}
        job = jobs.run(engine="dask", command="wc", speculate=False, **paths)
        assert (stage_status(job)["nodes"], stage_status(job)["bytes_local"]) == ({holder: 1}, 5000)


def test_failures_and_time_limits_name_their_cause(jobs):
    jobs.given({"a": "text\n"})
    reason = jobs.failure(engine="dask", command="echo no such column >&2; exit 3")
    assert "in/a" in reason and "no such column" in reason and "3" in reason
    assert "time limit of 0.2 s" in jobs.failure(engine="dask", command="sleep 60", timeout=0.2)


def test_a_job_sees_neither_the_workers_folder_nor_its_key(jobs, cluster):
    jobs.given({"a": "text\n"})
    jobs.run(engine="dask", command=f"! ls {cluster.dask.folder} 2>/dev/null")
    keys = {path.read_bytes() for path in cluster.dask.folder.rglob("identity.pem")}
    assert keys == {(cluster.credentials("dask") / "identity.pem").read_bytes()}


def test_cancelling_ends_the_jobs_processes(jobs, cluster):
    jobs.given({"a": "text\n"})
    gate = Gate(cluster.dask)
    job = jobs.submit(engine="dask", command=gate.command)
    gate.reached()
    job.path("toml").unlink()
    assert not job.wait() and job.status()["state"] == "cancelled"
    wait_for(lambda: not gate.held(), "the segment to be ended")


@pytest.mark.needs_root
def test_a_user_who_is_not_listed_is_refused(cluster, folder):
    spec = f'input = "{folder}"\noutput = "/x"\ncommand = "cat"\nengine = "dask"\n'
    cluster.run("tee", cluster.jobs / "unlisted.toml", input=spec, user=2001, group=2001)
    waited = cluster.sphere("wait", "unlisted", check=False)
    assert "uid 2001 may not use engine = 'dask'" in waited.stderr


async def test_the_workers_key_reads_over_tcp_with_a_ticket_and_not_without(cluster, folder):
    write_files(folder, {"a": "text"})
    async with cluster.client() as client:
        paths = Paths(client)
        attr = await paths.stat(f"{folder.name}/a")
        (found,) = await client.call(GetLayouts(paths.caller, [attr.ino]))
    layout = replace(found.layout, slaves=[replace(s, socket="") for s in found.layout.slaves])
    bare = replace(layout, slices=[replace(each, ticket=None) for each in layout.slices])
    async with open_extent_io(Credentials(cluster.credentials("dask"))) as io:
        assert await io.read(layout, 0, 4) == b"text"
        with pytest.raises(SectorError, match="ticket"):
            await io.read(bare, 0, 4)


async def test_a_segments_host_can_ask_for_no_path_and_no_bytes_but_its_own():
    attendant = TaskCallbacks(None, NO_ATTACHMENTS)
    with pytest.raises(SectorError, match="only a driver"):
        await attendant.answer(DriverCall(1, pack(("ReadFile", ReadFile("/home/ana/secret")))))
    with pytest.raises(SectorError, match="no such input"):
        await attendant.answer(Locate(1, source=0, start=0, end=1))


async def test_the_master_refuses_the_workers_key(cluster):
    master = ClientConfig.load(cluster.client_config).masters[0]
    with pytest.raises(SectorError, match="for slaves alone"):
        async with connect(master, Credentials(cluster.credentials("dask")), Role.MASTER) as line:
            await line.call(WatchRevoked(-1))


def test_a_failure_on_the_scheduler_comes_back_as_text(cluster):
    config = SpheredConfig.load(cluster.folder / "config" / "sphered.toml")
    with pytest.raises(SectorError, match=r"ValueError.*same version of sector-sphere"):
        trio.run(SchedulerClient(config).call, os.path.commonpath, [])


def test_a_lost_workers_segments_go_to_the_other(jobs, cluster):
    jobs.given({"a": "text\n"})
    gate = Gate(cluster.dask)
    job = jobs.submit(engine="dask", command=f"{gate.command}; cat")
    ((worker, held),) = gate.reached()
    cluster.dask.kill(worker)
    gate.open_for(job)
    assert read_files(jobs.out) == {"a.out": b"text\n"}
    assert stage_status(job)["nodes"] == dict.fromkeys(WORKERS - {worker}, 1)
    wait_for(lambda: not held.is_running(), "the lost worker's sandbox to end")


def test_the_output_follows_the_submitters_umask(jobs):
    jobs.given({"a": "1"})
    spec = json.dumps(jobs.spec(engine="dask", command="cat"))
    path = jobs.cluster.jobs / f"{jobs.folder.name}.json"
    jobs.cluster.shell(f"cat > {path}; sphere wait {path}", input=spec, umask=0o007)
    assert (jobs.out / "a.out").stat().st_mode & 0o777 == 0o660


def test_a_packed_table_is_shuffled_by_its_key(jobs):
    jobs.given({"t": gzip.compress("n;town\r1;Oslo\r2;Alta\r3;Oslo\r".encode("utf-16"))})
    output = same_on_both(jobs, records="csv", command="cat", buckets=1, key="town", merge=True)
    assert output == b"n;town\n2;Alta\n1;Oslo\n3;Oslo\n"
