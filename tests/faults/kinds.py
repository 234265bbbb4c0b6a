"""The kinds of fault, and the inflicting and undoing of them."""

import contextlib
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from sectorfs.slave.volume.label import LABEL_FILES
from tests.faults import workload
from tests.support import damage
from tests.support.waiting import wait_for

SLAVES = [f"slave-{number}" for number in range(1, 5)]
MOUNTS = ["mount", "mount-2"]
FAULTS_AT_ONCE = 2
DISK_BYTES = 600 << 20
PAGE = 4096
CONTEST_SECONDS = 3  # more than the fault's own length, so that the next faults strike it


class Faults:
    """Each fault returns what it harmed and how to undo that, or None if it has no target."""

    def __init__(self, cluster, chance):
        self.cluster = cluster
        self.chance = chance
        self.victim = chance.choice(SLAVES)
        self.drained = None
        self.active = []  # when it ends, what is harmed, how to undo it
        self.contests = []
        self.restores = 0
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
            "damage a label": lambda: self._damage_stopped(self._flip_a_label),
            "damage a page of a catalog": lambda: self._damage_stopped(self._zero_the_catalog),
            "damage a page of the database": self._damage_the_database,
            "damage the backup": lambda: self._damage(_flip, "blobs/*"),
            "steer the copies": self._steer,
            "follow an appended file": lambda: self._contest("follow"),
            "contest names": lambda: self._contest("claim"),
        }
        if cluster.testbed:
            self.kinds["cut the link"] = self._cut
        if (cluster.folder / SLAVES[0]).is_mount():
            self.kinds["fill a disk"] = lambda: self._fill([chance.choice(SLAVES)])
            self.kinds["fill every disk"] = lambda: self._fill(SLAVES)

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

    def contest_reports(self):
        """Waits for the contests to end, so no other fault may be under way."""
        ended, self.contests = self.contests, []
        return [json.loads(contest.communicate(timeout=120)[0]) for contest in ended]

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

    def _fill(self, slaves):
        def enlarge():
            assert all(_resize(folder, DISK_BYTES) for folder in folders)

        if not self._one_of(["disks"]):
            return None
        folders = [self.cluster.folder / slave for slave in slaves]
        for folder in folders:
            fill_disk(folder)
        return ["disks", *(f"({slave})" for slave in slaves)], enlarge

    def _contest(self, kind):
        self.end_all()  # so that it starts on mounts that work
        mounts = [self.cluster.home / mount for mount in MOUNTS]
        name, seconds = f"contest-{self.chance.randrange(1 << 32)}", CONTEST_SECONDS
        for mount in mounts:
            wait_for(functools.partial(os.path.ismount, mount), "the mounts")
        command = [sys.executable, "-m", "tests.faults.contests", kind, name, str(seconds), *mounts]
        root = Path(__file__).parents[2]
        self.contests.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root))
        return [name], None

    def _damage_stopped(self, harm):
        """Harms what a slave reads when it starts, once it has mended the harm before."""
        self.end_all()
        _await_sound_labels(self.cluster.folder / self.victim)
        fault = self._kill([self.victim])
        harm(self.cluster.folder / self.victim, random.Random(self.chance.random()))
        return fault

    def _flip_a_label(self, store, chance):
        path = store / chance.choice([*LABEL_FILES, "mark"])
        with contextlib.suppress(FileNotFoundError):
            _flip(path, chance.randrange(path.stat().st_size), 1 << chance.randrange(8))

    def _zero_the_catalog(self, store, chance):
        for path in store.glob("catalog.db*"):
            _zero_a_page(path, chance)

    def _damage_the_database(self):
        """The master is to find it, and the way out that it names is to lose nothing."""
        cluster, database = self.cluster, self.cluster.folder / "master" / "metadata.db"
        self.end_all()
        self.cancel_drain()
        wait_for(lambda: not cluster.sector("scrub", "--wait", check=False).returncode, "a backup")
        cluster.stop(["master"])
        pages = damage.pages_of(database, self.chance.choice(["inodes", "entries", "slices"]))
        damage.zero_page(database, pages[int(self.chance.random() * len(pages))])
        cluster.launch("master")
        wait_for(lambda: "is damaged" in cluster.sector("status", check=False).stderr, "the report")
        cluster.sector("restore", "--dir", cluster.folder)
        self.restores += 1
        return ["master"], None

    def _damage(self, harm, *patterns):
        chance = random.Random(self.chance.random())  # the files at hand do not sway later faults

        store = self.cluster.folder / self.victim

        def harm_some():
            files = sorted(
                itertools.chain(*map(store.glob, patterns or ["packs/*", "extents/*/*"]))
            )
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


def _await_sound_labels(store):
    wait_for(lambda: len({(store / name).read_bytes() for name in LABEL_FILES}) == 1, "the label")


def _flip(path, position, bit=0x10):
    with workload.opened(path, os.O_RDWR) as file:
        os.pwrite(file, bytes(byte ^ bit for byte in os.pread(file, 1, position)), position)


def mount_disk(folder):
    """A disk for one slave, whose size can be changed."""
    folder.mkdir(parents=True)
    options = f"size={DISK_BYTES},mode=700"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)


def _resize(folder, size):
    command = ["mount", "-o", f"remount,size={size}", folder]
    return subprocess.run(command, capture_output=True).returncode == 0


def fill_disk(folder):
    def shrink_to_what_it_holds():
        disk = os.statvfs(folder)
        return _resize(folder, (disk.f_blocks - disk.f_bfree) * disk.f_frsize)

    wait_for(shrink_to_what_it_holds, "a disk to be full")


def _zero_a_page(path, chance):
    with workload.opened(path, os.O_RDWR) as file:
        size = os.fstat(file).st_size
        start = chance.randrange(0, size or 1, PAGE)
        os.pwrite(file, bytes(min(PAGE, size - start)), start)
