"""The mount beside MooseFS and the local disk, with two copies each. Needs root.

ONLY=large,listing,warm chooses among the groups of rows, and ROUNDS=1 shortens a run.
"""

import contextlib
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from contrib.bench.harness import (
    MIB,
    SCALE,
    Report,
    check,
    chosen,
    digest_of,
    output,
    run_parts,
    spread,
    timed,
    watch_usage,
    write_random,
)
from contrib.bench.moosefs import MooseFS
from contrib.bench.subjects import Subject
from contrib.testbed import Testbed
from tests.support.cluster import Cluster
from tests.support.trash import empty_trash

ROUNDS = int(os.environ.get("ROUNDS", "3"))
LARGE = max(int(512 * SCALE), 16) * MIB
FILES = int(2000 * SCALE)
RANDOM_READS = int(2000 * SCALE)
WARM_SECONDS = 3 * min(SCALE, 1.0)  # long enough for what the kernel has cached to run out
WARM_BATCH = 500
SETTLE_SECONDS = 1.0  # a listing is so short that the end of a start-up would swamp it
SMALL = bytes(range(256)) * 16
SECTOR, PEER, PEER_AT_DEFAULTS, DISK = "Sector", "MooseFS", "MooseFS, no chunk fsync", "Local disk"
WRITE, READ, SEEK = "Write and fsync, MiB/s", "Cold read, MiB/s", "Cold 4 KiB reads a second"
LIST = "Cold ls -l, entries a second"
STAT, STAT_MANY = "Warm stats of one file a second", "Warm stats of many files a second"
REREAD = "Warm 4 KiB reads a second"
# The peer, and how many times as fast as it Sector is to be.
GOALS = {
    WRITE: (PEER, 1.25),
    READ: (PEER, 1.5),
    SEEK: (PEER, 1),
    LIST: (PEER, 2),
    STAT: (DISK, 1 / 1.2),
    STAT_MANY: (DISK, 1 / 1.2),
    REREAD: (DISK, 1 / 1.2),
}
GOALS_APART = {WRITE: 1.1, READ: 1.1, SEEK: 0.8}

Rates = Iterator[tuple[str, float]]


def main(report: Report) -> None:
    run_parts(report, [one_host, namespaces])


def one_host(report: Report) -> None:
    for work, rates in compare(report, "One host", Cluster(compute=False)).items():
        peer, goal = GOALS[work]
        report.at_least(f"{work}, over {peer}", ratio(work, rates), round(goal, 3))


def namespaces(report: Report) -> None:
    with Testbed(4) as bed:
        rates = compare(report, "A namespace for each slave", Cluster.apart(bed, compute=False))
    for work, goal in GOALS_APART.items():
        if work in rates:
            report.at_least(f"{work}, apart, over {PEER}", ratio(work, rates[work]), goal)


def compare(report: Report, title: str, cluster: Cluster) -> dict[str, dict[str, list[float]]]:
    known = {group.__name__: group for group in (large, listing, warm)}
    groups = [known[name] for name in chosen("ONLY", known)]
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    cpu, peaks = defaultdict(list), defaultdict(int)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subjects = {SECTOR: Subject.sector(stack.enter_context(cluster))}
        for name, chunk_fsync in ((PEER, True), (PEER_AT_DEFAULTS, False)):
            peer = stack.enter_context(
                MooseFS(apart=bool(cluster.testbed), chunk_fsync=chunk_fsync)
            )
            subjects[name] = Subject.moosefs(peer)
        subjects[DISK] = Subject(scratch / "local")  # paths as deep as the others'
        subjects[DISK].root.mkdir()
        for number in range(ROUNDS):
            for name, subject in subjects.items():
                folder = subject.root / f"round-{number}"
                folder.mkdir()
                with watch_usage(subject.system) as usage:
                    for group in groups:
                        for work, rate in group(subject, folder):
                            rates[work][name].append(rate)
                cpu[name].append(usage.cpu_seconds)
                peaks[name] = max(peaks[name], *usage.peaks.values(), 0)
    rows = [
        [work, *(spread(found[name], 0) for name in subjects), f"{ratio(work, found):.2f}"]
        for work, found in rates.items()
    ]
    rows.append(["CPU seconds for a round", *(spread(cpu[name], 1) for name in subjects), ""])
    rows.append(["Largest process, MiB", *(peaks[name] // MIB or "" for name in subjects), ""])
    report.table([title, *subjects, "Sector over its peer"], rows)
    return rates


def ratio(work: str, rates: dict[str, list[float]]) -> float:
    return statistics.median(rates[SECTOR]) / statistics.median(rates[GOALS[work][0]])


def large(subject: Subject, folder: Path) -> Rates:
    path = folder / "large"
    digests = []
    os.sync()
    yield WRITE, LARGE / MIB / timed(lambda: digests.append(write_random(path, LARGE)))
    subject.go_cold()
    yield READ, LARGE / MIB / timed(lambda: digests.append(digest_of([path])))
    check(digests[0] == digests[1], "the large file")
    subject.go_cold()
    with path.open("rb") as file:
        offsets = random_offsets(RANDOM_READS, LARGE)
        yield SEEK, RANDOM_READS / timed(lambda: read_blocks(file.fileno(), offsets))
    path.unlink()
    if isinstance(subject.system, Cluster):
        empty_trash(subject.root)


def listing(subject: Subject, folder: Path) -> Rates:
    (flat := folder / "flat").mkdir()
    for number in range(FILES):
        (flat / str(number)).write_bytes(SMALL)
    subject.go_cold()
    output("ls", "-l", __file__)  # loading the program is no part of the work
    time.sleep(SETTLE_SECONDS)
    lines = []
    yield LIST, FILES / timed(lambda: lines.extend(output("ls", "-l", flat).splitlines()))
    check(len(lines) == FILES + 1, "a listing")


def warm(subject: Subject, folder: Path) -> Rates:
    path, size = folder / "warm", 16 * MIB
    write_random(path, size)
    name = str(path)
    os.stat(name)
    yield STAT, sustained(lambda: [os.stat(name).st_size for _ in range(WARM_BATCH)])
    names = [str(folder / f"warm-{number}") for number in range(WARM_BATCH)]
    for each in names:
        Path(each).touch()
    yield STAT_MANY, sustained(lambda: [os.stat(each).st_size for each in names])
    with path.open("rb") as file:
        file.read()
        offsets = random_offsets(WARM_BATCH, size)
        yield REREAD, sustained(lambda: read_blocks(file.fileno(), offsets))
    path.unlink()


def sustained(batch: Callable[[], object]) -> float:
    calls, seconds = 0, 0.0
    while seconds < WARM_SECONDS:
        calls, seconds = calls + WARM_BATCH, seconds + timed(batch)
    return calls / seconds


def random_offsets(count: int, span: int) -> list[int]:
    return random.Random(1).sample(range(0, span, len(SMALL)), count)


def read_blocks(descriptor: int, offsets: list[int]) -> None:
    size = len(SMALL)
    check({len(os.pread(descriptor, size, at)) for at in offsets} == {size}, "a block")
