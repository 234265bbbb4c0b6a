"""Harms a real cluster while programs use it, and then checks that it kept every promise.

The seed fixes the faults, their order and their lengths, but not how processes are scheduled.
Stored bytes are damaged on one slave at a time, which two durable copies must survive.
"""

import contextlib
import json
import os
import random
import select
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

from contrib.testbed import Testbed
from tests.faults import workload
from tests.faults.kinds import MOUNTS, SLAVES, Faults, mount_disk
from tests.support.cluster import Cluster
from tests.support.trash import empty_trash
from tests.support.waiting import wait_for

WORKERS = 3
FAULTS_PER_VICTIM = 25
# Short enough that the longer faults outlast each of them.
SETTINGS = {"master": {"repair_grace": 2, "session_timeout": 4}, "admin": {"deadline": 8}}
SHORT, LONG = (0.1, 1.0), (6.0, 12.0)


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)

    def add(self, reports):
        for report in reports:
            self.calls.update(report["tally"])
            self.violations += report["violations"]


def run(seed, count, long_share=0.15, kinds=None, say=print, durability="close"):
    """As root, the two sites are network namespaces, and each slave has a disk of its own."""
    result = Result()
    with contextlib.ExitStack() as stack:
        testbed = stack.enter_context(Testbed(2)) if os.geteuid() == 0 else None
        cluster = Cluster(
            compute=False, slaves=len(SLAVES), sites=2, settings=SETTINGS, testbed=testbed
        )
        for slave in SLAVES if testbed else ():
            mount_disk(cluster.folder / slave)
        mounts = [stack.enter_context(cluster).mount, cluster.add_mount(site=2)]
        (cluster.mount / workload.SHARED).mkdir()
        names = [f"worker-{number}" for number in range(WORKERS)]
        workers = [_start_worker(stack, name, seed, durability, mounts) for name in names]
        faults = Faults(cluster, random.Random(seed))
        stack.callback(faults.end_all)
        wait_for(lambda: len(os.listdir(cluster.mount / workload.SHARED)) > 5, "the first files")

        kinds, deck = kinds or list(faults.kinds), []
        for number in range(1, count + 1):
            deck = deck or faults.chance.sample(kinds, len(kinds))
            lengths = LONG if faults.chance.random() < long_share else SHORT
            kind, seconds = deck.pop(), faults.chance.uniform(*lengths)
            say(f"{number}. {faults.inflict(kind, seconds)}")
            result.faults[kind] += 1
            faults.pause(faults.chance.uniform(0.3, 1.5))
            if number % FAULTS_PER_VICTIM == 0 and number < count:
                faults.end_all()
                faults.cancel_drain()
                result.add(faults.contest_reports())
                result.violations += _mend(cluster)
                faults.victim = faults.chance.choice(SLAVES)
            if result.violations:
                break

        faults.end_all()
        faults.cancel_drain()
        result.add(faults.contest_reports())
        for worker in workers:
            _ask(worker)
        result.violations += _mend(cluster)
        cluster.kill(*MOUNTS)  # so that nothing is read from a cache
        cluster.start(MOUNTS)
        result.add(json.loads(_ask(worker)) for worker in workers)
        if faults.restores:  # what was written but not committed just then is in quarantine
            cluster.sector("fsck", "--purge", "--yes")
        result.violations += _problems(cluster, "fsck")
        cluster.check_at_end = not result.violations
        if result.violations:
            say(cluster.log_tails(4000))
        else:
            _check_that_all_space_returns(cluster)
    return result


def _start_worker(stack, name, seed, durability, mounts):
    (mounts[0] / name).mkdir()
    os.setxattr(mounts[0] / name, "user.sector.durability", durability.encode())
    command = [sys.executable, workload.__file__, name, str(seed), durability, *mounts]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker


def _ask(worker):
    print(file=worker.stdin, flush=True)
    assert select.select([worker.stdout], [], [], 120)[0], "a call through a mount hangs"
    return worker.stdout.readline()


def _status(cluster):
    done = cluster.sector("status", "--json", check=False)
    return json.loads(done.stdout) if done.returncode == 0 else None


def _problems(cluster, *command):
    done = cluster.sector(*command, "--json", check=False)
    return json.loads(done.stdout)["problems"] if done.stdout else [done.stderr]


def _mend(cluster):
    def is_whole():
        status = _status(cluster)
        return status and all(slave["state"] == "up" for slave in status["slaves"])

    wait_for(is_whole, "every slave to return")
    if problems := _problems(cluster, "scrub", "--wait"):
        return problems
    wait_for(lambda: _status(cluster)["health"] == "healthy", "repair")
    return []


def _check_that_all_space_returns(cluster):
    for folder in cluster.mount.glob("[!.]*"):
        shutil.rmtree(folder)
    empty_trash(cluster.mount)
    stores = [cluster.folder / slave for slave in SLAVES]
    wait_for(lambda: not any(any(store.glob("extents/*/*")) for store in stores), "the space")
