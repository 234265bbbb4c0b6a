"""The UDFs of the search. Bucket x of a level has the visits to the vertices of graph segment x.

A query has two searches: number 2q goes forward from its source, and 2q + 1 back from its target.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sphered.api import Output, Segment
from udfs.bfs.graph import Adjacency, first_of_each, send_to_owners
from udfs.bfs.parsing import Ids

VISIT = np.dtype([("vertex", "<i8"), ("parent", "<i8"), ("search", "<i4"), ("depth", "<i4")])
Visits = NDArray[np.void]
Visit = tuple[int, int, int, int]


class Report(NamedTuple):
    costs: Ids  # for each search, the edges that leave its frontier in this segment
    meetings: list[tuple[Visit, Visit]]  # a forward and a backward visit to one vertex


def advance(
    segment: Segment, out: Output, cuts: Ids, seeds: Visits, depths: Ids, expand: NDArray[np.bool_]
) -> Report:
    """Keeps each search's first visit to each vertex, and visits the neighbours of some frontiers.

    The frontier of search s is its visits at `depths[s]`. Seeds are given to the first level only.
    If no search is to be expanded, it only reports, since its input can serve as the next level.
    """
    if len(seeds):
        graphs = segment.inputs
        visits = seeds[np.searchsorted(cuts, seeds["vertex"], side="right") == segment.number]
    else:
        *graphs, level = segment.inputs
        visits = np.frombuffer(level, VISIT)
    visits = first_visits(visits)
    if expand.any():
        out.write(visits.view(np.uint8), bucket=segment.number)

    costs = np.zeros(len(depths), np.int64)
    frontier = _where(visits, visits["depth"] == depths[visits["search"]])
    for side, graph in enumerate(map(Adjacency.view, graphs)):
        rows = _where(frontier, frontier["search"] % len(graphs) == side)
        starts, degrees = graph.spans(rows["vertex"])
        np.add.at(costs, rows["search"], degrees)
        if (followed := degrees * expand[rows["search"]]).any():
            reached = neighbours(graph, rows, starts, followed)
            send_to_owners(reached, reached["vertex"], cuts, out)
    return Report(costs, best_meetings(visits))


def _where(visits: Visits, wanted: NDArray[np.bool_]) -> Visits:
    """Returns visits[wanted]. Plain indexing is many times slower on a structured array."""
    return visits.take(np.flatnonzero(wanted))


def neighbours(graph: Adjacency, rows: Visits, starts: Ids, degrees: Ids) -> Visits:
    reached = rows.take(np.repeat(np.arange(len(rows)), degrees))
    places = np.repeat(starts - np.cumsum(degrees) + degrees, degrees) + np.arange(len(reached))
    reached["parent"] = reached["vertex"]
    reached["vertex"] = graph.neighbours[places]
    reached["depth"] += 1
    return reached


def first_visits(visits: Visits) -> Visits:
    """Keeps each search's shallowest visit to each vertex, sorted by vertex and search.

    The sort is stable, so the least parent wins on any cluster.
    """
    visits = visits.take(stable_order(visits["vertex"], visits["search"], visits["depth"]))
    return _where(visits, first_of_each(visits["vertex"], visits["search"]))


def stable_order(*keys: NDArray[np.signedinteger]) -> Ids:
    """Returns the indices that sort rows stably by `keys`, the most significant key first.

    It is far quicker than np.lexsort when a row fits in one integer.
    """
    columns = [*keys, np.arange(len(keys[0]))]
    lows = [int(column.min(initial=np.iinfo(column.dtype).max)) for column in columns]
    widths = [
        (int(column.max(initial=low)) - low).bit_length()
        for column, low in zip(columns, lows, strict=True)
    ]
    if sum(widths) > 63:
        return np.lexsort(keys[::-1])
    packed = np.zeros(len(keys[0]), np.int64)
    for column, low, width in zip(columns, lows, widths, strict=True):
        packed <<= width
        packed |= column - np.int64(low)
    packed.sort()
    packed &= (1 << widths[-1]) - 1
    return packed


def drop_repeats(segment: Segment, out: Output) -> None:
    out.write(first_visits(np.frombuffer(segment.data, VISIT)).view(np.uint8))


def best_meetings(visits: Visits) -> list[tuple[Visit, Visit]]:
    """For each query whose searches have met here, the meeting on the shortest path."""
    queries, depths = visits["search"] // 2, visits["depth"]
    met = np.flatnonzero(~first_of_each(visits["vertex"], queries))
    met = met[np.lexsort((depths[met] + depths[met - 1], queries[met]))]
    met = met[first_of_each(queries[met])]
    return list(zip(visits[met - 1].tolist(), visits[met].tolist(), strict=True))


def look_up(segment: Segment, out: Output, wanted: dict[int, int]) -> list[Visit]:
    """The visits that some searches made, each to a given vertex."""
    visits = np.frombuffer(segment.data, VISIT)
    found = first_visits(visits[np.isin(visits["vertex"], list(wanted.values()))]).tolist()
    return [visit for visit in found if wanted.get(visit[2]) == visit[0]]
