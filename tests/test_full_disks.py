"""Slaves whose disks have no byte left, not even for the metadata's backup."""

import os

import pytest

from tests.faults.kinds import fill_disk, mount_disk
from tests.support.cluster import Cluster
from tests.support.trash import turn_trash_off
from tests.support.waiting import wait_for

pytestmark = pytest.mark.needs_root


@pytest.mark.parametrize(("slaves", "has_trash"), [(1, False), (3, False), (3, True)])
def test_deleting_makes_room_and_the_last_copy_waits_for_the_backup_if_it_can(slaves, has_trash):
    def extents():
        return [path for disk in disks for path in disk.glob("extents/*/*")]

    cluster = Cluster(compute=False, slaves=slaves)
    disks = [cluster.folder / f"slave-{number}" for number in range(1, slaves + 1)]
    for disk in disks:
        mount_disk(disk)
    with cluster:
        if not has_trash:
            turn_trash_off(cluster.mount)
        (cluster.mount / "large").write_bytes(os.urandom(20 << 20))
        wait_for(lambda: not cluster.sector("status", "--check", check=False).returncode)
        cluster.sector("scrub", "--wait")  # waits for the backup
        for disk in disks:
            fill_disk(disk)
        (cluster.mount / "large").unlink()
        wait_for(lambda: not extents(), "the space")
        assert slaves == 1 or "ahead of the backup" not in cluster.log_file("master").read_text()
        (cluster.mount / "next").write_bytes(bytes(1 << 20))


def test_no_write_fails_while_the_trash_can_make_room():
    with Cluster(compute=False, slaves=2, settings={"slave": {"capacity": "120M"}}) as cluster:
        for number in range(6):
            (path := cluster.mount / str(number)).write_bytes(content := os.urandom(35 << 20))
            path.unlink()
        kept = sorted(cluster.mount.glob(".trash/*/*"))
        assert kept[0].name != "0" and kept[-1].read_bytes() == content
