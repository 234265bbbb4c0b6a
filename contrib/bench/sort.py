"""TeraSort of 1 GB on three slaves with one copy, beside a bare two-process NumPy sort."""

import json
import multiprocessing
import os
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import xxhash

from contrib.bench import bare_sort
from contrib.bench.harness import MIB, SCALE, Report, spread, time_job, timed, watch_usage
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

RECORDS = int(10_000_000 * min(SCALE, 1))
ROUNDS = 3
FLOOR, SYNCED, SPHERE = "Bare NumPy", "Bare NumPy, output synced", "Sphere, output synced"


def main(report: Report) -> None:
    seconds: dict[str, list[float]] = {FLOOR: [], SYNCED: [], SPHERE: []}
    cpu_seconds, peaks = [], {}
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with Cluster(slaves=3) as cluster, pool:
        source = generate(cluster)
        list(pool.map(bare_sort.warm_up, range(2)))
        for number in range(ROUNDS):
            wait_for(
                lambda: stored(cluster) < 1.1 * RECORDS * 100 + 256 * MIB, "the slaves to tidy up"
            )
            for name in (FLOOR, SYNCED):
                folder = cluster.home / "bare"
                folder.mkdir()
                os.sync()
                work = partial(bare_sort.sort_file, pool, source, folder, sync=name == SYNCED)
                seconds[name].append(timed(work))
                expected = digest(sorted(folder.glob("part-*")))
                shutil.rmtree(folder)

            output = cluster.mount / f"sorted-{number}"
            spec = {"app": "terasort", "input": "unsorted", "output": output.name, "replication": 1}
            os.sync()
            with watch_usage(cluster) as usage:
                seconds[SPHERE].append(time_job(cluster, output.name, spec))
            cpu_seconds.append(usage.cpu_seconds)
            peaks |= {name: max(peak, peaks.get(name, 0)) for name, peak in usage.peaks.items()}
            validate(cluster, output.name)
            if number == 0 and digest(sorted(output.iterdir())) != expected:
                raise SystemExit("Sphere's output differs from that of the bare sort")
            shutil.rmtree(output)

    floor = statistics.median(seconds[FLOOR])
    ratios = {name: statistics.median(times) / floor for name, times in seconds.items()}
    report.table(
        ["Sort", "Seconds", "Times bare NumPy"],
        [(name, spread(times), f"{ratios[name]:.2f}") for name, times in seconds.items()],
    )
    largest = max(peaks, key=peaks.__getitem__)
    print(f"Sphere's CPU seconds: {spread(cpu_seconds)}. Its largest process is in {largest}.\n")
    report.at_most("Sphere's time over bare NumPy's", ratios[SPHERE], 3)
    report.at_most("The largest process, MiB", peaks[largest] / MIB, 1024)


def generate(cluster: Cluster) -> Path:
    """Makes the input in Sector, and returns a local copy."""
    spec = {"app": "teragen", "output": "unsorted", "replication": 1}
    cluster.run_job("generate", spec | {"params": {"records": RECORDS}})
    cluster.shell(f"cat unsorted/* > {cluster.home}/unsorted")
    return cluster.home / "unsorted"


def validate(cluster: Cluster, name: str) -> None:
    spec = {"app": "teravalidate", "input": name, "output": f"{name}.json"}
    cluster.run_job(f"validate-{name}", spec | {"params": {"original": "unsorted"}})
    if json.loads((cluster.mount / f"{name}.json").read_text())["records"] != RECORDS:
        raise SystemExit(f"{name} has not {RECORDS} records")


def stored(cluster: Cluster) -> int:
    taken = cluster.shell("du -scB1 slave-? | tail -1", cwd=cluster.folder, check=False)
    return int(taken.stdout.split()[0])


def digest(parts: list[Path]) -> str:
    whole = xxhash.xxh3_128()
    for part in parts:
        whole.update(part.read_bytes())
    return whole.hexdigest()
