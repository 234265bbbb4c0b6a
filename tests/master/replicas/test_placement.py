import errno
from collections import Counter

import pytest

from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.cluster import Vitals
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO
from tests.master.replicas.simulation import MIB, client_at


def place(world, ino=ROOT_INO, site=1, near="", replication=0, name=b""):
    return world.state.extent_manager.place(ino, client_at(site), near, replication, name)


def test_the_first_copies_are_at_the_writers_site_in_two_racks(make_world):
    world = make_world(sites=3, racks=2, per_rack=3)
    for site in (1, 2, 3):
        holders = world.holders(world.write(site=site))
        assert {str(s.location) for s in holders} == {f"/site-{site}/rack-{n}" for n in (1, 2)}


@pytest.mark.parametrize(("sites", "racks"), [(1, 3), (2, 2), (3, 1), (4, 2)])
def test_copies_end_up_over_sites_and_then_racks(make_world, sites, racks):
    world = make_world(sites=sites, racks=racks, per_rack=2)
    written = [world.write() for _ in range(20)]
    world.settle()
    for ino in written:
        assert len({slave.location for slave in world.holders(ino)}) == len(world.names(ino)) == 3
        assert len(set(world.sites(ino))) == min(3, sites)
        assert "site-1" in world.sites(ino)


def test_a_files_extents_and_its_index_share_their_slaves(make_world):
    world = make_world(sites=2, racks=3, per_rack=3)
    pairs = []
    for number in range(10):
        data = world.write(b"%d.dat" % number, extents=6)
        world.run(number % 3)
        world.commit(data, world.upload(data))
        pairs.append((data, world.write(b"%d.dat.idx" % number)))
    world.settle()
    assert all(world.names(data) == world.names(index) for data, index in pairs)
    assert len({frozenset(world.names(data)) for data, _ in pairs}) > 5


def test_an_append_after_a_restart_goes_to_the_files_slaves(make_world):
    world = make_world(racks=4, per_rack=3)
    ino = world.write()
    world.settle()
    before = world.names(ino)
    world.stop_master()
    world.start_master()
    world.commit(ino, world.upload(ino))
    world.settle()
    assert world.names(ino) == before


def test_a_file_too_large_for_its_slaves_spills_to_others(make_world):
    world = make_world(racks=4, capacity=10 * MIB)
    ino = world.write(extents=25, replication=1)
    assert sorted(map(len, world.disks.values())) == [0, 5, 10, 10]
    assert world.health(ino) == "healthy"


def test_new_files_go_by_free_space_and_load(make_world):
    world = make_world(racks=3)
    one, two, three = world.registry.live()
    world.registry.report(one, Vitals(1 << 40, 3 << 38))
    world.registry.report(two, Vitals(1 << 40, 1 << 38))
    world.registry.report(three, Vitals(1 << 40, 3 << 38, load=32))
    firsts = Counter(place(world).slaves[0].name for _ in range(1000))
    assert 540 < firsts[one.name] < 660
    assert 150 < firsts[two.name] < 250
    assert 150 < firsts[three.name] < 250


def test_a_named_slave_comes_first_and_its_site_next(make_world):
    world = make_world(sites=2, racks=2)
    placement = place(world, near="slave-4", replication=1)
    assert [slave.name for slave in placement.slaves[:2]] == ["slave-4", "slave-3"]
    assert placement.copies == 1


def test_readers_get_their_own_site_first_and_avoid_a_busy_slave(make_world):
    world = make_world(sites=2, racks=2)
    ino = world.write(replication=4)
    world.settle()
    world.registry.report(world.registry.named("slave-3"), Vitals(1 << 40, 1 << 39, load=100))
    world.stop("slave-1")
    assert world.layout(ino, site=2).slices[0].slaves == (4, 3, 2, 1)


def test_one_copy_is_durable_only_if_there_never_was_a_second_slave(make_world):
    world = make_world(racks=1)
    assert place(world).copies == 1
    assert world.health(world.write()) == "healthy"
    world.registry.forget(world.start("slave-2", "10.1.2.1"))
    with pytest.raises(Unreachable, match="needs 2"):
        place(world)


def test_a_full_cluster_refuses_files_but_not_job_results(make_world):
    world = make_world(capacity=100 * MIB)
    for _ in range(3):
        last = world.write(length=32 * MIB)
        world.settle()
    with pytest.raises(SectorError) as refusal:
        place(world)
    assert refusal.value.errno == errno.ENOSPC
    assert world.registry.space() == (3 * 96 * MIB, 0)
    assert place(world, JOBS_INO).copies == 2

    world.remove(last)
    with pytest.raises(Unreachable, match="deleted data"):
        place(world)
    world.settle()
    assert len(place(world).slaves) == 3


def test_a_failing_disk_takes_only_its_own_slave_out_of_writing(make_world):
    world = make_world(racks=4)
    world.registry.report(
        world.registry.named("slave-2"), Vitals(1 << 40, 1 << 40, fault="I/O error")
    )
    written = [world.write() for _ in range(10)]
    world.settle()
    assert all(world.names(ino) == {"slave-1", "slave-3", "slave-4"} for ino in written)


def test_a_disk_that_slaves_share_counts_once(make_world):
    world = make_world()
    for slave in world.registry.live():
        world.registry.report(slave, Vitals(100 * MIB, 54 * MIB, disk="host:1"))
    assert world.registry.space() == (96 * MIB, 50 * MIB)
