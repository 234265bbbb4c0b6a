import itertools
from collections import Counter

import pytest

from sectorfs.errors import SectorError
from sectorfs.master.replicas import rebalance, retirement
from sectorfs.master.replicas.topology import Topology
from tests.master.replicas.simulation import GRACE, MIB, TICK


def settle_watching_the_count(world):
    for _ in range(40):
        world.run(TICK)
        assert world.least_margin() >= 0
    world.settle()


def test_120_slaves_in_four_sites_survive_the_loss_of_a_site(make_world):
    world = make_world(sites=4, racks=3, per_rack=10)
    written = [world.write(site=1 + n % 4, extents=1 + n % 3) for n in range(600)]
    world.settle()
    assert all(len(set(world.sites(ino))) == 3 for ino in written)
    at_risk = sum(len(world.disks[name]) for name in world.names_at(2))

    world.sent.clear()
    for name in world.names_at(2):
        world.stop(name)
    assert world.states() == {"healthy", "under-replicated"}
    world.pass_grace()
    assert world.states() == {"healthy"}
    assert all(world.sites(ino) == ["site-1", "site-3", "site-4"] for ino in written)
    assert len(world.sent) == at_risk > 600
    assert max(Counter(target for *_, target in world.sent).values()) < at_risk / 20

    for name in world.names_at(2):
        world.start(name)
    world.settle()
    assert len(world.sent) == at_risk
    assert all(len(set(world.sites(ino))) == len(world.names(ino)) == 3 for ino in written)
    world.assert_disks_match_the_catalog()
    assert not world.complaints()


def test_nothing_is_copied_for_a_slave_that_returns_within_the_grace_period(make_world):
    world = make_world(racks=5)
    ino = world.write()
    world.settle()
    world.sent.clear()
    world.stop(name := min(world.names(ino)))
    world.run(GRACE - 1)
    assert world.health(ino) == "under-replicated"
    world.start(name)
    world.pass_grace()
    assert not world.sent


def test_the_most_endangered_data_goes_first_and_the_rate_holds(make_world):
    world = make_world(racks=4, rate=2 * MIB)
    world.stop("slave-4")
    for _ in range(20):
        world.write()
    world.settle()
    world.start("slave-4")
    urgent = world.extents_of(world.write(extents=5, replication=1))
    world.registry.drain(world.registry.named("slave-4"), True)
    world.settle()
    (last_holder,) = world.disks_with(urgent[0])
    world.stop(min({"slave-1", "slave-2", "slave-3"} - {last_holder}))
    world.pass_grace()
    world.set_policy(world.catalog.files_of(urgent[0])[0], 3)
    world.registry.drain(world.registry.named("slave-4"), False)
    world.sent.clear()
    start = world.now
    world.settle()
    arrivals = [(when, id) for when, id, _, target in world.sent if target.name == "slave-4"]
    second_copies = [min(when for when, id, *_ in world.sent if id == one) for one in urgent]
    assert max(second_copies) < start + 4
    assert len(arrivals) == 25
    assert arrivals[-1][0] - start > 11
    assert world.states() == {"healthy"}


def test_repair_reads_only_the_extents_that_need_it(make_world):
    world = make_world(racks=4)
    world.stop("slave-4")
    for _ in range(300):
        world.write()
    world.settle()
    world.start("slave-4")
    world.stop("slave-1")
    ino = world.write()
    world.settle()
    world.start("slave-1")
    world.settle()
    world.stop("slave-4")
    queries = []
    query = world.store.database.query
    world.store.database.query = lambda *statement: queries.append(1) or query(*statement)
    world.pass_grace()
    assert len(world.names(ino)) == 3
    assert len(queries) < 40


def test_data_crosses_to_a_site_once(make_world):
    world = make_world(sites=2, racks=3)
    world.write(extents=4, replication=6)
    world.settle()
    crossings = [id for _, id, source, to in world.sent if source.location.site != to.location.site]
    assert len(world.sent) == 16
    assert len(crossings) == len(set(crossings)) == 4


