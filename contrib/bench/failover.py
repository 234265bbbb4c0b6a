"""The loss of the master: how soon a standby takes over, and how much a restore lacks."""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import threading
import time
from collections.abc import Callable

from contrib.bench.harness import MIB, Report, run_parts, spread
from tests.support.cluster import Cluster
from tests.support.postgres import PostgresServer
from tests.support.standby import TwoMasters
from tests.support.waiting import wait_for

ROUNDS = 3
WRITING_SECONDS = 8.0


def time_takeover(cluster: TwoMasters, harm: Callable[[str], None]) -> float:
    """From the signal until a change is acknowledged, while a `cp` runs."""
    master, content = cluster.serving(), os.urandom(8 * MIB)
    copy = cluster.mount / os.urandom(4).hex()
    with subprocess.Popen(["cp", "/dev/stdin", copy], stdin=subprocess.PIPE) as cp:
        assert cp.stdin
        cp.stdin.write(content)
        start = time.perf_counter()
        harm(master)
        copy.with_suffix(".after").mkdir()
        seconds = time.perf_counter() - start
        cp.stdin.write(content)
    if cp.returncode or copy.read_bytes() != 2 * content:
        raise SystemExit("the copy failed or differs")
    if cluster.is_running(master):
        cluster.kill(master)
    cluster.up()
    return seconds


def standby(report: Report) -> None:
    with PostgresServer() as postgres, TwoMasters() as cluster:
        cluster.stop(["master"])
        url = postgres.new_database()
        cluster.sector("move-metadata", cluster.config_file("master"), url)
        cluster.add_standby(url)
        times = {
            fate: [time_takeover(cluster, harm) for _ in range(ROUNDS)]
            for fate, harm in (("killed", cluster.kill), ("frozen", cluster.freeze))
        }
    report.table(["The master is", "Takeover, s"], [[k, spread(v)] for k, v in times.items()])
    report.at_most("Slowest takeover, s", max(map(max, times.values())), 10)


def lose_the_master(cluster: Cluster) -> float:
    """Returns how long before the loss the oldest missing file was acknowledged."""
    folder = cluster.mount / os.urandom(4).hex()
    folder.mkdir()
    acknowledged: dict[str, float] = {}

    def keep_writing() -> None:
        with contextlib.suppress(OSError):
            for name in map(str, itertools.count()):
                (folder / name).write_text(name * 100)
                acknowledged[name] = time.monotonic()

    writer = threading.Thread(target=keep_writing)
    writer.start()
    time.sleep(WRITING_SECONDS + random.random())  # so that it falls anywhere between two sendings
    if not writer.is_alive():
        raise SystemExit("a write failed before the master was lost")
    lost_at = time.monotonic()
    cluster.kill("master", "security", "mount")
    writer.join()
    for service in ("master", "security"):
        shutil.rmtree(cluster.folder / service)
    cluster.sector("restore", "--dir", cluster.folder)
    cluster.configure()
    cluster.up()
    wait_for(lambda: not cluster.sector("fsck", check=False).returncode, "the slaves")
    found = {path.name: path.read_text() for path in folder.iterdir()}
    if any(text not in ("", name * 100) for name, text in found.items()):
        raise SystemExit("a restored file differs")
    missing = [when for name, when in acknowledged.items() if not found.get(name)]
    print(f"{len(acknowledged)} files were acknowledged, and {len(missing)} are missing")
    return lost_at - min([lost_at, *missing])


def restore(report: Report) -> None:
    with Cluster(compute=False) as cluster:
        gaps = [lose_the_master(cluster) for _ in range(ROUNDS)]
    report.table(["Changes that a restore lacks, s"], [[spread(gaps)]])
    report.at_most("Longest gap, s", max(gaps), 5)


def main(report: Report) -> None:
    run_parts(report, [standby, restore])
