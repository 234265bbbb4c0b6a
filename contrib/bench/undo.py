"""What snapshots and the trash cost: to take, to drop, and in daily work. Needs root.

The parts are `snapshot`, `expiry` and `mount`. ONLY=untar,rm chooses the mount's rows, and ROUNDS=3
repeats them.
"""

import contextlib
import os
import sqlite3
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import trio

from contrib.bench.harness import SCALE, Report, check, chosen, output, run_parts, spread, timed
from contrib.bench.subjects import Subject
from contrib.bench.trash_expiry import expiry
from contrib.bench.tree_inputs import Inputs
from contrib.bench.tree_work import Cost, Work
from contrib.bench.trees import DURABILITIES, NEAR_ROWS, ROUNDS, TREE_FILES, top_folder
from sectorfs.protocol.namespace import ROOT_INO, GetSpace, SetAttr
from sectorfs.protocol.sessions import Caller
from tests.support.cluster import Cluster

FILES = max(int(100_000 * SCALE), 200)
FEW_FILES = 100
IN_A_FOLDER = 500
TRIES = 15
SNAPSHOTS = 50
SETTLE_SECONDS = 4.0  # for leases to go back, and for the last copies to be made
ROWS = ("untar", "read", "chmod", "rename", "rm")
TRASH_XATTR = "user.sector.trash"


def main(report: Report) -> None:
    run_parts(report, [snapshot, expiry, mount])


def snapshot(report: Report) -> None:
    with Cluster(compute=False) as cluster:
        os.setxattr(cluster.mount, TRASH_XATTR, b"0")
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


def fill(top: Path, count: int) -> None:
    top.mkdir()
    os.setxattr(top, "user.sector.durability", b"fsync")
    for number in range(count):
        folder = top / str(number // IN_A_FOLDER)
        if not number % IN_A_FOLDER:
            folder.mkdir()
        (folder / str(number)).write_bytes(b"%d" % number)
    output("sync", top)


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


def mount(report: Report) -> None:
    """A snapshot is taken just before each row, so every change that it makes is a first one."""
    names = [name for name in NEAR_ROWS if name in chosen("ONLY", NEAR_ROWS, ROWS)]
    costs: dict[tuple[str, str], dict[bool, list[Cost]]] = defaultdict(lambda: defaultdict(list))
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(compute=False) as plain,
        Cluster(compute=False) as guarded,
    ):
        inputs = Inputs(Path(scratch), TREE_FILES)
        subjects = {False: Subject.sector(plain), True: Subject.sector(guarded)}
        os.setxattr(plain.mount, TRASH_XATTR, b"0")
        for number in range(SNAPSHOTS):
            (guarded.mount / f".snapshots/{number}").mkdir()
        for number in range(ROUNDS):
            for durability in chosen("SYSTEMS", DURABILITIES):
                works = {
                    is_guarded: Work(subject, top_folder(subject, durability, number), inputs)
                    for is_guarded, subject in subjects.items()
                }
                for name in names:
                    (guarded.mount / f".snapshots/{name}-{durability}-{number}").mkdir()
                    for is_guarded, work in works.items():
                        getattr(work, name)()
                        costs[name, durability][is_guarded].append(work.cost)
    lines = []
    for (name, durability), tries in costs.items():
        title = f"{NEAR_ROWS[name].title}, {durability}"
        seconds = [statistics.median(cost.seconds for cost in tries[each]) for each in subjects]
        cpu = [statistics.median(c.cpu_seconds.total() for c in tries[each]) for each in subjects]
        lines.append([title, *(f"{figure:.2f}" for figure in seconds + cpu)])
        report.at_most(f"{title}: time with over without", seconds[1] / seconds[0], 1.1)
    header = ["Seconds without", "With", "CPU seconds without", "With"]
    report.table([f"{SNAPSHOTS} snapshots and the trash", *header], lines)
