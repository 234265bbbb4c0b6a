"""Shortest paths by breadth-first search, as in "Processing Massive Sized Graphs using
Sector/Sphere" (Gu, Lu, Grossman and Yoo)."""

from typing import Annotated

from msgspec import Meta

from sphered.api import MAX_BUCKETS, Job
from udfs.bfs.graph import Graph, Tuning, load_graph
from udfs.bfs.layouts import Columns, Format
from udfs.bfs.search import shortest_paths

__all__ = ["Graph", "Tuning", "load_graph", "shortest_paths"]

BLOCK = 4 << 20  # of the output, in one request

Vertex = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


def main(
    job: Job,
    pairs: Annotated[list[tuple[Vertex, Vertex]], Meta(min_length=1)],
    directed: bool = False,
    bidirectional: bool = True,
    columns: Columns | None = None,
    format: Format = "",
    segments: Annotated[int, Meta(ge=0, le=MAX_BUCKETS)] = 0,
) -> None:
    graph = load_graph(
        job, job.input, directed=directed, columns=columns, format=format, segments=segments
    )
    paths = shortest_paths(graph, pairs, bidirectional=bidirectional)
    rows = ((*pair, len(path) - 1, *path) for pair, path in zip(pairs, paths, strict=True))
    text = "".join("\t".join(map(str, row)) + "\n" for row in rows).encode()
    pieces = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
    job.publish(*map(job.make, pieces), merge=True)
