"""The driver of the search: a stage for each level, shared by many queries."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sphered.api import Stream
from udfs.bfs.graph import Graph
from udfs.bfs.levels import VISIT, Visit, advance, drop_repeats, look_up
from udfs.bfs.parsing import Ids

CHEAP = 20_000  # edges that take less time to follow than a stage takes to start
WORTH_A_STAGE = 100_000  # edges that take about as long as a whole small stage
MOST_QUERIES = 1024  # at once
ARCS_AT_ONCE = 1 << 26  # times the queries, for searches that may cover the whole graph
LEVELS_KEPT = 32

Pair = tuple[int, int]
Meeting = tuple[Visit, Visit]


def shortest_paths(
    graph: Graph, pairs: Sequence[Pair], *, bidirectional: bool = True
) -> list[list[int]]:
    """For each pair, the vertices of a shortest path; none if there is no path."""
    budget = ARCS_AT_ONCE * (16 if bidirectional else 1)
    batch = max(1, min(MOST_QUERIES, budget // graph.arcs))
    paths = []
    for start in range(0, len(pairs), batch):
        queries = pairs[start : start + batch]
        levels, meetings = search(graph, queries, bidirectional)
        paths += trace(graph, levels[-1], queries, meetings)
        graph.job.release(*levels)
    return paths


def search(
    graph: Graph, pairs: Sequence[Pair], bidirectional: bool
) -> tuple[list[Stream], dict[int, Meeting]]:
    """Returns the streams that are yet to be released, and where each query's searches met.

    The last stream has every visit.
    """
    seeds = np.zeros(2 * len(pairs), VISIT)
    seeds["vertex"] = seeds["parent"] = np.ravel(pairs)
    seeds["search"] = np.arange(len(seeds))
    active = np.tile([True, bidirectional], len(pairs))
    depths, expand = np.zeros(len(seeds), np.int64), active.copy()
    meetings: dict[int, Meeting] = {}
    levels: list[Stream] = []
    estimates = np.ones(len(seeds))  # of the edges that leave each frontier
    while active.any():
        is_large = estimates[expand].sum() > WORTH_A_STAGE
        level = run_level(graph, levels[-1:], seeds, depths, expand, combine=is_large)
        levels.insert(len(levels) if expand.any() else 0, level)  # only an expansion has output
        costs = np.sum([report.costs for report in level.results], axis=0)
        met = (each for report in level.results for each in report.meetings)
        for forward, backward in sorted(met, key=lambda m: (m[0][3] + m[1][3], m[0][0])):
            meetings.setdefault(forward[2] // 2, (forward, backward))
        ended = (active & (costs == 0)).reshape(-1, 2).any(axis=1)
        ended[list(meetings)] = True
        active &= ~ended.repeat(2)
        depths = depths + expand
        estimates = np.where(expand, costs * graph.growth, costs)
        expand = choose_expansions(active, expand, estimates)
        if len(levels) > LEVELS_KEPT:
            graph.job.release(*levels[:-1])
            del levels[:-1]
    return levels, meetings


def choose_expansions(
    active: NDArray[np.bool_], expanded: NDArray[np.bool_], estimates: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Chooses the searches whose frontiers are expanded next. Each query has two searches.

    A cheap frontier is expanded at once. Any other waits to be the cheaper of the query's two.
    If it costs more than the stage that would find out, it also waits until the last level is known
    not to have ended the query.
    """
    estimates = np.where(active, estimates, np.inf).reshape(-1, 2)
    is_worth_a_try = estimates <= WORTH_A_STAGE / max(int(active[::2].sum()), 1)
    is_known = ~expanded.reshape(-1, 2).any(axis=1, keepdims=True)
    is_cheaper = estimates.argmin(axis=1, keepdims=True) == np.arange(2)
    chosen: NDArray[np.bool_] = (estimates <= CHEAP) | (is_known | is_worth_a_try) & is_cheaper
    return active & chosen.ravel()


def run_level(
    graph: Graph,
    last: list[Stream],
    seeds: NDArray[np.void],
    depths: Ids,
    expand: NDArray[np.bool_],
    *,
    combine: bool,
) -> Stream:
    if last:
        busy = [number for number, part in enumerate(last[0].parts) if part.size]
        seeds = seeds[:0]
    else:
        busy = owners(graph, seeds["vertex"].tolist())
    tuning = graph.tuning
    return graph.job.run(
        advance,
        *graph.adjacency,
        *last,
        params={"cuts": graph.cuts, "seeds": seeds, "depths": depths, "expand": expand},
        records="file",
        only=busy,
        buckets=len(graph.cuts) + 1,
        like=graph.homes,
        combiner=drop_repeats if tuning.combine and combine else None,
        copies=tuning.bucket_copies,
    )


def trace(
    graph: Graph, level: Stream, pairs: Sequence[Pair], meetings: dict[int, Meeting]
) -> list[list[int]]:
    """Follows the parents from each meeting to both ends, all queries a step at a time."""
    trails: list[list[int]] = [[] for _ in range(2 * len(pairs))]
    visits = [visit for meeting in meetings.values() for visit in meeting]
    while visits:
        wanted = {}
        for vertex, parent, number, depth in visits:
            trails[number].append(vertex)
            if depth > 2:
                wanted[number] = parent
            else:  # the search's own seed lies behind the parent, or is the parent
                trails[number] += [parent, pairs[number // 2][number % 2]][:depth]
        visits = []
        if wanted:
            busy = owners(graph, list(wanted.values()))
            found = graph.job.run(
                look_up, level, params={"wanted": wanted}, records="file", only=busy
            )
            visits = [visit for each in found.results for visit in each]
    return [out[::-1] + back[1:] for out, back in zip(trails[::2], trails[1::2], strict=True)]


def owners(graph: Graph, vertices: list[int]) -> list[int]:
    return sorted(set(np.searchsorted(graph.cuts, vertices, side="right").tolist()))
