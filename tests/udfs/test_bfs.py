import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from sphered.api import connect
from tests.support.cluster import Cluster
from udfs.bfs import Tuning, load_graph, shortest_paths
from udfs.bfs.graph import Adjacency
from udfs.bfs.levels import stable_order


def scipy_hops(edges, pairs, directed):
    ids, dense = np.unique(np.concatenate([edges, pairs]), return_inverse=True)
    ends, asked = np.split(dense.reshape(-1, 2), [len(edges)])
    matrix = coo_array((np.ones(len(ends)), ends.T.astype(np.int32)), (len(ids), len(ids))).tocsr()
    hops = shortest_path(matrix, directed=directed, unweighted=True, indices=asked[:, 0])
    return np.nan_to_num(hops[np.arange(len(asked)), asked[:, 1]], posinf=-1).astype(int).tolist()


def check(output, edges, pairs, directed):
    arcs = set(map(tuple, edges.tolist()))
    arcs |= set() if directed else {(b, a) for a, b in arcs}
    rows = [[*map(int, line.split("\t"))] for line in output.read_text().splitlines()]
    assert [row[:2] for row in rows] == pairs
    assert [row[2] for row in rows] == scipy_hops(edges, pairs, directed)
    for source, target, hops, *path in rows:
        assert len(path) == hops + 1
        assert not path or (path[0], path[-1]) == (source, target)
        assert arcs.issuperset(itertools.pairwise(path))
    return [row[2] for row in rows]


def sparse_graph():
    """Hubs, chains and islands, with ids from all over 64 bits."""
    random = np.random.default_rng(2)
    ids = random.integers(-(1 << 63), (1 << 63) - 1, 1500)
    return ids[(random.random((2200, 2)) ** 2 * len(ids)).astype(int)]


def pairs_in(edges, count):
    return np.random.default_rng(3).choice(np.unique(edges), (count, 2)).tolist()


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("bidirectional", [True, False])
def test_hops_equal_scipys_and_paths_are_real(apps, folder, directed, bidirectional):
    edges = sparse_graph()
    np.savetxt(folder / "edges", edges, "%d")
    pairs = [*pairs_in(edges, 60), edges[0].tolist(), [5, 5], [5, int(edges[0, 0])]]
    output = apps.run(
        "bfs",
        folder / "edges",
        {"segment_size": "30K"},
        pairs=pairs,
        directed=directed,
        bidirectional=bidirectional,
        segments=3,
    )
    assert {-1, 0, 1, 5, 6} <= set(check(output, edges, pairs, directed))


@pytest.mark.parametrize(("name", "directed"), [("ca-GrQc.txt", False), ("wiki-Vote.txt", True)])
def test_real_graphs(apps, folder, public_data, name, directed):
    (folder / f"{name}.gz").write_bytes(gzip.compress((public_data / name).read_bytes(), 1))
    edges = np.loadtxt(public_data / name, np.int64)
    pairs = pairs_in(edges, 100)
    output = apps.run("bfs", folder / f"{name}.gz", pairs=pairs, directed=directed, segments=3)
    assert max(check(output, edges, pairs, directed)) >= 4


def test_segments_have_like_numbers_of_edges_and_no_tuning_changes_a_path(
    cluster, folder, monkeypatch
):
    monkeypatch.setattr("udfs.bfs.search.WORTH_A_STAGE", 0)  # so that small levels are combined
    edges = (np.random.default_rng(4).random((6000, 2)) ** 3 * 3000).astype(np.int64)
    np.savetxt(folder / "edges", edges, "%d")
    pairs = pairs_in(edges, 10)
    with connect(cluster.mount) as job:
        graph = load_graph(job, job.open(folder / "edges"), segments=4)
        (stream,) = graph.adjacency
        parts = stream.read_ranges((n, 0, part.size) for n, part in enumerate(stream.parts))
        other = Tuning(False, False, combine=False, bucket_copies=2, equal_edges=False)
        untuned = load_graph(job, job.open(folder / "edges"), segments=2, tuning=other)
        assert shortest_paths(graph, pairs) == shortest_paths(untuned, pairs)
    segments = [Adjacency.view(memoryview(part)) for part in parts]
    assert np.array_equal(np.concatenate([each.vertices for each in segments]), np.unique(edges))
    assert [len(each.neighbours) for each in segments] == pytest.approx([3000] * 4, rel=0.15)


