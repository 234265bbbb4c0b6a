"""TeraSort of 1 GB on three slaves with one copy, beside a bare two-process NumPy sort."""

from contrib.bench.harness import MIB, Report
from contrib.bench.sorters import GIGABYTE, SphereSort, Tally, bare_sorts, show
from tests.support.cluster import Cluster

ROUNDS = 5


def main(report: Report) -> None:
    with Cluster(slaves=3) as cluster:
        floor, sphere = beside_the_floor(report, cluster, "Sphere, output synced")
    report.at_most("Sphere's time over bare NumPy's", sphere.median / floor.median, 1.75)
    report.at_most("The largest process, MiB", sphere.peak / MIB, 1024)


def beside_the_floor(report: Report, cluster: Cluster, name: str) -> tuple[Tally, Tally]:
    sphere = SphereSort(cluster, name, GIGABYTE)
    source = sphere.local_copy()
    with bare_sorts() as (floor, synced):
        for number in range(ROUNDS):
            expected = synced.run(source, floor.run(source))
            sphere.run("" if number else expected)
    show(report, floor.tally, synced.tally, sphere.tally)
    return floor.tally, sphere.tally
