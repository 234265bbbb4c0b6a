"""A folder of 100,000 files and a 10 GB file through the mount, beside a tenth of each."""

import os
import subprocess
from pathlib import Path

import xxhash

from contrib.bench.harness import MIB, SCALE, Report, timed, watch_usage
from tests.support.cluster import Cluster
from tests.support.trash import empty_trash
from tests.support.waiting import wait_for

FILES = int(100_000 * SCALE)
BLOCKS = int(10e9 * SCALE) // MIB
MOST_MIB = 512
MOST_GROWTH = 15  # times as long, for ten times the size
LISTINGS = 3


def main(report: Report) -> None:
    with Cluster(compute=False) as cluster, watch_usage(cluster) as usage:
        # Another mount reads, so that nothing comes from the writer's caches.
        reader = cluster.add_mount()
        small = measure(cluster.mount, reader, FILES // 10, BLOCKS // 10)
        full = measure(cluster.mount, reader, FILES, BLOCKS)

    print(f"Full size: {FILES:,} files, and {BLOCKS:,} MiB with three copies.")
    rows = [(work, f"{small[work]:.2f}", f"{full[work]:.2f}") for work in full]
    report.table(["Seconds to", "A tenth", "Full size"], rows)
    report.table(
        ["Process", "Peak MiB"], [(name, peak // MIB) for name, peak in sorted(usage.peaks.items())]
    )
    for work in full:
        report.at_most(
            f"Time to {work}, full size over a tenth", full[work] / small[work], MOST_GROWTH
        )
    report.at_most("Peak MiB of any process", max(usage.peaks.values()) / MIB, MOST_MIB)


def measure(writer: Path, reader: Path, files: int, blocks: int) -> dict[str, float]:
    folder, large = f"many-{files}", f"large-{blocks}"
    written, read = xxhash.xxh3_128(), xxhash.xxh3_128()
    seconds = {
        "make the files": timed(lambda: make_files(writer / folder, files)),
        "list them": min(
            timed(lambda: list_files(reader / folder, files)) for _ in range(LISTINGS)
        ),
        "copy in": timed(lambda: copy_in(writer / large, blocks, written)),
    }
    wait_for(lambda: os.getxattr(writer / large, "user.sector.health") == b"healthy", seconds=1800)
    seconds["copy out"] = timed(lambda: copy_out(reader / large, read))
    if read.digest() != written.digest():
        raise SystemExit("the large file did not read back as it was written")
    (writer / large).unlink()
    empty_trash(writer)
    return seconds


def make_files(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / f"file-{number:06}").touch(exist_ok=False)


def list_files(folder: Path, count: int) -> None:
    listed = subprocess.check_output(["ls", "-l", folder]).count(b" file-")
    if listed != count:
        raise SystemExit(f"ls showed {listed} of {count} files")


def copy_in(path: Path, blocks: int, digest: xxhash.xxh3_128) -> None:
    block = bytearray(os.urandom(MIB))
    with path.open("wb") as file:
        for number in range(blocks):
            block[:8] = number.to_bytes(8)
            digest.update(block)
            file.write(block)


def copy_out(path: Path, digest: xxhash.xxh3_128) -> None:
    with path.open("rb") as file:
        while block := file.read(MIB):
            digest.update(block)
