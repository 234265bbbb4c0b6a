"""Which node owns each bucket."""

import heapq
from collections.abc import Iterable

from sphered.scheduler.work import Home, Node


def spread(count: int, nodes: Iterable[Node]) -> list[Home]:
    """Deals out `count` places in proportion to the nodes' slots.

    The same nodes give the same deal, so equal buckets of two streams meet on one node.
    """
    turns = sorted((0.5 / n.slots, Home(n.output_slave, n.location), 1 / n.slots) for n in nodes)
    owners = []
    for _ in range(count):
        due, home, step = turns[0]
        heapq.heapreplace(turns, (due + step, home, step))
        owners.append(home)
    return owners
