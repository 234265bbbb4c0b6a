"""What snapshots and the trash cost: to take, to drop, and in daily work. Needs root.

The parts are `snapshot`, `expiry`, `removal`, `trees`, `files` and `namespaces`. ROUNDS=5 says how
often the rows of the last four run. For `trees`, ONLY=untar,rm chooses rows, SYSTEMS=close,fsync
durabilities, and CASES=newer,covered cases.
"""

import contextlib
import sqlite3
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import trio

from contrib.bench.harness import Report, check, output, run_parts, spread, timed
from contrib.bench.trash_expiry import FILES, IN_A_FOLDER, expiry, fill
from contrib.bench.undo_mount import files, namespaces, removal, trees
from sectorfs.protocol.namespace import ROOT_INO, GetSpace, SetAttr
from sectorfs.protocol.sessions import Caller
from tests.support.cluster import Cluster
from tests.support.trash import turn_trash_off

FEW_FILES = 100
TRIES = 15
SETTLE_SECONDS = 4.0  # for leases to go back, and for the last copies to be made


def main(report: Report) -> None:
    run_parts(report, [snapshot, expiry, removal, trees, files, namespaces])


def snapshot(report: Report) -> None:
    with Cluster(compute=False) as cluster:
        turn_trash_off(cluster.mount)
        small, large = cluster.mount / "small", cluster.mount / "large"
        fill(small, FEW_FILES)
        fill(large, FILES)
        time.sleep(SETTLE_SECONDS)
        before = database_bytes(cluster)
        (large / ".snapshots/kept").mkdir()
        growth = 100 * (database_bytes(cluster) / before - 1)
        taking = defaultdict(list)
        for top in [small, large] * TRIES:
            taking[top].append(1000 * timed((top / ".snapshots/trial").mkdir))
            (top / ".snapshots/trial").rmdir()

        output("rm", "-r", *large.iterdir())
        time.sleep(SETTLE_SECONDS)
        last = FILES - 1
        kept = large / f".snapshots/kept/{last // IN_A_FOLDER}/{last}"
        check(kept.read_bytes() == b"%d" % last, "the snapshot")
        left = 2 * FEW_FILES
        seconds, stall = trio.run(watch_erasure, cluster, (large / ".snapshots/kept").rmdir, left)

    rows = [
        (f"Taking one of {FEW_FILES} files, ms", spread(taking[small])),
        (f"Taking one of {FILES:,} files, ms", spread(taking[large])),
        (f"Dropping one that alone holds {FILES:,} files, seconds to the end", f"{seconds:.1f}"),
    ]
    report.table(["Snapshots", ""], rows)
    ratio = statistics.median(taking[large]) / statistics.median(taking[small])
    report.at_most("Time to take a snapshot, large over small", ratio, 2)
    report.at_most("Growth of the database by a snapshot, percent", growth, 1)
    report.at_most("Another client's longest wait during a drop, seconds", stall, 0.25)


def database_bytes(cluster: Cluster) -> int:
    sql = """SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    with contextlib.closing(sqlite3.connect(cluster.folder / "master/metadata.db")) as database:
        return int(database.execute(sql).fetchone()[0])


async def watch_erasure(
    cluster: Cluster, start: Callable[[], object], inodes_left: int
) -> tuple[float, float]:
    """The seconds until no more inodes than that are left, and the longest that another client
    waited meanwhile for a change to be committed."""
    async with cluster.client() as client, trio.open_nursery() as nursery:
        touch = SetAttr(Caller(0, 0), ROOT_INO, times_are_now=True)
        await client.call(touch)
        began, longest = time.perf_counter(), 0.0
        nursery.start_soon(trio.to_thread.run_sync, start)
        while True:
            asked = time.perf_counter()
            await client.call(touch)
            answered = time.perf_counter()
            inodes = (await client.call(GetSpace())).inodes
            longest = max(longest, answered - asked, time.perf_counter() - answered)
            if inodes <= inodes_left:
                break
            await trio.sleep(0.01)
    return time.perf_counter() - began, longest