def test_a_copy_moves_to_a_site_that_was_down_during_the_write(make_world):
    world = make_world(sites=2, racks=3)
    for name in world.names_at(2):
        world.stop(name)
    ino = world.write(extents=3)
    world.settle()
    assert (world.sites(ino), world.health(ino)) == (["site-1"] * 3, "healthy")
    for name in world.names_at(2):
        world.start(name)
    assert world.health(ino) == "misplaced"
    settle_watching_the_count(world)
    assert world.sites(ino) == ["site-1", "site-1", "site-2"]


def test_a_new_topology_moves_copies(make_world):
    world = make_world(racks=6)
    written = [world.write() for _ in range(20)]
    world.settle()
    world.registry.relocate(Topology("10.0.0.0/8 /near/rack\nslave-6 /far/rack"))
    settle_watching_the_count(world)
    assert all(world.sites(ino) == ["far", "near", "near"] for ino in written)


def test_a_folders_sites_and_count_reach_all_below_that_set_none(make_world):
    world = make_world(sites=4, racks=2)
    top = world.make(folder=True)
    inner = world.make(parent=top, folder=True)
    plain, own = world.write(parent=inner), world.write(parent=inner, replication=3)
    world.settle()
    world.set_policy(top, 1, b"site-3,site-4")
    settle_watching_the_count(world)
    assert world.sites(plain) == ["site-3", "site-4"]
    assert world.sites(own)[1:] == ["site-3", "site-4"]


def test_a_trim_never_leaves_only_a_rotten_copy(make_world):
    for seed in range(6):
        world = make_world(seed=seed)
        (extent,) = world.extents_of(ino := world.write())
        world.settle()
        world.rotten["slave-1"].add(extent)
        world.rotten["slave-2"].add(extent)
        world.set_policy(ino, 1)
        world.run(20)
        assert world.names(ino) == {"slave-3"}


def test_a_trim_is_called_off_if_the_count_is_raised_meanwhile(make_world):
    world = make_world()
    ino = world.write()
    world.settle()
    world.set_policy(ino, 1)
    (order,) = world.state.planner.plan(world.now)
    world.set_policy(ino, 3, walk=False)
    world.state.planner.verified(order, (), world.now)
    world.settle()
    assert not world.deleted


def test_a_trimmed_copy_is_spared_if_the_one_that_was_to_stay_is_lost_first(make_world):
    world = make_world(racks=2)
    ino = world.write()
    world.set_policy(ino, 1)
    (order,) = world.state.planner.plan(world.now)
    world.state.planner.verified(order, (), world.now)
    world.stop(order.remaining[0].name)
    world.settle()
    assert not world.deleted
    assert (world.names(ino), world.health(ino)) == ({order.slave.name}, "healthy")


def test_the_last_copy_is_kept_even_if_it_is_bad(make_world):
    world = make_world()
    (extent,) = world.extents_of(ino := world.write(replication=1))
    world.rotten[name := min(world.names(ino))].add(extent)
    world.scrub()
    world.run(10)
    assert world.health(ino) == "lost"
    assert extent in world.disks[name]
    world.registry.drain(slave := world.registry.named(name), True)
    world.run(10)
    assert "damaged" in retirement.drain_progress(world.state, slave).problems[0]
    with pytest.raises(SectorError):
        retirement.check_forgettable(world.state, slave)
    world.remove(ino)
    world.settle()
    assert not world.disks[name]


def test_a_drain_empties_a_slave_without_lowering_any_count(make_world):
    world = make_world(racks=4)
    for replication in (1, 2, 3) * 8:
        world.write(replication=replication)
    world.settle()
    slave = world.registry.named("slave-2")
    with pytest.raises(SectorError, match="sector drain"):
        retirement.check_forgettable(world.state, slave)
    world.registry.drain(slave, True)
    assert not retirement.drain_progress(world.state, slave).finished
    settle_watching_the_count(world)
    progress = retirement.drain_progress(world.state, slave)
    assert (progress.finished, progress.problems, world.disks["slave-2"]) == (True, [], {})


