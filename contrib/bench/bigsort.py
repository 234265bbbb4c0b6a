"""TeraSort of 10 GB (it needs 35 GB of disk), and of 1 GB between network namespaces."""

from contrib.bench.harness import Report, run_parts
from contrib.bench.sort import beside_the_floor
from contrib.bench.sorters import GIGABYTE, SphereSort, show
from contrib.testbed import Testbed
from tests.support.cluster import Cluster


def main(report: Report) -> None:
    run_parts(report, [tenfold, namespaces])


def tenfold(report: Report) -> None:
    """The small sorts come first, since a process's peak of memory is that of its whole life."""
    tallies = []
    with Cluster(slaves=3) as cluster:
        for gigabytes, rounds in ((1, 3), (10, 1)):
            sphere = SphereSort(cluster, f"Sphere, {gigabytes} GB", gigabytes * GIGABYTE)
            for _ in range(rounds):
                sphere.run()
            tallies.append(sphere.tally)
    show(report, *tallies)
    small, large = tallies
    report.at_most("Time for 10 GB over that for 1 GB", large.median / small.median, 12)
    report.at_most("The largest process, likewise", large.peak / small.peak, 1)


def namespaces(report: Report) -> None:
    with Testbed(4) as bed, Cluster.apart(bed) as cluster:
        floor, sphere = beside_the_floor(report, cluster, "Sphere, a namespace for each slave")
    report.at_most("Sphere's time apart, over bare NumPy's", sphere.median / floor.median, 1.6)
