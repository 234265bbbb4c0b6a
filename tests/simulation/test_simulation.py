import math
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.linearizability import Change, History, Sight, Tree

TOP, FILE = 1, stat.S_IFREG | 0o644
A, B = (TOP, b"a"), (TOP, b"b")
LOST = Change(1, math.inf, [A], (Tree.make, A, FILE), None, "here", failed=4)


def simulate(*options):
    command = [sys.executable, "-m", "tests.simulation", *map(str, options)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def digests(run):
    return re.findall(r"^seed \d+: .* trace (\w+)$", run.stdout, re.MULTILINE)


def test_no_promise_is_broken_under_faults():
    run = simulate("--faults", 300)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = {name: int(count) for count, name in re.findall(r"^ +(\d+) (.*)", run.stdout, re.M)}
    assert counts["faults"] == 300
    assert counts["calls ok"] > 10 * counts["calls EIO"] > 0
    assert sum(name.startswith("checked") for name in counts) == 16


def test_a_seed_replays_exactly():
    first, again, other = (simulate("--faults", 15, "--seed", seed) for seed in (7, 7, 8))
    assert digests(first) == digests(again) != digests(other)


@pytest.mark.parametrize(
    ("bug", "workload", "promises"),
    [
        ("leases", "handovers", "a write under a lost lease is dropped"),
        ("invalidation", "files", "close-to-open|nothing deleted returns"),
        ("prefetch", "scans", "close-to-open"),
        ("history", "snapshots", "a snapshot (?:never changes|lasts until it is dropped)"),
        ("eviction", "evictions", "an eviction frees the locks at once"),
        ("usage", "once", "fsck is clean"),
        ("once", "once", "a request applies once"),
        ("recall", "builds", "every call that has returned is seen"),
    ],
)
def test_a_planted_bug_is_caught(bug, workload, promises):
    run = simulate("--faults", 3000, "--plant", bug, "--workload", workload)
    assert run.returncode == 1
    assert re.search(f"^BROKEN: ({promises}):", run.stdout, re.M), run.stdout + run.stderr


def made(began, ended, name, ino):
    return Change(began, ended, [name], (Tree.make, name, FILE), ino)


def moved(began, ended):
    return Change(began, ended, [A, B], (Tree.rename, A, B, 0), True)


@pytest.mark.parametrize(
    ("events", "is_linearizable"),
    [
        ([made(1, 2, A, 5), Sight(3, 4, A, 5)], True),
        ([made(1, 2, A, 5), Sight(3, 4, A, None)], False),  # stale
        ([Sight(1, 2, A, 5), made(3, 4, A, 5)], False),  # seen before it was made
        ([made(1, 6, A, 5), Sight(2, 3, A, 5), Sight(4, 5, A, None)], True),  # one has a cache
        ([made(1, 3, A, 5), made(2, 4, A, 6)], False),  # two winners
        ([made(1, 2, A, 5), moved(3, 5), moved(4, 6)], False),
        ([made(1, 2, A, 5), moved(3, math.inf), Sight(4, 5, B, None), Sight(6, 7, B, 5)], True),
        ([made(1, math.inf, A, None), Sight(2, 3, A, 9)], True),
        ([LOST, Sight(2, 3, A, 9, "here"), made(7, 8, A, 5)], True),
        ([LOST, Sight(2, 3, A, 9, "elsewhere"), made(7, 8, A, 5)], False),
        ([LOST, Sight(5, 6, A, 9, "here"), made(7, 8, A, 5)], False),  # after the failure
    ],
)
def test_a_history_of_names_needs_an_order_that_explains_it(events, is_linearizable):
    history = History(TOP)
    for event in events:
        history.add(event)
    assert history.is_linearizable() == is_linearizable
