"""The mount beside MooseFS and the local disk, with two copies each. Needs root.

ONLY=large,small,warm chooses among the groups of rows, and ROUNDS=1 shortens a run.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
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
MAKE, UNTAR = "4 KiB files made a second", "Files untarred a second"
LIST, FIND = "Cold ls -l, entries a second", "Cold find, entries a second"
STAT, STAT_MANY = "Warm stats of one file a second", "Warm stats of many files a second"
REREAD = "Warm 4 KiB reads a second"
# The peer, and how many times as fast as it Sector is to be.
GOALS = {
    WRITE: (PEER, 1.25),
    READ: (PEER, 1.5),
    SEEK: (PEER, 1),
    MAKE: (PEER, 1),
    UNTAR: (PEER, 1),
    LIST: (PEER, 2),
    FIND: (PEER, 2),
    STAT: (DISK, 1 / 1.2),
    STAT_MANY: (DISK, 1 / 1.2),
    REREAD: (DISK, 1 / 1.2),
}

Rates = Iterator[tuple[str, float]]


@dataclass
class Subject:
    root: Path
    restart: Callable[[], object] = lambda: None
    system: Cluster | MooseFS | None = None

    def go_cold(self) -> None:
        """Restarts all of Sector, or MooseFS's mount: its master has no cache to drop, since it
        holds everything in memory."""
        self.restart()
        drop_caches()


def main(report: Report) -> None:
    run_parts(report, [one_host, namespaces])


def one_host(report: Report) -> None:
    for work, rates in compare(report, "One host", Cluster(compute=False)).items():
        peer, goal = GOALS[work]
        report.at_least(f"{work}, over {peer}", ratio(work, rates), round(goal, 3))


def namespaces(report: Report) -> None:
    with Testbed(4) as bed:
        compare(report, "A namespace for each slave", Cluster.apart(bed, compute=False))


def compare(report: Report, title: str, cluster: Cluster) -> dict[str, dict[str, list[float]]]:
    groups = chosen_groups()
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


def chosen_groups() -> list[Callable[[Subject, Path], Rates]]:
    known = {group.__name__: group for group in (large, small, warm)}
    names = os.environ.get("ONLY", ",".join(known)).split(",")
    if unknown := set(names) - set(known):
        sys.exit(f"There is no group {min(unknown)!r}. The groups are: {', '.join(known)}")
    return [known[name] for name in names]


def ratio(work: str, rates: dict[str, list[float]]) -> float:
    return statistics.median(rates[SECTOR]) / statistics.median(rates[GOALS[work][0]])


def sector(cluster: Cluster) -> Subject:
    os.setxattr(cluster.mount, "user.sector.replication", b"2")

    def restart() -> None:
        cluster.stop()
        cluster.up()
        wait_for(lambda: os.getxattr(cluster.mount, "user.sector.health").strip() == b"healthy")

    return Subject(cluster.mount, restart, cluster)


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


def small(subject: Subject, folder: Path) -> Rates:
    flat, tree = folder / "flat", folder / "tree"
    with tempfile.NamedTemporaryFile() as archive:
        sources = archive_sources(archive.name)
        os.sync()
        flat.mkdir()
        paths = [flat / str(number) for number in range(FILES)]
        yield MAKE, FILES / timed(lambda: [path.write_bytes(SMALL) for path in paths])
        tree.mkdir()
        seconds = timed(lambda: output("tar", "--extract", "-f", archive.name, "-C", tree))
        yield UNTAR, len(sources) / seconds
        folders = {parent for source in sources for parent in source.parents}
        subject.go_cold()
        output("ls", "-l", archive.name)  # loading the programs is no part of the work
        output("find", archive.name)
        time.sleep(SETTLE_SECONDS)
        yield LIST, list_all(FILES + 1, "ls", "-l", flat)
        yield FIND, list_all(len(sources) + len(folders), "find", tree)
        output("tar", "--compare", "-f", archive.name, "-C", tree)
    check(all(path.read_bytes() == SMALL for path in paths), "a small file")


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


def archive_sources(archive: str) -> list[Path]:
    """The sources of Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    names = [path.relative_to(library) for path in sorted(library.rglob("*.py"))]
    wanted = [name for name in names if name.parts[0] not in ("site-packages", "test")][:FILES]
    command = ["tar", "--create", "--dereference", "-f", archive, "-C", library, "-T", "-"]
    subprocess.run(command, input="\n".join(map(str, wanted)), text=True, check=True)
    return wanted


def list_all(expected: int, *command: object) -> float:
    lines = []
    seconds = timed(lambda: lines.extend(output(*command).splitlines()))
    check(len(lines) == expected, "a listing")
    return expected / seconds


def random_offsets(count: int, span: int) -> list[int]:
    return random.Random(1).sample(range(0, span, len(SMALL)), count)


def read_blocks(descriptor: int, offsets: list[int]) -> None:
    size = len(SMALL)
    check({len(os.pread(descriptor, size, at)) for at in offsets} == {size}, "a block")


def output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def check(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"{what} read back wrong")
