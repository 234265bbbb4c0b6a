"""Loads an edge list as adjacency segments, which the SPEs then keep in memory.

Each segment has a range of vertex ids, with all their edges. The ranges are chosen from a sample,
so that the segments have about as many edges each.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sphered.api import MAX_BUCKETS, BadInput, Job, Output, Segment, Stream
from udfs.bfs.layouts import Columns, Format, ReadOptions
from udfs.bfs.parsing import Ids, parse_files, quantiles

EDGE = 16  # bytes
EDGE_SEGMENT_SIZE = 32 << 20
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
    """The edges of one partition of the graph, as arrays."""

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
    format: Format = "",
    segments: int = 0,
    tuning: Tuning = Tuning(),
) -> Graph:
    said = edge_lists.options
    quote = {"none": "", "single": "'", "single-backslash": "'"}.get(said.quoting, '"')
    reading = ReadOptions(format, columns, said.separator, quote, said.skip_lines, said.header_rows)
    edges = parse_files(job, edge_lists, reading, directed=directed, equal_edges=tuning.equal_edges)
    if not edges.size:
        raise BadInput("the input has no edges")
    arcs = edges.size // EDGE * (1 if directed else 2)
    segments = segments or max(-(-arcs // MOST_ARCS), min(job.nodes, -(-arcs // FEWEST_ARCS)))
    samples = [each.sample for each in edges.results if each and each.sample]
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
    """Returns the indices that sort `ids`, as np.argsort does.

    It is several times quicker when an id and its index fit in one integer.
    """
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
    """Marks the first row of each run of equal rows. `keys` are the columns, already sorted."""
    differs = np.ones(len(keys[0]), bool)
    differs[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return differs
