import random
from collections import Counter

import pytest

from sphered.scheduler.assignment import TICK
from sphered.scheduler.work import StageQueue
from tests.scheduler.simulation import MEGABYTE, Simulation, make_nodes


def test_a_segment_runs_on_the_node_that_holds_it():
    sim = Simulation(make_nodes(4))
    queue = StageQueue(1, 1)
    works = [sim.submit(queue, 1.0, [node]) for node in reversed(sim.nodes)]
    sim.run()
    assert [sim.winners[work].node for work in works] == sim.nodes[::-1]


def test_a_segment_that_cannot_be_local_goes_to_the_rack_then_the_site_then_anywhere():
    holder, far, same_site, same_rack = nodes = make_nodes(4)
    for node, location in zip(nodes, ["/a/1", "/b/1", "/a/2", "/a/1"], strict=True):
        node.location = location
    sim = Simulation(nodes)
    sim.stage(4, 10.0, [holder])
    sim.run()
    assert [attempt.node for attempt in sim.started] == [holder, same_rack, same_site, far]


def test_a_short_wait_is_preferred_to_a_transfer():
    sim = Simulation(make_nodes(2))
    sim.stage(3, 0.02, sim.nodes[:1])
    sim.run()
    assert sim.local_share() == 1


def test_data_on_a_slave_with_no_spe_host_is_read_from_elsewhere_at_once():
    *nodes, absent = make_nodes(3)
    sim = Simulation(nodes)
    sim.stage(2, 1.0, [absent])
    assert sim.run() == pytest.approx(1.0)


def test_different_files_are_read_at_once_unless_an_spe_would_be_idle():
    sim = Simulation(make_nodes(1, slots=3))
    queue = StageQueue(1, 1)
    for file in "aaaabb":
        sim.submit(queue, 1.0, sim.nodes, file)
    sim.run(until=0.5)
    assert [attempt.work.file for attempt in sim.started] == ["a", "b", "a"]


@pytest.mark.parametrize("segments", [10, 100])
def test_ten_spes_are_nine_times_as_fast_as_one_though_three_hold_the_data(segments):
    def seconds(spes):
        sim = Simulation(make_nodes(spes))
        sim.stage(segments, 30 / segments, sim.nodes[:3])
        return sim.run()

    assert seconds(1) / seconds(10) >= 9


@pytest.mark.parametrize("seed", range(5))
def test_over_nine_tenths_are_read_locally_with_one_copy_on_six_slaves(seed):
    chance, sim, queue = random.Random(seed), Simulation(make_nodes(6)), StageQueue(1, 1)
    for node, files in zip(sim.nodes, [7, 8, 10, 10, 12, 13], strict=True):
        for _ in range(files):
            sim.submit(queue, chance.uniform(0.1, 0.2), [node])
    assert sim.run() < 2
    assert sim.local_share() > 0.9


@pytest.mark.parametrize("seed", range(2))
def test_120_nodes_in_four_sites_finish_through_deaths_freezes_and_slow_nodes(seed):
    chance = random.Random(seed)
    sim = Simulation(make_nodes(120, slots=2, sites=4, racks=3))
    backlogs = [StageQueue(user, user) for user in range(3)]
    for number in range(2400):
        sim.submit(backlogs[number % 3], chance.uniform(0.8, 1.2), chance.sample(sim.nodes, 3))
    harmed = chance.sample(sim.nodes, 12)
    sim.slowness = dict.fromkeys(harmed[:4], 30)
    sim.run(until=2.5)
    sim.frozen.update(harmed[4:8])
    for node in harmed[8:]:
        sim.kill(node)
    assert sim.run() < 16  # 11 s of work for the nodes that are left
    assert len(sim.winners) == 2400
    assert sim.local_share() > 0.9


def test_losing_one_spe_costs_about_what_running_with_one_fewer_does():
    def seconds(spes, frozen):
        sim = Simulation(make_nodes(spes))
        sim.stage(200, 0.5, sim.nodes[:3])
        sim.run(until=0.2)
        sim.frozen.update(sim.nodes[:frozen])
        return sim.run()

    assert seconds(10, frozen=1) <= 1.05 * seconds(9, frozen=0)


@pytest.mark.parametrize(("round_trip", "silence"), [(0.001, 1.0), (0.5, 2.0)])
def test_a_segment_is_reassigned_after_a_second_or_four_round_trips_of_silence(round_trip, silence):
    sim = Simulation(make_nodes(2))
    sim.scheduler.heard(sim.nodes[0], round_trip)
    sim.frozen.add(sim.nodes[0])
    (work,) = sim.stage(1, 5.0, sim.nodes[:1])
    sim.run()
    assert sim.winners[work].node is sim.nodes[1]
    assert silence <= sim.winners[work].started <= silence + 2 * TICK


