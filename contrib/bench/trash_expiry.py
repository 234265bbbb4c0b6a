"""The part of the benchmark `undo` in which many files leave the trash at once."""

import os
import stat
import time

import trio

from contrib.bench.harness import SCALE, Report, check, output, timed
from sectorfs.client.paths import Paths
from sectorfs.protocol.cluster import GetStatus
from sectorfs.protocol.namespace import ROOT_INO, SetAttr
from tests.support.cluster import Cluster

FILES = round(100_000 * SCALE)
FILES_IN_A_FOLDER = 1000


def fill_trash(cluster: Cluster) -> float:
    """Returns the time by which all of it is due."""

    def write() -> None:
        for number in range(FILES):
            folder = top / str(number // FILES_IN_A_FOLDER)
            if not number % FILES_IN_A_FOLDER:
                folder.mkdir()
            (folder / str(number)).write_bytes(os.urandom(100))

    (top := cluster.mount / "doomed").mkdir()
    os.setxattr(top, "user.sector.durability", b"fsync")
    kept_for = round(1.5 * timed(write)) + 5  # longer than the removal takes
    os.setxattr(top, "user.sector.trash", b"%ds" % kept_for)
    output("rm", "-rf", top)
    output("ls", "-R", cluster.mount / ".trash")
    return time.time() + kept_for


async def watch_expiry(cluster: Cluster) -> tuple[int, float, list[float]]:
    """Returns how many files it saw go, in how many seconds, and how long each change took."""
    waits = []
    async with cluster.client() as client:
        change = SetAttr(Paths(client).caller, ROOT_INO, mode=stat.S_IRWXU | 0o055)
        await client.call(change)
        first = left = (await client.call(GetStatus())).trash.files
        began = time.perf_counter()
        while left:
            start = time.perf_counter()
            await client.call(change)
            middle = time.perf_counter()
            left = (await client.call(GetStatus())).trash.files
            waits += [middle - start, time.perf_counter() - middle]
            await trio.sleep(0.01)
    return first, time.perf_counter() - began, waits


def expiry(report: Report) -> None:
    """The master is stopped until all the files are due, so that it meets them together."""
    with Cluster(compute=False) as cluster:
        due = fill_trash(cluster)
        cluster.stop(["mount"])
        cluster.stop(["master"])
        time.sleep(max(0, due - time.time()))
        cluster.start(["master"])
        files, seconds, waits = trio.run(watch_expiry, cluster)
    check(files > FILES / 2, "the number of files in the trash")
    waits.sort()
    times = [f"{1000 * wait:.1f}" for wait in (waits[len(waits) // 2], waits[-1])]
    report.table(
        ["Files that expired", "Seconds", "Another client's median wait, ms", "Longest, ms"],
        [[f"{files:,}", f"{seconds:.1f}", *times]],
    )
    report.at_most(f"Longest wait while {FILES:,} files expire, s", waits[-1], 0.25)
