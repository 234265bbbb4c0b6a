"""The floor under TeraSort: the same kernel in two plain processes, from a file to files.

It has no checksums, scheduling or metadata, and its processes are running already.
"""

import os
import time
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np

from udfs.terasort import RECORD, field, sorted_order

BUCKETS = 32
SEGMENT = 320_000 * RECORD


def sort_file(pool: Executor, source: Path, folder: Path, *, sync: bool) -> None:
    """The keys must be evenly spread, since the buckets are chosen from the first few."""
    folder.mkdir()
    with source.open("rb") as file:
        sample = np.sort(field(file.read(10_000 * RECORD), ">u2"))
    cuts = sample[np.arange(1, BUCKETS) * len(sample) // BUCKETS]
    table = np.searchsorted(cuts, np.arange(1 << 16)).astype(np.uint8)
    starts = range(0, source.stat().st_size, SEGMENT)
    runs = [folder / f"run-{start}" for start in starts]
    bounds = list(pool.map(partial(partition, source, table), starts, runs))
    parts = [folder / f"part-{bucket:05}" for bucket in range(BUCKETS)]
    shares = [
        [(run, ends[bucket], ends[bucket + 1]) for run, ends in zip(runs, bounds, strict=True)]
        for bucket in range(len(parts))
    ]
    list(pool.map(sort_bucket, shares, parts, [sync] * len(parts)))


_buffers = np.empty((2, 2 * SEGMENT), np.uint8)  # used again, so that no task pays for new pages


def warm_up(_: int) -> None:
    _buffers[:] = 0
    time.sleep(0.5)  # so that the other process takes the other call


def read(ranges: list[tuple[Path, int, int]]) -> memoryview:
    buffer, filled = memoryview(_buffers[0]), 0
    for path, start, end in ranges:
        with path.open("rb", buffering=0) as file:
            filled += os.preadv(file.fileno(), [buffer[filled : filled + end - start]], start)
    return buffer[:filled]


def write(data: memoryview, order: np.ndarray, path: Path, sync: bool) -> None:
    arranged = _buffers[1, : len(data)]
    np.frombuffer(data, f"V{RECORD}").take(order, out=arranged.view(f"V{RECORD}"), mode="clip")
    with path.open("wb") as file:
        file.write(arranged)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def partition(source: Path, table: np.ndarray, start: int, run: Path) -> list[int]:
    data = read([(source, start, start + SEGMENT)])
    buckets = table.take(field(data, ">u2"))
    write(data, np.argsort(buckets, kind="stable"), run, sync=False)
    return [0, *(np.bincount(buckets, minlength=BUCKETS).cumsum() * RECORD).tolist()]


def sort_bucket(share: list[tuple[Path, int, int]], part: Path, sync: bool) -> None:
    data = read(share)
    write(data, sorted_order(data), part, sync)