def test_a_pause_of_sphered_itself_is_not_held_against_the_nodes():
    sim = Simulation(make_nodes(2))
    sim.stage(1, 100.0, sim.nodes[:1])
    sim.run(until=0.2)
    assert sim.scheduler.plan(sim.now + 30) == ([], [])
    assert not sim.nodes[0].silent


def test_a_node_that_speaks_again_keeps_a_segment_that_nobody_else_could_take():
    sim = Simulation(make_nodes(1, slots=2))
    sim.stage(1, 5.0, sim.nodes)
    sim.frozen.update(sim.nodes)
    sim.run(until=3)
    sim.frozen.clear()
    assert sim.run() == pytest.approx(5.0)
    assert len(sim.started) == 1


@pytest.mark.parametrize(("speculate", "seconds"), [(True, 3.1), (False, 50)])
def test_a_laggard_is_duplicated_near_the_end_if_the_stage_allows(speculate, seconds):
    sim = Simulation(make_nodes(4))
    sim.slowness[sim.nodes[0]] = 50
    sim.stage(4, 1.0, speculate=speculate)
    assert sim.run() == pytest.approx(seconds, abs=0.1)
    assert sum(attempt.duplicate for attempt in sim.started) == speculate
    assert not any(node.used for node in sim.nodes)


def test_a_large_segment_is_not_taken_for_a_laggard():
    sim, queue = Simulation(make_nodes(4)), StageQueue(1, 1)
    for size in (1, 1, 1, 20):
        sim.submit(queue, size, size=size << 20)
    sim.run()
    assert len(sim.started) == 4


def test_a_duplicate_gives_way_to_new_work():
    sim, queue = Simulation(make_nodes(2)), StageQueue(1, 1)
    sim.submit(queue, 1.0)
    sim.submit(queue, 100.0)
    sim.run(until=5)
    assert sim.started[-1].duplicate
    (newcomer,) = sim.stage(1, 1.0, user=2, job=2)
    sim.run(until=7)
    assert newcomer in sim.winners


def test_users_share_the_spes_equally_however_many_jobs_each_has():
    sim = Simulation(make_nodes(6, slots=2))
    for job in range(3):
        sim.stage(200, 1.0, user=1, job=job)
    sim.run(until=2.5)
    sim.stage(200, 1.0, user=2, job=9)
    sim.run(until=6.5)
    running = [attempt.work.queue for node in sim.nodes for attempt in node.attempts]
    assert Counter(queue.job for queue in running) == {0: 2, 1: 2, 2: 2, 9: 6}


def test_users_take_turns_on_a_single_spe():
    sim = Simulation(make_nodes(1))
    for user in (1, 2):
        sim.stage(3, 1.0, user=user, job=user)
    sim.run()
    assert [attempt.work.queue.user for attempt in sim.started] == [1, 2] * 3


def test_a_segment_that_wants_several_cpus_is_not_starved_by_small_ones():
    chance, sim, small = random.Random(0), Simulation(make_nodes(2, slots=4)), StageQueue(1, 1)
    for _ in range(400):
        sim.submit(small, chance.uniform(0.5, 1.0))
    sim.run(until=2)
    (wide,) = sim.stage(1, 1.0, user=2, job=2, cpus=4)
    sim.run(until=4.2)
    assert sim.winners[wide].cpus == 4


def test_a_segment_that_wants_several_cpus_leaves_its_data_for_a_node_that_has_them():
    small, large = nodes = make_nodes(2)
    large.slots = 3
    sim = Simulation(nodes)
    (work,) = sim.stage(1, 1.0, [small], cpus=3)
    sim.run()
    assert (sim.winners[work].node, sim.winners[work].cpus) == (large, 3)


def test_a_host_that_serves_one_user_gets_no_other_users_segments():
    sim = Simulation(make_nodes(2))
    sim.nodes[0].only_user = 7
    sim.stage(4, 1.0, sim.nodes[:1], user=8)
    sim.run()
    assert {attempt.node for attempt in sim.started} == {sim.nodes[1]}


def test_a_node_that_spoils_an_attempt_is_passed_over_for_the_retry():
    sim = Simulation(make_nodes(2))
    (work,) = sim.stage(1, 1.0, sim.nodes[:1])
    sim.run(until=0.1)
    assert not sim.scheduler.attempt_failed(sim.started[0], sim.now, by_node=True)
    sim.scheduler.submit(work)
    sim.run()
    assert sim.winners[work].node is sim.nodes[1]


def test_a_large_segment_waits_long_rather_than_cross_to_another_site():
    sim = Simulation(make_nodes(2, sites=2))
    queue = StageQueue(user=1, job=1)
    for _ in range(3):
        sim.submit(queue, 5.0, sim.nodes[:1], size=64 * MEGABYTE)
    sim.run()
    assert {attempt.node for attempt in sim.started} == {sim.nodes[0]}
