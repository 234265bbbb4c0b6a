"""The mount beside MooseFS and the local disk, with two copies each. Needs root."""

import contextlib
import os
import random
import statistics
import subprocess
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from contrib.bench.harness import (
    MIB,
    SCALE,
    Report,
    digest_of,
    drop_caches,
    run_parts,
    spread,
    timed,
    watch_usage,
    write_random,
)
from contrib.bench.moosefs import MooseFS
from contrib.testbed import Testbed
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

ROUNDS = 3
LARGE = int(1024 * SCALE) * MIB
FILES = int(2000 * SCALE)
RANDOM_READS = int(5000 * SCALE)
WARM_CALLS = 50_000
SMALL = bytes(range(256)) * 16
SECTOR, PEER, PEER_AT_DEFAULTS, DISK = "Sector", "MooseFS", "MooseFS, no chunk fsync", "Local disk"
# The peer, and how many times as fast as it Sector is to be.
GOALS = {
    "Write and fsync, MiB/s": (PEER, 1.25),
    "Cold read, MiB/s": (PEER, 1.5),
    "Cold 4 KiB reads a second": (PEER, 1),
    "4 KiB files made a second": (PEER, 1),
    "Files untarred a second": (PEER, 1),
    "Cold ls -l, entries a second": (PEER, 2),
    "Cold find, entries a second": (PEER, 2),
    "Warm stats a second": (DISK, 1 / 1.2),
    "Warm 4 KiB reads a second": (DISK, 1 / 1.2),
}


@dataclass
class Subject:
    root: Path
    restart: Callable[[], object] = lambda: None
    system: Cluster | MooseFS | None = None

    def go_cold(self) -> None:
        self.restart()
        drop_caches()


def main(report: Report) -> None:
    run_parts(report, [one_host, namespaces])


def one_host(report: Report) -> None:
    rates = compare(report, "One host", Cluster(compute=False))
    for work, (peer, goal) in GOALS.items():
        ratio = statistics.median(rates[work][SECTOR]) / statistics.median(rates[work][peer])
        report.at_least(f"{work}, over {peer}", ratio, round(goal, 3))


def namespaces(report: Report) -> None:
    with Testbed(4) as bed:
        compare(report, "A namespace for each slave", Cluster.apart(bed, compute=False))


def compare(report: Report, title: str, cluster: Cluster) -> dict[str, dict[str, list[float]]]:
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    cpu, peaks = defaultdict(list), defaultdict(int)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subjects = {SECTOR: sector(stack.enter_context(cluster))}
        for name, chunk_fsync in ((PEER, True), (PEER_AT_DEFAULTS, False)):
            peer = stack.enter_context(
                MooseFS(apart=bool(cluster.testbed), chunk_fsync=chunk_fsync)
            )
            subjects[name] = Subject(peer.mount, peer.remount, peer)
        subjects[DISK] = Subject(scratch)
        archive = source_archive(scratch)
        for number in range(ROUNDS):
            for name, subject in subjects.items():
                with watch_usage(subject.system) as usage:
                    measured = exercise(subject, subject.root / f"round-{number}", archive)
                    for work, rate in zip(GOALS, measured, strict=True):
                        rates[work][name].append(rate)
                cpu[name].append(usage.cpu_seconds)
                peaks[name] = max(peaks[name], *usage.peaks.values(), 0)
    rows = [
        [work, *(spread(rates[work][name], 0) for name in subjects), ratio_text(rates[work], peer)]
        for work, (peer, _) in GOALS.items()
    ]
    rows.append(["CPU seconds for a round", *(spread(cpu[name], 1) for name in subjects), ""])
    rows.append(["Largest process, MiB", *(peaks[name] // MIB or "" for name in subjects), ""])
    report.table([title, *subjects, "Sector over its peer"], rows)
    return rates


def ratio_text(rates: dict[str, list[float]], peer: str) -> str:
    return f"{statistics.median(rates[SECTOR]) / statistics.median(rates[peer]):.2f}"


def sector(cluster: Cluster) -> Subject:
    os.setxattr(cluster.mount, "user.sector.replication", b"2")

    def restart() -> None:
        cluster.stop()
        cluster.up()
        wait_for(lambda: os.getxattr(cluster.mount, "user.sector.health").strip() == b"healthy")

    return Subject(cluster.mount, restart, cluster)


def source_archive(folder: Path) -> Path:
    """The sources of Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    names = [path.relative_to(library) for path in sorted(library.rglob("*.py"))]
    wanted = [str(name) for name in names if name.parts[0] not in ("site-packages", "test")]
    archive = folder / "sources.tar"
    command = ["tar", "--create", "--dereference", "-f", archive, "-C", library, "-T", "-"]
    subprocess.run(command, input="\n".join(wanted[:FILES]), text=True, check=True)
    return archive


def exercise(subject: Subject, folder: Path, archive: Path) -> Iterator[float]:
    """A rate for each row of GOALS."""
    large, small, tree = folder / "large", folder / "small", folder / "tree"
    small.mkdir(parents=True)
    tree.mkdir()
    digests = []
    os.sync()
    yield LARGE / MIB / timed(lambda: digests.append(write_random(large, LARGE)))
    subject.go_cold()
    yield LARGE / MIB / timed(lambda: digests.append(digest_of([large])))
    check(digests[0] == digests[1], "the large file")
    subject.go_cold()
    yield read_at_random(large, RANDOM_READS, LARGE)

    yield FILES / timed(lambda: [(small / f"{n}").write_bytes(SMALL) for n in range(FILES)])
    sources = output("tar", "--list", "-f", archive).count("\n")
    yield sources / timed(lambda: output("tar", "--extract", "-f", archive, "-C", tree))
    output("tar", "--compare", "-f", archive, "-C", tree)
    check(all(path.read_bytes() == SMALL for path in small.iterdir()), "a small file")

    for command, expected in (
        (["ls", "-l", small], FILES + 1),
        (["find", tree], 1 + sum(1 for _ in tree.rglob("*"))),
    ):
        subject.go_cold()
        output(command[0], "--version")  # loading the program is no part of it
        lines = []
        yield expected / timed(lambda c=command, lines=lines: lines.extend(output(*c).splitlines()))
        check(len(lines) == expected, "a listing")

    name = str(small / "0")
    os.stat(name)
    yield WARM_CALLS / timed(lambda: [os.stat(name).st_size for _ in range(WARM_CALLS)])
    yield read_at_random(large, WARM_CALLS, 16 * MIB, warm=True)
    large.unlink()


def read_at_random(path: Path, count: int, span: int, *, warm: bool = False) -> float:
    offsets = random.Random(1).choices(range(0, span, len(SMALL)), k=count)
    with path.open("rb") as file:
        descriptor = file.fileno()
        if warm:
            file.read(span)
        seconds = timed(lambda: [len(os.pread(descriptor, len(SMALL), at)) for at in offsets])
    return count / seconds


def output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def check(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"{what} read back wrong")
