"""How fast usage is read, and what quotas cost the mount.

The parts are `reading` and `mount`. ROUNDS=5 repeats the mount's rows more often.
"""

import functools
import os
import stat
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from contrib.bench.harness import (
    MIB,
    SCALE,
    Report,
    check,
    cpu_by_service,
    output,
    run_parts,
    spread,
    timed,
    write_random,
)
from contrib.bench.metadata import database_of
from contrib.bench.tree_work import create_files
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import ROOT_INO
from tests.support.cluster import Cluster

PER_FOLDER = 1000
FOLDERS = max(int(1000 * SCALE), 2)
READS = 2000
ROUNDS = int(os.environ.get("ROUNDS", "5"))
FILES = {"close": max(int(300 * SCALE), 16), "fsync": max(int(1500 * SCALE), 16)}
LARGE_FILE = max(int(128 * SCALE), 8) * MIB
USAGE = "user.sector.usage"


def main(report: Report) -> None:
    run_parts(report, [reading, mount])


def reading(report: Report) -> None:
    """The files are empty, and are written straight into the stopped master's database."""
    with Cluster(slaves=2, compute=False) as cluster:
        cluster.stop()
        fill(database_of(cluster))
        cluster.up()
        counts = {cluster.mount / "one": 1, cluster.mount / "many": FOLDERS * (PER_FOLDER + 1)}
        times: dict[Path, list[float]] = defaultdict(list)
        for folder in [*counts] * READS:
            times[folder].append(timed(functools.partial(read_usage, folder, counts[folder])))
        cluster.check_at_end = False  # fsck would take longer than all the rest
    each = {folder: [1e6 * seconds for seconds in times[folder]] for folder in counts}
    rows = [(f"{count:,}", spread(each[folder], 0)) for folder, count in counts.items()]
    report.table(["Files below the folder", "Microseconds to read its usage"], rows)
    one, many = map(statistics.median, times.values())
    report.at_most("Time to read usage, many files over one", many / one, 1.1)


def read_usage(folder: Path, files: int) -> None:
    check(os.getxattr(folder, USAGE) == b"0 %d" % files, "the usage")


def fill(database: Path) -> None:
    def add(parent: int, name: bytes, mode: int) -> int:
        ino = tree.make(mode | 0o755, os.geteuid(), os.getegid(), parent).ino
        tree.add_entry(parent, name, ino)
        if mode == stat.S_IFDIR:
            tree.update(parent, nlink=tree.get(parent).nlink + 1)
        return ino

    with closing(Sqlite(database)) as opened:
        tree = Tree(store := Store(opened))
        add(add(ROOT_INO, b"one", stat.S_IFDIR), b"file", stat.S_IFREG)
        many = add(ROOT_INO, b"many", stat.S_IFDIR)
        for number in range(FOLDERS):
            with store.transaction():
                folder = add(many, b"%d" % number, stat.S_IFDIR)
                for name in range(PER_FOLDER):
                    add(folder, b"%d" % name, stat.S_IFREG)
            if not number % 20:
                store.commit()
        store.commit()


def mount(report: Report) -> None:
    """Two clusters take turns. One has quotas of bytes and files on two folders and the user."""
    seconds: dict[str, dict[Cluster, list[float]]] = defaultdict(lambda: defaultdict(list))
    cpu: dict[str, dict[Cluster, float]] = defaultdict(lambda: defaultdict(float))
    with Cluster(slaves=2, compute=False) as plain, Cluster(slaves=2, compute=False) as limited:
        for cluster in (plain, limited):
            for durability in FILES:
                (top := cluster.mount / "projects" / durability).mkdir(parents=True)
                os.setxattr(top, "user.sector.durability", durability.encode())
        for folder in (limited.mount / "projects", *(limited.mount / "projects").iterdir()):
            os.setxattr(folder, "user.sector.quota", b"10T")
            os.setxattr(folder, "user.sector.file_quota", b"10M")
        limited.sector("user", "set", str(os.geteuid()), "--quota", "10T", "--file-quota", "10M")
        for number in range(ROUNDS):
            order = (plain, limited) if number % 2 else (limited, plain)
            for durability in FILES:
                works = {cluster: rows_in(cluster, durability, number) for cluster in order}
                for title in works[plain]:
                    for cluster in order:
                        before = cpu_by_service(cluster).total()
                        seconds[title][cluster].append(timed(works[cluster][title]))
                        cpu[title][cluster] += cpu_by_service(cluster).total() - before
                        time.sleep(0.1)  # for the work that follows a call
    lines, totals = [], {plain: 0.0, limited: 0.0}
    for title, tries in seconds.items():
        times = [spread(tries[cluster], 3) for cluster in totals]
        lines.append([title, *times, *(f"{cpu[title][c] / ROUNDS:.2f}" for c in totals)])
        for cluster in totals:
            totals[cluster] += statistics.median(tries[cluster])
    report.table(["", "Seconds without quotas", "With", "CPU seconds without", "With"], lines)
    report.at_most("Time of all rows, with over without", totals[limited] / totals[plain], 1.05)


def rows_in(cluster: Cluster, durability: str, number: int) -> dict[str, Callable[[], object]]:
    def create() -> None:
        folder.mkdir()
        create_files(folder, range(FILES[durability]))
        output("sync", folder)

    def remove() -> None:
        output("rm", "-r", folder)
        output("sync", folder.parent)

    folder = cluster.mount / "projects" / durability / str(number)
    return {
        f"Creating {FILES[durability]:,} files, {durability}": create,
        f"Writing {LARGE_FILE // MIB} MiB, {durability}": lambda: write_random(
            folder / "large", LARGE_FILE
        ),
        f"Removing them, {durability}": remove,
    }
