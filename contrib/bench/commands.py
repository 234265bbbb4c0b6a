"""awk over 1 GB of lines beside `xargs -P`, and what a tiny job and a further stage cost."""

import os
import statistics
from functools import partial

from contrib.bench.harness import (
    SCALE,
    Report,
    digest_of,
    run_parts,
    spread,
    time_job,
    timed,
)
from tests.support.cluster import Cluster

FILES = 16
LINES_IN_BLOCK = 10_000
BYTES = int(10**9 * min(SCALE, 1))
ROUNDS = 3
TINY_ROUNDS = 15
FURTHER_STAGES = 10
AWK = "awk '/ERROR/'"


def main(report: Report) -> None:
    run_parts(report, [awk, latency])


def awk(report: Report) -> None:
    local, ours = [], []
    with Cluster() as cluster:
        (logs := cluster.home / "logs").mkdir()
        block = b"".join(map(log_line, range(LINES_IN_BLOCK)))
        for number in range(FILES):
            (logs / f"{number:02}.log").write_bytes(block * (BYTES // FILES // len(block)))
        (cluster.mount / "logs").mkdir()
        os.setxattr(cluster.mount / "logs", "user.sector.replication", b"2")
        cluster.shell(f"cp {logs}/* logs")
        xargs = f"""ls *.log | xargs -P {os.cpu_count()} -I@ sh -c "{AWK} < @ > @.out" """
        environment = {**cluster.environment, "LANG": "C.UTF-8"}  # as in a job
        for number in range(ROUNDS):
            os.sync()
            local.append(timed(partial(cluster.shell, xargs, cwd=logs, env=environment)))
            spec = {"input": "logs", "output": f"errors-{number}", "records": "lines"}
            spec["command"] = AWK
            # Looking for `.done` takes CPU from the job, which cannot be quicker than xargs.
            ours.append(time_job(cluster, f"awk-{number}", spec, least=min(local)))
            parts = sorted((cluster.mount / spec["output"]).iterdir())
            if digest_of(parts) != digest_of(sorted(logs.glob("*.out"))):
                raise SystemExit("Sphere's output differs from that of xargs")
    report.table([AWK, "Seconds"], [("xargs -P", spread(local)), ("Sphere", spread(ours))])
    report.at_most("Time over xargs -P", statistics.median(ours) / statistics.median(local), 1.4)


def log_line(number: int) -> bytes:
    level = b"INFO" if number % 100 else b"ERROR"
    return b"2026-01-01T12:00:%02d %b request %d for /items/%d was served in %d ms\n" % (
        (number % 60, level, number, number * 7919, number % 977)
    )


def latency(report: Report) -> None:
    programs = {"command": {"command": "cat"}, "UDF": {"udf": "copy.py:copy"}}
    rows = []
    with Cluster() as cluster:
        (cluster.mount / "tiny").write_text("one line\n")
        (cluster.mount / "copy.py").write_text("def copy(segment, out): return list(segment)")

        def milliseconds(kind: str, stages: int, number: int) -> float:
            name = f"{kind}-{stages}-{number}"
            spec = {"input": "tiny", "output": name, "stage": [programs[kind]] * stages}
            seconds = time_job(cluster, name, {**spec, "merge": True})
            if (cluster.mount / name).read_text() != "one line\n":
                raise SystemExit(f"the job {name} has the wrong output")
            return 1000 * seconds

        for kind in programs:
            one, many = (
                [milliseconds(kind, stages, number) for number in range(TINY_ROUNDS)]
                for stages in (1, 1 + FURTHER_STAGES)
            )
            further = (statistics.median(many) - statistics.median(one)) / FURTHER_STAGES
            rows.append((kind, spread(one, 0), f"{further:.1f}"))
            report.at_most(f"A tiny job with a {kind}, ms", statistics.median(one), 200)
            report.at_most(f"A further stage with a {kind}, ms", further, 20)
    report.table(["Program", "A tiny job, ms", "A further stage, ms"], rows)
