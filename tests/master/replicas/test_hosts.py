"""A host with several slaves is one failure domain."""

import json
import os

import pytest
import trio

from sectorfs.master.replicas import hosts, overview, retirement
from sectorfs.master.replicas.rebalance import Rebalancer, submit_move
from sectorfs.master.replicas.registry import hosts_of
from sectorfs.master.replicas.topology import Topology
from sectorfs.protocol.cluster import Register, Vitals
from tests.master.replicas.simulation import MIB
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

BIG, SMALL, OTHER = "10.1.1.1", "10.1.1.2", "10.1.1.3"


@pytest.fixture
def make_hosts(make_world):
    def make(*addresses, **options):
        world = make_world(racks=0, **options)
        for number, address in enumerate(addresses, 1):
            world.start(f"slave-{number}", address)
        return world

    return make


def spreads(world, files):
    return {len(hosts_of(world.holders(ino))) for ino in files}


def warnings(world):
    return "\n".join(trio.run(overview.status, world.state).warnings)


def test_the_first_two_copies_and_then_all_three_are_on_different_hosts(make_hosts):
    world = make_hosts(*[BIG] * 14, SMALL, OTHER)
    written = [world.write() for _ in range(30)]
    assert spreads(world, written) == {2}
    world.settle()
    assert spreads(world, written) == {3}
    assert world.states() == {"healthy"} and not warnings(world)
    outage = trio.run(overview.foresee_outage, world.state, [BIG], True)
    assert (len(outage.slaves), outage.lost.extents, outage.single.extents) == (14, 0, 0)


def test_hosts_come_before_racks_that_the_topology_makes_of_one_hosts_disks(make_hosts):
    world = make_hosts(BIG, BIG, BIG, SMALL)
    lines = "slave-1 /a/1\nslave-2 /a/2\nslave-3 /a/3\nslave-4 /a/1"
    world.registry.relocate(Topology(lines))
    written = [world.write() for _ in range(20)]
    world.settle()
    assert spreads(world, written) == {2}


def test_a_trim_and_a_rebalance_keep_the_copies_on_different_hosts(make_hosts):
    world = make_hosts(BIG, BIG, SMALL, OTHER)
    written = [world.write(replication=4) for _ in range(20)]
    world.settle()
    for ino in written:
        world.set_policy(ino, 2)
    world.settle()
    assert spreads(world, written) == {2} and world.least_margin() == 0
    for name in ("new-1", "new-2"):
        world.start(name, BIG)
    for move in filter(None, Rebalancer(world.state).moves()):
        submit_move(world.state, move)
    world.settle()
    assert world.disks["new-1"] and spreads(world, written) == {2}


def test_data_that_a_released_master_left_on_one_host_is_spread(make_hosts):
    world = make_hosts("10.1.1.7", "10.1.1.8", "10.1.1.9")
    written = [world.write() for _ in range(10)]
    world.settle()
    world.start("slave-4", SMALL)
    world.store.write("UPDATE slaves SET host = ? WHERE id < 4", BIG)
    world.store.write("UPDATE slaves SET failure_domain = host")
    world.hosts.update(dict.fromkeys(["slave-1", "slave-2", "slave-3"], BIG))
    world.stop_master()
    world.start_master()
    assert world.states() == {"misplaced"}
    world.settle()
    assert spreads(world, written) == {2} and world.least_margin() == 0


def test_data_that_no_other_host_can_take_is_not_healthy_and_status_says_why(make_hosts):
    world = make_hosts(BIG, BIG, BIG, SMALL)
    small = world.registry.named("slave-4")
    world.registry.report(small, Vitals(100 * MIB, 0))
    ino = world.write()
    world.settle()
    assert world.health(ino) == "misplaced" and "all its copies on one host" in warnings(world)
    world.registry.report(small, Vitals(100 * MIB, 100 * MIB))
    world.settle()
    assert world.health(ino) == "healthy" and not warnings(world)


def test_a_cluster_on_one_host_is_warned_of_until_an_admin_accepts_it(make_hosts):
    world = make_hosts(BIG, BIG, BIG)
    assert f"all slaves are on the host {BIG}" in warnings(world)
    world.registry.shrink()
    assert not warnings(world)

    ino = world.write()
    world.start("slave-4", SMALL)
    world.settle()
    world.stop("slave-4")
    world.registry.forget(world.registry.named("slave-4"))
    world.settle()
    assert world.health(ino) == "misplaced" and "all slaves are on" in warnings(world)


