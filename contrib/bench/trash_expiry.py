"""The part of the benchmark `undo` in which many files leave the trash at once."""

import contextlib
import os
import sqlite3
import stat
import time
from pathlib import Path

import trio

from contrib.bench.harness import SCALE, Report, check, output
from sectorfs.client.paths import Paths
from sectorfs.master.fs.trash.area import DEFAULT_SECONDS
from sectorfs.protocol.cluster import GetStatus
from sectorfs.protocol.namespace import ROOT_INO, SetAttr
from tests.support.cluster import Cluster

FILES = max(int(100_000 * SCALE), 200)
IN_A_FOLDER = 500


def fill(top: Path, count: int) -> None:
    top.mkdir()
    os.setxattr(top, "user.sector.durability", b"fsync")
    for first in range(0, count, IN_A_FOLDER):
        (path := top / str(first // IN_A_FOLDER)).mkdir()
        folder = os.open(path, os.O_RDONLY)
        for number in range(first, min(first + IN_A_FOLDER, count)):
            file = os.open(str(number), os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=folder)
            os.write(file, b"%d" % number)
            os.close(file)
        os.close(folder)
    output("sync", top)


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
    """The files are made due while the master is stopped, so that it meets them together."""
    with Cluster(compute=False) as cluster:
        fill(cluster.mount / "doomed", FILES)
        output("rm", "-rf", cluster.mount / "doomed")
        os.listdir(cluster.mount / ".trash")  # which waits until all the files are there
        cluster.stop(["mount"])
        cluster.stop(["master"])
        path = cluster.folder / "master/metadata.db"
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE trashed SET expires = expires - ?", [DEFAULT_SECONDS * 10**9])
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
