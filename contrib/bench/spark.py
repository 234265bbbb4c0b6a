"""TeraSort and shortest paths, beside PySpark and GNU sort."""

import os
import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

from contrib.bench.graph import BITS, Rmat
from contrib.bench.harness import MIB, Report, run_parts, spread, watch_usage
from contrib.bench.sorters import GIGABYTE, Children, LocalSort, SphereSort, Tally, bare_sorts, show
from contrib.bench.spark_jobs import CORES, SparkGraph, sort_lines, spark_session
from tests.support.cluster import Cluster

ROUNDS = 3
QUERIES = 8
JAVA = Children("org.apache.spark")


def main(report: Report) -> None:
    run_parts(report, [sort, graph])


def sort(report: Report) -> None:
    """The records are lines, which is the peers' best form. Only Sphere syncs its output."""
    with Cluster(slaves=3) as cluster, bare_sorts() as (floor, _), spark_session(8 * CORES) as jvm:
        sphere = SphereSort(cluster, "Sphere", GIGABYTE, ascii=True)
        source = sphere.local_copy()
        spark = LocalSort(Tally("PySpark, warm"), JAVA, partial(sort_lines, jvm))
        gnu = LocalSort(Tally("GNU sort"), Children("sort --parallel"), gnu_sort)
        LocalSort(Tally("PySpark, warming up"), JAVA, spark.sort).run(source)
        for number in range(ROUNDS):
            expected = floor.run(source)
            sphere.run("" if number else expected)
            spark.run(source, expected)
            gnu.run(source, expected)
    show(report, floor.tally, sphere.tally, spark.tally, gnu.tally)
    ours = sphere.tally.median
    report.at_least("Sorting: PySpark's time over Sphere's", spark.tally.median / ours, 2.5)
    report.at_most("Sorting: Sphere's time over bare NumPy's", ours / floor.tally.median, 1.75)


def gnu_sort(source: Path, folder: Path) -> None:
    folder.mkdir()
    command = ["sort", f"--parallel={CORES}", "-S", "4G", "-o", folder / "part-0", source]
    subprocess.run(command, env={**os.environ, "LC_ALL": "C"}, check=True)


def graph(report: Report) -> None:
    """Each system has the graph in memory, and has answered one other query, before it is timed."""
    with Cluster(slaves=3) as cluster, spark_session(CORES) as jvm:
        rmat = Rmat(cluster, BITS, QUERIES)
        with watch_usage(cluster) as usage:
            answer = rmat.ask("queries", {})
        rows = {"Sphere": (answer["seconds"], answer["load"], usage.cpu_seconds, usage.peaks)}

        edges = shutil.copytree(cluster.mount / "edges", cluster.home / "edges")
        with watch_usage(JAVA) as loading:
            started = time.perf_counter()
            loaded = SparkGraph(jvm, edges)
            load = time.perf_counter() - started
        searches = {
            "PySpark, the same algorithm": loaded.path,
            "PySpark, levels kept in the driver": loaded.path_by_lookups,
        }
        for name, search in searches.items():
            seconds, paths = [], []
            with watch_usage(JAVA) as usage:
                for pair in rmat.pairs:
                    started = time.perf_counter()
                    paths.append(search(*pair))
                    seconds.append(time.perf_counter() - started)
            rmat.check(paths[1:])
            rows[name] = seconds[1:], load, loading.cpu_seconds + usage.cpu_seconds, usage.peaks

    ours, theirs, _ = (statistics.median(row[0]) for row in rows.values())
    report.table(
        ["Search", "Seconds a query", "Times Sphere", "Load", "CPU in all", "Largest process, MiB"],
        [
            (
                name,
                spread(seconds, 3),
                f"{statistics.median(seconds) / ours:.1f}",
                f"{load:.1f}",
                f"{cpu:.1f}",
                max(peaks.values()) // MIB,
            )
            for name, (seconds, load, cpu, peaks) in rows.items()
        ],
    )
    report.at_least("A query: PySpark's time over Sphere's", theirs / ours, 40)
