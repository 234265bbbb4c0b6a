"""The parts of the benchmark `undo` that compare a mount with snapshots and the trash to one
with neither."""

import contextlib
import functools
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from contrib.bench.harness import (
    Report,
    check,
    chosen,
    cpu_by_service,
    output,
    spread,
    timed,
    wait_until_idle,
)
from contrib.bench.mount import Rates, large, listing, warm
from contrib.bench.subjects import Subject
from contrib.bench.trash_expiry import FILES, fill
from contrib.bench.tree_inputs import Inputs
from contrib.bench.tree_work import Work
from contrib.bench.trees import DURABILITIES, NEAR_ROWS, TREE_FILES, top_folder
from contrib.testbed import Testbed
from tests.support.cluster import Cluster
from tests.support.trash import in_trash, turn_trash_off

SNAPSHOTS = 50
FILES_IN_HISTORY = 100
ROUNDS = int(os.environ.get("ROUNDS", "5"))
GOAL = 1.1
WITHOUT, NEWER, COVERED = "without", "newer", "covered"
# In the second, a snapshot is taken just before the row, so every change is a file's first.
CASES = {NEWER: "files newer than the snapshots", COVERED: "files in a snapshot"}
CHANGING_ROWS = ("chmod", "rename", "rm")  # those that change files which are already there
COPIES = {"close": 1, "fsync": 6}  # of their tree, so that each takes about a second

Seconds = dict[str, dict[str, list[float]]]  # by row and case


def trees(report: Report) -> None:
    """The rows of the benchmark `trees`."""
    names = [name for name in NEAR_ROWS if name in chosen("ONLY", NEAR_ROWS)]
    unchanging = [name for name in names if name not in CHANGING_ROWS]
    changing = [name for name in names if name in CHANGING_ROWS]
    seconds: Seconds = defaultdict(lambda: defaultdict(list))
    for durability in chosen("SYSTEMS", DURABILITIES):
        if unchanging:
            _run_rows(seconds, durability, unchanging, [WITHOUT, NEWER], 1)
        if changing:
            cases = [WITHOUT, *chosen("CASES", CASES)]
            _run_rows(seconds, durability, changing, cases, COPIES[durability])
    _show(report, seconds, "Seconds without")


def files(report: Report) -> None:
    """The rows of the benchmark `mount`, on one host."""
    _run_groups(report, [large, listing, warm], None)


def namespaces(report: Report) -> None:
    """Its rows for a large file, with a namespace for each slave."""
    with Testbed(4) as bed:
        _run_groups(report, [large], bed)


def removal(report: Report) -> None:
    """What `rm -rf` costs in all, with the work that the master does after it has returned."""
    lines = []
    for count in (FILES // 10, FILES):
        costs = defaultdict(list)
        for number in range(ROUNDS):
            for case in _in_turn([WITHOUT, NEWER], number):
                costs[case].append(_cost_of_removal(case, count))
        for case, rounds in costs.items():
            seconds, waited, cpu = map(spread, zip(*rounds, strict=True))
            title = f"{count:,} files, {'with' if case == NEWER else 'without'} the trash"
            lines.append([title, seconds, waited if case == NEWER else "", cpu])
    header = ["Seconds", "Then a look into the trash", "The master's CPU seconds until it is idle"]
    report.table(["rm -rf, fsync", *header], lines)


def _cost_of_removal(case: str, count: int) -> tuple[float, float, float]:
    """The seconds of the removal, of a look into the trash, and of the master's CPU."""
    with _subjects([case]) as subjects:
        root, system = subjects[case].root, subjects[case].system
        fill(top := root / "doomed", count)
        wait_until_idle()
        before = cpu_by_service(system)
        seconds = timed(functools.partial(_remove, top))
        look = functools.partial(os.listdir, in_trash(root, top) / "0")
        waited = timed(look) if case == NEWER else 0.0
        check(case == WITHOUT or bool(look()), "the trash")
        wait_until_idle()
        return seconds, waited, (cpu_by_service(system) - before)["master"]


def _run_groups(
    report: Report, groups: list[Callable[[Subject, Path], Rates]], bed: Testbed | None
) -> None:
    seconds: Seconds = defaultdict(lambda: defaultdict(list))
    with _subjects([WITHOUT, NEWER], bed) as subjects:
        for number in range(ROUNDS):
            for group in groups:
                for case in _in_turn(list(subjects), number):
                    (folder := subjects[case].root / f"{group.__name__}-{number}").mkdir()
                    wait_until_idle()
                    for work, rate in group(subjects[case], folder):
                        title = work.partition(",")[0].removesuffix(" a second")
                        seconds[title + (", apart" if bed else "")][case].append(10**6 / rate)
    _show(report, seconds, "Microseconds for each MiB, call or entry, without")


def _remove(top: Path) -> None:
    output("rm", "-rf", top)
    output("sync", top.parent)


def _run_rows(
    seconds: Seconds, durability: str, names: list[str], cases: list[str], copies: int
) -> None:
    with tempfile.TemporaryDirectory() as scratch, _subjects(cases) as subjects:
        inputs = Inputs(Path(scratch), TREE_FILES, copies)
        for number in range(ROUNDS):
            tops = {case: top_folder(subjects[case], durability, number) for case in cases}
            works = {case: Work(subjects[case], tops[case], inputs) for case in cases}
            for name in names:
                for case in _in_turn(cases, number) * NEAR_ROWS[name].tries:
                    if name in CHANGING_ROWS and not (tops[case] / "untarred").exists():
                        works[case].untar()
                    if case == COVERED:
                        (tops[case] / ".snapshots" / name).mkdir()
                    getattr(works[case], name)()
                    title = f"{NEAR_ROWS[name].title}, {durability}"
                    seconds[title][case].append(works[case].cost.seconds)


def _in_turn(cases: list[str], round_number: int) -> list[str]:
    """Each round begins with another case."""
    first = round_number % len(cases)
    return cases[first:] + cases[:first]


@contextlib.contextmanager
def _subjects(cases: list[str], bed: Testbed | None = None) -> Iterator[dict[str, Subject]]:
    """A cluster for each case, so that all have done the same work before."""
    with contextlib.ExitStack() as stack:
        subjects = {}
        for case in cases:
            cluster = Cluster.apart(bed, compute=False) if bed else Cluster(compute=False)
            subjects[case] = Subject.sector(stack.enter_context(cluster))
            if case == WITHOUT:
                turn_trash_off(subjects[case].root)
            _make_history(subjects[case].root, with_snapshots=case != WITHOUT)
        yield subjects


def _make_history(root: Path, *, with_snapshots: bool) -> None:
    """Replaces some files again and again, so that each snapshot of the root holds something."""
    for number in range(SNAPSHOTS):
        if number:
            shutil.rmtree(root / "history")
        fill(root / "history", FILES_IN_HISTORY)
        if with_snapshots:
            (root / f".snapshots/{number}").mkdir()


def _show(report: Report, seconds: Seconds, unit: str) -> None:
    lines = []
    for row, tries in seconds.items():
        without = tries.pop(WITHOUT)
        for case, guarded in tries.items():
            ratios = [one / other for one, other in zip(guarded, without, strict=True)]
            lines.append([title := f"{row}, {CASES[case]}", spread(without), spread(ratios)])
            report.at_most(f"{title}: time with over without", statistics.median(ratios), GOAL)
    report.table([f"{SNAPSHOTS} snapshots and the trash", unit, "Time with over without"], lines)
