"""What snapshots and the trash cost: to take, to drop, and in daily work. Needs root.

The parts are `snapshot`, `expiry` and `mount`. For the last, ONLY=untar,rm chooses rows,
SYSTEMS=close,fsync durabilities, CASES=newer,covered cases, and ROUNDS=3 how often they run.
"""

import contextlib
import itertools
import os
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import trio

from contrib.bench.harness import (
    Report,
    check,
    chosen,
    output,
    run_parts,
    spread,
    timed,
)
from contrib.bench.subjects import Subject
from contrib.bench.trash_expiry import FILES, IN_A_FOLDER, expiry, fill
from contrib.bench.tree_inputs import Inputs
from contrib.bench.tree_work import Cost, Work
from contrib.bench.trees import DURABILITIES, NEAR_ROWS, TREE_FILES, top_folder
from sectorfs.protocol.namespace import ROOT_INO, GetSpace, SetAttr
from sectorfs.protocol.sessions import Caller
from tests.support.cluster import Cluster

FEW_FILES = 100
TRIES = 15
SNAPSHOTS = 50
SETTLE_SECONDS = 4.0  # for leases to go back, and for the last copies to be made
ROWS = ("untar", "read", "chmod", "rename", "rm")
ROUNDS = int(os.environ.get("ROUNDS", "3"))
COPIES = {"close": 1, "fsync": 6}  # of the source tree, so that a row takes a second or more
WITHOUT = "without"
# In the second, a snapshot is taken just before each row, so every change is a file's first.
CASES = {"newer": "files newer than the snapshots", "covered": "files in a snapshot"}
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
    """Each row runs on every case in turn, and each round begins with another case."""
    names = [name for name in NEAR_ROWS if name in chosen("ONLY", NEAR_ROWS, ROWS)]
    cases = [WITHOUT, *chosen("CASES", CASES)]
    costs: dict[tuple[str, str], dict[str, list[Cost]]] = defaultdict(lambda: defaultdict(list))
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(compute=False) as plain,
        Cluster(compute=False) as guarded,
    ):
        subjects = dict.fromkeys(cases, Subject.sector(guarded)) | {WITHOUT: Subject.sector(plain)}
        os.setxattr(plain.mount, TRASH_XATTR, b"0")
        make_history(plain.mount, with_snapshots=False)
        make_history(guarded.mount, with_snapshots=True)
        for durability in chosen("SYSTEMS", DURABILITIES):
            inputs = Inputs(Path(scratch, durability), TREE_FILES, COPIES[durability])
            for number in range(ROUNDS):
                tops = {
                    case: top_folder(subjects[case], durability, number * len(cases) + index)
                    for index, case in enumerate(cases)
                }
                works = {case: Work(subjects[case], tops[case], inputs) for case in cases}
                first = number % len(cases)
                for name, case in itertools.product(names, cases[first:] + cases[:first]):
                    if name != "untar" and not (tops[case] / "untarred").exists():
                        works[case].untar()
                    if case == "covered":
                        (tops[case] / ".snapshots" / name).mkdir()
                    getattr(works[case], name)()
                    costs[name, durability][case].append(works[case].cost)
    lines = []
    for (name, durability), tries in costs.items():
        without = tries.pop(WITHOUT)
        for case, guarded_tries in tries.items():
            pairs = list(zip(guarded_tries, without, strict=True))
            times = [one.seconds / other.seconds for one, other in pairs]
            cpu = [one.cpu_seconds.total() / other.cpu_seconds.total() for one, other in pairs]
            title = f"{NEAR_ROWS[name].title}, {durability}, {CASES[case]}"
            lines.append([title, spread([c.seconds for c in without]), spread(times), spread(cpu)])
            report.at_most(f"{title}: time with over without", statistics.median(times), 1.1)
    header = ["Seconds without", "Time with over without", "CPU with over without"]
    report.table([f"{SNAPSHOTS} snapshots and the trash", *header], lines)


def make_history(root: Path, *, with_snapshots: bool) -> None:
    """Replaces some files again and again, so that each snapshot of the root holds something."""
    for number in range(SNAPSHOTS):
        if number:
            shutil.rmtree(root / "history")
        fill(root / "history", FEW_FILES)
        if with_snapshots:
            (root / f".snapshots/{number}").mkdir()
