"""Shortest paths on R-MAT with 2^20 vertices and 16 M edges, beside a traversal by SciPy."""

import itertools
import json
import math
import shutil
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from contrib.bench.harness import MIB, SCALE, Report, spread, timed, watch_usage
from tests.support.cluster import Cluster

BITS = 20 + round(math.log2(SCALE))
QUERIES = 12
QUADRANTS = [0, 1, 2, 3], [57, 19, 19, 5]  # Graph500's percentages


class Rmat:
    """A graph in a cluster's `edges` folder, with pairs to ask of it and SciPy's answers."""

    def __init__(self, cluster: Cluster, bits: int, queries: int, *, mixed: bool = True) -> None:
        """Unless the ids are `mixed`, the vertices with most edges have the lowest."""
        self._cluster = cluster
        random = np.random.default_rng(bits)
        ids = random.permutation(1 << bits) if mixed else np.arange(1 << bits)
        edges = ids.astype(np.int32)[rmat_edges(bits, random)]
        (cluster.mount / "edges").mkdir()
        for number, share in enumerate(np.array_split(edges, 16)):
            (cluster.mount / "edges" / f"{number:02}").write_bytes(as_text(share))
        shutil.copy(Path(__file__).with_name("timed_queries.py"), cluster.mount)

        arcs = np.concatenate([edges, edges[:, ::-1]]).T
        self._matrix = coo_array((np.ones(arcs.shape[1]), arcs), (1 << bits,) * 2).tocsr()
        present = np.flatnonzero(np.diff(self._matrix.indptr))
        self.pairs = random.choice(present, (1 + queries, 2)).tolist()
        self._hops: list[int] = []
        self.scipy_seconds = [timed(partial(self._solve, *pair)) for pair in self.pairs[1:]]

    def ask(self, name: str, tuning: dict[str, Any], **params: Any) -> dict[str, Any]:
        """The checked paths, the seconds that each took, and the job's status."""
        spec = {"app": "timed_queries.py:time_queries", "input": "edges", "output": name}
        params |= {"pairs": self.pairs, "tuning": tuning}
        job = self._cluster.run_job(name, spec | {"params": params}, seconds=900)
        answer = json.loads((self._cluster.mount / name).read_text())
        self.check(answer["paths"])
        return {**answer, "status": job.status()}

    def check(self, paths: list[list[int]]) -> None:
        """The first pair is for warming up, and has no path here."""
        for pair, hops, path in zip(self.pairs[1:], self._hops, paths, strict=True):
            is_real = all(self._matrix[a, b] for a, b in itertools.pairwise(path))
            if len(path) != hops + 1 or not is_real or (path and [path[0], path[-1]] != pair):
                raise SystemExit(f"{path} is no shortest path for {pair}")

    def _solve(self, source: int, target: int) -> None:
        _, parents = breadth_first_order(self._matrix, source)
        hops = 0
        while target != source and target >= 0:
            target, hops = parents[target], hops + 1
        self._hops.append(hops if target == source else -1)


def rmat_edges(bits: int, random: np.random.Generator) -> np.ndarray:
    ends = np.zeros((2, 16 << bits), np.int32)
    choices = np.repeat(*QUADRANTS).astype(np.uint8)
    for _ in range(bits):
        quadrants = choices[random.integers(0, 100, ends.shape[1], np.uint8)]
        ends <<= 1
        ends[0] |= quadrants >> 1
        ends[1] |= quadrants & 1
    return ends.T


def as_text(edges: np.ndarray) -> bytes:
    return b"%d\t%d\n" * len(edges) % tuple(edges.ravel().tolist())


def main(report: Report) -> None:
    with Cluster(slaves=3) as cluster:
        graph = Rmat(cluster, BITS, QUERIES)
        with watch_usage(cluster) as usage:
            answer = graph.ask("queries", {})
    rows = {
        "SciPy, one traversal in one process": graph.scipy_seconds,
        "Sphere, one query on the loaded graph": answer["seconds"],
    }
    report.table(
        ["Work", "Seconds", "Mean"],
        [(name, spread(times, 3), f"{statistics.mean(times):.3f}") for name, times in rows.items()],
    )
    print(f"Loading the graph from text took {answer['load']:.1f} s.\n")
    ratio = statistics.mean(answer["seconds"]) / statistics.mean(graph.scipy_seconds)
    report.at_most("A query's time over SciPy's", ratio, 1)
    report.at_most("The largest process, MiB", max(usage.peaks.values()) / MIB, 1024)
