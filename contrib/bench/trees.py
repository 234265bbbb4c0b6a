"""Trees of small files in both durabilities, beside MooseFS, with two copies each. Needs root.

The parts are `near` and `far`. ONLY=untar,rm chooses rows, SYSTEMS=moosefs,close,fsync,disk
chooses what they run on, and ROUNDS=3 repeats them.
"""

import contextlib
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from contrib.bench.harness import SCALE, Report, chosen, run_parts
from contrib.bench.moosefs import MooseFS
from contrib.bench.subjects import Subject
from contrib.bench.tree_inputs import Inputs
from contrib.bench.tree_work import SMALL_FILES, Cost, Work
from contrib.testbed import Link, Testbed
from tests.support.cluster import Cluster

ROUNDS = int(os.environ.get("ROUNDS", "1"))
TREE_FILES = max(int(1500 * SCALE), 16)
FAR_TREE_FILES = max(int(300 * SCALE), 16)
FAR = Link(round_trip_ms=20)
SHORT_ROW_TRIES = 3 if SCALE >= 1 else 1
PEER, DISK, DURABILITIES = "moosefs", "disk", ("close", "fsync")
CPU_COLUMNS = ("program", "mount", "master", "slave")


class Row(NamedTuple):
    title: str
    close: float  # the goals, as speed over MooseFS's
    fsync: float
    tries: int = 1


# By their methods of Work, in its order.
NEAR_ROWS = {
    "untar": Row("untar", 0.6, 4),
    "cp": Row("cp -r", 0.6, 4),
    "create": Row("Creating files in a new folder", 0.6, 4),
    "create_old": Row("Creating files in an old folder", 0.6, 4),
    "create_8": Row("Creating files from 8 processes", 1, 4),
    "clone": Row("git clone", 0.6, 3),
    "pip": Row("pip install of NumPy", 0.6, 2),
    "read": Row("Reading the tree cold", 2, 2),
    "read_small": Row(f"Reading {SMALL_FILES:,} small files cold", 1.5, 1.5),
    "find": Row("Cold find", 1, 1, SHORT_ROW_TRIES),
    "status": Row("Cold git status", 1, 1, SHORT_ROW_TRIES),
    "numpy": Row("Cold import of NumPy", 1, 1),
    "chmod": Row("chmod -R", 0.3, 1.5),
    "rename": Row("Renaming every file", 0.3, 1),
    "rm": Row("rm -rf", 0.3, 0.8),
}
FAR_ROWS = {
    "untar": Row("untar, master 20 ms away", 4, 50),
    "rm": Row("rm -rf, master 20 ms away", 0.8, 10),
}


def main(report: Report) -> None:
    run_parts(report, [near, far])


def near(report: Report) -> None:
    compare(report, NEAR_ROWS, TREE_FILES, None)


def far(report: Report) -> None:
    """Only the master is away: the slaves, or the chunkservers, stay beside the mount."""
    compare(report, FAR_ROWS, FAR_TREE_FILES, FAR)


def compare(report: Report, rows: dict[str, Row], files: int, to_master: Link | None) -> None:
    wanted = chosen("ONLY", NEAR_ROWS)
    rows = {name: row for name, row in rows.items() if name in wanted}
    systems = chosen("SYSTEMS", [PEER, *DURABILITIES, DISK], default=[PEER, *DURABILITIES])
    if not rows:
        return
    costs: dict[Row, dict[str, list[Cost]]] = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs = Inputs(scratch, files)
        subjects = start(stack, systems, to_master, scratch)
        for number in range(ROUNDS):
            works = {
                system: Work(subject, top_folder(subject, system, number), inputs)
                for system, subject in subjects.items()
            }
            for name, row in rows.items():
                for system, work in [*works.items()] * row.tries:
                    getattr(work, name)()
                    costs[row][system].append(work.cost)
    show(report, f"A tree of {len(inputs.contents):,} files", costs)


def start(
    stack: contextlib.ExitStack, systems: list[str], to_master: Link | None, scratch: Path
) -> dict[str, Subject]:
    subjects = {DISK: Subject(scratch)}
    if PEER in systems:
        peer = MooseFS(apart=False, chunk_fsync=True, to_master=to_master)
        subjects[PEER] = Subject.moosefs(stack.enter_context(peer))
    if set(systems) & set(DURABILITIES):
        if to_master:
            bed = stack.enter_context(Testbed(2, to_master))
            cluster = Cluster(compute=False, testbed=bed, sites=1, placed={"master": 2})
        else:
            cluster = Cluster(compute=False)
        subjects |= dict.fromkeys(DURABILITIES, Subject.sector(stack.enter_context(cluster)))
    return {system: subjects[system] for system in systems}


def top_folder(subject: Subject, system: str, number: int) -> Path:
    top = subject.root / f"{system}-{number}"
    top.mkdir()
    if system == "fsync":
        os.setxattr(top, "user.sector.durability", b"fsync")
    return top


def show(report: Report, title: str, costs: dict[Row, dict[str, list[Cost]]]) -> None:
    lines = []
    for row, by_system in costs.items():
        seconds = {
            system: statistics.median(cost.seconds for cost in tries)
            for system, tries in by_system.items()
        }
        for system, tries in by_system.items():
            cpu = [statistics.median(cost.cpu_seconds.total() for cost in tries)]
            cpu += [statistics.median(c.cpu_seconds[kind] for c in tries) for kind in CPU_COLUMNS]
            speed = seconds[PEER] / seconds[system] if PEER in seconds else None
            figures = [f"{seconds[system]:.3f}", *(f"{each:.2f}" for each in cpu)]
            lines.append([row.title, system, *figures, f"{speed:.2f}" if speed else ""])
            if speed and system in DURABILITIES:
                report.at_least(f"{row.title}, {system}", speed, getattr(row, system))
    cpu_titles = ["CPU seconds", *(f"in {kind}" for kind in CPU_COLUMNS)]
    report.table([title, "On", "Seconds", *cpu_titles, "Speed over MooseFS's"], lines)
