"""The stage that turns a graph's files into pairs of integers, and samples their ids."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sectorfs.errors import quoted
from sphered.api import Job, Output, Segment, Stream
from udfs.bfs.edge_lists import read_edges
from udfs.bfs.layouts import HEAD, EdgeLayout, ReadOptions, find_layout, require_all_edges

Ids = NDArray[np.int64]

TEXT_SEGMENT_SIZE = 16 << 20
SAMPLE_SIZE = 4096  # from each segment


class Parsed(NamedTuple):
    """What a segment of text held."""

    part: int
    edges: int  # as the file lists them
    sample: tuple[Ids, int] | None  # of the edges' ends, and their count


def parse_files(
    job: Job, files: Stream, reading: ReadOptions, *, directed: bool, equal_edges: bool
) -> Stream:
    """The edges as pairs of integers. Its results are each segment's `Parsed`."""
    layouts = [
        find_layout(part.name, files.head(number, HEAD), reading)
        for number, part in enumerate(files.parts)
    ]
    # Equal layouts are one object, so that those of many files are small to send with a task.
    first: dict[EdgeLayout, EdgeLayout] = {}
    sent = [each._replace(promised=None, counted=()) for each in layouts]
    params = {
        "layouts": [first.setdefault(each, each) for each in sent],
        "reading": reading,
        "directed": directed,
        "equal_edges": equal_edges,
    }
    size = job.segment_size or TEXT_SEGMENT_SIZE
    edges = job.run(parse, files, params=params, records="lines", segment_size=size)
    for part, results in itertools.groupby(filter(None, edges.results), lambda each: each.part):
        require_all_edges(files.parts[part].name, layouts[part], sum(r.edges for r in results))
    if wide := [number for number, each in enumerate(layouts) if each.width > 2]:
        ends = [column + 1 for column in layouts[wide[0]].columns or ()]
        print(f"the edges of {quoted(files.parts[wide[0]].name)} are read from columns {ends}")
    return edges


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
    segment: Segment,
    out: Output,
    layouts: list[EdgeLayout],
    reading: ReadOptions,
    directed: bool,
    equal_edges: bool,
) -> Parsed:
    layout, random = layouts[segment.part], np.random.default_rng(0)
    samples, count = [], 0
    for offset, text in segment.blocks():
        above = max(layout.start - offset, 0)
        edges = read_edges(segment.name, text[above:], offset + above, layout, reading)
        count += len(edges)
        if layout.symmetric and directed:
            edges = np.concatenate([edges, edges[:, ::-1]])
        out.write(ends := edges.astype("<i8", copy=False).ravel())
        if len(ids := ends if equal_edges else np.unique(ends)):
            samples.append((random.choice(ids, SAMPLE_SIZE), len(ids)))
    sample = (quantiles(samples, SAMPLE_SIZE), sum(n for _, n in samples)) if samples else None
    return Parsed(segment.part, count, sample)
