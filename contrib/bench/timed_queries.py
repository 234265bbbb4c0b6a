"""A driver that loads a graph, and then times shortest-path queries on it."""

import json
import time
from typing import Any

from sphered.api import Job
from udfs.bfs import Tuning, load_graph, shortest_paths


def time_queries(
    job: Job,
    pairs: list[tuple[int, int]],
    tuning: dict[str, Any],
    bidirectional: bool = True,
    segments: int = 0,
) -> None:
    """The first pair only brings the graph into memory."""
    started = time.perf_counter()
    graph = load_graph(job, job.input, segments=segments, tuning=Tuning(**tuning))
    shortest_paths(graph, pairs[:1], bidirectional=bidirectional)
    load = time.perf_counter() - started
    seconds, paths = [], []
    for pair in pairs[1:]:
        started = time.perf_counter()
        paths += shortest_paths(graph, [pair], bidirectional=bidirectional)
        seconds.append(time.perf_counter() - started)
    job.publish(
        job.make(json.dumps({"load": load, "seconds": seconds, "paths": paths}).encode()),
        merge=True,
    )