def test_the_last_other_host_is_drained_only_once_an_admin_accepts_one(make_hosts):
    world = make_hosts(BIG, BIG, BIG, SMALL, SMALL)
    written = [world.write() for _ in range(10)]
    world.settle()
    leaving = world.registry.meant_by(SMALL)
    for slave in leaving:
        world.registry.drain(slave, True)
    world.settle()
    assert "would be on the host" in retirement.joint_progress(world.state, leaving).problems[0]
    assert spreads(world, written) == {2}
    world.registry.shrink()
    world.settle()
    progress = retirement.joint_progress(world.state, leaving)
    assert (progress.finished, progress.problems, spreads(world, written)) == (True, [], {1})


@pytest.mark.parametrize(
    ("advertised", "resolved", "origin", "domain"),
    [
        ("", [], BIG, BIG),
        (SMALL, [], BIG, SMALL),
        ("node1", [OTHER, SMALL], BIG, SMALL),
        ("node1", [BIG, OTHER], OTHER, OTHER),
        ("head", ["127.0.1.1"], BIG, BIG),
        ("unknown", [], BIG, "unknown"),
    ],
)
async def test_a_host_is_known_by_its_address_however_it_is_advertised(
    monkeypatch, advertised, resolved, origin, domain
):
    async def resolve(name):
        return resolved

    monkeypatch.setattr(hosts, "_resolve", resolve)
    request = Register(b"store", 1, Vitals(1, 1), advertised)
    assert await hosts.failure_domain_of(request, origin) == domain


def test_any_name_of_a_host_stands_for_all_its_slaves(make_hosts):
    world = make_hosts(BIG, SMALL)
    world.registry.join("slave-3", BIG, Register(b"", 1, Vitals(1, 1), "node1", failure_domain=BIG))
    for name in (BIG, "Node1"):
        assert [slave.name for slave in world.registry.meant_by(name)] == ["slave-1", "slave-3"]


def test_a_line_that_names_a_slave_places_all_that_runs_on_its_host(make_hosts):
    world = make_hosts(BIG, SMALL, SMALL)
    world.registry.join("slave-4", OTHER, Register(b"store", 1, Vitals(1, 1), "10.9.0.1"))
    lines = "10.0.0.0/8 /chicago/1\nslave-2 /baltimore/1\nslave-4 /delft/1\n"
    world.registry.relocate(Topology(lines))
    assert world.registry.named("slave-3").location.site == "baltimore"
    clients = [BIG, SMALL, f"::ffff:{SMALL}", OTHER, "10.9.0.1", "10.5.5.5"]
    sites = [world.registry.locate(client).site for client in clients]
    assert sites == ["chicago", "baltimore", "baltimore", "delft", "delft", "chicago"]
    world.registry.relocate(Topology(f"{lines}{SMALL} /elsewhere/1"))
    assert world.registry.locate(SMALL).site == "elsewhere"


def test_real_slaves_are_written_to_foreseen_drained_and_forgotten_by_host():
    def holders(path):
        lines = os.getxattr(path, "user.sector.replicas").decode().splitlines()
        return {line.split()[0] for line in lines}

    def is_sound():
        return cluster.sector("status", "--check", check=False).returncode == 0

    settings = {f"slave-{number}": {"failure_domain": "Big"} for number in (1, 2, 3)}
    with Cluster(compute=False, slaves=5, settings=settings) as cluster:
        paths = [cluster.mount / str(number) for number in range(12)]
        for path in paths:
            path.write_bytes(os.urandom(1000))
            assert holders(path) & {"slave-4", "slave-5"}
        cluster.kill("slave-4", "slave-5")
        paths.append(cluster.mount / "meanwhile")
        paths[-1].write_bytes(b"one host is left")
        assert "all its copies on one host" in cluster.sector("status").stdout
        cluster.up()
        wait_for(is_sound, "the copies to be spread")
        assert all(holders(path) > {"slave-4", "slave-5"} for path in paths)
        for slave in ("slave-4", "slave-5"):
            blobs = cluster.folder / slave / "blobs"
            wait_for(lambda blobs=blobs: len(os.listdir(blobs)) > 1, f"the backup on {slave}")
        foreseen = json.loads(cluster.sector("status", "--json", "--without", "big").stdout)
        assert foreseen["slaves"] == ["slave-1", "slave-2", "slave-3"]

        assert "sector shrink" in cluster.sector("drain", "big", "--wait", check=False).stderr
        assert "2 slaves on 2 hosts" in cluster.sector("shrink").stdout
        cluster.sector("drain", "big", "--wait")
        assert cluster.sector("forget", "big").stdout == "big is forgotten.\n"
        assert all(holders(path) == {"slave-4", "slave-5"} for path in paths)
        assert is_sound()
