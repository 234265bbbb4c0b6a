"""Reading, replicating, sorting and listing between distant sites, beside iperf3. Needs root."""

import json
import os
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contrib.bench.harness import (
    MIB,
    SCALE,
    Report,
    digest_of,
    run_parts,
    time_job,
    timed,
    write_random,
)
from contrib.bench.sorters import GIGABYTE, validate
from contrib.testbed import Link, Testbed
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for
from udfs.terasort import RECORD

ROUND_TRIP_MS = 80
LIMITED_MBITS = 200
SORT_MBITS = 25
SORT_SLOTS = (1, 2)
PARTS_AT_SITE = 5
IPERF_SECONDS = 10
SLOW_START_SECONDS = 5
BESIDE_SECONDS = 30
LISTED_FILES = 2000


def main(report: Report) -> None:
    run_parts(report, [lossy, limited, terasort, listing])


def lossy(report: Report) -> None:
    size = int(1e9 * SCALE)
    with Testbed(2, Link(ROUND_TRIP_MS, loss_percent=0.1)) as bed:
        cubic, bbr = iperf(bed, "cubic"), iperf(bed, "bbr")
        rows = [("iperf3, one cubic stream", cubic), ("iperf3, one BBR stream", bbr)]
        for transport in ("auto", "parallel-tcp"):
            with two_sites(bed, transport) as cluster:
                read = far_file(cluster, size)
                rates = {"Read": mbits(size, timed(read))}
                used = transports_between_sites(cluster)
                rates["Replication"] = mbits(size, time_replication(cluster))
            rows += [(f"{work}, {transport} ({used})", rate) for work, rate in rates.items()]
            for work, rate in rates.items() if transport == "auto" else ():
                report.at_least(f"{work} over one BBR stream", rate / bbr, 2)
                report.at_least(f"{work} over one cubic stream", rate / cubic, 25)
    report.table(["1 GB at 80 ms and 0.1% loss", "Mbit/s"], [(n, f"{r:,.0f}") for n, r in rows])


def limited(report: Report) -> None:
    size = int(1e9 * SCALE)
    rows = []
    with Testbed(2, Link(ROUND_TRIP_MS, mbits=LIMITED_MBITS)) as bed:
        cubic = iperf(bed, "cubic")
        for transport in ("auto", "parallel-tcp"):
            with two_sites(bed, transport) as cluster, ThreadPoolExecutor() as threads:
                read = far_file(cluster, size)
                seconds, slowest_call = time_with_lookups(cluster, read)
                used = transports_between_sites(cluster)
                again = threads.submit(read)
                time.sleep(3)
                beside = iperf(bed, "cubic", seconds=max(1, int(BESIDE_SECONDS * SCALE)))
                overlapped = not again.done()
                again.result()
            rate = mbits(size, seconds)
            rows.append(
                (f"{transport} ({used})", *(f"{n:.0f}" for n in (rate, slowest_call, beside)))
            )
            if transport == "auto":
                report.at_least("Percent of a limited link filled", 100 * rate / LIMITED_MBITS, 85)
                report.at_most(
                    "A lookup meanwhile, in round trips", slowest_call / ROUND_TRIP_MS, 3
                )
                share = overlapped * beside / cubic
                report.at_least("A cubic flow beside it, over its rate alone", share, 0.2)
    header = ["200 Mbit/s at 80 ms", "Read, Mbit/s", "Lookup, ms (95th centile)", "Cubic beside it"]
    report.table(header, [*rows, ("No Sector traffic", "", "", f"{cubic:.0f}")])


def terasort(report: Report) -> None:
    rows = []
    for slots in SORT_SLOTS:
        (near, _), (far, crossed) = (time_sort(slots, delay) for delay in (0, ROUND_TRIP_MS))
        rows.append((slots, f"{near:.1f}", f"{far:.1f}", f"{crossed / MIB:.0f}"))
        report.at_most(f"TeraSort at 80 ms over no delay, slots = {slots}", far / near, 1.2)
    title = f"TeraSort of 1 GB, four sites, {SORT_MBITS} Mbit/s links: SPEs a site"
    report.table([title, "No delay, s", f"{ROUND_TRIP_MS} ms, s", "MiB between sites"], rows)


