"""Sorts that take turns on the same records. Every result is checked."""

import contextlib
import json
import multiprocessing
import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from contrib.bench import bare_sort
from contrib.bench.harness import (
    MIB,
    SCALE,
    HasProcesses,
    Report,
    digest_of,
    spread,
    time_job,
    timed,
    watch_usage,
)
from tests.support.cluster import Cluster
from tests.support.trash import empty_trash
from tests.support.waiting import wait_for

GIGABYTE = int(10_000_000 * min(SCALE, 1))  # in records


@dataclass
class Children:
    """The benchmark's own child processes that run a certain program."""

    program: str

    def processes(self) -> Iterator[tuple[str, psutil.Process]]:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if self.program in " ".join(child.cmdline()):
                    yield self.program, child


@dataclass
class Tally:
    name: str
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def measure(self, system: HasProcesses, work: Callable[[], float]) -> None:
        os.sync()
        with watch_usage(system) as usage:
            self.seconds.append(work())
        self.cpu_seconds.append(usage.cpu_seconds)
        self.peak = max([self.peak, *usage.peaks.values()])


def show(report: Report, *tallies: Tally) -> None:
    rows = [
        (
            each.name,
            spread(each.seconds),
            f"{each.median / tallies[0].median:.2f}",
            f"{statistics.median(each.cpu_seconds):.1f}",
            each.peak // MIB,
        )
        for each in tallies
    ]
    report.table(
        ["Sort", "Seconds", "Times the first", "CPU seconds", "Largest process, MiB"], rows
    )


def generate(cluster: Cluster, name: str, records: int, *, ascii: bool = False) -> None:
    params = {"records": records, "ascii": ascii}
    spec = {"app": "teragen", "output": name, "replication": 1, "params": params}
    cluster.run_job(name, spec, seconds=900)


def validate(cluster: Cluster, name: str, original: str, records: int) -> None:
    spec = {"app": "teravalidate", "input": name, "output": f"{name}.json"}
    cluster.run_job(f"validate-{name}", spec | {"params": {"original": original}}, seconds=900)
    if json.loads((cluster.mount / f"{name}.json").read_text())["records"] != records:
        raise SystemExit(f"{name} has not {records} records")


class SphereSort:
    """Generates its input, with one copy of it as of the output."""

    def __init__(self, cluster: Cluster, name: str, records: int, *, ascii: bool = False) -> None:
        self.tally = Tally(name)
        self._cluster = cluster
        self._records = records
        self._input = f"unsorted-{records}"
        generate(cluster, self._input, records, ascii=ascii)

    def local_copy(self) -> Path:
        self._cluster.shell(f"cat {self._input}/* > {self._cluster.home}/unsorted")
        return self._cluster.home / "unsorted"

    def run(self, expected: str = "") -> None:
        """`expected` is the digest of another sort's output."""
        cluster, name = self._cluster, f"sorted-{self._records}-{len(self.tally.seconds)}"
        before = self._stored()
        spec = {"app": "terasort", "input": self._input, "output": name, "replication": 1}
        self.tally.measure(cluster, partial(time_job, cluster, name, spec))

        validate(cluster, name, self._input, self._records)
        if expected and digest_of(sorted((cluster.mount / name).iterdir())) != expected:
            raise SystemExit("Sphere's output differs from that of the bare sort")
        shutil.rmtree(cluster.mount / name)
        empty_trash(cluster.mount)
        wait_for(lambda: self._stored() < before + 64 * MIB, "the slaves to free the space")

    def _stored(self) -> int:
        taken = self._cluster.shell("du -scB1 slave-?", cwd=self._cluster.folder, check=False)
        return int(taken.stdout.split()[-2])


@dataclass
class LocalSort:
    """`sort` takes a file, and leaves files named part-… in a folder that it makes."""

    tally: Tally
    system: Children
    sort: Callable[[Path, Path], object]

    def run(self, source: Path, expected: str = "") -> str:
        folder = source.with_name("sorted")
        self.tally.measure(self.system, lambda: timed(partial(self.sort, source, folder)))
        digest = digest_of(sorted(folder.glob("part-*")))
        shutil.rmtree(folder)
        if expected and digest != expected:
            raise SystemExit(f"{self.tally.name}: its output differs from that of the bare sort")
        return digest


@contextlib.contextmanager
def bare_sorts() -> Iterator[tuple[LocalSort, LocalSort]]:
    """The floor, and the same with its output on disk, as Sphere's is."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(bare_sort.warm_up, range(2)))
        workers, sort = Children("spawn_main"), partial(bare_sort.sort_file, pool)
        yield (
            LocalSort(Tally("Bare NumPy"), workers, partial(sort, sync=False)),
            LocalSort(Tally("Bare NumPy, output synced"), workers, partial(sort, sync=True)),
        )
