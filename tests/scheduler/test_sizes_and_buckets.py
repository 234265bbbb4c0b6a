from collections import Counter

import pytest

from sphered.records.formats import Format
from sphered.records.plan import cut
from sphered.scheduler.buckets import spread
from sphered.scheduler.sizes import LARGEST_SEGMENT, SMALLEST_SEGMENT, even_share
from tests.scheduler.simulation import make_nodes


@pytest.mark.parametrize(
    ("total", "slots", "segments"),
    [(1000, 4, 1), (10**8, 3, 3), (10**9, 3, 9), (10**9, 10, 10), (10**8, 100, 12)],
)
def test_the_input_is_shared_evenly_within_the_bounds(total, slots, segments):
    size = even_share(total, slots)
    assert SMALLEST_SEGMENT <= size <= LARGEST_SEGMENT
    assert len(cut(Format.parse("fixed:100"), b"records", total, size)) == segments


def test_buckets_are_dealt_by_slots_whatever_the_order_of_the_nodes():
    nodes = make_nodes(3)
    nodes[2].slots = 2
    owners = spread(40, nodes)
    assert Counter(home.slave for home in owners) == {"slave-0": 10, "slave-1": 10, "slave-2": 20}
    assert spread(40, reversed(nodes)) == owners
