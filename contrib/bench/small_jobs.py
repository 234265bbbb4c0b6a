"""The CPU of jobs on 10,000 tiny inputs, beside `xargs`, and of a shuffle in small pieces."""

import os
import resource
import statistics
import time
from collections import Counter

import numpy as np

from contrib.bench.harness import (
    MIB,
    SCALE,
    Report,
    cpu_by_service,
    run_parts,
    spread,
    time_job,
)
from tests.support.cluster import Cluster
from tests.support.jobs import work_folders
from tests.support.waiting import wait_for

INPUTS = int(10_000 * min(SCALE, 1))
SHUFFLED = 64 * MIB
ROUNDS = int(os.environ.get("ROUNDS", "3"))
SERVICES = ["sphered", "spe", "master", "slave"]
UDFS = """
import numpy as np

def copy(segment, out):
    out.write(bytes(segment.data))

def scatter(segment, out):
    numbers = np.sort(np.frombuffer(segment.data, "<u8"))
    buckets = (numbers >> np.uint64(32)) * np.uint64(out.buckets) >> np.uint64(32)
    out.write_buckets(numbers, 8 * np.bincount(buckets.astype(int), minlength=out.buckets))

def order(segment, out):
    out.write(np.sort(np.frombuffer(segment.data, "<u8")))
"""


def main(report: Report) -> None:
    run_parts(report, [inputs, shuffle])


def cpu_of_job(cluster: Cluster, name: str, spec: dict[str, object]) -> Counter[str]:
    """By service, from dropping the spec until the job's processes and folder are gone."""
    before = cpu_by_service(cluster)
    time_job(cluster, name, spec)
    time.sleep(0.5)  # a process's time is counted once its parent has waited for it
    wait_for(lambda: not work_folders(cluster), "the job's folder to go")
    return cpu_by_service(cluster) - before


def row(name: str, runs: list[Counter[str]]) -> list[str]:
    shares = [f"{statistics.median(run[each] for run in runs):.2f}" for each in SERVICES]
    return [name, spread([run.total() for run in runs]), *shares]


def median(runs: list[Counter[str]]) -> float:
    return statistics.median(run.total() for run in runs)


def inputs(report: Report) -> None:
    programs = {"command": {"command": "cat"}, "UDF": {"udf": "small.py:copy"}}
    texts = {f"{number:05}": b"line %d\n" % number for number in range(INPUTS)}
    local: list[float] = []
    ours: dict[str, list[Counter[str]]] = {kind: [] for kind in programs}
    with Cluster() as cluster:
        (cluster.mount / "small.py").write_text(UDFS)
        (folder := cluster.home / "tiny").mkdir()
        for name, text in texts.items():
            (folder / name).write_bytes(text)
        # Every copy is made by the time that `put` ends, so no job is charged for them.
        (cluster.mount / "tiny").mkdir()
        os.setxattr(cluster.mount / "tiny", "user.sector.replication", b"2")
        cluster.sector("put", str(folder), "/tiny", seconds=900)
        for number in range(ROUNDS):
            (cluster.home / f"out-{number}").mkdir()
            xargs = f"ls | xargs -P {os.cpu_count()} -I@ bash -c 'cat < @ > ../out-{number}/@'"
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            cluster.shell(xargs, cwd=folder)
            local.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
            for kind, program in programs.items():
                name = f"{kind}-{number}"
                spec = {"input": "tiny", "output": name, **program}
                ours[kind].append(cpu_of_job(cluster, name, spec))
        for name in (f"{kind}-{number}" for kind in programs for number in range(ROUNDS)):
            if {path.stem: path.read_bytes() for path in (cluster.mount / name).iterdir()} != texts:
                raise SystemExit(f"the job {name} has the wrong output")
    rows = [["xargs with bash", spread(local), *[""] * len(SERVICES)]]
    rows += [row(f"Sphere with a {kind}", runs) for kind, runs in ours.items()]
    report.table([f"{INPUTS:,} tiny inputs", "CPU seconds", *SERVICES], rows)
    for kind, limit in (("command", 3), ("UDF", 1)):
        ratio = median(ours[kind]) / statistics.median(local)
        report.at_most(f"Tiny inputs with a {kind}: CPU over xargs", ratio, limit)


def shuffle(report: Report) -> None:
    numbers = np.frombuffer(np.random.default_rng(1).bytes(SHUFFLED), "<u8")
    expected = np.sort(numbers).tobytes()
    runs: dict[int, list[Counter[str]]] = {32: [], 256: []}
    with Cluster() as cluster:
        (cluster.mount / "small.py").write_text(UDFS)
        (cluster.mount / "numbers").write_bytes(numbers.tobytes())
        for number in range(1 + ROUNDS):
            for side, costs in runs.items():
                first = {"records": "fixed:8", "segment_size": SHUFFLED // side, "buckets": side}
                stages = [{"udf": "small.py:scatter", **first}, {"udf": "small.py:order"}]
                name = f"sorted-{side}-{number}"
                spec = {"input": "numbers", "output": name, "merge": True, "stage": stages}
                cost = cpu_of_job(cluster, name, spec)
                if (cluster.mount / name).read_bytes() != expected:
                    raise SystemExit(f"the job {name} has the wrong output")
                if number:  # the first round starts the sandboxes
                    costs.append(cost)
    rows = [row(f"{side} segments by {side} buckets", costs) for side, costs in runs.items()]
    report.table([f"Sorting {SHUFFLED // MIB} MiB", "CPU seconds", *SERVICES], rows)
    report.at_most("256 by 256 pieces: CPU over 32 by 32", median(runs[256]) / median(runs[32]), 3)
