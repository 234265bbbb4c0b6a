"""A power cut: each service has a disk of its own, which drops all that was not yet synced."""

import contextlib
import fcntl
import os
import random
import struct
import subprocess
import threading

import pytest

from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.needs_root,
    pytest.mark.skipif(not os.path.exists("/dev/loop-control"), reason="needs loop devices"),
]

EXT4_IOC_SHUTDOWN = 0x8004587D
WITHOUT_FLUSHING = struct.pack("I", 2)
SIZES = [1, 4096, 100_000, 300_000, 2_000_000]


class Disk:
    def __init__(self, image, place):
        self.image, self.place = image, place
        place.mkdir(parents=True)
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image, "256M"], check=True)

    def mount(self):
        # Nothing reaches the disk by itself: no timed commit, and no flush after a rename.
        options = "loop,commit=3600,noauto_da_alloc"
        subprocess.run(["mount", "-o", options, self.image, self.place], check=True)

    def cut_power(self):
        descriptor = os.open(self.place, os.O_RDONLY)
        fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING)
        os.close(descriptor)

    def restore_power(self):
        # As a new device, since another mount namespace may be keeping the dead one alive.
        self.unmount()
        successor = self.image.with_name(f"{self.image.name}+")
        subprocess.run(["cp", "--sparse=always", self.image, successor], check=True)
        self.image.unlink()
        self.image = successor
        self.mount()

    def unmount(self):
        wait_for(lambda: subprocess.run(["umount", self.place]).returncode == 0, "umount")


class MortalCluster(Cluster):
    """The services of the kind `careless` run with an fsync that does nothing."""

    def __init__(self, images, careless=None):
        super().__init__(compute=False, slaves=2, settings={"admin": {"deadline": 5}})
        self.storage = ["master", "slave-1", "slave-2"]
        self.disks = [Disk(images / name, self.folder / name) for name in self.storage]
        self._careless, self._library = careless, images / "careless.so"
        source = "int fsync(int d) { return 0; } int fdatasync(int d) { return 0; }"
        command = ["gcc", "-shared", "-o", self._library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        for disk in self.disks:
            disk.mount()

    def launch(self, service):
        with pytest.MonkeyPatch.context() as patch:
            if self._careless and service.startswith(self._careless):
                patch.setenv("LD_PRELOAD", str(self._library))
            return super().launch(service)

    def cut_power(self):
        for service in self.storage:
            self.freeze(service)
        for disk in self.disks:
            disk.cut_power()
        self.kill(*self.storage, "mount")
        for disk in self.disks:
            disk.restore_power()
        self._careless = None

    def remove(self):
        self.kill(*filter(self.is_running, self.storage))
        for disk in self.disks:
            disk.unmount()
        super().remove()


def keep_writing(mount, acknowledged, seed):
    chance = random.Random(seed)
    with contextlib.suppress(OSError):
        while True:
            name, content = f"{chance.random()}", chance.randbytes(chance.choice(SIZES))
            (mount / f"{name}.new").write_bytes(content)
            (mount / f"{name}.new").rename(mount / name)
            acknowledged[name] = content


def lost_in_a_power_cut(cluster, seed):
    """The files that were acknowledged, and do not read back."""
    acknowledged = {}
    writers = [
        threading.Thread(target=keep_writing, args=(cluster.mount, acknowledged, f"{seed}/{n}"))
        for n in range(3)
    ]
    for writer in writers:
        writer.start()
    wait_for(lambda: len(acknowledged) > 30, "some writes")
    cluster.cut_power()
    for writer in writers:
        writer.join()
    cluster.up()
    for name, content in acknowledged.items():
        try:
            if (cluster.mount / name).read_bytes() != content:
                yield name
        except OSError:
            yield name


def test_nothing_acknowledged_is_lost(tmp_path):
    with MortalCluster(tmp_path) as cluster:
        for seed in range(2):
            assert list(lost_in_a_power_cut(cluster, seed)) == []
            cluster.sector("scrub", "--wait")


@pytest.mark.parametrize("careless", ["slave", "master"])
def test_the_power_cut_catches_a_missing_fsync(tmp_path, careless):
    with MortalCluster(tmp_path, careless) as cluster:
        cluster.check_at_end = False
        # So that it is users' data that goes missing, and not the set-up.
        for disk in cluster.disks:
            subprocess.run(["sync", "--file-system", disk.place], check=True)
        assert next(lost_in_a_power_cut(cluster, seed=0), None)
