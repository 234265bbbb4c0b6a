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
import time
from collections import Counter
from dataclasses import dataclass, field

from contrib.testbed import Testbed
from tests.faults import workload
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

SLAVES = [f"slave-{number}" for number in range(1, 5)]
MOUNTS = ["mount", "mount-2"]
WORKERS = 3
FAULTS_AT_ONCE = 2
FAULTS_PER_VICTIM = 25
# Short enough that the longer faults outlast each of them.
SETTINGS = {"master": {"repair_grace": 2, "session_timeout": 4}, "admin": {"deadline": 8}}
SHORT, LONG = (0.1, 1.0), (6.0, 12.0)


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


class Faults:
    """Each fault returns what it harmed and how to undo that, or None if it has no target."""

    def __init__(self, cluster, chance):
        self.cluster = cluster
        self.chance = chance
        self.victim = chance.choice(SLAVES)
        self.drained = None
        self.active = []  # when it ends, what is harmed, how to undo it
        self.kinds = {
            "kill a slave": lambda: self._kill(self._one_of(SLAVES)),
            "kill the master": lambda: self._kill(self._one_of(["master"])),
            "kill a mount": lambda: self._kill(self._one_of(MOUNTS)),
            "kill everything": self._kill_everything,
            "freeze a slave": lambda: self._freeze(self._one_of(SLAVES)),
            "freeze the master": lambda: self._freeze(self._one_of(["master"])),
            "freeze a mount": lambda: self._freeze(self._one_of(MOUNTS)),
            "flip stored bytes": lambda: self._damage(_flip),
            "truncate stored bytes": lambda: self._damage(os.truncate),
            "delete stored bytes": lambda: self._damage(lambda path, _: path.unlink()),
            "steer the copies": self._steer,
        }
        if cluster.testbed:
            self.kinds["cut the link"] = self._cut

    def inflict(self, kind, seconds):
        """Returns what it did."""
        harmed_now = {service for _, harmed, _ in self.active for service in harmed}
        for service in {*self.cluster.services(), *MOUNTS} - harmed_now:
            assert self.cluster.is_running(service), f"{service} has died of itself"
        while len(self.active) >= FAULTS_AT_ONCE or not (fault := self.kinds[kind]()):
            self._end_next()
        harmed, undo = fault
        if undo is None:
            return f"{kind}: {' '.join(harmed)}"
        self.active.append((time.monotonic() + seconds, harmed, undo))
        return f"{kind}: {' '.join(harmed)}, for {seconds:.1f} s"

    def pause(self, seconds):
        end = time.monotonic() + seconds
        while any(fault[0] < end for fault in self.active):
            self._end_next()
        time.sleep(max(0, end - time.monotonic()))

    def end_all(self):
        while self.active:
            self._end_next()

    def _end_next(self):
        fault = min(self.active, key=lambda fault: fault[0])
        time.sleep(max(0, fault[0] - time.monotonic()))
        self.active.remove(fault)
        fault[2]()

    def _one_of(self, targets):
        target = self.chance.choice(targets)
        return [] if any(target in harmed for _, harmed, _ in self.active) else [target]

    def _kill(self, services):
        def restart():
            # Not waiting until they are ready, as another fault may keep them from the master.
            for service in services:
                self.cluster.launch(service)

        if services:
            self.cluster.kill(*services)
        return services and (services, restart)

    def _kill_everything(self):
        self.end_all()
        return self._kill([*self.cluster.services(), *MOUNTS])

    def _freeze(self, services):
        if services:
            self.cluster.freeze(*services)
        return services and (services, lambda: self.cluster.thaw(*services))

    def _cut(self):
        if link := self._one_of(["link"]):
            self.cluster.testbed.cut(2)
        return link and (link, self.cluster.testbed.heal)

    def _damage(self, harm):
        chance = random.Random(self.chance.random())  # the files at hand do not sway later faults

        def harm_some():
            files = stored_files(self.cluster, self.victim)
            harmed = 0
            for path in chance.sample(files, min(3, len(files))):
                with contextlib.suppress(FileNotFoundError):
                    if size := path.stat().st_size:
                        harm(path, chance.randrange(size))
                        harmed += 1
            return harmed

        if not harm_some():
            self.end_all()
            self.cancel_drain()
            wait_for(harm_some, f"{self.victim} to hold something")
        return [self.victim], None

    def _steer(self):
        """The copying and trimming that this starts goes on through the faults that follow."""

        def set_count():
            with contextlib.suppress(OSError), workload.entered(self.cluster.mount, ".") as root:
                os.setxattr(root, "user.sector.replication", b"%d" % count)
                return True

        count, slave = self.chance.choice([2, 3]), self.chance.choice(SLAVES)
        self.end_all()
        wait_for(set_count, "the mount")
        self.cancel_drain()
        self.drained = slave
        self.cluster.sector("drain", slave, check=False)  # it complains if a slave is not yet back
        return [f"{count} copies, none on {slave}"], None

    def cancel_drain(self):
        def cancel():
            return not self.cluster.sector("drain", slave, "--cancel", check=False).returncode

        slave, self.drained = self.drained, None
        if slave:
            wait_for(cancel, "the master")


def _flip(path, position):
    with workload.opened(path, os.O_RDWR) as file:
        os.pwrite(file, bytes(byte ^ 0x10 for byte in os.pread(file, 1, position)), position)


def stored_files(cluster, slave):
    store = cluster.folder / slave
    return sorted([*store.glob("packs/*"), *store.glob("extents/*/*")])


def run(seed, count, long_share=0.15, kinds=None, say=print):
    """As root, the slaves and mounts are at two sites in network namespaces of their own."""
    result = Result()
    with contextlib.ExitStack() as stack:
        testbed = stack.enter_context(Testbed(2)) if os.geteuid() == 0 else None
        cluster = Cluster(
            compute=False, slaves=len(SLAVES), sites=2, settings=SETTINGS, testbed=testbed
        )
        mounts = [stack.enter_context(cluster).mount, cluster.add_mount(site=2)]
        (cluster.mount / workload.SHARED).mkdir()
        workers = [_start_worker(stack, f"worker-{n}", seed, mounts) for n in range(WORKERS)]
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
                result.violations += _mend(cluster)
                faults.victim = faults.chance.choice(SLAVES)
            if result.violations:
                break

        faults.end_all()
        faults.cancel_drain()
        for worker in workers:
            _ask(worker)
        result.violations += _mend(cluster)
        cluster.kill(*MOUNTS)  # so that nothing is read from a cache
        cluster.start(MOUNTS)
        for worker in workers:
            report = json.loads(_ask(worker))
            result.calls.update(report["tally"])
            result.violations += report["violations"]
        result.violations += _problems(cluster, "fsck")
        cluster.check_at_end = not result.violations
        if result.violations:
            say(cluster.log_tails(4000))
        else:
            _check_that_all_space_returns(cluster)
    return result


def _start_worker(stack, name, seed, mounts):
    (mounts[0] / name).mkdir()
    command = [sys.executable, workload.__file__, name, str(seed), *mounts]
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
    stores = [cluster.folder / slave for slave in SLAVES]
    wait_for(lambda: not any(any(store.glob("extents/*/*")) for store in stores), "the space")