def time_sort(slots: int, delay: int) -> tuple[float, int]:
    """Seconds, and the bytes that crossed between sites."""
    with (
        Testbed(4, Link(delay, mbits=SORT_MBITS, emulated=True)) as bed,
        Cluster(slaves=4, testbed=bed, settings={"spe": {"slots": slots}}) as cluster,
    ):
        # Not by teragen, whose parts fall unevenly: the site with the most would set the time.
        (cluster.mount / "unsorted").mkdir()
        os.setxattr(cluster.mount / "unsorted", "user.sector.replication", b"1")
        records = GIGABYTE // (len(bed.sites) * PARTS_AT_SITE)
        for site in bed.sites:
            folder = cluster.add_mount(site=site) / "unsorted"
            for part in range(PARTS_AT_SITE):
                (path := folder / f"{site}-{part}").write_bytes(os.urandom(records * RECORD))
                if holders(path) != [f"slave-{site}"]:
                    raise SystemExit(f"a part from site {site} is held by {holders(path)}")
        before = bytes_between_sites(bed)
        spec = {"app": "terasort", "input": "unsorted", "output": "sorted", "replication": 1}
        seconds = time_job(cluster, "sorted", spec)
        crossed = bytes_between_sites(bed) - before
        validate(cluster, "sorted", "unsorted", records * len(bed.sites) * PARTS_AT_SITE)
    return seconds, crossed


def listing(report: Report) -> None:
    with Testbed(2, Link(ROUND_TRIP_MS)) as bed, two_sites(bed, "auto", master_at=1) as cluster:
        (cluster.mount / "many").mkdir()
        for number in range(LISTED_FILES):
            (cluster.mount / "many" / f"file-{number}").touch()
        times = []
        for _ in range(3):
            folder = cluster.add_mount(site=2) / "many"
            start = time.perf_counter()
            listed = cluster.run("ls", "-l", folder).stdout
            times.append(time.perf_counter() - start)
            if listed.count("file-") != LISTED_FILES:
                raise SystemExit("the listing is incomplete")
    report.at_most("Cold ls -l of 2,000 files at 80 ms, seconds", statistics.median(times), 1)


def two_sites(bed: Testbed, transport: str, master_at: int = 2) -> Cluster:
    """The mount and slave-1 are at site 1, and slave-2 at site 2."""
    settings = {"master": {"wan_transport": transport}}
    placed = {"master": master_at}
    return Cluster(slaves=2, compute=False, testbed=bed, settings=settings, placed=placed)


def far_file(cluster: Cluster, size: int) -> Callable[[], None]:
    """Stores a file at site 2 alone. What it returns reads and checks it from site 1, cold."""
    there = cluster.add_mount(site=2) / "far"
    there.touch()
    os.setxattr(there, "user.sector.replication", b"1")
    expected = write_random(there, size)
    if holders(there) != ["slave-2"]:
        raise SystemExit(f"the file is held by {holders(there)}")

    def read() -> None:
        with (cluster.mount / "far").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if digest_of([cluster.mount / "far"]) != expected:
            raise SystemExit("the file read back wrong")

    return read


def holders(file: Path) -> list[str]:
    lines = os.getxattr(file, "user.sector.replicas").decode().splitlines()
    return sorted(line.split()[0] for line in lines if line.endswith(" 100%"))


def time_replication(cluster: Cluster) -> float:
    file = cluster.mount / "far"
    start = time.perf_counter()
    os.setxattr(file, "user.sector.replication", b"2")
    wait_for(lambda: len(holders(file)) == 2, "the second copy", 900)
    seconds = time.perf_counter() - start
    if digest_of([cluster.mount / ".replicas/far/slave-1"]) != digest_of([file]):
        raise SystemExit("the new copy differs")
    return seconds


def time_with_lookups(cluster: Cluster, work: Callable[[], None]) -> tuple[float, float]:
    """The work's seconds, and the 95th centile, in ms, of calls to the master meanwhile."""
    finished = threading.Event()
    calls: list[float] = []

    def look_up() -> None:
        while not finished.wait(0.1):
            calls.append(timed((cluster.mount / f"absent-{len(calls)}").exists))

    looking = threading.Thread(target=look_up)
    looking.start()
    try:
        seconds = timed(work)
    finally:
        finished.set()
        looking.join()
    return seconds, 1000 * statistics.quantiles(calls, n=20)[-1]


def transports_between_sites(cluster: Cluster) -> str:
    links = json.loads(cluster.sector("status", "--json").stdout)["links"]
    return ", ".join(sorted({link["transport"] for link in links if link["far"]}))


def bytes_between_sites(bed: Testbed) -> int:
    return sum(bed.bytes_sent(a, b) for a in bed.sites for b in bed.sites if a != b)


def iperf(bed: Testbed, congestion: str, seconds: int = IPERF_SECONDS) -> float:
    """Mbit/s of one stream from site 2 to site 1, once its slow start is over."""
    serve = [*bed.prefix(1), "iperf3", "--server", "--one-off", "--forceflush"]
    send = [*bed.prefix(2), "iperf3", "--json", "--client", bed.address(1), "-C", congestion]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "listening" in line)
            timing = ["--omit", str(SLOW_START_SECONDS), "--time", str(seconds)]
            done = subprocess.run([*send, *timing], capture_output=True, check=True)
        finally:
            server.kill()
    return json.loads(done.stdout)["end"]["sum_received"]["bits_per_second"] / 1e6


def mbits(size: int, seconds: float) -> float:
    return size * 8 / 1e6 / seconds
