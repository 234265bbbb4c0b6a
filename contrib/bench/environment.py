"""How soon a job starts in an environment of 50,000 files: at first, again, and after a change."""

import os
import random
import statistics
from pathlib import Path

from contrib.bench.harness import SCALE, Report, check, cpu_by_service, output, spread, time_job
from sectorfs.base.sizes import format_size
from tests.support import metrics
from tests.support.cluster import Cluster

FILES = int(50_000 * min(SCALE, 1))
FILES_IN_FOLDER = 10
FOLDERS_IN_PACKAGE = 25
ROUNDS = 7
COMMAND = "python -c 'import mine; print(mine.VERSION)'"


def main(report: Report) -> None:
    with Cluster(slaves=1) as cluster:
        (top := cluster.mount / "env").mkdir()
        os.setxattr(top, "user.sector.durability", b"fsync")  # only to make the files sooner
        module = make_venv(top) / "mine.py"
        rows = []

        def measure(what: str, rounds: int, expected: str, **keys: object) -> float:
            before, seconds = fetched(cluster), []
            cpu_before = cpu_by_service(cluster).total()
            for _ in range(rounds):
                name = f"job-{os.urandom(4).hex()}"
                spec = {"tasks": 1, "output": name, "merge": True, "command": COMMAND, **keys}
                seconds.append(time_job(cluster, name, spec))
                check((cluster.mount / name).read_text() == expected, f"The output of {name}")
            cpu = (cpu_by_service(cluster).total() - cpu_before) / rounds
            size = format_size(fetched(cluster) - before)
            rows.append((what, spread(seconds), f"{cpu:.2f}", size))
            return statistics.median(seconds)

        module.write_text("VERSION = 1\n")
        measure("With no environment", ROUNDS, "1\n", command="python -c 'print(1)'")
        measure("The first", 1, "1\n", environment="env")
        second = measure("The second", 1, "1\n", environment="env")
        measure("Later ones", ROUNDS, "1\n", environment="env")
        module.write_text("VERSION = 2\n")
        measure("After one file has changed", 1, "2\n", environment="env")
        report.table(["A job that starts Python", "Seconds", "CPU seconds", "Fetched"], rows)
    report.at_most(f"The second job in {FILES:,} files, seconds", second, 1)


def make_venv(top: Path) -> Path:
    """Most of its files are small, as in a real one. Returns its site-packages."""
    output("/usr/bin/python3", "-m", "venv", "--without-pip", top)
    [packages] = top.glob("lib/*/site-packages")
    chance = random.Random(1)
    for number in range(FILES):
        package, folder = divmod(number // FILES_IN_FOLDER, FOLDERS_IN_PACKAGE)
        path = packages / f"package{package}" / f"folder{folder}" / f"module{number}.py"
        if not number % FILES_IN_FOLDER:
            path.parent.mkdir(parents=True)
        path.write_bytes(chance.randbytes(int(chance.lognormvariate(8, 1.3))))
    return packages


def fetched(cluster: Cluster) -> int:
    return int(metrics.value(cluster, "spe-1", "spe_read_cache_fetched_bytes_total"))
