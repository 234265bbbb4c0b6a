"""What the benchmarks share: clocks, memory peaks, and a report that knows its goals.

A benchmark is a module of this package with `main(report)`. Its docstring's first line says what
it measures. SCALE shrinks its data for a quick try, and then no goal counts as shown.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil
import xxhash

from tests.support.cluster import Cluster

IDLE_SECONDS, IDLE_PERCENT = 0.5, 25  # of one core
LONGEST_CLEAN_UP = 15  # seconds
SCALE = float(os.environ.get("SCALE", "1"))
MIB = 1 << 20


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the range in brackets."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def write_random(path: Path, size: int) -> str:
    """Writes and syncs bytes in which no two MiB are alike, and returns their digest."""
    block = bytearray(os.urandom(MIB))
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for start in range(0, size, MIB):
            block[:8] = start.to_bytes(8)
            piece = memoryview(block)[: size - start]
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def digest_of(paths: Iterable[Path]) -> str:
    """Of the files' contents, one after another."""
    block = memoryview(bytearray(MIB))
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while length := file.readinto(block):
                digest.update(block[:length])
    return digest.hexdigest()


def run_parts(report: "Report", parts: Sequence[Callable[["Report"], None]]) -> None:
    """Runs those that the command line names after the benchmark, or all."""
    known = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[2:]) - set(known):
        sys.exit(f"There is no part {min(unknown)!r}. The parts are: {', '.join(known)}")
    for name in sys.argv[2:] or known:
        known[name](report)


def chosen(variable: str, known: Collection[str], default: Iterable[str] = ()) -> list[str]:
    """The names that an environment variable lists. Without it, `default` or else all."""
    names = (os.environ.get(variable) or ",".join(default or known)).split(",")
    if unknown := set(names) - set(known):
        sys.exit(f"{variable} cannot have {min(unknown)!r}. Choose among: {','.join(known)}")
    return names


def output(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, check=False, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def check(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"{what} read back wrong")


def drop_caches() -> None:
    subprocess.run(["sync"], check=True)
    Path("/proc/sys/vm/drop_caches").write_text("3")


def time_job(
    cluster: Cluster, name: str, spec: dict[str, object], seconds: float = 1800, least: float = 0
) -> float:
    """Seconds from dropping the spec to `.done`. It does not look for the first `least` of them."""
    start = time.perf_counter()
    job = cluster.submit(name, spec)
    time.sleep(least)
    looks = itertools.count(1)
    while not job.path("done").exists():
        elapsed = time.perf_counter() - start
        # Each look costs the cluster a little of the time that is being measured.
        if next(looks) % 20 == 0 and (job.path("failed").exists() or elapsed > seconds):
            raise SystemExit(f"the job {name} did not succeed:\n{job.read('log')}")
        time.sleep(0.004 + min(elapsed / 100, 0.2))
    return time.perf_counter() - start


class HasProcesses(Protocol):
    def processes(self) -> Iterable[tuple[str, psutil.Process]]: ...


def wait_until_idle() -> None:
    """Or a row would share the processors with a restart's checks, or the last row's clean-up."""
    deadline = time.monotonic() + LONGEST_CLEAN_UP
    while time.monotonic() < deadline:
        if sum(psutil.cpu_percent(IDLE_SECONDS, percpu=True)) < IDLE_PERCENT:
            return


def cpu_by_service(system: HasProcesses | None) -> Counter[str]:
    """The CPU seconds so far of each kind of service. Other work on the machine adds nothing."""
    seconds: Counter[str] = Counter()
    for service, process in system.processes() if system else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds[service.partition("-")[0]] += sum(process.cpu_times()[:4])
    return seconds


@dataclass
class Usage:
    peaks: dict[str, int] = field(default_factory=dict)  # of the largest process of each service
    cpu_seconds: float = 0.0  # of the whole machine


@contextlib.contextmanager
def watch_usage(system: HasProcesses | None) -> Iterator[Usage]:
    """Memory comes from the kernel's high-water marks, so no peak falls between two samples."""
    usage = Usage()
    finished = threading.Event()

    def sample() -> None:
        for service, process in system.processes() if system else ():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0]) << 10
                usage.peaks[service] = max(usage.peaks.get(service, 0), peak)

    def keep_sampling() -> None:
        while not finished.wait(1):
            sample()

    sampler = threading.Thread(target=keep_sampling)
    before = _busy_seconds()
    sampler.start()
    try:
        yield usage
    finally:
        usage.cpu_seconds = _busy_seconds() - before
        finished.set()
        sampler.join()
        sample()


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


class Report:
    def __init__(self) -> None:
        self.goals: list[tuple[str, str, str, bool]] = []

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [list(header), *([str(cell) for cell in row] for row in rows)]
        widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
        cells.insert(1, ["-" * width for width in widths])
        for row in cells:
            print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
        print(flush=True)

    def at_most(self, what: str, value: float, limit: float) -> None:
        self.goals.append((what, f"{value:,.2f}", f"at most {limit:,g}", value <= limit))

    def at_least(self, what: str, value: float, limit: float) -> None:
        self.goals.append((what, f"{value:,.2f}", f"at least {limit:,g}", value >= limit))

    def finish(self) -> bool:
        rows = [(*goal, "holds" if held else "MISSED") for *goal, held in self.goals]
        self.table(["Measure", "Result", "Goal", ""], rows)
        if SCALE < 1:
            print(f"This was a trial at SCALE={SCALE:g}; the goals are for the full size.")
        return SCALE >= 1 and all(held for *_, held in self.goals)