@pytest.mark.parametrize(
    ("shape", "sites", "obstacle"),
    [
        ({"racks": 3}, b"", "wants 3 copies"),
        ({"sites": 4, "racks": 1}, b"site-1", "want a copy in site-1"),
        ({"racks": 3, "capacity": 8 * MIB}, b"", "no room"),
    ],
)
def test_a_drain_that_cannot_end_says_why_and_keeps_the_data(make_world, shape, sites, obstacle):
    world = make_world(**shape)
    ino = world.write(length=6 * MIB)
    world.set_policy(ino, sites=sites)
    world.settle()
    if "capacity" in shape:
        world.capacity["slave-4"] = 2 * MIB
        world.start("slave-4", "10.1.4.1")
    world.registry.drain(slave := world.registry.named("slave-1"), True)
    world.run(10)
    world.settle()
    assert obstacle in retirement.drain_progress(world.state, slave).problems[0]
    assert "slave-1" in world.names(ino)


def test_a_dead_slave_with_a_last_copy_is_not_forgotten_lightly(make_world):
    world = make_world()
    (slave,) = world.holders(world.write(replication=1))
    world.stop(slave.name)
    with pytest.raises(SectorError, match="--force"):
        retirement.check_forgettable(world.state, slave)


def test_a_rebalance_moves_whole_files_to_new_slaves_and_keeps_their_spread(make_world):
    world = make_world(sites=2, racks=2)
    written = [world.write(site=1 + n % 2, extents=2) for n in range(60)]
    world.settle()
    world.start("slave-5", "10.1.3.1")
    world.start("slave-6", "10.2.3.1")
    for move in filter(None, rebalance.Rebalancer(world.state).moves()):
        rebalance.submit_move(world.state, move)
    settle_watching_the_count(world)
    assert all(54 <= len(disk) <= 66 for disk in world.disks.values())
    assert all(len(world.names(ino)) == 3 for ino in written)
    assert world.states() == {"healthy"}


def test_a_rebalance_counts_a_slave_that_has_yet_to_hear_that_its_drain_is_cancelled(make_world):
    world = make_world(racks=3)
    for _ in range(24):
        world.write()
    world.settle()
    slave = world.registry.named("slave-1")
    world.registry.drain(slave, True)
    world.run(TICK)
    world.registry.drain(slave, False)
    world.start("slave-4", "10.1.4.1")
    assert slave.vitals.draining
    for move in filter(None, rebalance.Rebalancer(world.state).moves()):
        rebalance.submit_move(world.state, move)
    world.settle()
    assert [len(disk) for disk in world.disks.values()] == [18] * 4


def test_a_rebalance_splits_a_file_that_is_too_large_to_move_whole(make_world):
    world = make_world(racks=3)
    ino = world.write(extents=60, length=32 * MIB, replication=1)
    world.settle()
    for move in filter(None, rebalance.Rebalancer(world.state).moves()):
        rebalance.submit_move(world.state, move)
    settle_watching_the_count(world)
    holders = [min(world.disks_with(piece.extent)) for piece in world.layout(ino).slices]
    assert [19 <= len(list(run)) <= 22 for _, run in itertools.groupby(holders)] == [True] * 3


@pytest.mark.parametrize("seed", range(8))
def test_random_trouble_loses_nothing_and_ends_in_order(make_world, seed):
    run_random_trouble(make_world(sites=2, racks=2, per_rack=2, seed=seed), steps=250)


@pytest.mark.parametrize("seed", range(3))
def test_random_trouble_ends_with_copies_on_different_hosts(make_world, seed):
    world = make_world(sites=2, racks=1, per_rack=2, seed=seed)
    for number in range(4):
        world.start(f"disk-{number}", world.hosts["slave-1"])
    run_random_trouble(world, steps=150)
    for holders, policy in world.catalog.counts:
        hosts = {slave.domain for slave in world.registry.among(holders)}
        assert len(hosts) == min(policy.replication or 3, 4)


