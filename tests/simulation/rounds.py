"""One round: a new cluster, workloads under faults, and then a check of all that is left."""

import contextlib
import logging
import multiprocessing
import os
import random
import resource
import sqlite3
import stat
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import trio

from sectorfs.protocol.cluster import AdminTaskKind, StartAdminTask, WatchAdminTask
from sectorfs.protocol.namespace import ROOT_INO
from tests.simulation import environment
from tests.simulation.cluster import Cluster
from tests.simulation.faults import Faults
from tests.simulation.network import Network
from tests.simulation.scheduler import Scheduler, Threads
from tests.simulation.trace import Broken, Trace
from tests.simulation.workloads import WORKLOADS
from tests.simulation.workloads.base import may_fail

START_SECONDS = 1.0
RECOVERY_SECONDS = 6.0  # from the last fault's end, after which no call may fail
PATIENCE_SECONDS = 120.0  # for each stage after the faults


@dataclass
class Result:
    broken: str  # the promise and the evidence, or nothing
    digest: str
    counts: Counter
    seconds: float  # simulated


def run_round(seed, faults, workloads=tuple(WORKLOADS), verbose=False):
    """In a process of its own, which ends without cleaning up after its daemons."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="simulation-", dir="/dev/shm") as folder, ours:
        child = multiprocessing.get_context("fork").Process(
            target=lambda: World(seed, Path(folder), theirs, verbose).run(faults, workloads)
        )
        with theirs:
            child.start()
        try:
            return ours.recv()
        finally:
            child.kill()
            child.join()


class World:
    """All that one round is made of. Its every choice comes from the seed."""

    def __init__(self, seed, folder, results, verbose):
        self.seed = seed
        self.folder = folder
        self.chance = random.Random(seed)
        self.scheduler = Scheduler(self.chance)
        self.trace = Trace(self.scheduler, self.fail, verbose)
        self.network = Network(self.scheduler, self.chance, self.trace)
        self.cluster = Cluster(self)
        self._results = results
        self._is_calm = False
        logging.basicConfig(handlers=[self.trace], level="INFO" if verbose else "ERROR", force=True)

    def run(self, faults, workloads):
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

        async def main():
            await self._or_fail(self._play, faults, workloads)
            self._end("")

        threads = Threads(self.scheduler, self.chance)
        environment.run(main, self.scheduler, threads, self.network, self.seed)

    def fail(self, broken):
        self._end(str(broken))

    def _end(self, broken):
        sys.stdout.flush()
        self._results.send(Result(broken, self.trace.digest, self.trace.counts, self.scheduler.now))
        os._exit(0)

    async def _or_fail(self, function, *arguments):
        try:
            await function(*arguments)
        except Broken as broken:
            self.fail(broken)
        except OSError:
            self.fail(Broken("faults cause no error but EIO", traceback.format_exc()))
        except Exception:
            self._end(f"the simulation itself failed: {traceback.format_exc()}")

    async def _play(self, count, names):
        self.cluster.start()
        await trio.sleep(START_SECONDS)
        program = await self.cluster.program()
        workloads = [
            WORKLOADS[name](self, await program.mkdir(ROOT_INO, name.encode())) for name in names
        ]
        faults = Faults(self)
        async with trio.open_nursery() as nursery:
            for workload in workloads:
                for step, mean_pause in workload.actors():
                    nursery.start_soon(self._or_fail, self._repeat, step, mean_pause)
            await faults.inflict(count)
            self._is_calm = True
            if self.chance.random() < 0.5:
                self._lose_all_power()
            nursery.cancel_scope.deadline = faults.all_end_at + PATIENCE_SECONDS
        if nursery.cancel_scope.cancelled_caught:
            raise Broken("no call hangs", "one has not returned, long after the last fault")
        await trio.sleep_until(max(faults.all_end_at, self.scheduler.now) + RECOVERY_SECONDS)
        for workload in workloads:
            await self._in_time(workload.verify)
        for slave in self.cluster.slaves:
            slave.stays_down = False
            slave.start()
        await trio.sleep(START_SECONDS)
        await self._in_time(self._check_fsck)
        await self._in_time(self._check_that_space_returns)

    def _lose_all_power(self):
        """One slave stays down while the files are read, since each must be on two."""
        missing = self.chance.choice(self.cluster.slaves)
        missing.stays_down = True
        self.trace.note("FAULT", f"all hosts lose power, and {missing.name} stays down")
        for host in self.cluster.hosts:
            host.crash(power_lost=True)
        self.cluster.start()

    async def _repeat(self, step, mean_pause):
        while not self._is_calm:
            with may_fail():
                await step()
            await trio.sleep(self.chance.expovariate(1 / mean_pause))

    async def _in_time(self, stage):
        try:
            with trio.move_on_after(PATIENCE_SECONDS):
                return await stage()
        except OSError as error:
            promise = "all can be read once the cluster has recovered"
            raise Broken(promise, traceback.format_exc()) from error
        raise Broken("no call hangs", f"{stage.__qualname__} has not ended")

    async def _check_fsck(self):
        async def fsck(client):
            started = await client.call(StartAdminTask(AdminTaskKind.FSCK))
            while not (progress := await client.call(WatchAdminTask(started))).finished:
                pass
            return progress

        progress = await self.cluster.administer(fsck)
        if progress.problems or progress.quarantine:
            raise Broken("fsck is clean", f"{progress.problems} {progress.quarantine}")

    async def _check_that_space_returns(self):
        program = await self.cluster.program()
        await _remove_all(program, ROOT_INO)
        await _remove_all(program, (await program.stat(ROOT_INO, b".trash")).ino)
        for _ in range(int(PATIENCE_SECONDS / 2)):
            await trio.sleep(1)
            held = {slave.name: _extents_on(slave) for slave in self.cluster.slaves}
            if not any(held.values()):
                return
        raise Broken("all space returns", f"no file is left, and the slaves hold {held}")


async def _remove_all(program, folder):
    for name, ino in (await program.listdir(folder)).items():
        if name in (b".", b"..", b".jobs"):
            continue
        if stat.S_ISDIR((await program.stat(folder, name)).mode):
            await _remove_all(program, ino)
            await _past_reported_losses(program.rmdir, folder, name)
        else:
            await _past_reported_losses(program.unlink, folder, name)


async def _past_reported_losses(remove, folder, name):
    """After a loss in an `fsync` folder, the next change of each folder and file in it fails."""
    for _ in ("the folder's report", "the file's"):
        with may_fail():
            return await remove(folder, name)
    return await remove(folder, name)


def _extents_on(slave):
    """By the slave's own catalog, so that those which the master has forgotten count too."""
    with tempfile.TemporaryDirectory(dir=slave.disk.folder.parent) as copy:
        for path in slave.disk.folder.glob("data/catalog.db*"):  # the slave has it locked
            Path(copy, path.name).write_bytes(path.read_bytes())
        with contextlib.closing(sqlite3.connect(Path(copy, "catalog.db"))) as catalog:
            return [row[0].hex() for row in catalog.execute("SELECT id FROM extents")]
