"""The experiments of the Sphere paper and of the graph search slides, on one machine."""

import os
import statistics
import threading
from typing import Any

from contrib.bench.graph import BITS, Rmat
from contrib.bench.harness import MIB, SCALE, Report, time_job
from tests.support.cluster import Cluster

SPES = 10
SEGMENTS = 90  # whole rounds on 1, 9 and 10 SPEs
RECORDS_IN_SEGMENT = max(1, int(600 * SCALE))
RECORD = 8
CHANGES: list[tuple[str, dict[str, Any], str]] = [  # and the slides' own figure
    ("As shipped", {}, "100%"),
    ("Without in-memory objects", {"in_memory": False}, "117%"),
    ("All buckets on one node", {"place_buckets": False}, "146%"),
    ("Without the bucket combiner", {"combine": False}, "94%"),
    ("With two copies of each bucket", {"bucket_copies": 2}, "110%"),
    ("Segments of equal vertex count", {"equal_edges": False}, "118%"),
]


def main(report: Report) -> None:
    with Cluster(slaves=SPES, settings={"spe": {"slots": 1}}) as cluster:
        scaling(cluster, report)
    with Cluster(slaves=6, settings={"spe": {"slots": 1}}) as cluster:
        locality(cluster, report)
        components(cluster, report)


def scaling(cluster: Cluster, report: Report) -> None:
    """The null UDF at 1 ms a record. It sleeps, so that two cores can stand in for ten nodes."""
    (cluster.mount / "records").write_bytes(bytes(SEGMENTS * RECORDS_IN_SEGMENT * RECORD))

    def run(name: str) -> float:
        spec = {
            "udf": "udfs.null:spend_time",
            "params": {"seconds": 0.001, "sleep": True},
            "input": "records",
            "records": f"fixed:{RECORD}",
            "segment_size": RECORDS_IN_SEGMENT * RECORD,
            "output": name,
            "merge": True,
        }
        seconds = time_job(cluster, name, spec)
        if (cluster.mount / name).read_text() != f"{RECORDS_IN_SEGMENT}\n" * SEGMENTS:
            raise SystemExit(f"the job {name} did not see every record once")
        return seconds

    run("warm-up")
    ten = run("ten")
    killer = threading.Timer(ten / 4, cluster.kill, [f"spe-{SPES}"])
    killer.start()
    losing = run("losing")
    killer.join()
    nine = run("nine")
    cluster.kill(*(f"spe-{number}" for number in range(2, SPES)))
    one = run("one")

    rows = {"1": one, "9": nine, "10": ten, "10, one killed a quarter of the way": losing}
    report.table(
        ["SPEs", "Seconds", "Times as fast as one"],
        [(name, f"{seconds:.2f}", f"{one / seconds:.2f}") for name, seconds in rows.items()],
    )
    report.at_least("Speed on 10 SPEs over that on one", one / ten, 9)
    report.at_most("Time when one SPE is lost, over that on 9", losing / nine, 1.15)


def locality(cluster: Cluster, report: Report) -> None:
    """Files go in through the mount, and lie wherever the master puts them."""
    folder = cluster.mount / "spread"
    folder.mkdir()
    os.setxattr(folder, "user.sector.replication", b"1")
    for number in range(60):
        (folder / f"{number:02}").write_bytes(os.urandom(int(4_000_000 * SCALE)))
    holders = {os.getxattr(file, "user.sector.replicas") for file in folder.iterdir()}
    spec = {"command": "sleep 0.1; cksum", "input": "spread", "output": "sums"}
    (stage,) = cluster.run_job("locality", spec).status()["stages"]
    report.at_least("Slaves that hold the input", len(holders), 6)
    report.at_least("Bytes read locally, %", 100 * stage["bytes_local"] / stage["bytes_read"], 90)


def components(cluster: Cluster, report: Report) -> None:
    graph = Rmat(cluster, BITS - 3, queries=6, mixed=False)
    rows, shipped = [], 0.0
    for number, (change, tuning, slides) in enumerate(CHANGES):
        answer = graph.ask(f"change-{number}", tuning, bidirectional=False, segments=6)
        seconds = statistics.mean(answer["seconds"])
        shipped = shipped or seconds
        levels = [stage for stage in answer["status"]["stages"] if stage["name"] == "advance"]
        read, local = (sum(each[key] for each in levels) for key in ("bytes_read", "bytes_local"))
        traffic = (f"{size / MIB:.0f}" for size in (read, read - local))
        rows.append((change, f"{seconds:.3f}", f"{seconds / shipped:.0%}", slides, *traffic))
    header = ["Seconds a query", "Time", "In the slides", "MiB read", "From other nodes"]
    report.table(["One-directional search", *header], rows)