def run_random_trouble(world, steps):
    world.failure_rate = 0.1
    chance, written = world.random, []

    def sound_copies(extent):
        return [
            name for name in sorted(world.disks_with(extent)) if extent not in world.rotten[name]
        ]

    def damage():
        extent = chance.choice(world.extents_of(chance.choice(written)))
        recorded = world.registry.among(world.catalog.find(extent).cohort.holders)
        names = [slave.name for slave in recorded if slave.name in sound_copies(extent)]
        if len(names) > 2 and extent not in world.state.planner.in_flight:
            if chance.random() < 0.5:
                world.rotten[chance.choice(names)].add(extent)
            else:
                del world.disks[chance.choice(names)][extent]

    def flip():
        slave = world.registry.named(chance.choice(list(world.hosts)))
        if not slave.up:
            world.start(slave.name)
        elif len(world.registry.live()) > 4:
            world.stop(slave.name)

    def restart_master():
        live = [slave.name for slave in world.registry.live()]
        world.stop_master()
        world.start_master(live)

    def skip_ahead():
        world.now += GRACE

    actions = {
        lambda: written.append(world.write(site=chance.randint(1, 2), extents=2)): 6,
        lambda: written.append(world.clone(chance.choice(written))): 1,
        lambda: len(written) > 1 and world.remove(written.pop(chance.randrange(len(written)))): 3,
        lambda: world.set_policy(chance.choice(written), chance.randint(1, 5)): 5,
        damage: 4,
        flip: 6,
        world.scrub: 3,
        skip_ahead: 2,
        restart_master: 0.5,
    }
    written.append(world.write())
    for action in chance.choices(list(actions), list(actions.values()), k=steps):
        action()
        world.run(TICK)
        extents = itertools.chain.from_iterable(map(world.extents_of, written))
        assert all(map(sound_copies, extents))

    world.failure_rate = 0
    for name in world.hosts:
        if not world.registry.named(name).up:
            world.start(name)
    world.scrub()
    world.pass_grace()
    world.pass_grace()
    assert world.states() == {"healthy"}
    assert world.least_margin() == 0
    for cohort in world.catalog.counts:
        assert len(cohort.holders) == (cohort.policy.replication or 3)
    world.assert_disks_match_the_catalog()
    assert not any(world.rotten.values())
    assert not world.complaints()


def test_lowering_the_count_of_10000_files_never_holds_the_master_for_long(make_world):
    world = make_world()
    folder = world.make(folder=True)
    for _ in range(10_000):
        ino = world.make(parent=folder)
        world.commit(ino, world.upload(ino, length=100, copies=3))
    world.settle()
    world.set_policy(folder, 2, walk=False)

    statements = [0]  # in each stretch between two chances to answer a request
    query = world.store.database.query

    def count(*statement):
        statements[-1] += 1
        return query(*statement)

    world.store.database.query = count
    for _ in world.state.policies.walk():
        statements.append(0)
    while not world.state.planner.is_idle:
        world.now += TICK
        for order in world.state.planner.plan(world.now):
            statements.append(0)
            world.state.planner.verified(order, (), world.now)
        statements.append(0)
    assert sum(world.catalog.held_counts.values()) == 20_000
    assert max(statements) < 2000


def test_a_revoked_slave_gets_no_grace_and_no_readers(make_world):
    world = make_world(racks=4)
    ino = world.write()
    world.settle()
    stolen = world.holders(ino)[0]
    stolen.revoked = True
    world.stop(stolen.name)
    world.run(5)
    assert len(world.names(ino)) == 3
    assert stolen.id not in world.layout(ino).slices[0].slaves


def test_the_same_holds_on_postgresql(make_world, postgres):
    def make_small_world(**shape):
        return make_world(database=postgres.new_database(), capacity=60 * MIB, **shape)

    test_a_folders_sites_and_count_reach_all_below_that_set_none(make_small_world)
    run_random_trouble(make_small_world(sites=2, racks=4, per_rack=2), steps=60)
