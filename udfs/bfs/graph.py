"""Loads an edge list as adjacency segments, which the SPEs then keep in memory.

Each segment has a range of vertex ids, with all their edges. The ranges are chosen from a sample,
so that the segments have about as many edges each.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sphered.api import MAX_BUCKETS, BadInput, Job, Output, Segment, Stream
from udfs._text import HEAD, blocks, shared
from udfs.bfs.edge_lists import Columns, Layout, find_layout, read_edges

Ids = NDArray[np.int64]

EDGE = 16  # bytes
TEXT_SEGMENT_SIZE, EDGE_SEGMENT_SIZE = 16 << 20, 32 << 20
SAMPLE_SIZE = 4096  # from each segment of text
FEWEST_ARCS, MOST_ARCS = 1 << 20, 12 << 20  # in an adjacency segment, unless the user says


@dataclass(frozen=True)
class Tuning:
    """What `contrib/run bench paper` switches off, to show the worth of each."""

    in_memory: bool = True
    place_buckets: bool = True  # beside their segments, or else all on one node
    combine: bool = True
    bucket_copies: int = 1
    equal_edges: bool = True  # or else equal vertices


@dataclass(frozen=True)
class Graph:
    job: Job
    tuning: Tuning
    cuts: Ids  # the first vertex id of each segment but the first
    adjacency: list[Stream]  # by source; for a directed graph, then by target
    homes: Stream  # a level's buckets go where its parts lie
    arcs: int  # an undirected edge is two
    growth: float  # the mean degree of the vertex that an arc leads to


class Adjacency(NamedTuple):
    vertices: Ids  # in order
    starts: Ids  # of each one's neighbours, and the end of the last
    neighbours: Ids

    @classmethod
    def view(cls, data: memoryview) -> "Adjacency":
        numbers = np.frombuffer(data, "<i8")
        count = int(numbers[0])
        return cls(*np.split(numbers[1:], [count, 2 * count + 1]))

    def spans(self, vertices: Ids) -> tuple[Ids, Ids]:
        """Where each vertex's neighbours start, and how many it has."""
        starts = self.starts[np.searchsorted(self.vertices, vertices, side="left")]
        return starts, self.starts[np.searchsorted(self.vertices, vertices, side="right")] - starts


def load_graph(
    job: Job,
    edge_lists: Stream,
    *,
    directed: bool = False,
    columns: Columns | None = None,
    segments: int = 0,
    tuning: Tuning = Tuning(),
) -> Graph:
    layouts = shared(
        find_layout(part.name, edge_lists.head(number, HEAD), columns)
        for number, part in enumerate(edge_lists.parts)
    )
    edges = job.run(
        parse,
        edge_lists,
        params={"layouts": layouts, "equal_edges": tuning.equal_edges},
        records="lines",
        segment_size=job.segment_size or TEXT_SEGMENT_SIZE,
    )
    if not edges.size:
        raise BadInput("the input has no edges")
    arcs = edges.size // EDGE * (1 if directed else 2)
    segments = segments or max(-(-arcs // MOST_ARCS), min(job.nodes, -(-arcs // FEWEST_ARCS)))
    samples = [sample for sample in edges.results if sample]
    cuts = np.unique(quantiles(samples, min(segments, MAX_BUCKETS)))

    built: list[Stream] = []
    for ways in ([1], [-1]) if directed else ([1, -1],):
        shuffled = job.run(
            scatter,
            edges,
            params={"cuts": cuts, "ways": ways},
            records=f"fixed:{EDGE}",
            segment_size=EDGE_SEGMENT_SIZE,
            buckets=len(cuts) + 1,
            like=built[0] if built else None,
        )
        built.append(job.run(build, shuffled, records="file"))
        job.release(shuffled)
    job.release(edges)
    adjacency = [each.kept(f"graph-{each.id}") if tuning.in_memory else each for each in built]
    homes = built[0] if tuning.place_buckets else job.make(*[b"\0"] * (len(cuts) + 1))
    return Graph(job, tuning, cuts, adjacency, homes, arcs, sum(built[0].results) / arcs)


def quantiles(samples: list[tuple[Ids, int]], shares: int) -> Ids:
    """The ids that part equal shares. Each sample comes with the count that it stands for."""
    ids = np.concatenate([sample for sample, _ in samples])
    weights = np.concatenate([np.full(len(each), count / len(each)) for each, count in samples])
    order = np.argsort(ids)
    reached = np.cumsum(weights[order])
    places = np.searchsorted(reached, np.arange(1, shares) * reached[-1] / shares)
    found: Ids = ids[order[places]]
    return found


def parse(
    segment: Segment, out: Output, layouts: list[Layout], equal_edges: bool
) -> tuple[Ids, int] | None:
    """Returns a sample of the edges' ends, and their count."""
    layout, random = layouts[segment.part], np.random.default_rng(0)
    samples = []
    for offset, text in blocks(segment, layout.start):
        ends = read_edges(segment.name, text, offset, layout).astype("<i8", copy=False).ravel()
        out.write(ends)
        if len(ids := ends if equal_edges else np.unique(ends)):
            samples.append((random.choice(ids, SAMPLE_SIZE), len(ids)))
    return (quantiles(samples, SAMPLE_SIZE), sum(n for _, n in samples)) if samples else None


def scatter(segment: Segment, out: Output, cuts: Ids, ways: list[int]) -> None:
    for way in ways:
        arcs = np.frombuffer(segment.data, "<i8").reshape(-1, 2)[:, ::way]
        send_to_owners(np.ascontiguousarray(arcs), arcs[:, 0], cuts, out)


def build(segment: Segment, out: Output) -> float:
    """Returns the sum of the squared degrees."""
    sources, targets = np.frombuffer(segment.data, "<i8").reshape(-1, 2).T
    order = order_of(sources)
    sources = sources[order]
    firsts = np.flatnonzero(first_of_each(sources))
    starts = np.append(firsts, len(sources))
    for numbers in ([len(firsts)], sources[firsts], starts, targets[order]):
        out.write(np.asarray(numbers, "<i8"))
    return float(np.square(np.diff(starts), dtype=float).sum())


def order_of(ids: Ids) -> Ids:
    """As argsort, but several times quicker where an id and its place fit in one integer."""
    bits = len(ids).bit_length()
    if not len(ids) or (int(ids.max()) - int(ids.min())).bit_length() + bits > 63:
        return np.argsort(ids)
    packed: Ids = (ids - ids.min()) << bits | np.arange(len(ids))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def send_to_owners(rows: NDArray[Any], vertices: Ids, cuts: Ids, out: Output) -> None:
    """Writes each row to the bucket of the segment that has its vertex."""
    owners = np.searchsorted(cuts, vertices, side="right").astype(np.int16)
    grouped = rows.take(np.argsort(owners, kind="stable"), axis=0)
    sizes = np.bincount(owners, minlength=out.buckets) * rows[:1].nbytes
    out.write_buckets(grouped.ravel().view(np.uint8), sizes.tolist())


def first_of_each(*keys: NDArray[Any]) -> NDArray[np.bool_]:
    """In sorted columns, the rows that differ from the row before."""
    differs = np.ones(len(keys[0]), bool)
    differs[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return differs
