import random

import pytest

from sectorfs.wire.srt.rate_control import RateController, Round

ROUND_TRIP = 0.08
MBIT = 125_000


def simulate(capacity, rounds, *, loss=0.0, others=lambda _: 0.0, seed=1):
    """What arrived and what was dropped in each round, behind a bottleneck with a 50 ms queue."""
    chance = random.Random(seed)
    controller, backlog, arrived, history = RateController(), 0.0, 0.0, []
    for number in range(rounds):
        sent, offered = controller.rate, controller.rate + others(number)
        controller.observe(Round(sent, arrived, ROUND_TRIP + backlog / capacity))
        waiting = backlog + offered * ROUND_TRIP
        carried = min(waiting, capacity * ROUND_TRIP)
        backlog = min(waiting - carried, capacity * 0.05)
        share = sent / offered / ROUND_TRIP
        arrived = carried * share * (1 - loss) * chance.uniform(0.97, 1.03)
        history.append((arrived, (waiting - carried - backlog) * share))
    return history


def mean_arrived(history):
    return sum(arrived for arrived, _ in history) / len(history)


@pytest.mark.parametrize("mbits", [10, 200, 5000])
@pytest.mark.parametrize("loss", [0, 0.02])
def test_it_fills_a_link_without_overrunning_it(mbits, loss):
    settled = simulate(mbits * MBIT, 400, loss=loss)[50:]
    assert mean_arrived(settled) > 0.88 * mbits * MBIT
    assert not any(dropped for _, dropped in settled)


def test_it_makes_room_for_another_flow_and_takes_it_back():
    capacity = 200 * MBIT
    history = simulate(capacity, 500, others=lambda n: capacity / 2 if 100 <= n < 300 else 0)
    assert 0.35 * capacity < mean_arrived(history[150:300]) < 0.55 * capacity
    assert mean_arrived(history[400:]) > 0.88 * capacity


def test_a_sender_with_little_to_send_keeps_its_rate():
    controller = RateController()
    rate = controller.rate
    for _ in range(100):
        controller.observe(Round(rate / 100, 0, ROUND_TRIP))
    assert controller.rate == rate
