"""What a rerun with `reuse` costs, how soon a standing job follows, and what idle ones cost."""

import gzip
import random
import statistics
import time
from collections.abc import Callable

from contrib.bench.harness import (
    SCALE,
    Report,
    check,
    chosen,
    cpu_by_service,
    run_parts,
    spread,
    time_job,
)
from tests.support.cluster import Cluster

INPUTS = int(1000 * min(SCALE, 1))
STANDING = int(100 * min(SCALE, 1))
IDLE_SECONDS = 20 * min(SCALE, 1)
ROUNDS = 9
SETTLE_SECONDS = 2  # for the clearing up after a job, which counts towards its cost

# The ten busiest paths of a web server's log, by the bytes that were sent.
SUMMARY = """python -c '
import collections, gzip, json, sys
sent = collections.Counter()
for line in gzip.open(sys.stdin.buffer):
    request = json.loads(line)
    sent[request["path"]] += request["bytes"]
print(sent.most_common(10))'"""
LOG_LINES = 20_000


def main(report: Report) -> None:
    run_parts(report, [rerun, follow, idle])


def rerun(report: Report) -> None:
    chance = random.Random(1)
    line = '{"time": %d, "path": "/page/%d", "status": 200, "bytes": %d}\n'
    lines = (
        line % (n, chance.paretovariate(1), 100 * chance.randrange(50)) for n in range(LOG_LINES)
    )
    segments = {
        "log": (gzip.compress("".join(lines).encode()), SUMMARY),
        "trivial": (b"one line\n", "wc -l"),
    }
    rows = []
    with Cluster(slaves=1) as cluster:
        for name in chosen("ONLY", segments):
            content, command = segments[name]
            (folder := cluster.mount / name).mkdir()
            for number in range(INPUTS):
                (folder / f"day-{number:04}").write_bytes(content)
            spec = {"input": name, "output": f"{name}-out", "command": command, "reuse": True}
            first = cost(cluster, lambda: time_job(cluster, name, spec))  # noqa: B023
            (folder / "a-day-that-sorts-first").write_bytes(content)
            second = cost(cluster, lambda: time_job(cluster, name, spec))  # noqa: B023
            parts = [path.read_bytes() for path in (cluster.mount / f"{name}-out").iterdir()]
            check(len(parts) == INPUTS + 1 and len(set(parts)) == 1, f"The output of {name}")
            rows.append((name, *(f"{each:.2f}" for each in (*first, *second))))
            if name == "log":
                report.at_least("The first run's CPU, over the rerun's", first[0] / second[0], 20)
    header = ["Segment", "First run, CPU s", "Seconds", "With one more, CPU s", "Seconds"]
    report.table(header, rows)


def cost(cluster: Cluster, job: Callable[[], float]) -> tuple[float, float]:
    """The CPU seconds of all the cluster's processes and their programs, and the job's seconds."""
    time.sleep(SETTLE_SECONDS)
    before = cpu_by_service(cluster).total()
    seconds = job()
    time.sleep(SETTLE_SECONDS)
    return cpu_by_service(cluster).total() - before, seconds


def follow(report: Report) -> None:
    with Cluster() as cluster:
        (folder := cluster.mount / "logs").mkdir()
        for number in range(STANDING):
            (folder / f"old-{number}").write_text("old\n")
        spec = {"input": "logs", "output": "all", "command": "cat", "merge": True, "watch": True}
        time_job(cluster, "follow", spec)
        delays = []
        for number in range(ROUNDS):
            time.sleep(1)
            (folder / f"recent-{number}").write_text(last := f"round {number}\n")
            closed = time.perf_counter()
            while not (cluster.mount / "all").read_text().endswith(last):
                time.sleep(0.01)
            delays.append(time.perf_counter() - closed)
    report.table(["Inputs", "Seconds from the close to the output"], [(STANDING, spread(delays))])
    report.at_most("A standing job's slowest round, seconds", max(delays), 2)


def idle(report: Report) -> None:
    def load() -> float:
        """The median of four spells, as a percentage of one core."""
        time.sleep(IDLE_SECONDS / 2)
        shares = []
        for _ in range(4):
            before = cpu_by_service(cluster).total()
            time.sleep(IDLE_SECONDS / 4)
            shares.append(400 * (cpu_by_service(cluster).total() - before) / IDLE_SECONDS)
        return statistics.median(shares)

    with Cluster() as cluster:
        (cluster.mount / "in").write_text("a line\n")
        time_job(cluster, "once", {"input": "in", "output": "once", "command": "cat"})
        without = load()
        for number in range(STANDING):
            spec = {"input": "in", "output": f"out-{number}", "command": "cat", "watch": True}
            time_job(cluster, f"idle-{number}", spec)
        standing = load()
    rows = [(0, f"{without:.1f}"), (STANDING, f"{standing:.1f}")]
    report.table(["Idle standing jobs", "The whole cluster, % of a core"], rows)
    report.at_most("The load that they add, % of a core", standing - without, 0.5)
