"""The master with a million files, against the same with a tenth of them.

The files are written straight into the stopped services' stores, each with an extent of its own on
two slaves. The two clusters then take turns at the same operations through the client library.
"""

import os
import random
import stat
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import psutil
import trio

from contrib.bench.harness import MIB, SCALE, Report, spread, timed, watch_usage
from sectorfs.client.paths import Paths
from sectorfs.master.meta.maps import FileMaps, Slice
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import Catalog, Cohort, Extent, ReplicaPolicy
from sectorfs.protocol.blocks import checksum_of, sum_blocks
from sectorfs.protocol.namespace import ROOT_INO, ListFolder, Remove, Rename
from sectorfs.slave.volume import store as slave
from sectorfs.slave.volume.label import LABEL_FILES, Label
from sectorfs.slave.volume.records import CatalogEntry
from tests.support.cluster import Cluster

PER_FOLDER = 1000
CONTENT = b"x" * 100
ROUNDS = 7
TRIES = 150  # of each operation in a round


def database_of(cluster: Cluster) -> Path:
    return cluster.folder / "master" / "metadata.db"


def fill(cluster: Cluster, folders: int) -> None:
    content, size = memoryview(CONTENT), len(CONTENT)
    checksum = checksum_of(sum_blocks(content))
    owner = os.geteuid(), os.getegid()
    with ExitStack() as stack:
        store = Store(stack.enter_context(closing(Sqlite(database_of(cluster)))))
        tree, catalog, maps = Tree(store), Catalog(store), FileMaps(store)
        cohort = Cohort(tuple(store.column("SELECT id FROM slaves ORDER BY id")), ReplicaPolicy())
        disks = []
        for data in cluster.folder.glob("slave-*"):
            label = msgspec.json.decode((data / LABEL_FILES[0]).read_bytes(), type=Label)
            disks.append(slave.ExtentStore(data, label.salt))
            stack.callback(disks[-1].index.close)
        for number in range(folders):
            grant = os.urandom(8)
            ids = [grant + os.urandom(8) for _ in range(PER_FOLDER)]
            with store.transaction():
                folder = tree.make(stat.S_IFDIR | 0o755, *owner, ROOT_INO).ino
                tree.add_entry(ROOT_INO, b"folder-%d" % number, folder)
                tree.update(ROOT_INO, nlink=tree.get(ROOT_INO).nlink + 1)
                for name, id in enumerate(ids):
                    file = tree.make(
                        stat.S_IFREG | 0o644, *owner, folder, size=size, allocated=size
                    )
                    tree.add_entry(folder, b"file-%d" % name, file.ino)
                    maps.overlay(file.ino, 0, [], [Slice(0, size, id, 0)])
                    catalog.add(Extent(id, size, checksum, True, cohort))
            store.commit()
            for disk in disks:
                disk.keep_copies([(CatalogEntry(id, size, checksum), content) for id in ids])
                disk.index.commit()


def start_cold(cluster: Cluster) -> float:
    with database_of(cluster).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return timed(lambda: cluster.start(["master"]))


def wait_until_calm(cluster: Cluster) -> None:
    """A master that has started compares its tables with the slaves, and backs them up."""
    master, calm = psutil.Process(cluster.pid("master")), 0
    while calm < 3:
        calm = calm + 1 if master.cpu_percent(interval=1) < 3 else 0


async def operate(cluster: Cluster, folders: int, seconds: dict[str, list[float]]) -> None:
    async def clock(what: str, work: Awaitable[object]) -> None:
        start = time.perf_counter()
        await work
        spent[what] += time.perf_counter() - start

    spent = defaultdict[str, float](float)
    async with cluster.client() as client:
        paths = Paths(client)
        caller = paths.caller
        for _ in range(TRIES):
            where = f"folder-{random.randrange(folders)}"
            path = f"{where}/file-{random.randrange(PER_FOLDER)}"
            await clock("stat by path", paths.stat(path))
            ino, folder = (await paths.stat(path)).ino, (await paths.stat(where)).ino
            await clock("open, read and close", paths.read(ino))
            await clock("list 1,000 files", client.call(ListFolder(caller, folder)))
            await clock("make a small file", paths.write(folder, b"new", CONTENT))
            await clock("rename", client.call(Rename(caller, folder, b"new", folder, b"moved")))
            await clock("remove", client.call(Remove(caller, folder, b"moved")))
        assert await paths.read(ino) == CONTENT
    for what, total in spent.items():
        seconds[what].append(1000 * total / TRIES)


def main(report: Report) -> None:
    sizes = [max(1, round(folders * SCALE)) for folders in (100, 1000)]
    times = [defaultdict[str, list[float]](list) for _ in sizes]
    with ExitStack() as stack:
        clusters, starts, usages = [], [], []
        for folders in sizes:
            cluster = stack.enter_context(Cluster(compute=False, mounted=False, slaves=2))
            cluster.stop()
            fill(cluster, folders)
            cluster.start(["security"])
            starts.append(start_cold(cluster))
            cluster.up()
            wait_until_calm(cluster)
            clusters.append(cluster)
        for _ in range(ROUNDS):
            for case in zip(clusters, sizes, times, strict=True):
                trio.run(operate, *case)
        for cluster in clusters:
            with watch_usage(cluster) as usage:
                usages.append(usage)
        peaks = [usage.peaks["master"] / MIB for usage in usages]
        stored = [database_of(cluster).stat().st_size / MIB for cluster in clusters]

    report.table(
        ["", *(f"{folders * PER_FOLDER:,} files" for folders in sizes)],
        [
            ["cold start, s", *(f"{start:.2f}" for start in starts)],
            ["peak memory, MiB", *(f"{peak:.0f}" for peak in peaks)],
            ["database, MiB", *(f"{size:.0f}" for size in stored)],
            *([f"{what}, ms", *(spread(case[what]) for case in times)] for what in times[0]),
        ],
    )
    report.at_most("Seconds to start", starts[1], 10)
    report.at_most("Master's peak memory, MiB", peaks[1], 1024)
    for what in times[0]:
        few, many = (statistics.median(case[what]) for case in times)
        report.at_most(f"Slowdown: {what}", many / few, 1.5)
