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
    """
    if len(seeds):
        graphs = segment.inputs
        visits = seeds[np.searchsorted(cuts, seeds["vertex"], side="right") == segment.number]
    else:
        *graphs, level = segment.inputs
        visits = np.frombuffer(level, VISIT)
    visits = first_visits(visits)
    out.write(visits.view(np.uint8), bucket=segment.number)

    costs = np.zeros(len(depths), np.int64)
    frontier = visits[visits["depth"] == depths[visits["search"]]]
    for side, graph in enumerate(map(Adjacency.view, graphs)):
        rows = frontier[frontier["search"] % len(graphs) == side]
        starts, degrees = graph.spans(rows["vertex"])
        np.add.at(costs, rows["search"], degrees)
        reached = neighbours(graph, rows, starts, degrees * expand[rows["search"]])
        send_to_owners(reached, reached["vertex"], cuts, out)
    return Report(costs, best_meetings(visits))


def neighbours(graph: Adjacency, rows: Visits, starts: Ids, degrees: Ids) -> Visits:
    reached = np.repeat(rows, degrees)
    places = np.repeat(starts - np.cumsum(degrees) + degrees, degrees) + np.arange(len(reached))
    reached["parent"] = reached["vertex"]
    reached["vertex"] = graph.neighbours[places]
    reached["depth"] += 1
    return reached


def first_visits(visits: Visits) -> Visits:
    """Sorted by vertex and search. The sort is stable, so the least parent wins on any cluster."""
    visits = visits.take(np.lexsort((visits["depth"], visits["search"], visits["vertex"])))
    return visits.take(np.flatnonzero(first_of_each(visits["vertex"], visits["search"])))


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
