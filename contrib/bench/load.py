"""The master's cost for a request, and how much one client's bulk work delays another's lookups."""

import multiprocessing
import stat
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from multiprocessing.synchronize import Event
from typing import Any

import psutil
import trio

from contrib.bench.harness import SCALE, Report, check
from sectorfs.client.paths import Paths
from sectorfs.client.session.client import Client
from sectorfs.protocol.namespace import (
    MAX_LISTING,
    ROOT_INO,
    ListFolder,
    Lookup,
    MakeNode,
    Remove,
    Rename,
    SetAttr,
)
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.messages import Request
from tests.support.cluster import Cluster

FILE, FOLDER = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755
REQUESTS = max(100, round(5000 * SCALE))
LOOKUP_SECONDS = max(1.0, 5 * SCALE)

BulkStep = Callable[[Client, Caller, int, bytes], Awaitable[None]]


async def make_and_remove(client: Client, caller: Caller, folder: int, name: bytes) -> None:
    await client.call(MakeNode(caller, folder, name, FILE))
    await client.call(Remove(caller, folder, name, False))


async def list_folder(client: Client, caller: Caller, folder: int, _: bytes) -> None:
    listing = await client.call(ListFolder(caller, folder))
    check(len(listing.entries) == MAX_LISTING, "the listing is full")


BULK_WORK: dict[str, tuple[BulkStep, int]] = {
    "256 changes in flight": (make_and_remove, 256),
    f"16 listings of {MAX_LISTING:,} names in flight": (list_folder, 16),
}


async def costs(cluster: Cluster) -> tuple[int, list[list[str]]]:
    """Returns a full folder, and a row for each kind of request, sent one at a time."""
    master, rows = psutil.Process(cluster.pid("master")), []

    async def measure(what: str, requests: Iterable[Request[Any]]) -> list[Any]:
        cpu, start = sum(master.cpu_times()[:2]), time.perf_counter()
        replies = [await client.call(request) for request in requests]
        spent = sum(master.cpu_times()[:2]) - cpu, time.perf_counter() - start
        rows.append([what, *(f"{seconds / len(replies) * 1e6:.0f}" for seconds in spent)])
        return replies

    async with cluster.client() as client:
        caller = Paths(client).caller
        top = (await client.call(MakeNode(caller, ROOT_INO, b"busy", FOLDER))).ino
        await client.call(MakeNode(caller, ROOT_INO, b"quiet", FOLDER))
        names = [b"%d" % number for number in range(REQUESTS)]
        made = await measure("create", (MakeNode(caller, top, name, FILE) for name in names))
        await measure("lookup", (Lookup(caller, top, name) for name in names))
        await measure("chmod", (SetAttr(caller, attr.ino, mode=0o600) for attr in made))
        await measure("rename", (Rename(caller, top, name, top, name + b"~") for name in names))
        await measure("remove", (Remove(caller, top, name + b"~", False) for name in names))
        for first in range(0, MAX_LISTING, 256):
            async with trio.open_nursery() as nursery:
                for number in range(first, first + 256):
                    nursery.start_soon(client.call, MakeNode(caller, top, b"%d" % number, FILE))
    return top, rows


async def work_in_bulk(cluster: Cluster, folder: int, work: str, began: Event, stop: Event) -> None:
    async def repeat(name: bytes) -> None:
        while not stop.is_set():
            await step(client, Paths(client).caller, folder, name)
            began.set()

    step, at_once = BULK_WORK[work]
    async with cluster.client() as client, trio.open_nursery() as nursery:
        for number in range(at_once):
            nursery.start_soon(repeat, b"bulk-%d" % number)


async def time_lookups(cluster: Cluster) -> list[float]:
    """The mean and the 95th percentile, in ms."""
    times = []
    async with cluster.client() as client:
        request, end = Lookup(Paths(client).caller, ROOT_INO, b"quiet"), time.monotonic()
        end += LOOKUP_SECONDS
        while len(times) < 10 or time.monotonic() < end:
            await trio.sleep(0.005)
            start = time.perf_counter()
            await client.call(request)
            times.append(1000 * (time.perf_counter() - start))
    return [statistics.mean(times), statistics.quantiles(times, n=20, method="inclusive")[-1]]


def time_lookups_beside(cluster: Cluster, folder: int, work: str) -> list[float]:
    context = multiprocessing.get_context("fork")
    began, stop = context.Event(), context.Event()
    arguments = work_in_bulk, cluster, folder, work, began, stop
    other = context.Process(target=trio.run, args=arguments)
    other.start()
    try:
        check(began.wait(60), "the bulk work has begun")
        times = trio.run(time_lookups, cluster)
    finally:
        stop.set()
        other.join()
    check(other.exitcode == 0, "the bulk work has succeeded")
    return times


def main(report: Report) -> None:
    with Cluster(compute=False, mounted=False, slaves=2) as cluster:
        folder, rows = trio.run(costs, cluster)
        idle = trio.run(time_lookups, cluster)
        busy = {work: time_lookups_beside(cluster, folder, work) for work in BULK_WORK}
    report.table(["One at a time", "Master's CPU, µs", "Round trip, µs"], rows)
    report.table(
        ["A lookup, while another client has", "Mean, ms", "95th percentile, ms", "Slowdown"],
        [
            [work, f"{mean:.2f}", f"{high:.2f}", f"{mean / idle[0]:.1f}"]
            for work, (mean, high) in {"nothing to do": idle, **busy}.items()
        ],
    )