def test_files_in_different_styles_make_one_graph(apps, folder):
    (folder / "a.txt").write_bytes(b"\xef\xbb\xbfMy graph\r\n\r\nto;from\r\n2;1\r\n;\r\n3;2")
    (folder / "b.txt").write_bytes(b"# nothing\n")
    (folder / "c.txt").write_bytes(b"% comment\n3 4 {'weight': 1, 'a': 2}\n")
    output = apps.run("bfs", folder / "*.txt", {"segment_size": 8}, pairs=[[1, 4]], directed=True)
    assert output.read_text() == "1\t4\t3\t1\t2\t3\t4\n"


@pytest.mark.parametrize(
    ("text", "params", "complaint"),
    [
        ("1 2\n", {}, "'pairs' is missing"),
        ("1 2\n", {"pairs": [[1, 2, 3]]}, "pairs[0]"),
        ("1 2\n2 x\n", {"pairs": [[1, 2]]}, "has the line '2 x' at byte 4"),
        ("# nothing\n", {"pairs": [[1, 2]]}, "no edges"),
    ],
)
def test_bad_input_is_explained(apps, folder, text, params, complaint):
    (folder / "edges").write_text(text)
    assert complaint in apps.refusal("bfs", folder / "edges", **params)


def test_a_loaded_graph_is_rebuilt_when_a_node_is_lost():
    edges = sparse_graph()
    pairs = pairs_in(edges, 10)
    with Cluster() as cluster, connect(cluster.mount) as job:
        np.savetxt(cluster.mount / "edges", edges, "%d")
        graph = load_graph(job, job.open("edges"), segments=3)
        paths = shortest_paths(graph, pairs)
        bystander = "2" if "runs on spe-1" in job.log() else "1"  # the session itself goes on
        cluster.kill(f"spe-{bystander}", f"slave-{bystander}")
        assert shortest_paths(graph, pairs) == paths
    assert [len(path) - 1 for path in paths] == scipy_hops(edges, pairs, directed=False)


def test_a_symmetric_matrix_is_read_both_ways_and_must_be_complete(apps, folder):
    text = "%%MatrixMarket matrix coordinate pattern symmetric\n9 9 2\n2 1\n3 2\n"
    (folder / "m").write_text(text, "utf-16")
    params = {"pairs": [[1, 3], [9, 2]], "directed": True}
    assert apps.run("bfs", folder / "m", **params).read_text() == "1\t3\t2\t1\t2\t3\n9\t2\t-1\n"
    (folder / "m").write_text(text.removesuffix("3 2\n"), "utf-8-sig")
    assert "has 2 edges, but has 1" in apps.refusal(
        "bfs", folder / "m", {"segment_size": 8}, **params
    )


def test_a_line_of_counts_is_refused_until_the_spec_says_what_it_is(apps, folder):
    (folder / "g").write_text("5 2\n1 2\n3 4\n")
    assert "skip_lines" in apps.refusal("bfs", folder / "g", {"segment_size": 4}, pairs=[[5, 2]])
    assert (
        apps.run("bfs", folder / "g", {"skip_lines": 1}, pairs=[[5, 2]]).read_text() == "5\t2\t-1\n"
    )


@given(
    st.lists(
        st.tuples(st.integers(-(1 << 63), (1 << 63) - 1) | st.integers(-2, 2), st.integers(0, 3))
    )
)
def test_visits_are_ordered_as_by_a_stable_sort(rows):
    vertices, searches = np.array(rows, np.int64).reshape(-1, 2).T
    order = stable_order(vertices, searches.astype(np.int32))
    assert order.tolist() == sorted(range(len(rows)), key=rows.__getitem__)
